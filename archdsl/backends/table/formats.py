"""Writes tables. In every format, text from a spec or a file name stays text."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from archdsl.backends.table.model import Table
from archdsl.diagnostics import cells as cells
from archdsl.diagnostics import printable as printable

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_LATEX = str.maketrans(
    {
        **{c: f"\\{c}" for c in "&%$#_{}"},
        # At the start of a row, these would be read as options of the line break before it.
        **{c: f"{{{c}}}" for c in "[*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "-": "{-}",
        "×": r"$\times$",
        "→": r"$\rightarrow$",
        "−": "$-$",
        "–": "--",
        "…": r"\ldots{}",
    }
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def _clean(text: str) -> str:
    return text if text.isprintable() else printable(text)


def _aligned(table: Table, escape: Callable[[str], str]) -> tuple[list[list[str]], list[int]]:
    """Every cell, escaped and padded to the width of its column, and those widths."""
    columns, widths = [], []
    for column, texts in zip(table.columns, table.cells(), strict=True):
        shown = {text: escape(_clean(text)) for text in set(texts)}
        sizes = {text: len(s) if s.isascii() else cells(s) for text, s in shown.items()}
        widths.append(max(2, *sizes.values()))
        for text, size in sizes.items():
            gap = " " * (widths[-1] - size)
            shown[text] = gap + shown[text] if column.right else shown[text] + gap
        columns.append([shown[text] for text in texts])
    return [list(row) for row in zip(*columns, strict=True)], widths


def text(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    parts = [_clean(title)]
    for table in tables:
        rows, widths = _aligned(table, str)
        rule = ["─" * width for width in widths]
        if table.total:
            rows.insert(-1, rule)
        rows.insert(1, rule)
        parts.append("\n".join(["  ".join(row).rstrip() for row in rows]))
    parts += ["\n".join(map(_clean, notes))] * bool(notes)
    return "\n\n".join(parts) + "\n"


def _as_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _clean(text))


def markdown(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    parts = [f"### {_as_markdown(title)}"]
    for table in tables:
        rows, widths = _aligned(table, _as_markdown)
        rule = ["-" * (w - 1) + "-:"[c.right] for w, c in zip(widths, table.columns, strict=True)]
        rows.insert(1, rule)
        parts.append("\n".join([f"| {' | '.join(row)} |" for row in rows]))
    parts += ["\n".join(f"- {_as_markdown(note)}" for note in notes)] * bool(notes)
    return "\n\n".join(parts) + "\n"


def latex(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """A booktabs `tabular` for each table. The title and notes are comments, for the caption."""
    lines = [f"% {_clean(line)}" for line in (title, *notes, r"Needs \usepackage{booktabs}.")]
    for table in tables:
        rows, _ = _aligned(table, lambda text: text.translate(_LATEX))
        body = [" & ".join(row) + r" \\" for row in rows]
        if table.total:
            body.insert(-1, r"\midrule")
        sides = "".join("lr"[column.right] for column in table.columns)
        lines += ["", rf"\begin{{tabular}}{{{sides}}}", r"\toprule", body[0], r"\midrule"]
        lines += [*body[1:], r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def csv(rows: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> str:
    """Exact values under their JSON names. Text that a spreadsheet would run gets a leading `'`."""
    import csv

    def cell(value: object) -> object:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, list):
            value = _joined(value)
        if isinstance(value, str):
            value = _clean(value)
            return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
        return value

    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(cell, keys))
    writer.writerows([cell(row[key]) for key in keys] for row in rows)
    return stream.getvalue()


def _joined(items: list[Any]) -> str:
    """A shape as `--set` takes it, and several of anything with a bar between them."""
    if all(isinstance(item, int | float) for item in items):
        return "x".join(map(str, items))
    return " | ".join([_joined(item) if isinstance(item, list) else item for item in items])
