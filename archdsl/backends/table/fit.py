"""A fit as a report: the best value, among its neighbours."""

from __future__ import annotations

from archdsl.analysis.fit import NOUNS, Fit
from archdsl.analysis.units import short
from archdsl.backends.table.diff import signed
from archdsl.backends.table.model import Column, Table, count
from archdsl.backends.table.report import Report
from archdsl.backends.table.summary import COUNTED, MACS_NOTE
from archdsl.backends.table.sweep import plain_value


def fit_report(fit: Fit, name: str) -> Report:
    argument, measure, budget, best, near = fit
    records = [
        {
            "arguments": {argument: plain_value(trial.text)},
            "params": trial.params,
            "macs": trial.macs,
            "miss": getattr(trial, measure) - budget,
            "best": trial == best,
        }
        for trial in near
    ]
    data = {
        "name": name,
        "argument": argument,
        "value": plain_value(best.text),
        "params": best.params,
        "macs": best.macs,
        "measure": measure,
        "budget": budget,
        "miss": getattr(best, measure) - budget,
        "macs_counted": COUNTED,
        "rows": records,
    }
    columns = [
        Column("value", argument, right=True),
        count("params", "Params"),
        count("macs", "MACs"),
        Column("miss", "From budget", lambda miss: signed(miss) or "0", right=True),
        Column("miss", "%", lambda miss: f"{100 * miss / budget:+.2f}" * bool(miss), right=True),
        Column("best", "", lambda chosen: "best" * chosen),
    ]
    shown = [record | {"value": trial.text} for record, trial in zip(records, near, strict=True)]
    title = (
        f"{name}: {argument} = {best.text} gives {short(getattr(best, measure))} {NOUNS[measure]}, "
        f"for a budget of {budget:,}"
    )
    return Report(title, data, [Table(columns, shown)], [MACS_NOTE])
