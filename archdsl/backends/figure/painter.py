"""Paints a laid-out diagram, in as many columns as it is asked for.

Columns break where the fewest wires cross, and those wires carry on to the top of the next.
"""

from __future__ import annotations

from bisect import bisect_left
from itertools import groupby, pairwise
from math import sqrt
from typing import NamedTuple

from archdsl.backends.figure.boxes import SMALL
from archdsl.backends.figure.diagram import Diagram
from archdsl.backends.figure.layout import TAIL_GAP, Layout, Placed, lay_out
from archdsl.backends.figure.marks import Drawing, Line, Mark, Point, Rect, Text, text_width

BEND = 10.0
_LANE = 7.0
_MARGIN = 16.0
_BAND_PADDING = 8.0


class _Column(NamedTuple):
    """Ranks `first` to `last`, and what is added to their coordinates."""

    first: int
    last: int
    shift: Point
    right: float
    lanes: list[float]
    """The lines that leave at its end."""


class Painter:
    def __init__(self, diagram: Diagram, sideways: bool) -> None:
        self.diagram, self.sideways = diagram, sideways
        self.layout: Layout = lay_out(diagram, sideways)
        self.length = self.layout.ranks[-1].end
        self._bands = self._find_bands()
        names = [text_width(name, SMALL, True) for name in self._bands if name]
        self._gutter = (14 if sideways else max(names)) + 2 * _BAND_PADDING if names else 0
        self._lanes: list[set[float]] = [set() for _ in self.layout.ranks]
        for wire, route in zip(diagram.wires, self.layout.routes, strict=True):
            first, last = (self.layout.boxes[end].rank for end in (wire.source, wire.target))
            self._lanes[first].add(route[0][0])
            for rank in range(first + 1, last):
                self._lanes[rank].add(route[_crossing(route, self.layout.ranks[rank].end)][0])

    def _find_bands(self) -> list[str]:
        """Each rank's band, if all of its boxes are in the same one."""
        found: list[set[str]] = [set() for _ in self.layout.ranks]
        for box, placed in zip(self.diagram.boxes, self.layout.boxes, strict=True):
            found[placed.rank].add(box.band)
        return [names.pop() if len(names) == 1 else "" for names in found]

    def _cuts(self, count: int) -> list[int]:
        """The last rank of each column."""
        ends = [rank.end for rank in self.layout.ranks]
        cuts: list[int] = []
        for left in range(count, 1, -1):
            start = ends[cuts[-1]] if cuts else 0
            share = (self.length - start) / left
            low = max(bisect_left(ends, start + 0.7 * share), cuts[-1] + 1 if cuts else 1)
            high = min(bisect_left(ends, start + 1.2 * share) + 1, len(ends) - 2)
            costs = {
                rank: abs(ends[rank] - start - share) / share
                + len(self._lanes[rank]) / 2
                + (self._bands[rank] == self._bands[rank + 1] != "") / 2
                for rank in range(low, high)
            }
            cuts += sorted(costs, key=costs.__getitem__)[:1]
        return [*cuts, len(ends) - 1]

    def _columns(self, count: int) -> tuple[list[_Column], Point]:
        ranks, cuts = self.layout.ranks, self._cuts(count)
        most = max([len(self._lanes[cut]) for cut in cuts[:-1]], default=0)
        turn = _MARGIN + _LANE * most if most else 0
        pad = _BAND_PADDING if self._gutter else 0
        columns, left, longest = [], 0.0, 0.0
        for before, last in pairwise([-1, *cuts]):
            own = ranks[before + 1 : last + 1]
            across = left + self._gutter - min(rank.left for rank in own)
            along = turn - (ranks[before].end if before >= 0 else 0)
            right = across + max(rank.right for rank in own) + pad
            lanes = sorted(self._lanes[last])
            columns.append(_Column(before + 1, last, (across, along), right, lanes))
            longest = max(longest, own[-1].end + along + turn * bool(lanes) + pad)
            left = right + 2 * _MARGIN + _LANE * (len(lanes) - 1)
        return columns, (columns[-1].right, longest)

    def column_counts(self) -> list[int]:
        """The counts worth trying: few, and those that come near a square."""
        square = sqrt(self.length / (self._columns(1)[1][0] + 3 * _MARGIN))
        return sorted({1, 2, *(max(1, round(square * k)) for k in (0.7, 0.85, 1, 1.15, 1.3))})

    def detours(self, count: int) -> int:
        return sum(max(len(self._lanes[cut]) - 1, 0) for cut in self._cuts(count))

    def size(self, count: int) -> Point:
        return self.turned(self._columns(count)[1])

    def turned(self, point: Point) -> Point:
        """From (across, along) to (x, y)."""
        return (point[1], point[0]) if self.sideways else point

    def paint(self, count: int = 1) -> Drawing:
        columns, size = self._columns(count)
        home = [n for n, column in enumerate(columns) for _ in range(column.first, column.last + 1)]
        marks: list[Mark | Drawing] = [m for column in columns for m in self._band_marks(column)]
        wires = zip(self.diagram.wires, self.layout.routes, strict=True)
        drawn: dict[int, list[Point]] = {}
        for wire, route in sorted(wires, key=lambda pair: pair[0].style == "reshaping"):
            first, last = (home[self.layout.boxes[end].rank] for end in (wire.source, wire.target))
            points = self._continued(route, columns[first : last + 1])
            if last > first and drawn.setdefault(wire.source, points) is not points:
                points = _after_shared_detour(points, drawn[wire.source])
            turned = [self.turned(point) for point in points]
            marks.append(Line(turned, dashed=wire.style == "reshaping", radius=BEND, arrow=True))
        for box, placed in zip(self.diagram.boxes, self.layout.boxes, strict=True):
            corner = (placed.axis - placed.across / 2, placed.start)
            x, y = self.turned(_moved(corner, columns[home[placed.rank]]))
            marks.append(self.with_tail(placed, box.tail).at(x, y))
        return Drawing(*self.turned(size), marks)

    def with_tail(self, placed: Placed, tail: str) -> Drawing:
        drawing = placed.drawing
        if not tail:
            return drawing
        x, y = drawing.width / 2 + TAIL_GAP, drawing.height + 10
        if self.sideways:
            x, y = drawing.width + TAIL_GAP, drawing.height / 2 - 9
        return drawing._replace(marks=[*drawing.marks, Text(x, y, tail, SMALL, "muted")])

    def _continued(self, route: list[Point], columns: list[_Column]) -> list[Point]:
        """The route through these columns, with a detour from the end of each to the next."""
        points: list[Point] = []
        done = 0
        for column, following in pairwise(columns):
            end = self.layout.ranks[column.last].end
            at = _crossing(route, end)
            lane = route[at][0]
            order = len(column.lanes) - 1 - column.lanes.index(lane)
            below = end + column.shift[1] + _MARGIN + _LANE * order
            between = column.right + _MARGIN + _LANE * order
            above = end + following.shift[1] - _LANE * (len(column.lanes) - order) - _LANE
            points += [_moved(point, column) for point in route[done:at]]
            points += [(lane + column.shift[0], below), (between, below), (between, above)]
            points.append((lane + following.shift[0], above))
            done = at
        return points + [_moved(point, columns[-1]) for point in route[done:]]

    def _band_marks(self, column: _Column) -> list[Mark]:
        ranks, marks = self.layout.ranks, list[Mark]()
        left = min(rank.left for rank in ranks[column.first : column.last + 1]) - self._gutter
        left += column.shift[0]
        for name, same in groupby(range(column.first, column.last + 1), self._bands.__getitem__):
            own = list(same)
            start = ranks[own[0] - 1].end + 3 if own[0] else 0
            length = ranks[own[-1]].end - start
            if name:
                x, y = self.turned((left, start + column.shift[1]))
                width, height = self.turned((column.right - left, length))
                marks.append(Rect(x, y, width, height, "card", "edge", 5))
                if text_width(name, SMALL, True) + _BAND_PADDING < width:
                    marks.append(Text(x + _BAND_PADDING, y + 12, name, SMALL, "muted", bold=True))
        return marks


def _moved(point: Point, column: _Column) -> Point:
    return (point[0] + column.shift[0], point[1] + column.shift[1])


def _after_shared_detour(points: list[Point], other: list[Point]) -> list[Point]:
    """Two wires from one box reach the next column as one line, which is drawn once."""
    if points[:5] != other[:5]:
        return points
    (axis, top), below = points[4], points[5][1]
    return [(axis, min(top + BEND, (top + below) / 2)), *points[5:]]


def _crossing(route: list[Point], level: float) -> int:
    """The first point of a route past this level. The wire gets there in a straight line."""
    return next(i for i, point in enumerate(route) if point[1] > level + 1e-6)
