"""What differs between two networks, stage by stage.

Names, layout and the grouping of layers into blocks are no change. One inserted run of blocks is
one change, and so is the same edit in every block of a stage.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from archdsl.analysis.edits import Comparer, Edit, EditKind, Segment, layer_edit, run_name
from archdsl.analysis.levels import at_level
from archdsl.analysis.sameness import START, same_layers
from archdsl.analysis.summary import Totals, summarise
from archdsl.analysis.units import UNKNOWN, Unknown
from archdsl.ir.flat import Layer, flatten
from archdsl.ir.graph import Graph, Node, Weights, distinct_blocks, is_uncounted
from archdsl.ir.shapes import Ids, Shape, Tokens, show
from archdsl.ir.unfold import Unfolded

_MOST_LISTED = 6
_UNCOUNTED = ("follows", "starts")


class Change(NamedTuple):
    """`where` is `places` in short. Places have the second network's names, unless removed."""

    kind: EditKind
    where: str
    text: str
    places: tuple[str, ...]


class Side(NamedTuple):
    name: str
    output: Shape
    params: int
    macs: int | Unknown


class Stage(NamedTuple):
    before: Side | None
    after: Side | None
    changes: list[Change]

    @property
    def status(self) -> str:
        """`resized` has the same layers, on tensors of other shapes."""
        if self.before is None or self.after is None:
            return "removed" if self.before else "added"
        if any(change.kind not in _UNCOUNTED for change in self.changes):
            return "changed"
        return "same" if self.before[1:] == self.after[1:] else "resized"


class Diff(NamedTuple):
    """`stages` start with the inputs, if these differ."""

    before: Totals
    after: Totals
    stages: list[Stage]

    @property
    def changes(self) -> list[Change]:
        """Without the widths that only follow from other changes, and without starting weights."""
        return [c for stage in self.stages for c in stage.changes if c.kind not in _UNCOUNTED]


def diff(first: Graph, second: Graph) -> Diff:
    old, new = at_level(first.root, "stage"), at_level(second.root, "stage")
    stages = []
    if first.input_shapes != second.input_shapes:
        text = " → ".join(", ".join(map(_input, graph.input_shapes)) for graph in (first, second))
        a, b = (Side("input", graph.input_shapes[0], 0, 0) for graph in (first, second))
        stages.append(Stage(a, b, [Change("changed", "input", text, ("input",))]))
    segments, pairs = Comparer().segments(old, new), None
    if any(segment.edits for segment in segments) or _shares(first):
        pairs = same_layers(first, second)
    for before, after, edits in segments if pairs is None else _abreast(old, new, pairs):
        stages.append(Stage(_side(before, old), _side(after, new), _changes(edits)))
    if pairs is None and _shares(first) and not any(stage.changes for stage in stages):
        stages[-1].changes.extend(islice(_other_sharing(first, second), 1))
    return Diff(summarise(first).totals, summarise(second).totals, stages)


def _abreast(old: Unfolded, new: Unfolded, pairs: list[tuple[Layer, Layer]]) -> list[Segment]:
    """For one network in two groupings, the shortest runs of stages that hold the same layers."""
    places = [{node.name: k for k, node in enumerate(view.nodes)} for view in (old, new)]
    homes = [(_home(a, places[0]), _home(b, places[1])) for a, b in pairs]
    reach = [dict[int, int](), dict[int, int]()]
    starts: dict[int, list[Edit]] = {}
    for (i, j), (a, b) in zip(homes, pairs, strict=True):
        reach[0][i], reach[1][j] = max(reach[0].get(i, 0), j + 1), max(reach[1].get(j, 0), i + 1)
        if a.op.values.get(START) != b.op.values.get(START):
            starts.setdefault(j, []).append(layer_edit(b.name, a.op, b.op))
    segments, i, j = list[Segment](), 0, 0
    while i < len(old.nodes) and j < len(new.nodes):
        first_i, first_j, stop_i, stop_j = i, j, i + 1, j + 1
        while i < stop_i or j < stop_j:
            if i < stop_i:
                stop_j, i = max(stop_j, reach[0].get(i, 0)), i + 1
            else:
                stop_i, j = max(stop_i, reach[1].get(j, 0)), j + 1
        if i == len(old.nodes) or j == len(new.nodes):
            i, j = len(old.nodes), len(new.nodes)
        edits = [edit for k in range(first_j, j) for edit in starts.get(k, ())]
        segments.append(Segment(old.nodes[first_i:i], new.nodes[first_j:j], edits))
    return segments


def _home(layer: Layer, places: dict[str, int]) -> int:
    """The place of the stage that holds a layer."""
    name = layer.name
    while name not in places:
        name = name.rpartition(".")[0]
    return places[name]


def _input(shape: Shape) -> str:
    kind = {Tokens: " tokens", Ids: " ids"}.get(type(shape), "")
    return show(shape) + kind


def _shares(graph: Graph) -> bool:
    return any(node.weights for block in distinct_blocks(graph.root) for node in block.nodes)


def _other_sharing(first: Graph, second: Graph) -> Iterator[Change]:
    """For networks of the same layers, those that share their weights with other ones."""
    firsts: tuple[dict[Weights | None, int], ...] = ({}, {})
    sides = [[layer for layer in flatten(g).layers if layer.weights] for g in (first, second)]
    for place, (a, b) in enumerate(zip(*sides, strict=False)):
        if firsts[0].setdefault(a.weights, place) != firsts[1].setdefault(b.weights, place):
            yield Change("rewired", b.name, "shares other weights", (b.name,))


def _side(nodes: Sequence[Node], view: Unfolded) -> Side | None:
    if not nodes:
        return None
    params, macs = sum(node.params for node in nodes), sum(node.macs for node in nodes)
    unknown = any(is_uncounted(node, view.shapes) for node in nodes)
    output = view.shapes[nodes[-1].outputs[0]]
    return Side(run_name(nodes), output, params, UNKNOWN if unknown else macs)


def _changes(edits: Sequence[Edit]) -> list[Change]:
    """Joins like edits across a stage's blocks, and then across the layers of one block."""
    across: dict[object, list[Edit]] = {}
    for edit in edits:
        place = ["#" if part.isdigit() else part for part in edit.path.split(".")]
        names = [name for name, _, _ in edit.values]
        across.setdefault((edit.kind, edit.subject, *place, None, *names), []).append(edit)
    within: dict[tuple[EditKind, str, str], list[tuple[str, list[Edit]]]] = {}
    for group in across.values():
        parts = zip(*[edit.path.split(".") for edit in group], strict=True)
        *parents, last = map(_indices, parts)
        key = (group[0].kind, "".join(f"{parent}." for parent in parents), _text(group))
        within.setdefault(key, []).append((last, group))
    return [
        Change(
            kind,
            parent + _braced([last for last, _ in found]) or "output",
            text,
            tuple(edit.path or "output" for _, group in found for edit in group),
        )
        for (kind, parent, text), found in within.items()
    ]


def _indices(parts: Sequence[str]) -> str:
    """One part of several paths: a name, or the numbers of blocks, such as `0–17`."""
    if not parts[0].isdecimal():
        return parts[0]
    numbers = sorted(set(map(int, parts)))
    runs = [list(run) for _, run in groupby(enumerate(numbers), lambda item: item[1] - item[0])]
    return _braced([_span(str(run[0][1]), str(run[-1][1]), "–") for run in runs])


def _braced(words: list[str]) -> str:
    if len(words) > _MOST_LISTED:
        words = [*words[:2], "…", words[-1]]
    return words[0] if len(words) == 1 else f"{{{', '.join(words)}}}"


def _span(first: str, last: str, joint: str) -> str:
    return first if first == last else f"{first}{joint}{last}"


def _text(group: list[Edit]) -> str:
    """Where values vary from block to block, it gives the first and the last."""
    first, last = group[0], group[-1]
    if not first.values:
        return first.subject
    parts = []
    for (name, old, new), (_, last_old, last_new) in zip(first.values, last.values, strict=True):
        joint = "…" if name else " … "
        sides = [_span(old, last_old, joint), _span(new, last_new, joint)]
        parts.append(f"{name} {' → '.join(filter(None, sides))}".strip())
    return f"{first.subject} " * (first.kind in ("changed", *_UNCOUNTED)) + ", ".join(parts)
