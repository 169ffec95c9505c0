"""Torch functions that have no layer, spelled out for the tracer in calls that do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, handle_torch_function

from archdsl.importer.sealing import Sealed


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor | None:
    if x1.shape != x2.shape:
        return None
    return (F.normalize(x1, dim=dim, eps=eps) * F.normalize(x2, dim=dim, eps=eps)).sum(dim)


def _pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor | None:
    difference = x1 - x2 + eps
    if p == 1:
        return difference.abs().sum(-1, keepdim)
    return difference.norm(dim=-1, keepdim=keepdim) if p == 2 else None


def _threshold(
    input: Tensor, threshold: float, value: float, inplace: bool = False
) -> Tensor | None:
    if threshold != value:
        return None
    return input.clamp_(min=value) if inplace else input.clamp(min=value)


def _interpolate(input: Tensor, size: Any = None, mode: str = "", **_: object) -> Tensor | None:
    is_pool = mode == "area" and size is not None and input.dim() == 4
    return F.adaptive_avg_pool2d(input, size) if is_pool else None


_FORMS: dict[object, Callable[..., Tensor | None]] = {
    F.glu: _glu,
    F.softsign: lambda input: input / (input.abs() + 1),
    F.logsigmoid: lambda input: -F.softplus(-input),
    F.threshold: _threshold,
    F.interpolate: _interpolate,
    torch.cosine_similarity: _cosine_similarity,
    torch.pairwise_distance: _pairwise_distance,
}
"""Each gives None for arguments that it does not cover."""


class SpelledOut(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if isinstance(func, Sealed):  # Only a call through the dispatcher reaches the tracer.
            return handle_torch_function(func, (), *args)
        result = _FORMS[func](*args, **kwargs or {}) if func in _FORMS else None
        return func(*args, **kwargs or {}) if result is None else result
