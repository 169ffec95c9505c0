"""Runs the statements of a body, top to bottom, going on after an error where that is sound."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from archdsl.diagnostics import Fault, LimitFault, Span
from archdsl.elaborate import stages
from archdsl.elaborate.binding import check_replacement, name_arguments, replaceable
from archdsl.elaborate.built_in import IDENTITY
from archdsl.elaborate.context import Context, Frame
from archdsl.elaborate.describing import describe
from archdsl.elaborate.interface import Interface
from archdsl.elaborate.reporting import origins
from archdsl.elaborate.schedules import Schedules, poison, scheduled
from archdsl.elaborate.values import (
    LISTED,
    Bound,
    Chain,
    Defaults,
    Poisoned,
    Scope,
    Shared,
    Tensor,
    is_label,
    is_step,
    labelled,
)
from archdsl.ir.builder import BlockBuilder
from archdsl.ir.graph import BlockKind
from archdsl.syntax import tree


class BodyRun(Frame):
    """One run of a body."""

    def __init__(
        self, runner: Context, into: BlockBuilder, x: int, scope: Scope, defaults: Defaults
    ) -> None:
        super().__init__(runner, into, x, scope, defaults)
        self._schedules: Schedules = {}
        self.interface: Interface | None = None
        self._suffix = ""
        self._around_loops: list[Scope] = []
        self._refused = False

    @property
    def result(self) -> int:
        if self.interface and self.interface.result is not None and not self._refused:
            return self.interface.result
        return self.x

    def statements(self, body: tree.Body) -> int:
        before = self.runner.replacements
        self.each(body)
        self.runner.replacements = before
        return self.x

    def each(self, body: tree.Body) -> None:
        """Runs statements in the present scope."""
        reporter = self.reporter
        for node in body.statements:
            if self._refused:
                break
            depth = len(reporter.trace)
            try:
                reporter.work()
                _RULES[type(node)](self, node)
            except (Fault, Poisoned) as error:
                self._recover(error, node.span, depth)
                poison(node, self.scope)
                if type(node) is not tree.Let and type(node) is not tree.Shared:
                    self.x = self.into.tensor()

    def _recover(self, error: Fault | Poisoned, span: Span, depth: int) -> None:
        """Reports an error that was caught where the trace was `depth` long."""
        if isinstance(error, LimitFault):
            raise error.at(span) from None
        if isinstance(error, Fault):
            self.reporter.report(error.at(span), depth)
        else:
            del self.reporter.trace[depth:]

    def _chain(self, chain: tree.Expression, into: BlockBuilder, x: int) -> int:
        """Runs a statement's chain step by step, so that each step can have its own error."""
        runner, scope, defaults, depth = (
            self.runner,
            self.scope,
            self.defaults,
            len(self.reporter.trace),
        )
        before = None
        for step in chain.steps if type(chain) is tree.Chain else (chain,):
            try:
                self.reporter.steps_left -= 1  # `apply` checks the limit.
                value = self.evaluator.step(step, scope, defaults)
                if before is not None and type(value) is not Bound:
                    runner.check_kept(before, value, into, x, step.span)
                before = before if value is IDENTITY.bare else step.span
                x = runner.apply(value, into, x, defaults, step.span)
            except (Fault, Poisoned) as error:
                self._recover(error, step.span, depth)
                x = into.tensor()
            if runner.line_shapes is not None:
                runner.record(step.span, into, x)
        return x

    def _run(self, node: tree.Line) -> None:
        self.need_input(node.span)
        if node.label is None:
            self.x = self._chain(node.chain, self.into, self.x)
        else:

            def fill(inner: BlockBuilder) -> int:
                assert node.label
                self.reporter.enter("in `{}`", (node.label.text,), node.label.span)
                result = self._chain(node.chain, inner, 0)
                self.reporter.trace.pop()
                return result

            self._labelled("group", node.label, node.span, fill)
        self.runner.record(node.span, self.into, self.x)

    def _stage(self, node: tree.Stage) -> None:
        self.need_input(node.span)
        fill = partial(stages.fill_stage, self, node, self._schedules)
        self._labelled("stage", node.label, node.span, fill)
        self.runner.record(node.span, self.into, self.x)

    def _schedule(self, node: tree.Schedule) -> None:
        self.need_input(node.span)
        before, self._schedules = self._schedules, scheduled(self, node, self._schedules)
        self.each(node.body)
        self._schedules = before

    def _labelled(
        self, kind: BlockKind, label: tree.Name, span: Span, fill: Callable[[BlockBuilder], int]
    ) -> None:
        self.check_label(label)
        name = self._numbered(label.text)
        self.x = self.runner.nest(kind, name, "label", self.into, self.x, span, fill)
        name = self.into.nodes[-1].name
        self.scope.names[label.text] = listed = labelled(self.into, self.x, name)
        if self._around_loops:
            if type(listed) is Tensor:
                listed = Tensor(self.into, self.x, name, self._suffix)
            self._around_loops[0].names[label.text + LISTED].append(listed)

    def _numbered(self, name: str) -> str:
        """The name with the number of the pass, in a loop."""
        return name + "_" * (bool(self._suffix) and name[-1].isdigit()) + self._suffix

    def _shared(self, node: tree.Shared) -> None:
        self.check_label(node.name)
        value = self.evaluator.step(node.chain, self.scope, self.defaults)
        if is_label(value) or not is_step(value):
            hint = "write the layers themselves, as in `shared head = conv(64, 3) -> relu`"
            message = f"a layer, block or chain can be shared, but this is {describe(value)}"
            raise Fault(message, hint, node.chain.span)
        chain = Chain(((value, node.chain.span),), self.defaults)
        weights = self.into.own(self._numbered(node.name.text))
        self.scope.names[node.name.text] = Shared(weights, chain, self.runner.replacements)

    def need_input(self, span: Span) -> None:
        if self.interface:
            self.interface.require_input(span)

    def _default(self, node: tree.Default) -> None:
        base = self.evaluator.callee(node.target, self.scope, self.defaults)
        if base.callee.noun == "function":
            raise Fault(
                f"`default` is for layers and blocks, but `{base.callee.name}` is a function"
            )
        for keyword, value in node.arguments:
            if keyword is None:
                hint = "as in `default conv(kernel = 3)`"
                raise Fault("`default` takes named arguments", hint, value.span)
        arguments, _ = name_arguments(
            self.evaluator, base, node.arguments, self.scope, self.defaults
        )
        self.defaults = self.defaults.changed(base.callee, arguments)
        # A passed call carries the defaults of the place where it was written; change those too.
        name = node.target.text
        if base.defaults is not None and self.scope.names.get(name, base) is base:
            changed = base.defaults.changed(base.callee, arguments)
            self.scope.names[name] = Bound(base.callee, base.arguments, changed, base.sites)

    def _replace(self, node: tree.Replace) -> None:
        target = self.evaluator.callee(node.target, self.scope, self.defaults).callee
        if target is not replaceable(target.name):
            raise Fault(
                f"only an activation or a norm can be replaced, and `{target.name}` is neither",
                "give the block or network a parameter for it",
                node.target.span,
            )
        value = self.evaluator.step(node.replacement, self.scope, self.defaults)
        earlier = len(self.runner.replacements)
        self.runner.replacements += ((target, check_replacement(target, value), earlier),)

    def _let(self, node: tree.Let) -> None:
        self.check_new(node.name)
        if any(node.name.text in scope.sites for scope in self._around_loops):
            raise Fault(
                f"`{node.name.text}` is a constant, and a loop cannot change it",
                "work the value out from the loop's variable, under another name",
                node.name.span,
            )
        self.scope.names[node.name.text] = self.let_value(node, self.scope)
        self.scope.sites[node.name.text] = (node.value, self.scope)

    def _require(self, node: tree.Require) -> None:
        flag = self.evaluator.flag(node.condition, self.scope, self.defaults)
        if not self.evaluator.decide(flag, node.message):
            self._refused = True
            notes = origins((node.condition, self.scope))
            raise Fault(node.message, span=node.condition.span, notes=notes)

    def _if(self, node: tree.If) -> None:
        holds = self.evaluator.holds(node.condition, self.scope, self.defaults)
        if chosen := node.then if holds else node.otherwise:
            self.each(chosen)

    def _for(self, node: tree.For) -> None:
        scope, defaults, suffix = self.scope, self.defaults, self._suffix
        if not self._around_loops:
            for label in tree.labels_in(node.body):
                scope.names.setdefault(label + LISTED, [])
        self._around_loops.append(scope)
        try:
            for number, (own, self.scope) in enumerate(self.passes(node, scope), 1):  # noqa: B020
                self._suffix = f"{suffix}_{own}" if suffix else own
                self.reporter.enter("in pass {} of the loop", (number,), node.variable.span)
                self.statements(node.body)
                self.reporter.trace.pop()
                self.defaults = defaults
        finally:
            self._around_loops.pop()
            self.scope, self.defaults, self._suffix = scope, defaults, suffix

    def _network_interface(self, word: str) -> Interface:
        if self.interface is None:
            hint = "a block runs on the tensor before it, and gives its last tensor"
            raise Fault(f"an `{word}` line belongs directly in a network", hint)
        return self.interface

    def _input(self, node: tree.Input) -> None:
        interface = self._network_interface("input")
        if node.label:
            self.need_input(node.span)
        interface.declare_input(self, node)

    def _output(self, node: tree.Output) -> None:
        self._network_interface("output").declare_outputs(self, node)


_RULES: dict[type, Callable[[BodyRun, Any], None]] = {
    tree.Line: BodyRun._run,
    tree.Stage: BodyRun._stage,
    tree.Schedule: BodyRun._schedule,
    tree.Default: BodyRun._default,
    tree.Replace: BodyRun._replace,
    tree.Let: BodyRun._let,
    tree.Shared: BodyRun._shared,
    tree.Require: BodyRun._require,
    tree.If: BodyRun._if,
    tree.For: BodyRun._for,
    tree.Input: BodyRun._input,
    tree.Output: BodyRun._output,
}
