"""An encoder and a decoder with nested skips, drawn as a U.

The encoder runs down, the decoder up, and each skip straight across. A decoder's card lists its
layers from the bottom, as its data flows. A U runs both down and to the right, so it serves for
either direction.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from archdsl.backends.figure import boxes
from archdsl.backends.figure.diagram import Diagram
from archdsl.backends.figure.layout import TAIL_GAP
from archdsl.backends.figure.marks import Drawing, Line, Mark, Point, Text, text_width
from archdsl.backends.figure.painter import BEND
from archdsl.backends.figure.strands import Strands

_GAP = 28.0
_RUN = 36.0
"""The least length of a skip on each side of what it passes through."""


class _Skip(NamedTuple):
    """From one place on the main path to a row of another, perhaps through a box."""

    source: int
    target: int
    row: int | None
    through: int | None


def u_shape(diagram: Diagram) -> Drawing | None:
    """None unless the diagram is one path with two or more skips, each inside the one before."""
    main, *others = Strands(diagram).all
    path = main.boxes[::-1]
    place = {box: i for i, box in enumerate(path)}
    skips = []
    for strand in others:
        if strand.exit is None or strand.fan is not None or len(strand.boxes) > 1:
            return None
        first, last = diagram.wires[strand.wires[-1]], diagram.wires[strand.exit]
        if first.source not in place or last.target not in place or last.style:
            return None
        through = next(iter(strand.boxes), None)
        skips.append(_Skip(place[first.source], place[last.target], last.row, through))
    skips.sort(key=lambda skip: skip.source)
    nested = all(a.source < b.source and b.target < a.target for a, b in pairwise(skips))
    if len(skips) < 2 or not nested or skips[-1].target - skips[-1].source < 2:
        return None
    return _U(diagram, path, skips).drawing()


class _U:
    def __init__(self, diagram: Diagram, path: list[int], skips: list[_Skip]) -> None:
        self._skips = skips
        self._turn = (skips[-1].source + skips[-1].target) // 2
        self._boxes = [diagram.boxes[box] for box in path]
        width = max(map(boxes.natural_width, self._boxes))
        self._painted = [
            boxes.paint(
                box._replace(rows=box.rows[::-1]) if i > self._turn else box,
                width if box.form == "card" else boxes.natural_width(box),
            )
            for i, box in enumerate(self._boxes)
        ]
        self._passed = {
            skip: boxes.paint(box := diagram.boxes[skip.through], boxes.natural_width(box)).drawing
            for skip in skips
            if skip.through is not None
        }
        tail = TAIL_GAP + max(text_width(box.tail, boxes.SMALL) for box in self._boxes)
        self._reach = max(width / 2, tail)
        between = 2 * _RUN + max([drawing.width for drawing in self._passed.values()], default=0)
        apart = max(2 * self._reach + between, self._reach + width / 2 + 2 * _RUN)
        self._axes = [self._reach + apart * (i > self._turn) for i in range(len(path))]
        self._axes[self._turn] += apart / 2
        self._tops = [0.0] * len(path)
        self._levels: list[float] = []
        self._stack()

    def _height(self, i: int) -> float:
        return self._painted[i].drawing.height

    def _stack(self) -> None:
        """Goes down both arms together, so that the ends of each skip are level."""
        left, right = 0, len(self._boxes) - 1
        floors = [0.0, 0.0]

        def put(i: int, arm: int, top: float) -> None:
            self._tops[i] = top
            floors[arm] = top + self._height(i) + _GAP

        for skip in [*self._skips, _Skip(self._turn, self._turn, None, None)]:
            for i in range(left, skip.source):
                put(i, 0, floors[0])
            for i in range(right, skip.target, -1):
                put(i, 1, floors[1])
            if skip.source == skip.target:
                break
            rows = [self._painted[end].rows for end in (skip.source, skip.target)]
            leaves = rows[0][-1] if rows[0] else self._height(skip.source) / 2
            joins = self._height(skip.target) / 2 if skip.row is None else rows[1][-1 - skip.row]
            half = self._passed[skip].height / 2 if skip in self._passed else 0
            level = max(floors[0] + max(leaves, half), floors[1] + max(joins, half))
            put(skip.source, 0, level - leaves)
            put(skip.target, 1, level - joins)
            floors[:] = [max(floor, level + half + _GAP) for floor in floors]
            self._levels.append(level)
            left, right = skip.source + 1, skip.target - 1
        self._tops[self._turn] = max(floors)

    def _side(self, i: int, sign: int, y: float) -> Point:
        return (self._axes[i] + sign * self._painted[i].drawing.width / 2, y)

    def _route(self, i: int) -> list[Point]:
        """From box i to the next."""
        (x, to_x), (top, to_top) = self._axes[i : i + 2], self._tops[i : i + 2]
        bottom, to_bottom = top + self._height(i), to_top + self._height(i + 1)
        if i + 1 == self._turn:
            y = (to_top + to_bottom) / 2
            return [(x, bottom), (x, y), self._side(i + 1, -1, y)]
        if i == self._turn:
            y = (top + bottom) / 2
            return [self._side(i, 1, y), (to_x, y), (to_x, to_bottom)]
        return [(x, bottom), (x, to_top)] if i < self._turn else [(x, top), (x, to_bottom)]

    def drawing(self) -> Drawing:
        marks: list[Mark | Drawing] = []
        for i, (box, (drawing, _)) in enumerate(zip(self._boxes, self._painted, strict=True)):
            marks.append(drawing.at(self._axes[i] - drawing.width / 2, self._tops[i]))
            if i + 1 < len(self._boxes):
                route = self._route(i)
                marks.append(Line(route, radius=BEND, arrow=True))
                x, y = route[-1] if i == self._turn else route[0]
                y += -11 if i > self._turn else 11 if i < self._turn else 15
                marks += [Text(x + TAIL_GAP, y, box.tail, boxes.SMALL, "muted")] * bool(box.tail)
        for skip, y in zip(self._skips, self._levels, strict=True):
            stops = [self._side(skip.source, 1, y), self._side(skip.target, -1, y)]
            if passed := self._passed.get(skip):
                x = self._axes[self._turn] - passed.width / 2
                marks.append(passed.at(x, y - passed.height / 2))
                stops[1:1] = [(x, y), (x + passed.width, y)]
            marks += [Line(stops[i : i + 2], arrow=True) for i in range(0, len(stops), 2)]
        height = self._tops[self._turn] + self._height(self._turn)
        return Drawing(self._axes[-1] + self._reach, height, marks)
