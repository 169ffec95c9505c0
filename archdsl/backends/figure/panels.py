"""The framed drawings of blocks, set in rows whose frames line up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import sqrt
from typing import NamedTuple

from archdsl.backends.figure.boxes import SMALL, tag_badge
from archdsl.backends.figure.diagram import Panel
from archdsl.backends.figure.marks import Drawing, Mark, Rect, Text, filled, text_width
from archdsl.backends.figure.painter import Painter

_GAP = 12.0
_INSET = 12.0
_NAME, _LINE = 13.0, 14.0
_LEAST_HEADING = 180.0
_TRIES = 20


class _Content(NamedTuple):
    heading: Drawing
    body: Drawing

    @property
    def width(self) -> float:
        return max(self.heading.width, self.body.width) + 2 * _INSET


class Grid(NamedTuple):
    rows: list[list[_Content]]
    width: float
    height: float

    def paint(self, width: float) -> Drawing:
        """Frames widen to fill `width`, and those in a row are as tall as the tallest."""
        marks: list[Mark | Drawing] = []
        y = 0.0
        for row in self.rows:
            x, height, spare = 0.0, _height(row), (width - _width(row)) / len(row)
            top = _INSET + max(content.heading.height for content in row)
            for content in row:
                own = content.width + spare
                marks.append(Rect(x, y, own, height, "paper", "edge", 6))
                marks.append(content.heading.at(x + _INSET, y + _INSET))
                marks.append(content.body.at(x + (own - content.body.width) / 2, y + top))
                x += own + _GAP
            y += height + _GAP
        return Drawing(width, self.height, marks)


def grids(panels: Sequence[Panel], sideways: bool, page: float) -> Iterator[Grid]:
    """The panels in rows of one width after another, from the narrowest up to a page or more."""
    contents = [_content(panel, sideways, page) for panel in panels]
    widths = [content.width for content in contents]
    least = max(widths, default=0)
    most = max(page, least, 2 * sqrt(sum(c.width * c.body.height for c in contents)))
    for i in range(_TRIES if panels else 1):
        room = least + (most - least) * i / (_TRIES - 1)
        rows = [[contents[n] for n in row] for row in in_rows(widths, room, _GAP)]
        height = sum(map(_height, rows)) + _GAP * max(len(rows) - 1, 0)
        yield Grid(rows, max(map(_width, rows), default=0), height)


def in_rows(widths: Sequence[float], room: float, gap: float) -> list[list[int]]:
    """The numbers of the items in each row."""
    rows: list[list[int]] = []
    x = room
    for i, width in enumerate(widths):
        if x + width > room:
            rows.append([])
            x = 0
        rows[-1].append(i)
        x += width + gap
    return rows


def _width(row: Sequence[_Content]) -> float:
    return sum(content.width + _GAP for content in row) - _GAP


def _height(row: Sequence[_Content]) -> float:
    return max(c.heading.height for c in row) + max(c.body.height for c in row) + 2 * _INSET


def _content(panel: Panel, sideways: bool, page: float) -> _Content:
    painter = Painter(panel.diagram, sideways)
    counts = painter.column_counts() if painter.length > page - 100 else [1]
    body = painter.paint(min(counts, key=lambda count: max(painter.size(count))))
    badge = tag_badge(panel.tag, "block", "on_block")
    name = Text(badge.width + 6, badge.height / 2, panel.name, _NAME, bold=True)
    lines = filled(panel.usage.split(), max(body.width, _LEAST_HEADING), SMALL)
    texts = [Text(0, 26 + _LINE * i, line, SMALL, "muted") for i, line in enumerate(lines)]
    width = max(
        [name.x + text_width(name.text, _NAME, True), *(text_width(t, SMALL) for t in lines)]
    )
    return _Content(Drawing(width, 24 + _LINE * len(lines), [badge, name, *texts]), body)
