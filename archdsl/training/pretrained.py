"""What `--weights` names, loaded into a model, and what is known of the images that it expects."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from torch import nn

from archdsl.diagnostics import ArchError, did_you_mean
from archdsl.runtime.weights import Imported, command_hints, import_weights
from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.sources import Normalisation
from archdsl.training.run import CHECKPOINT, WEIGHTS, Run, is_run

BACKBONE = "backbone"
SMALLEST_SIDE = 64
"""A network that was made for photographs halves its maps five times, and does badly below this."""


class Start(NamedTuple):
    """`new_head` says whether the classifier was left out."""

    report: Imported
    new_head: bool


def source_run(weights: str) -> Run | None:
    """The run that these weights are of, if they are named by its folder or by a file in it."""
    path = Path(os.path.expanduser(weights))
    folder = path.parent if path.name.partition("#")[0] in (WEIGHTS, CHECKPOINT) else path
    return Run(folder) if is_run(folder) else None


def load_for_training(
    model: nn.Module, weights: str, new_head: bool, fresh: Sequence[str]
) -> Start:
    """Fits the first convolution to the images, and leaves out a classifier that does not fit.

    A new classifier replaces all of the source's head, such as MoCo's or DINO's projection.
    """
    backbone = False
    with command_hints("--new-head", "--fresh"):
        while True:
            try:
                report = import_weights(
                    model, weights, new_head=new_head, backbone=backbone, fresh=fresh, adapt=True
                )
                return Start(report, new_head)
            except WeightsError as error:
                if not new_head and error.suggests("new_head"):
                    new_head = True
                elif new_head and not backbone and error.suggests("backbone"):
                    backbone = True
                else:
                    raise


def normalisation(report: Imported, channels: int) -> Normalisation | None:
    """The source's mean and deviation. For other channels, each has the average of the source's."""
    if report.normalisation is None:
        return None
    mean, std = (
        values if len(values) == channels else (round(fmean(values), 4),) * channels
        for values in report.normalisation
    )
    return mean, std


def image_size(
    size: tuple[int, int] | None, own: tuple[int, int], source: Run | None
) -> tuple[int, int]:
    """The size to fine-tune at, for images that share `size` and a spec whose input is `own`.

    Small images are enlarged: to the size of the run that the weights are of, or else by a whole
    factor, and never past the spec's own.
    """
    if source:
        trained = source.settings.data.shape[1:]
        return trained if size is None or min(size) < min(trained) else size
    if size is None:
        return own
    factor = max(1, min(-(-SMALLEST_SIDE // min(size)), min(own) // min(size)))
    return size[0] * factor, size[1] * factor


def frozen_modules(model: nn.Module, names: Sequence[str], report: Imported) -> tuple[str, ...]:
    """The layers under these names. `backbone` is all that were loaded, but for the last."""
    parameters = dict(model.named_parameters())
    layers = list(dict.fromkeys(key.rpartition(".")[0] for key in parameters))
    known = [name for name, _ in model.named_modules() if _under(name, layers)]
    chosen: set[str] = set()
    for name in names:
        if name in known:
            chosen.update(_under(name, layers))
        elif name == BACKBONE:
            chosen.update({*layers[:-1]} - {key.rpartition(".")[0] for key in report.fresh})
        else:
            parts = ", ".join(name for name in known if "." not in name)
            hint = did_you_mean(name, [*known, BACKBONE]) or f"its parts are {parts}"
            raise ArchError(f"the network has no weights under `{name}` to freeze", hint)
    if chosen.issuperset(layers):
        raise ArchError("every layer is frozen, so there is nothing to train")
    return tuple(layer for layer in layers if layer in chosen)


def _under(name: str, layers: Sequence[str]) -> list[str]:
    return [layer for layer in layers if f"{layer}.".startswith(f"{name}.")] if name else []
