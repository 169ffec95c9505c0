"""A snapshot of the Python state that a traced pass read, which is quick to compare."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from archdsl import private_torch

_form = attrgetter("shape", "dtype", "device", "requires_grad")


def _contents(container: Collection[Any]) -> tuple[Collection[Any], ...]:
    return (container.keys(), container.values()) if isinstance(container, dict) else (container,)


class Watch:
    """Holds while nothing that was read has changed, but for the values in tensors.

    With `frozen`, those count too. It does not keep the root module itself alive.
    """

    def __init__(self, root: nn.Module, frozen: bool) -> None:
        self._kind, self._frozen = type(root), frozen
        self.tensors: list[Tensor] = []
        self._forms: list[object] = []
        self._strides: list[object] = []
        self._writes: list[tuple[int, int]] = []
        self._objects: list[object] = []
        self._kinds: list[type] = []
        self._spaces: list[Mapping[str, object]] = []
        self._copies: list[dict[str, object]] = []
        self._tables: list[dict[str, object]] = []
        self._keys: list[str] = []
        self._owners: list[object] = []
        self._names: list[str] = []
        self._entries: list[object] = []
        self._attributes: list[object] = []
        self._containers: list[tuple[Any, Any]] = []
        self._views: list[Collection[object]] = []
        self._lengths: list[int] = []
        self._items: list[object] = []
        self._hooks: list[Collection[object]] = []
        self._hooked: list[bool] = []

    def tensor(self, x: Tensor) -> None:
        self.tensors.append(x)
        self._forms.append(_form(x))
        self._strides.append(x.stride())
        if self._frozen:
            self._writes.append(_writes(x))

    def class_of(self, instance: object) -> None:
        self._objects.append(instance)
        self._kinds.append(type(instance))

    def namespace(self, space: Mapping[str, object]) -> None:
        """The attributes of an object or a class, each of which must stay equal."""
        self._spaces.append(space)
        self._copies.append(dict(space))

    def entry(self, table: dict[str, object], key: str) -> None:
        """A global or an attribute, which must stay the same object, or stay undefined."""
        self._tables.append(table)
        self._keys.append(key)
        self._entries.append(table.get(key))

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

    def restore_containers(self) -> bool:
        """Undoes what has been done to the lists, sets and dicts. Says if there was anything."""
        if self._containers_hold():
            return False
        for container, then in self._containers:
            now, before = (list(chain(*_contents(side))) for side in (container, then))
            if len(now) != len(before) or not all(map(is_, now, before)):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(then)
        return True

    def _containers_hold(self) -> bool:
        return list(map(len, self._views)) == self._lengths and all(
            map(is_, chain.from_iterable(self._views), self._items)
        )

    def tensors_hold(self) -> bool:
        """Whether each tensor is where it was, with the shape and type that it had."""
        return (
            list(map(_form, self.tensors)) == self._forms
            and list(map(Tensor.stride, self.tensors)) == self._strides
            and (not self._frozen or list(map(_writes, self.tensors)) == self._writes)
        )

    def holds(self, root: nn.Module) -> bool:
        try:
            return (
                type(root) is self._kind
                and list(map(bool, self._hooks)) == self._hooked
                and all(map(is_, map(dict.get, self._tables, self._keys), self._entries))
                and all(map(is_, map(getattr, self._owners, self._names), self._attributes))
                and self._containers_hold()
                and list(map(type, self._objects)) == self._kinds
                and self._spaces == self._copies
                and self.tensors_hold()
            )
        except (RuntimeError, ValueError):  # An array has taken an attribute's place.
            return False


def _writes(x: Tensor) -> tuple[int, int]:
    return private_torch.version(x), x.data_ptr()
