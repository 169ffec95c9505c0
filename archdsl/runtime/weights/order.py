"""Puts a checkpoint's layers in the model's order, if exactly one order is possible.

Module names form a tree, and a module's layers stay together. Among its children, some orders are
known: the saved one, or, where the file has been sorted by name, that `conv1` precedes `conv2`.
Every interleaving of the known sequences is tried against the model's layers. If several fit, two
more facts apply: `bn1` is next to `conv1`, and the repeats of a block are built alike. Unless
exactly one order is then left, the checkpoint is refused.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from functools import partial
from typing import TypeAlias

from archdsl.diagnostics import ArchError
from archdsl.runtime.weights import modules
from archdsl.runtime.weights.layers import Layer, misfit
from archdsl.runtime.weights.modules import SHORTCUTS, Module, Rule

_MOST_STATES = 500

Order: TypeAlias = tuple[Layer, ...]


class Misfit(ArchError):
    """The first place where a checkpoint and a model part. Either side may have run out."""

    def __init__(self, message: str, ours: Layer | None, theirs: Layer | None) -> None:
        super().__init__(message)
        self.ours, self.theirs = ours, theirs


def left_over(theirs: Layer) -> Misfit:
    return Misfit(f"the checkpoint's {theirs.main} has no place in the model", None, theirs)


def align(ours: list[Layer], theirs: list[Layer], fresh: Collection[int], open_end: bool) -> Order:
    """The checkpoint's layer for each of the model's.

    At the positions in `fresh`, any layer of the same kind will do. With `open_end`, the
    checkpoint may go on after the model ends.
    """
    root = modules.module_tree(theirs)
    names_shortcuts = any(not SHORTCUTS.isdisjoint(layer.path) for layer in theirs)
    attempt = partial(_Search, root, ours, fresh, open_end, names_shortcuts)
    if modules.kept_its_order(root, theirs):
        search = attempt(modules.as_saved)
        if not search.found:
            search = attempt(modules.as_saved_but_side_parts)
    else:
        search = attempt(modules.by_number)
        if len(search.found) != 1:
            # Where nothing fits, the stricter search also stops nearer to the real fault.
            paired = attempt(modules.by_number_in_pairs)
            search = paired if paired.found or not search.found else search
    if len(search.found) > 1 and (alike := attempt(search.repeats_alike())).found:
        search = alike
    if not search.found:
        raise max(search.misfits, key=lambda pair: pair[0])[1]
    if len(search.found) > 1:
        raise _ambiguous(ours, *search.found)
    order = search.found[0]
    if len(order) < len(ours):
        missing = ours[len(order)]
        raise Misfit(f"the checkpoint has nothing for the model's {missing.main}", missing, None)
    return order


def _ambiguous(ours: list[Layer], first: Order, second: Order) -> ArchError:
    layer, a, b = next(t for t in zip(ours, first, second, strict=False) if t[1] is not t[2])
    return ArchError(
        f"the model's {layer.main} could be the checkpoint's `{a.main.key}` or `{b.main.key}`",
        "neither names nor shapes tell; load the file into the model that it came from, "
        "and pass that model's `state_dict()`, which is in order",
    )


class _Search:
    def __init__(
        self,
        root: Module,
        ours: list[Layer],
        fresh: Collection[int],
        open_end: bool,
        names_shortcuts: bool,
        rule: Rule,
    ) -> None:
        self._ours, self._fresh, self._open_end = ours, fresh, open_end
        self._rule, self._names_shortcuts = rule, names_shortcuts
        self._known: dict[tuple[Module, int], list[Order]] = {}
        self.misfits: list[tuple[tuple[int, ...], Misfit]] = []
        """Each with its position, and how much the two layers have in common."""
        self.found = self.orders(root, 0)

    def repeats_alike(self) -> Rule:
        """The rule, and that a block's repeats have the one order that some of them must have."""
        possible: dict[Module, list[Order]] = {}
        for (module, _), orders in self._known.items():
            possible.setdefault(module, []).extend(orders)
        forced: dict[object, set[tuple[str, ...]]] = {}
        for module, orders in possible.items():
            if len(orders) == 1 and len(module.children) > 1:
                names = dict.fromkeys([(*x.path, "")[len(module.path)] for x in orders[0]])
                if len(names) == len(module.children):
                    forced.setdefault(module.pattern(), set()).add(tuple(names))

        def rule(module: Module) -> list[list[Module]]:
            known = forced.get(module.pattern(), ())
            if len(known) != 1:
                return self._rule(module)
            return [[module.children[name] for name in names] for names in known]

        return rule

    def orders(self, module: Module, start: int) -> list[Order]:
        """Up to two orders in which a module's layers fit the model's from `start` on."""
        if (module, start) not in self._known:
            if module.layer:
                found: list[Order] = [(module.layer,)] * self._fits(module.layer, start)
            else:
                found = self._interleavings(module, start)
            self._known[module, start] = found
        return self._known[module, start]

    def _fits(self, theirs: Layer, position: int) -> bool:
        if position == len(self._ours):
            self.misfits.append(((position,), left_over(theirs)))
            return False
        ours = self._ours[position]
        alike = ours.kind == theirs.kind
        problem = None if alike and position in self._fresh else misfit(ours, theirs)
        if self._names_shortcuts and "shortcut" in ours.path and SHORTCUTS.isdisjoint(theirs.path):
            alike = False
            problem = problem or (
                f"the checkpoint's {theirs.main} is in no shortcut, as the model's {ours.main} is"
            )
        if problem:
            a, b = ours.main.tensor.shape, theirs.main.tensor.shape
            rank = (position, alike, len(a) == len(b), sum(map(operator.eq, a, b)))
            self.misfits.append((rank, Misfit(problem, ours, theirs)))
        return not problem

    def _interleavings(self, module: Module, start: int) -> list[Order]:
        sequences = self._rule(module)
        states: dict[tuple[int, ...], list[Order]] = {(0,) * len(sequences): [()]}
        complete: list[Order] = []
        for _ in range(sum(map(len, sequences))):
            following: dict[tuple[int, ...], list[Order]] = {}
            for taken, orders in states.items():
                position = start + len(orders[0])
                if self._open_end and position == len(self._ours):
                    complete += orders
                    continue
                for i, sequence in enumerate(sequences):
                    if taken[i] == len(sequence):
                        continue
                    if more := self.orders(sequence[taken[i]], position):
                        known = following.setdefault(
                            (*taken[:i], taken[i] + 1, *taken[i + 1 :]), []
                        )
                        known += [before + after for before in orders for after in more]
                        del known[2:]
                if len(following) > _MOST_STATES:
                    first, second, *_ = following.values()
                    raise _ambiguous(self._ours[start:], first[0], second[0])
            states = following
        return [*complete, *(order for orders in states.values() for order in orders)][:2]
