"""The kinds of option that operations take: each a pydantic schema and its meaning in words."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, TypeAlias

from pydantic_core import SchemaValidator, ValidationError
from pydantic_core import core_schema as schema

from archdsl import limits


class Kind:
    def __init__(self, meaning: str, *choices: schema.CoreSchema, per_side: bool = False) -> None:
        self.meaning, self.per_side = meaning, per_side
        self.bounds = _bounds(choices[-1])
        """For the numbers that it takes, their limits as `ge`, `gt`, `le` and `lt`."""
        self._validator = SchemaValidator(schema.union_schema([*choices], mode="left_to_right"))

    def convert(self, value: object) -> Any:
        """The value as the operation stores it, or None if it is not of this kind."""
        try:
            return self._validator.validate_python(value)
        except ValidationError:
            return None


def _bounds(choice: Mapping[str, Any]) -> dict[str, int]:
    if inner := choice.get("schema") or choice.get("items_schema", [None])[0]:
        return _bounds(inner)
    return {name: choice[name] for name in ("ge", "gt", "le", "lt") if name in choice}


def _whole(least: int) -> schema.CoreSchema:
    return schema.int_schema(strict=True, ge=least, le=limits.SIZE)


def _real(**bounds: Any) -> schema.CoreSchema:
    def to_float(value: object) -> object:
        exact = type(value) in (int, Fraction)
        return float(value) if exact and abs(value) < 1e300 else value  # type: ignore[arg-type]

    checked = schema.float_schema(strict=True, allow_inf_nan=False, **bounds)
    return schema.no_info_before_validator_function(to_float, checked)


def _per_side(least: int) -> schema.CoreSchema:
    """One number is kept as a tuple of one, until the operation meets its map."""
    return schema.no_info_before_validator_function(
        lambda value: value if type(value) is tuple else (value,),
        schema.tuple_schema([_whole(least)], variadic_item_index=0, min_length=1, max_length=3),
    )


def _words(*words: str) -> schema.CoreSchema:
    return schema.literal_schema([*words])


WORDS = ("same", "valid", "nearest", "bilinear", "he", "he_fan_in", "pytorch")
"""Names that stand for themselves, as in `padding = same`."""

SHAPE = Kind("a shape of one to three whole numbers, such as 3x32x32", _per_side(1))

Count: TypeAlias = Annotated[int, Kind("a whole number of at least 1", _whole(1))]
Offset: TypeAlias = Annotated[int, Kind("a whole number of at least 0", _whole(0))]
Flag: TypeAlias = Annotated[bool, Kind("`true` or `false`", schema.bool_schema(strict=True))]
Real: TypeAlias = Annotated[float, Kind("a number", _real())]
Positive: TypeAlias = Annotated[float, Kind("a number above 0", _real(gt=0))]
Epsilon: TypeAlias = Annotated[float, Kind("a number between 0 and 1", _real(gt=0, lt=1))]
Share: TypeAlias = Annotated[float, Kind("a number from 0 to 1", _real(ge=0, le=1))]
Rate: TypeAlias = Annotated[float, Kind("a number of at least 0 and below 1", _real(ge=0, lt=1))]
WrittenShape: TypeAlias = Annotated[tuple[int, ...], SHAPE]
PerSide: TypeAlias = Annotated[
    tuple[int, ...],
    Kind("a whole number of at least 1, or `[rows, columns]`", _per_side(1), per_side=True),
]
Margin: TypeAlias = Annotated[
    tuple[int, ...],
    Kind("a whole number of at least 0, or `[rows, columns]`", _per_side(0), per_side=True),
]
Padding: TypeAlias = Annotated[
    tuple[int, ...] | Literal["same", "valid"],
    Kind(
        "`same`, `valid`, a whole number or `[rows, columns]`",
        _words("same", "valid"),
        _per_side(0),
        per_side=True,
    ),
]
Interpolation: TypeAlias = Annotated[
    str, Kind("`nearest` or `bilinear`", _words("nearest", "bilinear"))
]
Init: TypeAlias = Annotated[
    str | float,
    Kind(
        "`he`, `he_fan_in`, `pytorch` or a standard deviation",
        _words("he", "he_fan_in", "pytorch"),
        _real(ge=0),
    ),
]
