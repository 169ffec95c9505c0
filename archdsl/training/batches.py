"""Batches on the device, shifted, flipped and normalised.

An epoch's order and augmentation depend only on its seed, not on the number of processes. The work
is done on many batches at once, since one call per image would cost more than the network's step.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as transforms

from archdsl.diagnostics import ArchError
from archdsl.training.images import Images
from archdsl.training.records import DataRecord, Recipe

_VALUES_AT_ONCE = 2**21
_MOST_WORKERS = 8


class Batch(NamedTuple):
    """`pixels` are the `inputs` before normalisation, from 0 to 1: what a decoder should give."""

    inputs: Tensor
    pixels: Tensor
    labels: Tensor


class Feeder:
    """Serves one process its share of each batch. `batch_size` counts all the processes' shares."""

    def __init__(
        self, data: DataRecord, batch_size: int, device: torch.device, rank: int, processes: int
    ) -> None:
        self.batch_size, self.share = batch_size, max(1, batch_size // processes)
        self.device, self.rank, self.processes = device, rank, processes
        self.mean, self.std = (
            torch.tensor(values, device=device)[:, None, None] for values in (data.mean, data.std)
        )
        self.at_once = self.share * max(1, _VALUES_AT_ONCE // (self.share * prod(data.shape)))

    def train(self, images: Images, recipe: Recipe, seed: int) -> Iterator[Batch]:
        """Whole batches in a random order. What is left over sits this epoch out."""
        random = torch.Generator().manual_seed(seed)
        count = len(images) - len(images) % self.batch_size
        mine = slice(self.rank, count, self.processes)
        order = torch.randperm(len(images), generator=random)[mine]
        corners = torch.randint(2 * recipe.shift + 1, (count, 2), generator=random)[mine]
        flips = (torch.rand(count, generator=random)[mine] < 0.5) & recipe.flip
        corner_chunks, flip_chunks = (
            draws.to(self.device).split(self.at_once) for draws in (corners, flips)
        )
        for (pixels, labels), corner, flip in zip(
            self._chunks(images, order), corner_chunks, flip_chunks, strict=True
        ):
            yield from self._batches(augment(pixels, recipe.shift, corner, flip), labels)

    def test(self, images: Images) -> Iterator[Batch]:
        """Each image goes to exactly one process, so their shares may differ by one."""
        order = torch.arange(len(images))[self.rank :: self.processes]
        for pixels, labels in self._chunks(images, order) if len(order) else ():
            yield from self._batches(pixels, labels)

    def _chunks(self, images: Images, order: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        chunks = order.split(self.at_once)
        workers = min(_MOST_WORKERS, os.cpu_count() or 1, len(chunks)) if images.decodes else 0
        # With a generator of its own, the loader leaves dropout's random numbers alone.
        loader = DataLoader(
            _Chunks(images, chunks), None, num_workers=workers, generator=torch.Generator()
        )
        labels = images.labels[order].to(self.device).split(self.at_once)
        for pixels, some_labels in zip(loader, labels, strict=True):
            if isinstance(pixels, ArchError):
                raise pixels
            yield pixels.to(self.device), some_labels

    def _batches(self, pixels: Tensor, labels: Tensor) -> Iterator[Batch]:
        pixels = transforms.to_dtype(pixels, torch.float32, scale=True)
        inputs = (pixels - self.mean).div_(self.std)
        return map(Batch, *(tensor.split(self.share) for tensor in (inputs, pixels, labels)))


def augment(pixels: Tensor, shift: int, corners: Tensor, flips: Tensor) -> Tensor:
    """Pads with `shift` black pixels, crops each image at its own corner, and mirrors some.

    torchvision's RandomCrop and RandomHorizontalFlip would draw once for the whole batch.
    """
    count, _, rows, columns = pixels.shape
    crops = transforms.pad(pixels, [shift]).unfold(2, rows, 1).unfold(3, columns, 1)
    pixels = crops[torch.arange(count, device=pixels.device), :, corners[:, 0], corners[:, 1]]
    return torch.where(flips[:, None, None, None], transforms.horizontal_flip(pixels), pixels)


class _Chunks(Dataset[Tensor | ArchError]):
    def __init__(self, images: Images, chunks: Sequence[Tensor]) -> None:
        self.images, self.chunks = images, chunks

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, number: int) -> Tensor | ArchError:
        try:
            return self.images.pixels(self.chunks[number])
        except ArchError as error:  # Raised in a worker, it would arrive as a traceback.
            return error
