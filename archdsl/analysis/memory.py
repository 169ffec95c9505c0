"""The activations that PyTorch keeps for the backward pass of the plain module.

Sizes are bytes for one sample in float32. A tensor is charged once, to the first node that keeps
it, and a view is the tensor that it looks into. Weights and per-batch statistics are left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape
from archdsl.ir.unfold import Unfolded

_FLOAT = 4
"""The bytes of a value."""


class _Buffer:
    """It is `tracked` if a gradient flows through it, which needs a weight upstream."""

    __slots__ = ("kept", "size", "tracked")

    def __init__(self, size: int, kept: bool = False, tracked: bool = False) -> None:
        self.size, self.kept, self.tracked = size, kept, tracked

    def keep(self) -> int:
        """The bytes that keeping it adds."""
        added = 0 if self.kept else self.size
        self.kept = True
        return added


class _Effect(NamedTuple):
    """What running a node does. `outputs` index its inputs' buffers, followed by the `fresh`."""

    own: int
    keeps: Sequence[int]
    fresh: Sequence[tuple[int, bool, bool]]
    outputs: Sequence[int]
    known: bool = True


class Memory:
    def __init__(self) -> None:
        self._blocks: dict[tuple[Block, tuple[bool, ...]], _Effect] = {}

    def charges(self, view: Unfolded) -> list[int | None]:
        """The bytes that each node adds, or None if it holds an opaque layer."""
        buffers = {t: _Buffer(_FLOAT * view.shapes[t].size) for t in view.inputs}
        return [self._run(node, view.shapes, buffers) for node in view.nodes]

    def _run(self, node: Node, shapes: Sequence[Shape], buffers: dict[int, _Buffer]) -> int | None:
        held = [buffers[tensor] for tensor in node.inputs]
        tracked = tuple([buffer.tracked for buffer in held])
        if isinstance(node.target, Op):
            inputs = tuple([shapes[tensor] for tensor in node.inputs])
            effect = _layer(node.target, inputs, tracked)
        else:
            effect = self._blocks.get((node.target, tracked)) or self._block(node.target, tracked)
        added = effect.own + sum([held[port].keep() for port in effect.keeps])
        held += [_Buffer(*fresh) for fresh in effect.fresh]
        for tensor, index in zip(node.outputs, effect.outputs, strict=True):
            buffers[tensor] = held[index]
        return added if effect.known else None

    def _block(self, block: Block, tracked: tuple[bool, ...]) -> _Effect:
        # Inputs are the caller's to charge, so here they have no size.
        inputs = [_Buffer(0, tracked=flag) for flag in tracked]
        buffers = dict(zip(block.inputs, inputs, strict=True))
        charges = [self._run(node, block.shapes, buffers) for node in block.nodes]
        results = [buffers[tensor] for tensor in block.outputs]
        index = {buffer: i for i, buffer in enumerate(dict.fromkeys(inputs + results))}
        effect = self._blocks[block, tracked] = _Effect(
            sum(filter(None, charges)),
            [port for port, buffer in enumerate(inputs) if buffer.kept],
            [(b.size, b.kept, b.tracked) for b in list(index)[len(inputs) :]],
            [index[buffer] for buffer in results],
            None not in charges,
        )
        return effect


@lru_cache(maxsize=4096)
def _layer(op: Op, inputs: tuple[Shape, ...], tracked: tuple[bool, ...]) -> _Effect:
    saves, sizes = op.saves(*inputs), [_FLOAT * shape.size for shape in op.outputs(*inputs)]
    if op.is_free:  # All samples look into one tensor.
        sizes = [0] * len(sizes)
    if saves == "view":
        return _Effect(0, (), (), (0,) * len(sizes))
    outputs = range(len(inputs), len(inputs) + len(sizes))
    if saves == "constant" or not (op.params(*inputs) or any(tracked)):
        return _Effect(0, (), [(size, False, False) for size in sizes], outputs)
    keeps = [0] if saves in ("input", "both") or (saves == "tracked_input" and tracked[0]) else []
    if saves == "factors":
        keeps = [port for port in (0, 1) if tracked[1 - port]]
    kept = saves in ("output", "both")
    own = _FLOAT * op.scratch(*inputs) + sum(sizes) * kept
    return _Effect(own, keeps, [(size, kept, True) for size in sizes], outputs, saves != "unknown")
