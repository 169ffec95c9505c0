"""Stages: one unit, repeated."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from archdsl.diagnostics import Fault
from archdsl.elaborate.context import Frame
from archdsl.elaborate.deriving import named, pinned
from archdsl.elaborate.describing import describe
from archdsl.elaborate.schedules import Schedules, plus, repeats_of
from archdsl.elaborate.values import (
    RUNNABLE,
    Bound,
    Primitive,
    Value,
    is_label,
    plain,
)
from archdsl.ir.builder import UNKNOWN, BlockBuilder
from archdsl.ir.derivation import Derived, Expression, Staged, Unit
from archdsl.ir.shapes import is_unit, over, show_folded
from archdsl.syntax import tree

_PLACE = "in stage `{}`, block {} of {}"


def fill_stage(run: Frame, node: tree.Stage, schedules: Schedules, stage: BlockBuilder) -> int:
    """Adds a stage's units to its block, and returns the last one's result."""
    repeats = repeats_of(run, node, run.scope)
    count: int = plain(repeats)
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
    fill = _on_streams if stage.bundles else _on_tensor
    x = fill(run, node, unit, repeats, schedules, stage)
    for schedule in schedules.values():
        before = plus(run, schedule.before, repeats)
        schedule.before = named(stage.derivation, "before", before, "count")
    return x


def _add_unit(
    run: Frame,
    node: tree.Stage,
    unit: Value,
    index: int,
    stage: BlockBuilder,
    x: int,
    fill: Callable[[BlockBuilder], int],
) -> int:
    span = node.unit.span
    y = run.runner.nest("group", str(index), "unit", stage, x, span, fill)
    stride = over(stage.strides[y], stage.strides[x])
    if not is_unit(stride) and _hides_stride(unit, index):
        raise Fault(
            f"this unit has a stride of {show_folded(stride)} inside, "
            "which a stage cannot give to its first block only",
            "the whole chain is repeated; give the strided step a line of its own, "
            "or make a block with a `stride` parameter",
            span,
        )
    if y in stage.bundles and not stage.ports.takes:
        raise Fault(
            "this unit makes streams of one tensor, but a stage gives streams only if it gets them",
            "make the streams on the line before, or repeat it with `for`",
            span,
        )
    return y


def _on_streams(
    run: Frame,
    node: tree.Stage,
    unit: Value,
    repeats: Value,
    schedules: Schedules,
    stage: BlockBuilder,
) -> int:
    """Each unit is worked out by itself, as in a loop."""

    def fill(value: Value, inner: BlockBuilder) -> int:
        return run.runner.apply(value, inner, 0, run.defaults, node.unit.span)

    x, count = 0, pinned(stage.derivation, repeats)
    for index in range(count):
        run.reporter.allow_for_stage_block()
        run.reporter.enter(_PLACE, (node.label.text, index + 1, count), node.unit.span)
        value = _numbered(run, unit, index, schedules)
        x = _add_unit(run, node, unit, index, stage, x, partial(fill, value))
        run.reporter.trace.pop()
        if stage.shapes[x] is UNKNOWN:
            break
    return x


def _on_tensor(
    run: Frame,
    node: tree.Stage,
    unit: Value,
    repeats: Value,
    schedules: Schedules,
    stage: BlockBuilder,
) -> int:
    """The derivation keeps the units apart, so that formulas can state any number of them."""
    runner, span, x, count = run.runner, node.unit.span, 0, plain(repeats)
    derivation, reporter = stage.derivation, run.reporter
    around, start, units = derivation.entries, derivation.marks, list[Unit]()
    place, same = Expression("index", (start,)), False
    varies = bool(schedules) or (type(unit) is Bound and "index" in unit.callee.parameters)

    def fill(value: Value, inner: BlockBuilder) -> int:
        inner.marks[0] = start
        result = runner.apply(value, inner, 0, run.defaults, span)
        units.append(Unit(derivation.entries, inner.marks[result]))
        return result

    try:
        for index in range(count):
            reporter.allow_for_stage_block()
            if same:  # The last unit gave the shape that it got, so all the rest are its like.
                reporter.work(4)
                x = stage.repeat(str(index))
                units.append(units[-1])
                continue
            reporter.enter(_PLACE, (node.label.text, index + 1, count), span)
            derivation.entries, derivation.marks = [], start + 1
            value = _numbered(run, unit, Derived(index, place, derivation.level), schedules)
            entry, x = x, _add_unit(run, node, unit, index, stage, x, partial(fill, value))
            reporter.trace.pop()
            if stage.shapes[x] is UNKNOWN:
                break
            if (
                index
                and not (varies or stage.borrows)
                and is_unit(over(stage.strides[x], stage.strides[entry]))
            ):
                same = stage.shapes[x] == stage.shapes[entry]
    finally:
        derivation.entries, derivation.marks = around, start
    resets = (
        type(unit) is Bound and "stride" in unit.callee.parameters and "stride" not in schedules
    )
    staged = Staged(derivation.express(repeats), stage.marks[0], units, not stage.borrows, resets)
    stage.marks[x] = derivation.record(staged, 1)
    return x


def _check_unit(unit: Value, node: tree.Stage, schedules: Schedules) -> None:
    if is_label(unit):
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


def _numbered(run: Frame, unit: Value, index: Derived | int, schedules: Schedules) -> Value:
    """The unit with the arguments that depend on its place in the stage."""
    if type(unit) is not Bound:
        return unit
    arguments = {name: schedule.next(run, index) for name, schedule in schedules.items()}
    if plain(index) and "stride" in unit.callee.parameters:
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
