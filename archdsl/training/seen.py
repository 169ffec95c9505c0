"""Which images a run has trained on, so that none of them is ever scored as a test image."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor

from archdsl.diagnostics import ArchError
from archdsl.training import checkpoint, processes
from archdsl.training.images import Images
from archdsl.training.processes import say
from archdsl.training.run import IMAGES, reading

NOTHING = torch.empty(0, dtype=torch.int64)


class Selection(NamedTuple):
    """`train` and `test` mask the images that a run uses.

    `seen` has the marks of its training images, and of those behind the weights it started from.
    """

    train: Tensor
    test: Tensor
    seen: Tensor

    def pack(self) -> bytes:
        return checkpoint.pack(self._asdict())


def read_selection(folder: Path) -> Selection:
    with reading(folder / IMAGES) as path:
        tensors = checkpoint.read(path)[0]
        return Selection(*(tensors[name] for name in Selection._fields))


def select(train: Images, tests: Images, inherited: Tensor, published: bool) -> Selection:
    """Keeps the two apart. An image that is in both is only tested on.

    A `published` split stays whole, so that its accuracy can be compared with other people's.
    """
    train_marks, test_marks = marks(train), marks(tests)
    tested = unseen(test_marks, inherited, "the starting weights were")
    own = ~torch.isin(train_marks, test_marks[tested]).any(1)
    seen = torch.cat([train_marks[own].flatten(), inherited]).unique()
    if published:
        return Selection(torch.ones_like(own), tested, seen)
    if not own.any():
        raise ArchError(
            "every training image is also a test image",
            "keep the test images apart, or remove them to have a tenth held out",
        )
    if copies := int((~own).sum()):
        say(f"not trained on: {copies:,} of the training images, which are also test images")
    return Selection(own, tested, seen)


def unseen(test_marks: Tensor, seen: Tensor, trainee: str) -> Tensor:
    """The mask of the images that may be tested on. `trainee` is as in "the run was"."""
    kept = ~torch.isin(test_marks, seen).any(1)
    if not kept.any():
        raise ArchError(
            f"{trainee} trained on all {len(kept):,} of the test images",
            "test on images that are new",
        )
    if known := int((~kept).sum()):
        say(f"not tested on: {known:,} of the {len(kept):,} images, which {trainee} trained on")
    return kept


def marks(images: Images) -> Tensor:
    """`Images.marks` of them all. The processes share the work."""
    share = torch.arange(len(images)).tensor_split(processes.count())[processes.rank()]
    return torch.cat(gather_object([images.marks(share)]))
