"""Short formulas that give a column's value, or a choice's verdict, in every instance."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from itertools import combinations, pairwise
from math import isclose
from typing import NamedTuple

from archdsl.importer.structure.forms import Value

_Numbers = Mapping[int, int]


class Known(NamedTuple):
    """An expression, and its value in each instance where that is settled."""

    text: str
    values: Mapping[int, Value]


def numbers(values: Mapping[int, Value]) -> dict[int, int]:
    """The values if all are whole numbers, and otherwise nothing."""
    whole = {k: value for k, value in values.items() if type(value) is int}
    return whole if len(whole) == len(values) else {}


def changes(values: Mapping[int, object]) -> int:
    """How often an instance differs from the one before. Each time ends a stage."""
    return sum(a != b for a, b in pairwise([values[k] for k in sorted(values)]))


def equal(values: Mapping[int, Value], known: list[Known]) -> str | None:
    def agrees(other: Mapping[int, Value]) -> bool:
        return all(
            other.get(k) == value and (type(other[k]) is bool) == (type(value) is bool)
            for k, value in values.items()
        )

    return next((text for text, other in known if agrees(other)), None)


def covering(wanted: Mapping[int, object], known: list[Known]) -> Iterator[tuple[str, _Numbers]]:
    """Those that are whole and positive wherever a value is wanted."""
    for text, values in known:
        whole = numbers({k: values.get(k, False) for k in wanted})
        if whole and min(whole.values()) > 0:
            yield text, whole


def _divisible(width: Fraction) -> int:
    """As the library's `divisible`."""
    return 8 * max(int(width / 8 + Fraction(1, 2)), -(-9 * width // 80))


def scaled(wanted: _Numbers, known: list[Known]) -> str | None:
    """A formula in known widths. The looser it is, the more distinct values must bear it out."""
    bases, evidence = [*covering(wanted, known)], len(set(wanted.values()))

    def holds(formula: Callable[[int, int], int], a: _Numbers, b: _Numbers | None = None) -> bool:
        return all(formula(a[k], b[k] if b else 0) == value for k, value in wanted.items())

    for text, base in bases:
        ratio, *others = {Fraction(value, base[k]) for k, value in wanted.items()}
        top, bottom = ratio.as_integer_ratio()
        is_simple = min(top, bottom) == 1 or (max(top, bottom) <= 8 and evidence > 2)
        if not others and top and (is_simple if evidence > 1 else bottom == 1 and top <= 8):
            return f"{top} * " * (top != 1) + text + f" // {bottom}" * (bottom > 1)
    for text, base in bases if evidence > 2 else ():
        for n in (1, 2, 3, 4):
            rest, *more = {value - n * base[k] for k, value in wanted.items()}
            if not more:
                return f"{n} * " * (n > 1) + f"{text} {'+' if rest > 0 else '-'} {abs(rest)}"
        for n in (2, 4, 8, 16, 3):
            if holds(lambda a, _, n=n: a // n, base):  # type: ignore[misc]
                return f"{text} // {n}"
            if holds(lambda a, _, n=n: _divisible(Fraction(a, n)), base):  # type: ignore[misc]
                return f"divisible({text} / {n})"
    for (one, a), (other, b) in combinations(bases[:6] if evidence > 2 else (), 2):
        if holds(lambda a, b: a + b, a, b):
            return f"{one} + {other}"
        if holds(lambda a, b: a - b, a, b):
            return f"{one} - {other}"
        if holds(lambda a, b: b - a, a, b):
            return f"{other} - {one}"
    return None


def share_of(wanted: Mapping[int, Value], whole: Known) -> str | None:
    """The wanted rates as one short fraction of others."""
    pairs = [(value, whole.values.get(k)) for k, value in wanted.items()]
    rates = [(a, b) for a, b in pairs if isinstance(a, int | float) and isinstance(b, int | float)]
    if len(rates) < len(pairs) or not (total := sum(b for _, b in rates)):
        return None
    share = round(sum(a for a, _ in rates) / total, 3)
    return f"{share:g} * {whole.text}" if all(isclose(a, share * b) for a, b in rates) else None


def steadier_ratio(wanted: _Numbers, known: list[Known]) -> Known | None:
    """A known width, with the ratios to it, if these change less often than the values do."""
    best, least = None, changes(wanted)
    for text, base in covering(wanted, known):
        ratios = {k: Fraction(value, base[k]) for k, value in wanted.items()}
        if all(r.denominator in (1, 2, 4) for r in ratios.values()) and changes(ratios) < least:
            values = {k: int(r) if r.denominator == 1 else float(r) for k, r in ratios.items()}
            best, least = Known(text, values), changes(ratios)
    return best


class Test(NamedTuple):
    """A condition, its opposite, and its verdict in each instance where that is settled."""

    text: str
    opposite: str
    holds: Mapping[int, bool]


def unequal(a: Known, b: Known) -> Test:
    holds = {k: value != b.values[k] for k, value in a.values.items() if k in b.values}
    return Test(f"{a.text} != {b.text}", f"{a.text} == {b.text}", holds)


def either(a: Test, b: Test) -> Test:
    holds = {k: verdict or b.holds[k] for k, verdict in a.holds.items() if k in b.holds}
    return Test(f"{a.text} or {b.text}", f"{a.opposite} and {b.opposite}", holds)


def condition(wanted: Mapping[int, bool], tests: list[Test]) -> str | None:
    for text, opposite, holds in tests:
        verdicts = {holds[k] == verdict if k in holds else None for k, verdict in wanted.items()}
        if verdicts in ({True}, {False}):
            return text if True in verdicts else opposite
    return None
