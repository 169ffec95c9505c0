"""How a tensor's sizes run through the later units of a stage, in closed form."""

from __future__ import annotations

from typing import NamedTuple

from archdsl.ir.formulas.facts import Facts
from archdsl.ir.formulas.functions import opaque, substituted
from archdsl.ir.formulas.parts import Tensor
from archdsl.ir.terms import Term, add, free_in, multiply, subtract, variable


class Solution(NamedTuple):
    entering: Tensor
    """What enters the unit at the index. A size without a formula stays unknown."""
    last: Tensor


class Recurrence:
    """`first` is the first unit's result. `unknown` is like it, with a variable for each size."""

    def __init__(self, first: Tensor, counter: str) -> None:
        self._first, self._counter, self.index = first, counter, variable(counter, 1)
        channels = first.channel_axis
        self._names = [f"{'~' * (a != channels)}{counter}.{a}" for a in range(len(first.axes))]
        self.unknown = first._replace(axes=tuple([variable(name, 1) for name in self._names]))
        self.variables = {counter, *self._names, *[name.lstrip("~") for name in self._names]}

    def solve(self, result: Tensor, repeats: Term, facts: Facts) -> Solution | None:
        """`result` is what a later unit makes of `unknown`."""
        first, own = self._first, self.variables
        if result.kind is not first.kind or len(result.axes) != len(first.axes):
            return None

        def lost(whole: bool) -> Term:
            terms = [repeats, *first.axes, *first.stride, *result.axes, *result.stride]
            names = frozenset[str]().union(*map(free_in, terms)) - own
            return opaque(facts.fresh(), map(variable, names), whole)

        entering, last, places = [], [], (subtract(self.index, 1), subtract(repeats, 1))
        sizes = zip(self._names, first.axes, self.unknown.axes, result.axes, strict=True)
        for name, given, before, after in sizes:
            step = subtract(after, before)
            kept = substituted(after, {name.lstrip("~"): facts.built(given), name: given})
            if not step or kept == given:
                found = [given, given]
            elif own.isdisjoint(free_in(step)):
                found = [add(given, multiply(step, place)) for place in places]
            elif free_in(after) & own == {self._counter} and self._at(after, 0) == given:
                found = [self._at(after, place) for place in places]
            else:
                found = [before, lost(True)]
            entering.append(found[0])
            last.append(found[1])
        stride = first.stride
        if result.stride != stride:
            stride = tuple([lost(False) for _ in stride])
        return Solution(
            first._replace(axes=tuple(entering)), Tensor(first.kind, tuple(last), stride)
        )

    def _at(self, term: Term, index: Term) -> Term:
        return substituted(term, {self._counter: index})
