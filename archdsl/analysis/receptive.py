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
from archdsl.ir.shapes import Shape


class Field(NamedTuple):
    """A reach along each side, or none for a single position.

    `pooled`: every path has left the map's grid, and the spans are those of the last map.
    `gated`: beside the local paths, a gate or a norm's statistics read the whole map.
    `unknown`: a path leads through an opaque layer.
    """

    reaches: tuple[Reach, ...] = ()
    pooled: bool = False
    gated: bool = False
    unknown: bool = False

    def size(self, sides: int) -> tuple[int, ...]:
        return tuple([reach.size for reach in self.reaches]) or (1,) * sides


_STAY = sliding(0, 1, 1)
_POINT, _POOLED, _UNKNOWN = Field(), Field(pooled=True), Field(unknown=True)
_NAMED = {"point": _POINT, "all": _POOLED, "statistics": Field(gated=True), "unknown": _UNKNOWN}


class Fields(Paths[Field]):
    start = _POINT

    def layer(self, op: Op, inputs: tuple[Shape, ...]) -> Sequence[Field | None]:
        return _fields(op, inputs)

    def then(self, first: Field, second: Field) -> Field:
        if first.pooled or first.unknown or second is _POINT:
            return first
        if second.unknown or first is _POINT:
            return second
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
            return max(one, other, key=lambda field: field.size(0))
        if one.pooled or other.pooled:
            return (other if one.pooled else one)._replace(gated=True)
        point = (_STAY,) * len(one.reaches or other.reaches)
        reaches = tuple(map(Reach.union, one.reaches or point, other.reaches or point))
        return Field(reaches, False, one.gated or other.gated)


@lru_cache(maxsize=4096)
def _fields(op: Op, inputs: tuple[Shape, ...]) -> list[Field | None]:
    reads = op.reads(inputs)
    if reads != "unknown" and not op.outputs(*inputs)[0].sides:
        field = _POOLED
    elif isinstance(reads, str):
        field = _NAMED[reads]
    else:
        field = _POINT if reads.count(_STAY) == len(reads) else Field(reads)
    fields = [field if shape.sides or reads == "unknown" else _POOLED for shape in inputs]
    return [None if port in op.size_ports else each for port, each in enumerate(fields)]
