"""Makes blocks of the source's classes, from the innermost outwards, and dissolves the rest."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from archdsl.importer.structure.bodies import write_body
from archdsl.importer.structure.classes import blocks_among, by_class
from archdsl.importer.structure.forms import LABEL, SHARED, STREAMS, Body, Callee, Node, Wire, walk
from archdsl.importer.structure.nesting import Group, is_weights
from archdsl.importer.structure.parameters import Instance, Parameters
from archdsl.importer.structure.shortcuts import (
    unwrap_plain_bodies,
    use_library_shortcuts,
    wrap_plain_bodies,
)
from archdsl.importer.structure.stages import fold, stage_lone_calls
from archdsl.importer.structure.statements import statements
from archdsl.importer.structure.templates import (
    Choice,
    Item,
    Slot,
    attribute,
    every,
    overlay,
    skeleton,
    slots,
)
from archdsl.importer.structure.vocabulary import Namer, spelled
from archdsl.importer.structure.wrapping import Listed, wrapped
from archdsl.ir.shapes import Shape

_MOST_CHOICES = 4
_MOST_INLINE = 2
"""Steps of a choice that stands inside a call."""
_MOST_TRIED = 12
"""Blocks that a new variant is tried against, and variants in one block."""


class _Call(NamedTuple):
    """An instance of a class. It runs on the first of its `inputs`, which may be a stand-in."""

    group: Group
    inputs: list[Wire]
    output: Wire
    body: Body


class Blocks:
    """`definitions` has the lines of each block. With `plain`, none has a stage or a residual."""

    def __init__(self, names: Namer, places: dict[Wire, int], plain: bool) -> None:
        self.definitions: list[list[str]] = []
        self._names, self._places, self._plain = names, places, plain
        self._done: dict[Group, list[Node]] = {}

    def nodes_of(self, root: Group) -> list[Node]:
        """The root's nodes, once all inside it is defined."""
        for groups in by_class([*root.groups()][:-1]):
            contents = {group: self._contents(group) for group in groups}
            self._done |= contents
            if kept := blocks_among(contents):
                self._define([self._call(group, nodes) for group, nodes in kept.items()])
            for group in groups:
                if group.declares:
                    self._done[group] = _declared(group, self._done[group])
        return self._contents(root)

    def _contents(self, group: Group) -> list[Node]:
        return [n for i in group.items for n in ([i] if isinstance(i, Node) else self._done[i])]

    def _call(self, group: Group, nodes: list[Node]) -> _Call:
        tensors = [wire for wire in group.inputs if not is_weights(wire)]
        output, entry = group.outputs[0], Wire(Shape())
        if len(group.outputs) > 1:
            nodes = [*nodes, packed := _pack(group, _in_line(group.outputs, tensors))]
            output = packed.output
        if len(group.outputs) > 1 and len(tensors) > 1:
            entry = _pack(group, tensors).output
            nodes = [*_unpack(group, entry), *nodes]
        elif tensors:
            kind, places = type(output.shape), self._places
            running = {node.inputs.get("") for node in nodes}
            entry = max(
                tensors, key=lambda w: (w in running, type(w.shape) is kind, places.get(w, -1))
            )
        others = [wire for wire in group.inputs if wire not in (entry, *entry.streams)]
        body = write_body(nodes, entry, output, self._plain)
        for form in walk(body):
            form.path = f"{form.path}.".removeprefix(f"{group.scope.path}.").rstrip(".")
        return _Call(group, [entry, *others], output, body if self._plain else fold(body))

    def _define(self, calls: list[_Call]) -> None:
        bodies = [call.body for call in calls]
        if not self._plain:
            use_library_shortcuts(bodies, together=True)
            wrap_plain_bodies(bodies)
            stage_lone_calls(bodies)
        for members in _clusters(calls, self._plain):
            if any(len(self._done[calls[k].group]) > 1 for k in members):
                self._define_one({k: calls[k] for k in sorted(members)})

    def _define_one(self, calls: dict[int, _Call]) -> None:
        unwrap_plain_bodies([call.body for call in calls.values()])
        items, first = _overlay(calls), next(iter(calls.values()))
        assert items is not None
        name, local = self._names.take(type(first.group.scope.module).__name__), Namer(self._names)
        instances = {k: Instance(c.inputs, c.output, _index(c.group)) for k, c in calls.items()}
        found = Parameters(items, instances, local)
        labels = [local.take(_input_name(wire, first)) for wire in first.inputs[1:]]
        inner = slots(items)
        callee = Callee(name, found.order(), found.defaults, widths=frozenset(found.widths))
        callee.keywords = tuple(found.values.keys() - {*found.widths, "kernel"})
        callee.is_block = callee.takes_labels = True
        callee.is_heavy = any(slot.callee.is_heavy for slot in inner)
        callee.is_unit = callee.is_heavy and not _is_row(inner)
        required = [each for each in callee.parameters if each not in found.defaults]
        optional = [
            f"{n} = {spelled(found.defaults[n])}" for n in callee.parameters[len(required) :]
        ]
        head = Listed(f"block {name}(", [*required, *labels, *optional], ") {")
        body = statements(items, found.texts, ["input", *labels], local)
        opening = wrapped(head, 0) if head.items else f"block {name} {{"
        self.definitions.append([opening, *found.lets, *body, "}"])
        for k, (group, (entry, *others), output, _) in calls.items():
            before = [_pack(group, [*entry.streams])] if entry.streams else []
            inputs = {"": before[0].output if before else entry} if entry.shape else {}
            inputs |= zip(labels, others, strict=True)
            options = {each: values[k] for each, values in found.values.items() if k in values}
            call = Node(callee, inputs, output, group.scope, options)
            self._done[group] = [*before, call, *_unpack(group, output)]


def _is_row(inner: list[Slot]) -> bool:
    """Whether it is one heavy step with a few light ones, as a convolution with its norm is."""
    return sum(slot.callee.is_heavy for slot in inner) == 1 and not any(
        "body" in slot.parts or slot.callee.is_unit for slot in inner
    )


def _input_name(wire: Wire, call: _Call) -> str:
    usual = "skip" if wire.shape.sides and call.output.shape.sides else "other"
    return attribute(wire.name) or usual


def _index(group: Group) -> int:
    last = group.scope.path.rpartition(".")[2]
    return int(last) if last.isascii() and last.isdigit() else 0


def _in_line(outputs: list[Wire], inputs: list[Wire]) -> list[Wire]:
    """In the order of the inputs that have their shapes, so that the next call can take them."""
    places = {wire.shape: place for place, wire in reversed([*enumerate(inputs)])}
    return sorted(outputs, key=lambda wire: places.get(wire.shape, len(inputs)))


def _pack(group: Group, wires: list[Wire]) -> Node:
    whole = Wire(wires[0].shape, wires[0].stride, tuple(wires))
    return Node(STREAMS, {str(k): wire for k, wire in enumerate(wires)}, whole, group.scope)


def _unpack(group: Group, whole: Wire) -> list[Node]:
    streams = enumerate(whole.streams)
    return [Node(LABEL, {"": whole}, wire, group.scope, {"place": k}) for k, wire in streams]


def _declared(group: Group, nodes: list[Node]) -> list[Node]:
    assert group.declares
    chain = write_body(nodes, next(iter(group.inputs), None), group.outputs[0], plain=True)
    return [Node(SHARED, {}, group.declares, group.scope, parts={"chain": chain})]


def _overlay(calls: dict[int, _Call]) -> list[Item] | None:
    return overlay({k: c.body for k, c in calls.items()}, {k: c.inputs for k, c in calls.items()})


def _ports(call: _Call) -> Hashable:
    return len(call.output.streams), *[(len(w.streams), bool(w.shape)) for w in call.inputs]


def _clusters(calls: list[_Call], plain: bool) -> list[list[int]]:
    """The instances that each block stands for. Variants join if few choices tell them apart."""
    variants: dict[Hashable, list[int]] = {}
    for k, call in enumerate(calls):
        places = {wire: place for place, wire in enumerate(call.inputs)}
        variants.setdefault((_ports(call), skeleton(call.body, places)), []).append(k)
    clusters: list[list[list[int]]] = []
    for members in variants.values():
        for cluster in [] if plain else clusters[-_MOST_TRIED:]:
            samples = {each[0]: calls[each[0]] for each in (*cluster, members)}
            if len(samples) <= _MOST_TRIED and _are_close(samples):
                cluster.append(members)
                break
        else:
            clusters.append([members])
    return [[k for members in cluster for k in members] for cluster in clusters]


def _are_close(calls: dict[int, _Call]) -> bool:
    if len(set(map(_ports, calls.values()))) > 1 or (items := _overlay(calls)) is None:
        return False
    choices = [item for item in every(items) if isinstance(item, Choice)]
    conditions = {frozenset([k for k, holds in c.holds.items() if holds]) for c in choices}
    found = slots(items)
    common = [slot for slot in found if len(slot.forms) == len(calls)]
    lightest = min(sum(slot.callee.is_heavy for slot in found if k in slot.forms) for k in calls)
    branches = [p for s in found for n, p in s.parts.items() if n not in ("body", "shortcut")]
    inline = [item for part in branches for item in every(part) if isinstance(item, Choice)]
    return (
        all(len(slots([choice])) <= _MOST_INLINE for choice in inline)
        and not any(slot.callee is LABEL for slot in slots([*inline]))
        and len(conditions) <= _MOST_CHOICES
        and len(choices) <= 2 + len(common) // 2
        and 3 * len(common) >= len(found) - 3
        and 2 * sum(slot.callee.is_heavy for slot in common) >= lightest
    )
