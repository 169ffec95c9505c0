"""Tensors that a stray read or write cannot leave unnoticed."""

import ctypes
import mmap
from math import prod

import torch

from archdsl.engine.kernels.maps import CHANNELS_LAST, strides_in


def fenced(shape, dtype, at_end):
    """Uninitialised memory with an unreadable page right behind it, or right in front."""
    page, size = mmap.PAGESIZE, prod(shape) * dtype.itemsize
    inner = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, inner + 2 * page), dtype=torch.uint8)
    for offset in 0, page + inner:
        fence = ctypes.c_void_p(memory.data_ptr() + offset)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
    start = page + (inner - size) * at_end
    flat = memory[start : start + size].view(dtype)
    return flat.as_strided(shape, strides_in(CHANNELS_LAST, shape) if shape[1:] else (1,))
