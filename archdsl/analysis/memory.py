"""The activations that PyTorch keeps for the backward pass of the plain module.

Sizes are bytes for one sample in float32. A tensor is charged once, to the first node that keeps
it, and a view is the tensor that it looks into. Weights and per-batch statistics are left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from archdsl.analysis.outline import Outline
from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op
from archdsl.ir.ops import activations, capsules, norms, spatial, weighted
from archdsl.ir.shapes import Shape

_FLOAT, _INDEX = 4, 2
"""The bytes of a value, and the values that an int64 index is worth."""
_VIEWS = {"flatten", "reshape", "channel_slice", "subsample", "crop", "fallback"}
_KEEP_OUTPUT = {"relu", "tanh", "sigmoid", "softmax", "log_softmax"}
_KEEP_BOTH = {"capsule_lengths", "channel_max"}
_KEEP_NO_INPUT = {
    *_VIEWS,
    *_KEEP_OUTPUT,
    *("add", "concat", "times", "dropout", "drop_path", "global_avg_pool", "channel_mean"),
    *("upsample", "resize", "zero_pad", "pad_channels", "pixel_shuffle", "pixel_unshuffle"),
    *("channel_shuffle", "capsules"),
}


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


class Memory:
    def __init__(self) -> None:
        self._blocks: dict[tuple[Block, tuple[bool, ...]], _Effect] = {}

    def charges(self, outline: Outline) -> list[int]:
        """The bytes that each node adds."""
        buffers = {t: _Buffer(_FLOAT * prod(outline.shapes[t])) for t in outline.inputs}
        return [self._run(node, outline.shapes, buffers) for node in outline.nodes]

    def _run(self, node: Node, shapes: Sequence[Shape], buffers: dict[int, _Buffer]) -> int:
        held = [buffers[tensor] for tensor in node.inputs]
        tracked = tuple([buffer.tracked for buffer in held])
        if isinstance(node.target, Op):
            inputs = tuple([shapes[tensor] for tensor in node.inputs])
            effect = _layer(node.target, inputs, shapes[node.outputs[0]], tracked)
        else:
            effect = self._blocks.get((node.target, tracked)) or self._block(node.target, tracked)
        added = effect.own + sum([held[port].keep() for port in effect.keeps])
        held += [_Buffer(*fresh) for fresh in effect.fresh]
        for tensor, index in zip(node.outputs, effect.outputs, strict=True):
            buffers[tensor] = held[index]
        return added

    def _block(self, block: Block, tracked: tuple[bool, ...]) -> _Effect:
        # Inputs are the caller's to charge, so here they have no size.
        inputs = [_Buffer(0, tracked=flag) for flag in tracked]
        buffers = dict(zip(block.inputs, inputs, strict=True))
        own = sum([self._run(node, block.shapes, buffers) for node in block.nodes])
        results = [buffers[tensor] for tensor in block.outputs]
        index = {buffer: i for i, buffer in enumerate(dict.fromkeys(inputs + results))}
        effect = self._blocks[block, tracked] = _Effect(
            own,
            [port for port, buffer in enumerate(inputs) if buffer.kept],
            [(b.size, b.kept, b.tracked) for b in list(index)[len(inputs) :]],
            [index[buffer] for buffer in results],
        )
        return effect


@lru_cache(maxsize=4096)
def _layer(op: Op, inputs: tuple[Shape, ...], output: Shape, tracked: tuple[bool, ...]) -> _Effect:
    if op.name in _VIEWS or (
        isinstance(op, activations.Dropout | activations.DropPath) and not op.p
    ):
        return _Effect(0, (), (), (0,))
    size, kept = _FLOAT * prod(output), op.name in _KEEP_OUTPUT or op.name in _KEEP_BOTH
    if op.name == "one_hot_max" or not (op.params(*inputs) or any(tracked)):
        return _Effect(0, (), ((size, False, False),), (len(inputs),))
    keeps: Sequence[int] = () if op.name in _KEEP_NO_INPUT else (0,)
    if op.name in ("mul", "capsule_mask"):  # Each factor is kept for the other's gradient.
        keeps = [port for port in (0, 1) if tracked[1 - port]]
    own = _FLOAT * _scratch(op, inputs[0], output) + size * kept
    if isinstance(op, weighted.Conv) and any(odd := [zeros % 2 for zeros in op.zeros()]):
        # Uneven padding makes a padded copy, which is kept in place of the input.
        channels, rows, columns = inputs[0]
        own, keeps = _FLOAT * channels * (rows + odd[0]) * (columns + odd[1]), ()
    return _Effect(own, keeps, ((size, kept, True),), (len(inputs),))


def _scratch(op: Op, source: Shape, output: Shape) -> int:
    """The values that a layer keeps besides its inputs and its output."""
    values = prod(output)
    match op:
        case spatial.MaxPool() | spatial.GlobalMaxPool() | spatial.AdaptiveMaxPool():
            return _INDEX * values
        case activations.Dropout():
            return output[0] if op.channels else values
        case norms.GroupNorm():
            return 2 * op.groups
        case norms.InstanceNorm():
            return (2 + op.affine) * output[0]
        case norms.LayerNorm():
            return 2 * prod(output[1:])
        case norms.LocalResponseNorm():
            return 2 * values + (output[0] + op.size - 1) * prod(output[1:])
        case capsules.Squash():
            return 3 * output[0]
        case capsules.Routing():
            pairs = source[0] * op.count
            each_round = pairs + 2 * values + 3 * op.count
            votes = pairs * op.size if op.iterations > 1 else 0
            return votes + op.iterations * each_round - values
    return 0
