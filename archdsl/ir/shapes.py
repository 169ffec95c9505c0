"""Tensor shapes, always without the batch.

A feature map is (channels, rows, columns), capsules are (count, size), a vector is (features,).
"""

from __future__ import annotations

from fractions import Fraction
from typing import TypeAlias

from archdsl import limits
from archdsl.diagnostics import Fault, LimitFault

Shape: TypeAlias = tuple[int, ...]
Stride: TypeAlias = tuple[int | Fraction, int | Fraction]
"""Input pixels per output pixel, along rows and columns. Below 1 when upsampling."""

UNIT_STRIDE: Stride = (1, 1)
_KINDS = {1: "a vector", 2: "capsules", 3: "a feature map"}


class VanishedFault(Fault):
    """A map has shrunk to nothing. A larger input may cure it."""


class MisalignedFault(Fault):
    """Maps that meet differ in rows or columns. Another input size may cure it."""


def show(shape: tuple[object, ...]) -> str:
    return "×".join(map(str, shape))


def show_pair(pair: tuple[object, object]) -> str:
    return str(pair[0]) if pair[0] == pair[1] else show(pair)


def require_rank(shape: Shape, rank: int, layer: str) -> None:
    if len(shape) == rank:
        return
    hint = {
        (3, 1): "put `flatten` before it, or `global_avg_pool -> flatten`",
        (2, 1): "put `flatten` before it",
        (3, 2): "put `capsules(size)` before it",
    }.get((len(shape), rank), "`reshape` gives a tensor another shape")
    found = f"{_KINDS[len(shape)]} of {show(shape)}"
    raise Fault(f"`{layer}` needs {_KINDS[rank]}, but gets {found}", hint)


def times(a: Stride, b: Stride) -> Stride:
    return a if b == UNIT_STRIDE else (_plain(a[0] * b[0]), _plain(a[1] * b[1]))


def over(a: Stride, b: Stride) -> Stride:
    return a if b == UNIT_STRIDE else (_plain(Fraction(a[0], b[0])), _plain(Fraction(a[1], b[1])))


def _plain(number: int | Fraction) -> int | Fraction:
    if max(number.numerator, number.denominator).bit_length() > limits.NUMBER_BITS:
        raise LimitFault(f"the strides so far multiply past the limit of {limits.NUMBER_BITS} bits")
    return number.numerator if number.denominator == 1 else number
