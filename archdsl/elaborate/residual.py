"""`residual`: a body, its shortcut and their sum."""

from __future__ import annotations

from archdsl.diagnostics import Fault, LimitFault, Note, Span, listed
from archdsl.elaborate.built_in import BUILT_IN, IDENTITY, NONE
from archdsl.elaborate.context import Context
from archdsl.elaborate.deriving import binary
from archdsl.elaborate.program import library
from archdsl.elaborate.values import Arguments, Bound, Defaults, Poisoned, Tensor, Value, Written
from archdsl.files import LIBRARY
from archdsl.ir.builder import UNKNOWN, BlockBuilder
from archdsl.ir.ops.merges import Add
from archdsl.ir.shapes import (
    MisalignedFault,
    Shape,
    Stride,
    Tokens,
    is_unit,
    over,
    show,
    show_folded,
)

_ADD = Add()
_HANDED = ("channels", "stride")


def residual(
    runner: Context,
    arguments: Arguments,
    bound: Bound,
    into: BlockBuilder,
    x: int,
    defaults: Defaults,
    span: Span,
) -> int:
    y = runner.apply(arguments["body"], into, x, defaults, span)
    shortcut = arguments.get("shortcut", IDENTITY.bare)
    callee = shortcut.callee if type(shortcut) is Bound else None
    if callee is NONE or into.shapes[x] is UNKNOWN or into.shapes[y] is UNKNOWN:
        return y
    if x in into.bundles or y in into.bundles:
        hint = "for one on every stream, write `each { residual { … } }`"
        raise Fault("`residual` adds two tensors, and here gets streams", hint)
    shape, stride = into.shapes[y], over(into.strides[y], into.strides[x])
    place = bound.sites["shortcut"][0].span if "shortcut" in bound.sites else span

    if type(shortcut) is Tensor and shortcut.label in library(LIBRARY).names:
        message = f"`{shortcut.label}` is both a label and a block of the library"
        raise Fault(message, "give the label another name", place)
    if isinstance(callee, Written) and callee.parameters[:2] == _HANDED:
        _require_downsampled_map(callee, into.shapes[x], shape, stride)

    handed = _handed(shortcut, into, x, y, defaults)

    def fill(inner: BlockBuilder) -> int:
        return runner.apply(handed, inner, 0, defaults, place)

    skip = runner.nest("group", "shortcut", "shortcut", into, x, place, fill)
    if into.shapes[skip] is UNKNOWN:
        return y
    if into.shapes[skip].matches(shape) and (callee is not IDENTITY or is_unit(stride)):
        if callee is IDENTITY:
            for side in into.stride(y, x):
                runner.evaluator.decide(binary(into.derivation, "==", side, 1))
        return into.add_layer(_ADD, (y, skip), span)[0]

    fits = [f"`{name}`" for name in _working_shortcuts(runner, into.shapes[x], shape, stride)]
    strided = "" if is_unit(stride) else f" with stride {show_folded(stride)}"
    name = f" `{callee.name}`" if callee else ""
    fault = (Fault if fits or shape.positions == into.shapes[skip].positions else MisalignedFault)(
        f"the body of this residual gives {show(shape)}{strided}, "
        f"but its shortcut{name} gives {show(into.shapes[skip])}",
        f"these shortcuts would work: {listed(fits)}" if fits else _advice(into.shapes[x], shape),
        span,
        [Note(f"the residual's input is {show(into.shapes[x])}")],
    )
    # The body's shape is what the writer meant, so checking goes on from it.
    runner.reporter.report(fault, len(runner.reporter.trace))
    return y


def _advice(entry: Shape, shape: Shape) -> str:
    if not (isinstance(entry, Tokens) and isinstance(shape, Tokens)):
        return "no shortcut of the library gives this shape; check the padding in the body"
    if entry.positions != shape.positions:
        return "move what adds, drops or regroups tokens out of the residual"
    ours, theirs = (f"linear({each.channels})" for each in (entry, shape))
    return f"end the body with `{ours}`, or give it `shortcut = {theirs}`"


def _require_downsampled_map(shortcut: Written, entry: Shape, shape: Shape, stride: Stride) -> None:
    """The library's shortcuts are for maps that keep their size or shrink."""
    if shortcut.scope.parent is not BUILT_IN or (shape.matches(entry) and is_unit(stride)):
        return
    if not (entry.sides and shape.sides) or any(type(step) is not int for step in stride):
        raise Fault(
            f"the shortcut `{shortcut.name}` cannot take {show(entry)} to {show(shape)}",
            "give the shortcut as a chain, such as `linear(64)` or `upsample(2) -> conv(64, 1)`",
        )


def _handed(shortcut: Value, into: BlockBuilder, x: int, y: int, defaults: Defaults) -> Value:
    """The shortcut with the channels of `y`, and the stride from `x` to `y`."""
    if type(shortcut) is not Bound or type(shortcut.callee) is not Written:
        return shortcut
    sides = into.stride(y, x, fold=True)
    values = (into.axis(y, into.shapes[y].channel_dim - 1), sides[0] if len(sides) == 1 else sides)
    arguments = {
        name: value
        for name, value in zip(_HANDED, values, strict=True)
        if name in shortcut.callee.parameters and name not in shortcut.arguments
    }
    return shortcut.rebound(arguments, defaults) if arguments else shortcut


def _working_shortcuts(runner: Context, entry: Shape, shape: Shape, stride: Stride) -> list[str]:
    """The library's shortcuts that take `entry` to `shape`, found by trying each."""
    names, known = [], library(LIBRARY).names
    for name in known:
        value = known[name]
        callee = value.callee if type(value) is Bound else None
        if isinstance(callee, Written) and callee.parameters[:2] == _HANDED:
            trial = runner.trial()
            defaults, builder = trial.evaluator.no_defaults, BlockBuilder(entry)
            trial.evaluator.derivation = builder.derivation
            try:
                handed = _handed(value, builder, 0, builder.tensor(shape, stride), defaults)
                result = trial.apply(handed, builder, 0, defaults, callee.syntax.span)
            except LimitFault:
                raise
            except (Fault, Poisoned):
                continue
            finally:
                runner.reporter.steps_left = trial.reporter.steps_left
            if builder.shapes[result] == shape:
                names.append(name)
    return sorted(names)
