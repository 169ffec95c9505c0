"""A network's figures over a grid of arguments. A point that does not compile keeps its reason."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from math import prod
from typing import NamedTuple, TypeAlias

from archdsl.analysis.summary import Totals, summarise
from archdsl.diagnostics import ArchError, SpecError
from archdsl.elaborate.network import elaborate
from archdsl.elaborate.program import Program
from archdsl.elaborate.settings import as_text
from archdsl.ir.shapes import Shape

MOST_POINTS = 10_000
_QUIET_SECONDS = 1.0

Grid: TypeAlias = Mapping[str, Sequence[str]]
"""Each argument's values, as spec text."""


class Point(NamedTuple):
    """It has either `totals` and `outputs`, or an `error`."""

    values: dict[str, str]
    totals: Totals | None
    outputs: tuple[Shape, ...] | None
    error: str | None


def make_grid(axes: Mapping[str, Iterable[object]]) -> Grid:
    """Reads no more of an axis than the limit allows, so an endless one is refused at once."""
    if not axes:
        raise ArchError("a sweep needs an argument to vary", "as in `sweep(alpha=[48, 84])`")
    grid = {}
    for name, values in axes.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ArchError(f"`{name}` needs a list of values", f"write `{name}=[{values!r}]`")
        grid[name] = [as_text(name, value) for value in islice(values, MOST_POINTS + 1)]
        if not grid[name]:
            raise ArchError(f"`{name}` has no values to sweep over")
        if prod(map(len, grid.values())) > MOST_POINTS:
            raise ArchError(
                f"the grid is past the limit of {MOST_POINTS:,} points",
                "take larger steps, or let `fit` search for a budget",
            )
    return grid


def sweep(program: Program, settings: Mapping[str, str], grid: Grid) -> list[Point]:
    """The last argument varies fastest. On a terminal, a long sweep shows its progress."""
    points = (
        _point(program, settings, dict(zip(grid, values, strict=True)))
        for values in product(*grid.values())
    )
    return list(_with_progress(points, prod(map(len, grid.values()))))


def _point(program: Program, settings: Mapping[str, str], values: dict[str, str]) -> Point:
    try:
        graph = elaborate(program, {**settings, **values}, hints=False).graph
    except SpecError as error:
        first = error.diagnostics[0]
        if first.span is None:  # No network, or no such argument: every point would fail alike.
            raise
        return Point(values, None, None, first.message)
    return Point(values, summarise(graph).totals, graph.output_shapes, None)


def _with_progress(points: Iterator[Point], total: int) -> Iterator[Point]:
    """A short sweep is over before tqdm would have been imported."""
    from time import monotonic

    start = monotonic()
    for done, point in enumerate(points, 1):
        yield point
        if monotonic() - start > _QUIET_SECONDS and done < total:
            from tqdm import tqdm

            yield from tqdm(
                points, total=total, initial=done, unit=" points", leave=False, disable=None
            )
