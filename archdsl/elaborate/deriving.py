"""Arithmetic on values that may be `Derived`. What no expression can follow is pinned."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from archdsl.elaborate import arithmetic
from archdsl.elaborate.values import NUMBERS, Bound, Native, Value, plain
from archdsl.ir.derivation import Derivation, Derived

SCALARS = (*NUMBERS, bool)
_EXACT = (int, Fraction)
_FOLLOWED = frozenset({"floor", "ceil", "round", "min", "max", "sum", "abs"})
_LONGEST_LIST = 64
"""A longer list of numbers is not taken for one of a block's arguments."""


def binary(derivation: Derivation, symbol: str, a: Value, b: Value) -> Value:
    x = a.value if type(a) is Derived else a
    y = b.value if type(b) is Derived else b
    if symbol in ("==", "!=") and type(x) is type(y) and type(x) in (tuple, Bound):
        return arithmetic.binary(symbol, *pinned(derivation, (x, y)))
    result = arithmetic.binary(symbol, x, y)
    if (x is a and y is b) or type(x) not in SCALARS or type(y) not in SCALARS:
        return result
    if (type(x) is bool) != (type(y) is bool):
        return result
    return derivation.derive(result, symbol, a, b)


def native(derivation: Derivation, function: Native, values: Sequence[Value]) -> Value:
    if function.name in ("len", "reversed"):
        return arithmetic.calculate(function.function, *values)
    if function.name == "sqrt" and type(values[0]) is Derived:
        result = arithmetic.calculate(function.function, values[0].value)
        return derivation.derive(result, "**", values[0], Fraction(1, 2))
    if function.name not in _FOLLOWED:
        return arithmetic.calculate(function.function, *pinned(derivation, tuple(values)))
    result = arithmetic.calculate(function.function, *map(plain, values))
    numbers = values[0] if values and type(values[0]) is tuple else values
    if Derived not in map(type, numbers):
        return result
    return derivation.derive(result, function.name, *numbers)


def pinned(derivation: Derivation, value: Value) -> Value:
    """The value without expressions at any depth. The block then holds for those numbers only."""
    done: dict[int, Value] = {}

    def visit(value: Value) -> Value:
        if type(value) is Derived:
            return derivation.pin(value)
        if type(value) not in (tuple, Bound):
            return value
        if id(value) not in done:
            before = value if type(value) is tuple else value.arguments.values()
            after = [visit(item) for item in before]
            if all(new is old for new, old in zip(after, before, strict=True)):
                done[id(value)] = value
            elif type(value) is tuple:
                done[id(value)] = tuple(after)
            else:
                arguments = dict(zip(value.arguments, after, strict=True))
                done[id(value)] = Bound(value.callee, arguments, value.defaults)
        return done[id(value)]

    return visit(value)


def named(derivation: Derivation, name: str, value: Value, operator: str = "let") -> Value:
    if type(value) is not Derived:
        return value
    return derivation.derive(value.value, operator, name, value)


def is_argument(value: Value) -> bool:
    """Whether a class can take this as an argument: a flag, an exact number or a list of those."""
    if type(value) is tuple:
        return 0 < len(value) <= _LONGEST_LIST and all(type(v) in _EXACT for v in plain(value))
    return type(value.value if type(value) is Derived else value) in (*_EXACT, bool)


def items(name: str, value: Value) -> list[tuple[str, Value]]:
    """An argument's numbers, each under the name that a derivation gives it."""
    if type(value) is tuple:
        return [(f"{name}[{place}]", item) for place, item in enumerate(value)]
    return [(name, value)]


def as_argument(derivation: Derivation, name: str, value: Value) -> Value:
    """The value of a parameter, as its block sees it."""
    if type(value) is tuple:
        return tuple([derivation.argument(*item) for item in items(name, plain(value))])
    return derivation.argument(name, value.value if type(value) is Derived else value)
