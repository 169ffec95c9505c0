"""Freely wired nodes as lines of chains. A tensor needs a label only if no nesting can carry it."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from archdsl.importer.structure.forms import (
    LABEL,
    SHARED,
    STREAMS,
    Body,
    Form,
    Node,
    Wire,
    read_counts,
    walk,
)
from archdsl.importer.structure.regions import with_regions

_ROOM = {"concat": 12, "add": 9, "mul": 7}
_LEAST_ROOM = 5
"""For other merges, and for a branch that starts from a label. A longer branch gets a line."""
_WORDY = frozenset({"pattern", "table"})
_DEEPEST = 2
"""Merges inside one another in one chain."""


class _Strand(NamedTuple):
    """Forms that run on `source`, or on anything if there is none."""

    source: Wire | None
    forms: Body


def write_body(nodes: list[Node], entry: Wire | None, result: Wire, plain: bool = False) -> Body:
    """A `LABEL` node picks a stream, and an input whose name starts with `@` is read inside."""
    nodes, result = _without_repacking(nodes, result)
    if not plain:
        nodes = with_regions(nodes, [result], _chains)
    return _chains(nodes, entry, result)


def _without_repacking(nodes: list[Node], result: Wire) -> tuple[list[Node], Wire]:
    """Streams that are taken apart and put together as they were just run on."""
    picked = {node.output: node.inputs[""] for node in nodes if node.callee is LABEL}
    same: dict[Wire, Wire] = {}
    for node in nodes:
        if node.callee is STREAMS:
            whole = picked.get(node.inputs["0"])
            if whole and whole.streams == node.output.streams:
                same[node.output] = whole
        elif node.inputs.get("") in same:
            node.inputs[""] = same[node.inputs[""]]
    nodes, result = [node for node in nodes if node.output not in same], same.get(result, result)
    reads = read_counts(nodes, [result])
    return [node for node in nodes if node.callee is not LABEL or reads[node.output]], result


def _label(wire: Wire) -> Form:
    return Form(LABEL, wire, target=wire)


def needs_lines(body: Body) -> bool:
    """Whether it has labels or the makings of a stage, and so cannot stand inside a call."""
    if any(a.callee is b.callee and a.callee.is_unit for a, b in pairwise(body)):
        return True
    inner = [form.parts["body"] for form in body if "body" in form.parts]
    made = {form.gives for part in inner for form in part if form.callee is not LABEL}
    return any(
        needs_lines(part)
        or any(form.callee is LABEL for form in part)
        or any(form.target in made for form in walk(part))
        for part in inner
    )


def _length(body: Body) -> int:
    """In plain steps. A pattern or a table is as long as two more."""
    forms = [form for form in walk(body) if form.callee is not LABEL]
    return len(forms) + 2 * sum(not _WORDY.isdisjoint(form.options) for form in forms)


def _depth(body: Body) -> int:
    parts = [part for form in body for part in form.parts.values()]
    return max([1 + _depth(p) for p in parts if any(f.callee is not LABEL for f in p)], default=0)


def _chains(nodes: list[Node], entry: Wire | None, result: Wire) -> Body:
    weaver = _Weaver(nodes, result)
    picks = {node.output: node for node in nodes if node.callee is LABEL}
    for node in nodes:
        if node.callee is not LABEL and node.callee is not SHARED:
            weaver.add(node)
    body = [_form(node, None, {}) for node in nodes if node.callee is SHARED]
    running = entry
    for wire, (source, forms) in weaver.lines.items():
        if source and source is not running:
            body.append(_label(source))
        elif not source and running and running.streams:
            body.append(Form(LABEL, running.streams[0], {"place": 0}, target=running))
        body += forms
        running = wire
    if running is not result:
        body.append(_label(result))
    for form in walk(body) if picks else ():
        if form.target and (pick := picks.get(form.target)):
            form.target, form.options = pick.inputs[""], pick.options
    return body


def _form(node: Node, entry: Wire | None, parts: dict[str, Body]) -> Form:
    options, path = dict(node.options), node.scope.path
    return Form(node.callee, node.output, options, node.parts | parts, path, entry)


class _Weaver:
    """`lines` has the strand that ends in each tensor, until a longer strand takes it in."""

    def __init__(self, nodes: list[Node], result: Wire) -> None:
        self.lines: dict[Wire, _Strand] = {}
        self._reads = read_counts(nodes, [result])
        self._places = {node.output: place for place, node in enumerate(nodes)}

    def add(self, node: Node) -> None:
        ports = {port: wire for port, wire in node.inputs.items() if port and port[0] != "@"}
        base = node.inputs.get("")
        if node.callee.takes_labels:
            parts = {port: [_label(wire)] for port, wire in ports.items()}
            self._extend(base, _form(node, base, parts))
            return
        room = _ROOM.get(node.callee.name, _LEAST_ROOM)
        strands = {port: self._branch(wire, room) for port, wire in ports.items()}
        if not base:
            base = self._base(ports, strands)
        parts = {}
        for port, (source, forms) in strands.items():
            if source and source is not base and _length(forms) >= _LEAST_ROOM:
                source, forms = ports[port], []
            if forms:
                del self.lines[ports[port]]
            parts[port] = [_label(source), *forms] if source and source is not base else forms
        if base:
            uses = sum(strand.source is base for strand in strands.values()) + ("" in node.inputs)
            self._reads[base] -= uses - 1
        self._extend(base, _form(node, base, parts))

    def _branch(self, wire: Wire, room: int) -> _Strand:
        strand = self.lines.get(wire)
        if not strand or self._reads[wire] > 1 or (strand.source and strand.source.streams):
            return _Strand(wire, [])
        forms = strand.forms
        is_short = len(forms) <= room and _length(forms) <= room and _depth(forms) < _DEEPEST
        if is_short and not needs_lines(forms) and not any("body" in f.parts for f in forms):
            return strand
        return _Strand(wire, [])

    def _base(self, ports: dict[str, Wire], strands: dict[str, _Strand]) -> Wire | None:
        """What a merge runs on: the source of most of its branches, or else its main branch."""
        counts = Counter([strand.source for strand in strands.values() if strand.source])
        if not counts:
            return None
        base = max(counts, key=lambda wire: (counts[wire], self._places.get(wire, -1)))
        if counts[base] > 1:
            return base
        rooted = [port for port, strand in strands.items() if strand.source]
        lines = {port: self.lines.get(ports[port]) for port in rooted}
        weights = {
            port: sum(form.is_heavy for form in line.forms[-_LEAST_ROOM:])
            if line and self._reads[ports[port]] == 1
            else -1
            for port, line in lines.items()
        }
        port = max(rooted, key=lambda port: (weights[port], self._places.get(ports[port], -1)))
        strands[port] = _Strand(ports[port], [])
        return ports[port]

    def _extend(self, base: Wire | None, form: Form) -> None:
        is_last_read = base in self.lines and self._reads[base] == 1
        strand = self.lines.pop(base) if base and is_last_read else _Strand(base, [])
        strand.forms.append(form)
        self.lines[form.gives] = strand
