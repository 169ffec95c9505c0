"""A 1×1 convolution and an average commute, and pooling first leaves it fewer pixels."""

from __future__ import annotations

from dataclasses import replace

from archdsl.engine.graph import Graph, Node, Target, like
from archdsl.ir.ops.pools import AvgPool
from archdsl.ir.ops.weighted import Conv


def pool_first(graph: Graph, target: Target) -> Graph:
    changes: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        conv = node.layer
        if not (isinstance(conv, Conv) and conv.kernel == conv.stride == (1, 1)):
            continue
        after = graph.sole_reader(node.output)
        if (
            after
            and isinstance(pool := after.layer, AvgPool)
            # Padding, in either, would mix zeros with the bias.
            and not any(conv.zeros())
            and pool.padding == (0, 0)
            and node.x.dtype is node.output.dtype is after.output.dtype
            and not any(value and value.overwritten for value in node.inputs)
        ):
            pooled = like(node.x, *node.x.shape[:2], *after.output.shape[2:])
            changes[node] = [replace(after, inputs=(node.x,), outputs=(pooled,))]
            changes[after] = [
                replace(node, inputs=(pooled, *node.inputs[1:]), outputs=after.outputs)
            ]
    return graph.replacing(changes)
