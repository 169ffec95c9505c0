"""Kernels for CUDA, written in Triton. This file alone can be imported where Triton is missing.

Maps are channels-last, so a kernel sees a matrix with a row for each pixel. Sums are kept in
float32: each program writes its own, and a small kernel adds those up in a fixed order.
"""

from __future__ import annotations

import os
from functools import cache
from math import prod
from typing import Any

import torch

from archdsl.capture import Value

REMARK, FUSED = "the norm in Triton", "fused in Triton"
MOST_COPIES = 32
"""The tensors that one launch can copy."""
_ELEMENTS = (torch.float32, torch.bfloat16, torch.float16)
_DEFAULT = "0"


def is_usable(device: torch.device) -> bool:
    return os.environ.get("ARCHDSL_TRITON", _DEFAULT) not in ("0", "") and _works(device)


def takes(*values: Value | None) -> bool:
    """Whether the kernels have these types, and can number the pixels with 32 bits."""
    return all(
        value.dtype in _ELEMENTS and prod(value.shape) // value.shape[len(value.shape) > 1] < 2**30
        for value in filter(None, values)
    )


def allows_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.enabled and cudnn.conv.fp32_precision == "tf32")


@cache
def _works(device: torch.device) -> bool:
    """Triton needs a recent card of NVIDIA's, and a C compiler for its launchers."""
    try:
        from archdsl.engine.kernels.gpu.launch import try_out

        return try_out(device)
    except Exception:
        return False
