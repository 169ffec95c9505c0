"""Where the model's names and the checkpoint's agree: in full, after a prefix, or in a word."""

from __future__ import annotations

from collections import Counter
from itertools import product
from typing import TypeAlias

from archdsl.runtime.weights.layers import Layer, Pairs, Size, common_path
from archdsl.runtime.weights.modules import Module, by_number, jobs, module_tree, sizes
from archdsl.runtime.weights.names import LAYER_TYPES, PARTS, counts_upwards, place, words

_Numbers: TypeAlias = dict[str, set[str]]


def same_names(ours: list[Layer], theirs: list[Layer], strip_ours: bool = True) -> Pairs | None:
    """Each of our layers with its namesake, if all have one once a prefix is taken off."""
    our_cuts = range(len(common_path(ours)) + 1 if strip_ours else 1)
    for i, j in product(our_cuts, range(len(common_path(theirs)) + 1)):
        by_path = {layer.path[j:]: layer for layer in theirs}
        if all(layer.path[i:] in by_path for layer in ours):
            return {layer: by_path[layer.path[i:]] for layer in ours}
    return None


class Agreement:
    """What names say of a match when only some of them agree.

    A word marks layers if both sides give it to equally many, or to equally many of one size. A
    layer can then only be filled by one with the same marks: `mu` by `fc_mu`, and not by `logvar`.
    A word such as `block` counts only if both sides give it to layers of just the same sizes.
    """

    def __init__(self, ours: list[Layer], theirs: list[Layer]) -> None:
        our_series = [m.series() for m in module_tree(ours).walk() if len(m.children) > 1]
        unsorted = [
            (name, members)
            for series in our_series
            for name, members in series.items()
            if members != by_number(members)
        ]
        self._unsorted_sizes = {sizes(members) for _, members in unsorted}
        our_numbers, their_numbers = _numbers(ours), _numbers(theirs)
        shared = {name for name in our_numbers if our_numbers[name] == their_numbers.get(name)}
        # Numbers that rise in the model may only count its layers. Any others were chosen.
        chosen = shared & {name for name, _ in unsorted}
        chosen |= {name for name in shared if len(our_numbers[name]) == 1 and _tells(name)}
        self._rising = {name for name in shared - chosen if _tells(name)}
        self._marks = _marks(ours, theirs, chosen)
        self._jobs = jobs(ours) | jobs(theirs)

    def objection(self, ours: Layer, theirs: Layer) -> str | None:
        job, other = self._jobs.get(ours), self._jobs.get(theirs)
        if job and other and job != other:
            return f"the model's {ours.main} is a {job}, but the checkpoint's {theirs.main} is not"
        a, b = self._marks[ours], self._marks[theirs]
        if a == b:
            return None
        return (
            f"the model's {ours.main} stands where the checkpoint has `{theirs.main.key}`, but "
            f"only one of them is under `{min(a ^ b)}`, a name that both sides use"
        )

    def rises(self, series: str, members: list[Module], parent: Module) -> bool:
        """Whether the checkpoint's series can be trusted to be numbered in running order."""
        if not series or series in self._rising:
            return True
        if self._unsorted_sizes and sizes(members) in self._unsorted_sizes:
            return False
        return counts_upwards(series, parent.name)


def _tells(name: str) -> bool:
    return bool(words(name) - LAYER_TYPES)


def _numbers(layers: list[Layer]) -> _Numbers:
    numbers: _Numbers = {}
    for name in {name for layer in layers for name in layer.path}:
        if numbered := place(name):
            numbers.setdefault(numbered.series, set()).add(name)
    return numbers


def _marks(ours: list[Layer], theirs: list[Layer], chosen: set[str]) -> dict[Layer, set[str]]:
    said: dict[Layer, set[str]] = {}
    whole_names: set[str] = set()
    counts: list[Counter[tuple[str, Size | None]]] = []
    for layers in (ours, theirs):
        start = len(common_path(layers))
        for layer in layers:
            said[layer] = set()
            for name in layer.path[start:]:
                numbered = place(name)
                if numbered.series in chosen if numbered else _tells(name):
                    said[layer].add(name)
                    whole_names |= {name} if layers is ours else set()
                said[layer] |= words(numbered.series if numbered else name) - LAYER_TYPES
        counts.append(Counter((w, s) for x in layers for w in said[x] for s in (x.size, None)))
    equal = {key for key, count in counts[0].items() if count == counts[1][key]}
    loose = {word for word, _ in (counts[0].keys() | counts[1].keys()) - equal} & PARTS
    equal = {(word, size) for word, size in equal if word not in loose}
    everywhere = {word for word in whole_names if (word, None) in equal}
    return {
        layer: {word for word in own if word in everywhere or (word, layer.size) in equal}
        for layer, own in said.items()
    }
