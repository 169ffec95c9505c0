"""Breaks text that is too long for a line. The formatter settles the indents afterwards."""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple, TypeAlias

WIDTH = 100


class Row(NamedTuple):
    """Pieces one after the other. A line may break before a `joint`, unless that is empty."""

    pieces: list[Text]
    joint: str = ""


class Listed(NamedTuple):
    opening: str
    items: list[Text]
    closing: str


Text: TypeAlias = str | Row | Listed


def flat(text: Text) -> str:
    if isinstance(text, Listed):
        return text.opening + ", ".join(map(flat, text.items)) + text.closing
    return text if isinstance(text, str) else text.joint.join(map(flat, text.pieces))


def wrapped(text: Text, indent: int, column: int | None = None, tail: int = 0) -> str:
    """It starts at `column` of a line with this indent, and `tail` characters must follow it."""
    column = indent if column is None else column
    if isinstance(text, str) or column + len(flat(text)) + tail < WIDTH - 1:
        return flat(text)
    inner = "\n" + " " * (indent + 2)
    if isinstance(text, Listed):
        lines = [wrapped(item, indent + 2) + "," for item in text.items]
        if not any(isinstance(item, Row) and item.joint for item in text.items):
            lines = _filled(lines, WIDTH - indent - 2)
        return f"{text.opening}{inner}{inner.join(lines)}\n{' ' * indent}{text.closing}"
    written, deeper = "", indent
    for place, piece in enumerate(text.pieces):
        rest = text.pieces[place + 1 :]
        glued = [] if text.joint else [*takewhile(lambda each: isinstance(each, str), rest)]
        after = sum(map(len, glued)) + tail * (len(glued) == len(rest))
        joint, size = text.joint * bool(place), len(flat(piece)) + after
        fits_below = indent + len(joint) + size < WIDTH - 3
        if joint and column + len(joint) + size >= WIDTH - 1 and (fits_below or column > 60):
            joint, deeper = inner + joint.lstrip(), indent + 2
        column = _after(joint, column)
        part = wrapped(piece, deeper, column, after)
        written, column = written + joint + part, _after(part, column)
    return written


def _after(text: str, column: int) -> int:
    return len(text.rpartition("\n")[2]) + column * ("\n" not in text)


def _filled(items: list[str], width: int) -> list[str]:
    lines: list[str] = []
    for item in items:
        if lines and "\n" not in lines[-1] + item and len(lines[-1]) + len(item) < width:
            lines[-1] += f" {item}"
        else:
            lines.append(item)
    return lines
