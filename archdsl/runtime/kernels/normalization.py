"""Batch normalisation in training mode, taken apart so that its steps can be fused and
shared.

Torch's channels-last reductions on the CPU are several times slower when the channel
count is not a multiple of the vector width, so there a few pixels at a time are read as
one wider pixel.
"""

from typing import Any

import torch
from torch import Tensor, nn

from archdsl.runtime.kernels.guards import _is_cpu_float, _is_ordinary, _is_stock
from archdsl.runtime.kernels.memory import _pieces, _rows


def _is_training_norm(bn: Any, x: Tensor) -> bool:
    """Whether `bn` is an ordinary batch norm about to use and record the statistics
    of `x`."""
    dtype, channels = torch.float64 if x.itemsize == 8 else torch.float32, x.shape[1:2]
    return (
        _is_stock(bn, nn.BatchNorm2d)
        and bn.training
        and bn.track_running_stats
        and bn.momentum is not None
        and bn.eps > 0
        and bn.num_batches_tracked is not None
        and all(
            _is_ordinary(tensor, x)
            and tensor.dtype == dtype
            and tensor.shape == channels
            for tensor in (bn.weight, bn.bias, bn.running_mean, bn.running_var)
        )
        and x.numel() > x.shape[1]
    )


def _pixels_per_row(x: Tensor) -> int:
    _, channels, height, width = x.shape
    count = 1
    if x.is_cpu:
        while count * channels % 8 and height * width % (2 * count) == 0:
            count *= 2
    return count


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel of a channels-last map."""
    count = _pixels_per_row(x)
    width = count * x.shape[1]
    # On the CPU, only running statistics in float32 keep the result from being rounded
    # to half.
    running = (
        x.new_zeros(width, dtype=torch.float32)
        if x.is_cpu and x.itemsize == 2
        else None
    )
    mean, var = torch.batch_norm_update_stats(_rows(x, width), running, running, 0.0)
    if count == 1:
        return mean, var
    means = mean.view(count, -1)
    mean = means.mean(0)
    spread = means - mean
    return mean, torch.addcmul(var.view(count, -1), spread, spread).mean(0)


def _record(bn: Any, mean: Tensor, var: Tensor, x: Tensor) -> None:
    """Updates the running statistics of `bn` with the moments of `x`."""
    pixels = x.numel() // x.shape[1]
    # Like torch's own update, this does not count as a change to a tensor saved for
    # backward.
    bn.running_mean.data.lerp_(mean, bn.momentum)
    bn.running_var.data.lerp_(var * (pixels / (pixels - 1)), bn.momentum)
    bn.num_batches_tracked.add_(1)


def _measure(bn: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The moments of `x`, recorded in `bn`."""
    if _pixels_per_row(x) == 1:
        bn.num_batches_tracked.add_(1)
        return torch.batch_norm_update_stats(
            x, bn.running_mean, bn.running_var, bn.momentum
        )
    mean, var = _moments(x)
    _record(bn, mean, var, x)
    return mean, var


def _per_channel(vector: Tensor) -> Tensor:
    return vector.view(-1, 1, 1)


class _Norm:
    """A batch norm whose moments are known, for one forward or one backward pass
    over `x`."""

    def __init__(
        self,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        mean: Tensor,
        var: Tensor,
        eps: float,
    ) -> None:
        self.gamma, self.beta, self.mean, self.var, self.eps = (
            gamma,
            beta,
            mean,
            var,
            eps,
        )
        self.sums: list[Tensor] = []
        self.widened: list[Tensor] = []
        self.in_pieces = _is_cpu_float(x)
        if self.in_pieces:
            self.invstd = (var + eps).rsqrt_()
            self.scale = gamma * self.invstd
            shift = torch.addcmul(beta, mean, self.scale, value=-1)
            self.affine = _per_channel(self.scale), _per_channel(shift)

    def apply(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self.in_pieces:
            return torch.addcmul(self.affine[1], x, self.affine[0], out=out)
        tensors = x, self.gamma, self.beta, self.mean, self.var
        return torch.native_batch_norm(*tensors, False, 0.0, self.eps)[0]

    def native_backward(
        self, grad: Tensor, x: Tensor, needs_input: bool
    ) -> tuple[Tensor, ...]:
        """Torch's gradients of the input, the weight and the bias, the last two by
        wide pixel."""
        if not self.widened:
            if not self.in_pieces:
                self.invstd = (self.var + self.eps).rsqrt_()
            count = 1 if needs_input else _pixels_per_row(x)
            vectors = self.gamma, self.mean, self.invstd
            self.widened = [
                v if count == 1 else torch.cat([v] * count) for v in vectors
            ]
        gamma, mean, invstd = self.widened
        if mean.shape[0] != x.shape[1]:
            grad, x = _rows(grad, mean.shape[0]), _rows(x, mean.shape[0])
        grads: tuple[Tensor, ...] = torch.ops.aten.native_batch_norm_backward.default(
            grad,
            x,
            gamma,
            None,
            None,
            mean,
            invstd,
            True,
            self.eps,
            (needs_input, True, True),
        )
        return grads

    def tally(self, grad: Tensor, x: Tensor) -> None:
        """Takes in one piece of the input, with the gradient of the output."""
        self.sums += self.native_backward(grad, x, False)[1:]

    def parameter_grads(self) -> tuple[Tensor, ...]:
        """The gradients of the weight and the bias, over the pieces tallied."""
        if len(self.sums) == 2 and self.sums[0].shape == self.mean.shape:
            return tuple(self.sums)
        sums = torch.cat(self.sums).view(len(self.sums) // 2, 2, -1, self.mean.shape[0])
        return tuple(part.sum((0, 1)) for part in sums.unbind(1))

    def finish(
        self, grad: Tensor, x: Tensor, out: Tensor, step: int
    ) -> tuple[Tensor, ...]:
        """The gradients of the input (in `out`), the weight and the bias, once all
        is tallied."""
        grad_gamma, grad_beta = self.parameter_grads()
        share = self.scale * (-x.shape[1] / x.numel())
        slope = share * self.invstd * grad_gamma
        offset = _per_channel(
            torch.addcmul(share * grad_beta, slope, self.mean, value=-1)
        )
        slope = _per_channel(slope)
        for g, piece, into in zip(
            *(_pieces(t, step) for t in (grad, x, out)), strict=True
        ):
            torch.addcmul(offset, g, self.affine[0], out=into).addcmul_(piece, slope)
        return out, grad_gamma, grad_beta
