"""Finds `residual` and `dense`: a merge with a fork, and all that lies between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeAlias

from archdsl.importer.structure.forms import (
    DENSE,
    LABEL,
    RESIDUAL,
    SHARED,
    Body,
    Callee,
    Node,
    Wire,
    read_counts,
    walk,
)

Writer: TypeAlias = Callable[[list[Node], Wire, Wire], Body]
"""Writes the nodes that lead from one tensor to another."""
_LONGEST_SHORTCUT = 6


def with_regions(nodes: list[Node], results: Iterable[Wire], write: Writer) -> list[Node]:
    finder = _Finder(nodes, results, write)
    for node in nodes:
        if len(node.inputs) == 2 and node.callee.op:
            if node.callee.name == "add":
                finder.residual(node)
            elif node.callee.name == "concat":
                finder.dense(node)
    return [finder.makers[node.output] for node in nodes if node.output in finder.makers]


def _weight(nodes: list[Node]) -> int:
    return sum(2 * bool(n.parts or n.callee.is_unit) or n.callee.is_heavy for n in nodes)


def _is_arithmetic(nodes: list[Node]) -> bool:
    """Whether they only compute a term of some formula."""
    kinds = ("arithmetic", "merge", "shape", "activation")
    return all(node.op and node.op.category in kinds for node in nodes)


def _only_pools(nodes: list[Node]) -> bool:
    return all(node.op and node.op.category == "pool" for node in nodes)


class _Finder:
    def __init__(self, nodes: list[Node], results: Iterable[Wire], write: Writer) -> None:
        self.makers = {node.output: node for node in nodes}
        self._places = {node.output: place for place, node in enumerate(nodes)}
        self._reads, self._write = read_counts(nodes, results), write

    def residual(self, merge: Node) -> None:
        a, b = merge.inputs.values()
        options = [(end, skip, *self._shortcut(skip)) for end, skip in ((a, b), (b, a))]
        for end, skip, fork, chain in sorted(options, key=lambda o: (_weight(o[3]), len(o[3]))):
            if (
                _weight(chain) > 2
                or any(node.parts for node in chain)
                or not (chain or fork.stride == end.stride)
            ):
                continue
            body = self._between(fork, end)
            is_lighter = _weight(chain) < _weight(body) and (
                len(body) > 1 or not _only_pools(chain)
            )
            if not _is_arithmetic(body) and (not chain or is_lighter):
                merge.inputs = {"0": end, "1": skip}
                parts = {"body": (body, end), "shortcut": (chain, skip)}
                self._collapse(RESIDUAL, merge, fork, parts)
                return

    def dense(self, merge: Node) -> None:
        fork, end = merge.inputs.values()
        body = self._between(fork, end)
        if _weight(body) and all(node.output.stride == fork.stride for node in body):
            self._collapse(DENSE, merge, fork, {"body": (body, end)})

    def _shortcut(self, wire: Wire) -> tuple[Wire, list[Node]]:
        """The straight chain that ends in this tensor, after the tensor that it starts from."""
        chain: list[Node] = []
        while len(chain) < _LONGEST_SHORTCUT and self._reads[wire] == 1:
            node = self.makers.get(wire)
            if not node or [*node.inputs] != [""] or node.callee is LABEL:
                break
            chain.insert(0, node)
            wire = node.inputs[""]
        return wire, chain

    def _between(self, fork: Wire, end: Wire) -> list[Node]:
        """The nodes after the fork that serve only `end`, if any of them reads the fork."""
        start, found = self._places.get(fork, -1), list[Node]()
        seen, waiting = Counter[Wire](), [end] * (self._reads[fork] > 1)
        for wire in waiting:
            seen[wire] += 1
            node = self.makers.get(wire)
            is_inside = seen[wire] == self._reads[wire] and self._places.get(wire, -1) > start
            if node and is_inside and node.callee not in (SHARED, LABEL):
                found.append(node)
                waiting += node.inputs.values()
        if not any(w is fork and port != "like" for n in found for port, w in n.inputs.items()):
            return []
        return sorted(found, key=lambda node: self._places[node.output])

    def _collapse(
        self, callee: Callee, merge: Node, fork: Wire, parts: dict[str, tuple[list[Node], Wire]]
    ) -> None:
        bodies = {name: self._write(nodes, fork, end) for name, (nodes, end) in parts.items()}
        inside = [node for nodes, _ in parts.values() for node in nodes]
        made = {node.output for node in inside}
        for node in (*inside, merge):
            del self.makers[node.output]
            self._reads.subtract(node.inputs.values())
        targets = [form.target for body in bodies.values() for form in walk(body)]
        outer = dict.fromkeys(wire for wire in targets if wire and wire not in made)
        inputs = {"": fork} | {f"@{place}": wire for place, wire in enumerate(outer)}
        self._reads.update(inputs.values())
        self.makers[merge.output] = Node(callee, inputs, merge.output, merge.scope, {}, bodies)
