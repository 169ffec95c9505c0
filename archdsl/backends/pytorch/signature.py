"""Finds a class's parameters: how its constants follow from the arguments of its instances.

A column holds one constant's value in each instance, or ABSENT where it does not occur. Every
expression is checked against all instances, so a class is right for each use in its network.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import combinations, permutations
from typing import Any, NamedTuple

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.names import Names
from archdsl.ir.code import Code, Constant, Text
from archdsl.ir.graph import Block

ABSENT: Any = object()
Column = tuple[Any, ...]
_IN, _OUT = "in_channels", "out_channels"
_LARGEST_FACTOR = 16


class Formula(NamedTuple):
    """`template` has a `{}` for each of the parameters that it `uses`."""

    template: str
    uses: tuple[str, ...]


class Signature:
    def __init__(self, instances: Sequence[Block], names: Names, fixed: bool) -> None:
        """A `fixed` class takes no parameters."""
        self._names, self._fixed = names, fixed
        self._known: dict[str, Column] = {}
        self._used: dict[str, str] = {}
        self._defaults: dict[str, Any] = {}
        self._widths: dict[Column, Formula] = {}
        self._entry = tuple([block.shapes[block.inputs[0]].channels for block in instances])
        self._exit = tuple([block.shapes[block.outputs[0]].channels for block in instances])
        if not fixed:
            self._known[_IN] = self._entry
            for name in instances[0].arguments:
                column: Column = tuple(
                    [_constant(block.arguments.get(name)) for block in instances]
                )
                if set(map(type, column)) == {int, float} and max(map(abs, column)) < 2**53:
                    column = tuple(map(float, column))
                if None not in column and name != _IN:
                    self._known[name] = column

    def expression(self, value: Constant, column: Column, reads_input: bool = False) -> Code:
        """What to write for a constant: itself, or a formula of parameters."""
        present = [item for item in column if item is not ABSENT]
        constant = all(printing.same(item, present[0]) for item in present)
        formula = None if self._fixed else self._formula(value, column, constant, reads_input)
        if formula is None and constant:
            return value
        formula = formula or self._new(value.name, column)
        if value.name in (_IN, _OUT):
            self._widths[column] = formula
        if formula == Formula("{}", (value.name,)) and value.keyword and value.default is not None:
            self._defaults.setdefault(formula.uses[0], value.default)
        return printing.in_place_of(value, self._code(formula))

    def _formula(
        self, value: Constant, column: Column, constant: bool, reads_input: bool
    ) -> Formula | None:
        if value.name == _IN or (value.name == "groups" and value.value != 1):
            if reads_input and _agree(column, self._entry):
                return Formula("{}", (_IN,))
            # An input width is some earlier layer's output width, and is written the same way.
            for earlier, formula in reversed(self._widths.items()):
                if _agree(column, earlier):
                    return formula
            if _agree(column, self._entry):
                return Formula("{}", (_IN,))
        is_argument = value.name in self._known and _agree(column, self._known[value.name])
        if is_argument and not (constant and printing.same(value.value, value.default)):
            return Formula("{}", (value.name,))
        if constant and value.name not in (_IN, _OUT, "width", "channels"):
            return None
        return self._search(column, constant)

    def _search(self, column: Column, constant: bool) -> Formula | None:
        # A stride is so small a number that it agrees with others by chance.
        names = sorted([n for n in self._known if n != "stride"], key=lambda name: name == _IN)
        for name in names:
            if _agree(column, self._known[name]):
                return Formula("{}", (name,))
        whole = [name for name in names if all(type(v) is int for v in self._known[name])]
        if any(type(item) is not int for item in column if item is not ABSENT):
            return None
        if constant:  # One value fits many formulas, so only a multiple of a width is believed.
            whole = [name for name in whole if name != _IN and min(self._known[name]) >= 8]
        for formula, function in self._candidates(whole[:8], column, constant):
            rows = zip(*(self._known[name] for name in formula.uses), strict=True)
            if _agree(column, tuple([function(*row) for row in rows])):
                return formula
        return None

    def _candidates(
        self, names: list[str], column: Column, constant: bool
    ) -> Iterator[tuple[Formula, Any]]:
        row = next(i for i, item in enumerate(column) if item is not ABSENT)
        wanted = column[row]
        for name in names:
            k = wanted // (self._known[name][row] or 1)
            if 1 < k <= _LARGEST_FACTOR:
                yield Formula(f"{k} * {{}}", (name,)), lambda a, k=k: k * a
        if constant:
            return
        for name in names:
            for k in (2, self._known[name][row] // (wanted or 1)):
                if 1 < k <= _LARGEST_FACTOR:
                    yield Formula(f"{{}} // {k}", (name,)), lambda a, k=k: a // k
        for pair in combinations(sorted(names, key=lambda name: name != _IN), 2):
            yield Formula("{} + {}", pair), lambda a, b: a + b
            yield Formula("{} * {}", pair), lambda a, b: a * b
        for pair in permutations(names, 2):
            yield Formula("{} - {}", pair), lambda a, b: a - b
            k = (wanted + self._known[pair[1]][row]) // (self._known[pair[0]][row] or 1)
            if 1 < k <= _LARGEST_FACTOR:
                yield Formula(f"{k} * {{}} - {{}}", pair), lambda a, b, k=k: k * a - b

    def _new(self, wanted: str, column: Column) -> Formula:
        name, count = wanted, 1
        while name in self._known:
            count += 1
            name = f"{wanted}{count}"
        self._known[name] = tuple([None if item is ABSENT else item for item in column])
        return Formula("{}", (name,))

    def _code(self, formula: Formula) -> Code:
        for name in formula.uses:
            if name not in self._used:
                self._used[name] = self._names.take(name)
        text = formula.template.format(*[self._used[name] for name in formula.uses])
        return Text(text, loose=formula.template != "{}")

    def condition(self, slot: str, wanted: Column) -> str:
        """A test that is true and false for the instances as `wanted` says."""
        tests = list(self._tests())
        for size in (2, 1) if slot.startswith("shortcut") else (1, 2):
            for chosen in combinations(
                tests[:2] if slot.startswith("shortcut") and size == 2 else tests, size
            ):
                truth = tuple([any(row) for row in zip(*[test[1] for test in chosen], strict=True)])
                if _agree(wanted, truth):
                    return " or ".join(printing.flat(self._code(test[0])) for test in chosen)
        return printing.flat(self._code(self._new(f"with_{slot}", wanted)))

    def _tests(self) -> Iterator[tuple[Formula, Column]]:
        if "stride" in self._known:
            yield Formula("{} != 1", ("stride",)), tuple([s != 1 for s in self._known["stride"]])
        out = self._widths.get(self._exit)
        if out and out.uses != (_IN,):
            changes = tuple([a != b for a, b in zip(self._entry, self._exit, strict=True)])
            yield Formula(f"{{}} != {out.template}", (_IN, *out.uses)), changes
        for name, column in list(self._known.items())[1:12]:
            if all(type(item) is bool for item in column):
                yield Formula("{}", (name,)), column
                yield Formula("not {}", (name,)), tuple([not item for item in column])
            elif name != "stride" and all(type(item) in (int, float) for item in column):
                least = min(column)
                if least in (0, 1):
                    yield Formula(f"{{}} > {least}", (name,)), tuple([v > least for v in column])
                    yield Formula(f"{{}} == {least}", (name,)), tuple([v == least for v in column])

    def parameters(self) -> list[tuple[str, Column, bool, Any]]:
        """For each: its Python name, its column, whether it has a default, and the default."""
        rows = []
        for name, column in self._known.items():
            if name in self._used:
                default = self._defaults.get(name, 1 if name == "stride" else None)
                default = None if None in column else default
                rows.append(
                    (self._used[name], column, default is not None or None in column, default)
                )
        return sorted(rows, key=lambda row: row[2])


def _constant(value: object) -> object:
    if isinstance(value, tuple):
        return value if all(type(item) is int for item in value) else None
    if isinstance(value, Fraction):
        return float(value) if abs(value) < 1e300 else None
    return value


def _agree(column: Column, other: Column) -> bool:
    """Whether `other` can stand for `column`. A whole number can stand for an equal float."""
    return all(
        a is ABSENT or printing.same(a, b) or (type(a) is float and type(b) is int and a == b)
        for a, b in zip(column, other, strict=True)
    )
