"""Quantities that build up along the paths from the input, worked out once for each block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from archdsl.analysis.outline import Outline
from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op
from archdsl.ir.ops.merges import Mul
from archdsl.ir.shapes import Shape

T = TypeVar("T")


class Paths(ABC, Generic[T]):
    """`start` is the value of an empty path. None stands for no path at all."""

    start: T

    def __init__(self) -> None:
        self._blocks: dict[tuple[Block, int], list[T | None]] = {}

    @abstractmethod
    def layer(self, op: Op, inputs: Sequence[Shape], output: Shape, port: int) -> T | None:
        """The value of the step from one input of a layer to its output."""

    @abstractmethod
    def then(self, first: T, second: T) -> T:
        """One path after another."""

    @abstractmethod
    def either(self, one: T, other: T) -> T:
        """Two paths side by side."""

    def walk(self, block: Block | Outline, source: int) -> dict[int, T]:
        """The value from tensor `source` to each tensor that it reaches."""
        values = {source: self.start}
        for node in block.nodes:
            for port, tensor in enumerate(node.inputs):
                if tensor not in values:
                    continue
                steps = self.steps(node, block.shapes, port)
                for output, step in zip(node.outputs, steps, strict=True):
                    if step is not None:
                        value = self.then(values[tensor], step)
                        known = values.get(output)
                        values[output] = value if known is None else self.either(known, value)
        return values

    def steps(self, node: Node, shapes: Sequence[Shape], port: int) -> list[T | None]:
        """The value from one input of a node to each of its outputs."""
        target = node.target
        if isinstance(target, Op):
            # A merge may have thousands of inputs, and only layers of one or two need theirs.
            inputs = [shapes[tensor] for tensor in node.inputs[:2]]
            return [self.layer(target, inputs, shapes[node.outputs[0]], port)]
        if (target, port) not in self._blocks:
            values = self.walk(target, target.inputs[port])
            self._blocks[target, port] = [values.get(tensor) for tensor in target.outputs]
        return self._blocks[target, port]


class Depth(Paths[int]):
    """Depth as papers count it: the most layers with weight matrices along any one path.

    What is in a shortcut or a gate adds nothing.
    """

    start = 0

    def layer(self, op: Op, inputs: Sequence[Shape], output: Shape, port: int) -> int | None:
        if isinstance(op, Mul) and port != op.carrier(*inputs):
            return None if inputs[port] != output or output[1:] == (1, 1) else 0
        return int(op.category != "merge" and op.macs(*inputs) > 0)

    def steps(self, node: Node, shapes: Sequence[Shape], port: int) -> list[int | None]:
        if node.role == "shortcut":
            return [0] * len(node.outputs)
        return super().steps(node, shapes, port)

    def then(self, first: int, second: int) -> int:
        return first + second

    def either(self, one: int, other: int) -> int:
        return max(one, other)
