"""A block's `forward`: first as steps on numbered tensors, then as lines of Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.names import MODULE_ATTRIBUTES, Names
from archdsl.ir.code import Call, Code, Operand, Text
from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op

_NESTED_WIDTH = 64


class Statement(NamedTuple):
    """One expression. `Operand(i)` in it is the tensor `inputs[i]`. It computes `nodes`."""

    code: Code
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    nodes: tuple[Node, ...]


def is_sequence(block: Block) -> bool:
    """Whether a stage or a group is a straight line of modules, and so an nn.Sequential."""
    if block.kind not in ("stage", "group"):
        return False
    tensors = block.inputs
    for node in block.nodes:
        op = node.target if isinstance(node.target, Op) else None
        if node.inputs != tensors or len(tensors) > 1 or node.role == "label":
            return False
        if op and not op.module(*block.shapes_of(tensors)):
            return False
        tensors = node.outputs
    return tensors == block.outputs and len(tensors) == 1


def function_of(block: Block, node: Node) -> Code | None:
    """The node's text if it needs no submodule. A named node is a submodule where it can be."""
    if not isinstance(node.target, Op):
        return None
    shapes = block.shapes_of(node.inputs)
    return None if node.role and node.target.module(*shapes) else node.target.function(*shapes)


def attributes(block: Block) -> dict[str, str]:
    """The attribute for each node that is a submodule, in running order."""
    names = Names(MODULE_ATTRIBUTES)
    return {n.name: names.take(n.name) for n in block.nodes if function_of(block, n) is None}


def plain_steps(block: Block) -> list[Statement]:
    """One step for each node."""
    modules = attributes(block)
    steps = []
    for node in block.nodes:
        operands = tuple(map(Operand, range(len(node.inputs))))
        code = function_of(block, node) or Call(f"self.{modules[node.name]}", operands)
        steps.append(Statement(code, node.inputs, node.outputs, (node,)))
    return steps


def _joins(step: Statement, following: Statement) -> bool:
    """Whether a step reads well inside the next, as the spec's own line or as a residual's tail."""
    last, first = step.nodes[-1], following.nodes[0]
    if last.role == "shortcut":
        return True
    if last.role or first.role or max(map(len, (step.outputs, step.nodes, following.nodes))) > 1:
        return False
    merges = [isinstance(n.target, Op) and n.target.category == "merge" for n in (last, first)]
    if merges[0] and isinstance(first.target, Op) and first.target.category == "activation":
        return True
    between = last.span.source.text[last.span.start : first.span.start]
    return not merges[1] and last.span.source is first.span.source and "\n" not in between


def body_lines(
    block: Block,
    steps: Sequence[Statement],
    inputs: Sequence[str],
    names: Names,
) -> list[str]:
    """The statements of `forward`. A variable is used again once its tensor is no longer needed."""
    uses = Counter([*(t for step in steps for t in step.inputs), *block.outputs])
    text: dict[int, Code] = {t: Text(name) for t, name in zip(block.inputs, inputs, strict=True)}
    variables = dict(zip(block.inputs[:1], inputs, strict=False))
    spare: list[str] = []
    fresh = (names.take("out") for _ in count())
    result: list[str] = []
    for index, step in enumerate(steps):
        code = printing.replaced(
            step.code,
            lambda leaf, step=step: (
                text[step.inputs[leaf.position]] if isinstance(leaf, Operand) else leaf
            ),  # type: ignore[misc]
        )
        uses.subtract(step.inputs)
        spare += [variables.pop(t) for t in reversed(step.inputs) if not uses[t] and t in variables]
        following = steps[index + 1] if index + 1 < len(steps) else None
        first = step.outputs[0]
        if following is None and step.outputs == block.outputs:
            return result + printing.lines(code, 2, "return ")
        passed_on = following is not None and uses[first] == 1 and first in following.inputs
        if (
            following
            and len(step.outputs) == 1
            and passed_on
            and _joins(step, following)
            and len(printing.flat(code)) <= _NESTED_WIDTH
        ):
            text[first] = code
            continue
        targets = []
        for tensor in step.outputs:
            label = _label(block, step, tensor) if not passed_on or tensor != first else None
            if not uses[tensor]:
                targets.append("_")
            elif label:
                targets.append(names.take(label))
            else:
                targets.append(spare.pop() if spare else next(fresh))
                variables[tensor] = targets[-1]
            text[tensor] = Text(targets[-1])
        result += printing.lines(code, 2, f"{', '.join(targets)} = ")
    returned = tuple([text[tensor] for tensor in block.outputs])
    whole = printing.INDENT * 2 + f"return {', '.join(map(printing.flat, returned))}"
    if len(whole) <= printing.WIDTH or len(returned) == 1:
        return [*result, whole]
    items = [printing.INDENT * 3 + f"{printing.flat(item)}," for item in returned]
    return [*result, printing.INDENT * 2 + "return (", *items, printing.INDENT * 2 + ")"]


def _label(block: Block, step: Statement, tensor: int) -> str | None:
    if len(step.outputs) == 1:
        return step.nodes[-1].name if step.nodes[-1].role == "label" else None
    return next((label for label, t in block.labels.items() if t == tensor), None)
