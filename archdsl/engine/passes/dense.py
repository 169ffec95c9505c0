"""Concatenations that each extend the one before become views of one buffer.

The one before may be named by its result, as in `cat([x, new])`, or by its parts, as in
torchvision's `cat(features)`. Each channel is then also measured once, for all the norms that
read it.
"""

from __future__ import annotations

from dataclasses import replace

from archdsl.capture import Value
from archdsl.engine.graph import Graph, Node, Target, like
from archdsl.engine.operations.dense import Append
from archdsl.engine.operations.unit import Chain, Measure, Unit
from archdsl.ir.ops.merges import Concat

_SECTOR = 16
"""So many channels in half precision are the least that a GPU reads from memory."""
_Link = tuple[Node, tuple[Value, ...]]
"""A concatenation, and the parts that it adds."""


def share_dense_buffers(graph: Graph, target: Target) -> Graph:
    places = {node: place for place, node in enumerate(graph.nodes)}

    def feeds(node: Node, following: Node) -> bool:
        """Whether it is a unit that gets a gradient whenever the concatenation does."""
        reached = [node] if isinstance(node.operation, Unit) else []
        for each in reached:
            for value in each.outputs:
                if value.requires_grad or not node.output.requires_grad:
                    readers = [r for r in graph.readers(value) if places[r] <= places[following]]
                    reached += [reader for reader in readers if reader not in reached]
        return following in reached

    def feeds_only_units(features: Value, following: Node) -> bool:
        return not (features.overwritten or features in graph.outputs) and all(
            reader.inputs.count(features) == 1
            and reader.x is features
            and (
                reader is following
                or isinstance(reader.operation, Measure)
                or feeds(reader, following)
            )
            and places[reader] <= places[following]
            for reader in graph.readers(features)
        )

    chains: list[list[_Link]] = []
    open_ends: dict[tuple[Value, ...], list[_Link]] = {}
    for node in graph.nodes:
        if not isinstance(node.layer, Concat):
            continue
        parts, out = tuple(filter(None, node.inputs)), node.output
        if out.overwritten or out in graph.outputs or any(p.dtype is not out.dtype for p in parts):
            continue
        known = next((n for n in range(len(parts) - 1, 0, -1) if parts[:n] in open_ends), 0)
        chain = open_ends[parts[:known]] if known else []
        if chain and feeds_only_units(chain[-1][0].output, node):
            last = chain[-1][0]
            open_ends.pop((last.output,), None)
            open_ends.pop(tuple(filter(None, last.inputs)), None)
        else:
            chains.append(chain := [])
            known = 0
        chain.append((node, parts[known:]))
        open_ends[(out,)] = open_ends[parts] = chain

    changes: dict[Node, list[Node]] = {}
    taken = {chain[-1][0].output for chain in chains} | {n.output for c in chains for n, _ in c}
    for chain in chains:
        if len(chain) > 1:
            first, parts = chain[0]
            moves_in = (
                len(parts) > 1 and parts[0] not in taken and feeds_only_units(parts[0], first)
            )
            _share(graph, chain, moves_in, target, changes)
    return graph.replacing(changes)


def _share(
    graph: Graph,
    links: list[_Link],
    moves_in: bool,
    target: Target,
    changes: dict[Node, list[Node]],
) -> None:
    """With `moves_in`, the block's input goes into the buffer before its first reader runs."""
    width = links[-1][0].output.shape[1]
    width += -width % _SECTOR * target.fuses
    chain = Chain(target.layout, width, target.fuses)

    def append(out: Value, *parts: Value, opens: bool = False) -> Node:
        return Node(
            Append(width, target.layout, opens, tuple(range(len(parts)))), parts, (out,), True
        )

    original, features, opening = None, None, []
    if moves_in:
        original = links[0][1][0]
        features = like(original)
        opening = [append(features, original, opens=True)]
        links = [(links[0][0], links[0][1][1:]), *links[1:]]
    known: tuple[Value, ...] = ()
    for node, parts in links:
        for reader in graph.readers(original) if original else ():
            assert features
            inputs = (features, *reader.inputs[1:])
            if isinstance(unit := reader.operation, Unit):
                features = like(features)
                new = Node(replace(unit, chain=chain), inputs, (reader.output, features), True)
            elif isinstance(reader.operation, Measure):
                shares = known and known[0].shape[0] < features.shape[1]
                new = replace(reader, inputs=(*inputs[:3], *known) if shares else inputs)
                known = reader.outputs
            else:
                continue
            changes[reader], opening = [*opening, new], []
        earlier = [features] if features else []
        changes[node] = [*opening, append(node.output, *earlier, *parts, opens=not earlier)]
        original = features = node.output
        opening = []
