"""A snapshot of the Python state that a traced pass read, which is quick to compare."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import chain
from operator import attrgetter, contains, eq, getitem, is_
from typing import Any

from torch import Tensor, nn

from archdsl import private_torch
from archdsl.engine.guards.allowed import SCALARS

_form = attrgetter("shape", "dtype", "device", "requires_grad")


def _contents(container: Collection[Any]) -> tuple[Collection[Any], ...]:
    return (container.keys(), container.values()) if isinstance(container, dict) else (container,)


def _is_equal_constant(now: object, then: object) -> bool:
    return type(now) is type(then) and type(now) in SCALARS and repr(now) == repr(then)


class _Readings:
    """One property of many tensors, as it was."""

    def __init__(self, read: Callable[[Tensor], object]) -> None:
        self._read = read
        self._tensors: list[Tensor] = []
        self._values: list[object] = []

    def add(self, x: Tensor) -> None:
        self._tensors.append(x)
        self._values.append(self._read(x))

    def hold(self) -> bool:
        # One at a time: a list of thousands of new tuples would set off the garbage collector.
        return all(map(eq, map(self._read, self._tensors), self._values))


class Watch:
    """Holds while nothing that was read has changed, but for the values in tensors.

    With `frozen`, those count too. It does not keep the root module itself alive. Each kind of
    thing is kept in parallel lists, so that comparing them runs no Python for each item.
    """

    def __init__(self, root: nn.Module, frozen: bool) -> None:
        self._kind, self._frozen = type(root), frozen
        self.tensors: list[Tensor] = []
        self._forms, self._strides = _Readings(_form), _Readings(Tensor.stride)
        self._versions = _Readings(private_torch.version)
        self._addresses = _Readings(Tensor.data_ptr)
        self._objects: list[object] = []
        self._kinds: list[type] = []
        self._tables: list[Mapping[str, object]] = []
        self._keys: list[str] = []
        self._entries: list[object] = []
        self._lacking: list[Mapping[str, object]] = []
        self._absent: list[str] = []
        self._spaces: list[Mapping[str, object]] = []
        self._sizes: list[int] = []
        self._newest: list[str] = []
        self._owners: list[object] = []
        self._names: list[str] = []
        self._attributes: list[object] = []
        self._containers: list[tuple[Any, Any]] = []
        self._views: list[Collection[object]] = []
        self._lengths: list[int] = []
        self._items: list[object] = []
        self._hooks: list[Collection[object]] = []
        self._hooked: list[bool] = []

    def tensor(self, x: Tensor) -> None:
        self.tensors.append(x)
        self._forms.add(x)
        self._strides.add(x)
        if self._frozen and not x.is_inference():  # Such a tensor is never taken for a constant.
            self._versions.add(x)
            self._addresses.add(x)

    def class_of(self, instance: object) -> None:
        self._objects.append(instance)
        self._kinds.append(type(instance))

    def namespace(self, space: Mapping[str, object]) -> None:
        """The attributes of an object or a class, to which none may be added."""
        if space:
            self._spaces.append(space)
            self._sizes.append(len(space))
            self._newest.append(next(reversed(space)))  # type: ignore[arg-type]
        else:
            self.container(space)

    def entry(self, table: Mapping[str, object], key: str) -> None:
        """A global or an attribute, which must stay the same, or stay undefined."""
        if key in table:
            self._tables.append(table)
            self._keys.append(key)
            self._entries.append(table[key])
        else:
            self._lacking.append(table)
            self._absent.append(key)

    def attribute(self, owner: object, name: str) -> None:
        self._owners.append(owner)
        self._names.append(name)
        self._attributes.append(getattr(owner, name))

    def container(self, container: Any) -> None:
        """A list, set or dict, which must keep the same objects in the same order."""
        self._containers.append((container, container.copy()))
        for view in _contents(container):
            self._views.append(view)
            self._lengths.append(len(view))
            self._items += view

    def hooks(self, module: nn.Module) -> None:
        for table in private_torch.hooks(module):
            self._hooks.append(table)
            self._hooked.append(bool(table))

    def restore_containers(self) -> None:
        """Undoes what has been done to the lists, sets and dicts."""
        for container, then in self._containers:
            now, before = (list(chain(*_contents(side))) for side in (container, then))
            if len(now) != len(before) or not all(map(is_, now, before)):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(then)

    def containers_hold(self) -> bool:
        try:
            return list(map(len, self._views)) == self._lengths and all(
                map(is_, chain.from_iterable(self._views), self._items)
            )
        except RuntimeError:  # Another thread is changing one.
            return False

    def _changed_entries(self) -> list[tuple[object, object]]:
        """Each as it is and as it was. A constant may have been set again to the same value."""
        if all(map(is_, map(getitem, self._tables, self._keys), self._entries)):
            return []
        pairs = zip(map(getitem, self._tables, self._keys), self._entries, strict=True)
        return [pair for pair in pairs if pair[0] is not pair[1] and not _is_equal_constant(*pair)]

    def tensors_hold(self) -> bool:
        """Whether each tensor is where it was, with the shape and type that it had."""
        return self._forms.hold() and self._strides.hold() and self._is_unwritten()

    def _is_unwritten(self) -> bool:
        return self._addresses.hold() and self._versions.hold()

    def holds(self, root: nn.Module) -> bool:
        try:
            return (
                type(root) is self._kind
                and list(map(bool, self._hooks)) == self._hooked
                and not self._changed_entries()
                and not any(map(contains, self._lacking, self._absent))
                and list(map(len, self._spaces)) == self._sizes
                and list(map(next, map(reversed, self._spaces))) == self._newest  # type: ignore[arg-type]
                and all(map(is_, map(getattr, self._owners, self._names), self._attributes))
                and self.containers_hold()
                and list(map(type, self._objects)) == self._kinds
                and self.tensors_hold()
            )
        except (KeyError, ValueError):  # An attribute or a closure's variable has been deleted.
            return False

    def is_obsolete(self) -> bool:
        """Whether it keeps alive something that the module has let go of.

        One that fails only by a flag or a hook may well come to hold again.
        """
        try:
            replaced = any(type(then) not in SCALARS for _, then in self._changed_entries())
        except KeyError:
            return True
        return replaced or not self._is_unwritten() or not self.containers_hold()
