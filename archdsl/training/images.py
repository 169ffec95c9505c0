"""Labelled images, whatever they were read from, served in bulk at one shape.

Pixels are bytes, or floats from about 0 to 1 in a data set that has deep images.
"""

from __future__ import annotations

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from archdsl.training.records import Levels

ImageShape: TypeAlias = tuple[int, int, int]
_SAMPLED_VALUES = 2**23


class Images(ABC):
    """`shape` is what `pixels` gives, and need not be what is stored."""

    labels: Tensor
    shape: ImageShape
    decodes = False
    """Whether `pixels` is slow enough to be worth worker processes."""

    def __init__(self, labels: Tensor, shape: ImageShape, origins: Tensor | None = None) -> None:
        self.labels, self.shape, self._kept = labels, shape, torch.arange(len(labels))
        self._origins = (
            torch.empty(len(labels), 0, dtype=torch.int64) if origins is None else origins
        )

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def _stored(self, indices: Tensor) -> Tensor: ...

    def pixels(self, indices: Tensor) -> Tensor:
        return self._stored(self._kept[indices])

    def marks(self, indices: Tensor) -> Tensor:
        """A row for each image, of digests by which it can be known again.

        The first is of its pixels. For a file, its bytes and its path follow, so that it is still
        known after it has been converted, renamed or retouched.
        """
        at_once = max(1, _SAMPLED_VALUES // torch.Size(self.shape).numel())
        chunks = (self.pixels(chunk).contiguous().numpy() for chunk in indices.split(at_once))
        digests = short_digests(image.data for chunk in chunks for image in chunk)
        return torch.cat([digests[:, None], self._origins[self._kept[indices]]], 1)

    def loaded(self) -> Images:
        """The same images, in memory if they fit."""
        return self

    def sample(self, count: int | None) -> Self:
        """`count` of the images, the same ones for every seed, so that runs can be compared."""
        if count is None or count >= len(self):
            return self
        return self[torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:count]]

    def __getitem__(self, chosen: Tensor) -> Self:
        """The images at these indices, or under this mask."""
        part = copy.copy(self)
        part.labels, part._kept = self.labels[chosen], self._kept[chosen]
        return part

    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and deviation on a scale of 0 to 1, from a sample."""
        some = self.sample(max(256, _SAMPLED_VALUES // torch.Size(self.shape).numel()))
        pixels = some.pixels(torch.arange(len(some)))
        values = pixels if pixels.is_floating_point() else pixels.float().div_(255)
        std, mean = torch.std_mean(values, (0, 2, 3), correction=0)
        return (
            tuple(round(value, 4) for value in mean.tolist()),
            tuple(round(value, 4) or 1.0 for value in std.tolist()),
        )


class InMemory(Images):
    def __init__(
        self, pixels: Tensor, labels: Tensor, shape: ImageShape, origins: Tensor | None = None
    ) -> None:
        super().__init__(labels, shape, origins)
        self._pixels = pixels

    def _stored(self, indices: Tensor) -> Tensor:
        return fitted(self._pixels.index_select(0, indices), self.shape)


Serve: TypeAlias = Callable[[ImageShape, Levels | None], Images]


class Data(NamedTuple):
    """A data set that has been found. `size` is None if its images share no usable size.

    `train` and `test` serve its images at any shape. `everything` is there for a folder whose test
    images are only held out, and serves them all. `levels` are those of its training images.
    `lists` are its label lists, which no command may write over.
    """

    name: str | None
    folder: str | None
    title: str
    classes: tuple[str, ...]
    channels: int
    size: tuple[int, int] | None
    may_flip: bool
    fingerprint: str
    train: Serve
    test: Serve
    everything: Serve | None = None
    levels: Callable[[], Levels] = dict
    notes: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()


def short_digests(contents: Iterable[bytes | memoryview]) -> Tensor:
    joined = b"".join(hashlib.sha256(content).digest()[:8] for content in contents)
    return torch.from_numpy(np.frombuffer(joined, "<i8").astype(np.int64))


def fitted(pixels: Tensor, shape: ImageShape) -> Tensor:
    """Images scaled to cover `shape`, cut to it about the centre, and with its channels."""
    channels, *size = shape
    rows, columns = pixels.shape[-2:]
    if [rows, columns] != size:
        scale = max(size[0] / rows, size[1] / columns)
        pixels = transforms.center_crop(pixels, [max(1, round(side / scale)) for side in size])
        pixels = transforms.resize(pixels, size)
    if pixels.shape[-3] != channels:
        convert = transforms.rgb_to_grayscale if channels == 1 else transforms.grayscale_to_rgb
        pixels = convert(pixels)
    return pixels
