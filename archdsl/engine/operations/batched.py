"""Small work on many of a module's tensors, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from archdsl import private_torch
from archdsl.capture import Value
from archdsl.engine.graph import Operation
from archdsl.engine.kernels.maps import with_strides
from archdsl.engine.operations.backward import is_ordinary

Copier = Callable[[Sequence[Tensor]], list[Tensor]]


class Count(Operation):
    """Adds 1 to each norm's counter."""

    def __call__(self, *counters: Tensor) -> tuple[Tensor, ...]:
        private_torch.add_to_each(list(counters), 1)
        return counters


@dataclass
class Prepare(Operation):
    """Copies of parameters, in the shapes, the type and the strides of the `targets`."""

    sources: Sequence[Value]
    targets: Sequence[Value]
    there: Copier
    back: Copier
    label = "up to 32 parameters converted at once"

    def __call__(self, *parameters: Tensor) -> Any:
        copies = _Differentiated.apply(self, *parameters)
        return copies[0] if len(copies) == 1 else copies


def cut(grad: Tensor, source: Value) -> Tensor:
    """The reference form of the gradient."""
    for axis, size in enumerate(source.shape):
        grad = grad.narrow(axis, 0, size)
    return grad.to(source.dtype).contiguous()


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepare: Prepare, *parameters: Tensor) -> Any:
        ctx.prepare = prepare
        ctx.set_materialize_grads(False)
        return tuple(prepare.there(parameters))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        prepare: Prepare = ctx.prepare
        if all(grad is not None and is_ordinary(grad) for grad in grads):
            dense = [
                with_strides(g, v.strides) for g, v in zip(grads, prepare.targets, strict=True)
            ]
            return None, *prepare.back(dense)
        pairs = zip(grads, prepare.sources, strict=True)
        return None, *[None if grad is None else cut(grad, source) for grad, source in pairs]
