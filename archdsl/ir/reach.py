"""Which positions of a map an operation reads, for receptive fields."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from math import gcd, lcm
from typing import Literal, NamedTuple, TypeAlias

_MOST_PHASES = 256
"""A pattern that takes longer to repeat is cut off here, which makes the result approximate."""


class Reach(NamedTuple):
    """Along one side: the first and last source position that each position reads.

    After `len(spans)` positions the pattern repeats, `step` source positions further on.
    """

    step: int
    spans: tuple[tuple[int, int], ...]

    def at(self, position: int) -> tuple[int, int]:
        rounds, phase = divmod(position, len(self.spans))
        first, last = self.spans[phase]
        return first + rounds * self.step, last + rounds * self.step

    @property
    def size(self) -> int:
        return max([last - first for first, last in self.spans]) + 1

    def then(self, later: Reach) -> Reach:
        if len(self.spans) == len(later.spans) == 1:
            (first, last), (back, ahead) = self.spans[0], later.spans[0]
            span = (first + back * self.step, last + ahead * self.step)
            return Reach(self.step * later.step, (span,))

        def at(position: int) -> tuple[int, int]:
            first, last = later.at(position)
            return self.at(first)[0], self.at(last)[1]

        shared = gcd(len(self.spans), later.step)
        period = len(later.spans) * len(self.spans) // shared
        return sampled(period, later.step // shared * self.step, at)

    def union(self, other: Reach) -> Reach:
        if self.step * len(other.spans) != other.step * len(self.spans):
            return max(self, other, key=lambda reach: reach.size)  # They drift apart.

        def at(position: int) -> tuple[int, int]:
            one, two = self.at(position), other.at(position)
            return min(one[0], two[0]), max(one[1], two[1])

        period = lcm(len(self.spans), len(other.spans))
        return sampled(period, self.step * period // len(self.spans), at)


def sampled(period: int, step: int, at: Callable[[int], tuple[int, int]]) -> Reach:
    if period > _MOST_PHASES:
        period, step = _MOST_PHASES, round(Fraction(step * _MOST_PHASES, period))
    return Reach(step, tuple([at(position) for position in range(period)]))


def sliding(first: int, window: int, stride: int) -> Reach:
    """A window that starts at source position `first` and moves on by its stride."""
    return Reach(stride, ((first, first + window - 1),))


def in_windows(size: int, shift: int) -> Reach:
    """Each position reads its own window, of those that start at `shift`."""

    def at(position: int) -> tuple[int, int]:
        first = position - (position - shift) % size
        return first, first + size - 1

    return sampled(size, size, at)


def scaled(ratio: Fraction, at: Callable[[int], tuple[int, int]]) -> Reach:
    """For a side that is resized, with `ratio` source positions to each of its own."""
    return sampled(ratio.denominator, ratio.numerator, at)


Reads: TypeAlias = tuple[Reach, ...] | Literal["point", "statistics", "whole", "all", "unknown"]
"""What one position of an output reads of an input: a reach along each side, or in a word.

`point` is the same position, and `statistics` that and sums over the whole map. With `whole` it
reads every position and keeps its own place, as in attention; with `all` it has no place left.
"""
