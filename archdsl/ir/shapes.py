"""Tensor shapes, always without the batch, and strides.

A shape is a tuple that knows its kind. Ask it for `channels` and `sides`: the rank does not tell
the kind, and the channels are not always first.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction
from math import prod
from typing import ClassVar, Self, TypeAlias, TypeVar

from archdsl import limits
from archdsl.diagnostics import Fault, LimitFault
from archdsl.ir.sizes import Variable, surely

_Side = TypeVar("_Side", int, int | Fraction)
Stride: TypeAlias = tuple[int | Fraction, ...]
"""Input positions for each output position, along each side. Below 1 when upsampling.

A tensor without sides keeps the stride of the last map before it.
"""


_SIDES = ((), (".length",), (".rows", ".columns"), (".depth", ".rows", ".columns"))


class Shape(tuple[int, ...]):
    """Equal to the plain tuple of its numbers, but never to a shape of another kind."""

    __slots__ = ()
    noun: ClassVar[str] = "a tensor"

    @property
    def channel_dim(self) -> int:
        """Where torch finds the channels, with the batch in front."""
        return 1

    @property
    def channels(self) -> int:
        return self[0]

    @property
    def positions(self) -> tuple[int, ...]:
        """Every axis but the channels."""
        return self[1:]

    @property
    def sides(self) -> tuple[int, ...]:
        """The axes along which a window slides. Only a map has any."""
        return ()

    @property
    def size(self) -> int:
        return prod(self)

    def with_channels(self, channels: int) -> Self:
        return type(self)((channels, *self[1:]))

    def axis_names(self) -> tuple[str, ...]:
        """Each starts with a dot, as after a label."""
        return (".channels", *_SIDES[len(self) - 1]) if self else ()

    def matches(self, other: Shape) -> bool:
        """Whether one can stand for the other. Capsules can for a map with one side."""
        return self == other or ({type(self), type(other)} == {Map, Capsules} and self == other[:])

    def __eq__(self, other: object) -> bool:
        kinds_differ = type(other) is not type(self) and isinstance(other, Shape)
        return not kinds_differ and tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class Vector(Shape):
    """(features,), which count as its channels."""

    __slots__ = ()
    noun = "a vector"


class Map(Shape):
    """(channels, *sides), with one to three sides."""

    __slots__ = ()
    noun = "a feature map"

    @property
    def sides(self) -> tuple[int, ...]:
        return self[1:]

    @classmethod
    def of(cls, channels: int, sides: Iterable[int]) -> Self:
        return cls((channels, *sides))


class Capsules(Shape):
    """(count, size). Layers that act on channels take each capsule for one."""

    __slots__ = ()
    noun = "capsules"


class Tokens(Shape):
    """(*positions, channels): a sequence of tokens or, with two or three positions, a grid."""

    __slots__ = ()
    noun = "tokens"

    @property
    def channel_dim(self) -> int:
        return len(self)

    @property
    def channels(self) -> int:
        return self[-1]

    @property
    def positions(self) -> tuple[int, ...]:
        return self[:-1]

    def with_channels(self, channels: int) -> Self:
        return type(self)((*self[:-1], channels))

    def axis_names(self) -> tuple[str, ...]:
        return (*_SIDES[len(self) - 1], ".channels")


class Windows(Tokens):
    """(*counts, *window, channels): how many lie along each side of a grid, and their sides."""

    __slots__ = ()
    noun = "windows"

    @property
    def counts(self) -> tuple[int, ...]:
        return self[: len(self) // 2]

    @property
    def window(self) -> tuple[int, ...]:
        return self[len(self) // 2 : -1]

    def axis_names(self) -> tuple[str, ...]:
        sides = _SIDES[len(self) // 2]
        return (*[f".window_{side[1:]}" for side in sides], *sides, ".channels")


class Ids(Shape):
    """(count,) integers, one for each token."""

    __slots__ = ()
    noun = "token ids"

    @property
    def channel_dim(self) -> int:
        """Past the last axis: ids have no channels of their own."""
        return 2

    @property
    def channels(self) -> int:
        return 1

    @property
    def positions(self) -> tuple[int, ...]:
        return self[:]

    def axis_names(self) -> tuple[str, ...]:
        return _SIDES[1]


class VanishedFault(Fault):
    """A map has shrunk to nothing. A larger input may cure it."""


class MisalignedFault(Fault):
    """Maps that meet differ in their sides. Another input size may cure it."""


def written(numbers: tuple[int, ...]) -> Shape:
    """The shape that a spec means by these numbers."""
    return Vector(numbers) if len(numbers) == 1 else Map(numbers)


def show(shape: Iterable[object]) -> str:
    return "×".join(map(str, shape))


def folded(sides: tuple[_Side, ...]) -> _Side | tuple[_Side, ...]:
    """One number for all sides where they are equal. No sides at all give 1."""
    if not sides:
        return 1
    return sides[0] if all(surely(side == sides[0]) for side in sides[1:]) else sides


def show_folded(sides: Sequence[object]) -> str:
    return show(sides[:1] if sides.count(sides[0]) == len(sides) else sides)


def require_kind(shape: Shape, layer: str, *kinds: type[Shape]) -> None:
    """The message names the first of the kinds."""
    if isinstance(shape, kinds):
        return
    hints: dict[tuple[type, type], str] = {
        (Map, Vector): "put `flatten` before it, or `global_avg_pool -> flatten`",
        (Capsules, Vector): "put `flatten` before it",
        (Map, Capsules): "put `capsules(size)` before it",
        (Map, Tokens): "put `tokens` before it",
        (Vector, Tokens): "put `tokens` before it",
        (Tokens, Map): "put `to_map` before it",
        (Tokens, Vector): "put `token(0)` or `global_avg_pool` before it",
        (Tokens, Windows): "put `windows(size)` before it",
        (Windows, Map): "put it after the windows are joined again, and after `to_map`",
        (Ids, kinds[0]): "put `embedding(words, width)` before it",
        (type(shape), Ids): "declare the input as `ids(count)`",
    }
    hint = hints.get((type(shape), kinds[0]), "`reshape` gives a tensor another shape")
    raise Fault(f"`{layer}` needs {kinds[0].noun}, but gets {shape.noun} of {show(shape)}", hint)


def is_unit(sides: Sequence[object]) -> bool:
    return sides.count(1) == len(sides)


def stride_on(shape: Shape, stride: Stride) -> Stride:
    """The stride with one entry for each side of the shape, if that is a map."""
    count = len(shape.sides)
    if count in (0, len(stride)):
        return stride
    return (one,) * count if not isinstance(one := folded(stride), tuple) else (1,) * count


def times(first: Stride, second: Stride) -> Stride:
    """One stride after another. If they are for different numbers of sides, the second's count."""
    if len(first) != len(second):
        if not second:
            return first
        first = stride_on(Map.of(1, [1] * len(second)), first)
    if is_unit(second):
        return first
    if is_unit(first):
        return second
    return tuple([_plain(a * b) for a, b in zip(first, second, strict=True)])


def over(whole: Stride, first: Stride) -> Stride:
    """The stride that follows `first` to make up the whole."""
    if is_unit(first) or not whole:
        return whole
    if len(first) != len(whole):
        first = stride_on(Map.of(1, [1] * len(whole)), first)
    if first == whole:
        return (1,) * len(whole)
    return tuple([ratio(a, b) for a, b in zip(whole, first, strict=True)])


def ratio(a: int | Fraction, b: int | Fraction) -> int | Fraction:
    if isinstance(a, Variable) or isinstance(b, Variable):
        return a / b  # type: ignore[return-value]
    if type(a) is int and type(b) is int and not a % b:
        return a // b
    return _plain(Fraction(a, b))


def _plain(number: int | Fraction) -> int | Fraction:
    if max(number.numerator, number.denominator).bit_length() > limits.NUMBER_BITS:
        raise LimitFault(f"the strides so far multiply past the limit of {limits.NUMBER_BITS} bits")
    return number.numerator if number.denominator == 1 else number
