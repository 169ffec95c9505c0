"""An operation's PyTorch text, as a tree, so that a back end can turn numbers into arguments."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

Data: TypeAlias = bool | int | float | str | tuple[int, ...] | None


class Constant(NamedTuple):
    """A constant, with the name that it would have as a parameter.

    With a `keyword`, it is passed as `name=value`, and left out where it equals `default`.
    """

    name: str
    value: Data
    keyword: bool = False
    default: Data = None


class Operand(NamedTuple):
    """One of the operation's input tensors."""

    position: int = 0


class Call(NamedTuple):
    function: str
    arguments: tuple[Code, ...]


class Text(NamedTuple):
    """Python text of ours with a `{}` for each part. `loose` text needs brackets as a part."""

    template: str
    parts: tuple[Code, ...] = ()
    loose: bool = False


Code: TypeAlias = Constant | Operand | Call | Text
X = Operand(0)


def call(function: str, *arguments: Code) -> Call:
    return Call(function, arguments)


def option(name: str, value: Data, default: Data = None) -> Constant:
    return Constant(name, value, True, default)
