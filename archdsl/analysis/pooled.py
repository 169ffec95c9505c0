"""Tells a map that was pooled to one position on purpose from one that strides shrank to it."""

from __future__ import annotations

from typing import TypeAlias

from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op
from archdsl.ir.shapes import is_unit

Callers: TypeAlias = tuple[tuple[Block, Node], ...]
"""The blocks around one, from the root inwards, each with the node that leads further in."""


def is_pooled(callers: Callers, block: Block, tensor: int) -> bool:
    """For a map of one position: whether it comes from a layer that reads a whole map."""
    while not isinstance(origin := _origin(block, tensor), bool):
        if not callers:
            return False
        outer, node = callers[-1]
        callers, block, tensor = callers[:-1], outer, node.inputs[block.inputs.index(origin)]
    return origin


def _origin(block: Block, tensor: int) -> bool | int:
    """The answer, or else the block's input that the map comes from."""
    for node in reversed(block.nodes):
        if tensor not in node.outputs:
            continue
        if isinstance(target := node.target, Op):
            shapes = block.shapes_of(node.inputs)
            tensor = node.inputs[target.carrier(*shapes)]
            if target.reads(shapes) == "all" or not block.shapes[tensor].sides:
                return True
            if not is_unit(block.shapes[tensor].sides):
                return False
        else:
            origin = _origin(target, target.outputs[node.outputs.index(tensor)])
            if isinstance(origin, bool):
                return origin
            tensor = node.inputs[target.inputs.index(origin)]
    return tensor
