"""Calls that only change how a tensor is seen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from archdsl.capture import Value, leaves
from archdsl.importer.lift.factoring import reshaped
from archdsl.importer.lift.flow import KEEPS_VALUES, RESHAPES, Source
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.views import Group, Refusal, View, flat, fresh, has_batch


def numbers(*given: object) -> list[int]:
    return list(leaves(given, int))


@rule(" ".join(KEEPS_VALUES))
def same(lifter: Lifter, input: Value, *_: object, **__: object) -> View:
    before, after = input.dtype, lifter.call.outputs[0].dtype
    if before != after and not after.is_floating_point:
        raise Refusal(f"rounds a tensor to {after}")
    is_exact = before.is_floating_point and after.itemsize >= min(before.itemsize, 4)
    if before != after and not is_exact and lifter.flow.source(input) != Source.CONSTANT:
        raise Refusal(f"turns {before} into {after}")
    return lifter.view(input)


@rule("long int")
def whole(lifter: Lifter, input: Value) -> View | None:
    return None if input.dtype.is_floating_point else lifter.view(input)


@rule(" ".join(RESHAPES))
def reshape(lifter: Lifter, input: Value, *given: object, **_: object) -> View:
    if any(leaves(given, torch.dtype)):
        raise Refusal("reads a tensor's bits as another type")
    shape = lifter.call.outputs[0].shape
    return lifter.moved(reshaped(lifter, lifter.view(input), shape, lifter.others))


@rule("permute")
def permute(lifter: Lifter, input: Value, *order: object, dims: object = ()) -> View:
    return lifter.moved(lifter.view(input).permuted(numbers(order, dims)))


@rule("transpose swapaxes swapdims")
def transpose(lifter: Lifter, input: Value, dim0: int, dim1: int) -> View:
    return lifter.moved(lifter.view(input).swapped(dim0, dim1))


@rule("t T mT")
def transpose_matrix(lifter: Lifter, input: Value) -> View:
    view = lifter.view(input)
    return lifter.moved(
        view.swapped(-1, -2) if lifter.call.name == "mT" else view.having(view.axes[::-1])
    )


@rule("movedim moveaxis")
def movedim(lifter: Lifter, input: Value, source: Any, destination: Any) -> View:
    marked = torch.empty(list(range(len(input.shape))), device="meta")
    return lifter.moved(lifter.view(input).permuted(marked.movedim(source, destination).shape))


def _copies(lifter: Lifter, view: View, dim: int, count: int, other: int) -> Group:
    batch = lifter.batch
    is_batch = dim == 0 and count == batch.size and other in (batch.size, batch.other)
    if is_batch and lifter.call in lifter.flow.twin:
        is_batch = other == batch.other
    return (batch,) if is_batch and not has_batch(flat(view.axes)) else fresh(count, other)


def expanded(lifter: Lifter, view: View, shape: Sequence[int], others: Sequence[int]) -> View:
    view = view.of_rank(len(shape))
    return view.having(
        [g or _copies(lifter, view, i, shape[i], others[i]) for i, g in enumerate(view.axes)]
    )


@rule("expand expand_as broadcast_to")
def expand(lifter: Lifter, input: Value, *_: object, **__: object) -> View:
    return expanded(lifter, lifter.view(input), lifter.call.outputs[0].shape, lifter.others)


@rule("repeat tile repeat_interleave")
def repeat(lifter: Lifter, input: Value, *given: object, **named: object) -> View | None:
    shape, inner = lifter.call.outputs[0].shape, lifter.call.name == "repeat_interleave"
    if len(lifter.call.inputs) > 1 or (inner and len(numbers(given, named)) < 2):
        return None
    view = lifter.view(input).of_rank(len(shape))
    axes = []
    for dim, group in enumerate(view.axes):
        other = max(lifter.others[dim] // view.others[dim], 1)
        copies = _copies(lifter, view, dim, shape[dim] // view.shape[dim], other)
        axes.append(group + copies if inner else copies + group)
    return view.having(axes)


@rule("meshgrid")
def meshgrid(lifter: Lifter, *tensors: object, indexing: str | None = None) -> list[View] | None:
    if indexing == "xy":
        return None
    shape, views = lifter.call.outputs[0].shape, map(lifter.view, lifter.call.inputs)
    return [
        view.having([view.axes[0] if dim == own else fresh(n) for dim, n in enumerate(shape)])
        for own, view in enumerate(views)
    ]


@rule("pixel_shuffle")
def pixel_shuffle(lifter: Lifter, input: Value, upscale_factor: int) -> View:
    view, scale = lifter.view(input), upscale_factor
    *lead, channels, rows, columns = view.shape
    view = reshaped(lifter, view, (*lead, channels // scale**2, scale, scale, rows, columns))
    *first, c, p, q, h, w = view.axes
    return lifter.moved(view.having([*first, c, h + p, w + q]))


@rule("pixel_unshuffle")
def pixel_unshuffle(lifter: Lifter, input: Value, downscale_factor: int) -> View:
    view, scale = lifter.view(input), downscale_factor

    def parted(shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-2] // scale, scale, shape[-1] // scale, scale)

    view = reshaped(lifter, view, parted(view.shape), parted(view.others))
    *first, c, h, p, w, q = view.axes
    return lifter.moved(view.having([*first, c + p + q, h, w]))


@rule("channel_shuffle")
def channel_shuffle(lifter: Lifter, input: Value, groups: int) -> View:
    batch, channels, *sides = input.shape
    view = reshaped(lifter, lifter.view(input), (batch, groups, channels // groups, *sides))
    first, outer, inner, *rest = view.axes
    return lifter.moved(view.having([first, inner + outer, *rest]))
