"""Calls that pick part of a tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, product
from math import isqrt, prod
from typing import Any

import torch

from archdsl.backends.pytorch.library.picking import spread_by_offset
from archdsl.capture import Value
from archdsl.importer.lift.arranging import (
    MOST_AXES,
    arranged,
    out_of_windows,
    padded_grid,
    settled,
    squeezed,
    unpadded_grid,
)
from archdsl.importer.lift.factoring import fused, reshaped
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.moves import expanded, numbers
from archdsl.importer.lift.statics import LONGEST_TABLE, repeats_along
from archdsl.importer.lift.views import (
    Atom,
    Group,
    Refusal,
    View,
    flat,
    fresh,
    has_batch,
    size_of,
    with_item,
)
from archdsl.ir.op import Op
from archdsl.ir.ops.axes import ByOffset, Roll, Slice, Take
from archdsl.ir.ops.channels import ChannelSlice
from archdsl.ir.ops.pools import Subsample
from archdsl.ir.ops.resizing import Crop
from archdsl.ir.ops.tokens import SkipTokens, Token
from archdsl.ir.shapes import Map, Tokens


def axis_name(view: View, axis: int) -> str:
    return view.tensor.shape.axis_names()[axis][1:]


def place_of(view: View, atom: Atom) -> int:
    return next(axis for axis, group in enumerate(view.layout) if atom in group)


def isolated(lifter: Lifter, view: View, run: Group) -> View:
    """With these atoms as an axis of the spec's tensor."""
    if has_batch(run):
        raise Refusal("works across the samples of a batch")
    if run in view.layout:
        return view
    view = out_of_windows(lifter, view)
    rest = [tuple([atom for atom in group if atom not in run]) for group in view.layout]
    if run in view.layout or not any(rest):
        return view if run in view.layout else arranged(lifter, view, Map, [run])
    if view.kind is Tokens:
        return arranged(lifter, view, Tokens, (run, *squeezed(rest, MOST_AXES - 1)))
    return arranged(lifter, view, Map, (*squeezed(rest, MOST_AXES - 1), run))


def _ends(own: range, size: int, other: range, other_size: int) -> tuple[int, int, bool]:
    """`start` and `stop` as `slice` takes them, and whether they suit the larger input too."""
    start = own.start if own.start == other.start else own.start - size
    from_end = size - own.stop == other_size - other.stop
    is_fixed = own.stop == other.stop and (own.stop < size or not from_end)
    suits = start in (other.start, other.start - other_size) and (from_end or is_fixed)
    return (
        (start, own.stop if is_fixed else own.stop - size, True)
        if suits
        else (own.start, own.stop, False)
    )


def sliced(lifter: Lifter, view: View, dim: int, own: range, other: range | None = None) -> View:
    """`other` is the range on the larger input."""
    group, other = view.axes[dim], own if other is None else other
    if own == range(size_of(group)):
        return view
    if not own or has_batch(group):
        raise Refusal("takes part of the batch" if own else "makes an empty tensor")
    view = settled(lifter, view)
    while (inner := size_of(view.axes[dim][1:])) > 1:
        is_fixed = not any(atom.follows for atom in view.axes[dim])
        if is_fixed and own.step == 1 and not (own.start % inner or own.stop % inner):
            own = other = range(own.start // inner, own.stop // inner)
            break
        view = fused(lifter, view, view.axes[dim])
    atom, new = view.axes[dim][0], fresh(len(own), len(other))
    if atom not in flat(view.layout):
        return view.renaming({atom: new})
    if place_of(view, atom) != view.channel_axis:
        view = out_of_windows(lifter, view)
    group = view.layout[place_of(view, atom)]
    outer, after = group[: group.index(atom)], group[group.index(atom) + 1 :]
    if any(each.follows for each in outer + after) or (after and own.step > 1):
        view, outer, after = isolated(lifter, view, (atom,)), (), ()
    axis, inner, groups = place_of(view, atom), size_of(after), size_of(outer)
    found = (
        unpadded_grid(lifter, view.tensor)
        if group == (atom,) and axis != view.channel_axis
        else None
    )
    if found and own == range(found[0].shape[axis]):
        zeros = [count * (side != axis) for side, count in enumerate(found[1])]
        return view.on(padded_grid(lifter, found[0], zeros)).renaming({atom: new})
    start, stop, suits = _ends(own, atom.size, other, atom.other)
    is_plain, is_sequence = (
        (groups, own.step) == (1, 1),
        view.kind is Tokens and len(view.layout) == 2,
    )
    op: Op = Slice(
        along=axis_name(view, axis),
        start=start * inner,
        stop=stop * inner,
        stride=own.step,
        groups=groups,
    )
    if is_plain and axis == view.channel_axis and not atom.follows:
        op = ChannelSlice(start=own.start * inner, stop=own.stop * inner)
    elif is_plain and is_sequence and axis == 0 and inner == 1 and not new:
        tensor = lifter.emit(
            Token(place=-1 if own.stop == atom.size and stop == 0 else start), view.tensor
        )
        return View(tensor, view.layout[1:], view.renaming({atom: ()}).axes)
    elif is_plain and is_sequence and axis == 0 and stop == 0 < start:
        op = SkipTokens(count=start * inner)
    tensor = lifter.emit(op, view.tensor)
    if not suits:
        lifter.hold(tensor)
    return view.on(tensor).renaming({atom: new})


def selected(lifter: Lifter, view: View, dim: int, index: int, other: int | None = None) -> View:
    own, other = index % view.shape[dim], (index if other is None else other) % view.others[dim]
    view = sliced(lifter, view, dim, range(own, own + 1), range(other, other + 1))
    return view.having(view.axes[:dim] + view.axes[dim + 1 :])


def spelled_out(index: object, rank: int) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    missing = [slice(None)] * (rank - sum(item is not None and item is not ... for item in items))
    place = next((i for i, item in enumerate(items) if item is ...), len(items))
    return items[:place] + missing + items[place + 1 :]


def _range(lifter: Lifter, item: slice, size: int) -> range:
    ends = [item.start, item.stop, item.step]
    found = [None if end is None else lifter.flow.number(end) for end in ends]
    if found.count(None) != ends.count(None):
        raise Refusal("slices a tensor at places that it computes")
    return range(size)[slice(*[None if end is None else int(end) for end in found])]


def _of_map(
    lifter: Lifter, view: View, own: Sequence[range], other: Sequence[range]
) -> View | None:
    """All sides of a map at once."""
    shape = view.shape
    if view.kind is not Map or view.axes[1:] != view.layout or len(own) != len(shape):
        return None
    if list(own[:2]) != [range(shape[0]), range(shape[1])] or tuple(map(len, own)) == shape:
        return None
    sides = tuple([fresh(len(a), len(b)) for a, b in zip(own[2:], other[2:], strict=True)])
    layout, like = (view.channels, *sides), lifter.like(sides)
    pairs = list(zip([*own[2:], *other[2:]], shape[2:] + view.others[2:], strict=True))
    if (
        all(each == range(0, size, each.step) for each, size in pairs)
        and max(r.step for r in own) > 1
    ):
        tensor = lifter.emit(Subsample(stride=tuple([each.step for each in own[2:]])), view.tensor)
    elif (
        like
        and like.shape.sides
        and all(r.step == 1 and r.start == (n - len(r)) // 2 for r, n in pairs)
    ):
        tensor = lifter.emit(Crop(), view.tensor, like)
    else:
        return None
    return View(tensor, layout, (view.axes[0], *layout))


@rule("__getitem__")
def getitem(lifter: Lifter, input: Value, index: object) -> View:
    view = lifter.view(input)
    items, twins = (
        spelled_out(call.args[1], len(input.shape)) for call in (lifter.call, lifter.twin)
    )
    twins = twins if list(map(type, twins)) == list(map(type, items)) else items
    if any(isinstance(item, list | Value) for item in items):
        return _gathered(lifter, view, items)
    if all(isinstance(item, slice) for item in items):
        own = [_range(lifter, item, n) for item, n in zip(items, view.shape, strict=True)]
        other = [_range(lifter, item, n) for item, n in zip(twins, view.others, strict=True)]
        if found := _of_map(lifter, view, own, other):
            return found
    dim = 0
    for item, twin in zip(items, twins, strict=True):
        if item is None:
            view = lifter.moved(view.having((*view.axes[:dim], (), *view.axes[dim:])))
        elif isinstance(item, slice):
            ranges = _range(lifter, item, view.shape[dim]), _range(lifter, twin, view.others[dim])
            view = sliced(lifter, view, dim, *ranges)
        elif type(item) is int:
            view, dim = selected(lifter, view, dim, item, twin), dim - 1
        else:
            raise Refusal(f"indexes a tensor with {type(item).__name__}")
        dim += 1
    return view


def _gathered(lifter: Lifter, view: View, items: list[Any]) -> View:
    """Fixed indices in neighbouring axes are one index into those axes joined."""
    dims = [dim for dim, item in enumerate(items) if isinstance(item, list | Value)]
    tables = [
        torch.tensor(i) if isinstance(i, list) else lifter.flow.constant(i)
        for i in map(items.__getitem__, dims)
    ]
    known = [table for table in tables if table is not None and table.dtype is not torch.bool]
    rest = [item for dim, item in enumerate(items) if dim not in dims]
    if (
        len(known) < len(dims)
        or dims[-1] - dims[0] >= len(dims)
        or rest.count(slice(None)) < len(rest)
    ):
        raise Refusal("indexes a tensor at places that it computes")
    index = torch.zeros((), dtype=torch.long)
    for dim, table in zip(dims, known, strict=True):
        index = index * view.shape[dim] + table % view.shape[dim]
    first, last = dims[0], dims[-1] + 1
    view = view.having((*view.axes[:first], flat(view.axes[first:last]), *view.axes[last:]))
    return gathered(lifter, view, first, index)


def offset_rules(offsets: int, pairs: int) -> Iterator[ByOffset]:
    """Those for one or two sides that have a table and a result of these sizes."""
    for unsigned, leads in product((False, True), repeat=2):
        count = offsets - 3 * leads
        lows = [n for n in range(2, isqrt(max(count, 0)) + 1) if not count % n]
        for spans in [
            *[(n, count // n) for n in lows[::-1]],
            *[(count // n, n) for n in lows],
            (count,),
        ]:
            sides = spans if unsigned else tuple([(span + 1) // 2 for span in spans])
            for stride in (1, 2, 4) if count > 0 else ():
                op = ByOffset(sides=sides, unsigned=unsigned, stride=stride, class_token=leads)
                if op.offsets() == offsets and prod(op.infer(Map((1, offsets)))) == pairs:
                    yield op


def gathered(lifter: Lifter, view: View, dim: int, index: torch.Tensor) -> View:
    """With the axes of a fixed index in the place of one axis."""
    shape = (*view.shape[:dim], *index.shape, *view.shape[dim + 1 :])
    for axis in range(index.dim()):
        index = index.narrow(axis, 0, 1) if repeats_along(index, axis) else index
    narrow = (*view.shape[:dim], *index.shape, *view.shape[dim + 1 :])
    view = _picked(lifter, view, dim, index.flatten())
    if view.shape == shape:
        return view
    others = lifter.others if len(lifter.others) == len(shape) else shape
    return expanded(lifter, reshaped(lifter, view, narrow), shape, others)


def _picked(lifter: Lifter, view: View, dim: int, index: torch.Tensor) -> View:
    size, count, first = view.shape[dim], len(index), int(index[0])
    if torch.equal(index, torch.arange(first, first + count)):
        return sliced(lifter, view, dim, range(first, first + count))
    if torch.equal(index, torch.arange(size).roll(-first)):
        return rolled(lifter, view, dim, -first if 2 * first < size else size - first)
    view = fused(lifter, view, view.axes[dim])
    run = view.axes[dim]
    for op in offset_rules(size, count):
        table = spread_by_offset(
            torch.arange(size), list(op.sides), op.unsigned, op.stride, op.class_token
        )
        if torch.equal(table.flatten(), index):
            heads = tuple([atom for atom in flat(view.layout) if atom not in run])
            view = arranged(lifter, view, Map, (heads, run))
            queries, keys = map(fresh, table.shape)
            axes = with_item(view.axes, dim, queries + keys)
            return View(lifter.emit(op, view.tensor), (heads, queries, keys), axes)
    if count > LONGEST_TABLE:
        raise Refusal(f"uses a fixed index of {count:,} numbers")
    view = isolated(lifter, view, run)
    take = Take(along=axis_name(view, view.layout.index(run)), places=tuple(index.tolist()))
    tensor = lifter.emit(take, view.tensor)
    if run[0].follows:
        lifter.hold(tensor)
    return view.on(tensor).renaming({run[0]: fresh(count)})


@rule("index_select")
def index_select(lifter: Lifter, input: Value, dim: int, index: Value) -> View | None:
    table = lifter.flow.constant(index)
    return (
        None
        if table is None
        else gathered(lifter, lifter.view(input), dim % len(input.shape), table)
    )


@rule("flip")
def flip(lifter: Lifter, input: Value, *given: object, dims: object = ()) -> View:
    view = lifter.view(input)
    for dim in numbers(given, dims):
        view = _picked(lifter, view, dim % len(input.shape), torch.arange(input.shape[dim]).flip(0))
    return view


@rule("select")
def select(lifter: Lifter, input: Value, dim: int, index: int) -> View:
    return selected(lifter, lifter.view(input), dim % len(input.shape), index)


@rule("narrow")
def narrow(lifter: Lifter, input: Value, dim: int, start: int, length: int) -> View:
    view, dim = lifter.view(input), dim % len(input.shape)
    own = range(view.shape[dim])[start:][:length]
    _, other_start, _ = numbers(lifter.twin.args[1:], lifter.twin.kwargs)
    other = range(view.others[dim])[other_start:][: lifter.others[dim]]
    return sliced(lifter, view, dim, own, other)


@rule("unbind")
def unbind(lifter: Lifter, input: Value, dim: int = 0) -> list[View]:
    view, dim = lifter.view(input), dim % len(input.shape)
    return [selected(lifter, view, dim, index) for index in range(input.shape[dim])]


@rule("chunk split split_with_sizes tensor_split")
def split(lifter: Lifter, input: Value, *given: Any, dim: int = 0, **_: object) -> list[View]:
    view, dim = lifter.view(input), (given[1] if given[1:] else dim) % len(input.shape)

    def ranges(sizes: list[int]) -> list[range]:
        return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    shapes = [(out.shape, lifter.flow.larger.get(out, out.shape)) for out in lifter.call.outputs]
    own, other = (ranges([pair[which][dim] for pair in shapes]) for which in (0, 1))
    return [sliced(lifter, view, dim, *pair) for pair in zip(own, other, strict=True)]


def rolled(lifter: Lifter, view: View, dim: int, shift: int) -> View:
    """It cancels a roll the other way, such as the one that follows joined windows."""
    if not shift % view.shape[dim]:
        return view
    view = isolated(lifter, settled(lifter, view), view.axes[dim])
    along = axis_name(view, view.layout.index(view.axes[dim]))
    undone, later, earlier = Roll(along=along, shift=-shift), list[Op](), view
    while step := lifter.made_by(earlier, Roll):
        earlier = earlier.on(step.inputs[0])
        if step.op == undone:
            return view.on(reduce(lambda x, op: lifter.emit(op, x), later[::-1], earlier.tensor))
        later.append(step.op)
    return view.on(lifter.emit(Roll(along=along, shift=shift), view.tensor))


@rule("roll")
def roll(lifter: Lifter, input: Value, shifts: object, dims: object) -> View:
    view = lifter.view(input)
    for shift, dim in zip(numbers(shifts), numbers(dims), strict=True):
        view = rolled(lifter, view, dim, shift)
    return view
