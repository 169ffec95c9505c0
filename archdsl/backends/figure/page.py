"""Arranges a figure on its page: heading, backbone, block panels and legend.

Of all the ways to break the backbone into columns and the panels into rows, it takes the most
compact. No page is more than three times as long as it is wide.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil, sqrt
from typing import NamedTuple

from archdsl.backends.figure.boxes import SMALL, tag_badge
from archdsl.backends.figure.diagram import Family, Figure, Panel
from archdsl.backends.figure.marks import Drawing, Line, Mark, Point, Rect, Text, filled, text_width
from archdsl.backends.figure.painter import Painter
from archdsl.backends.figure.themes import KINDS
from archdsl.backends.figure.ushape import u_shape

MARGIN = 20.0
HEADING = 52.0
_GAP = 28.0
_INSET = 12.0
_LEGEND_LINE = 19.0
_PAGE = 1440.0
"""What a backbone may take of a 1,600 px page."""
_MOST_ASPECT = 2.9
_TRIES = 20


class _Choice(NamedTuple):
    """A backbone of this size in so many columns, with the panels beside or beneath it."""

    columns: int
    size: Point
    panels: Drawing
    beneath: bool

    @property
    def whole(self) -> Point:
        (width, height), panels = self.size, self.panels
        gap = _GAP * bool(panels.marks)
        if self.beneath:
            return (max(width, panels.width), height + gap + panels.height)
        return (width + gap + panels.width, max(height, panels.height))

    def cost(self, sideways: bool) -> float:
        """Compact is best, but an unbroken backbone is worth some room."""
        width, height = self.whole
        excess = max(width / _PAGE, height / _PAGE, 1)
        longest = max(width / (1.9 if sideways else 1.15), height)
        breaks = 1 + 0.25 * (self.columns > 1) + 0.06 * (self.beneath != sideways)
        return excess**4 * (longest + sqrt(width * height)) * breaks


def compose(figure: Figure, sideways: bool) -> Drawing:
    painter = Painter(figure.backbone, sideways)
    bent = None if sideways else u_shape(figure.backbone)
    sizes = {count: painter.size(count) for count in _column_counts(painter)}
    if bent and bent.height <= _PAGE:
        sizes = {0: (bent.width, bent.height)}
    choices = (
        _Choice(count, size, panels, beneath)
        for panels in _arrangements(figure.families, sideways)
        for count, size in sizes.items()
        for beneath in (False, True)
    )
    best = min(choices, key=lambda choice: choice.cost(sideways))
    backbone = bent if bent and not best.columns else painter.paint(best.columns)
    (width, height), panels = best.whole, best.panels
    if best.beneath:
        backbone = backbone.at((width - backbone.width) / 2, 0)
        panels = panels.at((width - panels.width) / 2, height - panels.height)
    else:
        panels = panels.at(width - panels.width, 0)
    body = Drawing(width, height, [backbone, panels])
    return framed(figure.title, figure.subtitle, body, list(_legend_entries(figure)))


def _arrangements(families: Sequence[Family], sideways: bool) -> Iterator[Drawing]:
    """All the panels, in rows of one width after another."""
    drawn = [[_panel(panel, sideways) for panel in family.panels] for family in families]
    least = max([panel.width for panels in drawn for panel in panels], default=0) + 2 * _INSET
    area = sum(panel.width * panel.height for panels in drawn for panel in panels)
    most = max(_PAGE, 2 * sqrt(area), least)
    for i in range(_TRIES if families else 1):
        room = least + 1 + (most - least) * i / (_TRIES - 1)
        yield _shelved([_family(*pair, room) for pair in zip(families, drawn, strict=True)], room)


def _column_counts(painter: Painter) -> list[int]:
    across = painter.turned(painter.size(1))[0] + 2 * _GAP
    square = sqrt(painter.length / across)
    return sorted({1, 2, *(max(1, round(square * k)) for k in (0.7, 0.85, 1, 1.15, 1.3))})


def framed(title: str, subtitle: str, body: Drawing, entries: Sequence[Drawing]) -> Drawing:
    """The body under a heading and above a legend, within the page's margins."""
    width = max(body.width, text_width(title, 18, True), text_width(subtitle, 12), 300)
    width = max([width, (body.height + 170) / _MOST_ASPECT, *(entry.width for entry in entries)])
    legend = _shelved(entries, width, (16, 0))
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


def _shelved(items: Sequence[Drawing], room: float, gap: Point = (14, 14)) -> Drawing:
    """Drawings from left to right, in rows no wider than `room`."""
    placed = []
    x = y = width = height = 0.0
    for item in items:
        if x and x + item.width > room:
            x, y = 0, height + gap[1]
        placed.append(item.at(x, y))
        width, height = max(width, x + item.width), max(height, y + item.height)
        x += item.width + gap[0]
    return Drawing(width, height, placed)


def _panel(panel: Panel, sideways: bool) -> Drawing:
    painter = Painter(panel.diagram, sideways)
    long = painter.length > _PAGE
    body = painter.paint(
        min(_column_counts(painter), key=lambda n: max(painter.size(n))) if long else 1
    )
    if not panel.usage:
        return body
    badge = tag_badge(panel.tag, "block", "on_block")
    left = badge.width + 5
    lines = filled(panel.usage.split(" "), max(body.width, 150) - left, SMALL)
    width = max([body.width, *(left + text_width(line, SMALL) for line in lines)])
    top = 14 * max(len(lines), 1 if sideways else 2) + 6
    texts = [Text(left, 7 + 14 * i, line, SMALL, "muted") for i, line in enumerate(lines)]
    return Drawing(width, top + body.height, [badge, *texts, body.at(0, top)])


def _family(family: Family, panels: Sequence[Drawing], room: float) -> Drawing:
    body = _shelved(panels, room - 2 * _INSET, (_GAP, 18))
    badges = [tag_badge(family.panels[0].tag, "block", "on_block")] * (len(panels) == 1)
    left = _INSET + sum(badge.width + 6 for badge in badges)
    width = max(body.width + _INSET, left + text_width(family.name, 13, True)) + _INSET
    height = 34 + body.height + _INSET
    marks: list[Mark | Drawing] = [
        Rect(0, 0, width, height, "paper", "edge", 6),
        *(badge.at(_INSET, 9.5) for badge in badges),
        Text(left, 17, family.name, 13, bold=True),
        body.at((width - body.width) / 2, 34),
    ]
    return Drawing(width, height, marks)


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
