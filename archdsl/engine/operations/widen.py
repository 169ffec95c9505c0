"""Weights with zeros appended to their channels, and maps with those channels taken off again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from archdsl import private_torch
from archdsl.engine.graph import Operation
from archdsl.engine.kernels.maps import CONTIGUOUS


def _corner(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    for axis, size in enumerate(shape[:2]):
        x = x.narrow(axis, 0, size)
    return x


@dataclass
class Widen(Operation):
    """Copies tensors into the corners of larger, zeroed ones, in as few launches as can be."""

    shapes: list[tuple[int, ...]]
    dtype: torch.dtype
    layout: torch.memory_format
    label = "zeros appended to odd channel counts"

    def __call__(self, *tensors: Tensor) -> Any:
        wide = _Differentiated.apply(self, *tensors)
        return wide if len(wide) > 1 else wide[0]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, widen: Widen, *tensors: Tensor) -> tuple[Tensor, ...]:
        wide = [
            torch.empty(
                shape,
                dtype=widen.dtype,
                device=x.device,
                memory_format=widen.layout if len(shape) == 4 else CONTIGUOUS,
            )
            for x, shape in zip(tensors, widen.shapes, strict=True)
        ]
        ctx.forms = [(x.shape, x.dtype) for x in tensors]
        private_torch.zero_each(wide)
        private_torch.copy_each(list(map(_corner, wide, (x.shape for x in tensors))), [*tensors])
        ctx.set_materialize_grads(False)
        pairs = zip(wide, tensors, strict=True)
        ctx.mark_non_differentiable(*(new for new, old in pairs if not old.requires_grad))
        return tuple(wide)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *[
            None if grad is None else _corner(grad, shape).to(dtype).contiguous()
            for grad, (shape, dtype) in zip(grads, ctx.forms, strict=True)
        ]


@dataclass
class Trim(Operation):
    """A map's true channels."""

    channels: int
    maps = (0,)

    def __call__(self, x: Tensor) -> Tensor:
        return x.narrow(1, 0, self.channels)
