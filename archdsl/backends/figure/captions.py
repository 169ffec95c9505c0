"""Words for one layer that stands for several, and for how numbers run along a stage.

A number that differs among them is shown as the spec's formula, such as `4·width`. Where that is
too long, or not the same for all, the caption lists the values or gives their range.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import groupby
from typing import Any, TypeAlias

from archdsl.backends.figure.flow import Step
from archdsl.backends.figure.formulas import Instances
from archdsl.backends.figure.marks import clipped
from archdsl.ir.graph import Block
from archdsl.ir.op import Op
from archdsl.ir.shapes import show
from archdsl.ir.terms import Term

Number: TypeAlias = Fraction | float
CHANNELS = "C"
"""The variable for the channels that enter a block."""
_OTHER = ("shape", "dropout", "merge", "arithmetic", "embedding", "opaque")
_KINDS = {"resize": "pool"} | dict.fromkeys(_OTHER, "other")
_LISTED = 3


class _Symbol(str):
    """Stands in for a number in an operation's own caption, whatever format that asks for."""

    def __format__(self, spec: str) -> str:
        return str(self)


def kind_of(op: Op) -> str:
    return _KINDS.get(op.category, op.category)


def is_depthwise(step: Step) -> bool:
    return isinstance(step.target, Op) and step.target.is_depthwise(step.entry)


def caption(steps: Sequence[Step], instances: Instances | None = None) -> str:
    """For the same place in each instance of a block."""
    ops = [step.target for step in steps if isinstance(step.target, Op)]
    first = ops[0]
    if any(type(op) is not type(first) for op in ops):
        return " or ".join(dict.fromkeys(op.caption() for op in ops))
    is_resized = first.size_ports and first.category == "resize"
    if is_resized and len({step.shape.sides for step in steps}) == 1:
        return f"{first.caption()} to {show(steps[0].shape.sides)}"
    depthwise = is_depthwise(steps[0])
    if len(ops) == 1 and not depthwise:
        return first.caption()

    def option(name: str, values: Sequence[Any], side: int | None = None) -> object:
        if values.count(values[0]) == len(values):
            return values[0]
        if all(isinstance(value, tuple) for value in values):
            if len({len(value) for value in values}) > 1:
                return (_Symbol("…"),)
            return tuple(
                [option(name, *pair[::-1]) for pair in enumerate(zip(*values, strict=True))]
            )
        if any(isinstance(value, str | tuple | bool) for value in values):
            return values[0]  # Such options, like padding and init, are in no caption.

        def term_in(place: int, block: Block) -> Term | None:
            node = steps[place].node
            return (
                instances.formulas.option(block, node, name, side) if instances and node else None
            )

        text = (instances and instances.text(term_in, values)) or spread(values)
        return _Symbol(
            f"({text})"
            if isinstance(values[0], float) or (" " in text and side is not None)
            else text
        )

    shown = [name for name in first.options if not (depthwise and name == "groups")]
    general = {name: option(name, [vars(op)[name] for op in ops]) for name in shown}
    if not depthwise:
        return first.with_values(general).caption()
    return first.with_values(general | {"groups": 1}).caption().replace("conv", "depthwise", 1)


def spread(values: Sequence[Number]) -> str:
    distinct = sorted(set(values))
    if len(distinct) < _LISTED:
        return "|".join(map(number, distinct))
    return f"{number(distinct[0])}–{number(distinct[-1])}"


def number(value: Number) -> str:
    if not -(10**15) < value < 10**15:
        return f"{Decimal(int(value)):.2e}"
    return str(int(value)) if value == int(value) else f"{float(value):.3g}"


def symbol(argument: str, others: Container[str]) -> str:
    """`k×k conv` is how papers write a kernel. No two arguments get one symbol, and none `C`."""
    if argument == "kernel" and "k" not in others:
        return "k"
    return clipped(argument) + "'" * (argument == CHANNELS)


def progression(name: str, values: Sequence[Any], overall: str = "") -> str | None:
    """An argument's values in the blocks of a stage, or None if there is nothing to say.

    `overall` is the pace that it keeps across all stages, which one stage may be too short to show.
    """
    runs = [value for value, _ in groupby(values)]
    if all(value is False or value is None for value in runs) or (name, runs) == ("stride", [1]):
        return None
    if len(runs) == 1 and runs[0] is True:
        return name
    return f"{name} = {_course(values, runs, overall)}"


def _course(values: Sequence[Any], runs: list[Any], overall: str) -> str:
    if len(runs) == 1 or (len(runs) == 2 and values[1] == values[-1] and runs[1] in (1, False)):
        return ", then ".join(map(_value, runs))
    if len(values) == 2:
        return ", ".join(map(_value, values))
    if any(isinstance(value, tuple | bool | None) for value in values):
        return ", ".join(map(_value, runs[:_LISTED])) + ", …" * (len(values) > _LISTED)
    if runs not in (sorted(runs), sorted(runs, reverse=True)):
        return ", ".join(map(number, values)) if len(values) <= 2 * _LISTED else spread(values)
    return f"{number(values[0])} → {number(values[-1])}{overall or pace(values)}"


def pace(values: Sequence[Number]) -> str:
    """`, +5 a block` or `, ×1.06 a block`, if whole numbers keep to that up to rounding."""
    if len(values) < 2 or not all(isinstance(v, int) and 0 < v < 10**15 for v in values):
        return ""
    first, last, count = float(values[0]), float(values[-1]), len(values) - 1
    step, factor = (last - first) / count, (last / first) ** (1 / count)
    added = max(abs(first + i * step - value) for i, value in enumerate(values))
    multiplied = max(abs(first * factor**i - value) for i, value in enumerate(values))
    if added <= min(1, multiplied):
        return f", {'+' if step > 0 else '−'}{number(round(abs(step), 2) or abs(step))} a block"
    # The first value's rounding grows with the rest.
    if multiplied <= 1 + max(last / first, 1) / 2:
        return f", ×{factor:.{3 if abs(factor - 1) < 0.02 else 2}f} a block"
    return ""


def _value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_value, value[:8]))}{', …' * (len(value) > 8)}]"
    return str(value).lower() if isinstance(value, bool | None) else number(value)
