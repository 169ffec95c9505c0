"""Rounding, comparing and the other functions of terms. Each simplifies where it can."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import partial

from archdsl import limits
from archdsl.ir.terms import (
    APPROXIMATE,
    HUGE,
    NAMED,
    OPAQUE,
    Atom,
    Number,
    Product,
    Sum,
    Term,
    add,
    alone,
    at_least,
    atom_of,
    atoms_in,
    bounds_of,
    divide,
    free_in,
    holds,
    is_whole,
    is_whole_product,
    key_of,
    multiply,
    subtract,
    summed,
    variable,
)

PLACE = "#k"
"""The variable that runs from 1 through a table."""
_HALF = Fraction(1, 2)
ROUNDINGS: dict[str, Callable[[Number], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round": lambda number: math.floor(number + _HALF),
}


class Rounded(Atom):
    """Its bounds are worked out only if they are asked for."""

    def __getattr__(self, name: str) -> object:
        if name != "bounds":
            raise AttributeError(name)
        inner, rule = bounds_of(self.operands[0]), ROUNDINGS[self.kind]
        self.bounds = inner and (rule(inner[0]), rule(inner[1]))
        return self.bounds


def rounded(kind: str, term: Term) -> Term:
    """What is whole already moves out, so that `floor((n - 1) / 2) + 1` has one form."""
    if not isinstance(term, Sum):
        return ROUNDINGS[kind](term)
    outside: dict[Product, Number] = {}
    inside: dict[Product, Number] = {}
    for product, factor in term.parts.items():
        if type(factor) is int and is_whole_product(product):
            outside[product] = factor
        elif product or 0 < factor < 1:
            inside[product] = factor
        else:
            outside[()], inside[()] = divmod(factor, 1)
    rest = summed(inside)
    if not isinstance(rest, Sum):
        return add(summed(outside), ROUNDINGS[kind](rest))
    if kind == "floor" and len(inside) == 1 + (() in inside):
        product, factor = next(part for part in inside.items() if part[0])
        (inner, power), constant = product[0], inside.get((), 0)
        nested = inner.kind == "floor" and (len(product), power, factor.numerator) == (1, 1, 1)
        if nested and not factor.denominator % constant.denominator:
            flat = add(multiply(inner.operands[0], factor), constant)
            return add(summed(outside), rounded(kind, flat))
    atom = Rounded.of(kind, (rest,), True)
    del atom.bounds
    atom.holds &= ~APPROXIMATE
    if kind == "ceil" and atom.bounds and atom.bounds[0] == atom.bounds[1]:
        return add(summed(outside), atom.bounds[0])
    return add(summed(outside), alone(atom))


def floor_divide(a: Term, b: Term) -> Term:
    return a // b if type(a) is int and type(b) is int and b else rounded("floor", divide(a, b))


def modulo(a: Term, b: Term) -> Term:
    if not isinstance(a, Sum) and not isinstance(b, Sum) and b:
        return add(a % b, 0)
    quotient = divide(a, b)
    if is_whole(quotient) or is_whole(divide(expanded(a), expanded(b))):
        return 0
    if isinstance(a, Sum) and type(b) is int and b:
        kept = {p: f for p, f in a.parts.items() if not p or f % b or not is_whole_product(p)}
        if len(kept) < len(a.parts):
            return modulo(summed(kept), b)
    whole = is_whole(a) and is_whole(b)
    return alone(Atom.of("%", (a, b), whole, (0, HUGE) if at_least(b, 1) else None))


def extreme(kind: str, *terms: Term) -> Term:
    """The `max` or the `min`."""
    pick = max if kind == "max" else min
    numbers = [term for term in terms if not isinstance(term, Sum)]
    kept = [t for t in dict.fromkeys(terms) if isinstance(t, Sum) or t == pick(numbers)]
    if len(kept) == 2:
        low, high = kept if kind == "max" else kept[::-1]
        for small, large, choice in ((low, high, 1), (high, low, 0)):
            if at_least(subtract(large, small), 0):
                return kept[choice]
    if len(kept) == 1:
        return kept[0]
    every = [bounds_of(term) for term in kept]
    known, bounds = [b for b in every if b], None
    if len(known) == len(every):
        bounds = pick([b[0] for b in known]), pick([b[1] for b in known])
    elif known and kind == "max":
        bounds = max([b[0] for b in known]), HUGE
    return alone(Atom.of(kind, tuple(kept), all(map(is_whole, kept)), bounds))


def power(base: Term, exponent: Term) -> Term:
    if holds(base, APPROXIMATE) or not is_whole(exponent):
        return approximate("**", base, exponent)
    if type(exponent) is int and abs(exponent) <= (4 if type(base) is Sum else limits.NUMBER_BITS):
        result: Term = 1
        for _ in range(abs(exponent)):
            result = multiply(result, base)
        return result if exponent >= 0 else divide(1, result)
    whole = is_whole(base) and at_least(exponent, 0)
    bounds = (1, HUGE) if whole and at_least(base, 1) else None
    return alone(Atom.of("**", (base, exponent), whole, bounds))


def approximate(operator: str, *operands: Term) -> Term:
    """An operation whose result may be a float, which the language rounds to 14 digits."""
    grows = operator == "**" and at_least(operands[0], 1) and at_least(operands[1], 0)
    bounds = (1, HUGE) if grows else None
    return alone(Atom.of("approximate", operands, False, bounds, operator, holds=APPROXIMATE))


def arithmetic(operator: str, a: Term, b: Term) -> Term:
    """`+ - * / **` as the language means them."""
    if holds(a, APPROXIMATE) or holds(b, APPROXIMATE):
        return approximate(operator, a, b)
    return _OPERATORS[operator](a, b)


_OPERATORS = {"+": add, "-": subtract, "*": multiply, "/": divide, "**": power}


def opaque(name: str, terms: Iterable[Term], whole: bool = True) -> Term:
    """Some function of the variables in these terms. One name stands for one function."""
    names = sorted(frozenset[str]().union(*map(free_in, terms)))
    operands = tuple([variable(name) for name in names])
    return alone(Atom.of("opaque", operands, whole, name=name, holds=OPAQUE))


def negated(flag: Term) -> Term:
    return subtract(1, flag)


def _test(kind: str, a: Term, b: Term, decide: Callable[[Term], int | None]) -> Term:
    difference = subtract(a, b)
    outcome = decide(difference)
    if outcome is None and holds(difference, NAMED):
        outcome = decide(expanded(difference))
    if outcome is not None:
        return outcome
    key = key_of(difference)
    key = min(key, key_of(multiply(difference, -1))) if kind == "==" else key
    atom = Atom.of(kind, (a, b), True, (0, 1), key=f"{kind}({key})")
    atom.holds &= ~APPROXIMATE
    return alone(atom)


def _is_zero(term: Term) -> int | None:
    if not isinstance(term, Sum):
        return int(not term)
    bounds = bounds_of(term)
    return 0 if bounds and (bounds[0] > 0 or bounds[1] < 0) else None


def _is_negative(term: Term) -> int | None:
    bounds = bounds_of(term)
    if bounds and (bounds[0] >= 0 or bounds[1] < 0):
        return int(bounds[1] < 0)
    return None


def equal(a: Term, b: Term) -> Term:
    return 1 if a == b else _test("==", a, b, _is_zero)


def less(a: Term, b: Term) -> Term:
    return _test("<", a, b, _is_negative)


def either(a: Term, b: Term) -> Term:
    if not isinstance(a, Sum):
        return 1 if a else b
    if not isinstance(b, Sum) or a == b:
        return 1 if b == 1 else a
    return alone(Atom.of("or", (a, b), True, (0, 1)))


def both(a: Term, b: Term) -> Term:
    return negated(either(negated(a), negated(b)))


def every(flags: Iterable[Term]) -> Term:
    result: Term = 1
    for flag in flags:
        result = both(result, flag)
    return result


def polarity(flag: Term) -> tuple[Atom, bool]:
    """A flag that is no constant, as an atom and whether the flag is that or its opposite."""
    atom = atom_of(flag)
    other = atom or atom_of(negated(flag))
    assert other is not None, flag
    return other, atom is not None


def is_flag(term: Term) -> bool:
    atom = atom_of(term) or atom_of(negated(term))
    return atom is not None and atom.kind in ("==", "<", "or", "variable") and atom.bounds == (0, 1)


def choice(flag: Term, then: Term, otherwise: Term) -> Term:
    if not isinstance(flag, Sum) or then == otherwise:
        return then if flag else otherwise
    one, other = bounds_of(then), bounds_of(otherwise)
    bounds = one and other and (min(one[0], other[0]), max(one[1], other[1]))
    whole = is_whole(then) and is_whole(otherwise)
    return alone(Atom.of("if", (flag, then, otherwise), whole, bounds))


def is_short(term: Term) -> bool:
    """Whether it is a number or a plain product, and so not worth a name."""
    if not isinstance(term, Sum):
        return True
    rounds = any(atom.kind in (*ROUNDINGS, "min", "max", "if") for atom in atoms_in(term))
    return not rounds and len(term.parts) == 1 and is_whole(term)


def named(name: str, term: Term, least: int | None = None, kind: str = "let") -> Term:
    """A part that is to be written once, under its name. With `least` it is a whole number.

    A `checked` part may turn out to be too small, where a `size` is known not to be.
    """
    if not isinstance(term, Sum) or not term.free:
        return term
    bounds = bounds_of(term)
    if least is not None and (bounds is None or bounds[0] < least):
        bounds = (least, HUGE)
    whole = least is not None or is_whole(term)
    key = f"{kind} {name} {least}({term.key})"
    atom = Atom.of(kind, (term,), whole, bounds, name, key, NAMED)
    atom.least = least
    return alone(atom)


def applied(name: str, body: Term, parameters: tuple[str, ...], *arguments: Term) -> Term:
    """A call of one of the spec's functions, whose `body` is in terms of its parameters."""
    if not any(map(free_in, arguments)):
        return substituted(body, dict(zip(parameters, arguments, strict=True)))
    key = f"{name}[{key_of(body)}]({','.join(map(key_of, arguments))})"
    atom = Atom.of("call", arguments, is_whole(body), bounds_of(body), name, key, NAMED)
    atom.holds |= body.holds if isinstance(body, Sum) else 0
    atom.body, atom.parameters = body, parameters
    return alone(atom)


def item(name: str, rule: Term, count: Term, index: Term) -> Term:
    """The rule's value at `index`, which counts from 0, in a table of `count` values."""
    if PLACE not in free_in(rule) or (free_in(rule) == {PLACE} and not isinstance(index, Sum)):
        return substituted(rule, {PLACE: add(index, 1)})
    table = Atom.of("table", (rule, count), False, name=name)
    table.free -= {PLACE}
    return alone(Atom.of("item", (alone(table), index), is_whole(rule), bounds_of(rule)))


def _again(atom: Atom, operands: list[Term]) -> Term:
    match atom.kind:
        case "let" | "size" | "checked":
            return named(atom.name, operands[0], atom.least, atom.kind)
        case "call":
            return applied(atom.name, atom.body, atom.parameters, *operands)
        case "opaque":
            return alone(
                Atom.of("opaque", tuple(operands), atom.whole, name=atom.name, holds=OPAQUE)
            )
        case "approximate":
            return arithmetic(atom.name, *operands) if operands else alone(atom)
    return _MAKERS[atom.kind](*operands)


_MAKERS: dict[str, Callable[..., Term]] = {
    **{kind: partial(rounded, kind) for kind in ROUNDINGS},
    **{kind: partial(extreme, kind) for kind in ("min", "max")},
    "%": modulo,
    "**": power,
    "==": equal,
    "<": less,
    "or": either,
    "if": choice,
    "brackets": lambda term: term,
}


def rebuilt(term: Sum, change: Callable[[Atom], Term | None]) -> Term:
    result: Term = 0
    for product, factor in term.parts.items():
        part: Term = factor
        for atom, count in product:
            new = change(atom)
            new = alone(atom) if new is None else new
            if count == 1:
                part = multiply(new, part)
                continue
            for _ in range(abs(count)):
                part = multiply(new, part) if count > 0 else divide(part, new)
        result = add(result, part)
    return result


def _inside(atom: Atom, change: Callable[[Term], Term]) -> Term:
    if atom.kind != "item":
        return _again(atom, [change(operand) for operand in atom.operands])
    table = atom_of(atom.operands[0])
    assert table is not None
    rule, count, index = (change(part) for part in (*table.operands, atom.operands[1]))
    if rule is table.operands[0] and count is table.operands[1] and isinstance(index, Sum):
        return alone(Atom.of("item", (atom.operands[0], index), atom.whole, atom.bounds))
    return item(table.name, rule, count, index)


def substituted(term: Term, values: Mapping[str, Term]) -> Term:
    """The term with these in place of its variables, all at once."""
    if not isinstance(term, Sum) or term.free.isdisjoint(values):
        return term

    if (only := atom_of(term)) and only.kind == "variable":
        return values[only.name]

    def change(atom: Atom) -> Term | None:
        if atom.kind == "variable":
            return values.get(atom.name)
        if atom.free.isdisjoint(values):
            return None
        inner = values
        if atom.kind == "item" and PLACE in values:  # Another table has a place of its own.
            inner = {name: value for name, value in values.items() if name != PLACE}
        return _inside(atom, lambda operand: substituted(operand, inner))

    return rebuilt(term, change)


def expanded(term: Term, calls: bool = True) -> Term:
    """The term without names for its parts."""
    if not isinstance(term, Sum) or not term.holds & NAMED:
        return term

    def change(atom: Atom) -> Term | None:
        if not atom.holds & NAMED:
            return None
        if atom.kind == "call" and calls:
            return expanded(
                substituted(atom.body, dict(zip(atom.parameters, atom.operands, strict=True)))
            )
        if atom.kind in ("let", "size", "checked"):
            return expanded(atom.operands[0], calls)
        return _inside(atom, lambda operand: expanded(operand, calls))

    return rebuilt(term, change)
