"""The order in which the source's classes are taken, and which of them deserve a block."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import pairwise

from torch import nn

from archdsl.importer.structure.forms import Node
from archdsl.importer.structure.nesting import Group

_MOST_PORTS = 6
_SMALL = 4
"""Steps in a module that a caller could as well write out."""


def by_class(groups: list[Group]) -> Iterator[list[Group]]:
    """Each class's instances together, after all that they hold, as far as recursion allows."""

    def kind(group: Group) -> tuple[type, bool]:
        return type(group.scope.module), group.declares is not None

    while groups:
        waiting = set(groups)
        blocked = {g for g in groups if any(item in waiting for item in g.items)}
        unfinished = {kind(group) for group in blocked if not _is_container(group)}
        ready = [group for group in groups if group not in blocked]
        smallest = kind(min(ready, key=lambda group: len(group.items)))
        whole = [group for group in ready if kind(group) not in unfinished]
        ready = whole or [group for group in ready if kind(group) == smallest]
        classes: dict[Hashable, list[Group]] = {}
        for group in ready:
            classes.setdefault(kind(group), []).append(group)
        yield from classes.values()
        waiting.difference_update(ready)
        groups = [group for group in groups if group in waiting]


def blocks_among(contents: dict[Group, list[Node]]) -> dict[Group, list[Node]]:
    """Of one class's instances, each with its nodes, those that do not dissolve."""
    kept = {group: nodes for group, nodes in contents.items() if not _only_forks(group, nodes)}
    if not kept:
        return kept
    group, bodies = next(iter(kept)), [*kept.values()]
    if group.declares:
        is_chain = all(map(_is_straight, bodies)) and (_is_container(group) or _is_trivial(bodies))
        return {} if is_chain else kept
    ports = max(max(len(each.inputs), len(each.outputs)) for each in kept)
    dissolves = _is_container(group) or ports > _MOST_PORTS or _is_trivial(bodies)
    return {} if dissolves or _is_joint(kept) or _is_stage(kept) else kept


def _is_container(group: Group) -> bool:
    return type(group.scope.module) in (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Module)


def _is_straight(nodes: list[Node]) -> bool:
    in_a_row = all([*b.inputs.values()] == [a.output] for a, b in pairwise(nodes))
    return in_a_row and len(nodes[0].inputs) <= 1


def _takes_several(group: Group) -> bool:
    """Whether it computes with more than one input, and does not only read their sizes."""
    read = {w for node in group.nodes() for port, w in node.inputs.items() if port != "like"}
    return len(read.intersection(group.inputs)) > 1


def _only_forks(group: Group, nodes: list[Node]) -> bool:
    """Whether it gives several tensors, and has no more than a step for each."""
    return 1 < len(group.outputs) >= sum(not _only_moves(node) for node in nodes)


def _only_moves(node: Node) -> bool:
    return node.op is not None and node.op.category == "shape"


def _is_trivial(bodies: list[list[Node]]) -> bool:
    """A wrapper, a layer with its norm, or a short stem or head."""
    longest = max(map(len, bodies))
    if len(bodies) == 1 and longest <= _SMALL and _is_straight(bodies[0]):
        return sum(node.callee.is_heavy for node in bodies[0]) <= 1
    if longest == 2:
        return not any(
            len(nodes) == 2 and _is_straight(nodes) and nodes[1].callee.is_block for nodes in bodies
        )
    busiest = max(sum(not _only_moves(node) for node in nodes) for nodes in bodies)
    return busiest <= 1 and longest < _SMALL


def _is_joint(contents: dict[Group, list[Node]]) -> bool:
    """Whether it is small and only joins what its caller hands it, in a sum or in any number."""

    def adds_an_input(group: Group, nodes: list[Node]) -> bool:
        added = {w for node in nodes if node.callee.name == "add" for w in node.inputs.values()}
        return len(group.inputs) > 1 and not added.isdisjoint(group.inputs)

    if max(map(len, contents.values())) > _SMALL:
        return False
    varies = len({len(group.inputs) for group in contents}) > 1
    return varies or all(adds_an_input(*item) for item in contents.items())


def _is_stage(contents: dict[Group, list[Node]]) -> bool:
    """Whether it holds numbered units, and no wiring that would be worth writing only once."""
    units = [
        [node for node in nodes if node.callee.is_unit and node.scope.path[-1:].isdigit()]
        for nodes in contents.values()
    ]
    if max(map(len, units)) < 2:
        return False
    if len(contents) == 1:
        return True
    if any(len(group.outputs) > 1 and _takes_several(group) for group in contents):
        return all(node.output.streams for row in units for node in row)
    merges = (n for nodes in contents.values() for n in nodes if n.callee.op and "1" in n.inputs)
    return not any(node.output.shape.sides for node in merges)
