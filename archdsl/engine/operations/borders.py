"""Where a tensor passes between plain's layout and the engine's. Its gradient passes back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from archdsl.engine.graph import Operation
from archdsl.engine.kernels.maps import CHANNELS_LAST, laid_out, with_strides
from archdsl.engine.operations.backward import is_ordinary


@dataclass
class Rearrange(Operation):
    """Gives a tensor these strides, and the gradient that it hands back this layout."""

    strides: tuple[int, ...]
    grad_layout: torch.memory_format

    def __call__(self, x: Tensor) -> Any:
        return _Differentiated.apply(self, x) if x.requires_grad else with_strides(x, self.strides)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rearrange: Rearrange, x: Tensor) -> Tensor:
        ctx.layout = rearrange.grad_layout
        ctx.set_materialize_grads(False)
        return with_strides(x, rearrange.strides).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None or grad.dim() != 4:
            return None, grad
        if is_ordinary(grad):
            return None, laid_out(grad, ctx.layout)
        return None, grad.contiguous()


@dataclass
class Cast(Operation):
    """A convolution's weight or bias, in the type that autocast gives it."""

    dtype: torch.dtype
    layout: torch.memory_format | None

    def __call__(self, x: Tensor) -> Tensor:
        return x.to(self.dtype, memory_format=self.layout or torch.preserve_format)


class Copy(Operation):
    __call__ = staticmethod(torch.clone)


def layout_of(strides: tuple[int, ...], shape: tuple[int, ...]) -> torch.memory_format:
    """The layout in which torch's kernels would take a tensor, and give its gradient."""
    is_last = len(shape) == 4 and strides[1] == 1 and shape[1] > 1 and strides[3] >= shape[1]
    return CHANNELS_LAST if is_last else torch.contiguous_format
