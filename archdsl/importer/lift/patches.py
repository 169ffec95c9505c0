"""Cuts a map into patches that may overlap, and adds them up again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import torch

from archdsl.capture import Value
from archdsl.importer.lift.arithmetic import combined
from archdsl.importer.lift.factoring import reshaped
from archdsl.importer.lift.joins import joined, margins, padded
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.moves import numbers
from archdsl.importer.lift.slices import selected, sliced
from archdsl.importer.lift.views import View, flat


@rule("unfold")
def unfold(
    lifter: Lifter,
    input: Value,
    kernel_size: object,
    dilation: object = 1,
    padding: object = 0,
    stride: object = 1,
) -> View | None:
    """The patches of a map."""
    if lifter.call.function is not torch.nn.functional.unfold or len(input.shape) != 4:
        return None
    sizes, gaps, zeros, steps = (
        (numbers(each) * 2)[:2] for each in (kernel_size, dilation, padding, stride)
    )
    view = lifter.view(input)
    if any(zeros):
        view = padded(lifter, view, [(0, 0), (0, 0), *zip(zeros, zeros, strict=True)], "constant")
    for dim, size, gap, step in zip((-2, -1), sizes, gaps, steps, strict=True):
        view = _windows_along(lifter, view, len(view.axes) + dim, size, gap, step)
        *before, window, places = view.axes[: len(view.axes) + dim + 1]
        view = view.having(
            (*before[:1], before[1] + window, *before[2:], places, *view.axes[len(before) + 2 :])
        )
    return lifter.moved(view.having((*view.axes[:2], flat(view.axes[2:]))))


@rule("unfold")
def unfold_axis(lifter: Lifter, input: Value, dimension: int, size: int, step: int) -> View | None:
    """The method of a tensor, which puts the place in a window last."""
    if lifter.call.function is torch.nn.functional.unfold:
        return None
    dim = dimension % len(input.shape)
    view = _windows_along(lifter, lifter.view(input), dim, size, 1, step)
    return lifter.moved(view.having((*view.axes[:dim], *view.axes[dim + 1 :], view.axes[dim])))


def _windows_along(lifter: Lifter, view: View, dim: int, size: int, gap: int, step: int) -> View:
    """With the place in a window, and then the window, in the place of an axis."""
    lengths = view.shape[dim], view.others[dim]
    if (size, gap) == (step, 1) and not any(length % size for length in lengths):
        shapes = [
            (*s[:dim], s[dim] // size, size, *s[dim + 1 :]) for s in (view.shape, view.others)
        ]
        return reshaped(lifter, view, *shapes).swapped(dim, dim + 1)
    parts = []
    for start in range(0, size * gap, gap):
        ranges = [range(start, length - gap * (size - 1) + start, step) for length in lengths]
        part = sliced(lifter, view, dim, *ranges)
        parts.append(part.having((*part.axes[:dim], (), *part.axes[dim:])))
    return joined(lifter, parts, dim)


@rule("fold")
def fold(
    lifter: Lifter,
    input: Value,
    output_size: object,
    kernel_size: object,
    dilation: object = 1,
    padding: object = 0,
    stride: object = 1,
) -> View | None:
    sizes, gaps, zeros, steps = (
        (numbers(each) * 2)[:2] for each in (kernel_size, dilation, padding, stride)
    )
    if len(input.shape) != 3:
        return None

    def parted(shape: Sequence[int]) -> list[int]:
        each = zip(shape[2:], sizes, gaps, zeros, steps, strict=True)
        return [
            *shape[:2],
            *sizes,
            *[(n + 2 * z - g * (k - 1) - 1) // s + 1 for n, k, g, z, s in each],
        ]

    shape = lifter.call.outputs[0].shape
    view = reshaped(lifter, lifter.view(input), parted(shape), parted(lifter.others))
    for side, dim in (1, 4), (0, 2):
        lengths = shape[2 + side], lifter.others[2 + side]
        parts = []
        for place in range(sizes[side]):
            part = _spread(lifter, selected(lifter, view, 2 + side, place), dim, steps[side])
            start = zeros[side] - place * gaps[side]
            edges = max(-start, 0), max(start + lengths[0] - part.shape[dim], 0)
            if any(edges):
                part = padded(
                    lifter,
                    part,
                    margins(len(part.axes), [0, 0] * (1 - side) + [*edges]),
                    "constant",
                )
            ranges = [range(max(start, 0), max(start, 0) + length) for length in lengths]
            parts.append(sliced(lifter, part, dim, *ranges))
        view = reduce(partial(combined, lifter, "add"), parts)
    return view


def _spread(lifter: Lifter, view: View, dim: int, step: int) -> View:
    """With zeros after each place along an axis, so that they lie `step` apart."""
    if step == 1:
        return view
    view = view.having((*view.axes[: dim + 1], (), *view.axes[dim + 1 :]))
    view = padded(
        lifter, view, [(0, (step - 1) * (d == dim + 1)) for d in range(len(view.axes))], "constant"
    )
    return view.having((*view.axes[:dim], flat(view.axes[dim : dim + 2]), *view.axes[dim + 2 :]))
