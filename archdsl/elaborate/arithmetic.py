"""Operators and built-in functions. Results are exact where they can be, and of bounded size."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction

from archdsl import limits
from archdsl.diagnostics import Fault, LimitFault
from archdsl.elaborate.describing import describe, expect
from archdsl.elaborate.values import NUMBERS, Bound, Native, Value

_SMALL = 2**62


def normal(number: Value) -> Value:
    """The number in its one form: an int if it is exactly whole."""
    if type(number) is int and -_SMALL < number < _SMALL:
        return number
    if type(number) is float:
        if not math.isfinite(number):
            raise _too_large()
        # Dropping the last bits lets 64 ** (1 / 3) floor to 4.
        return float(f"{number:.14g}")
    if max(number.numerator.bit_length(), number.denominator.bit_length()) > limits.NUMBER_BITS:
        raise _too_large()
    return number.numerator if number.denominator == 1 else number


def _too_large() -> LimitFault:
    return LimitFault(f"this number is past the limit of {limits.NUMBER_BITS} bits")


def sized(items: tuple[Value, ...]) -> tuple[Value, ...]:
    """The list, if it is within the limit with the items of its inner lists counted."""
    count, pending = 0, [items]
    while pending:
        inner = pending.pop()
        count += len(inner)
        _check_length(count)
        pending += [item for item in inner if type(item) is tuple]
    return items


def _check_length(count: int) -> None:
    if count > limits.LIST_ITEMS:
        raise LimitFault(f"this list is past the limit of {limits.LIST_ITEMS:,} items")


def _divide(a: Value, b: Value) -> Value:
    if type(b) is int and type(a) is int and not a % b:
        return a // b
    return a / b if float in (type(a), type(b)) else Fraction(a, b)


def _power(base: Value, exponent: Value) -> Value:
    if type(exponent) is not int or type(base) is float:
        if base < 0 and type(exponent) is not int:
            raise Fault(f"{describe(base)} is negative, so it has no fractional power")
        return float(base) ** float(exponent)
    bits = max(base.numerator.bit_length(), base.denominator.bit_length()) - 1
    if bits * abs(exponent) > limits.NUMBER_BITS:
        raise _too_large()
    return Fraction(base) ** exponent


_ARITHMETIC: dict[str, Callable[[Value, Value], Value]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "//": lambda a, b: math.floor(_divide(a, b)),
    "%": operator.mod,
    "**": _power,
}
_ORDER: dict[str, Callable[[Value, Value], Value]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ON_WHOLE_NUMBERS = _ORDER | {"==": operator.eq, "!=": operator.ne}
_ON_WHOLE_NUMBERS |= {symbol: _ARITHMETIC[symbol] for symbol in "+-*"}
OPERATORS = frozenset({*_ARITHMETIC, *_ON_WHOLE_NUMBERS})


def equal(a: Value, b: Value) -> bool:
    if type(a) is Bound and type(b) is Bound:
        return a.callee is b.callee and a.arguments == b.arguments
    return (type(a) is bool) == (type(b) is bool) and bool(a == b)


def binary(symbol: str, a: Value, b: Value) -> Value:
    if type(a) is int and type(b) is int and symbol in _ON_WHOLE_NUMBERS:
        result = _ON_WHOLE_NUMBERS[symbol](a, b)
        return result if -_SMALL < result < _SMALL else normal(result)
    if symbol in ("==", "!="):
        if {type(a), type(b)} == {str, Bound}:
            raise Fault(f"{describe(a)} is never equal to {describe(b)}", "leave out the quotes")
        return equal(a, b) == (symbol == "==")
    if type(a) not in NUMBERS or type(b) not in NUMBERS:
        if symbol == "+" and type(a) is tuple and type(b) is tuple:
            return sized(a + b)
        raise Fault(f"`{symbol}` needs two numbers, but gets {describe(a)} and {describe(b)}")
    if symbol in _ORDER:
        return _ORDER[symbol](a, b)
    return calculate(_ARITHMETIC[symbol], a, b)


def calculate(function: Callable[..., Value], *arguments: Value) -> Value:
    try:
        result = function(*arguments)
    except ZeroDivisionError:
        raise Fault("this divides by zero") from None
    except OverflowError:
        raise _too_large() from None
    return normal(result) if type(result) in NUMBERS else result


def round_half_up(number: Value) -> int:
    if type(number) is float:
        return math.floor(number + 0.5)
    return int((2 * number.numerator + number.denominator) // (2 * number.denominator))


def _rounding(name: str, rule: Callable[[Value], int]) -> Native:
    def rounded(value: Value, multiple: Value = 1) -> Value:
        expect(value, "number", f"the argument of `{name}`")
        expect(multiple, "number", f"the multiple of `{name}`")
        if type(multiple) is int and multiple == 1:
            return rule(value)
        return rule(normal(_divide(value, multiple))) * multiple

    return Native(name, ("value", "multiple"), 1, rounded)


def _over_numbers(name: str, rule: Callable[[tuple[Value, ...]], Value]) -> Native:
    def reduced(*values: Value) -> Value:
        if len(values) == 1 and type(values[0]) is tuple:
            values = values[0]
        if not values and name != "sum":
            raise Fault(f"`{name}` needs at least one number")
        return rule(tuple([expect(value, "number", f"each item of `{name}`") for value in values]))

    return Native(name, (), 0, reduced)


def _total(values: tuple[Value, ...]) -> Value:
    total = 0
    for value in values:
        total = normal(total + value)
    return total


def _log(value: Value) -> float:
    if expect(value, "number", "the argument of `log`") <= 0:
        raise Fault(f"`log` needs a number above 0, but gets {describe(value)}")
    return (
        math.log(value.numerator) - math.log(value.denominator)
        if type(value) is Fraction
        else math.log(value)
    )


def _approximate(name: str, rule: Callable[[float], float]) -> Native:
    def function(value: Value) -> float:
        if expect(value, "number", f"the argument of `{name}`") < 0 and name == "sqrt":
            raise Fault(f"{describe(value)} is negative, so it has no square root")
        return rule(float(value))

    return Native(name, ("value",), 1, function)


def _distribution(name: str) -> Native:
    def function(std: Value) -> str:
        if not 1e-30 < expect(std, "number", f"the deviation of `{name}`") < 1e30:
            raise Fault(f"`{name}` needs a deviation above 0, but gets {describe(std)}")
        return f"{name}({float(std)!r})"

    return Native(name, ("std",), 1, function)


def _reversed(items: Value) -> Value:
    return expect(items, "list", "the argument of `reversed`")[::-1]


def _range(start: Value, stop: Value = None) -> tuple[int, ...]:
    bounds = (0, start) if stop is None else (start, stop)
    first, last = (expect(bound, "whole", "a bound of `range`") for bound in bounds)
    _check_length(last - first)
    return tuple(range(first, last))


FUNCTIONS = (
    _rounding("floor", math.floor),
    _rounding("ceil", math.ceil),
    _rounding("round", round_half_up),
    _over_numbers("min", min),
    _over_numbers("max", max),
    _over_numbers("sum", _total),
    Native(
        "abs", ("value",), 1, lambda value: abs(expect(value, "number", "the argument of `abs`"))
    ),
    Native("log", ("value",), 1, _log),
    _approximate("sqrt", math.sqrt),
    _approximate("exp", math.exp),
    _approximate("sin", math.sin),
    _approximate("cos", math.cos),
    _distribution("normal"),
    _distribution("truncated_normal"),
    Native("len", ("list",), 1, lambda items: len(expect(items, "list", "the argument of `len`"))),
    Native("reversed", ("list",), 1, _reversed),
    Native("range", ("start", "stop"), 1, _range),
)
