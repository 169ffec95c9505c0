"""The state that statements run in: that of the whole elaboration, and that of one body."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Self

from archdsl.diagnostics import Fault, Span
from archdsl.elaborate.built_in import IDENTITY
from archdsl.elaborate.deriving import named
from archdsl.elaborate.expressions import Evaluator
from archdsl.elaborate.reporting import Reporter
from archdsl.elaborate.values import (
    POISON,
    Chain,
    Defaults,
    Replacements,
    Scope,
    SharedScope,
    Tensor,
    Value,
    Written,
    is_label,
)
from archdsl.ir.builder import UNKNOWN, BlockBuilder
from archdsl.ir.graph import BlockKind, Role
from archdsl.ir.shapes import Shape
from archdsl.syntax import tree


class Context(ABC):
    """The state of one elaboration."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.evaluator = Evaluator(reporter)
        self.replacements: Replacements = ()
        self.line_shapes: dict[Span, dict[Shape, None]] | None = None
        """If set, it collects the shapes that each statement and step gives."""

    def trial(self) -> Self:
        """An elaboration whose errors nobody sees."""
        return type(self)(Reporter(self.reporter.entry, self.reporter.steps_left))

    @abstractmethod
    def apply(
        self, value: Value, into: BlockBuilder, x: int, defaults: Defaults, span: Span
    ) -> int:
        """Runs a value on tensor `x` of a block, and returns the result's number."""

    def check_kept(self, before: Span, step: Value, into: BlockBuilder, x: int, span: Span) -> None:
        """Refuses a step that starts from a label, and so loses `x`, which `before` gave."""
        labels = _resumed(step)
        if not labels or into.shapes[x] is UNKNOWN:
            return
        if {*into.members(x)} <= {into.borrow(t.owner, t.number, t.label) for t in labels}:
            return
        name, lost = labels[0].label or "input", " ".join(before.text.split())[:40]
        hint = f"to go on from `{name}`, start a line with it"
        if name.isidentifier() and name != "input":
            hint = f"to run its layers again, declare them as `shared {name} = …`; {hint}"
        message = f"`{name}` stands for its tensor, so here it throws away the result of `{lost}`"
        self.reporter.refuse_or_tolerate(Fault(message, hint, span))

    def record(self, span: Span, into: BlockBuilder, x: int) -> None:
        if self.line_shapes is not None and into.shapes[x] is not UNKNOWN:
            self.line_shapes.setdefault(span, {})[into.shapes[x]] = None

    def nest(
        self,
        kind: BlockKind,
        name: str,
        role: Role,
        into: BlockBuilder,
        x: int,
        span: Span,
        fill: Callable[[BlockBuilder], int],
    ) -> int:
        """Adds what `fill` builds as one node. Without a role, it is numbered like a layer."""
        inner = into.child(x)
        block = inner.finish(kind, name, fill(inner))
        self.reporter.work(3 + len(block.outputs) // 4)
        return into.add_block(block, tuple(inner.inputs.values()), span, role and name, role)


def _resumed(step: Value) -> list[Tensor]:
    """The labels from which a step goes on, if it reads nothing else."""
    while type(step) is Chain:
        step = next((value for value, _ in step.steps if value is not IDENTITY.bare), None)
    if type(step) is tuple:
        items = list(map(_resumed, step))
        return [label for labels in items for label in labels] if all(items) else []
    return [step] if type(step) is Tensor else []


class Frame:
    """Where a body has got to. `x` is the running tensor, in the block `into`."""

    def __init__(
        self, runner: Context, into: BlockBuilder, x: int, scope: Scope, defaults: Defaults
    ) -> None:
        self.runner, self.evaluator, self.reporter = runner, runner.evaluator, runner.reporter
        self.into, self.x, self.scope, self.defaults = into, x, scope, defaults

    def check_label(self, label: tree.Name) -> None:
        if label.text == "input":
            raise Fault("`input` is the tensor that enters", "choose another label", label.span)
        self.check_new(label)
        for scope in self.scope.outwards():
            if type(scope) is SharedScope or "input" in scope.names:
                break  # From the parameters outwards, a label may hide a name.
            if is_label(scope.names.get(label.text)):
                self.check_new(label, scope)

    def check_new(self, name: tree.Name, scope: Scope | None = None) -> None:
        earlier = (scope or self.scope).names.get(name.text, POISON)
        if earlier is not POISON:
            what = "the label" if is_label(earlier) else "the name"
            raise Fault(f"{what} `{name.text}` is given twice", "rename one of them", name.span)

    def let_value(self, node: tree.Let, scope: Scope) -> Value:
        if node.parameters is None:
            value = self.evaluator.value(node.value, scope, self.defaults)
            if self.into.ports.takes:  # Its class is its caller's, where the name means nothing.
                return value
            return named(self.into.derivation, node.name.text, value)
        home = Scope(scope.frozen())
        home.names[node.name.text] = function = Written(node, home).bare
        return function

    def passes(self, node: tree.For, scope: Scope) -> Iterator[tuple[str, Scope]]:
        """Each with the number for its labels. A loop over a loop's labels keeps their numbers."""
        what = "what follows `in`"
        values = self.evaluator.typed("list", what, node.values, scope, self.defaults)
        kept = [value.suffix if type(value) is Tensor else "" for value in values]
        if not all(kept) or len(set(kept)) < len(kept):
            kept = [str(number) for number in range(1, len(values) + 1)]
        for suffix, value in zip(kept, values, strict=True):
            self.reporter.work()
            yield suffix, Scope(Scope(scope, {node.variable.text: value}))
