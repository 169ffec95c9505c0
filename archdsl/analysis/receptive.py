"""Receptive fields: the span of input rows and columns that one position of a map depends on.

Spans are followed with their offsets, and phase by phase after upsampling, so the result is the
widest span that a gradient would show on an input large enough to hide the edges.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from archdsl import limits
from archdsl.analysis.paths import Paths
from archdsl.ir.op import Op
from archdsl.ir.reach import Reach, sliding
from archdsl.ir.shapes import Ids, Map, Shape, Tokens


class Field(NamedTuple):
    """A reach along each side, or none for a single position.

    `pooled`: every path has left the map's grid, and the spans are those of the last map.
    `gated`: beside the local paths, a gate or a norm's statistics read the whole map.
    `whole`: a path reads every position, as attention does.
    `unknown`: a path leads through an opaque layer.
    """

    reaches: tuple[Reach, ...] = ()
    pooled: bool = False
    gated: bool = False
    unknown: bool = False
    whole: bool = False

    def size(self, sides: tuple[int, ...]) -> tuple[int, ...]:
        """On an input with these sides."""
        spans = tuple([reach.size for reach in self.reaches])
        return sides if self.whole else spans or (1,) * len(sides)


_STAY = sliding(0, 1, 1)
_POINT, _POOLED, _UNKNOWN = Field(), Field(pooled=True), Field(unknown=True)
_WHOLE = Field(whole=True)
_NAMED = {"point": _POINT, "all": _POOLED, "statistics": Field(gated=True), "unknown": _UNKNOWN}
_NAMED["whole"] = _WHOLE


class Fields(Paths[Field]):
    start = _POINT

    def layer(self, op: Op, inputs: tuple[Shape, ...]) -> Sequence[Field | None]:
        return _fields(op, inputs)

    def then(self, first: Field, second: Field) -> Field:
        if first.pooled or first.unknown or second is _POINT:
            return first
        if second.unknown or first is _POINT:
            return second
        if first.whole or second.whole:
            return _WHOLE._replace(pooled=second.pooled)
        if len(first.reaches) != len(second.reaches) and first.reaches and second.reaches:
            return _UNKNOWN  # A grid has become a sequence.
        reaches = tuple(map(Reach.then, first.reaches, second.reaches))
        reaches = reaches or first.reaches or second.reaches
        for reach in reaches:
            if reach.step > limits.SIZE:
                return first._replace(pooled=True)  # No input is as large as this stride.
        return Field(reaches, second.pooled, first.gated or second.gated)

    def either(self, one: Field, other: Field) -> Field:
        if one.unknown or other.unknown:
            return _UNKNOWN
        if one.pooled and other.pooled:
            return max(one, other, key=lambda field: (field.whole, field.size(())))
        if one.pooled or other.pooled:
            local = other if one.pooled else one
            return local._replace(gated=not local.whole)
        if one.whole or other.whole:
            return _WHOLE
        point = (_STAY,) * len(one.reaches or other.reaches)
        reaches = tuple(map(Reach.union, one.reaches or point, other.reaches or point))
        return Field(reaches, False, one.gated or other.gated)


@lru_cache(maxsize=4096)
def _fields(op: Op, inputs: tuple[Shape, ...]) -> list[Field | None]:
    reads = op.reads(inputs)
    if reads != "unknown" and not has_places(op.outputs(*inputs)[0]):
        field = _POOLED
    elif isinstance(reads, str):
        field = _NAMED[reads]
    else:
        field = _POINT if reads.count(_STAY) == len(reads) else Field(reads)
    fields = [_POINT if port in op.point_ports else field for port in range(len(inputs))]
    return [
        None if port in op.size_ports else each if has_places(shape) or each.unknown else _POOLED
        for port, (each, shape) in enumerate(zip(fields, inputs, strict=True))
    ]


def has_places(shape: Shape) -> bool:
    """Whether its positions lie somewhere in the input."""
    return isinstance(shape, Map | Tokens | Ids)
