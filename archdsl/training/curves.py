"""The loss and the error of runs by epoch, one colour for each run."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from archdsl.diagnostics import ArchError
from archdsl.training.run import Run

_STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.3,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "archdsl",
    "text.parse_math": False,  # A folder's name is text, even with a $ in it.
    "text.usetex": False,
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_SPLITS = {"train": "--", "test": "-"}


def draw(runs: Sequence[Run], file_format: str) -> bytes:
    """`file_format` is svg, png or pdf."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        figure = Figure(figsize=(10, 3.8), layout="constrained")
        loss, error = figure.subplots(1, 2)
        legend = []
        for number, (run, name) in enumerate(zip(runs, _names(runs), strict=True)):
            rows = [epoch.model_dump() for epoch in run.metrics]
            if not rows:
                raise ArchError(f"`{run.folder}` has not finished an epoch yet")
            epochs = [row["epoch"] for row in rows]
            look = {"color": f"C{number}", "marker": "o" if len(rows) <= 3 else "", "markersize": 3}
            for split, dashes in _SPLITS.items():
                loss.plot(epochs, [row[f"{split}_loss"] for row in rows], ls=dashes, **look)
                errors = [100 - 100 * row[f"{split}_accuracy"] for row in rows]
                error.plot(epochs, errors, ls=dashes, **look)
            label = f"{name}: {rows[-1]['test_accuracy']:.2%}"
            legend.append(Line2D([], [], color=f"C{number}", label=label))
        legend += [Line2D([], [], color="grey", ls=ls, label=name) for name, ls in _SPLITS.items()]
        for axes, title in ((loss, "loss"), (error, "error (%)")):
            axes.set(xlabel="epoch", ylabel=title)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            low, high = axes.dataLim.intervaly
            if high > 4 * low > 0:  # The first epochs would flatten the last, which matter most.
                axes.set_yscale("log")
                axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        figure.legend(handles=legend, loc="outside right upper", frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format=file_format, dpi=150, metadata=_UNDATED.get(file_format))
    return image.getvalue()


def _names(runs: Sequence[Run]) -> list[str]:
    """The folders' names, or their paths if two share a name."""
    names = [os.path.basename(os.path.abspath(run.folder)) for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.folder) for run in runs]
    return ["".join(c if c.isprintable() else "\ufffd" for c in name) for name in names]
