"""A sweep as a report."""

from __future__ import annotations

import re
from collections.abc import Sequence

from archdsl.analysis.summary import Totals
from archdsl.analysis.sweep import Point
from archdsl.backends.table import summary
from archdsl.backends.table.model import Column, Record, Table, count
from archdsl.backends.table.report import Report

_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,15})?")
_NO_FIGURES = dict.fromkeys(summary.figures_record(Totals(0, 0, 0, None, False, 0)))


def plain_value(text: str) -> bool | int | float | str:
    """A number or a flag as itself, and any other spec text as text."""
    if number := _NUMBER.fullmatch(text):
        return float(text) if number[1] else int(text)
    return {"true": True, "false": False}.get(text, text)


def _record(point: Point) -> Record:
    return {
        "arguments": {name: plain_value(text) for name, text in point.values.items()},
        **(summary.figures_record(point.totals) if point.totals else _NO_FIGURES),
        "outputs": point.outputs and [list(shape) for shape in point.outputs],
        "error": point.error,
    }


def sweep_report(points: Sequence[Point], name: str) -> Report:
    records = [_record(point) for point in points]
    columns = [
        Column(f"={key}", key, right=all(_NUMBER.fullmatch(p.values[key]) for p in points))
        for key in points[0].values
    ]
    columns += [count("params", "Params"), count("macs", "MACs"), summary.DEPTH, summary.FIELD]
    columns += [summary.MEMORY, Column("outputs", "Output", summary.show_shapes)]
    shown = [
        record
        | {f"={key}": text for key, text in point.values.items()}
        | {"field": point.totals and summary.show_field(point.totals)}
        for record, point in zip(records, points, strict=True)
    ]
    title = f"{name}: {len(points):,} point{'s' * (len(points) > 1)}"
    if failed := sum(point.error is not None for point in points):
        title += f", of which {failed:,} {'does' if failed == 1 else 'do'} not compile"
        columns.append(Column("error", "Error"))
    gated = any(record["gated"] for record in records)
    notes = [summary.MACS_NOTE, *[summary.GATED_NOTE] * gated, summary.MEMORY_NOTE]
    data = {"name": name, "macs_counted": summary.COUNTED, "rows": records}
    return Report(title, data, [Table(columns, shown)], notes)
