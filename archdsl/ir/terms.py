"""Formulas as sums of products, in a form that makes equal formulas look equal.

A term is a number or a `Sum`. A flag is a term that is 1 or 0. Whatever is no sum or product is an
`Atom`, which `functions` makes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fractions import Fraction
from math import lcm
from typing import Self, TypeAlias

Number: TypeAlias = int | Fraction
Bounds: TypeAlias = tuple[Number, Number] | None
HUGE = 2**62
"""Stands for no upper bound, as sizes are far below it."""

NAMED, OPAQUE, APPROXIMATE, RUNTIME = 1, 2, 4, 8
"""What a term may hold: a named part, one without a formula, a float, a side at run time."""
_NO_NAMES = frozenset[str]()


class Atom(str):
    """Its text is its identity. `free` has the names of the variables in it."""

    kind: str
    name: str
    operands: tuple[Term, ...]
    whole: bool
    bounds: Bounds
    free: frozenset[str]
    holds: int
    least: int | None
    """For a named part: it is a whole number of at least this."""
    body: Term
    parameters: tuple[str, ...]
    """For a call: the function's result, in terms of its parameters."""

    @classmethod
    def of(
        cls,
        kind: str,
        operands: tuple[Term, ...],
        whole: bool,
        bounds: Bounds = None,
        name: str = "",
        key: str = "",
        holds: int = 0,
    ) -> Self:
        atom = cls(key or f"{kind}{name}({','.join(map(key_of, operands))})")
        free = _NO_NAMES
        for operand in operands:
            if type(operand) is Sum:
                free, holds = free | operand.free, holds | operand.holds
        atom.kind, atom.name, atom.operands = kind, name, operands
        atom.whole, atom.bounds, atom.free, atom.holds = whole, bounds, free, holds
        return atom


Product: TypeAlias = tuple[tuple[Atom, int], ...]
"""Atoms in order, each with its power. The empty product is 1."""


class Sum:
    """`parts` maps products to their factors, in the order in which they were written."""

    __slots__ = ("_key", "free", "holds", "parts")

    def __init__(self, parts: dict[Product, Number], free: frozenset[str], holds: int) -> None:
        self.parts, self.free, self.holds, self._key = parts, free, holds, ""

    @property
    def key(self) -> str:
        if not self._key:
            texts = [
                f"{factor}" + "".join([f"*{atom}^{power}" for atom, power in product])
                for product, factor in self.parts.items()
            ]
            self._key = "+".join(sorted(texts))
        return self._key

    def __eq__(self, other: object) -> bool:
        return type(other) is Sum and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(self._key or self.key)

    def __repr__(self) -> str:
        return self.key


Term: TypeAlias = Number | Sum


def key_of(term: Term) -> str:
    return term.key if type(term) is Sum else str(term)


def free_in(term: Term) -> frozenset[str]:
    return term.free if type(term) is Sum else _NO_NAMES


def holds(term: Term, what: int) -> bool:
    return type(term) is Sum and bool(term.holds & what)


def alone(atom: Atom) -> Sum:
    return Sum({((atom, 1),): 1}, atom.free, atom.holds)


def atom_of(term: Term) -> Atom | None:
    """The atom, if the term is nothing else."""
    if type(term) is Sum and len(term.parts) == 1:
        ((product, factor),) = term.parts.items()
        if factor == 1 and len(product) == 1 and product[0][1] == 1:
            return product[0][0]
    return None


def atoms_in(term: Term) -> Iterator[Atom]:
    """Those at the top, not those inside them."""
    if type(term) is Sum:
        for product in term.parts:
            for atom, _ in product:
                yield atom


def variable(name: str, least: int | None = None, flag: bool = False) -> Sum:
    """A whole number of at least `least`, or else any number. A side's name starts with `~`."""
    bounds = (0, 1) if flag else None if least is None else (least, HUGE)
    atom = Atom.of(
        "variable", (), bounds is not None, bounds, name, name, RUNTIME * (name[0] == "~")
    )
    atom.free = frozenset((name,))
    return alone(atom)


def _exact(number: Number) -> Number:
    return number if type(number) is int or number.denominator != 1 else number.numerator


def summed(parts: dict[Product, Number]) -> Term:
    """The term with these parts, of which none may be zero."""
    if len(parts) <= 1 and (not parts or () in parts):
        return parts.get((), 0)
    free, held = _NO_NAMES, 0
    for product in parts:
        for atom, _ in product:
            free, held = free | atom.free if free else atom.free, held | atom.holds
    return Sum(parts, free, held)


def add(a: Term, b: Term) -> Term:
    if type(a) is not Sum:
        if type(b) is not Sum:
            return _exact(a + b)  # type: ignore[operator]
        return add(b, a)
    if type(b) is not Sum:
        if not b:
            return a
        parts = dict(a.parts)
        if constant := parts.pop((), 0) + b:  # type: ignore[operator]
            parts[()] = _exact(constant)
        return Sum(parts, a.free, a.holds)
    parts = dict(a.parts)
    for product, factor in b.parts.items():
        if total := parts.get(product, 0) + factor:
            parts[product] = _exact(total)
        else:
            del parts[product]
    return summed(parts)


def subtract(a: Term, b: Term) -> Term:
    return add(a, multiply(b, -1))


def multiply(a: Term, b: Term) -> Term:
    """Two sums are not multiplied out, so a term is never much longer than what was written."""
    if type(a) is not Sum:
        return multiply(b, a) if type(b) is Sum else _exact(a * b)  # type: ignore[operator]
    if not isinstance(b, Sum):
        if b == 1 or not b:
            return a if b else 0
        return Sum({p: _exact(factor * b) for p, factor in a.parts.items()}, a.free, a.holds)
    if len(b.parts) > 1:
        a, b = (b, a) if len(a.parts) == 1 else (_bracketed(a), _bracketed(b))
    ((other, scale),) = b.parts.items()
    return summed({_joined(p, other): _exact(factor * scale) for p, factor in a.parts.items()})


def _joined(one: Product, other: Product) -> Product:
    if not one:
        return other
    powers = dict(one)
    for atom, power in other:
        powers[atom] = powers.get(atom, 0) + power
    return tuple(sorted([item for item in powers.items() if item[1]]))


def _bracketed(term: Term) -> Sum:
    return alone(Atom.of("brackets", (term,), is_whole(term), bounds_of(term)))


def divide(a: Term, b: Term) -> Term:
    if not isinstance(b, Sum) and b:
        return multiply(a, b if b in (1, -1) else _exact(Fraction(1) / b))
    if not isinstance(b, Sum) or len(b.parts) > 1:  # Zero too, in a case that is never reached.
        if a == b:
            return 1
        b = _bracketed(b)
    ((product, factor),) = b.parts.items()
    inverse = tuple([(atom, -power) for atom, power in product])
    return multiply(a, Sum({inverse: divide(1, factor)}, b.free, b.holds))  # type: ignore[dict-item]


def total(terms: Iterable[Term]) -> Term:
    result: Term = 0
    for term in terms:
        result = add(result, term)
    return result


def is_whole_product(product: Product) -> bool:
    return all(atom.whole and power > 0 for atom, power in product)


def is_whole(term: Term) -> bool:
    """Whether it is a whole number for all arguments."""
    if not isinstance(term, Sum):
        return type(term) is int
    return all(type(f) is int and is_whole_product(p) for p, f in term.parts.items())


def bounds_of(term: Term) -> Bounds:
    if not isinstance(term, Sum):
        return term, term
    least: Number = 0
    most: Number = 0
    for product, factor in term.parts.items():
        low = high = factor
        for atom, power in product:
            if atom.bounds is None:
                return None
            first, last = atom.bounds
            if power != 1 or len(product) > 1:
                if first < 0 or (power < 0 and not first):
                    return None
                if power < 0:
                    first, last = Fraction(1, last), Fraction(1, first)
                first, last = first ** abs(power), last ** abs(power)
            low, high = low * first, high * last
        least, most = least + min(low, high), most + max(low, high)
    return least, most


def at_least(term: Term, least: Number) -> bool:
    bounds = bounds_of(term)
    return bounds is not None and bounds[0] >= least


def as_fraction(term: Term) -> tuple[Term, Term]:
    """A numerator and a denominator, neither of which divides."""
    if not isinstance(term, Sum):
        return term.numerator, term.denominator
    below: dict[Atom, int] = {}
    for product in term.parts:
        for atom, power in product:
            if -power > below.get(atom, 0):
                below[atom] = -power
    scale = lcm(*[factor.denominator for factor in term.parts.values()])
    denominator = summed({tuple(sorted(below.items())): scale})
    return multiply(term, denominator), denominator
