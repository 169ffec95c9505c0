"""Counts as people write them, to three significant digits, with the same result everywhere."""

from decimal import ROUND_HALF_UP, Context

SUFFIXES = ("", "K", "M", "G", "T", "P", "E")
_THREE_DIGITS = Context(prec=3, rounding=ROUND_HALF_UP)


def short(n: int) -> str:
    """`25.6M`, `4.09G`, `270K`. A count under 1,000 is exact."""
    if abs(n) < 1000:
        return str(n)
    rounded = _THREE_DIGITS.create_decimal(n)
    power = rounded.adjusted() // 3
    if power >= len(SUFFIXES):
        return f"{rounded:e}"
    return f"{rounded.scaleb(-3 * power):f}{SUFFIXES[power]}"


def short_bytes(n: int) -> str:
    """`85.9 MB`, in powers of 1,000."""
    text = short(n).replace("K", "k")
    return f"{text} B" if text[-1].isdigit() else f"{text[:-1]} {text[-1]}B"
