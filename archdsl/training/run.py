"""The folder that a training run leaves.

A folder is a run from the moment that `run.json` is in it, and by then it holds a checkpoint.
Every file is replaced whole, one process at a time writes there, and nothing that is not an
unfinished start of our own is ever written over.
"""

from __future__ import annotations

import copy
import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from archdsl import files
from archdsl.diagnostics import ArchError
from archdsl.training.records import Epoch, Prediction, Settings, check_format
from archdsl.training.tree import find_images

if TYPE_CHECKING:
    from torch import nn

    from archdsl.api import GivenLayers, Network

SETTINGS, SPEC, SOURCE, LAYERS = "run.json", "spec", "model.py", "own_layers.py"
CHECKPOINT, WEIGHTS = "checkpoint.safetensors", "weights.safetensors"
IMAGES, METRICS, CURVES = "images.safetensors", "metrics.csv", "curves.svg"
_MARK, _LOCK, _DRAFTS = ".starting", ".lock", ".????????????????.tmp"


class Run:
    """A run folder, finished or not. `layers` has the classes for its spec's `extern` layers."""

    def __init__(self, folder: str | os.PathLike[str], layers: GivenLayers = None) -> None:
        self.folder, self._layers = Path(folder), layers
        if not is_run(self.folder):
            raise ArchError(
                f"`{folder}` is not a training run: it has no {SETTINGS}",
                "name the folder that `archdsl train` wrote",
            )
        with reading(self.folder / SETTINGS) as path:
            stored = json.loads(path.read_bytes())
            check_format(stored.get("format") if isinstance(stored, dict) else None, path)
            self.settings = Settings.model_validate(stored)

    @cached_property
    def network(self) -> Network:
        """The network as it was trained, whatever has become of its spec since."""
        from archdsl.training.snapshot import restore

        return restore(self.folder / SPEC).with_layers(self._layers)

    @property
    def metrics(self) -> list[Epoch]:
        """From the checkpoint while there is one, as a spreadsheet may hold up or edit the CSV."""
        if (self.folder / CHECKPOINT).exists():
            with reading(self.folder / CHECKPOINT) as path, safe_open(path, "np") as file:
                return history_of(file.metadata() or {})
        if not (self.folder / METRICS).exists():
            return []
        with reading(self.folder / METRICS) as path, open(path, encoding="utf-8-sig") as stream:
            return [Epoch.model_validate(row) for row in csv.DictReader(stream)]

    @property
    def weights(self) -> Path:
        if not (self.folder / WEIGHTS).exists():
            raise ArchError(
                f"`{self.folder}` has no {WEIGHTS}, which is written after each epoch",
                f"continue it with `archdsl train --resume {self.folder}`",
            )
        return self.folder / WEIGHTS

    def to_torch(self) -> nn.Module:
        """The module with the weights of the last finished epoch, in evaluation mode."""
        model = self.network.to_torch()
        self.load_into(model)
        return model.eval()

    def load_into(self, model: nn.Module) -> None:
        from archdsl.training.checkpoint import read

        with reading(self.weights) as path:
            model.load_state_dict(read(path)[0])

    def predict(
        self,
        images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        device: str | None = None,
    ) -> list[Prediction]:
        """The likeliest class of each image, which is prepared as the run's test images were.

        `images` is a file or a folder, or several. Folders are searched to any depth.
        """
        from archdsl.training.prediction import predict

        places = [images] if isinstance(images, str | os.PathLike) else images
        return predict(self, find_images(places)[0], device)

    @property
    def files(self) -> list[Path]:
        """What the run is made of, which no command may write over."""
        names = (SETTINGS, CHECKPOINT, WEIGHTS, IMAGES, METRICS, SOURCE, LAYERS)
        return [*(self.folder / name for name in names), *(self.folder / SPEC).rglob("*.arch")]

    def write_metrics(self, history: Sequence[Epoch]) -> None:
        text = io.StringIO()
        table = csv.DictWriter(text, list(Epoch.model_fields), lineterminator="\n")
        table.writeheader()
        table.writerows(epoch.model_dump() for epoch in history)
        files.write_whole(self.folder / METRICS, text.getvalue())


def history_of(notes: Mapping[str, str]) -> list[Epoch]:
    """The epochs in a checkpoint's notes."""
    return [Epoch.model_validate(row) for row in json.loads(notes["history"])]


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / SETTINGS)


def check_free(folder: Path) -> None:
    """Refuses a folder that holds anything but the remains of a start that was killed."""
    if is_run(folder):
        raise ArchError(
            f"`{folder}` already holds a run, so it is left as it is",
            f"continue it with `archdsl train --resume {folder}`, or choose another folder",
        )
    if os.path.lexists(folder) and not folder.is_dir():
        raise ArchError(f"`{folder}` is a file, and a run needs a folder", "choose another name")
    names = {path.name for path in folder.glob("*")} - {_LOCK}
    if names and _MARK not in names:
        raise ArchError(f"`{folder}` is not empty, so it is left as it is", "choose a new folder")


def new_folder(stem: str) -> Path:
    """Makes `runs/stem`, or the first of `runs/stem-2`, `runs/stem-3`, … that does not exist."""
    Path("runs").mkdir(exist_ok=True)
    folder, number = Path("runs", stem), 1
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            number += 1
            folder = Path("runs", f"{stem}-{number}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other trainers out. The system lets go of the lock if this process is killed."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise ArchError(f"another process is training in `{folder}`") from None
    with lock:
        yield


def clear_drafts(folder: Path) -> None:
    """Removes what writes that were killed have left. Call it with the lock held."""
    for draft in folder.rglob(_DRAFTS):
        draft.unlink()


def create(
    folder: Path, settings: Settings, network: Network, images: bytes, checkpoint: bytes
) -> None:
    """Starts a run. Call it with the lock held."""
    from archdsl.training.snapshot import restore, snapshot

    check_free(folder)
    (folder / _MARK).touch()
    (folder / SPEC / "lib").mkdir(parents=True, exist_ok=True)
    for name, text in snapshot(network).items():
        files.write_whole(folder / SPEC / name, text)
    restore(folder / SPEC)  # A copy that does not load must fail now, not after the training.
    _write_source(folder, network)
    files.write_whole(folder / IMAGES, images)
    files.write_whole(folder / CHECKPOINT, checkpoint)
    files.write_whole(folder / SETTINGS, json.dumps(settings.model_dump(), indent=2) + "\n")
    (folder / _MARK).unlink()


def _write_source(folder: Path, network: Network) -> None:
    """With a copy of the `--layers` file for it to import. Opening a run never runs either."""
    from archdsl.runtime.layers import LayerFile

    if isinstance(given := network.layers, LayerFile):
        files.write_whole(folder / LAYERS, given.path.read_bytes())
        kept = copy.copy(given)
        kept.path = folder / LAYERS
        network = network.with_layers(kept)
    files.write_whole(folder / SOURCE, network.source())


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turns whatever goes wrong with a stored file into an error that names it."""
    try:
        yield path
    except OSError as error:
        raise ArchError(f"cannot read `{path}`: {error.strerror or error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ArchError(f"`{path}` is damaged: `{place}`: {first['msg']}") from None
    except (ValueError, KeyError, RuntimeError, SafetensorError, csv.Error) as error:
        raise ArchError(f"`{path}` is damaged: {' '.join(str(error).split())[:300]}") from None
