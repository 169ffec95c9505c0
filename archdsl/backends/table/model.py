"""Tables as data: each row is plain values, and each column says how people read one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Record: TypeAlias = dict[str, Any]
"""Only what JSON can hold."""


class Column(NamedTuple):
    """`show` turns a row's value into text; None is always an empty cell."""

    key: str
    title: str
    show: Callable[[Any], str] = str
    right: bool = False


class Table(NamedTuple):
    columns: Sequence[Column]
    rows: Sequence[Mapping[str, Any]]
    total: Mapping[str, Any] | None = None

    def cells(self) -> list[list[str]]:
        """For each column, the heading, the rows and the total, as text."""
        rows = [*self.rows, self.total] if self.total else self.rows
        return [[c.title, *_shown(c, [row.get(c.key) for row in rows])] for c in self.columns]


def _shown(column: Column, values: list[Any]) -> list[str]:
    """A deep network has many rows but few distinct values, and each is written once."""
    keys = [repr(value) if isinstance(value, list) else value for value in values]
    distinct = dict(zip(keys, values, strict=True))
    texts = {key: "" if value is None else column.show(value) for key, value in distinct.items()}
    return [texts[key] for key in keys]


def count(key: str, title: str) -> Column:
    return Column(key, title, lambda n: n if isinstance(n, str) else f"{n:,}", right=True)
