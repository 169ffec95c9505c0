"""What each line of a function may read and do, found from its bytecode."""

from __future__ import annotations

import dis
from collections import OrderedDict
from functools import lru_cache
from itertools import takewhile
from types import CodeType, MappingProxyType
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_BOOKKEEPING = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")
_EFFECTS = {
    "STORE_ATTR": "sets the attribute `{}`",
    "DELETE_ATTR": "deletes the attribute `{}`",
    "STORE_GLOBAL": "sets the global `{}`",
    "DELETE_GLOBAL": "deletes the global `{}`",
    "IMPORT_NAME": "imports `{}`",
    "LOAD_BUILD_CLASS": "defines a class",
}
_ITEM_WRITES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_MUTATORS = frozenset({*dir(list), *dir(set), *dir(OrderedDict)}) - {
    *(*dir(tuple), *dir(frozenset), *dir(MappingProxyType))
} | {"__init__"}
_REFLECTIVE = frozenset(
    {"__dict__", "__globals__", "__closure__", "__self__", "__subclasses__", "__getattribute__"}
    | {"__setattr__", "__delattr__", "__reduce__", "__reduce_ex__", "gi_frame"}
)


class Line(NamedTuple):
    globals: list[list[str]]
    """Each global that it loads, followed by the attributes that it takes of it in a row."""
    attributes: list[str]
    """Every attribute that it takes of anything."""
    effects: list[str]
    """What it does besides computing, in words."""
    named: list[list[str]]
    """The `globals` that are a `getattr` or `hasattr` whose name is written out."""
    writes: list[bool]
    """For each way in which it may change a container, whether that can happen on a later line."""


class Reading(NamedTuple):
    lines: dict[int | None, Line]
    handles_errors: bool
    """Whether it has a `try` or a `with`, whose handler would run on if a trace were stopped."""


@lru_cache(maxsize=4096)
def read(code: CodeType) -> Reading:
    lines: dict[int | None, Line] = {}
    path: list[str] = []
    handles_errors = False
    instructions = [i for i in dis.get_instructions(code) if i.opname not in _BOOKKEEPING]
    for place, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        number = instruction.positions.lineno if instruction.positions else None
        line = lines.setdefault(number, Line([], [], [], [], []))
        if operation in _ATTRIBUTE_LOADS:
            line.attributes.append(name)
            path.append(name)
            if name in _MUTATORS:
                is_call = operation == "LOAD_METHOD" or "NULL" in instruction.argrepr
                line.writes.append(not is_call)
            if name in _REFLECTIVE:
                line.effects.append(f"uses `{name}`")
            continue
        path = []
        if operation == "LOAD_GLOBAL":
            path.append(name)
            line.globals.append(path)
            if name in ("getattr", "hasattr") and (named := _named(instructions[place + 1 :])):
                line.attributes.append(named)
                line.named.append(path)
                line.writes.extend([True] * (named in _MUTATORS))
        elif operation in _ITEM_WRITES or (operation == "BINARY_OP" and "=" in instruction.argrepr):
            line.writes.append(False)
        elif operation in _EFFECTS:
            line.effects.append(_EFFECTS[operation].format(name))
        elif operation in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars:
            line.effects.append(f"sets the outer variable `{name}`")
        handles_errors |= operation == "PUSH_EXC_INFO"
    return Reading(lines, handles_errors)


def _named(following: list[dis.Instruction]) -> str | None:
    """The name in a call such as `getattr(self.a, "name")` or `getattr(a, "name", default)`."""
    loads = list(takewhile(lambda i: i.opname.startswith("LOAD_"), following))
    pushes = [i for i in loads if i.opname not in _ATTRIBUTE_LOADS]
    call = following[len(loads)]
    if call.opname != "CALL" or call.argval != len(pushes) or len(pushes) < 2:
        return None
    name = pushes[1].argval if pushes[1].opname == "LOAD_CONST" else None
    return name if type(name) is str and name not in _REFLECTIVE else None
