"""What the passes hand on: nodes, which are wired freely, and forms, which are steps in a row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from archdsl.capture import Scope
from archdsl.importer.listing import Step
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape, Stride


class Word(NamedTuple):
    """A value that is written as it stands, such as `same` or `gelu(approximate = true)`."""

    text: str


Value: TypeAlias = bool | int | float | str | Word | tuple[int | float, ...]
CLASSES = Word("classes")
PASS = Word("identity")


@dataclass(eq=False)
class Wire:
    """Whatever can have a label: a tensor, several `streams` side by side, or shared weights."""

    shape: Shape
    stride: Stride = ()
    streams: tuple[Wire, ...] = ()
    name: str = ""
    """The label that it should have, if the source gives one."""


@dataclass(eq=False)
class Callee:
    """A layer, a block or an operator. An operator's `template` has `{}` for each operand."""

    name: str
    parameters: tuple[str, ...] = ()
    defaults: Mapping[str, Value] = field(default_factory=dict)
    follows: Mapping[str, str] = field(default_factory=dict)
    op: type[Op] | None = None
    template: str = ""
    is_block: bool = False
    """Whether it is a block that the spec defines."""
    is_unit: bool = False
    """Whether that block is more than a row of layers, and so the stuff of stages."""
    widths: frozenset[str] = frozenset({"width", "features", "groups", "hidden", "start", "stop"})
    """The parameters that count channels."""
    takes_labels: bool = False
    """Whether its further inputs must be labels, as those of a block must."""
    keywords: tuple[str, ...] = ()
    """Parameters without a default that are given by name all the same."""
    is_heavy: bool = False
    """Whether it is or holds a weight matrix."""


LABEL = Callee("label")
"""Resumes from its `target`, or from the stream of it at `place`."""
SHARED = Callee("shared")
USE = Callee("use", takes_labels=True, is_heavy=True)
"""Runs the shared `weights`."""
RULE = Callee("rule")
"""A `widen` or a `schedule` around its body."""
LOOP = Callee("loop")
"""A `for`. Its `opening` is all that stands before its body, as that of a rule is."""
OUTPUT = Callee("output", takes_labels=True)
NONE = Callee("none")
STAGE = Callee("stage", ("count",))
STREAMS = Callee("streams")
RESIDUAL = Callee("residual")
DENSE = Callee("dense")
IDENTITY = Callee("identity")


@dataclass(eq=False)
class Form:
    """A step that `gives` a wire. `parts` are its branches, operands and body.

    Branches go by their number. `path` is that of the source's module, and `entry` what it runs on.
    """

    callee: Callee
    gives: Wire
    options: dict[str, Value] = field(default_factory=dict)
    parts: dict[str, list[Form]] = field(default_factory=dict)
    path: str = ""
    entry: Wire | None = None
    target: Wire | None = None

    @property
    def category(self) -> str:
        return self.callee.op.category if self.callee.op else ""

    @property
    def is_heavy(self) -> bool:
        inside = any(form.is_heavy for part in self.parts.values() for form in part)
        return inside or self.callee.is_heavy


Body: TypeAlias = list[Form]


def walk(body: Body) -> Iterator[Form]:
    for form in body:
        yield form
        for part in form.parts.values():
            yield from walk(part)


@dataclass(eq=False)
class Node:
    """A step with one result. `inputs` go by the names of the parts that they become.

    The running tensor is `""`, and a free tensor has none. `parts` are those already written.
    """

    callee: Callee
    inputs: dict[str, Wire]
    output: Wire
    scope: Scope
    options: dict[str, Value] = field(default_factory=dict)
    parts: dict[str, Body] = field(default_factory=dict)
    step: Step | None = None
    op: Op | None = None
    tie: object = None
    """Equal for nodes that use the same weights, and None if no other does."""


def is_call(step: Node | Form | None, name: str, **stated: Value) -> bool:
    """Whether it is this layer with these options, and the defaults for all others."""
    if step is None or not step.callee.op or step.callee.name != name:
        return False
    return step.options == {**step.callee.defaults, **stated}


def read_counts(nodes: list[Node], results: Iterable[Wire]) -> Counter[Wire]:
    return Counter([*[wire for node in nodes for wire in node.inputs.values()], *results])


def lineage(scope: Scope) -> list[Scope]:
    """From the root down to this call."""
    line = [scope]
    while parent := line[-1].parent:
        line.append(parent)
    return line[::-1]


def common(scopes: list[Scope]) -> Scope:
    """The innermost call that holds all of these."""
    levels = zip(*map(lineage, scopes), strict=False)
    return next((row[0] for row in [*levels][::-1] if len(set(row)) == 1), scopes[0])
