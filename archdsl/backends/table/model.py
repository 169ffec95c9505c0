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
        """The heading, the rows and the total, as text."""
        rows = [*self.rows, self.total] if self.total else self.rows
        return [[column.title for column in self.columns]] + [
            ["" if (value := row.get(c.key)) is None else c.show(value) for c in self.columns]
            for row in rows
        ]


def count(key: str, title: str) -> Column:
    return Column(key, title, "{:,}".format, right=True)
