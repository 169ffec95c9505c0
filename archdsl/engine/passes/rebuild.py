"""Residual sums that are computed again in backward instead of being saved.

A block that ends in a batch norm and a sum has both terms saved already: the norm's input by the
norm, and the skip by the block's first unit. So every other such sum can be dropped.
"""

from __future__ import annotations

from dataclasses import replace

from archdsl.capture import Value
from archdsl.engine.graph import Graph, Node, Target
from archdsl.engine.operations.unit import INGREDIENTS, SKIP, WEIGHT, Unit


def rebuild_sums(graph: Graph, target: Target) -> Graph:
    changes: dict[Node, list[Node]] = {}
    saved: set[Value] = set()
    for node, unit in graph.each(Unit):
        if not node.output.requires_grad:
            continue
        source = graph.maker.get(node.x)
        if (
            source
            and isinstance(maker := source.operation, Unit)
            and maker.norm
            and maker.norm.training
            and maker.norm.top is None
            and {source.x, source.inputs[SKIP]} <= saved
            and not (node.x in graph.outputs or node.x.overwritten)
            and not any(value and value.overwritten for value in source.inputs)
        ):
            own, extras = node.inputs[:INGREDIENTS], node.inputs[INGREDIENTS:]
            inputs = (*own, *source.inputs[:WEIGHT], *extras)
            changes[node] = [Node(replace(unit, maker=maker), inputs, node.outputs, True)]
        else:
            saved.update([node.x, *node.outputs[1:2]])  # The second is `x`, passed on.
    return graph.replacing(changes)
