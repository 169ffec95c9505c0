"""Marks as SVG. The same drawing gives the same bytes, and text is always escaped."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from html import escape

from archdsl.backends.figure.marks import (
    BASELINE,
    FONTS,
    Area,
    Drawing,
    Mark,
    Point,
    Rect,
    Text,
    flat_marks,
    printable,
    segments,
)
from archdsl.backends.figure.themes import Theme

FONT_FAMILY = ", ".join(f"'{font}'" if " " in font else font for font in FONTS)
_ANCHORS = {0: "", 0.5: ' text-anchor="middle"', 1: ' text-anchor="end"'}


def to_svg(drawing: Drawing, theme: Theme, title: str) -> str:
    width, height = _n(drawing.width), _n(drawing.height)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="{FONT_FAMILY}" role="img">\n'
        f"<title>{escape(printable(title))}</title>\n"
        f'<rect width="{width}" height="{height}" fill="{theme["paper"]}"/>\n'
        f"{elements(drawing, theme)}\n</svg>\n"
    )


def elements(drawing: Drawing, theme: Theme) -> str:
    return "\n".join([_element(mark, theme) for mark in flat_marks(drawing)])


@lru_cache(maxsize=4096)
def _n(number: float) -> str:
    return f"{number + 0.0:.1f}".removesuffix(".0")


def _points(points: Iterable[Point]) -> str:
    return " ".join([f"{_n(x)},{_n(y)}" for x, y in points])


def _element(mark: Mark, theme: Theme) -> str:
    if isinstance(mark, Text):
        style = _ANCHORS[mark.anchor] + ' font-weight="bold"' * mark.bold
        return (
            f'<text x="{_n(mark.x)}" y="{_n(mark.y + BASELINE * mark.size)}" '
            f'font-size="{_n(mark.size)}" fill="{theme[mark.colour]}"{style}>'
            f"{escape(printable(mark.text))}</text>"
        )
    if isinstance(mark, Rect):
        style = f' rx="{_n(mark.radius)}"' if mark.radius else ""
        style += f' stroke="{theme[mark.stroke]}" stroke-width="0.8"' if mark.stroke else ""
        style += "" if mark.key is None else f' data-key="{mark.key}"'
        return (
            f'<rect x="{_n(mark.x)}" y="{_n(mark.y)}" width="{_n(mark.width)}" '
            f'height="{_n(mark.height)}" fill="{theme.get(mark.fill, "none")}"{style}/>'
        )
    if isinstance(mark, Area):
        return f'<polygon points="{_points(mark.points)}" fill="{theme[mark.fill]}"/>'
    path = "".join(
        [("L" if len(s) == 1 else "C") + _points(s) for s in segments(mark.points, mark.radius)]
    )
    dashes = ' stroke-dasharray="5 3.5"' * mark.dashed
    return (
        f'<path d="M{_points(mark.points[:1])}{path}" fill="none" stroke="{theme[mark.colour]}" '
        f'stroke-width="{_n(mark.width)}"{dashes}/>'
    )
