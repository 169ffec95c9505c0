"""Finds residual and dense connections, however a spec or a program wrote them."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from archdsl.ir.graph import Block, Node
from archdsl.ir.ops.merges import Add, Concat
from archdsl.ir.unfold import Unfolded


class Residual(NamedTuple):
    """A sum of two branches that start at the tensor `fork`.

    The shortcut arrives at input `port` of the sum. Its nodes are none for the identity.
    """

    sum: Node
    fork: int
    port: int
    shortcut: tuple[Node, ...]


class Dense(NamedTuple):
    """A concatenation whose input `port` is the tensor that all its other inputs come from."""

    concat: Node
    port: int


class _Forks:
    """For tensors, the last one that every path to them passes through."""

    def __init__(self, view: Block | Unfolded) -> None:
        self._above = dict.fromkeys(view.inputs, -1)
        self._depth = {-1: -1} | dict.fromkeys(view.inputs, 0)
        for node in view.nodes:
            fork = self.common(node.inputs)
            for tensor in node.outputs:
                self._above[tensor], self._depth[tensor] = fork, self._depth[fork] + 1

    def common(self, tensors: tuple[int, ...]) -> int:
        """-1 if they come from different inputs."""
        return reduce(self._meet, tensors)

    def _meet(self, a: int, b: int) -> int:
        while a != b:
            if self._depth[a] < self._depth[b]:
                a, b = b, a
            a = self._above[a]
        return a


def residuals(view: Block | Unfolded) -> list[Residual]:
    """The shortcut is the branch that a `residual` marks, or else the one that is far lighter.

    That is a straight chain with at most one weight matrix, beside a body with more.
    """
    sums = [node for node in view.nodes if isinstance(node.target, Add) and len(node.inputs) == 2]
    if not sums:
        return []
    forks, makers = None, {t: n for n in view.nodes for t in n.outputs}

    def branch(tensor: int, fork: int) -> list[Node] | None:
        nodes = []
        while tensor != fork:
            node = makers.get(tensor)
            if node is None or len(node.inputs) > 1:
                return None
            nodes.append(node)
            tensor = node.inputs[0]
        return nodes[::-1]

    def weight(nodes: list[Node] | None) -> float:
        if nodes is None:
            return float("inf")
        if not nodes or all(node.in_shortcut for node in nodes):
            return -1
        return sum([node.macs > 0 for node in nodes])

    found = []
    for node in sums:
        if (marked := makers.get(node.inputs[1])) and marked.in_shortcut and not node.in_shortcut:
            chain = [marked]
            while (before := makers.get(chain[0].inputs[0])) and before.in_shortcut:
                chain.insert(0, before)
            found.append(Residual(node, chain[0].inputs[0], 1, tuple(chain)))
            continue
        forks = forks or _Forks(view)
        if (fork := forks.common(node.inputs)) < 0:
            continue
        branches = [branch(tensor, fork) for tensor in node.inputs]
        weights = [weight(nodes) for nodes in branches]
        port = int(weights[1] <= weights[0])
        if weights[port] <= 1 and weights[port] < weights[1 - port]:
            found.append(Residual(node, fork, port, tuple(branches[port] or ())))
    return found


def dense_connections(view: Block | Unfolded) -> list[Dense]:
    concats = [node for node in view.nodes if isinstance(node.target, Concat)]
    if not concats:
        return []
    forks = _Forks(view)
    starts = [(node, forks.common(node.inputs)) for node in concats]
    return [Dense(node, node.inputs.index(fork)) for node, fork in starts if fork in node.inputs]
