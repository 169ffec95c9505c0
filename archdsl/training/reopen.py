"""The data of a run that has been stored: finding it again, and knowing it for the same."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

from archdsl.diagnostics import ArchError
from archdsl.training import format1, seen
from archdsl.training.datasets import open_data
from archdsl.training.images import Data
from archdsl.training.records import Settings
from archdsl.training.run import Run

Opener: TypeAlias = Callable[[str | None, str | None], Data]


def reopen(
    settings: Settings, name: str | None, folder: str | None, opener: Opener = open_data
) -> Data:
    """The data that --data and --data-dir name, or else what lies where the run's own did."""
    record = settings.data
    if _is_old_folder(settings):
        place = name or folder or record.folder
        if place and (data := format1.original_data(settings, place)):
            return data
    if not (name or folder) and record.folder and not os.path.exists(record.folder):
        option = "--data-dir" if record.name else "--data"
        raise ArchError(
            f"the run's data is no longer at `{record.folder}`", f"name its new place with {option}"
        )
    return opener(name, folder) if name else opener(record.name, folder or record.folder)


def require_same(data: Data, settings: Settings, other_way: str) -> None:
    if data.fingerprint != settings.data.fingerprint:
        raise ArchError(
            f"the images in `{data.folder or data.name}` are not those that the run started with",
            f"name the original data with --data; {other_way}",
        )


def seen_by(run: Run, data: Data) -> Tensor | None:
    """The marks of the images that a run has trained on.

    A run of format 1 has no record of them, so they come from its data: from `data` if that is
    the same, and otherwise from where it was. None means that it is no longer there.
    """
    settings, record = run.settings, run.settings.data
    if settings.format > 1:
        return seen.read_selection(run.folder).seen
    if not _is_old_folder(settings):
        return seen.NOTHING
    same = data.fingerprint == record.fingerprint
    if not (original := data if same else format1.original_data(settings, record.folder or "")):
        return None
    return seen.marks(original.train(record.shape, None).sample(settings.recipe.subset)).flatten()


def _is_old_folder(settings: Settings) -> bool:
    return settings.format == 1 and settings.data.name is None
