"""A convolution or a pooling on the CPU, a few samples at a time.

glibc maps every block of 32 MiB or more afresh, at a fault for each page, which can cost more than
the convolution that fills it. Small results reuse freed memory, and are then copied into one
tensor with huge pages.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from archdsl.engine.kernels.maps import new_map
from archdsl.engine.kernels.reference import Grads, LayerForm

MAPPED_BYTES = 31 << 20
PIECE_BYTES = 8 << 20


@dataclass(frozen=True)
class InPieces(LayerForm):
    whole: LayerForm
    samples: int
    """In each piece."""
    splits_forward: bool
    splits_backward: bool

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if not self.splits_forward:
            return self.whole.forward(x, weight, bias)
        out = None
        for start in range(0, len(x), self.samples):
            piece = self.whole.forward(x[start : start + self.samples], weight, bias)
            out = new_map(piece, (len(x), *piece.shape[1:])) if out is None else out
            out[start : start + self.samples] = piece
        assert out is not None
        return out

    def backward(
        self, x: Tensor, weight: Tensor | None, grad: Tensor, needs: tuple[bool, bool, bool]
    ) -> Grads:
        if not (self.splits_backward and needs[0]):
            return self.whole.backward(x, weight, grad, needs)
        grad_x = new_map(x, x.shape)
        for piece, g, into in zip(*[t.split(self.samples) for t in (x, grad, grad_x)], strict=True):
            found = self.whole.backward(piece, weight, g, (True, False, False))[0]
            assert found is not None
            into.copy_(found)
        if not any(needs[1:]):
            return grad_x, None, None
        return grad_x, *self.whole.backward(x, weight, grad, (False, *needs[1:]))[1:]

    def reference(self) -> LayerForm:
        return self.whole.reference()


def keep_freed_memory() -> None:
    """glibc keeps freed blocks up to the size of the largest mapped one that it has seen freed."""
    torch.empty(MAPPED_BYTES, dtype=torch.uint8, device="cpu")
