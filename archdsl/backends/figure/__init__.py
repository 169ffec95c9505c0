"""Figures of networks, as SVG, PNG, PDF, DOT or an interactive page.

A view (`views`, `profile`) decides what a figure says, `page` gives it geometry as marks, and
`svg` and `raster` write the marks. The same graph always gives the same geometry.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from archdsl.backends.figure.marks import Drawing
from archdsl.backends.figure.themes import THEMES
from archdsl.diagnostics import ArchError, listed
from archdsl.ir.allocation import collector_paused
from archdsl.ir.graph import Graph

FORMATS = ("svg", "png", "pdf", "dot", "html")
PROFILE_FORMATS = FORMATS[:3]
DIRECTIONS = ("down", "right")


class Picture(NamedTuple):
    """A figure that a notebook can show. `content` is bytes for PNG and PDF, and otherwise text."""

    format: str
    content: str | bytes

    def _repr_mimebundle_(
        self, include: object = None, exclude: object = None
    ) -> dict[str, object]:
        if self.format == "html":
            frame = f'<iframe srcdoc="{escape(str(self.content))}" sandbox="allow-scripts"'
            return {"text/html": f'{frame} style="width:100%;height:640px;border:0"></iframe>'}
        media = {"svg": "image/svg+xml", "png": "image/png"}.get(self.format)
        return {media: self.content} if media else {}

    def __repr__(self) -> str:
        return f"<Picture: {self.format}>"


def format_of(path: str | os.PathLike[str] | None, format: str | None) -> str:
    """The format that is asked for, or else the one that the file's suffix names."""
    suffix = Path(path or "").suffix.lower().removeprefix(".")
    named = {"gv": "dot", "htm": "html"}.get(suffix, suffix)
    if format and named in FORMATS and named != format:
        raise ArchError(f"the format {format} does not go with a .{suffix} file")
    if not format and named and named not in FORMATS:
        known = listed([f".{name}" for name in FORMATS], "or")
        raise ArchError(f"a figure cannot be a .{suffix} file; it can be {known}")
    return format or named or "svg"


@collector_paused()
def draw(
    graph: Graph,
    format: str = "svg",
    *,
    expand: bool = False,
    stage: str | None = None,
    direction: str = "down",
    theme: str = "light",
) -> str | bytes:
    """Bytes for PNG and PDF, and text for the other formats."""
    from archdsl.backends.figure import views

    _require("format", format, FORMATS)
    _require("direction", direction, DIRECTIONS)
    _require("theme", theme, list(THEMES))
    sideways = direction == "right"
    if format == "html":
        from archdsl.backends.figure.explorer import to_html

        return to_html(graph, THEMES[theme], sideways, expand, stage)
    figure = views.expanded(graph, stage) if expand or stage is not None else views.folded(graph)
    if format == "dot":
        from archdsl.backends.figure.dot import to_dot

        return to_dot(figure, THEMES[theme], sideways)
    from archdsl.backends.figure.page import compose

    return _written(compose(figure, sideways), format, theme, figure.title)


def draw_profile(
    graphs: Mapping[str, Graph], format: str = "svg", *, theme: str = "light"
) -> str | bytes:
    """Channels against depth, with a curve for each graph under its name."""
    from archdsl.backends.figure.profile import TITLE, plot

    _require("format of a profile", format, PROFILE_FORMATS)
    _require("theme", theme, list(THEMES))
    return _written(plot(graphs, theme == "print"), format, theme, TITLE)


def _written(drawing: Drawing, format: str, theme: str, title: str) -> str | bytes:
    if format == "svg":
        from archdsl.backends.figure.svg import to_svg

        return to_svg(drawing, THEMES[theme], title)
    from archdsl.backends.figure.raster import render

    return render(drawing, THEMES[theme], format)


def _require(what: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ArchError(f"the {what} cannot be `{value}`", f"choose {listed(choices, 'or')}")
