"""A dense block's features, as ever longer views of one buffer.

Each channel is written once, so the memory saved for backward is linear in the depth. To autograd
the features are one line of tensors, each read by a single operation, which lets the units along
it gather their gradients in one buffer too.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from archdsl.engine.graph import Operation
from archdsl.engine.kernels.maps import allocated, strides_in


@dataclass
class Append(Operation):
    """`torch.cat(parts, 1)`. Unless it `opens` the buffer, the first part is already there."""

    channels: int
    """The width of the buffer."""
    layout: torch.memory_format
    opens: bool
    maps: tuple[int, ...]
    written: bool = False
    """Whether the one new part was made in its place."""

    @property
    def label(self) -> str:  # type: ignore[override]
        return "concat, into one buffer"

    def __call__(self, *parts: Tensor) -> Any:
        return _Differentiated.apply(self, *parts) if torch.is_grad_enabled() else self.run(parts)

    def run(self, parts: tuple[Tensor, ...]) -> Tensor:
        batch, end, rows, columns = parts[0].shape
        shape = batch, self.channels, rows, columns
        strides = strides_in(self.layout, shape)
        if self.opens:
            buffer, end = allocated(parts[0], shape, strides), 0
        else:
            # Through `data`, because the earlier channels have been saved, and do not change.
            buffer, parts = parts[0].data.as_strided(shape, strides), parts[1:]
        for part in parts:
            if not self.written:
                buffer.narrow(1, end, part.shape[1]).copy_(part)
            end += part.shape[1]
        return buffer.narrow(1, 0, end).data


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, append: Append, *parts: Tensor) -> Tensor:
        ctx.widths = [part.shape[1] for part in parts]
        ctx.set_materialize_grads(False)
        return append.run(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None, *([None] * len(ctx.widths) if grad is None else grad.split(ctx.widths, 1))
