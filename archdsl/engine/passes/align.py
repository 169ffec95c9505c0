"""Appends channels of zeros to a convolution's output, up to the multiple that the device wants.

The wider map is the true one followed by zeros. That holds through norms whose vectors are padded
with zeros, and through ReLUs, poolings and sums; a convolution with zero weights for the padding
ends it. Any other reader gets the true channels. Parameters keep their true shapes.
"""

from __future__ import annotations

from dataclasses import replace

from archdsl.capture import Value
from archdsl.engine.graph import Graph, Node, Target, like
from archdsl.engine.kernels.reference import Convolution
from archdsl.engine.operations.unit import BIAS, GAMMA, SKIP, WEIGHT, Measure, Unit, X
from archdsl.engine.operations.widen import Trim, Widen
from archdsl.ir.ops.activations import Relu, Relu6
from archdsl.ir.ops.merges import Add
from archdsl.ir.ops.pools import AvgPool, MaxPool

_KEEP_ZEROS = Relu | Relu6 | Add | AvgPool | MaxPool


def align_channels(graph: Graph, target: Target) -> Graph:
    return graph if target.alignment == 1 else _Aligner(graph, target).graph()


class _Aligner:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._nodes: list[Node] = []
        self._wide: dict[Value, Value] = {}
        self._trimmed: set[Value] = set()

    def graph(self) -> Graph:
        for node in self._graph.nodes:
            self._rewrite(node)
            for value in node.outputs:
                if value in self._graph.outputs:  # Its readers must read what the caller gets.
                    self._true(value)
                    self._wide.pop(value, None)
        return self._graph.having(self._nodes)

    def _carries(self, node: Node, x: Value) -> bool:
        """Whether the node can take `x` with zeros appended."""
        operation = node.operation
        if isinstance(operation, Measure):
            return all(self._carries(reader, x) for reader in self._graph.readers(node.output))
        if isinstance(operation, Unit):
            if operation.norm and not operation.norm.training and node.output.requires_grad:
                return False  # Plain's backward reads the running statistics as they are by then.
            return not isinstance(operation.layer, Convolution) or operation.layer.groups == 1
        return isinstance(node.layer, _KEEP_ZEROS)

    def _true(self, value: Value) -> Value:
        if value in self._wide and value not in self._trimmed:
            self._trimmed.add(value)
            self._nodes.append(Node(Trim(value.shape[1]), (self._wide[value],), (value,), True))
        return value

    def _padded(self, value: Value, *sizes: int) -> Value:
        shape = (*sizes, *self._true(value).shape[len(sizes) :])
        if shape == value.shape:
            return value
        self._nodes.append(Node(Widen(shape), (value,), (like(value, *shape),)))
        return self._nodes[-1].output

    def _made(self, value: Value, channels: int) -> Value:
        shape = (
            (channels,) if len(value.shape) == 1 else (value.shape[0], channels, *value.shape[2:])
        )
        if shape == value.shape:
            return value
        self._wide[value] = wide = replace(like(value, *shape), overwritten=value.overwritten)
        return wide

    def _rewrite(self, node: Node) -> None:
        carried = [v in self._wide and self._carries(node, v) for v in filter(None, node.inputs)]
        if isinstance(node.operation, Unit):
            self._unit(node, node.operation, carried[0])
            return
        if carried and (carried[0] if isinstance(node.operation, Measure) else all(carried)):
            width = self._wide[node.x].shape[1]
            outputs = tuple([self._made(value, width) for value in node.outputs])
            node = replace(node.reading(self._wide), outputs=outputs)
        else:
            for value in filter(None, node.inputs):
                self._true(value)
        self._nodes.append(node)

    def _unit(self, node: Node, unit: Unit, carried: bool) -> None:
        inputs, norm = list(node.inputs), unit.norm
        inputs[X] = x = self._wide[node.x] if carried else self._true(node.x)
        width = x.shape[1]
        for place in range(GAMMA, SKIP):
            if vector := inputs[place]:
                inputs[place] = self._wide.get(vector) or self._padded(vector, width)
        if (skip := inputs[SKIP]) and norm:
            wide = self._wide.get(skip)
            if wide and norm.start + wide.shape[1] <= width:
                inputs[SKIP], unit = wide, replace(unit, norm=norm._replace(length=wide.shape[1]))
            else:
                self._true(skip)
        if weight := inputs[WEIGHT]:
            taken, width, out = width, weight.shape[0], node.output
            readers = self._graph.readers(out)
            if self._carries(node, node.x):
                if any(self._carries(reader, out) for reader in readers):
                    width += -width % self._target.alignment
                inputs[WEIGHT] = self._padded(weight, width, taken)
                bias = inputs[BIAS]
                inputs[BIAS] = bias and self._padded(bias, width)
            else:
                self._true(weight)
        self._nodes.append(Node(unit, tuple(inputs), (self._made(node.output, width),), True))
