"""The result of `summary`, `diff`, `sweep` or `fit`, with the same figures in every format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from archdsl.backends.table import formats
from archdsl.backends.table.model import Record, Table
from archdsl.diagnostics import ArchError, listed

FORMATS = ("text", "json", "csv", "markdown", "latex")
_FOR_PEOPLE = {"text": formats.text, "markdown": formats.markdown, "latex": formats.latex}


class Report:
    """`data` is what the JSON holds, and `report[key]` reads it. Printing gives the table."""

    def __init__(
        self, title: str, data: Record, tables: Sequence[Table], notes: Sequence[str]
    ) -> None:
        self.title, self.data, self._tables, self._notes = title, data, tables, notes

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    @property
    def rows(self) -> list[Record]:
        """One flat dictionary for each row, as in the CSV and as a data frame takes them."""
        return [_flat(row) for row in self.data["rows"]]

    def render(self, format: str = "text") -> str:
        if format in _FOR_PEOPLE:
            return _FOR_PEOPLE[format](self.title, self._tables, self._notes)
        if format == "csv":
            rows = self.rows
            return formats.csv(rows, list(rows[0]) if rows else ["name"])
        if format == "json":
            return _json(self.data)
        raise ArchError(f"there is no format `{format}`", f"the formats are {listed(FORMATS)}")

    def __repr__(self) -> str:
        return self.render().rstrip("\n")

    def _repr_markdown_(self) -> str:
        return self.render("markdown")


def with_settings(name: str, settings: Mapping[str, str]) -> str:
    """`resnet50 (classes = 10)`, for a title."""
    given = ", ".join(f"{key} = {text.strip()}" for key, text in settings.items())
    return f"{name} ({given})" if given else name


def _flat(row: Record) -> Record:
    """A row's `arguments` come first, and keep that prefix only if they share a figure's name."""
    figures = {key: value for key, value in row.items() if key != "arguments"}
    given = row.get("arguments", {})
    return {f"arguments.{k}" if k in figures else k: v for k, v in given.items()} | figures


def _json(data: Record) -> str:
    """One line for each entry and each row, which is both readable and quick to write."""
    import json

    encode = json.JSONEncoder(ensure_ascii=False).encode
    entries = []
    for key, value in data.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            shown = "[\n    " + ",\n    ".join(map(encode, value)) + "\n  ]"
        else:
            shown = encode(value)
        entries.append(f"  {encode(key)}: {shown}")
    return "{\n" + ",\n".join(entries) + "\n}\n"
