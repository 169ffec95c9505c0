"""With frozen weights, does once what would be done to them on every call."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from archdsl.capture import Value
from archdsl.engine.graph import Graph, Node, Target, constant
from archdsl.engine.kernels import choice
from archdsl.engine.kernels.reference import Affine, Convolution
from archdsl.engine.operations.borders import Cast
from archdsl.engine.operations.folded import Folded
from archdsl.engine.operations.unit import BIAS, GAMMA, SKIP, WEIGHT, Unit
from archdsl.engine.operations.widen import Widen

_LARGEST_OFFSET = 8
"""In deviations. A norm that removes a larger mean would magnify the folded weights' rounding."""
_MADE: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()


def freeze_weights(graph: Graph, target: Target) -> Graph:
    if not target.frozen:
        return graph
    graph = _evaluate_constants(graph)
    changes: dict[Node, list[Node]] = {}
    for node, unit in graph.each(Unit):
        weight, bias = node.inputs[WEIGHT], node.inputs[BIAS]
        if not (isinstance(unit.layer, Convolution) and _are_constant(weight, bias)):
            continue
        after = graph.sole_reader(node.output)
        if target.folds and after and (folded := _folded(node, unit, after)):
            changes[node], changes[after] = [], [folded]
        else:
            layer = choice.frozen_convolution(unit.layer, node.x, _tensor(weight), unit.dtype)
            changes[node] = [replace(node, operation=replace(unit, layer=layer))]
    return graph.replacing(changes)


def _are_constant(*values: Value | None) -> bool:
    return all(value is None or value.tensor is not None for value in values)


def _tensor(value: Value | None) -> Tensor:
    assert value and value.tensor is not None
    return value.tensor


def _shared(made: Tensor) -> Tensor:
    """An equal tensor that a plan for another input has, so that sizes do not multiply weights."""
    key = made.shape, made.stride(), made.dtype, made.device, float(made.float().sum())
    other = _MADE.setdefault(key, made)
    return other if other is made or torch.equal(other, made) else made


def _evaluate_constants(graph: Graph) -> Graph:
    known: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node = node.reading(known)
        if isinstance(node.operation, Cast | Widen) and _are_constant(*node.inputs):
            made = node.operation(source := _tensor(node.x))
            known[node.output] = constant(made if made is source else _shared(made))
        else:
            nodes.append(node)
    return graph.having(nodes)


def _folded(node: Node, unit: Unit, after: Node) -> Node | None:
    """conv -> bn becomes one convolution, which also takes over the norm's sum and ReLU."""
    norm = after.operation.norm if isinstance(after.operation, Unit) else None
    vectors = after.inputs[GAMMA:SKIP]
    if not norm or after.x is not node.output or not _are_constant(*vectors):
        return None
    if unit.chain or len(after.outputs) > 1 or node.x.overwritten:
        return None
    gamma, beta, mean, var = Affine(*[_tensor(vector).double() for vector in vectors])
    if node.inputs[BIAS]:
        mean = mean - _tensor(node.inputs[BIAS])
    invstd = (var + norm.eps).rsqrt()
    weight = (_tensor(node.inputs[WEIGHT]) * (gamma * invstd).view(-1, 1, 1, 1)).to(unit.dtype)
    bias = (beta - mean * gamma * invstd).to(unit.dtype)
    if not ((mean * invstd).abs().max() <= _LARGEST_OFFSET and torch.isfinite(weight).all()):
        return None
    assert isinstance(unit.layer, Convolution)
    operation = Folded(unit.layer, norm, _shared(weight), bias)
    operation.by_cudnn = choice.cudnn_fuses(operation, node.x, after.output)
    return Node(operation, (node.x, after.inputs[SKIP]), after.outputs, True)
