"""Counts as people write them, to three significant digits, with the same result everywhere."""

from decimal import ROUND_HALF_UP, Context
from typing import Final, Literal, TypeAlias

Unknown: TypeAlias = Literal["unknown"]
UNKNOWN: Final = "unknown"
"""Stands in for a figure that an opaque layer hides."""
SUFFIXES = ("", "K", "M", "G", "T", "P", "E")
_THREE_DIGITS = Context(prec=3, rounding=ROUND_HALF_UP)


def short(n: int | Unknown) -> str:
    """`25.6M`, `4.09G`, `270K`. A count under 1,000 is exact."""
    if n == UNKNOWN or abs(n) < 1000:
        return str(n)
    rounded = _THREE_DIGITS.create_decimal(n)
    power = rounded.adjusted() // 3
    if power >= len(SUFFIXES):
        return f"{rounded:e}"
    return f"{rounded.scaleb(-3 * power):f}{SUFFIXES[power]}"


def short_bytes(n: int | Unknown) -> str:
    """`85.9 MB`, in powers of 1,000."""
    if n == UNKNOWN:
        return n
    text = short(n).replace("K", "k")
    return f"{text} B" if text[-1].isdigit() else f"{text[:-1]} {text[-1]}B"
