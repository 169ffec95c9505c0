"""Stages, and the schedules that give each of their blocks a value of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from archdsl import limits
from archdsl.diagnostics import Fault, Span
from archdsl.elaborate.arithmetic import round_half_up
from archdsl.elaborate.built_in import NONE
from archdsl.elaborate.context import Frame
from archdsl.elaborate.describing import describe, expect
from archdsl.elaborate.reporting import origins
from archdsl.elaborate.values import (
    POISON,
    RUNNABLE,
    Bound,
    Poisoned,
    Primitive,
    Scope,
    Tensor,
    Value,
)
from archdsl.ir.builder import UNKNOWN, BlockBuilder, too_many_layers
from archdsl.ir.shapes import is_unit, over, show_folded
from archdsl.syntax import tree


class Schedule:
    """A rule at work on the `total` blocks that it encloses. `widen` also has a `start`."""

    def __init__(self, rule: Bound, total: int, start: int | None, span: Span) -> None:
        self.rule, self.total, self.start, self.span = rule, total, start, span
        self.done = 0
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

    def next(self, run: Frame) -> Value:
        self.done += 1
        values = (self.start, self.done, self.total)[self.start is None :]
        called = self.rule.rebound(dict(zip(self._names, values, strict=True)), run.defaults)
        value = run.evaluator.settle(called, self.span)
        if self.start is None:
            return value
        width = round_half_up(expect(value, "number", "the result of a widening rule"))
        if width < 1:
            raise Fault(
                f"this rule takes the {self.start} channels that enter to {describe(width)} "
                f"at block {self.done} of {self.total}",
                span=self.span,
            )
        return width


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
    if not total:
        raise Fault("there is no stage in here for the rule to act on", span=node.rule.span)
    start = None if node.parameter else shape.channels
    return {**schedules, name: Schedule(rule, total, start, node.rule.span)}


def _repeats(run: Frame, node: tree.Stage, scope: Scope) -> int:
    what = f"the count of stage `{node.label.text}`"
    count: int = run.evaluator.typed("whole", what, node.repeats, scope, run.defaults)
    if count < 1:
        raise Fault(
            f"{what} must be at least 1, but is {describe(count)}",
            "put the stage inside an `if` to leave it out",
            node.repeats.span,
            origins((node.repeats, scope)),
        )
    if count > limits.LAYERS:
        raise too_many_layers(node.repeats.span)
    return count


def _count(run: Frame, body: tree.Body, scope: Scope) -> int:
    """The blocks of the stages in a body, counted without building any."""
    total = 0
    for node in body.statements:
        run.reporter.work()
        try:
            total += _count_statement(run, node, scope)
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
    return total


def _count_statement(run: Frame, node: tree.Statement, scope: Scope) -> int:
    match node:
        case tree.Stage():
            return _repeats(run, node, scope)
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
            return sum(_count(run, node.body, inner) for inner in run.passes(node, scope))
    return 0


def poison(node: tree.Statement, scope: Scope) -> None:
    """Marks the names that a failed statement would have given, so that their uses stay quiet."""
    nodes = tree.walk(node) if isinstance(node, tree.If | tree.Schedule) else [node]
    for inner in nodes:
        if isinstance(inner, tree.Line | tree.Stage | tree.Input | tree.Let) and (
            name := tree.declared_name(inner)
        ):
            scope.names.setdefault(name.text, POISON)


def fill_stage(run: Frame, node: tree.Stage, schedules: Schedules, stage: BlockBuilder) -> int:
    """Adds a stage's units to its block, and returns the last one's result."""
    count = _repeats(run, node, run.scope)
    unit = run.evaluator.step(node.unit, run.scope, run.defaults)
    _check_unit(unit, node, schedules)
    if (
        count > 1
        and _strides_unasked(unit)
        and "stride" not in run.defaults.table.get(unit.callee, {})
    ):
        raise Fault(
            f"`{unit.callee.name}` strides by its kernel, but a stage gives later blocks stride 1",
            "write the `stride` to say that you mean this, or repeat it with `for`",
            node.unit.span,
        )
    runner, span, x = run.runner, node.unit.span, 0
    for index in range(count):
        run.reporter.enter(
            "in stage `{}`, block {} of {}", (node.label.text, index + 1, count), span
        )
        run.reporter.allow_for_stage_block()
        value = _numbered(run, unit, index, schedules)

        def fill(inner: BlockBuilder, value: Value = value) -> int:
            return runner.apply(value, inner, 0, run.defaults, span)

        entry, x = x, runner.nest("group", str(index), "unit", stage, x, span, fill)
        stride = over(stage.strides[x], stage.strides[entry])
        if not is_unit(stride) and _hides_stride(unit, index):
            raise Fault(
                f"this unit has a stride of {show_folded(stride)} inside, "
                "which a stage cannot give to its first block only",
                "the whole chain is repeated; give the strided step a line of its own, "
                "or make a block with a `stride` parameter",
                span,
            )
        run.reporter.trace.pop()
        if stage.shapes[x] is UNKNOWN:
            break
    return x


def _check_unit(unit: Value, node: tree.Stage, schedules: Schedules) -> None:
    if type(unit) is Tensor:
        raise Fault("a stage repeats a block or a chain, not a label", span=node.unit.span)
    for name in schedules:
        if type(unit) is not Bound or name not in unit.callee.parameters:
            raise Fault(
                f"the enclosing rule sets `{name}`, but {describe(unit)} has no such parameter",
                f"use a block with a `{name}` parameter, or move the stage out",
                node.unit.span,
            )
        if name in unit.arguments:
            site = unit.sites.get(name)
            raise Fault(
                f"`{name}` is given here, but the enclosing rule sets it",
                "leave it out, or move the stage out",
                site[0].span if site else node.unit.span,
            )


def _numbered(run: Frame, unit: Value, index: int, schedules: Schedules) -> Value:
    """The unit with the arguments that depend on its place in the stage."""
    if type(unit) is not Bound:
        return unit
    arguments = {name: schedule.next(run) for name, schedule in schedules.items()}
    if index and "stride" in unit.callee.parameters:
        arguments.setdefault("stride", 1)
    if "index" in unit.callee.parameters and "index" not in unit.arguments:
        arguments.setdefault("index", index)
    return unit.rebound(arguments, run.defaults)


def _hides_stride(unit: Value, index: int) -> bool:
    """Whether a stride in this repeat came from a chain, where the stage could not reach it."""
    if type(unit) is not Bound:
        return True
    if "stride" in unit.callee.parameters and index == 0:
        return False
    passed = [
        item
        for value in unit.arguments.values()
        for item in (value if type(value) is tuple else [value])
    ]
    return any(
        "stride" in value.arguments or _strides_unasked(value) if type(value) is Bound else True
        for value in passed
        if type(value) in RUNNABLE
    )


def _strides_unasked(value: Value) -> bool:
    """Whether it is a layer whose stride, left unwritten, follows another option."""
    if (
        type(value) is not Bound
        or type(value.callee) is not Primitive
        or "stride" in value.arguments
    ):
        return False
    stride = value.callee.op.options.get("stride")
    return bool(stride and stride.follows in value.arguments)
