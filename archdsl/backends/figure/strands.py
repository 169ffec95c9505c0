"""Gives every box a rank along the flow and a position across it.

A diagram is cut into strands: the longest path, then the paths that leave and rejoin what is
already placed. A strand runs straight, and reserves its line from the box that it leaves to the
box that it joins. Strands are packed by their outlines, so no wire can run through a box.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from archdsl.backends.figure.diagram import Diagram
from archdsl.diagnostics import ArchError

Outline: TypeAlias = dict[int, tuple[float, float]]
"""The left and right ends of what is in each slot: 2r is rank r, 2r + 1 the gap after it."""

MOST_PASSED = 100_000
"""The boxes that wires run past, summed over all wires."""
_CLEARANCE = 16.0


class Strand:
    """`wires` run on its line. `fan` is the box whose branches it is one of."""

    def __init__(self, number: int, exit_wire: int | None, fan: int | None) -> None:
        self.number, self.exit, self.fan = number, exit_wire, fan
        self.boxes: list[int] = []
        self.wires: list[int] = [] if exit_wire is None else [exit_wire]
        self.children: list[Strand] = []
        self.parent: Strand | None = None
        self.first = self.last = 0
        self.offset = 0.0
        self.leftward = False
        self.outline: Outline = {}


class Spread(NamedTuple):
    """Positions across the flow: of each box's axis, and of each wire's straight part.

    `beside` says which wires have their line reserved up to the side of the box that they join.
    """

    boxes: list[float]
    wires: list[float]
    beside: list[bool]
    outline: Outline


class Strands:
    def __init__(self, diagram: Diagram) -> None:
        self._boxes, self._wires = diagram
        self._into: list[list[int]] = [[] for _ in self._boxes]
        self._out: list[list[int]] = [[] for _ in self._boxes]
        for i, wire in enumerate(self._wires):
            self._into[wire.target].append(i)
            self._out[wire.source].append(i)
        self.ranks = self._rank()
        if sum(self.ranks[w.target] - self.ranks[w.source] for w in self._wires) > MOST_PASSED:
            raise ArchError(
                f"the long skips in this figure pass more than the limit of {MOST_PASSED:,} boxes",
                "draw one part of it with `--stage NAME`",
            )
        self.all: list[Strand] = []
        self._home: dict[int, Strand] = {}
        self._waiting: list[tuple[int, int | None]] = []
        sinks = [box for box, wires in enumerate(self._out) if not wires]
        for sink in sorted(sinks, key=lambda box: -self.ranks[box]):
            self._grow(sink, None, None)
            while self._waiting:
                wire_number, fan = self._waiting.pop()
                self._grow(self._wires[wire_number].source, wire_number, fan)

    def _rank(self) -> list[int]:
        ranks: list[int] = []
        for wires in self._into:
            ranks.append(max([ranks[self._wires[w].source] + 1 for w in wires], default=0))
        for box in range(1, len(ranks)):
            if not self._into[box] and self._out[box]:
                ranks[box] = min(ranks[self._wires[w].target] for w in self._out[box]) - 1
        return ranks

    def _fork(self, box: int) -> int | None:
        """The last box that all paths into this one pass."""
        waiting = {self._wires[wire].source for wire in self._into[box]}
        while len(waiting) > 1:
            waiting.remove(last := max(waiting))
            if not self._into[last] or last in self._home:
                return None
            waiting.update(self._wires[wire].source for wire in self._into[last])
        fork = waiting.pop()
        return fork if self.ranks[box] - self.ranks[fork] > 1 else None

    def _grow(self, box: int, exit_wire: int | None, fan: int | None) -> None:
        strand = Strand(len(self.all), exit_wire, fan)
        self.all.append(strand)
        start: int | None = box
        while start is not None and start not in self._home:
            self._home[start] = strand
            strand.boxes.append(start)
            start = self._step_back(strand, start)
        ends = [start, None if exit_wire is None else self._wires[exit_wire].target]
        self._centre_shortcut(strand, *ends)
        strand.first = (
            2 * self.ranks[strand.boxes[-1]] if start is None else 2 * self.ranks[start] + 1
        )
        end = ends[1]
        strand.last = (
            2 * self.ranks[box] if end is None else 2 * self.ranks[end] - (fan is not None)
        )
        if strand.number:
            held = [self._home[at] for at in (ends if fan is None else [fan]) if at is not None]
            strand.parent = max(held, key=lambda other: other.number, default=self.all[0])
            strand.parent.children.append(strand)

    def _step_back(self, strand: Strand, box: int) -> int | None:
        wires = self._into[box]
        if self._boxes[box].fan and (fork := self._fork(box)) is not None:
            self._waiting += [(wire, box) for wire in reversed(wires)]
            return fork
        if not wires:
            return None

        def standing(number: int) -> tuple[bool, bool, bool, int]:
            wire = self._wires[number]
            fed = bool(self._into[wire.source]) or not wire.source
            return not wire.row, not wire.style, fed, self.ranks[wire.source]

        main = max(wires, key=standing)
        strand.wires.append(main)
        self._waiting += [(wire, None) for wire in reversed(wires) if wire != main]
        return self._wires[main].source

    def _centre_shortcut(self, strand: Strand, start: int | None, end: int | None) -> None:
        if start is None or end is None or not self._wires[strand.wires[0]].style:
            return
        if strand.boxes and all(len(self._into[b]) == len(self._out[b]) == 1 for b in strand.boxes):
            slack = self.ranks[end] - 1 - self.ranks[strand.boxes[0]]
            for box in strand.boxes:
                self.ranks[box] += slack // 2

    def spread(self, reaches: Sequence[tuple[float, float]]) -> Spread:
        """`reaches` says how far each box extends to the left and right of its axis."""
        for strand in self.all:
            self._choose_sides(strand)
        for strand in reversed(self.all):
            self._pack(strand, reaches)
        boxes, wires = [0.0] * len(self._boxes), [0.0] * len(self._wires)
        for strand in self.all:
            strand.offset += strand.parent.offset if strand.parent else 0
            for box in strand.boxes:
                boxes[box] = strand.offset
            for wire in strand.wires:
                wires[wire] = strand.offset
        exits = {strand.exit for strand in self.all if strand.fan is None}
        return Spread(boxes, wires, [i in exits for i in range(len(wires))], self.all[0].outline)

    def _choose_sides(self, strand: Strand) -> None:
        """Skips go right. Dead ends and further inputs go left, if the right is taken."""
        taken = {
            slot
            for child in strand.children
            if child.exit is not None and child.fan is None
            for slot in range(child.first, child.last + 1)
        }
        for fan in _fans(strand):
            for i, child in enumerate(fan):
                child.leftward = 2 * i < len(fan) - 1
        for child in strand.children:
            if child.fan is None:
                loose = child.exit is None and child.first in taken and not strand.number
                child.leftward = strand.leftward or loose

    def _pack(self, strand: Strand, reaches: Sequence[tuple[float, float]]) -> None:
        outline = strand.outline = dict.fromkeys(range(strand.first, strand.last + 1), (0.0, 0.0))
        for box in strand.boxes:
            outline[2 * self.ranks[box]] = (-reaches[box][0], reaches[box][1])
        for fan in _fans(strand):
            together: Outline = {}
            for child in fan:
                _put_beside(together, child, False)
            middle = (fan[0].offset + fan[-1].offset) / 2
            nearest = min((child.offset for child in fan), key=lambda at: abs(at - middle))
            middle = nearest if len(fan) % 2 or abs(nearest - middle) < _CLEARANCE else middle
            for child in fan:
                child.offset -= middle
            _merge(outline, together, -middle)
        others = [child for child in strand.children if child.fan is None]
        for child in sorted(others, key=lambda child: child.last - child.first):
            _put_beside(outline, child, child.leftward)


def _fans(strand: Strand) -> list[list[Strand]]:
    fans: dict[int, list[Strand]] = {}
    for child in strand.children:
        if child.fan is not None:
            fans.setdefault(child.fan, []).append(child)
    return list(fans.values())


def _put_beside(outline: Outline, child: Strand, leftward: bool) -> None:
    pairs = [(outline[slot], own) for slot, own in child.outline.items() if slot in outline]
    if leftward:
        child.offset = min([there[0] - own[1] for there, own in pairs], default=0) - _CLEARANCE
    else:
        child.offset = max([there[1] - own[0] for there, own in pairs], default=0) + _CLEARANCE
    _merge(outline, child.outline, child.offset)
    child.outline = {}


def _merge(outline: Outline, other: Outline, offset: float) -> None:
    for slot, (left, right) in other.items():
        left, right = left + offset, right + offset
        there = outline.get(slot, (left, right))
        outline[slot] = (min(there[0], left), max(there[1], right))
