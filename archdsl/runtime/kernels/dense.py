"""A stage of dense layers that share one buffer of features, and its batch statistics.

Each layer writes its new channels once and measures them once. A later layer applies
only its own scale, shift and ReLU, so the memory saved for backward is linear in the
depth.

To autograd the features are one chain of tensors, all on the same buffer and each read
by a single function. No one else sees the gradient that goes down that chain, so each
layer adds to it in place. The moments are differentiable tensors of their own: what
every batch norm contributes through them is summed as vectors, and reaches each channel
in one step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from archdsl.runtime.kernels.functions import _Unit
from archdsl.runtime.kernels.fused import (
    FusedSequential,
    _add_bias,
    _apply_unit,
    _fits,
    _is_convolution,
    _is_relu,
    _operator,
    fuse,
)
from archdsl.runtime.kernels.guards import (
    _is_eager,
    _is_plain_backward,
    _is_small_inference,
    _is_stock,
    _textbook_grads,
)
from archdsl.runtime.kernels.memory import _channels_last, _new_map, _pieces
from archdsl.runtime.kernels.normalization import (
    _is_training_norm,
    _moments,
    _per_channel,
    _record,
)


class _Append(torch.autograd.Function):
    """Concatenates `new` to the features, and its moments to theirs."""

    @staticmethod
    def forward(
        ctx: Any, features: Any, mean: Any, var: Any, new: Tensor, buffer: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.start = start = 0 if features is None else features.shape[1]
        end = start + new.shape[1]
        # Through `data`, because the earlier channels have been saved and do not
        # change.
        buffer.data[:, start:end] = new
        moments = _moments(_channels_last(new))
        if start:
            moments = torch.cat([mean, moments[0]]), torch.cat([var, moments[1]])
        features = buffer[:, :end].detach()
        ctx.save_for_backward(features, moments[0])
        return features, *moments

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (features, mean), start = ctx.saved_tensors, ctx.start
        grad, grad_mean, grad_var = grads
        count = features.shape[1] - start
        share = features.shape[1] / features.numel()
        slope = grad_var.narrow(0, start, count) * (2 * share)
        offset = grad_mean.narrow(0, start, count) * share - slope * mean[start:]
        new = torch.addcmul(
            _per_channel(offset), features[:, start:], _per_channel(slope)
        )
        new = (new + grad.narrow(1, start, count)).to(grad.dtype)
        if not start:
            return None, None, None, new, None
        earlier = (
            grad.narrow(1, 0, start),
            grad_mean.narrow(0, 0, start),
            grad_var.narrow(0, 0, start),
        )
        return *earlier, new, None


class _Read(torch.autograd.Function):
    """Runs a unit on the features, and passes them on."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mean: Tensor, var: Tensor, *others: Any
    ) -> tuple[Tensor, Tensor]:
        *parameters, bn, ctx.unit = others
        if bn is not None:
            _record(bn, mean, var, x)
        ctx.save_for_backward(x, *parameters, mean, var)
        return x.detach(), ctx.unit.forward(
            x, *ctx.unit.parts(x, *parameters, mean, var)
        )

    @staticmethod
    def backward(ctx: Any, total: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, unit = ctx.saved_tensors, ctx.unit

        def textbook(x: Tensor, weight: Tensor, *vectors: Tensor) -> Any:
            if vectors:
                gamma, beta, mean, var = map(_per_channel, vectors)
                x = ((x - mean) * (gamma * (var + unit.eps).rsqrt()) + beta).to(x.dtype)
            return unit.after_norm(x, weight)

        if not (_is_plain_backward(grad) and _is_plain_backward(total)):
            inputs = saved[:2] if saved[2] is None else saved
            own, *grads = _textbook_grads(textbook, inputs, grad) + [None] * 4
            return (
                total if own is None else total + own,
                *grads[3:5],
                *grads[:3],
                None,
                None,
            )
        norm, method = parts = unit.parts(*saved)
        needs = True, ctx.needs_input_grad[3]
        maps = saved[0], grad, total
        for piece, g, into in zip(
            *(_pieces(t, method.step) for t in maps), strict=True
        ):
            piece = _channels_last(piece)
            inner = unit.backward(piece, g, parts, needs, None)
            if norm is None:
                into.add_(inner)
            else:
                norm.tally(inner, piece)
                scale = norm.scale if norm.in_pieces else norm.gamma * norm.invstd
                into.addcmul_(inner, _per_channel(scale))
        grad_weight = method.weight_grad() if needs[1] else None
        if norm is None:
            return total, None, None, grad_weight, None, None, None, None
        grad_gamma, grad_beta = norm.parameter_grads()
        grad_mean, grad_var = (
            -scale * grad_beta,
            -0.5 * scale * norm.invstd * grad_gamma,
        )
        return (
            total,
            grad_mean,
            grad_var,
            grad_weight,
            grad_gamma,
            grad_beta,
            None,
            None,
        )


class _Release(torch.autograd.Function):
    """Ends the chain. Its backward makes the copy of the gradient that the layers
    add to."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        return _channels_last(features.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return (
            _new_map(grad, *grad.shape).copy_(grad)
            if _is_plain_backward(grad)
            else grad
        )


class _Features:
    """What a dense stage hands its layers in place of a tensor, until one of them
    needs that."""

    def __init__(self, x: Tensor, channels: int) -> None:
        self.buffer: Tensor | None = _new_map(
            x, x.shape[0], channels, x.shape[2], x.shape[3]
        )
        self.x, *self.moments = _Append.apply(None, None, None, x, self.buffer)

    def tensor(self) -> Tensor:
        if self.buffer is not None:
            self.x, self.buffer = _Release.apply(self.x), None
        x: Tensor = self.x
        return x


def read_features(features: Any, *steps: Any) -> Tensor:
    """Applies `steps`, a convolution with any batch norm and ReLU before it, to the
    features."""
    if not isinstance(features, _Features):
        return fuse(features, *steps)
    x, (*before, conv) = features.x, steps
    bn = before[0] if before else None
    operator = _operator(conv, x) if _is_convolution(conv, x) else None
    if (
        features.buffer is None
        or operator is None
        or not (bn is None or _is_training_norm(bn, x))
        or not all(_is_relu(step) for step in before[1:])
    ):
        return fuse(features.tensor(), *steps)
    unit = _Unit(bn, len(before) > 1, *operator)
    features.x, out = _apply_unit(_Read, (x, *features.moments), bn, conv, unit)
    return _add_bias(out, conv)


def append_features(features: Any, new: Tensor) -> Any:
    """The features with the channels of `new` after their own."""
    if not isinstance(features, _Features):
        return torch.cat([features, new], dim=1)
    buffer = features.buffer
    if (
        buffer is None
        or not _fits(new, buffer)
        or features.x.shape[1] + new.shape[1] > buffer.shape[1]
    ):
        return torch.cat([features.tensor(), new], dim=1)
    features.x, *features.moments = _Append.apply(
        features.x, *features.moments, new, buffer
    )
    return features


def _shares_buffer(x: Tensor) -> bool:
    """Whether dense layers that train on `x` keep their features in one buffer."""
    return _is_eager(x)


def _input_widths(steps: list[Any]) -> list[int]:
    """The channels that enter each of the first steps, as long as they are dense
    layers in training that nothing watches. Such a class names its first convolution
    as its `_reader`."""
    widths: list[int] = []
    for layer in steps:
        conv = getattr(layer, vars(type(layer)).get("_reader", ""), None)
        if not (
            isinstance(conv, nn.Conv2d)
            and _is_stock(layer, type(layer))
            and layer.training
            and conv.in_channels > (widths[-1] if widths else 0)
        ):
            break
        widths.append(conv.in_channels)
    return widths


def fuse_dense(x: Tensor, *steps: Any) -> Tensor:
    """`fuse`, where dense layers in a row share one buffer."""
    if _is_small_inference(x):
        return fuse(x, *steps)
    waiting, others = list(steps), []
    while waiting and _shares_buffer(x):
        widths = _input_widths(waiting)
        if len(widths) < 2:
            others.append(waiting.pop(0))
        elif others:
            x, others = fuse(x, *others), []
        elif widths[0] == x.shape[1]:
            # If the last layer does not add as much as the one before, that costs a
            # copy.
            features: Any = _Features(x, 2 * widths[-1] - widths[-2])
            for _ in widths:
                features = waiting.pop(0).forward(features)
            x = features.tensor() if isinstance(features, _Features) else features
        else:
            break
    return fuse(x, *others, *waiting)


class DenseSequential(FusedSequential):
    """A sequence in which dense layers share one buffer."""

    def _run_layers(self, x: Tensor) -> Tensor:
        return fuse_dense(x, *self)
