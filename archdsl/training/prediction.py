"""The class that a trained run gives to each of some image files."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

from archdsl.training.batches import Feeder
from archdsl.training.devices import choose_device, memory_checked
from archdsl.training.folders import Files
from archdsl.training.objective import first_output, objective_of
from archdsl.training.records import Prediction

if TYPE_CHECKING:
    from archdsl.training.run import Run

_VALUES_PER_BATCH = 2**21


def predict(run: Run, paths: list[str], device: str | None) -> list[Prediction]:
    record, place = run.settings.data, choose_device(device)
    objective = objective_of(run.network, len(record.classes))
    images = Files(paths, torch.arange(len(paths)), record.shape, record.levels)
    images.decodes = False  # Threads do it: worker processes would rerun a caller's script.
    batch_size = min(run.settings.recipe.batch_size, _VALUES_PER_BATCH // prod(record.shape) + 1)
    predictions = []
    with (
        memory_checked("pass --device cpu"),
        torch.no_grad(),
        tqdm(total=len(paths), unit="image", leave=False, disable=None, delay=1) as bar,
    ):
        model = run.to_torch().to(place)
        for batch in Feeder(record, batch_size, place, 0, 1).test(images):
            best = objective.probabilities(first_output(model(batch.inputs))).max(1)
            rows = (tensor.tolist() for tensor in (batch.labels, best.indices, best.values))
            for number, label, probability in zip(*rows, strict=True):
                predictions.append(Prediction(paths[number], record.classes[label], probability))
            bar.update(len(batch.labels))
    return predictions
