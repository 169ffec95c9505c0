"""Gives each part of each unit its kernel, and its weights the type that the kernel takes."""

from __future__ import annotations

from dataclasses import replace

from archdsl.capture import Value
from archdsl.engine.graph import Graph, Node, Target, like
from archdsl.engine.kernels import choice
from archdsl.engine.kernels.maps import CHANNELS_LAST
from archdsl.engine.operations.borders import Cast, Copy
from archdsl.engine.operations.fused import FusedUnit
from archdsl.engine.operations.unit import BETA, BIAS, MEAN, SKIP, WEIGHT, Measure, Unit, X
from archdsl.engine.operations.widen import Widen


def choose_forms(graph: Graph, target: Target) -> Graph:
    changes: dict[Node, list[Node]] = {}
    for node, unit in graph.each(Unit):
        inputs, casts, grad = list(node.inputs), [], node.output.requires_grad
        proved = isinstance(unit, FusedUnit) and unit.fusion is not None
        if unit.norm:
            if not proved:
                form = choice.norm(unit.norm, node.inputs[: SKIP + 1], grad, target)
                unit = replace(unit, form=form)
            if grad and (beta := inputs[BETA]) and not _is_widened(graph, beta):
                # Plain does not save it, so the caller may update it before backward.
                inputs[BETA] = copy = like(beta)
                casts.append(Node(Copy(), (beta,), (copy,)))
            mean = inputs[MEAN]
            source = graph.maker.get(mean) if mean else None
            if source and isinstance(source.operation, Measure):
                measure = replace(source.operation, form=unit.form)
                changes[source] = [replace(source, operation=measure)]
        if unit.layer:
            x = replace(node.x, dtype=unit.dtype)
            layer = unit.layer
            if not proved:
                layer = choice.layer(layer, x, inputs[WEIGHT], grad, target)
            unit = replace(unit, layer=layer)
            for place in WEIGHT, BIAS:
                value = inputs[place]
                turns = (
                    place == WEIGHT and layer.layout is CHANNELS_LAST and choice.is_cuda(x.device)
                )
                if value and (value.dtype is not unit.dtype or turns):
                    inputs[place] = cast = replace(like(value), dtype=unit.dtype)
                    casts.append(
                        Node(Cast(unit.dtype, CHANNELS_LAST if turns else None), (value,), (cast,))
                    )
        elif not grad:
            unit.overwrites = _is_spent(graph, node)
        changes[node] = [*casts, Node(unit, tuple(inputs), node.outputs, True)]
    return graph.replacing(changes)


def _is_widened(graph: Graph, value: Value) -> bool:
    return value in graph.maker and isinstance(graph.maker[value].operation, Widen)


def _is_spent(graph: Graph, node: Node) -> bool:
    """Whether `x` is what a unit has just made, and nothing else has it or will read it."""
    source = graph.maker.get(node.x)
    readers = [r for r in graph.readers(node.x) if not isinstance(r.operation, Measure)]
    return bool(
        source
        and isinstance(source.operation, Unit)
        and source.output is node.inputs[X]
        and not source.output.requires_grad
        and readers == [node]
        and node.x not in graph.outputs
    )


def split_batches(graph: Graph, target: Target) -> Graph:
    """Comes after the weights are frozen, since it wraps whatever form a layer has by then."""
    changes = {}
    for node, unit in graph.each(Unit):
        if unit.layer:
            layer = choice.in_pieces(unit.layer, node.x, node.output)
            changes[node] = [replace(node, operation=replace(unit, layer=layer))]
    return graph.replacing(changes)
