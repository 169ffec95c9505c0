"""The folder of a run of format 1, read as it was when the run was made.

That format knew only `train/` beside a few lower-case names for the test split. It told data
apart by the names and sizes of the files, and kept no record of the images that it trained on.
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from archdsl.training.folders import hold_out, open_folder
from archdsl.training.images import Data
from archdsl.training.layout import Labels, Layout
from archdsl.training.records import Settings
from archdsl.training.tree import Folder, scan

_TEST_FOLDERS = ("test", "val", "valid", "validation")
_ROUNDING = 0.002


def original_data(settings: Settings, folder: str) -> Data | None:
    """The run's data, if that is what the folder holds."""
    record, root = settings.data, Path(os.path.abspath(folder))
    if not root.is_dir():
        return None
    top = scan(str(root))
    children = {child.name: child for child in top.children}
    tests = [_labels(children[name]) for name in _TEST_FOLDERS if name in children]
    is_split = "train" in children and children["train"].children and (tests or len(children) == 1)
    train = _labels(children["train"] if is_split else top)
    layout = Layout(list(record.classes), train, tests[0] if is_split and tests else {}, [])

    digest = hashlib.sha256()
    for labels in (layout.train, layout.test) if layout.test else hold_out(train):
        for path in labels:
            entry = f"{Path(path).relative_to(root).as_posix()}\0{os.path.getsize(path)}\0"
            digest.update(os.fsencode(entry))
    if digest.hexdigest() != record.fingerprint:
        return None
    data = open_folder(root, layout)
    # The normalisation is all that the run knows of the pixels.
    mean, std = data.train(record.shape, None).sample(settings.recipe.subset).statistics()
    pairs = zip((*mean, *std), (*record.mean, *record.std), strict=True)
    if any(abs(now - then) > _ROUNDING for now, then in pairs):
        return None
    return data._replace(fingerprint=record.fingerprint)


def _labels(folder: Folder) -> Labels:
    """Each image under a subfolder, with its name. That format passed over `.jfif` files."""
    labels = {path: child.name for child in folder.children for path in child.all_images}
    return {path: name for path, name in labels.items() if not path.lower().endswith(".jfif")}
