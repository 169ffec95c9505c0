"""Finds the stretches of the graph that are worth running in the target's layout.

A region is a connected set of convolutions, batch norms, and calls that work in any layout.
Everything else, and so everything unknown, runs on tensors laid out exactly as plain has them.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

import torch

from archdsl.capture import Value, leaves
from archdsl.engine.graph import Graph, Node, Target, TorchCall
from archdsl.engine.guards.allowed import ELEMENTWISE, plain_name
from archdsl.ir.ops.norms import BatchNorm
from archdsl.ir.ops.weighted import Conv

_VIEWS = ("__getitem__", "narrow", "chunk", "split")
# Not the other norms: torch's channels-last forms of them lose digits on large maps. And not
# dropout, which draws its random numbers in the order of memory.
_ANY_LAYOUT = ELEMENTWISE | {
    *("adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "max_pool2d", "amax", "mean"),
    *("cat", "concat", "pad", "interpolate", *_VIEWS),
    *("pixel_shuffle", "pixel_unshuffle", "prelu", "conv_transpose2d"),
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_map(value: Value) -> bool:
    return len(value.shape) == 4 and value.dtype in _FLOATS and all(value.shape)


def _is_fusable(node: Node) -> bool:
    use = node.use
    if not (use and isinstance(use.op, Conv | BatchNorm) and is_map(node.x)):
        return False
    if isinstance(use.op, Conv):
        return not any(zeros % 2 for zeros in use.op.zeros()) and is_map(node.output)
    vectors = use.weights.values()
    return node.x.dtype is node.output.dtype and all(
        vector.strides == (1,) and vector.shape == node.x.shape[1:2] for vector in vectors
    )


def _takes_any_layout(node: Node) -> bool:
    call, inputs = node.operation, list(filter(None, node.inputs))
    assert isinstance(call, TorchCall)
    if plain_name(call.name) not in _ANY_LAYOUT or not any(map(is_map, inputs)):
        return False
    if call.name == "__getitem__" and set(map(type, leaves(call.args[1], object))) - _SLICING:
        return False
    if call.name == "conv_transpose2d" and node.output.dtype.itemsize == 2:
        return False
    # The gradient of any other operand could come back in the engine's layout.
    return all(map(_is_float_and_not_empty, node.outputs)) and all(
        is_map(value) or (value.dtype in _FLOATS and sum(size != 1 for size in value.shape) < 2)
        for value in inputs
    )


_SLICING = {int, type(None), type(...)}


def _is_float_and_not_empty(value: Value) -> bool:
    return value.dtype in _FLOATS and all(value.shape)


def _is_view(node: Node) -> bool:
    """The views that a module returns must share memory as plain's do."""
    return isinstance(node.operation, TorchCall) and node.operation.name in _VIEWS


def _maps(node: Node) -> list[Value]:
    inputs = node.inputs[:1] if _is_fusable(node) else node.inputs
    return [value for value in (*inputs, *node.outputs) if value and is_map(value)]


def find_regions(graph: Graph, target: Target) -> Graph:
    returned = {value.root for value in graph.outputs}
    members = {
        node: _maps(node)
        for node in graph.nodes
        if _is_fusable(node)
        or (_takes_any_layout(node) and not (_is_view(node) and node.output.root in returned))
    }
    chosen: set[Node] = set()
    seen: set[Node] = set()
    for first in members:
        if first in seen:
            continue
        seen.add(first)
        region = [first]
        for node in region:
            for value in members[node]:
                for other in (graph.maker.get(value), *graph.readers(value)):
                    if other in members and other not in seen and value in members[other]:
                        seen.add(other)
                        region.append(other)
        if _pays(graph, {node: members[node] for node in region}, target):
            chosen.update(region)
    return graph.having([replace(node, rewritable=node in chosen) for node in graph.nodes])


def _pays(graph: Graph, region: dict[Node, list[Value]], target: Target) -> bool:
    """torch rearranges what enters and leaves each convolution, and we do so at the borders."""
    layers = [node for node in region if _is_fusable(node)]
    if any(node.use and isinstance(node.use.op, BatchNorm) for node in layers):
        return True
    if target.frozen:
        return bool(layers)
    crossing = {
        value
        for maps in region.values()
        for value in maps
        if graph.maker.get(value) not in region
        or value in graph.outputs
        or any(reader not in region for reader in graph.readers(value))
    }
    spared = sum(prod(value.shape) for node in layers for value in region[node])
    return spared > sum(prod(value.shape) for value in crossing)
