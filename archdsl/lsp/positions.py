"""Between offsets in a source and the protocol's positions, in the units agreed with the editor."""

from __future__ import annotations

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

from lsprotocol import types
from pygls.workspace import PositionCodec

from archdsl.diagnostics import Source, Span


def to_offset(codec: PositionCodec, source: Source, position: types.Position) -> int:
    """A position past the end of its line, or of the text, means that end."""
    lines, starts = _lines(source.text)
    if position.line >= len(lines):
        return len(source.text)
    ends = [*accumulate(map(codec.client_num_units, lines[position.line]))]
    return starts[position.line] + bisect_right(ends, position.character)


def to_position(codec: PositionCodec, source: Source, offset: int) -> types.Position:
    lines, starts = _lines(source.text)
    line = bisect_right(starts, offset) - 1
    return types.Position(line, codec.client_num_units(lines[line][: offset - starts[line]]))


def to_range(codec: PositionCodec, span: Span) -> types.Range:
    return types.Range(*(to_position(codec, span.source, end) for end in (span.start, span.end)))


@lru_cache(maxsize=32)
def _lines(text: str) -> tuple[list[str], list[int]]:
    # Not `splitlines`, which also breaks at characters that the protocol keeps within a line.
    lines = text.split("\n")
    return lines, [0, *accumulate(len(line) + 1 for line in lines[:-1])]
