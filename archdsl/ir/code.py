"""An operation's PyTorch text, as a tree, so that a back end can turn numbers into arguments."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple, TypeAlias, TypeVar

_Side = TypeVar("_Side", int, int | Fraction)
Constant: TypeAlias = bool | int | float | str | tuple[int, ...] | None


class Value(NamedTuple):
    """A constant, with the name that it would have as a parameter.

    With a `keyword`, it is passed as `name=value`, and left out where it equals `default`.
    """

    name: str
    value: Constant
    keyword: bool = False
    default: Constant = None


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


Code: TypeAlias = Value | Operand | Call | Text
X = Operand(0)


def call(function: str, *arguments: Code) -> Call:
    return Call(function, arguments)


def option(name: str, value: Constant, default: Constant = None) -> Value:
    return Value(name, value, True, default)


def pair(value: tuple[_Side, _Side]) -> _Side | tuple[_Side, _Side]:
    """Rows and columns as one number, where they are equal."""
    return value[0] if value[0] == value[1] else value
