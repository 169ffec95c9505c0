"""Feature maps in memory. Strides are exact, since torch chooses kernels by those of sides of 1."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

CHANNELS_LAST, CONTIGUOUS = torch.channels_last, torch.contiguous_format
_HUGE_BYTES = 4 << 20
_ADVISE = None
if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
    _SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    _ADVISE = _SIGNATURE(("madvise", ctypes.CDLL(None)))


def strides_in(layout: torch.memory_format, shape: Sequence[int]) -> tuple[int, ...]:
    _, channels, rows, columns = shape
    if layout is CHANNELS_LAST:
        return rows * columns * channels, 1, columns * channels, channels
    return channels * rows * columns, rows * columns, columns, 1


def new_map(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An uninitialised channels-last map."""
    return allocated(like, shape, strides_in(CHANNELS_LAST, shape))


def allocated(like: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Memory that is new to the process costs a fault for each page, so large tensors ask for huge
    pages, as NumPy's arrays do."""
    x = like.new_empty_strided(shape, strides)
    if _ADVISE and x.nbytes >= _HUGE_BYTES and x.is_cpu:
        skipped = -x.data_ptr() % mmap.PAGESIZE
        _ADVISE(x.data_ptr() + skipped, x.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return x


def with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`x` itself, a view of it or a copy, whichever has these strides."""
    own = x.stride()
    if own == strides:
        return x
    if all(a == b or size == 1 for a, b, size in zip(own, strides, x.shape, strict=True)):
        return x.as_strided(x.shape, strides)
    return allocated(x, x.shape, strides).copy_(x)


def laid_out(x: Tensor, layout: torch.memory_format) -> Tensor:
    return with_strides(x, strides_in(layout, x.shape))


def as_rows(x: Tensor) -> Tensor:
    """A channels-last map, or some channels of one, as it is. Any other is made channels-last."""
    _, channels, rows, columns = x.shape
    strides = x.stride()
    pitch = strides[3]
    if pitch >= channels and strides == (rows * columns * pitch, 1, columns * pitch, pitch):
        return x
    return laid_out(x, CHANNELS_LAST)
