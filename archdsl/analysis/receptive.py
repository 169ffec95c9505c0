"""Receptive fields: the span of input rows and columns that one position of a map depends on.

Spans are followed with their offsets, and phase by phase after upsampling, so the result is the
widest span that a gradient would show on an input large enough to hide the edges.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from math import ceil, floor, gcd, lcm
from typing import NamedTuple

from archdsl import limits
from archdsl.analysis.paths import Paths
from archdsl.ir.op import Op
from archdsl.ir.ops import norms, spatial, weighted
from archdsl.ir.ops.windows import total_padding
from archdsl.ir.shapes import Shape

_MOST_PHASES = 256
"""A pattern that takes longer to repeat is cut off here, which makes the result approximate."""
_HALF = Fraction(1, 2)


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
        return _sampled(period, later.step // shared * self.step, at)

    def union(self, other: Reach) -> Reach:
        if self.step * len(other.spans) != other.step * len(self.spans):
            return max(self, other, key=lambda reach: reach.size)  # They drift apart.

        def at(position: int) -> tuple[int, int]:
            one, two = self.at(position), other.at(position)
            return min(one[0], two[0]), max(one[1], two[1])

        period = lcm(len(self.spans), len(other.spans))
        return _sampled(period, self.step * period // len(self.spans), at)


def _sampled(period: int, step: int, at: Callable[[int], tuple[int, int]]) -> Reach:
    if period > _MOST_PHASES:
        period, step = _MOST_PHASES, round(Fraction(step * _MOST_PHASES, period))
    return Reach(step, tuple([at(position) for position in range(period)]))


class Field(NamedTuple):
    """`pooled`: every path has left the map's grid, and the spans are those of the last map.

    `gated`: beside the local paths, a gate or a norm's statistics read the whole map.
    """

    rows: Reach
    columns: Reach
    pooled: bool = False
    gated: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size


_POINT = Field(Reach(1, ((0, 0),)), Reach(1, ((0, 0),)))
_POOLED = _POINT._replace(pooled=True)
_GATED = _POINT._replace(gated=True)


class Fields(Paths[Field]):
    start = _POINT

    def layer(self, op: Op, inputs: Sequence[Shape], output: Shape, port: int) -> Field | None:
        if port and isinstance(op, spatial.Resize | spatial.Crop):
            return None  # Only the size of `like` is read.
        if len(output) != 3 or len(inputs[0]) != 3:
            return _POOLED
        if isinstance(op, norms.GroupNorm | norms.InstanceNorm):
            return _GATED
        if op.category in ("merge", "norm", "activation", "dropout"):
            return _POINT
        return _field(op, inputs[0][1:], output[1:])

    def then(self, first: Field, second: Field) -> Field:
        if first.pooled or second is _POINT:
            return first
        rows, columns = first.rows.then(second.rows), first.columns.then(second.columns)
        if max(rows.step, columns.step) > limits.SIZE:
            return first._replace(pooled=True)  # No input is as large as this stride.
        return Field(rows, columns, second.pooled, first.gated or second.gated)

    def either(self, one: Field, other: Field) -> Field:
        if one.pooled and other.pooled:
            return max(one, other, key=lambda field: field.size)
        if one.pooled or other.pooled:
            return (other if one.pooled else one)._replace(gated=True)
        rows, columns = one.rows.union(other.rows), one.columns.union(other.columns)
        return Field(rows, columns, False, one.gated or other.gated)


@lru_cache(maxsize=1024)
def _field(op: Op, source: Shape, result: Shape) -> Field:
    adaptive = isinstance(op, spatial.AdaptiveAvgPool) and result != (1, 1)
    if op.window() is None and not adaptive:
        return _POOLED
    field = Field(*(_reach(op, axis, source[axis], result[axis]) for axis in (0, 1)))  # type: ignore[arg-type]
    return _POINT if field == _POINT else field


def _reach(op: Op, axis: int, source: int, result: int) -> Reach:
    """What a layer reads along one side, which is `source` long before it and `result` after."""
    ratio = Fraction(source, result)
    if isinstance(op, spatial.AdaptiveAvgPool):
        return _scaled(ratio, lambda i: (floor(i * ratio), ceil((i + 1) * ratio) - 1))
    if isinstance(op, spatial.Upsample | spatial.Resize) and op.mode == "bilinear":
        corners = isinstance(op, spatial.Upsample) and op.align_corners
        ratio = Fraction(source - 1, max(result - 1, 1)) if corners else ratio
        shift = 0 if corners else _HALF * (ratio - 1)
        return _scaled(ratio, lambda i: (floor(i * ratio + shift), ceil(i * ratio + shift)))
    if isinstance(op, spatial.Upsample | spatial.Resize | spatial.PixelShuffle):
        return _scaled(ratio, lambda i: (floor(i * ratio), floor(i * ratio)))
    if isinstance(op, weighted.ConvTranspose):
        kernel, stride, zeros = op.kernel[axis], op.stride[axis], op.padding[axis]

        def at(i: int) -> tuple[int, int]:
            last = (i + zeros) // stride
            return min((i + zeros - kernel) // stride + 1, last), last

        return _sampled(stride, 1, at)
    first = 0
    if isinstance(op, weighted.Conv | spatial.MaxPool | spatial.AvgPool):
        first = -(total_padding(op.padding, op.window(), op.stride)[axis] // 2)
    elif isinstance(op, spatial.ZeroPad):
        first = -op.before[axis]
    elif isinstance(op, spatial.Crop):
        first = (source - result) // 2
    window = op.window()
    assert window is not None
    return Reach(int(op.step()[axis]), ((first, first + window[axis] - 1),))


def _scaled(ratio: Fraction, at: Callable[[int], tuple[int, int]]) -> Reach:
    return _sampled(ratio.denominator, ratio.numerator, at)
