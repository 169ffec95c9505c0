"""The kinds of option that operations take, each with its meaning in words."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any, Literal, TypeAlias

from archdsl import limits

Setting: TypeAlias = bool | int | float | str | tuple[Any, ...]
_DRAW = re.compile(r"(normal|truncated_normal)\((\d+\.?\d*(?:e[-+]\d\d?)?)\)", re.ASCII)
_RELATIONS = {"ge": operator.ge, "gt": operator.gt, "le": operator.le, "lt": operator.lt}


class Kind:
    """It takes the `words`, and values that it stores as this type, within the `bounds`.

    A tuple holds up to `most` whole numbers. With `per_side`, one number is kept as a tuple of
    one until the operation meets its map.
    """

    def __init__(
        self,
        meaning: str,
        stored: type,
        words: tuple[str, ...] = (),
        per_side: bool = False,
        most: int = 3,
        **bounds: int,
    ) -> None:
        self.meaning, self.per_side, self.bounds = meaning, per_side, bounds
        self._stored, self._words, self._most = stored, words, most

    def convert(self, value: object) -> Setting | None:
        """The value as the operation stores it, or None if it is not of this kind."""
        if isinstance(value, str):
            return value if value in self._words else None
        if isinstance(value, bool):
            return value if self._stored is bool else None
        if self._stored is float and isinstance(value, int | Fraction | float):
            return float(value) if -1e300 < value < 1e300 and self._allows(float(value)) else None
        items = value if type(value) is tuple and self._stored is tuple else (value,)
        if not 0 < len(items) <= self._most or self._stored not in (int, tuple):
            return None
        if not all(type(n) is int and self.bounds["ge"] <= n <= limits.SIZE for n in items):
            return None
        return items if self._stored is tuple else items[0]

    def _allows(self, number: float) -> bool:
        return all(_RELATIONS[name](number, bound) for name, bound in self.bounds.items())


class _Text(Kind):
    """Any text that passes a test. It never reaches generated Python as code."""

    def __init__(self, meaning: str, test: Callable[[str], object]) -> None:
        super().__init__(meaning, str)
        self._test = test

    def convert(self, value: object) -> Setting | None:
        return value if isinstance(value, str) and self._test(value) else None


class _Many(Kind):
    """A list of any length, of items of one kind."""

    def __init__(self, meaning: str, item: Kind) -> None:
        super().__init__(meaning, tuple, (), False)
        self._item, self.bounds = item, item.bounds

    def convert(self, value: object) -> Setting | None:
        items = [self._item.convert(item) for item in value] if type(value) is tuple else []
        numbers = tuple([item for item in items if isinstance(item, int | float)])
        return numbers if 0 < len(numbers) == len(items) else None


class _Initial(Kind):
    """It also takes a distribution, which is kept as the text of its call: `normal(0.02)`."""

    def convert(self, value: object) -> Setting | None:
        return value if isinstance(value, str) and draw_of(value) else super().convert(value)


def draw_of(init: str) -> tuple[str, float] | None:
    """The name and the deviation of a distribution."""
    return (match[1], float(match[2])) if (match := _DRAW.fullmatch(init)) else None


_PADDINGS = ("same", "same_tf", "valid")
_FILLS = ("zeros", "reflect", "replicate", "circular")
_MODES = ("nearest", "bilinear")
_INITS = ("he", "he_fan_in", "pytorch")
WORDS = (*_PADDINGS, *_FILLS, *_MODES, "bicubic", *_INITS)
"""Names that stand for themselves, as in `padding = same`."""

SHAPE = Kind("a shape of one to four whole numbers, such as 3x32x32", tuple, most=4, ge=1)

Count: TypeAlias = Annotated[int, Kind("a whole number of at least 1", int, ge=1)]
Offset: TypeAlias = Annotated[int, Kind("a whole number of at least 0", int, ge=0)]
Index: TypeAlias = Annotated[int, Kind("a whole number", int, ge=-limits.SIZE)]
Flag: TypeAlias = Annotated[bool, Kind("`true` or `false`", bool)]
Real: TypeAlias = Annotated[float, Kind("a number", float)]
Positive: TypeAlias = Annotated[float, Kind("a number above 0", float, gt=0)]
Epsilon: TypeAlias = Annotated[float, Kind("a number between 0 and 1", float, gt=0, lt=1)]
Share: TypeAlias = Annotated[float, Kind("a number from 0 to 1", float, ge=0, le=1)]
Rate: TypeAlias = Annotated[float, Kind("a number of at least 0 and below 1", float, ge=0, lt=1)]
WrittenShape: TypeAlias = Annotated[tuple[int, ...], SHAPE]
PerSide: TypeAlias = Annotated[
    tuple[int, ...],
    Kind("a whole number of at least 1, or one for each side", tuple, per_side=True, ge=1),
]
Margin: TypeAlias = Annotated[
    tuple[int, ...],
    Kind("a whole number of at least 0, or one for each side", tuple, per_side=True, ge=0),
]
Padding: TypeAlias = Annotated[
    tuple[int, ...] | Literal["same", "same_tf", "valid"],
    Kind(
        "`same`, `same_tf`, `valid`, a whole number or one for each side",
        tuple,
        _PADDINGS,
        True,
        ge=0,
    ),
]
Fill: TypeAlias = Annotated[str, Kind("`zeros`, `reflect`, `replicate` or `circular`", str, _FILLS)]
Interpolation: TypeAlias = Annotated[str, Kind("`nearest` or `bilinear`", str, _MODES)]
Resampling: TypeAlias = Annotated[
    str, Kind("`nearest`, `bilinear` or `bicubic`", str, (*_MODES, "bicubic"))
]
Init: TypeAlias = Annotated[
    str | float,
    _Initial("`he`, `he_fan_in`, `pytorch` or a standard deviation", float, _INITS, ge=0),
]
Deviation: TypeAlias = Annotated[
    str | float, _Initial("a standard deviation or `truncated_normal(std)`", float, ge=0)
]
Start: TypeAlias = Annotated[
    str | float, _Initial("a number, `normal(std)` or `truncated_normal(std)`", float)
]
Table: TypeAlias = Annotated[
    tuple[float, ...], _Many("a list of numbers, without inner lists", Kind("", float))
]
Axes: TypeAlias = Annotated[
    str, _Text('names of axes in quotes, such as "channels"', re.compile(r"\w").search)
]
Pattern: TypeAlias = Annotated[str, _Text('text such as "b c h w -> b (h w) c"', bool)]
Names: TypeAlias = Annotated[str, _Text("names of axes", bool)]
AxisSizes: TypeAlias = Annotated[tuple[int, ...], _Many("whole numbers", Kind("", int, ge=1))]
ResultKind: TypeAlias = Annotated[
    str, Kind('"auto", "map" or "tokens"', str, ("auto", "map", "tokens"))
]
