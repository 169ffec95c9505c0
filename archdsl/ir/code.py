"""An operation's PyTorch text, as a tree, so that a back end can turn numbers into arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from archdsl.ir.terms import Term

Data: TypeAlias = bool | int | float | str | tuple[int, ...] | None


class Constant(NamedTuple):
    """A constant, with the name that it would have as a parameter.

    With a `keyword`, it is passed as `name=value`, and left out where it equals `default`.
    """

    name: str
    value: Data
    keyword: bool = False
    default: Data = None


class Symbolic(NamedTuple):
    """A formula in a constant's place, whose value is of this `kind`: int, float or bool.

    As a Fraction it is passed on exactly, to a block that computes with it.
    """

    name: str
    term: Term
    kind: type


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


Code: TypeAlias = Constant | Symbolic | Operand | Call | Text
X = Operand(0)
KEYWORD = "{}={}"


def call(function: str, *arguments: Code) -> Call:
    return Call(function, arguments)


def keyword(name: str, code: Code) -> Code:
    return Text(KEYWORD, (Text(name), code))


def option(name: str, value: Data, default: Data = None) -> Constant:
    return Constant(name, value, True, default)
