"""Measures and paints one box. Its text always fits, at its own width or any greater one."""

from __future__ import annotations

from typing import NamedTuple

from archdsl.backends.figure.diagram import Box, Cell, Row
from archdsl.backends.figure.marks import (
    Drawing,
    Line,
    Mark,
    Rect,
    Text,
    dot,
    filled,
    text_width,
)

SMALL = 11.0
_NORMAL = 12.0
_MAIN_ROW, _MINOR_ROW, _NOTE, _SKETCH = 22.0, 17.0, 14.0, 26.0
_INSET, _HEADING, _ROW_GAP = 8.0, 24.0, 3.0
_PADDING = 8.0
_JOINT = 9.0
_ARMS: dict[str, list[tuple[float, float]]] = {
    "+": [(5, 0), (0, 5)],
    "×": [(3.6, 3.6), (3.6, -3.6)],
    "−": [(5, 0)],
    "÷": [(5, 0)],
}
"""The strokes of each sign, as offsets from the middle."""
_TAG = 15.0
_MOST_TAGS = 4
_LEAST_CARD = 180.0
"""With room for a longer count, so that a deeper network has a figure of the same size."""
_NOTE_WIDTH = 225.0


class Painted(NamedTuple):
    """`rows` holds the middle of each row, from the top."""

    drawing: Drawing
    rows: list[float]


def natural_width(box: Box) -> float:
    if box.form == "joint":
        return 2 * _JOINT
    title = text_width(box.title, _NORMAL, True) + text_width(box.aside, SMALL)
    if box.form == "port":
        return title + (_PADDING + 3 if box.title and box.aside else 0) + 2 * _PADDING * bool(title)
    rows = max(_row_width(row) for row in box.rows)
    return max(rows, title + 2 * _PADDING, _LEAST_CARD) + 2 * _INSET if box.form == "card" else rows


def paint(box: Box, width: float) -> Painted:
    if box.form == "joint":
        return Painted(_joint(box), [])
    if box.form == "port":
        return Painted(_port(box, width), [])
    card = box.form == "card"
    x, y = (_INSET, _HEADING) if card else (0, 0)
    marks: list[Mark | Drawing] = []
    middles = []
    for row in box.rows:
        drawing = _row(row, width - 2 * x)
        marks.append(drawing.at(x, y))
        middles.append(y + _MAIN_ROW / 2)
        y += drawing.height + _ROW_GAP * card
    if card:
        y += _INSET - _ROW_GAP
        marks[:0] = [
            Rect(0, 0, width, y, "card", "edge", 6, box.step),
            Text(x, 13, box.title, _NORMAL, bold=True),
            *[Text(width - x, 13, box.aside, SMALL, "muted", 1)] * bool(box.aside),
        ]
    elif any(row.notes or row.times > 1 for row in box.rows):
        marks.insert(0, Rect(0, 0, width, y, "card", "edge", 4))
    return Painted(Drawing(width, y, marks), middles)


def _joint(box: Box) -> Drawing:
    r = _JOINT
    arms = _ARMS[box.title]
    cross: list[Mark] = [Line([(r - a, r - b), (r + a, r + b)], "ink", 1.3) for a, b in arms]
    cross += [dot(r, r + offset, 1.1, "ink") for offset in (-3.6, 3.6) if box.title == "÷"]
    return Drawing(2 * r, 2 * r, [dot(r, r, r, "paper", "wire")._replace(key=box.step), *cross])


def _port(box: Box, width: float) -> Drawing:
    if not box.title and not box.aside:
        return Drawing(0, 0, [])
    if not box.title:
        return Drawing(width, 17, [Text(width / 2, 8, box.aside, SMALL, "muted", 0.5)])
    marks: list[Mark] = [
        Rect(0, 0, width, _MAIN_ROW, "paper", "outline", _MAIN_ROW / 2, box.step),
        Text(_PADDING + 1, _MAIN_ROW / 2, box.title, _NORMAL, bold=True),
        Text(width - _PADDING - 1, _MAIN_ROW / 2, box.aside, SMALL, "muted", 1),
    ]
    return Drawing(width, _MAIN_ROW, marks)


def _size(cell: Cell) -> float:
    return SMALL if cell.minor else _NORMAL


def _cell_width(cell: Cell) -> float:
    return text_width(cell.text, _size(cell)) + (1.4 if cell.minor else 2) * _PADDING


def _times(row: Row) -> str:
    return f"×{row.times}" if row.times > 1 else ""


def _times_width(row: Row) -> float:
    return text_width(_times(row), 13, True) + 7 if row.times > 1 else 0


def _tags(row: Row) -> list[str]:
    many = len(row.tags) > _MOST_TAGS
    return [*row.tags[: _MOST_TAGS - 1], "…"] if many else list(row.tags)


def _tag_width(tag: str) -> float:
    return max(_TAG, text_width(tag, SMALL, True) + 5)


def _row_width(row: Row) -> float:
    cells = sum(map(_cell_width, row.cells)) + sum(_tag_width(tag) + 3 for tag in _tags(row))
    notes = [text_width(line, SMALL) + 8 for line in filled(row.notes, _NOTE_WIDTH, SMALL, " · ")]
    return max([cells + _times_width(row), *notes, _LEAST_CARD * (row.dense or bool(row.widths))])


def tag_badge(tag: str, fill: str, ink: str) -> Drawing:
    width = _tag_width(tag)
    label = Text(width / 2, _TAG / 2 - 0.6, tag, SMALL, ink, 0.5, True)
    return Drawing(width, _TAG, [Rect(0, 0, width, _TAG, fill, radius=_TAG / 2), label])


def _row(row: Row, width: float) -> Drawing:
    """Spare width goes to the main layer, or else to all alike."""
    mains = [cell for cell in row.cells if not cell.minor]
    height = _MAIN_ROW if mains else _MINOR_ROW
    room = width - _times_width(row)
    spare = (room - sum(map(_cell_width, row.cells))) / len(mains or row.cells)
    marks: list[Mark | Drawing] = []
    x = 0.0
    for cell in row.cells:
        own = _cell_width(cell) + spare * (not mains or not cell.minor)
        if cell.kind == "block":
            marks += _block(row, cell, own)
        else:
            marks.append(Rect(x, 0, own, height, cell.kind, "outline", 2.5, cell.step))
            marks.append(Text(x + own / 2, height / 2, cell.text, _size(cell), anchor=0.5))
        x += own
    if row.times > 1:
        marks.append(Text(width - 2, height / 2, _times(row), 13, anchor=1, bold=True))
    y = height
    for line in filled(row.notes, width - 7, SMALL, " · "):
        marks.append(Text(4, y + 2 + _NOTE / 2, line, SMALL, "muted"))
        y += _NOTE
    y += 2 * bool(row.notes)
    if row.dense or row.widths:
        sketch = _connections(row.times, width) if row.dense else _bars(row.widths, width)
        marks.append(sketch.at(0, y + 2))
        y += sketch.height + 2
    return Drawing(width, y, marks)


def _block(row: Row, cell: Cell, width: float) -> list[Mark | Drawing]:
    marks: list[Mark | Drawing] = [Rect(0, 0, width, _MAIN_ROW, "block", "", 4, cell.step)]
    right = width - 1
    for tag in reversed(_tags(row)):
        badge = tag_badge(tag, "on_block", "block")
        right -= badge.width + 3
        marks.append(badge.at(right, (_MAIN_ROW - _TAG) / 2))
    return [*marks, Text(_PADDING, _MAIN_ROW / 2, cell.text, _NORMAL, "on_block")]


def _bars(widths: tuple[float, ...], width: float) -> Drawing:
    """A bar for each block, or for an even sample of them, as tall as the block is wide."""
    count = min(len(widths), 36)
    pitch, tall = (width - 4) / count, max(6, _SKETCH * widths[-1])
    marks = []
    for i in range(count):
        height = max(1, _SKETCH * widths[round(i * (len(widths) - 1) / (count - 1))])
        marks.append(Rect(2 + i * pitch, tall - height, 0.72 * pitch, height, "accent"))
    return Drawing(width, tall, marks)


def _connections(blocks: int, width: float) -> Drawing:
    """The stage's input and its first blocks, each wired to all that follow."""
    count = min(blocks + 1, 6)
    more = blocks + 1 > count
    pitch, base = (width - 14 - 20 * more) / (count - 1), _SKETCH + 2
    xs = [7 + i * pitch for i in range(count)]
    marks: list[Mark] = [Line([(xs[0], base), (xs[-1], base)], "accent", 0.9)]
    for i, left in enumerate(xs):
        for j in range(i + 2, count):
            rise = 4 + (base - 5) * (j - i - 1) / max(count - 2, 2)
            shares = [k / 16 for k in range(17)]
            arc = [(left + (xs[j] - left) * t, base - 4 * rise * t * (1 - t)) for t in shares]
            marks.append(Line(arc, "accent", 0.7))
    marks += [dot(x, base, 3.5, "block" if i else "paper", "accent") for i, x in enumerate(xs)]
    marks += [dot(xs[-1] + 10 + 5 * i, base, 1, "accent") for i in range(3 * more)]
    return Drawing(width, base + 4, marks)
