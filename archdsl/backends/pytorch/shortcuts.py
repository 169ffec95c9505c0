"""Recognises a shortcut that only shrinks the map and adds zero channels."""

from __future__ import annotations

from archdsl.ir.code import Code, Constant, call, option
from archdsl.ir.graph import Block
from archdsl.ir.ops.channels import PadChannels
from archdsl.ir.ops.pools import AvgPool, Subsample
from archdsl.ir.shapes import folded


def padding_shortcut(block: Block) -> Code | None:
    """One `PaddedShortcut` for the block, if it is at most a subsampling and then a zero pad."""
    if len(block.inputs) != 1 or len(block.outputs) != 1 or len(block.shapes[0].sides) != 2:
        return None
    ops = [node.target for node in block.nodes]
    stride: tuple[int, ...] = (1, 1)
    average, before = True, 0
    match ops[:1]:
        case [Subsample(stride=stride)]:
            average = False
            ops.pop(0)
        case [AvgPool(padding=(0, 0), ceil=True) as pool] if pool.kernel == pool.stride:
            stride = pool.stride
            ops.pop(0)
    if len(ops) == 1 and isinstance(ops[0], PadChannels):
        before = ops[0].before
    elif ops:
        return None
    return call(
        "PaddedShortcut",
        Constant("in_channels", block.shapes[block.inputs[0]].channels),
        Constant("out_channels", block.shapes[block.outputs[0]].channels),
        option("stride", folded(stride), 1),
        option("average", average, True),
        option("before", before, 0),
    )
