"""The conditions under which a block has its form, and the numbers that find them out."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from typing import Any

from archdsl.ir.formulas import functions as f
from archdsl.ir.sizes import Variable
from archdsl.ir.terms import (
    OPAQUE,
    RUNTIME,
    Sum,
    Term,
    add,
    atoms_in,
    divide,
    free_in,
    holds,
    multiply,
    subtract,
    variable,
)


class Facts:
    """`conditions` are flags that all hold, each with the message of its `require`, if any.

    `pins` names the variables for which no formula was found, and which must keep their values.
    """

    def __init__(self, built_for: dict[str, Term], names: Iterator[int]) -> None:
        self.conditions: dict[Term, str] = {}
        self.found: list[Term] = []
        """The conditions that operations asked for, as against those that the spec wrote."""
        self.branches: set[Term] = set()
        """The conditions without which the spec takes another way, and does not fail."""
        self.pins: set[str] = set()
        self.needs: set[str] = set()
        """The variables that its layers and calls take."""
        self.in_shape_rule = False
        self.contradicted = False
        self._built_for, self._names = built_for, names
        self._equal: dict[str, Term] = {}
        self._results: dict[Hashable, tuple[Term, ...]] = {}

    def copy(self) -> Facts:
        copy = Facts(self._built_for, self._names)
        copy.conditions, copy.found, copy.pins = {**self.conditions}, [*self.found], {*self.pins}
        copy.branches, copy.needs, copy._equal = {*self.branches}, {*self.needs}, {**self._equal}
        return copy

    def fresh(self) -> str:
        """A name for an opaque term."""
        return str(next(self._names))

    def apply(self, function: Callable[[Term, Term], Term], a: Term, b: Term) -> Term:
        """Remembers its results, as an operation's rules repeat their sums for every side."""
        key = function, id(a), id(b)
        if key not in self._results:
            self._results[key] = function(a, b), a, b  # Kept alive, so their ids stay theirs.
        return self._results[key][0]

    def constants(self) -> dict[str, Term]:
        """The variables that the conditions hold to one value."""
        return {name: term for name, term in self._equal.items() if not isinstance(term, Sum)}

    def built(self, term: Term) -> Term:
        """The term with the sides that the module is built for, in place of those at run time."""
        if not holds(term, RUNTIME):
            return term
        sides = [name for name in free_in(term) if name[0] == "~"]
        return f.substituted(term, {s: self._built_for.get(s) or variable(s[1:], 1) for s in sides})

    def pin(self, term: Term) -> None:
        self.pins |= free_in(self.built(term))

    def assume(self, flag: Term, message: str = "", found: bool = True) -> None:
        flag = self.built(flag)
        if not free_in(flag) or flag in self.conditions:
            self.contradicted |= flag == 0
            return
        if holds(flag, OPAQUE):
            self.pin(flag)
            return
        atom, positive = f.polarity(flag)
        if atom.kind == "or" and not positive and not message:
            for operand in atom.operands:
                self.assume(f.negated(operand), found=found)
        elif self.simplified(flag) != 1:
            self.conditions[flag] = message
            self.found += [flag] * found
            if atom.kind == "variable":
                self._equal[atom.name] = int(positive)
            elif atom.kind == "==" and positive:
                self._solve(self.simplified(subtract(*atom.operands)))

    def _solve(self, zero: Term) -> None:
        for atom in atoms_in(zero):
            assert isinstance(zero, Sum)
            factor = zero.parts.get(((atom, 1),))
            if atom.kind == "variable" and factor in (1, -1):
                value = subtract(Sum({((atom, 1),): 1}, atom.free, 0), multiply(zero, factor))
                if atom.name not in free_in(value):
                    solved = {atom.name: value}
                    self._equal = {n: f.substituted(v, solved) for n, v in self._equal.items()}
                    self._equal |= solved
                    return

    def simplified(self, term: Term) -> Term:
        """The term given the equalities among the conditions. It serves for proofs only."""
        return f.substituted(f.expanded(term), self._equal) if self._equal else f.expanded(term)

    def essential(self, conditions: dict[Term, str]) -> dict[Term, str]:
        """Without the comparisons that the equalities imply."""
        return {
            flag: message
            for flag, message in conditions.items()
            if f.polarity(flag)[0].kind != "<" or self.simplified(flag) != 1
        }

    def prove_equal(self, a: Term, b: Term) -> bool:
        return a == b or self.simplified(a) == self.simplified(b)


def _arithmetic(
    on_values: Callable[[Any, Any], Any], on_terms: Callable[[Term, Term], Term], swap: bool = False
) -> Callable[[Formula, Any], Any]:
    def method(self: Formula, other: Any) -> Any:
        term: Term
        if type(other) is Formula:
            value, term = other.value, other.term
        elif isinstance(other, int | Fraction):
            value = term = other
        else:
            return NotImplemented
        if swap:
            value, term = on_values(value, self.value), self.facts.apply(on_terms, term, self.term)
        else:
            value, term = on_values(self.value, value), self.facts.apply(on_terms, self.term, term)
        return Formula(value, term, self.facts) if type(term) is Sum else value

    return method


def _comparison(
    on_values: Callable[[Any, Any], bool], on_terms: Callable[[Term, Term], Term]
) -> Callable[[Formula, Any], Any]:
    def method(self: Formula, other: Any) -> Any:
        value, term = (other.value, other.term) if type(other) is Formula else (other, other)
        if not isinstance(value, int | Fraction | float):
            return NotImplemented
        outcome = on_values(self.value, value)
        if self.facts.in_shape_rule and (self.term.holds & RUNTIME or holds(term, RUNTIME)):
            return outcome
        term = Fraction(str(term)) if type(term) is float else term
        flag = self.facts.apply(on_terms, self.term, term)
        return Formula(outcome, flag, self.facts) if type(flag) is Sum else outcome

    return method


class Formula(Variable):
    """A size, a rate or a flag as an operation sees it: its term, and its value in one instance."""

    __slots__ = ("facts", "term", "value")

    def __init__(self, value: Any, term: Sum, facts: Facts) -> None:
        self.value, self.term, self.facts = value, term, facts

    __add__ = __radd__ = _arithmetic(operator.add, add)
    __mul__ = __rmul__ = _arithmetic(operator.mul, multiply)
    __sub__, __rsub__ = (_arithmetic(operator.sub, subtract, swap) for swap in (False, True))
    __truediv__, __rtruediv__ = (_arithmetic(Fraction, divide, swap) for swap in (False, True))
    __floordiv__ = _arithmetic(operator.floordiv, f.floor_divide)
    __rfloordiv__ = _arithmetic(operator.floordiv, f.floor_divide, True)
    __mod__, __rmod__ = (_arithmetic(operator.mod, f.modulo, swap) for swap in (False, True))
    __pow__, __rpow__ = (_arithmetic(operator.pow, f.power, swap) for swap in (False, True))
    __eq__ = _comparison(operator.eq, f.equal)
    __ne__ = _comparison(operator.ne, lambda a, b: f.negated(f.equal(a, b)))
    __lt__ = _comparison(operator.lt, f.less)
    __gt__ = _comparison(operator.gt, lambda a, b: f.less(b, a))
    __le__ = _comparison(operator.le, lambda a, b: f.negated(f.less(b, a)))
    __ge__ = _comparison(operator.ge, lambda a, b: f.negated(f.less(a, b)))

    def __neg__(self) -> Any:
        return self * -1

    def __bool__(self) -> bool:
        if type(self.value) is not bool:
            return bool(self != 0)
        self.facts.assume(self.term if self.value else f.negated(self.term))
        return self.value

    def __index__(self) -> int:
        """Any other use takes the number as it is."""
        self.facts.pin(self.term)
        return operator.index(self.value)

    def __hash__(self) -> int:
        self.facts.pin(self.term)
        return hash(self.value)

    def now(self) -> int:
        return int(self.value)

    def larger(self, other: Any) -> Any:
        value, term = (other.value, other.term) if type(other) is Formula else (other, other)
        if term == 1 or self.facts.prove_equal(self.term, term):
            return self
        return Formula(max(self.value, value), f.extreme("max", self.term, term), self.facts)  # type: ignore[arg-type]

    def smaller(self, other: Any) -> Any:
        value, term = (other.value, other.term) if type(other) is Formula else (other, other)
        least, result = f.extreme("min", self.term, term), min(self.value, value)
        return Formula(result, least, self.facts) if type(least) is Sum else result

    def may_differ(self, other: Any) -> bool:
        term = other.term if type(other) is Formula else other
        runs = holds(self.term, RUNTIME) or holds(term, RUNTIME)
        return runs and not self.facts.prove_equal(self.term, term)
