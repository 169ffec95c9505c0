"""Marks as PNG or PDF, through the Cairo renderer that pygraphviz's wheel bundles.

The marks become Graphviz drawing operations, so both formats show exactly what the SVG shows.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import sqrt
from typing import Any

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
    text_width,
)
from archdsl.backends.figure.themes import Theme
from archdsl.diagnostics import ArchError

PNG_SCALE = 2.0
_MOST_PIXELS = 64e6
_LONGEST_SIDE = 32_000
_PROBE = "3×3 conv, 256, /2 bottleneck stride 25.6M params " * 4
_SVG_WORKS = "SVG and HTML need nothing"


def render(drawing: Drawing, theme: Theme, kind: str) -> bytes:
    width, height = drawing.width, drawing.height
    scale = min(
        PNG_SCALE, sqrt(_MOST_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height)
    )
    if kind == "png" and scale < 0.75:
        raise ArchError(
            f"this figure is {width:,.0f} × {height:,.0f} px, too large for a readable PNG",
            "write it as .svg or .pdf, or draw one part of it with `--stage NAME`",
        )
    with _without_fontconfig_noise():
        graph = _empty_graph()
        operations = _Operations(theme, height, _font_scale())
        graph.graph_attr.update(
            _background="".join([operations.of(mark) for mark in flat_marks(drawing)]),
            bgcolor=theme["paper"],
            dpi=72 * (scale if kind == "png" else 1),
            pad=0,
            margin=0,
        )
        for x, y in ((0.5, 0.5), (width - 0.5, height - 0.5)):
            graph.add_node(x, pos=f"{x},{y}", shape="point", style="invis", width=1 / 72)
        return bytes(graph.draw(format=f"{kind}:cairo", prog="nop2"))


def _empty_graph() -> Any:
    try:
        import pygraphviz
    except ImportError as error:
        raise ArchError(
            f"PNG and PDF need pygraphviz, which cannot be loaded: {error}",
            "on Debian and Ubuntu, `apt-get install libglib2.0-0 libx11-6 libxext6 libxrender1 "
            f"libexpat1 fonts-liberation` brings what it needs; {_SVG_WORKS}",
        ) from None
    return pygraphviz.AGraph(notranslate="true")


def _font_scale() -> float:
    """How much to shrink text if the installed font is wider than the one that was measured."""

    def measured(text: str) -> float:
        graph = _empty_graph()
        graph.add_node(0, label=text, shape="plain", fontname=_font(False), fontsize=48)
        return float(graph.draw(format="plain", prog="dot").split()[2]) * 72

    # Without a font, every letter is drawn as the same empty box.
    if measured("iiii") == measured("MMMM") and measured("iiii") == measured("...."):
        raise ArchError(
            "PNG and PDF need a font, and no usable one is installed",
            f"on Debian and Ubuntu, `apt-get install fontconfig fonts-liberation`; {_SVG_WORKS}",
        )
    return min(1.0, text_width(_PROBE, 48) / measured(_PROBE))


def _font(bold: bool) -> str:
    return ",".join(FONTS) + "," + " Bold" * bold


@contextmanager
def _without_fontconfig_noise() -> Iterator[None]:
    """The bundled Fontconfig warns, from C, about a newer system's configuration."""
    sys.stderr.flush()
    saved, sink = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(sink)


class _Operations:
    """Graphviz's xdot language, where y runs up and strings carry their length in bytes."""

    def __init__(self, theme: Theme, height: float, font_scale: float) -> None:
        self._theme, self._height, self._font_scale = theme, height, font_scale

    def of(self, mark: Mark) -> str:
        if isinstance(mark, Text):
            size = mark.size * self._font_scale
            place = self._points([(mark.x, mark.y + BASELINE * size)])
            return (
                f"{self._colour('c', mark.colour)}F {size:.2f} {_string(_font(mark.bold))}"
                f"T {place} {round(2 * mark.anchor) - 1} 0 {_string(printable(mark.text))}"
            )
        if isinstance(mark, Area):
            paint = self._colour("c", "") + self._colour("C", mark.fill)
            return f"{paint}P {len(mark.points)} {self._points(mark.points)} "
        if isinstance(mark, Rect):
            left, top, right, bottom = mark.x, mark.y, mark.x + mark.width, mark.y + mark.height
            ring = [
                ((left + right) / 2, top),
                (right, top),
                (right, bottom),
                (left, bottom),
                (left, top),
            ]
            paint = self._colour("c", mark.stroke) + self._colour("C", mark.fill)
            return f"{_pen(0.8, False)}{paint}b {self._curve([*ring, ring[0]], mark.radius)}"
        paint = _pen(mark.width, mark.dashed) + self._colour("c", mark.colour)
        return f"{paint}B {self._curve(mark.points, mark.radius)}"

    def _colour(self, operation: str, role: str) -> str:
        return f"{operation} {_string(self._theme[role] if role else '#ffffff00')}"

    def _points(self, points: Sequence[Point]) -> str:
        return " ".join([f"{x:.2f} {self._height - y:.2f}" for x, y in points])

    def _curve(self, corners: Sequence[Point], radius: float) -> str:
        points = [corners[0]]
        for segment in segments(corners, radius):
            points += segment if len(segment) == 3 else (points[-1], segment[0], segment[0])
        return f"{len(points)} {self._points(points)} "


def _pen(width: float, dashed: bool) -> str:
    return f"S {_string(f'setlinewidth({width})')}S {_string('dashed' if dashed else 'solid')}"


def _string(text: str) -> str:
    return f"{len(text.encode())} -{text} "
