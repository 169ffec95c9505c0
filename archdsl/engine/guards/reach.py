"""Follows which objects the traced code can get hold of, and puts each under the watch.

Code gets an object from its arguments, its closure, a global that it names, or an attribute of
an object that it has. Which attribute is taken of which object is not known, so every name that
any line takes is looked up in every object reached.
"""

from __future__ import annotations

import enum
import functools
from collections import deque
from collections.abc import Mapping
from types import (
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch import Tensor, nn

from archdsl import private_torch
from archdsl.engine.guards import allowed
from archdsl.engine.guards.watch import Watch

_DESCRIPTORS = (
    *(MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType, GetSetDescriptorType),
    type(vars(functools._CacheInfo)["hits"]),  # A field of a named tuple.
)
_IMMUTABLE_CLASS = 1 << 8
_HEAP_CLASS = 1 << 9
_LONGEST_CONTAINER = 10_000


class Unwatchable(Exception):
    """The code can reach something whose changes would go unnoticed. The text says what."""


class Inert:
    """The base of the engine's own attributes on a module, which the module's code never reads."""


class Reach:
    def __init__(self, root: nn.Module, watch: Watch) -> None:
        self._root, self._watch = root, watch
        self.functions: dict[int, list[FunctionType]] = {}
        """The functions reached, by the id of their code."""
        self._seen: dict[int, object] = {}
        self._names = {"forward", private_torch.COMPILED_CALL, *private_torch.MODULE_PLUMBING}
        self.any_name = False
        self._unread: dict[str, list[tuple[Mapping[str, Any], bool]]] = {}
        """For each name not yet taken: where it is defined, and whether that is an instance."""
        self._waiting: deque[tuple[object, str]] = deque()

    def has(self, value: object) -> bool:
        return id(value) in self._seen

    def add(self, value: object, name: str) -> None:
        """The code has got hold of `value`, which messages call `name`."""
        self._waiting.append((value, name))
        self._settle()

    def take(self, name: str) -> None:
        """The code takes an attribute of this name."""
        if name not in self._names:
            self._names.add(name)
            for space, _ in self._unread.pop(name, ()):
                self._read(space, name)
            self._settle()

    def take_any(self, code: CodeType) -> None:
        """The code takes attributes by names that it computes."""
        for constant in code.co_consts:
            if type(constant) is str:
                self.take(constant)
        if not self.any_name:
            self.any_name = True
            for name, spaces in list(self._unread.items()):
                for space, is_instance in spaces:
                    if is_instance and name not in _module_attributes():
                        self._read(space, name)
            self._settle()

    def enter(self, function: FunctionType) -> None:
        """The function runs, so it has its defaults and its closure."""
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._watch.attribute(function, name)
        self.add((function.__defaults__, function.__kwdefaults__), "a default argument")
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._watch.attribute(cell, "cell_contents")
            self.add(cell.cell_contents, name)

    def _settle(self) -> None:
        while self._waiting:
            value, name = self._waiting.popleft()
            if type(value) not in allowed.SCALARS and id(value) not in self._seen:
                self._seen[id(value)] = value
                if not self._admit(value, name):
                    raise Unwatchable(f"uses `{name}`, which the engine cannot watch")

    def _follow(self, name: str, *values: object) -> bool:
        self._waiting.extend([(value, name) for value in values])
        return True

    def _admit(self, value: Any, name: str) -> bool:
        kind = type(value)
        if id(value) in allowed.native() or issubclass(kind, Inert | enum.Enum | enum.EnumType):
            return True
        if kind in (Tensor, nn.Parameter):
            if value.layout is not torch.strided or value.is_nested or value.is_quantized:
                return False
            self._watch.tensor(value)
            return not vars(value) or self._namespace(vars(value), True)
        if kind is FunctionType:
            self.functions.setdefault(id(value.__code__), []).append(value)
            return not vars(value) or self._namespace(vars(value), True)
        if kind is MethodType:
            return self._follow(name, value.__func__, value.__self__)
        if kind in (staticmethod, classmethod):
            return self._follow(name, value.__func__)
        if kind is property:
            return self._follow(name, value.fget)
        if kind is functools.partial:
            return self._follow(name, value.func, value.args, value.keywords)
        if kind is slice:
            return self._follow(name, value.start, value.stop, value.step)
        if kind in _DESCRIPTORS:
            return True
        if issubclass(kind, type):
            return self._class(value)
        return not issubclass(kind, ModuleType | Tensor) and self._instance(value, name)

    def _class(self, kind: type) -> bool:
        if issubclass(kind, BaseException) and kind.__module__ == "builtins":
            return True
        if not kind.__flags__ & _HEAP_CLASS or kind.__flags__ & _IMMUTABLE_CLASS:
            return False  # It is written in C.
        if "__slots__" in vars(kind) and vars(kind)["__slots__"]:
            return False
        self._follow(kind.__name__, *kind.__bases__)
        for name, member in vars(kind).items():
            if name.startswith("__") and type(member) in (FunctionType, staticmethod):
                self._read(vars(kind), name)  # Python calls these without naming them.
        return self._namespace(vars(kind), False)

    def _instance(self, value: Any, name: str) -> bool:
        kind = type(value)
        if isinstance(value, tuple | frozenset | list | set | dict):
            if len(value) > _LONGEST_CONTAINER:
                return False
            if not isinstance(value, tuple | frozenset):
                self._watch.container(value)
            self._follow(name, *value, *(value.values() if isinstance(value, dict) else ()))
            if kind in (tuple, frozenset, *allowed.CONTAINERS):
                return True
        elif not hasattr(value, "__dict__") or type(kind).__name__ == "pybind11_type":
            return False
        self._follow(name, kind)
        if value is not self._root:
            self._watch.class_of(value)
        if isinstance(value, nn.Module):
            self._watch.hooks(value)
            self._follow(name, *private_torch.members(value))
            tables = set(map(id, (*private_torch.members(value), *private_torch.hooks(value))))
            for key, table in vars(value).items():
                if id(table) in tables:
                    self._watch.entry(vars(value), key)
        return not hasattr(value, "__dict__") or self._namespace(vars(value), True)

    def _namespace(self, space: Mapping[str, Any], is_instance: bool) -> bool:
        self._watch.namespace(space)
        every = is_instance and self.any_name
        for name in space:
            if name in self._names or (every and name not in _module_attributes()):
                self._read(space, name)
            else:
                self._unread.setdefault(name, []).append((space, is_instance))
        return True

    def _read(self, space: Mapping[str, Any], name: str) -> None:
        self._watch.entry(space, name)
        self._waiting.append((space[name], name))


@functools.cache
def _module_attributes() -> frozenset[str]:
    return frozenset(vars(nn.Module()))
