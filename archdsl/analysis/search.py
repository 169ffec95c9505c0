"""Searches for the value that brings a count closest to a budget.

The count need only rise or fall with the value. Values that do not compile are stepped over,
and decimal places are added only while they compile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from fractions import Fraction
from math import ceil, floor, gcd
from typing import Literal, NamedTuple, TypeAlias

from archdsl.diagnostics import LimitError, SpecError

Measure: TypeAlias = Literal["params", "macs"]
_NEIGHBOURS = 32
"""How far to each side of a value that does not compile another is looked for, in steps."""
_PLACES = 3
_MOST_LIMITS_HIT = 3
"""A network that is past a size limit is slow to refuse, so few of them are tried."""


class Trial(NamedTuple):
    """`text` is the value as `--set` takes it."""

    value: Fraction
    text: str
    params: int
    macs: int


class Search:
    """Brackets the budget, and then narrows the bracket on ever finer steps."""

    def __init__(
        self,
        attempt: Callable[[Fraction], Trial],
        measure: Measure,
        budget: int,
        bounds: tuple[Fraction, Fraction],
    ) -> None:
        self._attempt, self._measure, self._budget, self._bounds = attempt, measure, budget, bounds
        self._seen: dict[Fraction, Trial | None] = {}
        self._limits_hit = 0
        self._reasons: dict[Fraction, str] = {}

    def trials(self) -> list[Trial]:
        return [trial for trial in self._seen.values() if trial]

    def miss(self, trial: Trial) -> int:
        return int(getattr(trial, self._measure)) - self._budget

    def obstacle(self, last: Trial | None) -> str | None:
        """Why nothing compiles beyond a trial. A reason that also leaves holes comes last."""
        values = [trial.value for trial in self.trials()]
        low, high = min(values, default=0), max(values, default=0)
        holes = {reason for value, reason in self._reasons.items() if low < value < high}
        edge = last.value if last else 0
        beyond = [
            (reason in holes, value.denominator > 1, abs(value - edge), reason)
            for value, reason in self._reasons.items()
            if not last or (value > high if 2 * edge >= low + high else value < low)
        ]
        return min(beyond)[-1] if beyond else None

    def run(self, start: Fraction, step: Fraction | None) -> None:
        low, high = self._bounds
        steps = [step] if step else [Fraction(1, 10**places) for places in range(_PLACES + 1)]
        if step or not low <= start <= high:
            inside = min(max(start, low), high)
            found = (self._near(inside, s, low - s / 2, high + s / 2) for s in steps)
            first = next(filter(None, found), None)
        else:
            first = self._try(start)
        if first is None or not self.miss(first):
            return
        # A count usually rises with its argument, so that way is tried first.
        for upwards in (self.miss(first) < 0, self.miss(first) > 0):
            near, far = self._expand(first, upwards, step)
            if far is not None:
                self._refine(near, far, steps)
            if any(self.miss(trial) * self.miss(first) <= 0 for trial in self.trials()):
                return

    def _try(self, value: Fraction) -> Trial | None:
        if value not in self._seen:
            self._seen[value] = None
            try:
                self._seen[value] = self._attempt(value)
            except SpecError as error:
                self._limits_hit += isinstance(error, LimitError)
                self._reasons[value] = error.diagnostics[0].message
        return self._seen[value]

    def _near(self, aim: Fraction, step: Fraction, low: Fraction, high: Fraction) -> Trial | None:
        """A value near `aim` that compiles, strictly between `low` and `high`."""
        limits_hit = self._limits_hit
        for value in self._candidates(aim, step, floor(low / step) + 1, ceil(high / step) - 1):
            if self._bounds[0] <= value <= self._bounds[1] and (trial := self._try(value)):
                return trial
            if self._limits_hit > limits_hit:
                break
        return None

    def _candidates(
        self, aim: Fraction, step: Fraction, least: int, most: int
    ) -> Iterator[Fraction]:
        centre = min(max(round(aim / step), least), most)
        multiples = [centre]
        # The values that compile may be far apart, but evenly so, as with multiples of 256.
        known = [int(t.value / step) for t in self.trials() if not t.value % step]
        if period := gcd(*[k - known[0] for k in known]):
            below = centre - (centre - known[0]) % period
            multiples += sorted([below, below + period], key=lambda k: abs(k - centre))
        solid = period == 1 and not any(min(known) < v / step < max(known) for v in self._reasons)
        for distance in range(1, (1 if solid else _NEIGHBOURS) + 1):
            multiples += [centre - distance, centre + distance]
        for base in () if solid else (2, 10):  # Failing that, round numbers are the likeliest.
            power = base
            while power <= 2 * abs(centre):
                multiples += [centre // power * power, (centre // power + 1) * power]
                power *= base
        return (k * step for k in multiples if least <= k <= most)

    def _expand(
        self, near: Trial, upwards: bool, fixed: Fraction | None
    ) -> tuple[Trial, Fraction | None]:
        """Moves on until the budget or the last value that compiles is passed.

        It returns the last value before that and the first beyond; None if this way leads away.
        """
        (low, high), step = self._bounds, fixed or Fraction(1)
        while near.value != (high if upwards else low):
            if upwards:
                aim = min(near.value + max(abs(near.value), step), high)
                found = self._near(aim, step, near.value, high + step)
            else:
                aim = max(near.value / 2 if near.value > step else near.value * 2 - 2 * step, low)
                found = self._near(aim, step, low - step, near.value)
            if found is None and aim in self._bounds and not fixed:
                found = self._try(aim)
            if found is None:
                return near, aim
            if self.miss(found) * self.miss(near) <= 0:
                return near, found.value
            if abs(self.miss(found)) > abs(self.miss(near)):
                break
            near = found
        return near, None

    def _refine(self, near: Trial, far: Fraction, steps: list[Fraction]) -> None:
        near, far = self._narrow(near, far, steps[0])
        for step in steps[1:]:
            tried = len(self._seen)
            near, nearer = self._narrow(near, far, step)
            if self._seen.get(nearer):  # Where tenths do not compile, eighths still may.
                far = nearer
            if len(self._seen) > tried and all(t.value.denominator == 1 for t in self.trials()):
                return  # Fractions were tried, and none compiles.

    def _narrow(self, near: Trial, far: Fraction, step: Fraction) -> tuple[Trial, Fraction]:
        """`far` is past the budget, or past the values that compile."""
        halve = False
        while self._limits_hit < _MOST_LIMITS_HIT or self._seen.get(far):
            low, high = sorted((near.value, far))
            beyond = self._seen.get(far)
            if floor(low / step) + 1 >= ceil(high / step) or (beyond and not self.miss(beyond)):
                break
            share = Fraction(1, 2)
            if beyond and not halve:  # A straight line finds a smooth count's answer at once.
                share = Fraction(self.miss(near), self.miss(near) - self.miss(beyond))
            aim = near.value + share * (far - near.value)
            found = self._near(aim, step, low, high)
            if found is None and beyond:
                if halve:
                    break
            elif found is None:
                far = aim
            elif self.miss(found) * self.miss(near) > 0:
                near = found
            else:
                far = found.value
            halve = not halve
        return near, far
