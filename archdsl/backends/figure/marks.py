"""What a figure is made of: rectangles, lines and text, in pixels, with y running down.

Text is measured from a table, never from an installed font, so a figure has the same geometry on
every machine. Colours are names of roles, which a theme fills in.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import dist
from typing import NamedTuple, TypeAlias

Point: TypeAlias = tuple[float, float]

FONTS = ("Helvetica", "Arial", "Liberation Sans", "sans-serif")
"""The first three share their advance widths."""
BASELINE = 0.35
"""From the middle of a line of text down to its baseline, in ems."""
ARROW = 6.0
_NAME_LENGTH = 36
_ADVANCES = {
    0.23: "'ijl",
    0.28: " !,./:;I[\\]ft|",
    0.36: '"()-`r{}·',
    0.50: "*^Jcksvxyz",
    0.56: "#$0123456789?L_abdeghnopqu–",
    0.62: "+<=>~FTZ×−≈",
    0.67: "&ABEKPSVXY",
    0.73: "CDHNRUw",
    0.78: "GOQ",
    0.89: "%Mm",
}
_ADVANCE = {letter: em for em, letters in _ADVANCES.items() for letter in letters}
_BOLD_EXTRA = 0.07


class Rect(NamedTuple):
    """`key` ties it to what it shows, for the interactive page."""

    x: float
    y: float
    width: float
    height: float
    fill: str
    stroke: str = ""
    radius: float = 0
    key: int | None = None


class Text(NamedTuple):
    """One line, centred on `y`. `anchor` is the share of it that lies left of `x`: 0, 0.5 or 1."""

    x: float
    y: float
    text: str
    size: float = 12
    colour: str = "ink"
    anchor: float = 0
    bold: bool = False


class Line(NamedTuple):
    """A polyline whose corners are rounded by up to `radius`."""

    points: Sequence[Point]
    colour: str = "wire"
    width: float = 1.1
    dashed: bool = False
    radius: float = 0
    arrow: bool = False


class Area(NamedTuple):
    points: Sequence[Point]
    fill: str


class Drawing(NamedTuple):
    """Marks within a size of their own, and where that lies in the enclosing drawing."""

    width: float
    height: float
    marks: Sequence[Mark | Drawing]
    x: float = 0
    y: float = 0

    def at(self, x: float, y: float) -> Drawing:
        return self._replace(x=x, y=y)


Mark: TypeAlias = Rect | Text | Line | Area


def flat_marks(drawing: Drawing, x: float = 0, y: float = 0) -> Iterator[Mark]:
    """Every mark in page coordinates, back to front, with arrowheads as areas of their own."""
    x, y = x + drawing.x, y + drawing.y
    for mark in drawing.marks:
        if isinstance(mark, Drawing):
            yield from flat_marks(mark, x, y)
        elif isinstance(mark, Rect | Text):
            yield mark._replace(x=mark.x + x, y=mark.y + y)
        else:
            points = [(a + x, b + y) for a, b in mark.points]
            if isinstance(mark, Line) and mark.arrow:
                tip, before = points[-1], points[-2]
                base = points[-1] = _towards(tip, before, ARROW)
                dx, dy = 0.45 * (base[1] - tip[1]), 0.45 * (tip[0] - base[0])
                wings = [(base[0] + dx, base[1] + dy), (base[0] - dx, base[1] - dy)]
                yield Area([tip, *wings], mark.colour)
            yield mark._replace(points=points)


def _towards(start: Point, goal: Point, length: float) -> Point:
    share = length / (dist(start, goal) or 1)
    return (start[0] + (goal[0] - start[0]) * share, start[1] + (goal[1] - start[1]) * share)


def segments(points: Sequence[Point], radius: float) -> Iterator[tuple[Point, ...]]:
    """A rounded polyline after its first point: one point for a straight, three for a cubic."""
    for i in range(1, len(points) - 1):
        before, corner, after = points[i - 1 : i + 2]
        # Two corners share the stretch between them; the first and last stretch have one each.
        back, on = (
            dist(before, corner) / min(i, 2),
            dist(corner, after) / min(len(points) - 1 - i, 2),
        )
        reach = min(radius, back, on)
        yield (_towards(corner, before, reach),)
        if reach:
            pull = 0.448 * reach  # The cubic closest to a quarter circle.
            handles = _towards(corner, before, pull), _towards(corner, after, pull)
            yield (*handles, _towards(corner, after, reach))
    yield (points[-1],)


def dot(x: float, y: float, radius: float, fill: str, stroke: str = "") -> Rect:
    return Rect(x - radius, y - radius, 2 * radius, 2 * radius, fill, stroke, radius)


@lru_cache(maxsize=4096)
def text_width(text: str, size: float, bold: bool = False) -> float:
    """At least the width in Helvetica. Other scripts get a generous guess."""
    ems = sum(_ADVANCE.get(letter) or _guess(letter) for letter in text)
    return size * (ems + bold * _BOLD_EXTRA * len(text))


def _guess(letter: str) -> float:
    if unicodedata.combining(letter):
        return 0
    narrow = letter.islower() and unicodedata.east_asian_width(letter) not in "WF"
    return 0.75 if narrow else 1.02


def printable(text: str) -> str:
    """Without the characters that XML forbids or that would reorder the text around them."""
    return "".join(c if c.isprintable() or c in "\u200c\u200d" else "\ufffd" for c in text)


def clipped(name: str) -> str:
    """A user's name, cut in the middle if it would stretch the figure."""
    half = _NAME_LENGTH // 2
    return name if len(name) <= _NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}"


def filled(phrases: Iterable[str], width: float, size: float, joint: str = " ") -> list[str]:
    """Lines no wider than `width`, broken only between phrases."""
    lines: list[str] = []
    for phrase in phrases:
        if lines and text_width(lines[-1] + joint + phrase, size) <= width:
            lines[-1] += joint + phrase
        else:
            lines.append(phrase)
    return lines
