"""Places the boxes of a diagram and routes its wires. Nothing overlaps, by construction.

All is worked out for a flow that runs down; points are (across, along). For a flow that runs to
the right, `painter` swaps the two.
"""

from __future__ import annotations

from typing import NamedTuple

from archdsl.backends.figure import boxes
from archdsl.backends.figure.diagram import Box, Diagram
from archdsl.backends.figure.marks import Drawing, Point, text_width
from archdsl.backends.figure.strands import Spread, Strands

TAIL_GAP = 6.0
_TAIL_HEIGHT = 14.0
_GAP = 15.0
_FIRST_TRACK, _TRACK, _LAST_TRACK = 9.0, 8.0, 15.0
_SHORTEST_ENTRY = 12.0
_BORDER = 6.0


class Placed(NamedTuple):
    """`axis` and `start` locate the middle of the edge where the flow enters."""

    drawing: Drawing
    axis: float
    start: float
    across: float
    along: float
    rank: int


class Rank(NamedTuple):
    """The stretch of the flow that a rank takes, its tails included, and its reach across."""

    start: float
    end: float
    left: float
    right: float


class Layout(NamedTuple):
    boxes: list[Placed]
    routes: list[list[Point]]
    ranks: list[Rank]


def lay_out(diagram: Diagram, sideways: bool) -> Layout:
    strands = Strands(diagram)
    widths = [boxes.natural_width(box) for box in diagram.boxes]
    for strand in () if sideways else strands.all:
        for form in ("card", "stack"):
            alike = [i for i in strand.boxes if diagram.boxes[i].form == form]
            widest = max([widths[i] for i in alike], default=0)
            for i in alike:
                widths[i] = widest
    painted = [boxes.paint(box, width) for box, width in zip(diagram.boxes, widths, strict=True)]
    sizes = [(d.height, d.width) if sideways else (d.width, d.height) for d, _ in painted]
    tails = [_tail(box, sideways) for box in diagram.boxes]
    reaches = [
        (max(across / 2, tail[0] * sideways), max(across / 2, tail[0] * (not sideways)))
        for (across, _), tail in zip(sizes, tails, strict=True)
    ]
    spread = strands.spread(reaches)
    router = _Router(diagram, strands.ranks, spread, reaches, sizes)

    count = max(strands.ranks) + 1
    before, after = [0.0] * count, [0.0] * count
    for rank, (_, along), tail in zip(strands.ranks, sizes, tails, strict=True):
        before[rank] = max(before[rank], along / 2)
        after[rank] = max(after[rank], along / 2 + tail[1])
    borders = {
        strands.ranks[wire.source]
        for wire in diagram.wires
        if diagram.boxes[wire.source].band != diagram.boxes[wire.target].band
    }
    ranks, start = [], 0.0
    for rank in range(count):
        near = [spread.outline.get(2 * rank + i, (0, 0)) for i in (-1, 0, 1)]
        end = start + before[rank] + after[rank] + _BORDER * (rank in borders)
        ranks.append(Rank(start, end, min(n[0] for n in near), max(n[1] for n in near)))
        start = end + router.gap(rank, after[rank] > before[rank] and rank not in borders)
    placed = [
        Placed(drawing, axis, ranks[rank].start + before[rank] - along / 2, across, along, rank)
        for (drawing, _), axis, rank, (across, along) in zip(
            painted, spread.boxes, strands.ranks, sizes, strict=True
        )
    ]
    rows = [[] if sideways else middles for _, middles in painted]
    routes = [router.route(i, placed, ranks, rows) for i in range(len(diagram.wires))]
    return Layout(placed, routes, ranks)


def _tail(box: Box, sideways: bool) -> Point:
    """The room that the text beside the outgoing wire needs, across and along."""
    if not box.tail:
        return (0, 0)
    width = TAIL_GAP + text_width(box.tail, boxes.SMALL)
    return (_TAIL_HEIGHT + 2, width) if sideways else (width, _TAIL_HEIGHT + 2)


class _Router:
    """A wire turns only in the gaps between ranks, on a track of its own, or into a box's side."""

    def __init__(
        self,
        diagram: Diagram,
        ranks: list[int],
        spread: Spread,
        reaches: list[Point],
        sizes: list[Point],
    ) -> None:
        self._wires, self._ranks, self._spread = diagram.wires, ranks, spread
        taken: dict[int, dict[int, Point]] = {}
        for box, (axis, (left, right)) in enumerate(zip(spread.boxes, reaches, strict=True)):
            taken.setdefault(ranks[box], {})[box] = (axis - left, axis + right)
        self._from_side: set[int] = set()
        turns: dict[tuple[int, bool, int], set[float]] = {}
        for i, (wire, lane) in enumerate(zip(diagram.wires, spread.wires, strict=True)):
            source, target = spread.boxes[wire.source], spread.boxes[wire.target]
            if lane != source:
                turns.setdefault((ranks[wire.source], False, wire.source), {source}).add(lane)
            if lane == target:
                continue
            low, high = sorted((lane, target))
            row = taken[ranks[wire.target]]
            if (
                spread.beside[i]
                and high - low >= sizes[wire.target][0] / 2 + _SHORTEST_ENTRY
                and all(box == wire.target or b < low or a > high for box, (a, b) in row.items())
            ):
                self._from_side.add(i)
                row[wire.target] = (min(low, row[wire.target][0]), max(high, row[wire.target][1]))
            else:
                turns.setdefault((ranks[wire.target] - 1, True, wire.target), {target}).add(lane)
        self._track: dict[tuple[bool, int], int] = {}
        self._tracks: dict[int, list[list[Point]]] = {}
        for (rank, joins, box), ends in sorted(turns.items(), key=lambda turn: turn[0]):
            tracks, span = self._tracks.setdefault(rank, []), (min(ends), max(ends))
            clashes = [
                number
                for number, spans in enumerate(tracks)
                if any(a - _TRACK < span[1] and span[0] < b + _TRACK for a, b in spans)
            ]
            number = self._track[joins, box] = max(clashes, default=-1) + 1
            tracks += [[]] * (number == len(tracks))
            tracks[number].append(span)

    def gap(self, rank: int, has_tail: bool) -> float:
        if tracks := len(self._tracks.get(rank, ())):
            return _FIRST_TRACK + (tracks - 1) * _TRACK + _LAST_TRACK
        return 9.0 if has_tail else _GAP

    def _level(self, joins: bool, box: int, ranks: list[Rank]) -> float:
        return ranks[self._ranks[box] - joins].end + _FIRST_TRACK + _TRACK * self._track[joins, box]

    def route(
        self, number: int, placed: list[Placed], ranks: list[Rank], rows: list[list[float]]
    ) -> list[Point]:
        wire, lane = self._wires[number], self._spread.wires[number]
        source, target = placed[wire.source], placed[wire.target]
        points = [(source.axis, source.start + source.along)]
        if lane != source.axis:
            level = self._level(False, wire.source, ranks)
            points += [(source.axis, level), (lane, level)]
        if number in self._from_side:
            middles = rows[wire.target]
            known = wire.row is not None and wire.row < len(middles)
            level = target.start + (middles[wire.row or 0] if known else target.along / 2)
            side = target.across / 2 if lane > target.axis else -target.across / 2
            return [*points, (lane, level), (target.axis + side, level)]
        if lane != target.axis:
            level = self._level(True, wire.target, ranks)
            points += [(lane, level), (target.axis, level)]
        return [*points, (target.axis, target.start)]
