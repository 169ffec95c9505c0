"""The activations that PyTorch keeps for the backward pass of the plain module.

Sizes are bytes for one sample in float32. A tensor is charged once, to the first node that keeps
it, and a view is the tensor that it looks into. Weights and per-batch statistics are left out.
"""

from __future__ import annotations

from collections.abc import Sequence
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
    *("channel_shuffle", "capsules", "capsule_mask", "one_hot_max"),
}


class _Buffer:
    __slots__ = ("kept", "size")

    def __init__(self, size: int, kept: bool = False) -> None:
        self.size, self.kept = size, kept

    def keep(self) -> int:
        """The bytes that keeping it adds."""
        added = 0 if self.kept else self.size
        self.kept = True
        return added


class _Effect(NamedTuple):
    """What running a node does. `outputs` index its inputs' buffers, followed by the `fresh`."""

    own: int
    keeps: Sequence[int]
    fresh: Sequence[tuple[int, bool]]
    outputs: Sequence[int]


class Memory:
    def __init__(self) -> None:
        self._blocks: dict[Block, _Effect] = {}

    def charges(self, outline: Outline) -> list[int]:
        """The bytes that each node adds."""
        buffers = {t: _Buffer(_FLOAT * prod(outline.shapes[t])) for t in outline.inputs}
        return [self._run(node, outline.shapes, buffers) for node in outline.nodes]

    def _run(self, node: Node, shapes: Sequence[Shape], buffers: dict[int, _Buffer]) -> int:
        if isinstance(node.target, Op):
            effect = _layer(node.target, [shapes[t] for t in node.inputs], shapes[node.outputs[0]])
        else:
            effect = self._blocks.get(node.target) or self._block(node.target)
        held = [buffers[tensor] for tensor in node.inputs]
        added = effect.own + sum([held[port].keep() for port in effect.keeps])
        held += [_Buffer(*fresh) for fresh in effect.fresh]
        for tensor, index in zip(node.outputs, effect.outputs, strict=True):
            buffers[tensor] = held[index]
        return added

    def _block(self, block: Block) -> _Effect:
        # Inputs are the caller's to charge, so here they have no size.
        inputs = [_Buffer(0) for _ in block.inputs]
        buffers = dict(zip(block.inputs, inputs, strict=True))
        own = sum([self._run(node, block.shapes, buffers) for node in block.nodes])
        results = [buffers[tensor] for tensor in block.outputs]
        index = {buffer: i for i, buffer in enumerate(dict.fromkeys(inputs + results))}
        effect = self._blocks[block] = _Effect(
            own,
            [port for port, buffer in enumerate(inputs) if buffer.kept],
            [(buffer.size, buffer.kept) for buffer in list(index)[len(inputs) :]],
            [index[buffer] for buffer in results],
        )
        return effect


def _layer(op: Op, inputs: Sequence[Shape], output: Shape) -> _Effect:
    if op.name in _VIEWS or (
        isinstance(op, activations.Dropout | activations.DropPath) and not op.p
    ):
        return _Effect(0, (), (), (0,))
    size, kept = _FLOAT * prod(output), op.name in _KEEP_OUTPUT or op.name in _KEEP_BOTH
    keeps = () if op.name in _KEEP_NO_INPUT else range(len(inputs))
    own = _FLOAT * _scratch(op, inputs[0], output) + size * kept
    if isinstance(op, weighted.Conv) and any(odd := [zeros % 2 for zeros in op.zeros()]):
        # Uneven padding makes a padded copy, which is kept in place of the input.
        channels, rows, columns = inputs[0]
        own, keeps = _FLOAT * channels * (rows + odd[0]) * (columns + odd[1]), ()
    return _Effect(own, keeps, ((size, kept),), (len(inputs),))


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
            return pairs * op.size + op.iterations * each_round - values
        case capsules.CapsuleMask():
            return output[0]
    return 0
