"""Matches two running modules' layers by how they are connected, whatever their names and order.

Each of the model's layers, as it runs, takes the source's layer of its shape that reads from the
same layers. Parallel branches are told apart by their names, then by what lies after them.
"""

from __future__ import annotations

from functools import partial
from typing import TypeAlias

from archdsl.runtime.weights.agreement import Agreement
from archdsl.runtime.weights.flow import Flow, Route
from archdsl.runtime.weights.layers import Layer, Misfit, Pairs, misfit

_DEPTH = 16
_Reader: TypeAlias = Layer | int
"""A layer, or the position of an output."""


def match_graphs(ours: Flow, theirs: Flow, given: Pairs) -> Pairs:
    """The source's layer for each of the model's that ran and is not fresh, starting at `given`."""
    pairs, taken = dict(given), set(given.values())
    waiting = {layer: theirs.parents(layer) for layer in theirs.uses if layer not in taken}
    agreement = Agreement(list(ours.uses), list(theirs.uses))
    our_view, their_view = _Outlook(ours), _Outlook(theirs)

    def likeness(layer: Layer, other: Layer) -> tuple[object, ...]:
        ahead = [
            sum(
                our_view.seen(layer, n, detail) == their_view.seen(other, n, detail)
                for n in range(_DEPTH)
            )
            for detail in range(3)
        ]
        return ahead[0], not agreement.objection(layer, other), *ahead[1:], layer.path == other.path

    for layer in ours.uses:
        if layer in pairs or layer.fresh:
            continue
        parents = {pairs.get(parent) for parent in ours.parents(layer)}
        ready = {x: len(parents ^ before) for x, before in waiting.items() if before <= taken}
        if not ready:
            raise Misfit.missing(layer)
        fitting = [x for x in ready if not misfit(layer, x)]
        if not fitting:
            nearest = min(ready, key=lambda x: (ready[x], x.kind != layer.kind))
            raise Misfit(misfit(layer, nearest) or "", layer, nearest)
        least = min(ready[x] for x in fitting)
        tied = [x for x in fitting if ready[x] == least]
        pairs[layer] = max(tied, key=partial(likeness, layer)) if len(tied) > 1 else tied[0]
        taken.add(pairs[layer])
        del waiting[pairs[layer]]
    return pairs


class _Outlook:
    """What lies after a layer, as a hash."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._known: dict[tuple[Layer, int, int], int] = {}
        self._readers: dict[Layer | None, list[tuple[_Reader, Route]]] = {}
        for layer, uses in flow.uses.items():
            for use in uses:
                for source, route in use.sources.items():
                    self._readers.setdefault(source, []).append((layer, route))
        for position, (value, _) in enumerate(flow.outputs):
            for source, route in flow.sources.get(value, {}).items():
                self._readers.setdefault(source, []).append((position, route))

    def seen(self, layer: _Reader, depth: int, detail: int) -> int:
        """Detail 0 is the layers' sizes, 1 adds places in joins, and 2 adds the operations."""
        if isinstance(layer, int):
            return layer if detail else 0
        if (layer, depth, detail) not in self._known:
            own: object = None
            if detail == 2:
                use = self._flow.uses[layer][0]
                own = use.settings, frozenset(route.operations for route in use.sources.values())
            ahead = sorted(
                hash((self.seen(reader, depth - 1, detail), route[:detail]))
                for reader, route in (self._readers.get(layer, []) if depth else [])
            )
            self._known[layer, depth, detail] = hash((layer.size, own, *ahead))
        return self._known[layer, depth, detail]
