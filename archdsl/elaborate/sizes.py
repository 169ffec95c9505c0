"""When only the input's size is at fault, finds sizes that work, by trying them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence

from archdsl.diagnostics import Fault, listed
from archdsl.ir.shapes import Map, MisalignedFault, Shape, VanishedFault, show

_LARGEST = 8192
_NEAR = 64


class OutOfSteps(Exception):
    """The trials have used up their share of the work."""


def size_hint(
    faults: Sequence[Fault], shape: Shape, faults_on: Callable[[Shape], Sequence[Fault]]
) -> str | None:
    sized = all(isinstance(fault, VanishedFault | MisalignedFault) for fault in faults)
    if not faults or not sized or not shape.sides:
        return None
    try:
        return _search(isinstance(faults[0], VanishedFault), shape, faults_on)
    except OutOfSteps:
        return None


def _search(
    vanished: bool, shape: Shape, faults_on: Callable[[Shape], Sequence[Fault]]
) -> str | None:
    rows, columns = shape.sides[0], shape.sides[-1]

    def square(side: int) -> Shape:
        return Map.of(shape.channels, [side] * len(shape.sides))

    def first(sides: Iterable[int]) -> list[int]:
        return next(([side] for side in sides if not faults_on(square(side))), [])

    def survives(side: int) -> bool:
        return not any(isinstance(f, VanishedFault) for f in faults_on(square(side)))

    if vanished:
        least = bisect_left(range(_LARGEST + 1), True, min(rows, columns, _LARGEST), key=survives)
        found = first(range(least, min(least + _NEAR, _LARGEST + 1)))
        return f"the smallest input that works is {show(square(*found))}" if found else None

    def nearest(side: int) -> list[int]:
        if rows != columns and first([side]):
            return [side]
        above = first(range(side + 1, side + _NEAR + 1))
        return first(range(side - 1, max(side - _NEAR - 1, 0), -1)) + above if above else []

    if rows == columns:
        sizes = [show(square(side)) for side in nearest(rows)]
        return f"the nearest inputs that work are {listed(sizes)}" if sizes else None
    down, across = nearest(rows), nearest(columns)
    if not down or not across:
        return None
    sides = f"{listed(down, 'or')} rows and {listed(across, 'or')} columns"
    return f"the nearest sizes that work are {sides}"
