"""The value of an argument that best meets a budget, or the reason why there is none."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import NamedTuple

from archdsl import limits
from archdsl.analysis.search import Measure, Search, Trial
from archdsl.analysis.units import SUFFIXES, short
from archdsl.diagnostics import ArchError, did_you_mean, listed
from archdsl.elaborate.network import elaborate
from archdsl.elaborate.program import Program
from archdsl.elaborate.settings import as_text
from archdsl.ir.graph import Graph

NOUNS = {"params": "parameters", "macs": "MACs"}
_CLOSE = Fraction(1, 20)
_BUDGET = re.compile(r"((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:E\+?\d{1,2})?) ?([A-Z]?)")


class Fit(NamedTuple):
    """`near` has the best, the nearest on the other side of the budget, and a close whole value."""

    argument: str
    measure: Measure
    budget: int
    best: Trial
    near: list[Trial]


def parse_budget(text: str) -> int | None:
    """`28.5M`, `4G`, `4B`, `1e9` or `25,557,032` as a count; None if it is no number."""
    match = _BUDGET.fullmatch(text.strip().upper().replace("_", "")) if len(text) < 60 else None
    suffix = match and match[2].replace("B", "G")
    if not match or suffix not in SUFFIXES:
        return None
    return round(Fraction(match[1].replace(",", "")) * int(1000 ** SUFFIXES.index(suffix)))


def fit(
    program: Program,
    settings: Mapping[str, str],
    graph: Graph,
    argument: str,
    budgets: Mapping[Measure, object],
    within: Sequence[object] | None = None,
    step: object = None,
    at_most: bool = False,
) -> Fit:
    """Starts from `graph`, which is the program under these settings. Raises if out of reach."""
    measure, budget = _budget(budgets)
    unit = None if step is None else _number("step", step)
    if unit is not None and unit <= 0:
        raise ArchError(f"the step must be above 0, but is {_decimal(unit)}")
    ends = None if within is None else _ends(within)
    start, spelled = _starting_point(graph, argument)

    def attempt(value: Fraction) -> Trial:
        text = spelled(value)
        root = elaborate(program, {**settings, argument: text}, hints=False).graph.root
        return Trial(value, text, root.params, root.macs)

    bounds = ends or (min(Fraction(0), 2 * start), max(Fraction(limits.SIZE), start))
    search = Search(attempt, measure, budget, bounds)
    search.run(start, unit or (Fraction(1) if argument == "input" else None))
    trials = sorted(
        search.trials(),
        key=lambda t: (abs(search.miss(t)), len(t.text), t.value % 2, t.value),
    )
    under = [trial for trial in trials if search.miss(trial) <= 0]
    over = [trial for trial in trials if search.miss(trial) >= 0]
    if not under or not (over or at_most):
        raise _out_of_reach(
            argument, measure, budget, trials, search.obstacle(trials[0] if trials else None), ends
        )
    allowed = under if at_most else trials
    close = [trial for trial in allowed if abs(search.miss(trial)) <= _CLOSE * budget]
    whole = [trial for trial in close if trial.value.denominator == 1]
    near = sorted({*under[:1], *over[:1], *whole[:1]})
    return Fit(argument, measure, budget, allowed[0], near)


def _budget(budgets: Mapping[Measure, object]) -> tuple[Measure, int]:
    given = [(measure, value) for measure, value in budgets.items() if value is not None]
    if len(given) != 1:
        raise ArchError("`fit` needs one budget: either `params` or `macs`")
    measure, value = given[0]
    budget = parse_budget(as_text(measure, value))
    if not budget:
        raise ArchError(f"`{measure}` must be a count of at least 1, such as 28.5M, but is {value}")
    return measure, budget


def _number(name: str, value: object) -> Fraction:
    if isinstance(value, bool | str) or not isinstance(value, Real | Decimal):
        raise ArchError(f"`{name}` needs a number, but gets {value!r}")
    return Fraction(as_text(name, value))


def _ends(within: Sequence[object]) -> tuple[Fraction, Fraction]:
    if not isinstance(within, tuple | list) or len(within) != 2:
        raise ArchError(f"`within` must be a pair such as (1, 100), but is {within!r}")
    low, high = (_number("within", end) for end in within)
    if low > high:
        raise ArchError(f"the range from {_decimal(low)} to {_decimal(high)} is empty")
    return low, high


def _decimal(value: Fraction) -> str:
    text = f"{Decimal(value.numerator) / value.denominator:f}"
    return text if Fraction(text) == value else str(value)


def _starting_point(graph: Graph, argument: str) -> tuple[Fraction, Callable[[Fraction], str]]:
    """The argument's value now, and how to write another. For `input`, that is its rows."""
    shape, values = graph.input_shapes[0], graph.root.arguments
    numbers = {n: v for n, v in values.items() if type(v) in (int, float, Fraction)}
    if argument == "input" and shape.sides:

        def resized(rows: Fraction) -> str:
            sides = [round(rows * side / shape.sides[0]) for side in shape.sides]
            return "x".join(map(str, [shape.channels, *sides]))

        return Fraction(shape.sides[0]), resized
    if argument not in numbers:
        known = [*numbers, *["input"] * bool(shape.sides)]
        raise ArchError(
            f"`{graph.name}` has no argument `{argument}` that holds a number",
            did_you_mean(argument, known)
            or (f"`fit` can vary {listed(known, 'or')}" if known else "give the network one"),
        )
    return Fraction(str(numbers[argument])), _decimal


def _out_of_reach(
    argument: str,
    measure: Measure,
    budget: int,
    trials: list[Trial],
    reason: str | None,
    within: tuple[Fraction, Fraction] | None,
) -> ArchError:
    if not trials:
        return ArchError(f"no value of `{argument}` that was tried compiles", reason)
    noun, count = NOUNS[measure], getattr(trials[0], measure)
    message = f"a budget of {short(budget)} {noun} is out of reach"
    if len(trials) > 1 and getattr(trials[-1], measure) == count:
        hint = "vary another argument"
        return ArchError(f"{message}: every `{argument}` that was tried gives {count:,}", hint)
    return ArchError(
        f"{message}: the nearest found is {count:,}, with `{argument} = {trials[0].text}`",
        "widen the range"
        if within and trials[0].value in within
        else reason and f"beyond it: {reason}",
    )
