"""Arranges a figure on its page: heading, backbone, block panels and legend.

Of all the ways to break the backbone into columns and the panels into rows, it takes the most
compact. No page is more than three times as long as it is wide.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import ceil, sqrt
from typing import NamedTuple

from archdsl.backends.figure.boxes import SMALL
from archdsl.backends.figure.diagram import Figure
from archdsl.backends.figure.marks import Drawing, Line, Mark, Point, Rect, Text, text_width
from archdsl.backends.figure.painter import Painter
from archdsl.backends.figure.panels import Grid, grids, in_rows
from archdsl.backends.figure.themes import KINDS
from archdsl.backends.figure.ushape import u_shape

MARGIN = 20.0
HEADING = 52.0
_GAP = 28.0
_LEGEND_GAP = 16.0
_LEGEND_LINE = 19.0
_PAGE = 1440.0
"""What a backbone may take of a 1,600 px page."""
_LONGEST_U = 2 * _PAGE
_MOST_ASPECT = 2.9


class _Choice(NamedTuple):
    """A backbone of this size in so many columns, with the panels beside or beneath it."""

    columns: int
    size: Point
    grid: Grid
    beneath: bool
    detours: int
    """Wires, besides the main one, that are carried from a column to the next."""

    @property
    def whole(self) -> Point:
        (width, height), grid = self.size, self.grid
        gap = _GAP * bool(grid.rows)
        if self.beneath:
            return (max(width, grid.width), height + gap + grid.height)
        return (width + gap + grid.width, max(height, grid.height))

    def cost(self, sideways: bool) -> float:
        """Compact is best, but an unbroken backbone is worth some room."""
        width, height = self.whole
        excess = max(width / _PAGE, height / _PAGE, 1)
        longest = max(width / (1.9 if sideways else 1.15), height)
        breaks = 1 + 0.25 * (self.columns > 1) + 0.06 * (self.beneath != sideways)
        breaks += 0.15 * min(self.detours, 6)
        return excess**4 * (longest + sqrt(width * height)) * breaks


def compose(figure: Figure, sideways: bool) -> Drawing:
    painter = Painter(figure.backbone, sideways)
    bent = u_shape(figure.backbone)
    sizes = {count: painter.size(count) for count in painter.column_counts()}
    if bent and bent.height <= _LONGEST_U:
        sizes = {0: (bent.width, bent.height)}
    detours = {count: count and painter.detours(count) for count in sizes}
    choices = (
        _Choice(count, size, grid, beneath, detours[count])
        for grid in grids(figure.panels, sideways, _PAGE)
        for count, size in sizes.items()
        for beneath in (False, True)
    )
    best = min(choices, key=lambda choice: choice.cost(sideways))
    backbone = bent if bent and not best.columns else painter.paint(best.columns)
    width, height = best.whole
    if best.beneath:
        backbone = backbone.at((width - backbone.width) / 2, 0)
        panels = best.grid.paint(width).at(0, height - best.grid.height)
    else:
        panels = best.grid.paint(best.grid.width).at(width - best.grid.width, 0)
    body = Drawing(width, height, [backbone, panels])
    return framed(figure.title, figure.subtitle, body, list(_legend_entries(figure)))


def framed(title: str, subtitle: str, body: Drawing, entries: Sequence[Drawing]) -> Drawing:
    """The body under a heading and above a legend, within the page's margins."""
    width = max(body.width, text_width(title, 18, True), text_width(subtitle, 12), 300)
    width = max([width, (body.height + 170) / _MOST_ASPECT, *(entry.width for entry in entries)])
    legend = _legend(entries, width)
    height = HEADING + body.height + (18 + legend.height) * bool(entries)
    height = max(height, (width + 2 * MARGIN) / _MOST_ASPECT - 2 * MARGIN)
    marks: list[Mark | Drawing] = [
        Text(0, 9, title, 18, bold=True),
        Text(0, 30, subtitle, 12, "muted"),
        body.at((width - body.width) / 2, HEADING),
        legend.at(0, height - legend.height),
    ]
    content = Drawing(width, height, marks, MARGIN, MARGIN)
    return Drawing(ceil(width + 2 * MARGIN), ceil(height + 2 * MARGIN), [content])


def _legend(entries: Sequence[Drawing], width: float) -> Drawing:
    rows = in_rows([entry.width for entry in entries], width, _LEGEND_GAP)
    marks = []
    for line, row in enumerate(rows):
        lefts = accumulate([entries[i].width + _LEGEND_GAP for i in row], initial=0.0)
        marks += [entries[i].at(x, line * _LEGEND_LINE) for i, x in zip(row, lefts, strict=False)]
    return Drawing(width, len(rows) * _LEGEND_LINE, marks)


def legend_entry(sample: Mark, reach: float, text: str, size: float = SMALL) -> Drawing:
    label = Text(reach + 5, _LEGEND_LINE / 2, text, size, "muted")
    return Drawing(reach + 5 + text_width(text, size), _LEGEND_LINE, [sample, label])


def _legend_entries(figure: Figure) -> Iterator[Drawing]:
    rows = [row for diagram in figure.diagrams for box in diagram.boxes for row in box.rows]
    kinds = {cell.kind for row in rows for cell in row.cells}
    for kind, name in KINDS.items():
        if kind in kinds:
            yield legend_entry(Rect(0, 4, 15, 11, kind, "outline", 2), 15, name)
    if any(wire.style == "reshaping" for diagram in figure.diagrams for wire in diagram.wires):
        sample = Line([(0, _LEGEND_LINE / 2), (23, _LEGEND_LINE / 2)], dashed=True)
        yield legend_entry(sample, 23, "shortcut that changes shape")
