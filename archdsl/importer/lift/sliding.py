"""Convolutions, pools and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import comb, inf
from typing import Any

import torch

from archdsl.capture import Call, Value
from archdsl.capture.recognise import recognise
from archdsl.importer.lift.arithmetic import combined
from archdsl.importer.lift.arranging import arranged
from archdsl.importer.lift.flow import reshaped_weight
from archdsl.importer.lift.joins import margins, padded
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.moves import numbers
from archdsl.importer.lift.views import Group, Refusal, View, flat, fresh, has_batch
from archdsl.importer.listing import Stored, Tensor
from archdsl.ir.op import Op
from archdsl.ir.ops import pools
from archdsl.ir.ops.resizing import Resize, ResizeTo, Upsample
from archdsl.ir.ops.weighted import Conv, ConvTranspose
from archdsl.ir.ops.windows import Sliding
from archdsl.ir.shapes import Map, is_unit

_ACROSS = {"kernel": 1, "stride": 1, "dilation": 1, "padding": 0, "scale": 1, "output_padding": 0}
"""Options along a side that the source has in its batch."""


def as_map(lifter: Lifter, view: View) -> tuple[View, Group]:
    """With what the source's first axis holds besides the batch, which becomes a first side."""
    if len(view.axes) < 3 or has_batch(flat(view.axes[1:])):
        raise Refusal("slides along the batch, or over a tensor that has none")
    extra = tuple([atom for atom in view.axes[0] if atom in flat(view.layout)])
    layout = (view.axes[1], *[extra] * bool(extra), *view.axes[2:])
    return arranged(lifter, view, Map, layout), extra


def slid(lifter: Lifter, input: Value, op: Op, *more: Tensor, **weights: Stored) -> View:
    view, extra = as_map(lifter, lifter.view(input))
    if extra:
        options = op.values
        if more or "size" in options:
            raise Refusal("resizes parts of a map that it keeps in the batch")
        op = op.fitted(Map(input.shape[1:]))
        wider = {k: (n, *op.values[k]) for k, n in _ACROSS.items() if type(options.get(k)) is tuple}
        op = op.with_values(wider)
        if "weight" in weights:
            shape = op.weights(view.tensor.shape)["weight"]
            weights["weight"] = reshaped_weight(weights["weight"], shape)
    tensor = lifter.emit(op, view.tensor, *more, weights=weights)
    sizes = (tensor.shape[0], *tensor.shape[1 + bool(extra) :])
    axes = [
        old
        if old and (size, other) == (view.shape[d], view.others[d]) and d > 1
        else fresh(size, other)
        for d, (old, size, other) in enumerate(
            zip(view.axes[1:], sizes, lifter.others[1:], strict=True), 1
        )
    ]
    if not weights:
        axes[0] = view.axes[1]
    return View(tensor, (axes[0], *[extra] * bool(extra), *axes[1:]), (view.axes[0], *axes))


def _padding_before(lifter: Lifter, input: Value, op: Sliding, fill: float) -> tuple[Value, Op]:
    """Takes in padding that the same module has put before it."""
    call = lifter.flow.maker.get(input)
    if not call or call.name != "pad" or call.scope is not lifter.call.scope:
        is_held = call and call.name == "pad" and call.scope is lifter.call.scope.parent
        if not call or not is_held or not _is_uneven(call):
            return input, op
    given = dict(zip(("input", "pad", "mode", "value"), call.args, strict=False)) | call.kwargs
    mode = given.get("mode", "constant")
    if (
        any(op.zeros())
        or (op.values.get("ceil") and not is_unit(op.moves()[0]))
        or (mode == "constant" and (given.get("value") or 0) != fill)
    ):
        return input, op
    if mode != "constant" and not isinstance(op, Conv):
        return input, op
    filled = {"padding_mode": mode} if mode != "constant" else {}
    if isinstance(op, pools.AvgPool):
        filled = {"count_padding": True}
    seen = [
        (Map(each.inputs[0].shape[1:]), margins(len(input.shape), each.args[1]))
        for each in (call, lifter.flow.twin.get(call, call))
    ]
    rules = ["same", "same_tf"][:: -1 if mode == "constant" and not is_unit(op.moves()[0]) else 1]
    for padding in *rules, tuple([max(before, 0) for before, _ in seen[0][1][2:]]):
        tried = op.with_values({"padding": padding, **filled})
        if all(
            edges == [(0, 0), (0, 0), *[(z // 2, z - z // 2) for z in tried.zeros_on(shape)]]
            for shape, edges in seen
        ):
            return call.inputs[0], tried
    return input, op


def _is_uneven(call: Call) -> bool:
    return any(before != after for before, after in margins(0, call.args[1]))


def _stored(lifter: Lifter, weight: Value) -> Stored:
    if stored := lifter.flow.stored(weight):
        return stored
    raise Refusal("convolves with a weight that it computes, or does not train")


def with_bias(lifter: Lifter, view: View, bias: Value | None) -> View:
    if bias is None:
        return view
    offset = lifter.view(bias)
    return combined(lifter, "add", view, offset.having(offset.axes + ((),) * (len(view.axes) - 2)))


def conv_of(lifter: Lifter, input: Value) -> tuple[Value, Conv]:
    use = recognise(lifter.call)
    if not use or not isinstance(use.op, Conv):
        raise Refusal("has a convolution that `conv` is not")
    input, op = _padding_before(lifter, input, use.op, 0)
    assert isinstance(op, Conv)
    if op.padding != "same_tf" and op.zeros() == tuple([side - 1 for side in op.window()]):
        return input, op.with_values({"padding": "same"})
    return input, op if any(op.zeros()) else op.with_values({"padding": "valid"})


def _blurred(lifter: Lifter, input: Value, op: Conv, table: torch.Tensor) -> View:
    """A binomial filter on each channel is a run of averages of two."""
    taps = [torch.tensor([comb(k - 1, i) / 2 ** (k - 1) for i in range(k)]) for k in op.kernel]
    is_alike = (
        op.groups == op.width == input.shape[1] and len({*op.kernel}) == 1 and op.kernel[0] > 1
    )
    wanted = reduce(lambda a, b: a[..., None] * b, taps)
    if (
        not is_alike
        or not is_unit(op.dilation)
        or op.is_uneven()
        or not torch.allclose(table.float(), wanted)
    ):
        raise Refusal("convolves with a fixed filter")
    edges = [(0, 0), (0, 0), *[(zeros // 2, zeros // 2) for zeros in op.zeros()]]
    view, mode = lifter.view(input), op.padding_mode.replace("zeros", "constant")
    view, extra = as_map(lifter, padded(lifter, view, edges, mode) if any(op.zeros()) else view)
    if extra:
        raise Refusal("convolves with a fixed filter")
    tensor = view.tensor
    for stride in [*[(1,)] * (op.kernel[0] - 2), op.stride]:
        tensor = lifter.emit(pools.AvgPool(kernel=(2,), stride=stride), tensor)
    return lifter.natural(tensor)


@rule("conv1d conv2d conv3d")
def conv(
    lifter: Lifter, input: Value, weight: Value, bias: Value | None = None, *_: object, **__: object
) -> View:
    input, op = conv_of(lifter, input)
    if (table := lifter.flow.constant(weight)) is not None:
        return with_bias(lifter, _blurred(lifter, input, op, table), bias)
    weights = {"weight": _stored(lifter, weight)}
    if offset := lifter.flow.stored(bias):
        return slid(lifter, input, op, **weights, bias=offset)
    return with_bias(lifter, slid(lifter, input, op.with_values({"bias": False}), **weights), bias)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(
    lifter: Lifter,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: object = 1,
    padding: object = 0,
    output_padding: object = 0,
    groups: int = 1,
    dilation: object = 1,
) -> View | None:
    if not is_unit(numbers(dilation)):
        return None
    op = ConvTranspose(
        width=weight.shape[1] * groups,
        kernel=weight.shape[2:],
        stride=tuple(numbers(stride)),
        padding=tuple(numbers(padding)),
        output_padding=tuple(numbers(output_padding)),
        groups=groups,
        bias=bias is not None,
    )
    weights = {"weight": weight} | ({"bias": bias} if bias else {})
    return slid(lifter, input, op, **{name: _stored(lifter, w) for name, w in weights.items()})


@rule("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d")
def pool(lifter: Lifter, input: Value, *_: object, **__: object) -> View | None:
    use, other = recognise(lifter.call), recognise(lifter.twin)
    if not use or not isinstance(use.op, Sliding):
        return None
    is_max, shape = isinstance(use.op, pools.MaxPool), lifter.call.outputs[0].shape
    is_whole = use.op.window() == input.shape[2:] and is_unit(shape[2:] + lifter.others[2:])
    if other and other.op != use.op and not any(use.op.zeros()) and is_whole:
        return slid(lifter, input, pools.GlobalMaxPool() if is_max else pools.GlobalAvgPool())
    view = slid(lifter, *_padding_before(lifter, input, use.op, -inf if is_max else 0))
    if other and other.op != use.op:
        lifter.hold(view.tensor)
    return view


@rule("div", priority=1)
def without_padding(lifter: Lifter, input: Value, other: object) -> View | None:
    """An average over the same average of ones does not count the padding."""
    flow, view = lifter.flow, lifter.views.get(input)
    step, shares = view and lifter.made_by(view, pools.AvgPool), flow.constant(other)
    if not view or not step or shares is None or flow.maker[input].name[:8] != "avg_pool":
        return None
    calls = [flow.maker[flow.maker[input].inputs[0]], flow.maker[input]]
    ones = torch.ones(1, 1, *step.inputs[0].shape.sides)
    if calls[0].name != "pad" or not torch.allclose(
        flow.run(calls, {calls[0].inputs[0]: ones}, input), shares
    ):
        return None
    return view.on(lifter.emit(step.op.with_values({"count_padding": False}), *step.inputs))


@rule(" ".join(f"adaptive_{kind}_pool{n}d" for kind in ("avg", "max") for n in "123"))
def adaptive_pool(
    lifter: Lifter, input: Value, output_size: object, return_indices: bool = False
) -> View | None:
    sides, is_max = lifter.call.outputs[0].shape[2:], "max" in lifter.call.name
    if return_indices or len(sides) != int(lifter.call.name[-2]):
        return None
    if is_unit(sides) and is_unit(lifter.others[2:]):
        return slid(lifter, input, pools.GlobalMaxPool() if is_max else pools.GlobalAvgPool())
    kind = pools.AdaptiveMaxPool if is_max else pools.AdaptiveAvgPool
    view = slid(lifter, input, kind(size=sides))
    if sides != lifter.others[2:]:
        lifter.hold(view.tensor)
    return view


def _scales(before: Sequence[int], after: Sequence[int]) -> tuple[int, ...] | None:
    pairs = list(zip(before[2:], after[2:], strict=True))
    return None if any(b % a for a, b in pairs) else tuple([b // a for a, b in pairs])


@rule("interpolate")
def interpolate(
    lifter: Lifter,
    input: Value,
    size: object = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> View:
    view, shape = lifter.view(input), lifter.call.outputs[0].shape
    mode = "bilinear" if mode.endswith("linear") else mode
    scale = _scales(view.shape, shape)
    if size is None and not recompute_scale_factor:
        is_list = isinstance(scale_factor, list | tuple)
        factors = scale_factor if is_list else [scale_factor] * len(shape[2:])
        if any(n * f != m for n, f, m in zip(view.shape[2:], factors, shape[2:], strict=True)):
            raise Refusal("resizes by a factor that does not give a whole size")
    is_alone = lifter.call not in lifter.flow.twin or not lifter.resizes
    corners, follows = bool(align_corners), shape[2:] != lifter.others[2:]
    if mode in ("nearest", "bilinear") and not antialias:
        like = lifter.like(tuple(map(fresh, shape[2:], lifter.others[2:])))
        is_factor = size is None or is_alone or scale == _scales(view.others, lifter.others)
        is_like = not corners and (follows or is_alone) and not (size is None and scale)
        before = lifter.flow.calls[lifter.flow.time[lifter.call] - 1].outputs[:1]
        if (
            before
            and before[0] not in lifter.flow.readers
            and before[0] in lifter.views
            and before[0].shape[2:] == shape[2:]
        ):
            like = as_map(lifter, lifter.view(before[0]))[0].tensor
            lifter.sides.pop(like, None)  # No other tensor is to take its place.
        if like and like.shape.sides and is_like:
            return slid(lifter, input, Resize(mode=mode), like)
        if scale and is_factor:
            op = Upsample(scale=scale, mode=mode, align_corners=corners)
            return view if is_unit(scale) else slid(lifter, input, op)
    fixed = ResizeTo(size=shape[2:], mode=mode, align_corners=corners, antialias=antialias)
    view = slid(lifter, input, fixed)
    if follows:
        lifter.hold(view.tensor)
    return view
