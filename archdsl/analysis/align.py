"""Lines up two sequences at the least cost, in time proportional to their length."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TypeAlias

Pair: TypeAlias = tuple[int | None, int | None]
"""Positions in the two sequences; None on the side that lacks the item."""

GAP = 1000
"""The cost of an item without a partner."""
_WINDOW = 64


def align(
    rows: int, columns: int, same: Callable[[int, int], bool], cost: Callable[[int, int], int]
) -> list[Pair]:
    """Equal ends are paired first, so that one inserted run is one gap, however long it is.

    The rest is optimal if either side is short, and otherwise within a sliding window.
    """
    start = end = 0
    while start < min(rows, columns) and same(start, start):
        start += 1
    while start + end < min(rows, columns) and same(rows - end - 1, columns - end - 1):
        end += 1
    pairs: list[Pair] = [(i, i) for i in range(start)]
    left, right = range(start, rows - end), range(start, columns - end)
    while min(len(left), len(right)) > _WINDOW:
        # Items that differ little are paired at once; only a real mismatch needs a search.
        found: list[Pair] = [(left[0], right[0])]
        if cost(left[0], right[0]) > GAP // 10:
            found = _cheapest(left[:_WINDOW], right[:_WINDOW], cost)[: _WINDOW // 2]
        pairs += found
        left = left[sum(i is not None for i, _ in found) :]
        right = right[sum(j is not None for _, j in found) :]
    pairs += _cheapest(left, right, cost)
    return _gaps_last(pairs + [(rows - k, columns - k) for k in range(end, 0, -1)], same)


def _gaps_last(pairs: list[Pair], same: Callable[[int, int], bool]) -> list[Pair]:
    """Where a gap could stand in several places, moves it to the last: items were appended."""
    result: list[Pair] = []
    gap: deque[Pair] = deque()
    for i, j in pairs:
        if i is None or j is None:
            if gap and (gap[0][0] is None) != (i is None):
                result += gap
                gap.clear()
            gap.append((i, j))
            continue
        if gap:
            x, y = gap[0]
            earlier = (i if x is None else x, j if y is None else y)
            if same(i, j) and same(*earlier):
                result.append(earlier)
                gap.popleft()
                gap.append((None, j) if x is None else (i, None))
                continue
        result += [*gap, (i, j)]
        gap.clear()
    return result + list(gap)


def _cheapest(left: range, right: range, cost: Callable[[int, int], int]) -> list[Pair]:
    """Edit distance. `table[x][y]` is the cost of all that follows `left[:x]` and `right[:y]`."""
    table = [[GAP * (len(right) - y) for y in range(len(right) + 1)]]
    for i in reversed(left):
        below, row = table[-1], [0] * len(right) + [table[-1][-1] + GAP]
        for y in range(len(right) - 1, -1, -1):
            row[y] = min(below[y + 1] + cost(i, right[y]), below[y] + GAP, row[y + 1] + GAP)
        table.append(row)
    table.reverse()
    pairs: list[Pair] = []
    x = y = 0
    while x < len(left) or y < len(right):
        both = x < len(left) and y < len(right)
        if both and table[x][y] == table[x + 1][y + 1] + cost(left[x], right[y]):
            pairs.append((left[x], right[y]))
            x, y = x + 1, y + 1
        elif x < len(left) and table[x][y] == table[x + 1][y] + GAP:
            pairs.append((left[x], None))
            x += 1
        else:
            pairs.append((None, right[y]))
            y += 1
    return pairs
