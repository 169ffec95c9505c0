"""Rules that give each block of the enclosed stages a value of its own."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial, reduce
from typing import TypeAlias

from archdsl import limits
from archdsl.diagnostics import Fault, Span
from archdsl.elaborate.arithmetic import round_half_up
from archdsl.elaborate.built_in import NONE
from archdsl.elaborate.context import Frame
from archdsl.elaborate.deriving import binary, named, pinned
from archdsl.elaborate.describing import describe, expect
from archdsl.elaborate.reporting import origins
from archdsl.elaborate.values import (
    NUMBERS,
    POISON,
    Bound,
    Poisoned,
    Scope,
    Value,
    plain,
)
from archdsl.ir.builder import UNKNOWN, too_many_layers
from archdsl.ir.derivation import Derived
from archdsl.syntax import tree


class Schedule:
    """A rule at work on the `total` blocks that it encloses. `widen` also has a `start`."""

    def __init__(self, rule: Bound, name: str, total: Value, start: Value, span: Span) -> None:
        self.rule, self.name, self.total, self.start, self.span = rule, name, total, start, span
        self.done = 0
        self.before: Value = 0
        """How many blocks the earlier stages have."""
        self._table: Derived | None = None
        arguments = {name: plain(value) for name, value in rule.arguments.items()}
        self._plain = Bound(rule.callee, arguments, rule.defaults)
        wanted = ("k", "n") if start is None else ("start", "k", "n")
        free = [name for name in rule.callee.parameters if name not in rule.arguments]
        self._names = free[: len(wanted)]
        needed = [name for name in free if name in rule.callee.required]
        if len(free) < len(wanted) or len(needed) > len(wanted):
            raise Fault(
                f"a rule must have {len(wanted)} parameters left, for ({', '.join(wanted)}), "
                f"but `{rule.callee.name}` has ({', '.join(free)})",
                "give it its own arguments first, as in `additive(48)` or `ramp(0.1)`",
                span,
            )

    def next(self, run: Frame, index: Derived | int) -> Value:
        """The value for the block at this index of the present stage."""
        self.done += 1
        derivation = run.into.derivation
        if self.done == 1:
            self._table = self._tabulate(run)
        if self._table is None:
            place = pinned(derivation, plus(run, self.before, index)) + 1
            return self._result(run, self.rule, self.start, place, self.total)
        if self.done == 1:
            value = self._table.value
        else:
            value = plain(
                self._result(run, self._plain, plain(self.start), self.done, plain(self.total))
            )
        return derivation.derive(value, "item", self._table, plus(run, self.before, index))

    def _tabulate(self, run: Frame) -> Derived | None:
        """The results for all blocks as one expression, unless the rule makes a decision."""
        derivation = run.into.derivation
        noted = len(derivation.entries)
        place = derivation.derive(1, "place")
        first = self._result(run, self.rule, self.start, place, self.total)
        table = None
        if type(plain(first)) in NUMBERS:
            table = derivation.derive(plain(first), "table", self.name, first, self.total)
        if type(table) is Derived and len(derivation.entries) == noted:
            return table
        del derivation.entries[noted:]
        return None

    def _result(self, run: Frame, rule: Bound, start: Value, place: Value, total: Value) -> Value:
        values = (start, place, total)[self.start is None :]
        called = rule.rebound(dict(zip(self._names, values, strict=True)), run.defaults)
        value = run.evaluator.settle(called, self.span, inline=True)
        if self.start is None:
            return value
        width = round_half_up(plain(expect(value, "number", "the result of a widening rule")))
        if width < 1:
            raise Fault(
                f"this rule takes the {plain(start)} channels that enter to {describe(width)} "
                f"at block {self.done} of {plain(total)}",
                span=self.span,
            )
        return (
            run.into.derivation.derive(width, "round", value) if type(value) is Derived else width
        )


Schedules: TypeAlias = Mapping[str, Schedule]
"""The rule in force for each parameter."""


def scheduled(run: Frame, node: tree.Schedule, schedules: Schedules) -> Schedules:
    """The rules in force in the body of a `widen` or `schedule`."""
    name = node.parameter.text if node.parameter else "width"
    if name in schedules:
        raise Fault(
            f"`{name}` already follows the rule of an enclosing statement", span=node.rule.span
        )
    rule = run.evaluator.step(node.rule, run.scope, run.defaults)
    if type(rule) is Bound and rule.callee is NONE:
        return schedules
    if type(rule) is not Bound or rule.callee.noun != "function":
        example = "ramp(0.1)" if node.parameter else "additive(48)"
        raise Fault(
            f"a rule such as `{example}` is needed here, but this is {describe(rule)}",
            span=node.rule.span,
        )
    shape = run.into.shapes[run.x]
    if shape is UNKNOWN:
        raise Poisoned
    for braces in (n.body for n in tree.walk(node.body) if isinstance(n, tree.Call) and n.body):
        if hidden := next((n for n in tree.walk(braces) if isinstance(n, tree.Stage)), None):
            raise Fault(
                "a rule cannot reach a stage inside a body that is passed to a block",
                "move the stage out of the braces, or the rule into them",
                hidden.label.span,
            )
    total = _count(run, node.body, Scope(run.scope))
    if not plain(total):
        raise Fault("there is no stage in here for the rule to act on", span=node.rule.span)
    start = None if node.parameter else run.into.axis(run.x, shape.channel_dim - 1)
    total = named(run.into.derivation, "total", total, "count")
    return {**schedules, name: Schedule(rule, name, total, start, node.rule.span)}


def plus(run: Frame, a: Value, b: Value) -> Value:
    if type(a) is int and not a:
        return b
    return a if type(b) is int and not b else binary(run.into.derivation, "+", a, b)


def repeats_of(run: Frame, node: tree.Stage, scope: Scope) -> Value:
    what = f"the count of stage `{node.label.text}`"
    count = run.evaluator.typed("whole", what, node.repeats, scope, run.defaults)
    if plain(count) < 1:
        raise Fault(
            f"{what} must be at least 1, but is {describe(count)}",
            "put the stage inside an `if` to leave it out",
            node.repeats.span,
            origins((node.repeats, scope)),
        )
    if plain(count) > limits.LAYERS:
        raise too_many_layers(node.repeats.span)
    return count


def _count(run: Frame, body: tree.Body, scope: Scope) -> Value:
    """The blocks of the stages in a body, counted without building any."""
    total: Value = 0
    for node in body.statements:
        run.reporter.work()
        try:
            total = plus(run, total, _count_statement(run, node, scope))
        except Poisoned:
            if any(isinstance(inner, tree.Stage) for inner in tree.walk(node)):
                if run.reporter.diagnostics:
                    raise
                raise Fault(
                    "the blocks under a rule are counted first, so their number cannot depend "
                    "on a label given under it",
                    span=node.span,
                ) from None
            poison(node, scope)
        if isinstance(node, tree.Line | tree.Stage | tree.Input) and node.label:
            scope.names[node.label.text] = POISON
        elif isinstance(node, tree.Shared):
            scope.names[node.name.text] = POISON
    return total


def _count_statement(run: Frame, node: tree.Statement, scope: Scope) -> Value:
    match node:
        case tree.Stage():
            return repeats_of(run, node, scope)
        case tree.Schedule():
            return _count(run, node.body, scope)
        case tree.Let():
            scope.names[node.name.text] = run.let_value(node, scope)
            scope.sites[node.name.text] = (node.value, scope)
        case tree.If():
            holds = run.evaluator.holds(node.condition, scope, run.defaults)
            if chosen := node.then if holds else node.otherwise:
                return _count(run, chosen, scope)
        case tree.For():
            counts = [_count(run, node.body, inner) for _, inner in run.passes(node, scope)]
            return reduce(partial(plus, run), counts, 0)
    return 0


def poison(node: tree.Statement, scope: Scope) -> None:
    """Marks the names that a failed statement would have given, so that their uses stay quiet."""
    nodes = tree.walk(node) if isinstance(node, tree.If | tree.Schedule) else [node]
    for inner in nodes:
        if isinstance(inner, tree.Line | tree.Stage | tree.Input | tree.Let | tree.Shared) and (
            name := tree.declared_name(inner)
        ):
            scope.names.setdefault(name.text, POISON)
