"""Capsule layers, told by what they make of trial values."""

from __future__ import annotations

from dataclasses import replace

import torch

from archdsl.backends.pytorch.library import capsules as library
from archdsl.capture import Value
from archdsl.importer.lift.arithmetic import POINTWISE
from archdsl.importer.lift.arranging import as_in_source
from archdsl.importer.lift.flow import MOVES, Source, name_of, words
from archdsl.importer.lift.formulas import are_close, formulas_for, trial
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.moves import numbers
from archdsl.importer.lift.views import View, flat, size_of
from archdsl.importer.listing import Stored
from archdsl.ir.ops import capsules as ops
from archdsl.ir.shapes import Capsules, Map, Vector

_LENGTHS = words("linalg_vector_norm norm sum square")
_ROUTES = POINTWISE | _LENGTHS | MOVES | words("einsum matmul softmax")


def _as_capsules(lifter: Lifter, value: Value) -> View:
    view = lifter.view(value)
    _, count, size = view.axes
    kinds = view.channels[: len(view.channels) - len(size)]
    if view.tensor.shape.sides[1:] and (kinds + size, kinds + flat(view.positions)) == (
        view.channels,
        count,
    ):
        tensor = lifter.move(ops.ToCapsules(size=size_of(size)), view)
        return replace(view, tensor=tensor, layout=(count, size))
    return as_in_source(lifter, view, Map)


@rule("mul div", priority=1)
def squash(lifter: Lifter, *_: object) -> View | None:
    flow, end = lifter.flow, lifter.call.outputs[0]
    for start, calls in (
        formulas_for(flow, end, POINTWISE | _LENGTHS) if len(end.shape) == 3 else ()
    ):
        if start.shape == end.shape and any(call.name in _LENGTHS for call in calls):
            x = trial(2, 3, 4)
            if are_close(flow.run(calls, {start: x}, end), library.squash(x)):
                return _routed(lifter) or _squashed(lifter, start)
    return None


def _squashed(lifter: Lifter, value: Value) -> View:
    view = _as_capsules(lifter, value)
    return view.on(lifter.emit(ops.Squash(), view.tensor))


def _routed(lifter: Lifter) -> View | None:
    """Whether this squash ends a round of routing, in the module call that made the votes."""
    flow, end = lifter.flow, lifter.call.outputs[0]
    starts, calls = flow.between(end, _ROUTES, lifter.call.scope)
    if sorted(map(flow.source, starts)) != [Source.WEIGHT, Source.INPUT]:
        return None
    weight, given = sorted(starts, key=flow.source)
    count, size = end.shape[1:]
    if len(given.shape) != 3 or weight.shape != (count, given.shape[1], size, given.shape[2]):
        return None
    rounds = 1 + sum(call.name == "softmax" for call in calls)
    with torch.device("meta"):
        layer = library.Routing(*given.shape[1:], count, size, rounds)
    x, votes = trial(*given.shape).float(), trial(*weight.shape).float() / 8
    layer.weight = torch.nn.Parameter(votes, requires_grad=False)
    if not are_close(flow.run(calls, {given: x, weight: votes}, end), layer(x), 1e-4):
        return None
    op, weights = (
        ops.Routing(count=count, size=size, iterations=rounds),
        {"weight": Stored(weight.name)},
    )
    return lifter.natural(lifter.emit(op, _as_capsules(lifter, given).tensor, weights=weights))


def _capsules_of(lifter: Lifter, value: object) -> View | None:
    view = lifter.views.get(value) if isinstance(value, Value) else None
    is_plain = view and type(view.tensor.shape) is Capsules and view.axes[1:] == view.layout
    return view if is_plain else None


@rule("linalg_vector_norm norm", priority=1)
def lengths(lifter: Lifter, input: Value, **given: object) -> View | None:
    view, order = _capsules_of(lifter, input), given.get("ord", given.get("p", 2))
    if (
        not view
        or order not in (2, "fro")
        or given.get("keepdim")
        or numbers(given.get("dim")) not in ([-1], [2])
    ):
        return None
    return lifter.natural(lifter.emit(ops.CapsuleLengths(), view.tensor))


@rule("scatter")
def one_hot_max(lifter: Lifter, input: Value, dim: int, index: Value, value: object) -> View | None:
    flow, zeros = lifter.flow, lifter.flow.constant(input)
    (start, *_), _ = flow.between(index, MOVES | {"long"})
    call = flow.maker.get(start)
    if not call or name_of(call) != "argmax" or zeros is None or bool(zeros.any()) or value != 1:
        return None
    axes = [dim, *numbers(call.args[1:], call.kwargs.get("dim"))[:1]]
    if (
        call.inputs[0].shape != input.shape
        or len(input.shape) != 2
        or [n % 2 for n in axes] != [1, 1]
    ):
        return None
    view = as_in_source(lifter, lifter.view(call.inputs[0]), Vector)
    return view.on(lifter.emit(ops.OneHotMax(), view.tensor))


@rule("mul", priority=1)
def masked(lifter: Lifter, input: object, other: object) -> View | None:
    view = _capsules_of(lifter, input)
    keep = lifter.views.get(other) if isinstance(other, Value) else None
    if not view or not keep or keep.kind is not Vector or keep.shape != (*view.shape[:2], 1):
        return None
    return view.on(lifter.emit(ops.CapsuleMask(), view.tensor, keep.tensor))
