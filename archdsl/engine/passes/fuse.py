"""Gives units the kernels that do a norm and a layer at once, and joins them to their neighbours.

A convolution gathers the sums for the next norm, and writes straight into a dense block's buffer.
A unit whose input has later readers passes it on to them, and so adds their gradient to its own.
"""

from __future__ import annotations

from dataclasses import fields, replace

import torch

from archdsl.capture import Value
from archdsl.engine.graph import Graph, Node, Target, like
from archdsl.engine.kernels import fusions, gpu
from archdsl.engine.kernels.maps import CHANNELS_LAST
from archdsl.engine.kernels.reference import Convolution
from archdsl.engine.operations.dense import Append
from archdsl.engine.operations.fused import FusedUnit, Summarise
from archdsl.engine.operations.unit import GAMMA, MEAN, WEIGHT, Chain, Measure, Unit
from archdsl.engine.operations.widen import Widen


def fuse_layers(graph: Graph, target: Target) -> Graph:
    return _Fuser(graph).graph() if target.fuses else graph


def _small(x: Value) -> Value:
    """Stands for sums, a table or a note."""
    return Value((1,), (1,), torch.float32, x.device, False)


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._lifeline = graph, graph.lifeline()
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._changes: dict[Node, list[Node]] = {}
        self._sums: dict[Node, Value] = {}
        self._tables: dict[Node, tuple[Value, Value, float, Value]] = {}
        """For each Measure, what its table is made from, and the table."""
        self._creditors: dict[Chain, tuple[FusedUnit, Node]] = {}
        self._passed: dict[Node, tuple[Value, Value]] = {}

    def graph(self) -> Graph:
        for node, unit in self._graph.each(Unit):
            if unit.layer and node.output.requires_grad and node.x.dtype is unit.dtype:
                self._fuse(node, unit)
        for node, measure in self._graph.each(Measure):
            if node in self._sums or node in self._tables:
                self._summarise(node, measure)
        nodes: list[Node] = []
        latest: dict[Value, Value] = {}
        for node in self._graph.nodes:
            nodes += [new.reading(latest) for new in self._changes.get(node, [node])]
            latest.update([self._passed[node]] if node in self._passed else [])
        return self._graph.having(nodes)

    def _fuse(self, node: Node, plain: Unit) -> None:
        passes_on = bool(plain.chain) or self._has_later_readers(node)
        unit = FusedUnit(**{f.name: getattr(plain, f.name) for f in fields(plain)})
        unit.passes_on = passes_on
        append, features = self._destination(node)
        measures = self._measures(node, append)
        fused = self._with_fusion(node, unit, bool(measures), features)
        if not (fused or isinstance(unit.layer, Convolution)):
            return
        unit = fused or unit
        passed = node.outputs[1] if plain.chain else like(node.x) if passes_on else _small(node.x)
        if passes_on and not plain.chain:
            self._passed[node] = node.x, passed
        inputs, sums, first = list(node.inputs), _small(node.x), []
        table = note = None
        if fused and (weight := inputs[WEIGHT]):
            self._sums.update(dict.fromkeys(measures, sums))
            if extra := -weight.shape[1] % fusions.WEIGHT_STEP:
                shape = weight.shape[0], weight.shape[1] + extra, *weight.shape[2:]
                first = [Node(Widen(shape), (weight,), (like(weight, *shape),))]
                inputs[WEIGHT] = first[0].output
            if append and isinstance(append.operation, Append):
                written = replace(append.operation, written=True)
                self._changes[append] = [replace(append, operation=written)]
            if unit.norm:
                table, note = self._table(node, unit.norm.eps), self._note(node, unit)
        inputs += [table, note, features if unit.appends else None]
        new = Node(unit, tuple(inputs), (node.output, passed, sums, _small(node.x)), True)
        self._changes[node] = [*first, new]
        if table and unit.chain and node.x.requires_grad:
            self._creditors[unit.chain] = unit, new

    def _with_fusion(
        self, node: Node, unit: FusedUnit, measures: bool, features: Value | None
    ) -> FusedUnit | None:
        from archdsl.engine.kernels.gpu.norms import TritonNorm

        if not (unit.norm or measures or unit.passes_on):
            return None
        if not (unit.layer and (fusion := fusions.candidate(node, unit, measures))):
            return None
        fused = replace(
            unit,
            fusion=fusion,
            form=TritonNorm(CHANNELS_LAST, remark=gpu.FUSED),
            layer=replace(unit.layer, layout=CHANNELS_LAST, remark=gpu.FUSED),
            appends=node.output.shape[1] if features else 0,
        )
        unit.failed = not fusions.proves(node, fused, features.shape[1] if features else 0)
        return None if unit.failed else fused

    def _has_later_readers(self, node: Node) -> bool:
        """Whether other calls read `x` after it, whose gradients may as well pass through it."""
        graph, x = self._graph, node.x
        later = [
            reader
            for reader in graph.readers(x)
            if self._places[reader] > self._places[node]
            and not isinstance(reader.operation, Measure)
        ]
        is_inside = x in graph.maker and graph.maker[x].rewritable and x not in graph.outputs
        return bool(
            later
            and is_inside
            and x.requires_grad
            and not x.overwritten
            and node in self._lifeline
            and all(reader.rewritable for reader in later)
        )

    def _destination(self, node: Node) -> tuple[Node | None, Value | None]:
        """The Append that a convolution's result alone is for, and the features that it extends."""
        append = self._graph.sole_reader(node.output)
        if not (append and isinstance(append.operation, Append) and node.inputs[WEIGHT]):
            return None, None
        if append.operation.opens or append.inputs[1:] != (node.output,) or node.output.overwritten:
            return None, None
        features, maker = append.x, self._graph.maker[append.x]
        if self._places[maker] > self._places[node]:
            return None, None
        return append, node.x if maker is node else features

    def _measures(self, node: Node, append: Node | None) -> list[Node]:
        """The Measures that would read nothing but its result."""
        measured, known = (append.output, append.x.shape[1:2]) if append else (node.output, None)
        return [
            reader
            for reader in self._graph.readers(measured)
            if isinstance(reader.operation, Measure)
            and (reader.inputs[3] and reader.inputs[3].shape) == known
        ]

    def _table(self, node: Node, eps: float) -> Value:
        """Made from the norm's own vectors, since the widened ones come after its Measure."""
        gamma, beta, mean = (value for value in node.inputs[GAMMA : MEAN + 1] if value)
        if (maker := self._graph.maker.get(gamma)) and isinstance(maker.operation, Widen):
            gamma, beta = maker.x, self._graph.maker[beta].x
        self._tables[self._graph.maker[mean]] = gamma, beta, eps, (table := _small(node.x))
        return table

    def _note(self, node: Node, unit: FusedUnit) -> Value | None:
        """That of the last unit before it in its dense block that can take over a debt."""
        if unit.chain not in self._creditors:
            return None
        creditor, earlier = self._creditors[unit.chain]
        creditor.owed, unit.deferred = node.x.shape[1], earlier.x.shape[1]
        earlier.outputs[3].requires_grad = True
        return earlier.outputs[3]

    def _summarise(self, node: Node, measure: Measure) -> None:
        from archdsl.engine.kernels.gpu.norms import summary

        gamma, beta, eps, table = self._tables.get(node) or (None, None, 0.0, _small(node.x))
        operation = Summarise(measure.momentum, summary=summary, eps=eps)
        inputs = (*node.inputs, self._sums.get(node), gamma, beta)
        self._changes[node] = [Node(operation, inputs, (*node.outputs, table), True)]
