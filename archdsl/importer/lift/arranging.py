"""Gives a view's tensor the layout that an operation needs, by named operations where they fit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from archdsl.importer.lift.lifter import Cut, Lifter
from archdsl.importer.lift.views import (
    Atom,
    Group,
    Groups,
    Refusal,
    View,
    flat,
    has_batch,
    renamed,
    runs,
    size_of,
    unbatched,
)
from archdsl.importer.listing import Tensor
from archdsl.ir.op import Op
from archdsl.ir.ops.axes import Roll
from archdsl.ir.ops.channels import ChannelShuffle, Flatten, Reshape
from archdsl.ir.ops.elementwise import ToPower
from archdsl.ir.ops.patterned import Einsum, Rearrange
from archdsl.ir.ops.resizing import PixelShuffle, PixelUnshuffle, ZeroPad
from archdsl.ir.ops.sources import Indices
from archdsl.ir.ops.token_windows import JoinWindows, ToWindows
from archdsl.ir.ops.tokens import MergePatches, ToGrid, ToMap, ToTokens, Transpose
from archdsl.ir.shapes import Map, Shape, Tokens, Vector, Windows

MOST_AXES = 4


def _one_size(atoms: Iterable[Atom]) -> int:
    """The fixed size that they all have, or 0."""
    sizes = {size for atom in atoms for size in (atom.size, atom.other)}
    return sizes.pop() if len(sizes) == 1 else 0


def _within_kind(kind: type[Shape], old: Groups, new: Groups) -> Op | None:
    if kind is Tokens:
        if len(old) == 2 and new == old[::-1]:
            return Transpose()
        inner = tuple([group[-1] for group in old[:-1] if len(group) == 2])
        outer = tuple([group[:1] for group in old[:-1]])
        is_merged = len(inner) == len(outer) and new == (*outer, inner[::-1] + old[-1])
        return MergePatches(size=_one_size(inner)) if is_merged and _one_size(inner) else None
    if old[1:] == new[1:] and len(old[0]) == 2 and new[0] == old[0][::-1]:
        return ChannelShuffle(groups=old[0][0].size)
    for kind_of_op, packed, spread in (PixelShuffle, old, new), (PixelUnshuffle, new, old):
        cell = packed[0][1 - len(packed) :]
        if len(packed) == len(spread) == len(cell) + 1 > 1 and _one_size(cell):
            sides = [(*side, atom) for side, atom in zip(packed[1:], cell, strict=True)]
            if spread == (packed[0][: -len(cell)], *sides):
                return kind_of_op(scale=_one_size(cell))
    return None


def _named(source: type[Shape], old: Groups, kind: type[Shape], new: Groups) -> Op | None:
    """The operation that needs no sizes but its own options."""
    if kind is Vector:
        return Flatten() if flat(old) == new[0] else None
    if kind is Tokens:
        last = old if source is not Map else (*old[1:], old[0])
        if new == (flat(last[:-1]), last[-1]):
            return ToTokens()
        if source is Map and new == last:
            return ToGrid()
    elif source is Tokens and new == (old[-1], *old[:-1]):
        return ToMap()
    if source is not kind:
        return None
    whole = {run[0]: (Atom(size_of(run), size_of(run)),) for run in runs(old, new) if run[1:]}
    single = {atom: () for run in runs(old, new) for atom in run[1:]} | whole
    return _within_kind(kind, renamed(old, single), renamed(new, single))


def axis_letters(view: View, parts: Sequence[Group], names: dict[Group, str]) -> None:
    """Adds a name for each part of this view's layout that has none."""
    sides = ("", "n", "hw", "dhw", "ijhw")[len(view.positions)]
    usual = dict(zip(view.positions, sides, strict=True)) | {view.channels: "c"}
    own = [part for part in parts if part not in names and part[0] in flat(view.layout)]
    for group, letter in usual.items():
        inside = [part for part in own if part[0] in group]
        chief = max(inside, key=lambda part: (part[0].follows, size_of(part)), default=())
        if chief and letter not in names.values():
            names[chief] = letter
    for part in own:
        if part not in names:
            preferred = "gk" if part[0] in view.channels else "pq"
            free = [c for c in preferred + "mrstuvxyzaefl" if c not in names.values()]
            names[part] = free[0]


def _rearranged(lifter: Lifter, view: View, kind: type[Shape], new: Groups) -> Tensor:
    parts, names = runs(view.layout, new), dict[Group, str]()
    axis_letters(view, parts, names)
    starts = {part[0]: part for part in parts}

    def term(groups: Groups) -> str:
        spelled = [[names[starts[atom]] for atom in group if atom in starts] for group in groups]
        return " ".join([f"({' '.join(g)})" if g[1:] else "".join(g) or "1" for g in spelled])

    given: list[Group] = []
    for group in view.layout:
        own = [starts[atom] for atom in group if atom in starts]
        free = max(own[::-1], key=lambda part: any(atom.follows for atom in part), default=())
        given += [part for part in own if part is not free]
    before, after = term(view.layout), term(new)
    if view.kind is Map and given and not flat(view.positions) and new[-1]:
        last = term(new[-1:]).strip("()")
        before, after = f"{term(view.layout[:1])} ...", f"{term(new[:-1])} ({last} ...)"
    options: dict[str, object] = {"pattern": f"b {before} -> b {after}"}
    if given:
        options |= {"names": " ".join(map(names.__getitem__, given))}
        options |= {"sizes": tuple(map(size_of, given))}
    op = Rearrange.of(options)
    if type(op.infer(view.tensor.shape)) is not kind:
        op = op.with_values({"kind": "map" if kind is Map else "tokens"})
    tensor = lifter.move(op, view)
    if any(atom.follows for atom in flat(given)):
        lifter.hold(tensor)
    return tensor


def _placed(lifter: Lifter, view: View, op: Op, layout: Groups, *more: Tensor) -> View:
    step = lifter.made_by(view, ToGrid) if isinstance(op, ToMap) and not more else None
    tensor = step.inputs[0] if step else lifter.move(op, view, *more)
    placed = replace(view, tensor=tensor, layout=layout)
    lifter.note_sides(placed)
    return placed


def _sides_regained(lifter: Lifter, view: View, new: Groups) -> View | None:
    """A sequence as a map, if the new layout parts sides that both follow the input."""
    if len(view.layout) != 2:
        return None
    order, sides = view.positions[0], list[Group]()
    for atom in order:
        if not sides or (atom.follows and any(each.follows for each in sides[-1])):
            sides.append(())
        sides[-1] += (atom,)
    firsts = [next((atom for atom in side if atom.follows), None) for side in sides]
    together = any(set(firsts) <= set(part) for part in runs(view.layout, new))
    like = lifter.like(tuple(sides), view.origin)
    if len(sides) < 2 or together or not like:
        return None
    if view.kind is Map:
        view = _placed(lifter, view, ToTokens(), view.layout[::-1])
    return _placed(lifter, view, ToMap(), (view.channels, *sides), like)


def arranged(lifter: Lifter, view: View, kind: type[Shape], layout: Iterable[Group]) -> View:
    """The same view, of a tensor of this kind with these axes."""
    new = tuple(layout)
    kind = Vector if len(new) == 1 else Map if kind is Vector else kind
    if view.kind is kind and view.layout == new:
        return view
    if not 1 <= len(new) <= MOST_AXES or has_batch(flat(new)):
        raise Refusal("mixes the batch with other axes, or has too many of them")
    view = out_of_windows(lifter, view)
    if missing := tuple([atom for atom in flat(new) if atom not in flat(view.layout)]):
        view = _filled(lifter, view, missing)
    if view.kind is kind and view.layout == new:
        return view
    if op := _named(view.kind, view.layout, kind, new):
        return _placed(lifter, view, op, new)
    if regained := _sides_regained(lifter, view, new):
        return arranged(lifter, regained, kind, new)
    in_order = flat(view.layout) == flat(new) and not any(atom.follows for atom in flat(new))
    if view.kind is Vector and kind is Map and in_order:
        return _placed(lifter, view, Reshape(shape=tuple(map(size_of, new))), new)
    placed = replace(view, tensor=_rearranged(lifter, view, kind, new), layout=new)
    lifter.note_sides(placed)
    return placed


def _filled(lifter: Lifter, view: View, missing: Group) -> View:
    """With the copies that the source only strides over."""
    if len(view.layout) == MOST_AXES:
        view = arranged(lifter, view, Map, (view.channels, flat(view.positions)))
    ones = lifter.emit(ToPower(number=0), lifter.source(Indices(count=size_of(missing))))
    own = " ".join("cmn"[: len(view.layout)])
    op = Einsum(pattern=f"b {own}, b r -> b {own} r", kind="map")
    tensor = lifter.emit(op, view.tensor, ones)
    if any(atom.follows for atom in missing):
        lifter.hold(tensor)
    return View(tensor, (*view.layout, missing), view.axes)


def out_of_windows(lifter: Lifter, view: View) -> View:
    if view.kind is not Windows:
        return view
    grid, interleaved, shift = lifter.cuts[view.tensor]
    half = len(view.layout) // 2
    pairs = zip(view.layout[:half], view.layout[half:-1], strict=True)
    sides = [inner + outer if interleaved else outer + inner for outer, inner in pairs]
    layout, op = (*sides, view.channels), JoinWindows(shift=shift, interleaved=interleaved)
    zeros = [size_of(side) - size for side, size in zip(sides, grid.shape, strict=False)]
    if not any(zeros) and not any(shift):
        return _placed(lifter, view, op, layout, grid)
    tensor = lifter.move(op, view, grid)
    for name, step in zip(grid.shape.axis_names(), shift, strict=False):
        tensor = lifter.emit(Roll(along=name[1:], shift=-step), tensor) if step else tensor
    tensor = padded_grid(lifter, tensor, zeros)
    if any(zeros) and lifter.refilled is not None:
        lifter.refilled.add(lifter.maker[tensor].inputs[0])
    return View(tensor, layout, view.axes)


def padded_grid(lifter: Lifter, grid: Tensor, zeros: Sequence[int]) -> Tensor:
    """With zeros at the end of each side."""
    for op in (ToMap(), ZeroPad(before=(0,), after=tuple(zeros)), ToGrid()) if any(zeros) else ():
        grid = lifter.emit(op, grid)
    return grid


def unpadded_grid(lifter: Lifter, grid: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
    """Undoes `padded_grid`."""
    last = lifter.maker.get(grid)
    step = (
        lifter.maker.get(last.inputs[0])
        if last and isinstance(last.op, ToGrid | ToTokens)
        else None
    )
    if (
        not step
        or type(step.op) is not ZeroPad
        or any(step.op.before)
        or len(grid.shape) != len(step.op.after) + 1
    ):
        return None
    first = lifter.maker.get(step.inputs[0])
    if first and isinstance(first.op, ToMap) and len(first.inputs) == 1:
        return first.inputs[0], step.op.after
    return lifter.add(ToGrid(), step.inputs, step.scope, lifter.times[step], {}).outputs[
        0
    ], step.op.after


def in_windows(lifter: Lifter, view: View, counts: Group, window: Group, channels: Group) -> View:
    """As windows: square ones if that is how the atoms lie, and else runs of a sequence."""
    if view.kind is Windows:
        half = len(view.layout) // 2
        if (flat(view.layout[half:-1]), view.channels) == (window, channels):
            return view
        view = out_of_windows(lifter, view)
    order = tuple([atom for atom in flat(view.layout) if atom not in channels])
    parts = runs((order,), (counts, window))
    outer, inner, sides, interleaved = [counts], [window], [counts + window], False
    if len(parts) in (4, 6) and (counts, window) in (
        (flat(parts[::2]), flat(parts[1::2])),
        (flat(parts[1::2]), flat(parts[::2])),
    ):
        interleaved = parts[0][0] in window
        outer, inner = parts[interleaved::2], parts[1 - interleaved :: 2]
        sides = [a + b for a, b in zip(parts[::2], parts[1::2], strict=True)]
        if interleaved and any(atom.follows for atom in counts):
            outer, inner, sides, interleaved = [counts], [window], [counts + window], False
    grid = arranged(lifter, view, Tokens, (*sides, channels))
    fixed = outer if interleaved else inner
    size, shift = tuple(map(size_of, fixed)), [0] * len(sides)
    may_pad = not interleaved and lifter.refilled is not None
    if may_pad and (found := unpadded_grid(lifter, grid.tensor)):
        pairs = zip(found[0].shape, found[1], size, strict=False)
        if all(zeros < length <= side for side, zeros, length in pairs):
            grid = replace(grid, tensor=found[0])
    while not interleaved and (step := lifter.made_by(grid, Roll)):
        assert isinstance(step.op, Roll)
        place = step.op.axis(grid.tensor.shape)
        if (
            place == len(sides)
            or shift[place]
            or not 0 < -step.op.shift < size[place] < grid.tensor.shape[place]
        ):
            break
        shift[place], grid = -step.op.shift, replace(grid, tensor=step.inputs[0])
    op = ToWindows(size=size, shift=tuple(shift), interleaved=interleaved)
    result = _placed(lifter, grid, op, (*outer, *inner, channels))
    lifter.cuts[result.tensor] = Cut(grid.tensor, interleaved, tuple(shift))
    if any(atom.follows for atom in flat(fixed)):
        lifter.hold(result.tensor)
    return result


def in_runs(lifter: Lifter, view: View, counts: Group, window: Group, channels: Group) -> View:
    """As windows of a sequence, however the atoms lie."""
    view = arranged(lifter, view, Tokens, (counts + window, channels))
    return in_windows(lifter, view, counts, window, channels)


def own_layout(view: View) -> tuple[type[Shape], Groups] | None:
    """How a spec's tensor would lie if it lay as the source's."""
    axes = view.axes
    if len(axes) < 2 or len(axes[0]) != 1 or not axes[0][0].is_batch:
        return None
    if len(axes) == 2:
        return Vector, axes[1:]
    first, last = (set(view.channels) == set(axes[end]) for end in (1, -1))
    is_last = last if first != last else issubclass(view.kind, Tokens)
    return Tokens if is_last else Map, axes[1:]


def settled(lifter: Lifter, view: View) -> View:
    """Laid out as the source has it if a named operation does that, and else as it is."""
    if view.kind is Windows and flat(view.layout) != unbatched(flat(view.axes)):
        own = own_layout(view)
        if own and len(own[1]) <= MOST_AXES and view.channels in own[1]:
            view = out_of_windows(lifter, view)
    own = own_layout(view)
    if not own or own == (view.kind, view.layout) or view.kind is Windows or view.repeated:
        return view
    kind, layout = own
    is_local = not view.origin or view.origin.scope in (lifter.call.scope, lifter.caller)
    if is_local and kind is view.kind is Tokens and layout == (flat(view.positions), view.channels):
        return view  # A grid that one module flattens for a while keeps its sides.
    if len(layout) > MOST_AXES or not (op := _named(view.kind, view.layout, kind, layout)):
        return view
    return _placed(lifter, view, op, layout)


def as_in_source(lifter: Lifter, view: View, kind: type[Shape] | None = None) -> View:
    """Laid out as the source has it. A tensor that depends on no input has a batch of one."""
    if view.axes and not view.axes[0] and not has_batch(flat(view.axes)):
        own = own_layout(view.having(((lifter.batch,), *view.axes[1:])))
    else:
        own = own_layout(view)
    if not own:
        raise Refusal("needs a tensor whose first axis is not the batch alone")
    return arranged(lifter, view, kind or own[0], own[1])


def squeezed(groups: Iterable[Group], most: int) -> Groups:
    """Without the batch and empty axes, and with the first ones joined if there are too many."""
    kept = [group for group in map(unbatched, groups) if group]
    extra = max(len(kept) - most, 0) + 1
    return (flat(kept[:extra]), *kept[extra:]) if kept else ()


def on_channels(lifter: Lifter, view: View, dim: int, takes: Sequence[type[Shape]]) -> View:
    """With this axis as the channels of a kind of tensor that an operation `takes`."""
    dim %= len(view.axes)
    channels, rest = view.axes[dim], view.axes[:dim] + view.axes[dim + 1 :]
    if has_batch(channels):
        raise Refusal("works across the samples of a batch")
    real = flat(view.layout)
    positions = tuple([atom for atom in flat(rest) if atom in real])
    if view.channels == channels:
        parts = runs((flat(view.positions),), (positions,))
        if view.kind is Windows and len(parts) > 1:
            view = out_of_windows(lifter, view)
        elif Tokens in takes and len(parts) == 4 and rest and unbatched(flat(rest[:-1])):
            counts, window = (
                flat(parts_in(positions, parts)[:2]),
                flat(parts_in(positions, parts)[2:]),
            )
            if {parts[0][0] in counts, parts[2][0] in counts} != {
                True,
                False,
            } and not view.repeated:
                return in_windows(lifter, view, counts, window, channels)
    tried = settled(lifter, view)
    for each in tried, view:
        if each.channels == channels and issubclass(each.kind, tuple(takes)):
            return each
    if view.channels == channels and view.kind is not Windows:
        sides = view.positions
    else:
        sides = squeezed([tuple([a for a in g if a in real]) for g in rest], MOST_AXES - 1)
    if not sides and Vector not in takes:
        sides = ((),)
    if Tokens in takes and (dim != 1 or Map not in takes or len(view.axes) == 2):
        return arranged(lifter, view, Tokens, (*sides, channels))
    return arranged(lifter, view, Map, (channels, *sides))


def parts_in(order: Group, parts: Iterable[Group]) -> list[Group]:
    return sorted(parts, key=lambda part: order.index(part[0]))
