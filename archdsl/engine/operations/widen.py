"""Weights with zeros appended to their channels, and maps with those channels taken off again."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from archdsl.engine.graph import Operation


@dataclass
class Widen(Operation):
    """Pads a tensor with zeros, at the end of each axis, to this shape."""

    shape: tuple[int, ...]
    label = "zeros appended to a weight with an odd channel count"

    def __call__(self, x: Tensor) -> Tensor:
        extra = [size - now for size, now in zip(self.shape, x.shape, strict=True)]
        return torch.constant_pad_nd(x, [side for after in extra[::-1] for side in (0, after)])


@dataclass
class Trim(Operation):
    """A map's true channels."""

    channels: int
    maps = (0,)

    def __call__(self, x: Tensor) -> Tensor:
        return x.narrow(1, 0, self.channels)
