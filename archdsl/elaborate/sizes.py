"""When only the input's size is at fault, finds sizes that work, by trying them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from archdsl.diagnostics import Fault, listed
from archdsl.ir.shapes import MisalignedFault, Shape, VanishedFault, show

_FARTHEST = 512
_NEAR = 64


def size_hint(
    faults: Sequence[Fault], shape: Shape, works_on: Callable[[Shape], bool | None]
) -> str | None:
    """`works_on` gives None when it has run out of steps."""
    sized = all(isinstance(fault, VanishedFault | MisalignedFault) for fault in faults)
    if not faults or not sized or len(shape) != 3:
        return None
    channels, rows, columns = shape

    def first(sides: Iterable[int]) -> list[int]:
        for side in sides:
            verdict = works_on((channels, side, side))
            if verdict is not False:
                return [side] if verdict else []
        return []

    if isinstance(faults[0], VanishedFault):
        found = first(range(min(rows, columns) + 1, min(rows, columns) + _FARTHEST))
        return f"the smallest input that works is {show((channels, *found * 2))}" if found else None

    def nearest(side: int) -> list[int]:
        if rows != columns and first([side]):
            return [side]
        above = first(range(side + 1, side + _NEAR + 1))
        return first(range(side - 1, max(side - _NEAR - 1, 0), -1)) + above if above else []

    if rows == columns:
        sizes = [show((channels, side, side)) for side in nearest(rows)]
        return f"the nearest inputs that work are {listed(sizes)}" if sizes else None
    down, across = nearest(rows), nearest(columns)
    if not down or not across:
        return None
    sides = f"{listed(down, 'or')} rows and {listed(across, 'or')} columns"
    return f"the nearest sizes that work are {sides}"
