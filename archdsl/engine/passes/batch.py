"""Joins the small work on a module's tensors, where each piece of it would cost a launch.

That is the norms' counters, and the copies of parameters in other types, layouts and widths.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import nn

from archdsl.capture import Value
from archdsl.engine.graph import Graph, Node, Target, TorchCall
from archdsl.engine.kernels import fusions, gpu
from archdsl.engine.kernels.maps import CHANNELS_LAST, CONTIGUOUS, strides_in
from archdsl.engine.operations.batched import Count
from archdsl.engine.operations.borders import Cast, Copy
from archdsl.engine.operations.unit import WEIGHT, Unit
from archdsl.engine.operations.widen import Widen

_MOST_ELEMENTS = 1 << 23
"""In a batch, whose gradients are all held until the last has come."""


class _Copy(NamedTuple):
    steps: list[Node]
    source: Value
    target: Value
    """The last step's output, with the strides that it is wanted in."""


def batch_small_work(graph: Graph, target: Target) -> Graph:
    return _batch_copies(_batch_counters(graph)) if target.fuses else graph


def _batch_counters(graph: Graph) -> Graph:
    counting = [
        node
        for node, call in graph.each(TorchCall)
        if (call.name, call.args[1:], call.kwargs) == ("add_", (1,), {})
        and type(call.args[1]) is int
        and (node.x.shape, node.x.dtype) == ((), torch.int64)
        and node.x.name.endswith("num_batches_tracked")
        and graph.sole_reader(node.x)
        and not (graph.readers(node.output) or node.output in graph.outputs)
    ]
    if len(counting) < 2:
        return graph
    counters, counted = zip(*[(node.x, node.output) for node in counting], strict=True)
    changes: dict[Node, list[Node]] = {node: [] for node in counting}
    return graph.replacing(changes | {counting[-1]: [Node(Count(), counters, counted)]})


def _copy_from(graph: Graph, node: Node) -> _Copy | None:
    """The steps that lead from a parameter to the tensor that a unit takes for it."""
    source, steps = node.x, [node]
    if not isinstance(source.tensor, nn.Parameter) or source.overwritten:
        return None
    while (after := graph.sole_reader(steps[-1].output)) and _is_step(after):
        steps.append(after)
    shape = steps[-1].output.shape
    layouts = [CHANNELS_LAST, CONTIGUOUS] if len(shape) == 4 else [CONTIGUOUS]
    if not any(source.tensor.is_contiguous(memory_format=layout) for layout in layouts):
        return None
    turns = any(isinstance(step.operation, Cast) and step.operation.layout for step in steps)
    strides = strides_in(CHANNELS_LAST if turns else CONTIGUOUS, shape) if shape[1:] else (1,)
    target = replace(steps[-1].output, strides=strides)
    is_needless = (
        turns
        and (source.shape, source.dtype) == (shape, target.dtype)
        and source.tensor.is_contiguous(memory_format=CHANNELS_LAST)
    )
    fits = gpu.takes(source, target) and prod(shape) < 2**30
    return _Copy(steps, source, target) if fits and not is_needless else None


def _is_step(node: Node) -> bool:
    return isinstance(node.operation, Widen | Cast | Copy)


def _batch_copies(graph: Graph) -> Graph:
    """A batch has one backward pass, so it takes only parameters that every such pass reaches."""
    lifeline = graph.lifeline()
    batches: list[list[_Copy]] = []
    latest: dict[Hashable, list[_Copy]] = {}
    for node in graph.nodes:
        if node in lifeline and _is_step(node) and (copy := _copy_from(graph, node)):
            kind = copy.source.dtype, copy.target.dtype, len(copy.source.shape)
            batch = latest.get(kind)
            size = sum(prod(member.target.shape) for member in batch or ())
            if batch is None or len(batch) == gpu.MOST_COPIES or size > _MOST_ELEMENTS:
                batches.append(batch := [])
                latest[kind] = batch
            batch.append(copy)
    changes: dict[Node, list[Node]] = {}
    for batch in batches:
        sources = tuple([copy.source for copy in batch])
        if not (prepare := fusions.preparation(sources, [copy.target for copy in batch])):
            continue
        outputs = tuple([copy.steps[-1].output for copy in batch])
        changes.update({step: [] for copy in batch for step in copy.steps})
        changes[batch[0].steps[0]] = [Node(prepare, sources, outputs)]
        for made in outputs:
            reader = graph.sole_reader(made)
            if (
                reader
                and isinstance(unit := reader.operation, Unit)
                and reader.inputs[WEIGHT] is made
            ):
                # The batch turns the gradient back.
                changes[reader] = [
                    replace(reader, operation=replace(unit, weight_layout=CHANNELS_LAST))
                ]
    return graph.replacing(changes)
