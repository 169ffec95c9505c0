"""The edits that turn one piece of network into another. Each pair of blocks is compared once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple, TypeAlias

from archdsl.analysis.align import GAP, Pair, align
from archdsl.analysis.levels import describe, describe_run, spell
from archdsl.analysis.sameness import START
from archdsl.analysis.signatures import Signatures, commutes
from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op
from archdsl.ir.shapes import show, show_folded
from archdsl.ir.unfold import Unfolded, open_all, open_none, unfold

EditKind: TypeAlias = Literal[
    "added", "removed", "replaced", "changed", "rewired", "follows", "starts"
]

_MOST_REGROUPED = 4000
"""Longer stretches are compared layer by layer only if they have equally many layers."""


class Edit(NamedTuple):
    """`values` are (option, before, after). Edits that share `subject` can be told as one.

    One that `follows` is a width which its block derives from an input that has changed. One
    that `starts` is only in how a layer's weights start.
    """

    path: str
    kind: EditKind
    subject: str
    values: tuple[tuple[str, str, str], ...] = ()


class Segment(NamedTuple):
    """Nodes of the two sides that stand for each other. One side is empty for an insertion."""

    before: Sequence[Node]
    after: Sequence[Node]
    edits: list[Edit]

    @property
    def name(self) -> str:
        return run_name(self.after or self.before)


def run_name(nodes: Sequence[Node]) -> str:
    if len(nodes) == 1:
        return nodes[0].name
    return f"{nodes[0].name}{'–' if nodes[0].name.isdigit() else ' … '}{nodes[-1].name}"


class Comparer:
    def __init__(self) -> None:
        self._signatures = Signatures()
        self._blocks: dict[tuple[Block, Block], list[Edit]] = {}

    def segments(self, old: Unfolded, new: Unfolded, regroup: bool = True) -> list[Segment]:
        """Every node of both sides, in order. `regroup` looks past blocks that only one has."""
        segments = []
        for sides, run in groupby(self._pairs(old.nodes, new.nodes), _sides):
            pairs = list(run)
            before = [old.nodes[i] for i, _ in pairs if i is not None]
            after = [new.nodes[j] for _, j in pairs if j is not None]
            if all(sides):
                for a, b in zip(before, after, strict=True):
                    segments.append(Segment([a], [b], self._nodes(a, b, old, new)))
            else:
                segments.append(Segment(before, after, [_one_sided(before, after)]))
        if self._signatures.of_view(old).exact == self._signatures.of_view(new).exact:
            return self._joined(segments, old, new, equal=True)
        if regroup:
            segments = self._joined(segments, old, new, equal=False)
        _find_rewiring(segments, old, new)
        return segments

    def _pairs(self, old: Sequence[Node], new: Sequence[Node]) -> list[Pair]:
        left, right = ([self._signatures.of(node.target) for node in side] for side in (old, new))

        def cost(i: int, j: int) -> int:
            """Fewest insertions come first, then likeness; names only break ties."""
            a, b, renamed = old[i].target, new[j].target, old[i].name != new[j].name
            if left[i].skeleton == right[j].skeleton:
                return renamed + 2 * (left[i].exact != right[j].exact)
            if _family(a) == _family(b):
                return renamed + (3 if a.name == b.name else GAP - 100)
            return 2 * GAP - 100 if renamed else GAP - 100

        return align(len(old), len(new), lambda i, j: left[i] == right[j], cost)

    def _nodes(self, a: Node, b: Node, old: Unfolded, new: Unfolded) -> list[Edit]:
        edits = self._targets(a, b, old, new)
        if (a.weights is None) != (b.weights is None):
            change = "shares its weights" if b.weights else "has its own weights"
            return [*edits, Edit(b.name, "rewired", change)]
        return edits

    def _targets(self, a: Node, b: Node, old: Unfolded, new: Unfolded) -> list[Edit]:
        first, second = a.target, b.target
        if self._signatures.of(first) == self._signatures.of(second):
            return []
        if isinstance(first, Op) and isinstance(second, Op):
            return [layer_edit(b.name, first, second)]
        if isinstance(first, Block) and isinstance(second, Block):
            if (edits := self._blocks.get((first, second))) is None:
                edits = self._blocks[first, second] = self._inside(first, second)
        else:
            edits = self._edits(_content(a, old), _content(b, new))
            if len(edits) > 1 or any(edit.kind == "replaced" for edit in edits):
                edits = [_replaced("", first, second)]
        return [edit._replace(path=f"{b.name}.{edit.path}".rstrip(".")) for edit in edits]

    def _edits(self, old: Unfolded, new: Unfolded, regroup: bool = True) -> list[Edit]:
        return [edit for segment in self.segments(old, new, regroup) for edit in segment.edits]

    def _inside(self, first: Block, second: Block) -> list[Edit]:
        old, new = (unfold(block, open_none) for block in (first, second))
        edits = self._edits(old, new, regroup=not first.kind == second.kind == "stage")
        if not first.kind == second.kind == "block":
            return edits
        if self._signatures.of(first).skeleton != self._signatures.of(second).skeleton:
            unlike = first.name != second.name and len(edits) > 1
            return [_replaced("", first, second)] if unlike else edits
        if [*first.arguments.values()] != [*second.arguments.values()]:
            return edits
        channels = old.shapes[old.inputs[0]].channels, new.shapes[new.inputs[0]].channels
        return [e._replace(kind="follows") if _follows(e, *channels) else e for e in edits]

    def _joined(
        self, segments: list[Segment], old: Unfolded, new: Unfolded, equal: bool
    ) -> list[Segment]:
        """Makes the edited stretch one segment, if layer by layer it has far fewer edits."""
        edited = [k for k, segment in enumerate(segments) if segment.edits]
        stretch = segments[edited[0] : edited[-1] + 1] if edited else []
        before = [node for segment in stretch for node in segment.before]
        after = [node for segment in stretch for node in segment.after]
        if not (before and after):
            return segments
        edits: list[Edit] = []
        if not equal:
            if not _may_be_regrouped(stretch):
                return segments
            edits = self._edits(_layers_of(before, old), _layers_of(after, new))
            if 2 * len(edits) > sum(len(segment.edits) for segment in stretch):
                return segments
        return [*segments[: edited[0]], Segment(before, after, edits), *segments[edited[-1] + 1 :]]


def _sides(pair: Pair) -> tuple[bool, bool]:
    return pair[0] is not None, pair[1] is not None


def _family(target: Op | Block) -> str:
    return target.category if isinstance(target, Op) else target.kind


def _may_be_regrouped(stretch: Sequence[Segment]) -> bool:
    """Whether the borders of blocks lie elsewhere on one side, as opposed to their contents."""
    before, after = [_sizes(s.before) for s in stretch], [_sizes(s.after) for s in stretch]
    if not any(is_block for sizes in before + after for is_block, _ in sizes):
        return False
    kinds = [[[is_block for is_block, _ in sizes] for sizes in side] for side in (before, after)]
    totals = [sum(size for sizes in side for _, size in sizes) for side in (before, after)]
    if totals[0] == totals[1]:
        return before != after
    return kinds[0] != kinds[1] and max(totals) <= _MOST_REGROUPED


def _sizes(nodes: Sequence[Node]) -> list[tuple[bool, int]]:
    return [(True, n.target.layers) if isinstance(n.target, Block) else (False, 1) for n in nodes]


def _content(node: Node, view: Unfolded) -> Unfolded:
    """What is in a node: a layer is a block that holds only itself."""
    if isinstance(node.target, Block):
        return unfold(node.target, open_none)
    return view._replace(nodes=[node._replace(name="")], inputs=node.inputs, outputs=node.outputs)


def _ports(nodes: Sequence[Node], view: Unfolded) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tensors that a run of nodes reads from outside, and those that outside reads of it."""
    if len(nodes) == 1:
        return nodes[0].inputs, nodes[0].outputs
    made = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
    read = {t for node in view.nodes if node.outputs[0] not in made for t in node.inputs}
    read.update(view.outputs)
    inputs = dict.fromkeys(t for node in nodes for t in node.inputs if t not in made)
    return tuple(inputs), tuple([tensor for tensor in made if tensor in read])


def _layers_of(nodes: list[Node], view: Unfolded) -> Unfolded:
    inputs, outputs = _ports(nodes, view)
    return unfold(view._replace(nodes=nodes, inputs=inputs, outputs=outputs), open_all)


def _one_sided(before: Sequence[Node], after: Sequence[Node]) -> Edit:
    nodes = before or after
    subject = describe_run(nodes)
    text = describe(nodes[0].target) if len(nodes) == 1 else subject
    return Edit(run_name(nodes), "removed" if before else "added", subject, (("", "", text),))


def _replaced(path: str, first: Op | Block, second: Op | Block) -> Edit:
    old, new = (t.name if _family(t) == "block" else describe(t) for t in (first, second))
    values = (("", old, new),)
    return Edit(path, "replaced", f"{first.name} {second.name}", values)


def layer_edit(path: str, first: Op, second: Op) -> Edit:
    if first.name != second.name:
        return _replaced(path, first, second)
    old, new, written = first.meaning(), second.meaning(), (first.values, second.values)
    # `same` padding that has only kept up with its kernel is not worth a mention.
    values = tuple(
        (name, _option(name, written[0][name]), _option(name, written[1][name]))
        for name in old
        if old[name] != new[name] and written[0][name] != written[1][name]
    )
    only_starts = [name for name, _, _ in values] == [START]
    return Edit(path, "starts" if only_starts else "changed", first.name, values)


def _option(name: str, value: object) -> str:
    if isinstance(value, tuple) and value and all(type(item) is int for item in value):
        return show(value) if name == "shape" else show_folded(value)
    return spell(value)


def _follows(edit: Edit, before: int, after: int) -> bool:
    """Whether only widths changed, each in proportion to the channels that enter the block."""
    return (edit.kind == "changed" and before != after) and all(
        name in ("width", "groups", "features")
        and abs(int(new) * before - int(old) * after) < max(before, after)
        for name, old, new in edit.values
    )


_Origins: TypeAlias = dict[int, frozenset[tuple[int, int]]]


def _find_rewiring(segments: Sequence[Segment], old: Unfolded, new: Unfolded) -> None:
    """Adds an edit to each segment whose two sides read tensors that do not correspond.

    A tensor's origins are (segment, port). A node that only one side has passes on its inputs'.
    """
    views = (old, new)
    origins: list[_Origins] = [
        {tensor: frozenset([(-1, port)]) for port, tensor in enumerate(view.inputs)}
        for view in views
    ]
    unmatched: tuple[set[int], set[int]] = (set(), set())

    def differ(first: Sequence[int], second: Sequence[int], ordered: bool) -> bool:
        if len(first) != len(second):
            return unmatched[0].isdisjoint(first) and unmatched[1].isdisjoint(second)
        left, right = [origins[0][t] for t in first], [origins[1][t] for t in second]
        if ordered:
            return any(a.isdisjoint(b) for a, b in zip(left, right, strict=True))
        return any(
            any(map(frozenset().union(*others).isdisjoint, these))
            for these, others in ((left, right), (right, left))
        )

    for k, segment in enumerate(segments):
        sides = (segment.before, segment.after)
        if not all(sides):
            for nodes, origin, loose in zip(sides, origins, unmatched, strict=True):
                for node in nodes:
                    passed = frozenset().union(*[origin[tensor] for tensor in node.inputs])
                    origin.update(dict.fromkeys(node.outputs, passed))
                    loose.update(node.outputs)
            continue
        (reads, makes), (now_reads, now_makes) = map(_ports, sides, views)
        replaced = any(edit.kind == "replaced" for edit in segment.edits)
        if differ(reads, now_reads, not commutes(segment.after[0].target)) and not replaced:
            segment.edits.append(Edit(segment.name, "rewired", "reads other tensors"))
        for origin, made in zip(origins, (makes, now_makes), strict=True):
            for port, tensor in enumerate(made):
                origin[tensor] = frozenset([(k, port * (len(makes) == len(now_makes)))])
    if segments and differ(old.outputs, new.outputs, True):
        segments[-1].edits.append(Edit("", "rewired", "gives other tensors"))
