"""How streams pass between modules. Two or more go as one list, ahead of any other tensor."""

from __future__ import annotations

from itertools import takewhile

from archdsl.ir.code import Call, Code, Operand
from archdsl.ir.graph import Block, Node, Weights


def has_units(block: Block) -> bool:
    """Whether it is a stage or a list, whose nodes go by their numbers."""
    return bool(block.nodes) and block.nodes[0].role == "unit"


def is_list(block: Block) -> bool:
    return block.kind == "group" and has_units(block)


def _leading(tensors: tuple[int, ...], streams: tuple[int, ...]) -> int:
    count = len(list(takewhile(streams.__contains__, tensors[: len(streams)])))
    return count if count > 1 else 0


def listed_inputs(block: Block) -> int:
    """How many of its inputs its module takes as one list."""
    if _is_parallel(block):
        return len(block.inputs)
    count = _leading(block.inputs, block.ports.takes)
    is_own_list = has_units(block) and not block.nodes[0].within  # Not one that was opened in it.
    picks = block.kind == "group" and not is_own_list and count < len(block.ports.takes)
    return 0 if picks else count


def listed_outputs(block: Block) -> int:
    """A network returns a tuple, whatever it ends with."""
    return _leading(block.outputs, block.ports.gives) if block.kind != "network" else 0


def operands(node: Node) -> tuple[Code, ...]:
    """The arguments of the call of a node's module."""
    tensors = tuple(map(Operand, range(len(node.inputs))))
    count = listed_inputs(node.target) if isinstance(node.target, Block) else 0
    return (Call("[", tensors[:count]), *tensors[count:]) if count else tensors


def _is_whole(block: Block) -> bool:
    return all(node.name == str(place) for place, node in enumerate(block.nodes))


def _gives_one_each(block: Block) -> bool:
    """Whether it is a list with all of its items, each of which gives one of its streams."""
    return (
        is_list(block)
        and _is_whole(block)
        and [node.outputs for node in block.nodes] == [(t,) for t in block.outputs]
        and listed_outputs(block) == len(block.outputs)
    )


def _is_parallel(block: Block) -> bool:
    return _gives_one_each(block) and [n.inputs for n in block.nodes] == [
        (tensor,) for tensor in block.inputs
    ]


def _takes_all(node: Node, tensors: tuple[int, ...]) -> bool:
    inner = node.target
    return (
        node.inputs == tensors and isinstance(inner, Block) and listed_inputs(inner) == len(tensors)
    )


def container(block: Block) -> str | None:
    """The helper class that runs a list, or a stage on streams, if one does."""
    if not has_units(block) or block.owns:
        return None
    if _is_parallel(block):
        return "Parallel"
    if _gives_one_each(block):
        if len(block.inputs) == 1 and all(node.inputs == block.inputs for node in block.nodes):
            return "Branches"
        if listed_inputs(block) == len(block.inputs):
            return "StreamBranches" * all(_takes_all(n, block.inputs) for n in block.nodes) or None
    tensors = block.inputs
    if block.kind != "stage" or not _is_whole(block) or listed_inputs(block) != len(tensors):
        return None
    for node in block.nodes:
        inner = node.target
        if not isinstance(inner, Block) or (is_list(inner) and not container(inner)):
            return None
        if not _takes_all(node, tensors) or listed_outputs(inner) != len(node.outputs):
            return None
        tensors = node.outputs
    return "StreamSequence" if tensors == block.outputs else None


def one_for_all(block: Block) -> Weights | None:
    """The shared weights, if the block is a list that runs them on each of its inputs."""
    if not block.shared or not _is_parallel(block):
        return None
    first = block.nodes[0].weights
    return first if all(node.weights == first for node in block.nodes) else None


def shared_by(node: Node) -> Weights | None:
    """The shared weights that the node's own statement calls."""
    return node.weights or (one_for_all(node.target) if isinstance(node.target, Block) else None)
