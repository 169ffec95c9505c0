"""Channels against depth, for several networks on one pair of axes.

A curve joins the channels that the blocks and layers of the backbone give, each at the depth where
it ends. Depth is counted as the summary counts it.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count
from math import inf
from typing import NamedTuple

from archdsl.analysis.levels import at_level
from archdsl.analysis.paths import Depth
from archdsl.analysis.units import short
from archdsl.backends.figure.boxes import SMALL
from archdsl.backends.figure.marks import Drawing, Line, Mark, Point, Text, clipped, dot, text_width
from archdsl.backends.figure.page import framed, legend_entry
from archdsl.backends.figure.themes import SERIES
from archdsl.diagnostics import ArchError
from archdsl.ir.graph import Graph
from archdsl.ir.shapes import Shape

TITLE = "Channels against depth"
MOST_CURVES = 2 * SERIES
_WIDTH, _HEIGHT = 620.0, 320.0
_TOP, _BOTTOM = 24.0, 38.0


class Level(NamedTuple):
    depth: int
    channels: int
    resized: bool


def levels(graph: Graph) -> list[Level]:
    """Of feature maps; of vectors only if the network has no weights that give a map."""
    view = at_level(graph.root, "block")
    depths = Depth().walk(view, view.inputs[0])
    found = [(depths[t], view.shapes[t]) for n in view.nodes for t in n.outputs if t in depths]
    shapes = [(int(depth), shape) for depth, shape in found if 0 < depth < inf]
    first: dict[int, Shape] = {}
    for depth, shape in [pair for pair in shapes if pair[1].sides] or shapes:
        first.setdefault(depth, shape)
    result, sides = [], None
    for depth, shape in sorted(first.items()):
        result.append(Level(depth, shape.channels, sides not in (None, shape.sides)))
        sides = shape.sides
    return result


def _ticks(top: int) -> range:
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    step = next(step for step in steps if 7 * step >= top)
    return range(0, top + step, step)


def plot(graphs: Mapping[str, Graph], grey: bool) -> Drawing:
    """With `grey`, dashes and weights tell the curves apart."""
    if not 0 < len(graphs) <= MOST_CURVES:
        raise ArchError(f"a profile shows 1 to {MOST_CURVES} networks, not {len(graphs)}")
    curves = {name: levels(graph) for name, graph in graphs.items()}
    for name, curve in curves.items():
        if not curve:
            raise ArchError(f"`{name}` has no layer with weights, and so no depth to plot against")
    xs = _ticks(max(curve[-1].depth for curve in curves.values()))
    ys = _ticks(max(level.channels for curve in curves.values() for level in curve))
    left = text_width(str(ys[-1]), SMALL) + 8

    def at(depth: int, channels: int) -> Point:
        return (left + _WIDTH * depth / xs[-1], _TOP + _HEIGHT * (1 - channels / ys[-1]))

    base = _TOP + _HEIGHT
    marks: list[Mark] = [
        Text(0, 4, "channels", colour="muted"),
        Text(left + _WIDTH / 2, base + 32, "depth, in layers with weights", 12, "muted", 0.5),
    ]
    for y in ys:
        marks.append(Line([at(0, y), at(xs[-1], y)], "edge" if y else "wire", 0.8))
        marks.append(Text(left - 7, at(0, y)[1], str(y), SMALL, "muted", 1))
    for x in xs:
        marks.append(Line([at(x, 0), (at(x, 0)[0], base + 4)], width=0.8))
        marks.append(Text(at(x, 0)[0], base + 14, str(x), SMALL, "muted", 0.5))
    entries = []
    for i, (name, curve) in enumerate(curves.items()):
        again = i >= SERIES
        dashed, width = (bool(i % SERIES % 2), 0.9 if again else 2) if grey else (again, 2)
        style = Line([(0, 9.5), (24, 9.5)], f"series{i % SERIES}", width, dashed)
        points = [at(level.depth, level.channels) for level in curve]
        marks.append(style._replace(points=[at(0, curve[0].channels), *points]))
        marks += [dot(*at(*level[:2]), 3.2, style.colour) for level in curve if level.resized]
        text = f"{clipped(name)} ({short(graphs[name].root.params)} parameters)"
        entries.append(legend_entry(style, 24, text, 12))
    right = left + _WIDTH + text_width(str(xs[-1]), SMALL) / 2
    body = Drawing(right, base + _BOTTOM, marks)
    return framed(TITLE, "A dot marks a change of resolution.", body, entries)
