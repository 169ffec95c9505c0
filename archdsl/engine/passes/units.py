"""Joins each batch norm with the sum, the ReLU and the convolution or pooling that follow it.

A unit runs where the last of its calls did. So a call joins only if nothing else reads its input,
and if what the unit reads is not written to on the way there.
"""

from __future__ import annotations

from math import inf

import torch

from archdsl.capture import Value
from archdsl.engine.graph import Graph, Node, Target, constant, like
from archdsl.engine.kernels.maps import CONTIGUOUS
from archdsl.engine.kernels.reference import Convolution, LayerForm, NormSettings, Pooling
from archdsl.engine.operations.borders import layout_of
from archdsl.engine.operations.unit import Measure, Unit
from archdsl.ir.ops.activations import Relu, Relu6
from archdsl.ir.ops.channels import PadChannels
from archdsl.ir.ops.merges import Add
from archdsl.ir.ops.norms import BatchNorm
from archdsl.ir.ops.pools import AvgPool, MaxPool
from archdsl.ir.ops.weighted import Conv

_TOPS: dict[type, float] = {Relu: inf, Relu6: 6.0}


def fuse_units(graph: Graph, target: Target) -> Graph:
    changes: dict[Node, list[Node]] = {}
    updated = {
        vector
        for node in graph.nodes
        if node.use and node.use.training
        for name, vector in node.use.weights.items()
        if name.startswith("running")
    }
    for node in graph.nodes:
        if isinstance(node.layer, BatchNorm):
            _fuse_norm(graph, node, updated, changes)
    for node in graph.nodes:
        if isinstance(node.layer, Conv) and node not in changes:
            changes[node] = [_unit(None, [node.x, *[None] * 5], node, True)]
    return graph.replacing(changes)


def _fuse_norm(
    graph: Graph, node: Node, updated: set[Value], changes: dict[Node, list[Node]]
) -> None:
    bn = node.layer
    assert node.use and isinstance(bn, BatchNorm)
    x, weights, training = node.x, node.use.weights, node.use.training
    affine = [weights.get(name) or _filled(x, fill) for name, fill in (("weight", 1), ("bias", 0))]
    running = [weights.get("running_mean"), weights.get("running_var")]
    moments, first = running, []
    if training:
        measured = like(affine[0]), like(affine[0])
        first = [Node(Measure(bn.momentum), (x, *running, None, None), measured, True)]
        moments = [*measured]
    stays = any(value.overwritten for value in (x, *affine)) or (
        not training and any(v and (v in updated or v.overwritten) for v in running)
    )

    def following(last: Node) -> Node | None:
        after = None if stays else graph.sole_reader(last.output)
        return after if after and after not in changes and after.layer else None

    norm, skip, members = NormSettings(bn.eps, training), None, [node]
    after = following(node)
    if after and (summand := _summand(graph, after, node.output)):
        skip, start, padding = summand
        norm = norm._replace(start=start, length=skip.shape[1])
        members += [*padding, after]
        after = following(after)
    top = _TOPS.get(type(after.layer)) if after else None
    # Running statistics may change before backward, so nothing is computed again from them.
    recomputes = training or not node.output.requires_grad
    if after and top and (top == inf or (recomputes and not skip)):
        norm = norm._replace(top=top)
        members.append(after)
        after = following(after)
    # Joining the layer saves memory for backward, and nothing else.
    layered = bool(
        after
        and training
        and not skip
        and after.output.requires_grad
        and isinstance(after.layer, Conv | MaxPool | AvgPool)
        and after.x is members[-1].output
    )
    members += [after] if after and layered else []
    changes.update({member: [] for member in members})
    changes[node] += first
    changes[members[-1]].append(_unit(norm, [x, *affine, *moments, skip], members[-1], layered))


def _filled(x: Value, fill: int) -> Value:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return constant(torch.full(x.shape[1:2], fill, dtype=dtype, device=x.device))


def _summand(graph: Graph, add: Node, body: Value) -> tuple[Value, int, list[Node]] | None:
    """What is added to `body`, from which channel on, and the padding that this makes needless."""
    if not isinstance(add.layer, Add):
        return None
    (skip,) = [value for value in add.inputs if value and value is not body]
    if (skip.shape, skip.dtype, add.output.shape) != (body.shape, body.dtype, body.shape):
        return None
    pad = graph.maker.get(skip)
    if (
        pad
        and isinstance(pad.layer, PadChannels)
        and graph.sole_reader(skip)
        and not pad.x.overwritten
    ):
        return pad.x, pad.layer.before, [pad]
    return skip, 0, []


def _unit(norm: NormSettings | None, inputs: list[Value | None], last: Node, layered: bool) -> Node:
    weights = last.use.weights if layered and last.use else {}
    weight, bias = weights.get("weight"), weights.get("bias")
    unit = Unit(norm, _form(last.layer) if layered else None, last.output.dtype)
    if weight:
        unit.weight_layout = layout_of(weight.strides, weight.shape)
    return Node(unit, (*inputs, weight, bias), last.outputs, True)


def _form(op: object) -> LayerForm:
    if isinstance(op, Conv):
        padding = tuple([zeros // 2 for zeros in op.zeros()])
        return Convolution(CONTIGUOUS, op.stride, padding, op.dilation, op.groups)
    assert isinstance(op, MaxPool | AvgPool) and isinstance(op.padding, tuple)
    counted = op.count_padding if isinstance(op, AvgPool) else None
    return Pooling(CONTIGUOUS, op.kernel, op.stride, op.padding, op.ceil, counted)
