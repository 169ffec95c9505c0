"""A summary as a report."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from archdsl.analysis.summary import Row, Summary, Totals
from archdsl.analysis.units import UNKNOWN, Unknown, short, short_bytes
from archdsl.backends.table.model import Column, Record, Table, count
from archdsl.backends.table.report import Report
from archdsl.ir.shapes import Stride, show, show_folded

COUNTED = "multiply-adds for one sample in convolutions, linear layers, attention and capsule votes"
MACS_NOTE = f"MACs: {COUNTED}."
GATED_NOTE = "*: along local paths; a gate or a norm also reads the whole input."
MEMORY_NOTE = (
    "Memory: float32 activations that the plain module keeps for backward, for one sample."
)
MEMORY = Column("activation_bytes", "Memory", short_bytes, right=True)
FIELD = Column("field", "Field", right=True)
DEPTH = Column("depth", "Depth", right=True)


def show_shapes(shapes: Iterable[Sequence[int]]) -> str:
    return ", ".join([show(tuple(shape)) for shape in shapes])


def _show_sides(sides: Stride | Unknown) -> str:
    return sides if sides == UNKNOWN else show_folded(sides)


def _as_list(sides: Stride | Unknown | None) -> list[int | float] | Unknown | None:
    if not isinstance(sides, tuple):
        return sides
    return [side if isinstance(side, int) else float(side) for side in sides]


def show_field(figures: Row | Totals) -> str | None:
    size = figures.receptive_field
    return _show_sides(size) + "*" * figures.gated if size else None


def figures_record(figures: Row | Totals) -> Record:
    return {
        "params": figures.params,
        "macs": figures.macs,
        "depth": figures.depth,
        "receptive_field": _as_list(figures.receptive_field),
        "gated": figures.gated,
        "activation_bytes": figures.memory,
    }


def _share(part: int | Unknown, whole: int | Unknown) -> float | None:
    return None if part == UNKNOWN or whole == UNKNOWN else part / max(whole, 1)


def _percent(share: float) -> str:
    return "" if not share else "<0.1" if share < 0.0005 else f"{100 * share:.1f}"


def summary_report(summary: Summary) -> Report:
    graph, level, rows, totals = summary
    records = [
        {
            "name": row.name,
            "content": row.content,
            "outputs": [list(shape) for shape in row.outputs],
            "stride": _as_list(row.stride),
            **figures_record(row),
            "params_share": _share(row.params, totals.params),
            "macs_share": _share(row.macs, totals.macs),
        }
        for row in rows
    ]
    inputs = dict(zip(graph.input_names, map(list, graph.input_shapes), strict=True))
    outputs = dict(zip(graph.output_names, map(list, graph.output_shapes), strict=True))
    data = {"name": graph.name, "inputs": inputs, "outputs": outputs, **figures_record(totals)}
    data |= {"macs_counted": COUNTED, "by": level, "rows": records}
    columns = [
        Column("name", level.capitalize()),
        Column("content", "Content"),
        Column("outputs", "Output", show_shapes),
        Column("stride", "Stride", _show_sides, right=True),
        FIELD,
        DEPTH,
        count("params", "Params"),
        Column("params_share", "%", _percent, right=True),
        count("macs", "MACs"),
        Column("macs_share", "%", _percent, right=True),
        MEMORY,
    ]
    shown = [
        record | {"stride": row.stride, "field": show_field(row)}
        for record, row in zip(records, rows, strict=True)
    ]
    total = {"name": "Total", **figures_record(totals), "field": show_field(totals)}
    title = (
        f"{graph.name}: {show_shapes(graph.input_shapes)} → {show_shapes(graph.output_shapes)}, "
        f"{short(totals.params)} parameters, {short(totals.macs)} MACs, depth {totals.depth}"
    )
    notes = [
        MACS_NOTE,
        "Depth: layers with weight matrices on the longest path, without shortcuts and gates.",
        "Field: the receptive field, in input pixels.",
        *[GATED_NOTE] * (totals.gated or any(row.gated for row in rows)),
        MEMORY_NOTE,
    ]
    return Report(title, data, [Table(columns, shown, total)], notes)
