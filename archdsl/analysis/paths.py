"""Quantities that build up along the paths from the input, worked out once for each block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import Generic, TypeVar

from archdsl.analysis.units import UNKNOWN, Unknown
from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape
from archdsl.ir.unfold import Unfolded

T = TypeVar("T")


class Paths(ABC, Generic[T]):
    """`start` is the value of an empty path. None stands for no path at all."""

    start: T

    def __init__(self) -> None:
        self._blocks: dict[Block, list[list[T | None]]] = {}

    @abstractmethod
    def layer(self, op: Op, inputs: tuple[Shape, ...]) -> Sequence[T | None]:
        """The value of the step from each input of a layer to its outputs."""

    @abstractmethod
    def then(self, first: T, second: T) -> T:
        """One path after another."""

    @abstractmethod
    def either(self, one: T, other: T) -> T:
        """Two paths side by side."""

    def walk(self, block: Block | Unfolded, source: int) -> dict[int, T]:
        """The value from tensor `source` to each tensor that it reaches."""
        values = {source: self.start}
        for node in block.nodes:
            for tensor, steps in zip(node.inputs, self.steps(node, block.shapes), strict=True):
                if tensor not in values:
                    continue
                for output, step in zip(node.outputs, steps, strict=True):
                    if step is not None:
                        value = self.then(values[tensor], step)
                        known = values.get(output)
                        values[output] = value if known is None else self.either(known, value)
        return values

    def steps(self, node: Node, shapes: Sequence[Shape]) -> list[list[T | None]]:
        """The value from each input of a node to each of its outputs."""
        target = node.target
        if isinstance(target, Op):
            inputs = tuple([shapes[tensor] for tensor in node.inputs])
            return [[step] * len(node.outputs) for step in self.layer(target, inputs)]
        if target not in self._blocks:
            walks = [self.walk(target, source) for source in target.inputs]
            self._blocks[target] = [[walk.get(t) for t in target.outputs] for walk in walks]
        return self._blocks[target]


class Depth(Paths[float]):
    """Depth as papers count it: the most layers with weight matrices along any one path.

    What is in a shortcut or a gate adds nothing. After an opaque layer it is infinite.
    """

    start = 0

    def layer(self, op: Op, inputs: tuple[Shape, ...]) -> Sequence[float | None]:
        return _depths(op, inputs)

    def steps(self, node: Node, shapes: Sequence[Shape]) -> list[list[float | None]]:
        if node.in_shortcut:
            return [[0] * len(node.outputs)] * len(node.inputs)
        return super().steps(node, shapes)

    def then(self, first: float, second: float) -> float:
        return first + second

    def either(self, one: float, other: float) -> float:
        return max(one, other)


@lru_cache(maxsize=4096)
def _depths(op: Op, inputs: tuple[Shape, ...]) -> list[float | None]:
    depth = inf if op.category == "opaque" else int(bool(op.macs(*inputs) and op.params(*inputs)))
    return [None if op.is_gate(port, inputs) else depth for port in range(len(inputs))]


def whole_depth(depth: float) -> int | Unknown:
    return UNKNOWN if depth == inf else int(depth)
