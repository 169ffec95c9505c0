"""A `forward` method, from steps on numbered tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.names import Names
from archdsl.backends.pytorch.streams import listed_inputs, listed_outputs
from archdsl.ir.code import Call, Code, Operand, Symbolic, Text
from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op

IDENTITY = Call("nn.Identity", ())
_NESTED_WIDTH = 64


class Statement(NamedTuple):
    """One node's step. `Operand(i)` in its code is the tensor `inputs[i]`.

    A submodule has an `attribute`, and the code that builds it. An optional step runs only if
    the condition `given` holds. `before` has the attributes, each with its builder, that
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

    @property
    def listed(self) -> int:
        """How many of its outputs come as one list."""
        return listed_outputs(self.node.target) if isinstance(self.node.target, Block) else 0

    @property
    def is_plain_skip(self) -> bool:
        """Whether it is a shortcut that is written as the identity, and so needs no module."""
        block = self.node.target
        is_empty = isinstance(block, Block) and not (block.nodes or block.derivation)
        return is_empty and self.node.role == "shortcut" and self.builder == IDENTITY

    def without_module(self) -> Statement:
        return self._replace(code=Operand(0), attribute="", builder=None)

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
        taken, given = listed_inputs(block), listed_outputs(block)
        self._text: dict[int, Code] = dict(
            zip(block.inputs[::-1], map(Text, inputs[::-1]), strict=False)
        )
        self._variables = {} if taken else {block.inputs[0]: inputs[0]}
        self._spare: list[str] = []
        self._main = inputs[0]
        self._lists: dict[str, tuple[int, ...]] = {}
        """The variables that hold streams, with their tensors."""
        self._running: list[str] = []
        """Those of them that may be used again."""
        if taken:
            self._running.append(self._hold(inputs[0], block.inputs[:taken]))
        self._labelled: int | None = None
        """What the last statement gave, if that has a label and one use."""
        self.lines: list[str] = []
        last = steps[-1] if steps else None
        returns = bool(
            last and (last.outputs, last.listed, last.given) == (block.outputs, given, "")
        )
        stretches = [list(run) for _, run in groupby(steps, lambda step: step.given)]
        for stretch in stretches:
            if stretch[0].given:
                self._optional(stretch)
            else:
                self._straight(
                    stretch, 2, "return " if returns and stretch is stretches[-1] else ""
                )
        if not returns:
            texts = [self._text[tensor] for tensor in block.outputs]
            texts[:given] = [self._whole(Call("[", tuple(texts[:given])))] * bool(given)
            self._return(texts)

    def _straight(self, steps: list[Statement], depth: int, ending: str) -> None:
        """`ending`, if given, goes before the last step in place of its own variables."""
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            code = self._read(step)
            if ending and not following:
                self.lines += printing.statement(code, depth, ending)
                return
            if step.listed:
                self.lines += printing.statement(code, depth, self._streams(step, following))
                continue
            first = step.outputs[0]
            passed_on = (
                following is not None and self._uses[first] == 1 and first in following.inputs
            )
            if following and passed_on and len(step.outputs) == 1 and _joins(step, following):
                around = following.code.template if isinstance(following.code, Text) else ""
                if len(printing.flat(code)) + len(around) <= _NESTED_WIDTH:
                    self._text[first] = code
                    continue
            # One of several that the next step takes keeps its label, as they do.
            if following and (len(step.outputs) > 1 or self._labelled in following.inputs):
                passed_on = passed_on and len(following.inputs) == 1
            targets = [self._target(step.node, t, passed_on and t == first) for t in step.outputs]
            self._labelled = first if step.node.role == "label" and self._uses[first] == 1 else None
            self.lines += printing.statement(code, depth, f"{', '.join(targets)} = ")

    def _read(self, step: Statement) -> Code:
        def tensor(leaf: Symbolic | Operand) -> Code:
            assert isinstance(leaf, Operand)
            return self._text[step.inputs[leaf.position]]

        for read in reversed(step.inputs):
            self._uses[read] -= 1
            if not self._uses[read] and read in self._variables:
                self._spare.append(self._variables.pop(read))
        code = printing.replaced(step.code, tensor)
        return self._whole(code) if self._lists else code

    def _whole(self, code: Code) -> Code:
        """The code with a variable's name in the place of a list of all its items."""
        if isinstance(code, Text) and code.parts:
            return code._replace(parts=tuple(map(self._whole, code.parts)))
        if not isinstance(code, Call):
            return code
        for name, tensors in self._lists.items() if code.function == "[" else ():
            first, rest = code.arguments[: len(tensors)], code.arguments[len(tensors) :]
            if first == tuple([Text(f"{name}[{i}]") for i in range(len(tensors))]):
                return (
                    Text(f"{name} + {{}}", (self._whole(Call("[", rest)),)) if rest else Text(name)
                )
        return Call(code.function, tuple(map(self._whole, code.arguments)))

    def _hold(self, name: str, tensors: tuple[int, ...]) -> str:
        self._lists[name] = tensors
        self._text |= {tensor: Text(f"{name}[{place}]") for place, tensor in enumerate(tensors)}
        return name

    def _streams(self, step: Statement, following: Statement | None) -> str:
        """What stands before a step that gives streams."""
        tensors, others = step.outputs[: step.listed], step.outputs[step.listed :]
        passed_on = following is not None and all(
            self._uses[tensor] == following.inputs.count(tensor) for tensor in tensors
        )
        spent = [n for n in self._running if not any(self._uses[t] for t in self._lists[n])]
        if step.node.role == "label" and not passed_on:
            name = self._names.take(step.node.name)
        elif spent:
            name = spent[0]
        else:
            self._running.append(name := self._names.take("ys" if self._running else "xs"))
        targets = [self._hold(name, tensors), *[self._target(step.node, t, False) for t in others]]
        return f"{', '.join(targets)} = "

    def _target(self, node: Node, tensor: int, passed_on: bool) -> str:
        label = None
        if len(node.outputs) > 1 or node.within:
            label = next((name for name, t in self._block.labels.items() if t == tensor), None)
        elif node.role == "label":
            label = node.name
        if not self._uses[tensor]:
            name = "_"
        elif label and not passed_on:
            name = self._names.take(label.replace("[", "_").replace("]", ""))
        else:
            if self._main in self._spare and getattr(node.target, "category", "") == "merge":
                self._spare.sort(key=self._main.__eq__)  # As in `x = out + x`.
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
        self.lines.append(f"{printing.INDENT * 2}if {steps[0].given}:")
        self._straight(steps, 3, f"{name} = ")
        self._spare = [other for other in self._spare if other != name]
        self._variables[result], self._text[result] = name, Text(name)

    def _return(self, items: list[Code]) -> None:
        margin = printing.INDENT * 2
        whole = f"{margin}return {', '.join(map(printing.flat, items))}"
        if len(items) == 1:
            self.lines += printing.statement(items[0], 2, "return ")
        elif len(whole) <= printing.WIDTH:
            self.lines.append(whole)
        else:
            inside = [line for item in items for line in printing.statement(item, 3, after=",")]
            self.lines += [f"{margin}return (", *inside, f"{margin})"]
