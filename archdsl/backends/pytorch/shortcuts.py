"""Recognises a shortcut that only shrinks the map and adds zero channels."""

from __future__ import annotations

from archdsl.ir.code import Code, Value, call, option, pair
from archdsl.ir.graph import Block
from archdsl.ir.ops.channels import PadChannels
from archdsl.ir.ops.spatial import AvgPool, Subsample


def padding_shortcut(block: Block) -> Code | None:
    """One `PaddedShortcut` for the block, if it is at most a subsampling and then a zero pad."""
    if len(block.inputs) != 1 or len(block.outputs) != 1:
        return None
    ops = [node.target for node in block.nodes]
    stride, average, before = (1, 1), True, 0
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
        Value("in_channels", block.shapes[block.inputs[0]][0]),
        Value("out_channels", block.shapes[block.outputs[0]][0]),
        option("stride", pair(stride), 1),
        option("average", average, True),
        option("before", before, 0),
    )
