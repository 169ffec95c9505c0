"""A folder of images as a data set.

Any mode, size and case of extension is taken. A file that cannot be read is named, never skipped.
"""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from math import ceil, prod
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from archdsl.training.decoding import Header, decode, measure_levels, read_header
from archdsl.training.images import Data, Images, ImageShape, InMemory, short_digests
from archdsl.training.layout import Labels, Layout, find_layout
from archdsl.training.records import Levels

MEMORY_BYTES = 2**31
"""Images that fit in this are decoded once; more are decoded again in every epoch."""
LARGEST_SIDE = 512
"""Above this, a size that all the images share is a camera's, not one that was chosen."""
_MEASURED_FOR_LEVELS = 256
_FILES_PER_TASK = 32
T = TypeVar("T")


class Sample(NamedTuple):
    path: str
    label: int
    header: Header


def open_folder(root: Path, layout: Layout | None = None) -> Data:
    """`root` may also be a label list."""
    layout = layout or find_layout(str(root))
    numbers = {name: number for number, name in enumerate(layout.classes)}

    def samples(labels: Labels) -> list[Sample]:
        paths = sorted(labels, key=lambda path: numbers[labels[path]])
        headers = _each(read_header, paths)
        return [Sample(p, numbers[labels[p]], h) for p, h in zip(paths, headers, strict=True)]

    held_out = not layout.test
    train, test = map(samples, hold_out(layout.train) if held_out else (layout.train, layout.test))
    digest = hashlib.sha256(repr((layout.classes, len(train))).encode())
    for _, label, header in (*train, *test):
        digest.update(label.to_bytes(4) + header.digest)
    sizes = {sample.header.size for sample in (*train, *test)}
    return Data(
        name=None,
        folder=str(root),
        title=f"{root.name}, with a tenth held out" if held_out else root.name,
        classes=tuple(layout.classes),
        channels=1 if all(sample.header.grey for sample in (*train, *test)) else 3,
        size=min(sizes) if len(sizes) == 1 and max(min(sizes)) <= LARGEST_SIDE else None,
        may_flip=not all(name.isdecimal() for name in layout.classes) or len(numbers) != 10,
        fingerprint=digest.hexdigest(),
        train=partial(_labelled, train),
        test=partial(_labelled, test),
        everything=partial(_labelled, train + test) if held_out else None,
        levels=partial(_levels, train),
        notes=tuple(layout.notes),
        lists=layout.lists,
    )


def hold_out(labels: Labels) -> tuple[Labels, Labels]:
    """A tenth of each class is for testing, chosen by name alone so that every run agrees."""
    train: Labels = {}
    test: Labels = {}
    for label, group in groupby(sorted(labels, key=labels.__getitem__), labels.__getitem__):
        members = sorted(group, key=lambda path: zlib.crc32(os.fsencode(os.path.basename(path))))
        count = min(ceil(len(members) / 10), len(members) - 1)
        test |= dict.fromkeys(members[:count], label)
        train |= dict.fromkeys(members[count:], label)
    return train, test


def _levels(samples: Sequence[Sample]) -> Levels:
    levels: Levels = {}
    for kind in sorted({sample.header.deep for sample in samples if sample.header.deep}):
        paths = [sample.path for sample in samples if sample.header.deep == kind]
        levels[kind] = measure_levels(paths[:: ceil(len(paths) / _MEASURED_FOR_LEVELS)])
    return levels


def _labelled(samples: Sequence[Sample], shape: ImageShape, levels: Levels | None) -> Images:
    paths = [sample.path for sample in samples]
    contents = short_digests(sample.header.digest for sample in samples)
    origins = torch.stack([contents, short_digests(map(os.fsencode, paths))], 1)
    labels = torch.tensor([sample.label for sample in samples], dtype=torch.int64)
    return Files(paths, labels, shape, levels, origins)


class Files(Images):
    decodes = True

    def __init__(
        self,
        paths: Sequence[str],
        labels: Tensor,
        shape: ImageShape,
        levels: Levels | None,
        origins: Tensor | None = None,
    ) -> None:
        super().__init__(labels, shape, origins)
        self.paths, self._levels = paths, levels
        self._dtype = torch.float32 if levels else torch.uint8

    def _stored(self, indices: Tensor) -> Tensor:
        result = torch.empty(len(indices), *self.shape, dtype=self._dtype)
        paths = [self.paths[index] for index in indices.tolist()]
        read = partial(decode, shape=self.shape, levels=self._levels)
        for number, pixels in enumerate(_each(read, paths)):
            result[number] = pixels
        return result

    def loaded(self) -> Images:
        if len(self) * prod(self.shape) * self._dtype.itemsize > MEMORY_BYTES:
            return self
        pixels = self.pixels(torch.arange(len(self)))
        return InMemory(pixels, self.labels, self.shape, self._origins[self._kept])


def _each(read: Callable[[str], T], paths: Sequence[str]) -> Iterator[T]:
    """`map`, on as many threads as torch has."""
    threads = torch.get_num_threads()
    size = max(1, min(_FILES_PER_TASK, len(paths) // threads))
    tasks = [paths[start : start + size] for start in range(0, len(paths), size)]
    with ThreadPoolExecutor(threads) as pool:
        for results in pool.map(lambda task: [read(path) for path in task], tasks):
            yield from results
