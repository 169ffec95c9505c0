"""Puts a checkpoint's layers in the model's order, if exactly one order is possible.

Module names form a tree, and `rules` says what is known of the order of each one's children. Every
order that the rules allow is tried against the model's shapes and the names that both sides use.
Those that depart least from the file are kept. If several remain, three more facts apply: `bn1` is
next to `conv1`, a transformer block begins and ends where the model's does, and the repeats of a
block are built alike. Unless exactly one order is then left, the checkpoint is refused.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from archdsl.diagnostics import ArchError
from archdsl.runtime.weights.agreement import Agreement
from archdsl.runtime.weights.layers import Layer, Misfit, Pairs, common_path, misfit
from archdsl.runtime.weights.modules import (
    Module,
    jobs,
    kept_its_order,
    module_tree,
    parallel_layers,
    twin_lists,
)
from archdsl.runtime.weights.names import SHORTCUTS, place, words
from archdsl.runtime.weights.rules import Reading, Rules, Run

_MOST_STATES = 500


class Ambiguous(ArchError):
    def __init__(self, ours: Layer, first: Layer, second: Layer) -> None:
        self.message = (
            f"the model's {ours.main} could be the checkpoint's {first.main.title} "
            f"or {second.main.title}"
        )
        super().__init__(self.message)
        self.ours, self.first = ours, first

    @classmethod
    def between(cls, ours: Iterable[Layer], a: Iterable[Layer], b: Iterable[Layer]) -> Ambiguous:
        return cls(*next(t for t in zip(ours, a, b, strict=False) if t[1] is not t[2]))


class _Order(NamedTuple):
    layers: tuple[Layer, ...]
    tier: int = 0
    """The last tier that any module needed. Where one departs, those around it may as well."""


_Taken: TypeAlias = tuple[int, ...]
"""How many members of each run have been placed: from its end, if negative."""


def align(ours: list[Layer], theirs: list[Layer], open_end: bool) -> Pairs:
    """Matches layers by position. For a fresh layer, any of the same kind will do.

    With `open_end`, the checkpoint may go on after the model ends.
    """
    root, parallel = module_tree(theirs), list(parallel_layers(theirs))
    ours = _by_jobs(ours) if parallel else ours
    rules = Rules(Agreement(ours, theirs), kept_its_order(theirs))
    search = _Search(root, ours, open_end, rules)
    if not rules.in_order and not search.settled:
        # Where nothing fits, the stricter search also stops nearer to the real fault.
        paired = _Search(root, ours, open_end, replace(rules, paired=True))
        if not search.found or search.is_narrowed_by(paired):
            search = paired
    if len(search.found) > 1 and parallel:
        whole = _Search(root, ours, open_end, replace(search.rules, whole_blocks=True))
        search = whole if search.is_narrowed_by(whole) else search
    if len(search.found) > 1:
        alike = _Search(root, ours, open_end, replace(search.rules, fixed=search.forced_orders()))
        search = alike if search.is_narrowed_by(alike) else search
    if not search.found:
        raise search.furthest_misfit()
    if len(search.found) > 1:
        raise Ambiguous.between(ours, *(order.layers for order in search.found))
    layers = search.found[0].layers
    if len(layers) < len(ours):
        raise Misfit.missing(ours[len(layers)])
    pairs = dict(zip(ours, layers, strict=True))
    _check_lists(root, pairs)
    _check_gates(parallel, pairs)
    return pairs


def _check_lists(root: Module, pairs: Pairs) -> None:
    """Refuses two lists that fit both one after the other and in step.

    A file holds them the same way in either case, so it takes a module of the model's for each.
    """
    filling = {theirs: ours for ours, theirs in pairs.items()}
    position = {theirs: i for i, theirs in enumerate(filling)}

    def in_order(*modules: Module) -> list[Layer]:
        return sorted((x for module in modules for x in module.layers()), key=position.__getitem__)

    for lists in twin_lists(root):
        if not all(layer in filling for module in lists for layer in module.layers()):
            continue
        a, b = sorted(lists, key=lambda module: position[in_order(module)[0]])
        chosen = in_order(a, b)
        ours = [filling[layer] for layer in chosen]
        homes = [common_path(map(filling.__getitem__, module.layers())) for module in lists]
        if all(home != common_path(ours) and not home[-1].isdecimal() for home in homes):
            continue
        items = (module.children[str(i)] for i in range(len(a.children)) for module in (a, b))
        in_step = [layer for item in items for layer in in_order(item)]
        if in_step != chosen and not any(map(misfit, ours, in_step)):
            raise Ambiguous.between(ours, chosen, in_step)


def _by_jobs(ours: list[Layer]) -> list[Layer]:
    """With each query before its key and its value, however the spec lists them."""
    position = {layer: n for n, layer in enumerate(ours)}
    ordered = list(ours)
    for group in parallel_layers(ours):
        for n, layer in zip(sorted(position[x] for x in group), group, strict=True):
            ordered[n] = layer
    return ordered


def _check_gates(parallel: list[dict[Layer, str]], pairs: Pairs) -> None:
    """A gated MLP is written with either factor first, so the model must say which is the gate."""
    filling = {source: layer for layer, source in pairs.items() if not layer.fresh}
    for gate, up, _ in (group for group in parallel if "gate" in group.values()):
        if gate in filling and up in filling and gate.size == up.size and gate.kind[1]:
            a, b = (words(filling[layer].name) for layer in (gate, up))
            if "gate" not in a - b and "up" not in b - a:
                raise Ambiguous(filling[gate], gate, up)


def _spans(ours: list[Layer]) -> set[tuple[int, int]]:
    """Where each of the model's numbered modules starts and ends."""
    position = {layer: n for n, layer in enumerate(ours)}
    numbered = (module.layers() for module in module_tree(ours).walk() if place(module.name))
    return {(position[layers[0]], position[layers[-1]] + 1) for layers in numbered}


def _best(orders: list[_Order]) -> list[_Order]:
    """Up to two different orders, of those that depart least."""
    if len(orders) < 2:
        return orders
    least = min(order.tier for order in orders)
    return list(dict.fromkeys(order for order in orders if order.tier == least))[:2]


def _next_members(run: Run, taken: int) -> Iterator[tuple[Module, int]]:
    if abs(taken) < len(run.members):
        if taken >= 0:
            yield run.members[taken], taken + 1
        if taken < 0 or (taken == 0 and run.reversible and len(run.members) > 1):
            yield run.members[taken - 1], taken - 1


class _Search:
    def __init__(self, root: Module, ours: list[Layer], open_end: bool, rules: Rules) -> None:
        self._ours, self._open_end, self.rules = ours, open_end, rules
        self._names_shortcuts = any(module.name in SHORTCUTS for module in root.walk())
        self._tiers: dict[Module, list[list[Reading]]] = {}
        self._known: dict[tuple[Module, int], list[_Order]] = {}
        self._misfits: list[tuple[tuple[int, ...], Misfit]] = []
        """Each with its position, and how much the two layers have in common."""
        self._spans = _spans(ours) if rules.whole_blocks else set()
        self._attending = jobs(root.layers()).keys() if rules.whole_blocks else set()
        self.found = self._orders(root, 0)

    @property
    def settled(self) -> bool:
        return len(self.found) == 1

    def is_narrowed_by(self, stricter: _Search) -> bool:
        return bool(stricter.found) and stricter.found[0].tier <= self.found[0].tier

    def furthest_misfit(self) -> Misfit:
        return max(self._misfits, key=operator.itemgetter(0))[1]

    def forced_orders(self) -> dict[object, tuple[str, ...]]:
        """For a block's repeats, the one order of children that some of them must have."""
        possible: dict[Module, list[_Order]] = {}
        for (module, _), orders in self._known.items():
            possible.setdefault(module, []).extend(orders)
        forced: dict[object, set[tuple[str, ...]]] = {}
        for module, orders in possible.items():
            if len(orders) == 1 and len(module.children) > 1:
                depth = len(module.path)
                names = dict.fromkeys((*layer.path, "")[depth] for layer in orders[0].layers)
                if len(names) == len(module.children):
                    forced.setdefault(module.pattern(), set()).add(tuple(names))
        return {pattern: known.pop() for pattern, known in forced.items() if len(known) == 1}

    def _orders(self, module: Module, start: int) -> list[_Order]:
        """Up to two orders in which a module's layers fit the model's from `start` on."""
        if (module, start) not in self._known:
            if layer := module.leaf:
                found = [_Order((layer,))] * self._fits(layer, start)
            else:
                found = [] if self._straddles(module, start) else self._by_tiers(module, start)
            self._known[module, start] = found
        return self._known[module, start]

    def _straddles(self, module: Module, start: int) -> bool:
        """Norms before attention and the MLP, or after them, differ in nothing else."""
        if not (self._spans and place(module.name)):
            return False
        layers = module.layers()
        end = start + len(layers)
        return not self._attending.isdisjoint(layers) and any(
            a < start < b < end or start < a < end < b for a, b in self._spans
        )

    def _by_tiers(self, module: Module, start: int) -> list[_Order]:
        if module not in self._tiers:
            self._tiers[module] = self.rules.tiers(module)
        found: list[_Order] = []
        tried: list[Reading] = []
        for tier, readings in enumerate(self._tiers[module]):
            if found and found[0].tier < tier:
                break
            for reading in readings:
                if reading not in tried:
                    tried.append(reading)
                    found = _best(found + self._interleavings(reading, start, tier))
        return found

    def _fits(self, theirs: Layer, position: int) -> bool:
        if position == len(self._ours):
            self._misfits.append(((position,), Misfit.left_over(theirs)))
            return False
        ours = self._ours[position]
        alike = ours.kind == theirs.kind
        problem = None if alike and ours.fresh else misfit(ours, theirs)
        same_shapes = not problem
        if self._names_shortcuts and "shortcut" in ours.path and SHORTCUTS.isdisjoint(theirs.path):
            alike = False
            problem = problem or (
                f"the checkpoint's {theirs.main} is in no shortcut, as the model's {ours.main} is"
            )
        if not ours.fresh and (objection := self.rules.agreement.objection(ours, theirs)):
            alike = False
            problem = problem or objection
        if problem and (not self._misfits or position >= self._misfits[-1][0][0]):
            a, b = ours.main.tensor.shape, theirs.main.tensor.shape
            rank = (position, alike, same_shapes, len(a) == len(b), sum(map(operator.eq, a, b)))
            self._misfits.append((rank, Misfit(problem, ours, theirs)))
        return not problem

    def _interleavings(self, runs: Reading, start: int, tier: int) -> list[_Order]:
        states: dict[_Taken, list[_Order]] = {(0,) * len(runs): [_Order((), tier)]}
        complete: list[_Order] = []
        for _ in range(sum(len(run.members) for run in runs)):
            following: dict[_Taken, list[_Order]] = {}
            for taken, orders in states.items():
                position = start + len(orders[0].layers)
                if self._open_end and position == len(self._ours):
                    # A module that is cut short cannot show that a departure was right.
                    complete += orders * (tier == 0)
                    continue
                for i, run in enumerate(runs):
                    for member, count in _next_members(run, taken[i]):
                        if more := self._orders(member, position):
                            state = (*taken[:i], count, *taken[i + 1 :])
                            longer = [
                                _Order(a.layers + b.layers, max(a.tier, b.tier))
                                for a in orders
                                for b in more
                            ]
                            following[state] = _best(following.get(state, []) + longer)
                if len(following) > _MOST_STATES:
                    if tier:
                        return []
                    first, second, *_ = (orders[0].layers for orders in following.values())
                    raise Ambiguous.between(self._ours[start:], first, second)
            if not (states := following):
                break
        return _best([*complete, *(order for orders in states.values() for order in orders)])
