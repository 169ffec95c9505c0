"""Cuts and joins the atoms of views, to reshape one or to line several up."""

from __future__ import annotations

from collections.abc import Sequence

from archdsl.importer.lift.arranging import MOST_AXES, arranged, out_of_windows, settled, squeezed
from archdsl.importer.lift.lifter import Lifter
from archdsl.importer.lift.views import (
    Atom,
    Group,
    Refusal,
    Tangled,
    View,
    cut,
    flat,
    has_batch,
    holds_run,
    unbatched,
)
from archdsl.ir.shapes import Tokens


def fused(lifter: Lifter, view: View, run: Group) -> View:
    """With one atom in the place of these neighbours."""
    if len(run) < 2:
        return view
    if has_batch(run):
        raise Refusal("mixes the batch with other axes")
    if not holds_run(view.layout, run) and not set(run).isdisjoint(flat(view.layout)):
        view = settled(lifter, view)
    if not holds_run(view.layout, run) and not set(run).isdisjoint(flat(view.layout)):
        view = out_of_windows(lifter, view)
        rest = [tuple([atom for atom in group if atom not in run]) for group in view.positions]
        channels = tuple([atom for atom in view.channels if atom not in run])
        if channels == view.channels and channels:
            sides = (*squeezed(rest, MOST_AXES - 2), run)
        else:
            sides, channels = squeezed([*rest, channels], MOST_AXES - 1), run
        layout = (*sides, channels) if view.kind is Tokens else (channels, *sides)
        view = arranged(lifter, view, view.kind, layout)
    return view.joining(run)


def reshaped(
    lifter: Lifter, view: View, sizes: Sequence[int], others: Sequence[int] | None = None
) -> View:
    while True:
        atoms = flat(view.axes)
        try:
            pieces, axes = cut(atoms, sizes, others or sizes)
        except Tangled as tangle:
            view = fused(lifter, view, tangle.run)
        else:
            return view.renaming(dict(zip(atoms, pieces, strict=True))).having(axes)


def matched(
    lifter: Lifter, views: Sequence[View], labels: Sequence[Sequence[object]]
) -> list[View]:
    """The views with the same atoms in all axes of one label, except where an axis has size 1."""
    if len({(view.axes, *own) for view, own in zip(views, labels, strict=True)}) == 1:
        return list(views)
    views = [
        view.renaming({a: (Atom(a.size, a.other),) for a in unbatched(flat(view.axes))})
        for view in views
    ]
    for label in dict.fromkeys([label for each in labels for label in each]):
        places = [(i, list(each).index(label)) for i, each in enumerate(labels) if label in each]
        places = [(i, dim) for i, dim in places if views[i].axes[dim]]
        for i, dim in places[1:]:
            _match(lifter, views, places[0], (i, dim))
    return views


def _match(lifter: Lifter, views: list[View], *places: tuple[int, int]) -> None:
    (first, first_dim), (second, second_dim) = places
    a, b = views[first].axes[first_dim], views[second].axes[second_dim]
    try:
        own, theirs = [[atom.size for atom in group] for group in (a, b)]
        pieces, _ = cut(a, theirs, [atom.other for atom in b])
        counterparts, _ = cut(b, own, [atom.other for atom in a])
    except Tangled:
        views[second] = fused(lifter, views[second], unbatched(b))
        if len(unbatched(b)) < 2:
            raise Refusal("mixes the batch with other axes") from None
        return _match(lifter, views, *places)
    real = {atom for view in views for atom in flat(view.layout)}
    new = dict(zip(a + b, pieces + counterparts, strict=True))
    real |= {piece for atom in real & new.keys() for piece in new[atom]}
    same: dict[Atom, Group] = {}
    for x, y in zip(flat(pieces), flat(counterparts), strict=True):
        if (x.is_batch and y in real) or (y.is_batch and x in real):
            raise Refusal("mixes the batch with other axes")
        same[x] = same[y] = (y if y.is_batch or (y.follows and not x.follows) else x,)
    views[:] = [view.renaming(new).renaming(same) for view in views]
    return None
