"""The parts of a fused operation in torch's operators, for maps in either layout.

On contiguous maps the backward passes can be differentiated and batched, as torch's own can.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import inf
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from archdsl import private_torch
from archdsl.engine.kernels.maps import CHANNELS_LAST, CONTIGUOUS, laid_out

aten = torch.ops.aten
Pair = tuple[Tensor, Tensor]


class NormSettings(NamedTuple):
    """A batch norm, then perhaps a sum, then perhaps a ReLU."""

    eps: float
    training: bool
    """Whether the moments are those of the input, so that gradients flow through them."""
    start: int = 0
    length: int = 0
    """The skip is added to this many channels, from `start` on."""
    top: float | None = None
    """Infinity for a ReLU and 6 for a ReLU6."""

    @property
    def adds(self) -> bool:
        return self.length > 0


class Affine(NamedTuple):
    """A norm's four vectors, each contiguous."""

    gamma: Tensor
    beta: Tensor
    mean: Tensor
    var: Tensor


class NormGrads(NamedTuple):
    x: Tensor
    gamma: Tensor
    beta: Tensor
    sum: Tensor
    """The gradient ahead of the ReLU, some channels of which are the skip's."""


def _arranged(x: Tensor, layout: torch.memory_format) -> Tensor:
    return x.contiguous() if private_torch.is_batched(x) else laid_out(x, layout)


def _working(x: Tensor, affine: Affine) -> Affine:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return Affine(*[vector.to(dtype) for vector in affine])


def finished(norm: NormSettings, out: Tensor, skip: Tensor | None) -> Tensor:
    """The sum and the ReLU, in place."""
    if skip is not None:
        out.narrow(1, norm.start, norm.length).add_(skip)
    if norm.top is None:
        return out
    return out.relu_() if norm.top == inf else F.hardtanh_(out, 0.0, norm.top)


@dataclass(frozen=True)
class Form:
    layout: torch.memory_format
    """That of the maps that the kernel is given."""
    remark: str = field(default="", compare=False, kw_only=True)
    """For `explain`: why it is not the usual form."""


@dataclass(frozen=True)
class NormForm(Form):
    """A tensor is `spent` if nothing else will read it, so that a result may take its place."""

    reads_output: ClassVar[bool] = True
    """Whether `backward` is quicker for being given the output."""

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance of each channel."""
        # On the CPU, only running statistics in float32 keep the result from being rounded to half.
        halved = x.is_cpu and x.itemsize == 2
        running = x.new_zeros(x.shape[1], dtype=torch.float32) if halved else None
        return torch.batch_norm_update_stats(_arranged(x, self.layout), running, running, 0.0)

    def track(self, moments: Pair, running: Pair, shares: tuple[float, float, float]) -> None:
        """Scales the running statistics by the first share, and adds the others of the moments."""
        for kept, new, share in zip(running, moments, shares[1:], strict=True):
            # Like torch's own update, this is no change to a tensor saved for backward.
            kept.data.mul_(shares[0]).add_(new[: len(kept)], alpha=share)

    def measure(
        self,
        x: Tensor,
        known: Pair | None,
        running: Pair | None,
        shares: tuple[float, float, float],
    ) -> Pair:
        """The moments, of which those of the first channels may be `known`. Also tracks them."""
        if known is None:
            mean, var = self.moments(x)
        else:
            mean, var = self.moments(x[:, len(known[0]) :])
            mean, var = torch.cat([known[0], mean]), torch.cat([known[1], var])
        if running:
            self.track((mean, var), running, shares)
        return mean, var

    def forward(
        self, norm: NormSettings, x: Tensor, affine: Affine, skip: Tensor | None, spent: bool
    ) -> Tensor:
        x = x if self.layout is CHANNELS_LAST else _arranged(x, self.layout)
        out = torch.native_batch_norm(x, *_working(x, affine), False, 0.0, norm.eps)[0]
        return _arranged(finished(norm, out, skip), self.layout)

    def backward(
        self,
        norm: NormSettings,
        x: Tensor,
        affine: Affine,
        out: Tensor | None,
        grad: Tensor,
        spent: bool,
        total: Tensor | None,
    ) -> NormGrads:
        """`out` is needed after a sum, and in evaluation. `x`'s gradient goes into any `total`."""
        x, grad = _arranged(x, self.layout), _arranged(grad, self.layout)
        if norm.top is not None:
            if out is None:
                with torch.no_grad():
                    out = self.forward(norm, x, affine, None, False)
            out = _arranged(out, self.layout)
            if norm.top == inf:
                grad = aten.threshold_backward(grad, out, 0)
            else:
                grad = aten.hardtanh_backward(grad, out, 0.0, norm.top)
        gamma, _, mean, var = _working(x, affine)
        running = (None, None) if norm.training else (mean, var)
        saved = mean, (var + norm.eps).rsqrt()
        grad_x, grad_gamma, grad_beta = aten.native_batch_norm_backward(
            grad, x, gamma, *running, *saved, norm.training, norm.eps, (True, True, True)
        )
        return NormGrads(
            grad_x if total is None else total.add_(grad_x), grad_gamma, grad_beta, grad
        )

    def backward_plus(
        self, norm: NormSettings, x: Tensor, affine: Affine, grad: Tensor, other: Tensor
    ) -> NormGrads:
        """For a spent `grad`. Adds `other` to the gradient of `x`, and leaves `other` as it is."""
        grads = self.backward(norm, x, affine, None, grad, True, None)
        return grads._replace(x=other + grads.x)


def plain_norm(norm: NormSettings, x: Tensor, affine: Affine, skip: Tensor | None) -> Tensor:
    """What the model itself computes, in a form that autograd can follow."""
    gamma, beta, mean, var = _working(x, affine)
    running = (None, None) if norm.training else (mean, var)
    out = F.batch_norm(
        x.contiguous(), running[0], running[1], gamma, beta, norm.training, 0.0, norm.eps
    )
    if skip is not None:
        after = out.shape[1] - norm.start - norm.length
        out = out + F.pad(skip.contiguous(), (0, 0, 0, 0, norm.start, after))
    if norm.top is None:
        return out
    return out.relu() if norm.top == inf else F.hardtanh(out, 0.0, norm.top)


Grads = tuple[Tensor | None, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class LayerForm(Form):
    """A convolution or a pooling."""

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def backward(
        self, x: Tensor, weight: Tensor | None, grad: Tensor, needs: tuple[bool, bool, bool]
    ) -> Grads:
        """The gradients of the input, the weight and the bias, where each is needed."""
        raise NotImplementedError

    def reference(self) -> LayerForm:
        return replace(self, layout=CONTIGUOUS)


@dataclass(frozen=True)
class Convolution(LayerForm):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def _operands(self, x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        assert weight is not None
        # A channels-last weight would be enough for torch to take its channels-last kernel.
        weight = weight if self.layout is CHANNELS_LAST else weight.contiguous()
        return _arranged(x, self.layout), weight

    def _geometry(self) -> tuple[object, ...]:
        return self.stride, self.padding, self.dilation, False, (0, 0), self.groups

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        out: Tensor = aten.convolution.default(*self._operands(x, weight), bias, *self._geometry())
        return out

    def backward(
        self, x: Tensor, weight: Tensor | None, grad: Tensor, needs: tuple[bool, bool, bool]
    ) -> Grads:
        grads: Grads = aten.convolution_backward.default(
            _arranged(grad, self.layout),
            *self._operands(x, weight),
            grad.shape[1:2],
            *self._geometry(),
            needs,
        )
        return grads


@dataclass(frozen=True)
class Pooling(LayerForm):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil: bool
    count_padding: bool | None
    """None for the maximum. Its places are found again in backward: they are twice its size."""

    def _settings(self) -> tuple[object, ...]:
        window = self.kernel, self.stride, self.padding
        if self.count_padding is None:
            return *window, (1, 1), self.ceil
        return *window, self.ceil, self.count_padding, None

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        pool = aten.max_pool2d if self.count_padding is None else aten.avg_pool2d
        out: Tensor = pool.default(_arranged(x, self.layout), *self._settings())
        return out

    def backward(
        self, x: Tensor, weight: Tensor | None, grad: Tensor, needs: tuple[bool, bool, bool]
    ) -> Grads:
        x, grad, settings = (
            _arranged(x, self.layout),
            _arranged(grad, self.layout),
            self._settings(),
        )
        if self.count_padding is not None:
            return aten.avg_pool2d_backward.default(grad, x, *settings), None, None
        _, places = aten.max_pool2d_with_indices.default(x.detach(), *settings)
        return aten.max_pool2d_with_indices_backward.default(grad, x, *settings, places), None, None
