"""How each kernel cuts up its work, and which convolutions are left to cuDNN.

These are rules on shapes, not timings, so the same call gives the same bits in every run.
"""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

import torch

from archdsl.capture import Value
from archdsl.engine.kernels.gpu.launch import HOPPER, card, ceiling


class Tiles(NamedTuple):
    pixels: int
    channels: int
    outputs: int = 0
    """Output channels, and in backward each of their taps."""
    warps: int = 4
    stages: int = 1
    crowd: int = 8
    """The programs for each multiprocessor, if each takes several tiles of pixels."""
    depth: int | None = None
    """The tiles in flight in backward, counting the loads that feed no product."""

    def parts(self, pixels: int, team: int, device: torch.device, period: int = 1) -> int:
        """The number of shares of the pixels, each of which `team` programs work on.

        Unless each is a single tile, it is a multiple of `period`.
        """
        tiles = ceiling(pixels, self.pixels)
        most = max(self.crowd * card(device).processors // team, 1)
        if period > 1:
            return min(tiles, max(most // period, 1) * period)
        return ceiling(tiles, ceiling(tiles, most))

    def period(self, image: int) -> int:
        """After so many tiles, one starts at the same place in an image of this many pixels."""
        return image // gcd(image, self.pixels)


_CROWDS = {"gather": 4, "spread": 6}
"""These sweeps need more registers, so fewer of their programs run at once."""
_LONGEST_PERIOD = 256


def for_sweep(name: str, channels: int, pools: bool) -> Tiles:
    across = 16 if channels <= 16 else 32 if channels <= 32 else 64
    return Tiles((1024 if pools else 2048) // across, across, crowd=_CROWDS.get(name, 8))


class Products(NamedTuple):
    """The tiles of a convolution's three products."""

    forward: Tiles
    input: Tiles
    weight: Tiles
    both: Tiles | None
    """For both gradients in one kernel."""


def for_convolution(x: Value, outputs: int, side: int, normed: bool) -> Products | None:
    """None where arithmetic is the limit, and not memory, so that cuDNN should be quicker."""
    (_, channels, height, width), itemsize = x.shape, x.dtype.itemsize
    deep, reach = 128 // itemsize, side * side * outputs
    across = min(max(1 << (outputs - 1).bit_length(), 16), 128)
    if side == 1:
        if channels * outputs > 128 * (channels + outputs):
            return None
        forward = Tiles(64, deep, across, 4, 3)
    elif outputs <= 32 and normed:
        forward = Tiles(
            128 if across == 16 else 64, deep // 2 if across == 16 else deep, across, 4, 3
        )
    else:
        return None
    whole = 64 if reach <= 64 else 128
    # Before Hopper, both operands of a product take registers.
    most, warps = (128, 4) if card(x.device).generation >= HOPPER else (64, 8)
    both = Tiles(32, 64, whole, 4, 3, 2, 3) if reach <= most and itemsize == 2 else None
    weight = Tiles(deep, 64, whole, 4, 3, 3)
    if side > 1 and (both or weight).period(height * width) > _LONGEST_PERIOD:
        return None
    return Products(forward, Tiles(deep, 64, deep, warps, 3, 3), weight, both)
