"""A `forward` method, from steps on numbered tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.names import Names
from archdsl.ir.code import Code, Operand, Symbolic, Text
from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op

_NESTED_WIDTH = 64


class Statement(NamedTuple):
    """One node's step. `Operand(i)` in its code is the tensor `inputs[i]`.

    A submodule has an `attribute`, and the code that builds it. An optional step runs only if
    the submodule `given` is there. `before` has the attributes, each with its builder, that
    several steps use from here on: shared weights, and opened groups.
    """

    node: Node
    code: Code
    attribute: str = ""
    builder: Code | None = None
    given: str = ""
    before: tuple[tuple[str, Code], ...] = ()

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.node.inputs

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.node.outputs

    def on(self, inputs: tuple[int, ...]) -> Statement:
        return self._replace(node=self.node._replace(inputs=inputs))

    @property
    def category(self) -> str:
        return self.node.target.category if isinstance(self.node.target, Op) else ""


def _joins(step: Statement, following: Statement) -> bool:
    """Whether a step reads well inside the next, as the spec's own line or as a residual's tail."""
    last, first = step.node, following.node
    if last.role == "shortcut":
        return True
    if last.role or first.role or last.within is not first.within:
        return False
    if (step.category, following.category) == ("merge", "activation"):
        return True
    between = last.span.source.text[last.span.start : first.span.start]
    same_line = last.span.source is first.span.source and "\n" not in between
    return same_line and following.category != "merge"


class Body:
    """The statements of `forward`. A variable is used again once its tensor is no longer needed."""

    def __init__(
        self, block: Block, steps: Sequence[Statement], inputs: Sequence[str], names: Names
    ) -> None:
        self._block, self._names = block, names
        self._uses = Counter([*(t for step in steps for t in step.inputs), *block.outputs])
        self._text: dict[int, Code] = dict(zip(block.inputs, map(Text, inputs), strict=True))
        self._variables = dict(zip(block.inputs[:1], inputs, strict=False))
        self._spare: list[str] = []
        self.lines: list[str] = []
        returns = bool(steps) and steps[-1].outputs == block.outputs and not steps[-1].given
        stretches = [list(run) for _, run in groupby(steps, lambda step: step.given)]
        for stretch in stretches:
            if stretch[0].given:
                self._optional(stretch)
            else:
                self._straight(
                    stretch, 2, "return " if returns and stretch is stretches[-1] else ""
                )
        if not returns:
            self._return([printing.flat(self._text[tensor]) for tensor in block.outputs])

    def _straight(self, steps: list[Statement], depth: int, ending: str) -> None:
        """`ending`, if given, goes before the last step in place of its own variables."""
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            code = self._read(step)
            if ending and not following:
                self.lines += printing.statement(code, depth, ending)
                return
            first = step.outputs[0]
            passed_on = (
                following is not None and self._uses[first] == 1 and first in following.inputs
            )
            if following and passed_on and len(step.outputs) == 1 and _joins(step, following):
                around = following.code.template if isinstance(following.code, Text) else ""
                if len(printing.flat(code)) + len(around) <= _NESTED_WIDTH:
                    self._text[first] = code
                    continue
            targets = [self._target(step.node, t, passed_on and t == first) for t in step.outputs]
            self.lines += printing.statement(code, depth, f"{', '.join(targets)} = ")

    def _read(self, step: Statement) -> Code:
        def tensor(leaf: Symbolic | Operand) -> Code:
            assert isinstance(leaf, Operand)
            return self._text[step.inputs[leaf.position]]

        for read in reversed(step.inputs):
            self._uses[read] -= 1
            if not self._uses[read] and read in self._variables:
                self._spare.append(self._variables.pop(read))
        return printing.replaced(step.code, tensor)

    def _target(self, node: Node, tensor: int, passed_on: bool) -> str:
        label = None
        if len(node.outputs) > 1 or node.within:
            label = next((name for name, t in self._block.labels.items() if t == tensor), None)
        elif node.role == "label":
            label = node.name
        if not self._uses[tensor]:
            name = "_"
        elif label and not passed_on:
            name = self._names.take(label)
        else:
            name = self._variables[tensor] = (
                self._spare.pop() if self._spare else self._names.take("out")
            )
        self._text[tensor] = Text(name)
        return name

    def _optional(self, steps: list[Statement]) -> None:
        """Where the steps are left out, their result is the tensor that each would take first."""
        passed: dict[int, int] = {}
        for step in steps:
            passed[step.outputs[0]] = passed.get(step.inputs[0], step.inputs[0])
        result = steps[-1].outputs[0]
        source = passed[result]
        if source in self._variables and self._uses[source] == sum(
            s.inputs.count(source) for s in steps
        ):
            name = self._variables[source]
        else:
            name = self._spare.pop() if self._spare else self._names.take("out")
            self.lines += printing.statement(self._text[source], 2, f"{name} = ")
        self.lines.append(f"{printing.INDENT * 2}if self.{steps[0].given} is not None:")
        self._straight(steps, 3, f"{name} = ")
        self._spare = [other for other in self._spare if other != name]
        self._variables[result], self._text[result] = name, Text(name)

    def _return(self, items: list[str]) -> None:
        margin = printing.INDENT * 2
        if len(whole := f"{margin}return {', '.join(items)}") <= printing.WIDTH or len(items) == 1:
            self.lines.append(whole)
        else:
            inside = [f"{margin}{printing.INDENT}{item}," for item in items]
            self.lines += [f"{margin}return (", *inside, f"{margin})"]
