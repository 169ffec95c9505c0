"""A source tensor as a view of a spec's tensor, so that moving axes about costs no operation.

Axes are factored into atoms. A view lists the atoms twice: as the spec's tensor has them, and as
the source's has. An axis of size 1 has no atom.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import TypeAlias

from archdsl.capture import Call
from archdsl.importer.listing import Tensor
from archdsl.ir.shapes import Capsules, Map, Shape


class Refusal(Exception):
    """Why a call has no form in the language, in words that follow a module's name."""


@dataclass(eq=False, frozen=True, slots=True)
class Atom:
    """`other` is its size in the trace of a larger input."""

    size: int
    other: int
    is_batch: bool = False

    @property
    def follows(self) -> bool:
        return self.size != self.other


Group: TypeAlias = tuple[Atom, ...]
Groups: TypeAlias = tuple[Group, ...]


class Tangled(Exception):
    """These neighbours must become one atom before the axis can be cut as it is asked."""

    def __init__(self, run: Group) -> None:
        self.run = run


def fresh(size: int, other: int | None = None) -> Group:
    return (Atom(size, other or size),) if size != 1 else ()


def size_of(group: Iterable[Atom]) -> int:
    return prod([atom.size for atom in group])


def other_of(group: Iterable[Atom]) -> int:
    return prod([atom.other for atom in group])


def flat(groups: Iterable[Group]) -> Group:
    return tuple([atom for group in groups for atom in group])


def unbatched(group: Iterable[Atom]) -> Group:
    return tuple([atom for atom in group if not atom.is_batch])


def has_batch(group: Group) -> bool:
    return any(atom.is_batch for atom in group)


def renamed(groups: Groups, new: Mapping[Atom, Group]) -> Groups:
    return tuple([flat([new.get(atom, (atom,)) for atom in group]) for group in groups])


def holds_run(groups: Groups, run: Group) -> bool:
    """Whether the atoms are neighbours, in this order, within one of the groups."""
    return any(run[0] in g and g[g.index(run[0]) :][: len(run)] == run for g in groups)


def with_item(groups: Groups, place: int, group: Group) -> Groups:
    return (*groups[:place], group, *groups[place + 1 :])


@dataclass(frozen=True, slots=True)
class View:
    """An atom that only `axes` has is the batch, or one along which the values repeat.

    `origin` is the call that last moved its axes, if they have moved since `tensor` was made.
    """

    tensor: Tensor
    layout: Groups
    axes: Groups
    origin: Call | None = None

    @property
    def kind(self) -> type[Shape]:
        """Capsules lie as a map with one side does."""
        return Map if type(self.tensor.shape) is Capsules else type(self.tensor.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.axes))

    @property
    def others(self) -> tuple[int, ...]:
        return tuple(map(other_of, self.axes))

    @property
    def channel_axis(self) -> int:
        return self.tensor.shape.channel_dim - 1

    @property
    def channels(self) -> Group:
        return flat(self.layout[self.channel_axis :][:1])

    @property
    def positions(self) -> Groups:
        return self.layout[: self.channel_axis] + self.layout[self.channel_axis + 1 :]

    @property
    def repeated(self) -> Group:
        real = flat(self.layout)
        return tuple([atom for atom in unbatched(flat(self.axes)) if atom not in real])

    def having(self, axes: Iterable[Group]) -> View:
        return View(self.tensor, self.layout, tuple(axes), self.origin)

    def on(self, tensor: Tensor) -> View:
        """The same view of a tensor that lies as this one does."""
        return View(tensor, self.layout, self.axes)

    def renaming(self, new: Mapping[Atom, Group]) -> View:
        return replace(self, layout=renamed(self.layout, new), axes=renamed(self.axes, new))

    def permuted(self, order: Iterable[int]) -> View:
        return self.having([self.axes[dim] for dim in order])

    def swapped(self, first: int, second: int) -> View:
        order = list(range(len(self.axes)))
        order[first], order[second] = order[second], order[first]
        return self.permuted(order)

    def of_rank(self, rank: int) -> View:
        return self.having(((),) * (rank - len(self.axes)) + self.axes)

    def joining(self, run: Group) -> View:
        """With one atom for a run, which must be a run in the layout too, or absent from it."""
        whole: dict[Atom, Group] = {run[0]: fresh(size_of(run), other_of(run))}
        return self.renaming(dict.fromkeys(run, ()) | whole)

    def sized(self, others: Sequence[int]) -> View:
        """Told the size of each axis on a larger input."""
        new = {
            group[0]: fresh(group[0].size, other)
            for group, other in zip(self.axes, others, strict=True)
            if len(group) == 1 and group[0].other != other and not group[0].is_batch
        }
        return self.renaming(new) if new else self


def cut(atoms: Group, sizes: Sequence[int], others: Sequence[int]) -> tuple[Groups, Groups]:
    """The pieces of each atom, and those pieces in groups of the given sizes."""
    ends = list(accumulate([atom.size for atom in atoms], mul, initial=1))
    marks = list(accumulate(sizes, mul, initial=1))
    every = sorted({*ends, *marks})
    for low, high in pairwise(every):
        if high % low:
            shared = set(ends) & set(marks)
            first, last = max(n for n in shared if n <= low), min(n for n in shared if n >= high)
            raise Tangled(atoms[ends.index(first) : ends.index(last)])
    pieces: list[Group] = []
    groups: list[list[Atom]] = [[] for _ in sizes]
    for atom, (start, stop) in zip(atoms, pairwise(ends), strict=True):
        steps, left, own = [n for n in every if start <= n <= stop], atom.other, list[Atom]()
        if atom.is_batch and len(steps) > 2:
            raise Refusal("cuts the batch into parts")
        for low, high in pairwise(steps):
            place = next(i for i in range(len(sizes)) if marks[i + 1] >= high)
            other = left if high == stop else max(others[place] // other_of(groups[place]), 1)
            left = max(left // other, 1)
            other = other if atom.follows else high // low
            own.append(atom if len(steps) == 2 else Atom(high // low, other))
            groups[place].append(own[-1])
        pieces.append(tuple(own))
    return tuple(pieces), tuple(map(tuple, groups))


def runs(*layouts: Groups) -> list[Group]:
    """The longest runs of atoms that stay together wherever one of them stands."""
    marks: dict[Atom, list[int]] = {}
    for place, layout in enumerate(layouts):
        for atom in flat(layout):
            marks.setdefault(atom, []).append(place)
    pairs = [{pair for group in layout for pair in pairwise(group)} for layout in layouts]
    found: list[Group] = []
    for atom, places in marks.items():
        last = found[-1][-1] if found else atom
        if marks[last] == places and all((last, atom) in pairs[place] for place in places):
            found[-1] += (atom,)
        else:
            found.append((atom,))
    return found
