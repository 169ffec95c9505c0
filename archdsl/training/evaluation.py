"""Testing stored runs again, and the table that compares them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import ceil
from pathlib import Path

import torch

from archdsl.backends.table.model import Column, Record, Table, count
from archdsl.backends.table.report import Report
from archdsl.backends.table.summary import COUNTED, MACS_NOTE
from archdsl.backends.table.sweep import plain_value
from archdsl.diagnostics import ArchError, listed, printable
from archdsl.training import processes, seen
from archdsl.training.datasets import open_data
from archdsl.training.images import Data, Images
from archdsl.training.objective import Scorer, objective_of
from archdsl.training.reopen import reopen, require_same, seen_by
from archdsl.training.run import Run
from archdsl.training.trainer import Score, feeder_for, progress, test
from archdsl.training.tree import composed, split_of


def evaluate(
    runs: Sequence[Run], name: str | None, folder: str | None
) -> tuple[list[Score], set[str]]:
    """Tests each run's weights on its own test images, or on those of the data that is named.

    The label lists that were read come with the scores.
    """
    opener, scores, lists = cache(open_data), [], set[str]()
    for run in runs:
        try:
            data = reopen(run.settings, name, folder, opener)
            scores.append(_score(run, data, name is None))
            lists.update(data.lists)
        except ArchError as error:
            if len(runs) == 1:
                raise
            first = error.diagnostics[0]
            raise ArchError(f"{run.folder}: {first.message}", first.hint) from None
    return scores, lists


def _score(run: Run, data: Data, own: bool) -> Score:
    record, batch_size = run.settings.data, run.settings.recipe.batch_size
    images = _test_images(run, data, own)
    accelerator = processes.accelerator("fp32")
    scorer = Scorer(run.to_torch(), objective_of(run.network, len(record.classes)))
    batches = feeder_for(accelerator, record, batch_size).test(images)
    with progress(
        batches, accelerator, desc="testing", total=ceil(len(images) / batch_size)
    ) as bar:
        return test(accelerator, scorer.to(accelerator.device), bar)


def _test_images(run: Run, data: Data, own: bool) -> Images:
    """Those that the run has not trained on, labelled with its numbers for the classes."""
    settings, record = run.settings, run.settings.data
    if own:
        other_way = f"--data {data.folder or data.name} tests on those that it has not trained on"
        require_same(data, settings, other_way)
    numbers = {composed(label): number for number, label in enumerate(record.classes)}
    if unknown := [label for label in data.classes if composed(label) not in numbers]:
        raise ArchError(
            f"the run was not trained on the class `{unknown[0]}`",
            f"its classes are {listed(record.classes[:10])}" + "…" * (len(record.classes) > 10),
        )
    serve = data.test
    if data.fingerprint != record.fingerprint:
        serve = data.everything or data.test
        for note in data.notes:
            processes.say(printable(note))
    if (trained := seen_by(run, data)) is None:
        if data.everything and split_of(Path(data.folder or "").name) not in ("test", "val"):
            raise ArchError(
                f"the run is of format 1, and its data in `{record.folder}` has changed or gone, "
                "so the images that it trained on cannot be told from the others",
                "put that data back, or put images that are new to it in a folder named `test`",
            )
        trained = seen.NOTHING
    images = serve(record.shape, record.levels)
    images = images.sample(settings.recipe.test_subset if own else None).loaded()
    if len(trained):
        images = images[seen.unseen(seen.marks(images), trained, f"`{run.folder}` was")]
    renumbered = torch.tensor([numbers[composed(label)] for label in data.classes])
    images.labels = renumbered[images.labels]
    return images


def comparison(runs: Sequence[Run], scores: Sequence[Score]) -> Report:
    """A row for each run, with its figures and the settings that are not the same in all."""
    settings = [_settings(run) for run in runs]
    names = dict.fromkeys(name for row in settings for name in row)
    differing = [name for name in names if len({repr(row.get(name)) for row in settings}) > 1]
    records: list[Record] = [
        {
            "run": str(run.folder),
            "accuracy": score.accuracy,
            **score._asdict(),
            "params": run.network.params,
            "macs": run.network.macs,
            "arguments": {name: row.get(name) for name in differing},
        }
        for run, score, row in zip(runs, scores, settings, strict=True)
    ]
    columns = [
        Column("run", "Run"),
        Column("accuracy", "Accuracy", "{:.2%}".format, right=True),
        Column("loss", "Loss", "{:.4f}".format, right=True),
        count("images", "Images"),
        count("params", "Params"),
        count("macs", "MACs"),
        *(Column(f"={name}", name) for name in differing),
    ]
    shown = [
        record | {f"={name}": _text(value) for name, value in record["arguments"].items()}
        for record in records
    ]
    notes = [MACS_NOTE]
    if differing:
        notes.append("Only settings that differ are shown. An empty cell is one that was not set.")
    title = f"Test accuracy of {len(runs)} run{'s' * (len(runs) > 1)}"
    return Report(title, {"macs_counted": COUNTED, "rows": records}, [Table(columns, shown)], notes)


def _settings(run: Run) -> Record:
    settings, record = run.settings, run.settings.data
    recipe = settings.recipe.model_dump()
    arguments = {
        f"set {name}" if name in (*recipe, "spec", "data", "epochs_done") else name: plain_value(
            text
        )
        for name, text in settings.arguments.items()
    }
    done = len(run.metrics)
    return {
        "spec": settings.spec,
        **arguments,
        "input": "x".join(map(str, record.shape)),
        "data": record.name or record.folder,
        **recipe,
        "epochs_done": done if done < settings.recipe.epochs else None,
    }


def _text(value: object) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return ", ".join(value)
    return None if value is None else str(value)
