"""Calls that join tensors, or pad one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch

from archdsl.capture import Value, leaves
from archdsl.importer.lift.arithmetic import with_number
from archdsl.importer.lift.arranging import (
    MOST_AXES,
    arranged,
    as_in_source,
    out_of_windows,
    settled,
    squeezed,
)
from archdsl.importer.lift.factoring import fused, matched, reshaped
from archdsl.importer.lift.flow import Source
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.moves import expanded
from archdsl.importer.lift.slices import axis_name, isolated, place_of, sliced, spelled_out
from archdsl.importer.lift.statics import table_view
from archdsl.importer.lift.views import (
    Refusal,
    View,
    flat,
    fresh,
    has_batch,
    other_of,
    size_of,
    with_item,
)
from archdsl.ir.ops.axes import Join
from archdsl.ir.ops.channels import PadChannels
from archdsl.ir.ops.embeddings import ClassToken
from archdsl.ir.ops.merges import Concat
from archdsl.ir.ops.resizing import Pad, ZeroPad
from archdsl.ir.ops.tokens import ConcatTokens
from archdsl.ir.shapes import Map, Tokens, Windows


def joined(lifter: Lifter, views: Sequence[View], dim: int) -> View:
    if len(views) == 1:
        return views[0]
    if any(has_batch(view.axes[dim]) for view in views):
        raise Refusal("joins tensors along the batch")
    views = [settled(lifter, view) for view in views]
    if dim == 1 and all(v.kind is Map and v.axes == ((lifter.batch,), *v.layout) for v in views):
        tensor = lifter.emit(Concat(), *[view.tensor for view in views])
        whole = (fresh(tensor.shape.channels), *views[0].positions)
        return View(tensor, whole, (views[0].axes[0], *whole))
    views = [fused(lifter, view, view.axes[dim]) for view in views]
    rank = len(views[0].axes)
    labels = [[d if d != dim else -1 - i for d in range(rank)] for i in range(len(views))]
    views = matched(lifter, views, labels)
    chief = max(views, key=lambda v: (not v.repeated, has_batch(flat(v.axes)), v.shape[dim] > 1))
    own = chief.axes[dim]
    if chief.kind is Windows and not (own and own[0] in chief.channels):
        chief = out_of_windows(lifter, chief)
    following = flat(chief.axes[dim:])
    lead = next((atom for atom in following if atom in flat(chief.layout)), None)
    axis = (
        place_of(chief, lead)
        if lead and (own or lead in [g[0] for g in chief.layout if g])
        else chief.channel_axis
    )
    if (
        own
        and own[0] in flat(chief.layout)
        and chief.layout[axis][0] is not own[0]
        and chief.kind is not Windows
    ) and axis != chief.channel_axis:
        chief = isolated(lifter, chief, own)
        axis = chief.layout.index(own)
    layout = [tuple([atom for atom in group if atom not in own]) for group in chief.layout]
    needed = {atom for view in views for d, g in enumerate(view.axes) if d != dim for atom in g}
    real = {atom for view in views for atom in flat(view.layout)}
    layout[axis] += tuple([a for a in chief.repeated if a in needed and a in real])
    tensors = [
        arranged(
            lifter, view, chief.kind, with_item(tuple(layout), axis, view.axes[dim] + layout[axis])
        ).tensor
        for view in views
    ]
    if axis == chief.channel_axis:
        tensor = lifter.emit(Concat(), *tensors)
    elif chief.kind is Tokens and len(layout) == 2:
        tensor = lifter.emit(ConcatTokens(), *tensors)
    else:
        tensor = reduce(partial(lifter.emit, Join(along=axis_name(chief, axis))), tensors)
    parts = [view.axes[dim] for view in views]
    new = fresh(sum(map(size_of, parts)), sum(map(other_of, parts)))
    axes = with_item(chief.axes, dim, new)
    return View(tensor, with_item(tuple(layout), axis, new + layout[axis]), axes)


@rule("cat concat concatenate")
def cat(lifter: Lifter, tensors: Sequence[Value], dim: int = 0) -> View:
    views = [lifter.view(value) for value in tensors if 0 not in value.shape]
    return joined(lifter, views, dim % len(views[0].axes))


@rule("cat concat concatenate", priority=1)
def with_class_tokens(lifter: Lifter, tensors: Sequence[Value], dim: int = 0) -> View | None:
    *tables, last = tensors
    if len(last.shape) != 3 or dim % 3 != 1 or lifter.flow.source(last) != Source.INPUT:
        return None
    weights = []
    for found in map(lifter.flow.selection, tables):
        if not found or not found.is_only_use or not bool((found.places == found.places[:1]).all()):
            return None
        weights.append(found._replace(places=found.places[0]))
    if not weights or not all(found.is_whole for found in weights):
        return None
    view = as_in_source(lifter, lifter.view(last), Tokens)
    tensor = view.tensor
    for found in reversed(weights):
        stored = {"weight": found.stored(found.places.shape)}
        tensor = lifter.emit(ClassToken(count=len(found.places)), tensor, weights=stored)
    layout = (fresh(tensor.shape[0]), view.channels)
    return View(tensor, layout, (view.axes[0], *layout))


@rule("cat concat concatenate", priority=1)
def with_zeros(lifter: Lifter, tensors: Sequence[Value], dim: int = 0) -> View | None:
    tables, rank = list(map(lifter.flow.constant, tensors)), len(tensors[0].shape)
    kept = [place for place, table in enumerate(tables) if table is None or bool(table.any())]
    if len(kept) != 1 or len(tensors) == 1 or rank < 3 or dim % rank != 1:
        return None
    before = sum(value.shape[1] for value in tensors[: kept[0]])
    return _widened(lifter, lifter.view(tensors[kept[0]]), before)


@rule("cat concat concatenate", priority=1)
def of_strided_parts(lifter: Lifter, tensors: Sequence[Value], dim: int = 0) -> View | None:
    """Every second row and column, at each of the four offsets, is a reshape."""
    calls = [lifter.flow.maker.get(value) for value in tensors]
    indices = [call.args[1] for call in calls if call and call.name == "__getitem__"]
    if len(indices) != 4 or len(tensors) != 4 or len({call and call.args[0] for call in calls}) > 1:
        return None
    assert calls[0]
    whole, part = calls[0].args[0], tensors[0].shape
    dims = (
        [d for d, n in enumerate(part) if whole.shape[d] == 2 * n]
        if len(part) == len(whole.shape)
        else []
    )
    if len(dims) != 2 or dim % len(part) in dims or len({value.shape for value in tensors}) > 1:
        return None
    if sum(a != b for a, b in zip(part, whole.shape, strict=True)) != 2 or not all(
        type(i) is tuple for i in indices
    ):
        return None
    starts = [
        tuple([i.start or 0 for i in index if type(i) is slice and i.step == 2])
        for index in indices
    ]
    orders: dict[object, int] = {
        ((0, 0), (0, 1), (1, 0), (1, 1)): 1,
        ((0, 0), (1, 0), (0, 1), (1, 1)): -1,
    }
    if tuple(starts) not in orders:
        return None
    view = lifter.view(whole)

    def parted(shape: Sequence[int]) -> list[int]:
        return [
            n for d, size in enumerate(shape) for n in ((size // 2, 2) if d in dims else (size,))
        ]

    view = reshaped(lifter, view, parted(view.shape), parted(view.others))
    axes = list(view.axes)
    cell = [axes.pop(dims[0] + 1), axes.pop(dims[1] + 1)][:: orders[tuple(starts)]]
    axes[dim] = flat(cell) + axes[dim]
    return lifter.moved(view.having(axes))


@rule("stack")
def stack(lifter: Lifter, tensors: Sequence[Value], dim: int = 0) -> View:
    dim %= len(tensors[0].shape) + 1
    views = [settled(lifter, lifter.view(value)) for value in tensors]
    return joined(lifter, [v.having((*v.axes[:dim], (), *v.axes[dim:])) for v in views], dim)


def _widened(lifter: Lifter, view: View, before: int) -> View:
    view, width = as_in_source(lifter, view, Map), lifter.call.outputs[0].shape[1]
    tensor = lifter.emit(PadChannels(width=width, before=before), view.tensor)
    layout = (fresh(width), *view.positions)
    return View(tensor, layout, (view.axes[0], *layout))


def margins(rank: int, pad: Sequence[int]) -> list[tuple[int, int]]:
    """Before and after each axis."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (rank - len(pairs)) + pairs[::-1]


def padded(lifter: Lifter, view: View, edges: Sequence[tuple[int, int]], mode: str) -> View:
    dims = [dim for dim, pair in enumerate(edges) if any(pair)]
    for dim in dims:
        view = fused(lifter, view, view.axes[dim])
    wanted = [view.axes[dim] for dim in dims]
    if has_batch(flat(wanted)):
        raise Refusal("pads the batch")
    view = out_of_windows(lifter, view)
    real = flat(view.layout)
    if all(group and group in view.positions for group in wanted):
        view = arranged(lifter, view, Map, (view.channels, *view.positions))
        places = [view.positions.index(group) for group in wanted]
    else:
        others = [
            tuple([a for a in g if a in real]) for d, g in enumerate(view.axes) if d not in dims
        ]
        rest = squeezed(others, MOST_AXES - len(dims)) or ((),)
        view = arranged(lifter, view, Map, (*rest, *wanted))
        places = [len(rest) - 1 + place for place in range(len(dims))]
    before, after = ([0] * len(view.positions) for _ in "ab")
    layout, axes = list(view.layout), list(view.axes)
    for dim, place in zip(dims, places, strict=True):
        before[place], after[place] = edges[dim]
        more = sum(edges[dim])
        axes[dim] = layout[place + 1] = fresh(view.shape[dim] + more, view.others[dim] + more)
    ends = {"before": tuple(before), "after": tuple(after)}
    op = ZeroPad.of(ends) if mode == "constant" else Pad.of(ends | {"mode": mode})
    return View(lifter.emit(op, view.tensor), tuple(layout), tuple(axes))


@rule("pad")
def pad(
    lifter: Lifter, input: Value, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> View:
    view, edges = lifter.view(input), margins(len(input.shape), pad)

    for dim, (before, after) in enumerate(edges):
        own, other = (
            range(max(-before, 0), n + min(after, 0)) for n in (view.shape[dim], view.others[dim])
        )
        view, edges[dim] = sliced(lifter, view, dim, own, other), (max(before, 0), max(after, 0))
    if not any(map(any, edges)):
        return view
    if value and abs(value) > 1:
        raise Refusal(f"pads with {value}")
    if value:
        view = padded(lifter, with_number(lifter, "sub", view, value), edges, mode)
        return with_number(lifter, "add", view, value)
    is_map = view.kind is Map and view.axes[1:] == view.layout
    if is_map and mode == "constant" and not any(map(any, edges[:1] + edges[2:])):
        return _widened(lifter, view, edges[1][0])
    view = padded(lifter, view, edges, mode)
    if list(lifter.twin.args[1]) != list(pad):
        lifter.hold(view.tensor)
    return view


@rule("__setitem__")
def setitem(lifter: Lifter, input: Value, index: object, value: object) -> View | None:
    """Where one run of one axis is set."""
    items, view = spelled_out(index, len(input.shape)), lifter.view(input)
    dims = [dim for dim, item in enumerate(items) if item not in (slice(None), slice(0, None))]
    if len(dims) > 1 or len(items) != len(input.shape) or list(leaves(index, Value)):
        return None
    if not dims:
        return expanded(lifter, lifter.view(value), input.shape, lifter.others)
    (dim,), places = dims, range(input.shape[dims[0]])
    new = (
        table_view(lifter, torch.tensor(value))
        if isinstance(value, int | float)
        else lifter.view(value)
    )
    if type(item := items[dim]) is int:
        new = new.of_rank(len(items) - 1)
        new, item = (
            new.having((*new.axes[:dim], (), *new.axes[dim:])),
            slice(item, item + 1 or None),
        )
    if not isinstance(item, slice) or (own := places[item]).step != 1:
        return None
    shape = (*input.shape[:dim], len(own), *input.shape[dim + 1 :])
    more = view.others[dim] - len(places) if item.stop is None else 0
    ends = [
        (range(own.start),) * 2,
        (range(own.stop, len(places)), range(own.stop + more, view.others[dim])),
    ]
    before, after = ([sliced(lifter, view, dim, *end)] if end[0] else [] for end in ends)
    return joined(lifter, [*before, expanded(lifter, new, shape, shape), *after], dim)


@rule("zero fill")
def fill(lifter: Lifter, input: Value, value: object = 0) -> View | None:
    number = lifter.flow.number(value)
    return None if number is None else table_view(lifter, torch.tensor(number).expand(input.shape))
