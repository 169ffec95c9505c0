"""Weights under which any difference between two modules shows in their outputs."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from archdsl.capture import leaves
from archdsl.capture.tracer import FACTS, name_of

_PRODUCT = re.compile(r"conv(_transpose)?\dd|linear")
_NORM = inspect.signature(F.batch_norm)
_FAINT = 1e-3


def randomise(tensors: Iterable[Tensor]) -> None:
    """Varies those that hold one value throughout, as a new norm's do."""
    for x in tensors:
        if not (x.is_floating_point() and x.numel()):
            continue
        least, most = map(float, torch.aminmax(x.data))
        if max(-least, most) >= _FAINT and least == most:
            x.data = x.data * (0.75 + torch.rand_like(x) / 2)
        elif max(-least, most) < _FAINT and x.numel() == max(x.shape, default=1):
            x.data = 0.1 + torch.rand_like(x) / 2
        elif max(-least, most) < _FAINT:
            x.data = torch.randn_like(x) * min(0.2, x[0].numel() ** -0.5)


class Levelling(TorchFunctionMode):
    """Rescales weights and sets running statistics as a pass first meets them.

    Every layer's result is then of a size near 1. In a new network the signal often fades with
    depth, until the outputs show nothing but the last biases.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._unread = set(map(id, tensors))

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in FACTS:
            return func(*args, **kwargs)
        if _PRODUCT.fullmatch(name) and len(args) > 1 and id(args[1]) in self._unread:
            x, weight = args[:2]
            gain = _size(weight) * weight[0].numel() ** 0.5 * _size(x)
            if 0 < gain < 0.5 or 2 < gain < math.inf:
                weight.div_(gain)
        elif func is F.batch_norm:
            given = _NORM.bind(*args, **kwargs).arguments
            x, mean, variance = given["input"], given["running_mean"], given["running_var"]
            if {id(mean), id(variance)} <= self._unread:
                axes = [0, *range(2, x.dim())]
                mean.copy_(x.mean(axes) * (0.8 + torch.rand_like(mean) / 5))
                spread = x.var(axes, correction=0) + _size(x) ** 2 / 4
                variance.copy_(spread * (0.5 + torch.rand_like(variance) / 2))
        self._unread.difference_update(map(id, leaves((args, kwargs), Tensor)))
        return func(*args, **kwargs)


def _size(x: Tensor) -> float:
    """The root of the mean square."""
    return float(torch.linalg.vector_norm(x)) / math.sqrt(max(x.numel(), 1))
