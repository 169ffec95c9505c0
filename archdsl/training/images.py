"""Labelled images, whatever they were read from, served in bulk as bytes at one shape."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

ImageShape: TypeAlias = tuple[int, int, int]
_SAMPLED_VALUES = 2**23


class Images(ABC):
    """`shape` is what `pixels` gives, and need not be what is stored."""

    labels: Tensor
    shape: ImageShape
    decodes = False
    """Whether `pixels` is slow enough to be worth worker processes."""

    def __init__(self, labels: Tensor, shape: ImageShape) -> None:
        self.labels, self.shape, self._kept = labels, shape, torch.arange(len(labels))

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def _stored(self, indices: Tensor) -> Tensor: ...

    def pixels(self, indices: Tensor) -> Tensor:
        return self._stored(self._kept[indices])

    def loaded(self) -> Images:
        """The same images, in memory if they fit."""
        return self

    def sample(self, count: int | None) -> Self:
        """`count` of the images, the same ones for every seed, so that runs can be compared."""
        if count is None or count >= len(self):
            return self
        chosen = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:count]
        part = copy.copy(self)
        part.labels, part._kept = self.labels[chosen], self._kept[chosen]
        return part

    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and deviation on a scale of 0 to 1, from a sample."""
        some = self.sample(max(256, _SAMPLED_VALUES // torch.Size(self.shape).numel()))
        values = some.pixels(torch.arange(len(some))).float().div_(255)
        std, mean = torch.std_mean(values, (0, 2, 3), correction=0)
        return (
            tuple(round(value, 4) for value in mean.tolist()),
            tuple(round(value, 4) or 1.0 for value in std.tolist()),
        )


class InMemory(Images):
    def __init__(self, pixels: Tensor, labels: Tensor, shape: ImageShape) -> None:
        super().__init__(labels, shape)
        self._pixels = pixels

    def _stored(self, indices: Tensor) -> Tensor:
        return fitted(self._pixels.index_select(0, indices), self.shape)


class Data(NamedTuple):
    """A data set that has been found. `size` is None if its images share no usable size.

    `train` and `test` serve its images at any shape. `everything` is there for a folder whose test
    images are only held out, and serves them all.
    """

    name: str | None
    folder: str | None
    title: str
    classes: tuple[str, ...]
    channels: int
    size: tuple[int, int] | None
    may_flip: bool
    fingerprint: str
    train: Callable[[ImageShape], Images]
    test: Callable[[ImageShape], Images]
    everything: Callable[[ImageShape], Images] | None = None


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
