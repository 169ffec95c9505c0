"""A diff as a report: costs by stage, and then the changes."""

from __future__ import annotations

from archdsl.analysis.diff import Diff, Stage
from archdsl.analysis.summary import Totals
from archdsl.analysis.units import UNKNOWN, Unknown, short, short_bytes
from archdsl.backends.table.model import Column, Record, Table, count
from archdsl.backends.table.report import Report
from archdsl.backends.table.summary import COUNTED, MACS_NOTE, figures_record, show_field
from archdsl.ir.shapes import show

_KIND_NOTES = {
    "follows": "follows: a width that its block derives from its input; not counted as a change.",
    "starts": "starts: how a layer's weights start; not counted as a change.",
}


def signed(number: int | Unknown) -> str:
    if number == UNKNOWN:
        return number
    return f"{number:+,}" if number else ""


def _from_to(before: object, after: object) -> str:
    if before is None or after is None or before == after:
        return str(after if before is None else before)
    return f"{before} → {after}"


def _record(stage: Stage) -> Record:
    a, b = stage.before, stage.after
    record: Record = {
        "name_a": a and a.name,
        "name_b": b and b.name,
        "status": stage.status,
        "output_a": a and list(a.output),
        "output_b": b and list(b.output),
        **_costs("params", a.params if a else 0, b.params if b else 0),
        **_costs("macs", a.macs if a else 0, b.macs if b else 0),
    }
    return record | {"changes": [f"{c.kind} {c.where}: {c.text}" for c in stage.changes]}


def _change(before: int | Unknown, after: int | Unknown) -> int | Unknown:
    return UNKNOWN if before == UNKNOWN or after == UNKNOWN else after - before


def _costs(key: str, before: int | Unknown, after: int | Unknown) -> Record:
    return {f"{key}_a": before, f"{key}_b": after, f"{key}_change": _change(before, after)}


def _total_notes(a: Totals, b: Totals) -> list[str]:
    def growth(before: int | Unknown, after: int | Unknown) -> str:
        share = ""
        if before != UNKNOWN and after != UNKNOWN and before and before != after:
            share = f" ({after / before - 1:+.1%})"
        return _from_to(short(before), short(after)) + share

    return [
        f"Parameters {growth(a.params, b.params)}, MACs {growth(a.macs, b.macs)}.",
        f"Depth {_from_to(a.depth, b.depth)}, "
        f"receptive field {_from_to(show_field(a) or 'none', show_field(b) or 'none')}, "
        f"activations for one sample {_from_to(short_bytes(a.memory), short_bytes(b.memory))}.",
    ]


def diff_report(diff: Diff, first: str, second: str) -> Report:
    """`first` and `second` are what the reader calls the two networks."""
    a, b, stages = diff
    records = [_record(stage) for stage in stages]
    data = {
        "a": {"name": first, **figures_record(a)},
        "b": {"name": second, **figures_record(b)},
        "params_change": b.params - a.params,
        "macs_change": _change(a.macs, b.macs),
        "macs_counted": COUNTED,
        "changes": [change._asdict() | {"places": [*change.places]} for change in diff.changes],
        "rows": records,
    }
    columns = [Column("name", "Stage"), Column("status", "Status"), Column("output", "Output")]
    for key, title in (("params", "Params"), ("macs", "MACs")):
        columns += [count(f"{key}_a", f"{title} A"), count(f"{key}_b", f"{title} B")]
        columns.append(Column(f"{key}_change", "Change", signed, right=True))
    shown = [
        record
        | {"name": _from_to(record["name_a"], record["name_b"])}
        | {"output": _from_to(*(side and show(side.output) for side in (before, after)))}
        for record, (before, after, _) in zip(records, stages, strict=True)
    ]
    total = {"name": "Total", **_costs("params", a.params, b.params)}
    tables = [Table(columns, shown, total | _costs("macs", a.macs, b.macs))]
    listed = [change._asdict() for stage in stages for change in stage.changes]
    if listed:
        kinds = [Column("where", "Where"), Column("kind", "Change"), Column("text", "What")]
        tables.append(Table(kinds, listed))
    number = len(diff.changes)
    verdict = f"{number or 'no'} structural change{'s' * (number > 1)}"
    kinds_shown = [
        note for kind, note in _KIND_NOTES.items() if any(c["kind"] == kind for c in listed)
    ]
    notes = [*_total_notes(a, b), MACS_NOTE, *kinds_shown]
    return Report(f"A is {first}, B is {second}: {verdict}", data, tables, notes)
