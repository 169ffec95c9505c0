"""Folds runs into stages, and finds the rules that their widths and rates follow."""

from __future__ import annotations

from collections.abc import Hashable
from fractions import Fraction
from math import isclose

from archdsl.analysis.sameness import RATE_TOLERANCE
from archdsl.elaborate.arithmetic import round_half_up
from archdsl.importer.structure.bodies import needs_lines
from archdsl.importer.structure.forms import (
    LABEL,
    RULE,
    SHARED,
    STAGE,
    Body,
    Form,
    Value,
    Wire,
    Word,
    walk,
)
from archdsl.importer.structure.vocabulary import spelled

_LONGEST_UNIT = 12


def fold(body: Body, rules: bool = False) -> Body:
    """With `rules`, the stages may stand under a `widen` or a `schedule`."""
    folder = _Folder({form.target for form in walk(body) if form.target})
    calls, found = _ruled(body) if rules else ([], [])
    if not found:
        return folder.fold(body)
    start, stop = body.index(calls[0]), body.index(calls[-1]) + 1
    inner = folder.fold(body[start:stop], frozenset(calls))
    for text in reversed(found):
        inner = [Form(RULE, calls[-1].gives, {"opening": Word(text)}, {"body": inner})]
    return folder.fold(body[:start]) + inner + folder.fold(body[stop:])


def stage_lone_calls(bodies: list[Body]) -> None:
    """Where one instance has a stage of some block, a single call of it in another is one too."""
    stages = [form for body in bodies for form in body if form.callee is STAGE]
    units = {form.parts["unit"][0].callee for form in stages if len(form.parts["unit"]) == 1}
    for body in bodies:
        for place, form in enumerate(body):
            if form.callee in units and form.callee.is_unit and not form.options.get("index"):
                form.options.pop("index", None)
                body[place] = _stage([form], 1, [form])


def _stage(unit: Body, count: int, run: Body) -> Form:
    paths = zip(*[form.path.split(".") for form in run], strict=False)
    alike = [parts[0] if len(set(parts)) == 1 else None for parts in paths]
    path = ".".join(filter(None, alike[: [*alike, None].index(None)])) or run[0].path
    return Form(STAGE, run[-1].gives, {"count": count}, {"unit": unit}, path, run[0].entry)


def _key(form: Form) -> Hashable:
    parts = [(name, *map(_key, part)) for name, part in form.parts.items()]
    return form.callee, form.target, frozenset(form.options.items()), *parts


class _Folder:
    def __init__(self, labelled: set[Wire]) -> None:
        self._labelled = labelled

    def fold(self, body: Body, ruled: frozenset[Form] = frozenset()) -> Body:
        """Under a rule, the calls that it counts become stages, and nothing else does."""
        numbers: dict[Hashable, int] = {}
        keys = [numbers.setdefault(_key(form), len(numbers)) for form in body]
        folded, place = list[Form](), 0
        while place < len(body):
            form = body[place]
            count, options = self._calls(body, place, keys)
            size, times = (1, 1) if ruled else self._chains(body, place, keys)
            if form in ruled or (not ruled and count >= max(size * times, 3 - form.callee.is_unit)):
                form.options, size, times = options, 1, count
            elif times == 1:
                if "body" in form.parts and needs_lines([form]):
                    form.parts["body"] = self.fold(form.parts["body"])
                folded.append(form)
                place += 1
                continue
            run = body[place : place + size * times]
            folded.append(_stage(run[:size], times, run))
            place += len(run)
        return folded

    def _calls(self, body: Body, start: int, keys: list[int]) -> tuple[int, dict[str, Value]]:
        """How many calls of a block from here on one stage can make, and their arguments."""
        first = body[start]
        options, count = dict(first.options), 1
        if not first.callee.is_block or options.get("index"):
            return 1, options
        options.pop("index", None)
        labels = [(part[0].target, part[0].options) for part in first.parts.values()]
        while start + count < len(body) and body[start + count - 1].gives not in self._labelled:
            form = body[start + count]
            given = dict(form.options)
            if (
                form.callee is not first.callee
                or (given.pop("stride", 1), given.pop("index", count)) != (1, count)
                or any(options.get(name, value) != value for name, value in given.items())
                or labels != [(part[0].target, part[0].options) for part in form.parts.values()]
            ):
                break
            options |= given
            count += 1
        return count, options

    def _chains(self, body: Body, start: int, keys: list[int]) -> tuple[int, int]:
        """The length of the chain from here whose repeats cover most, and how many there are."""
        best = (1, 1)
        for size in range(1, min(_LONGEST_UNIT, (len(body) - start) // 2) + 1):
            unit, times = body[start : start + size], 0
            if keys[start + size] != keys[start] or not _can_repeat(unit):
                continue
            while keys[(at := start + size * times) : at + size] == keys[start : start + size]:
                before = body[at - 1 if times else at : at + size - 1]
                entry = body[at].entry
                if any(form.gives in self._labelled for form in before):
                    break
                if not entry or entry.stride != body[at + size - 1].gives.stride:
                    break
                times += 1
            least = 2 if any(form.callee.is_unit or form.parts for form in unit) else 3
            if times >= least and size * times > best[0] * best[1]:
                best = (size, times)
        return best


def _can_repeat(unit: Body) -> bool:
    if any(form.callee in (LABEL, SHARED) or form.gives.streams for form in unit):
        return False
    if len(unit) == 1 and unit[0].callee.is_block:
        return False
    return any(form.is_heavy for form in unit) and not any(needs_lines([form]) for form in unit)


def _ruled(body: Body) -> tuple[Body, list[str]]:
    """The calls that follow rules, which then lose those arguments, and the rules."""
    calls: Body = []
    found = []
    for name, rule in (("width", _widening), ("drop", _ramp)):
        takers = [form for form in body if form.callee.is_unit and name in form.callee.parameters]
        if takers and takers == (calls or takers) and (text := rule(takers)):
            if any(form.gives.streams for form in takers):
                continue
            calls = takers
            found.append(text)
            for form in calls:
                form.options.pop(name, None)
    return calls, found


def _widening(calls: Body) -> str | None:
    widths = [width for form in calls if type(width := form.options.get("width")) is int]
    if len(widths) < len(calls) or not calls[0].entry or len(set(widths)) < 5:
        return None
    start, n = calls[0].entry.shape.channels, len(calls)
    alpha = widths[-1] - start
    if widths == [round_half_up(start + Fraction(alpha * k, n)) for k in range(1, n + 1)]:
        return f"widen additive({alpha})"
    for digits in range(4):
        factor = round(widths[-1] / start, digits)
        if widths == [int(start * factor ** (k / n) + 0.5) for k in range(1, n + 1)]:
            return f"widen multiplicative({spelled(factor)})"
    return None


def _ramp(calls: Body) -> str | None:
    given = {k: form.options.get("drop") for k, form in enumerate(calls)}
    rates = {k: rate for k, rate in given.items() if isinstance(rate, int | float)}
    if len(set(rates.values())) < 3:
        return None
    last, steps = max(rates), len(calls) - 1
    for digits in (1, 2, 3, 4, 5, 9):
        top = round(rates[last] * steps / last, digits)
        if all(
            isclose(rate, top * k / steps, rel_tol=RATE_TOLERANCE / 2) for k, rate in rates.items()
        ):
            return f"schedule drop = ramp({spelled(top)})"
    return None
