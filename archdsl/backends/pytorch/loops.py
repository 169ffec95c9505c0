"""A stage's units as loops, so that the text of a network does not grow with its depth."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from itertools import groupby, pairwise
from math import lcm
from typing import Any

from archdsl.backends.pytorch import printing
from archdsl.ir.code import Code, Constant, Text

SHORTEST_TABLE = 5
_CLAUSE = "for {} in range({})"
Column = tuple[Any, ...]


def looped(units: Sequence[Code]) -> list[Code]:
    """The arguments of an nn.Sequential that holds these units."""
    arguments: list[Code] = []
    for _, group in groupby(units, printing.skeleton):
        run = list(group)
        rows = [tuple([value.value for value in printing.values(unit)]) for unit in run]
        # The first unit often stands apart: it strides, or takes the previous stage's width.
        if len(run) > 2 and _tables(rows[1:]) < _tables(rows):
            arguments.append(run.pop(0))
            rows.pop(0)
        if len(run) < (SHORTEST_TABLE if _tables(rows) else 2):
            arguments += run
        else:
            arguments.append(_loop(run[0], list(zip(*rows, strict=True)), len(run)))
    return arguments


def _is_constant(column: Column) -> bool:
    return all(printing.same(value, column[0]) for value in column)


def _progression(column: Column) -> tuple[int, int, int] | None:
    """(a, b, d) if item i is exactly (a + b·i) / d, with d = 1 for whole numbers."""
    kinds = set(map(type, column))
    if len(column) < 3 or kinds not in ({int}, {float}):
        return None
    first, second = (Fraction(value).limit_denominator(10**7) for value in column[:2])
    d = lcm(first.denominator, second.denominator)
    a, b = int(first * d), int((second - first) * d)
    fits = all((a + b * i) / d == value for i, value in enumerate(column))
    return (a, b, d) if fits and (d > 1 or kinds == {int}) else None


def _tables(rows: Sequence[Column]) -> int:
    return sum(not _is_constant(c) and not _progression(c) for c in zip(*rows, strict=True))


def _loops_inside(code: Code) -> int:
    inner = max(map(_loops_inside, printing.children(code)), default=0)
    is_loop = any(isinstance(c, Text) and c.template == _CLAUSE for c in printing.children(code))
    return inner + is_loop


def _loop(unit: Code, columns: list[Column], count: int) -> Code:
    i = f"i{_loops_inside(unit) or ''}"
    parts: list[Code] = []
    for value, column in zip(printing.values(unit), columns, strict=True):
        if _is_constant(column):
            parts.append(value)
        else:
            parts.append(printing.in_place_of(value, _item(value.name, column, columns, i)))
    variable = Text("_" if all(map(_is_constant, columns)) else i)
    clause = Text(_CLAUSE, (variable, Constant("count", count)))
    return printing.unpacked_loop(printing.filled(unit, parts), clause)


def _item(name: str, column: Column, columns: list[Column], i: str) -> Code:
    if progression := _progression(column):
        a, b, d = progression
        parts = (Constant(name, a), Constant(f"{name}_step", abs(b)))
        step = i if abs(b) == 1 else f"{{}} * {i}"
        line = Text(f"{{}} {'+-'[b < 0]} {step}", parts[: 1 + (step != i)], loose=True)
        return line if d == 1 else Text("{} / {}", (line, Constant("scale", d)), loose=True)
    # Each unit takes the width of the one before, so one table serves both ends.
    for before, after in pairwise(columns):
        if before[1:] == after[:-1] and (column is before or column is after):
            index = i if column is before else f"{i} + 1"
            return Text(f"{{}}[{index}]", (Constant("widths", (*before, after[-1])),))
    return Text(f"{{}}[{i}]", (Constant(f"{name}s", column),))
