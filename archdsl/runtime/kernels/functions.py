"""Autograd functions that do the work of several layers and save only their input.

What a batch norm and a ReLU give is computed again in backward, piece by piece, just
before it is needed. No function writes to a tensor that it was given or has saved.
"""

from typing import Any

import torch
from torch import Tensor, nn

from archdsl.runtime.kernels.guards import _is_plain_backward, _textbook_grads
from archdsl.runtime.kernels.memory import (
    _channels_last,
    _images_per_piece,
    _new_map,
    _pieces,
)
from archdsl.runtime.kernels.methods import _Method
from archdsl.runtime.kernels.normalization import _measure, _Norm
from archdsl.runtime.kernels.rebuild import _note_recipe


def _relu_backward(grad: Tensor, active: Tensor, out: Tensor) -> None:
    torch.ops.aten.threshold_backward.grad_input(grad, active, 0, grad_input=out)


def _textbook_norm(x: Tensor, *affine: Any, eps: float) -> Tensor:
    gamma, beta = affine
    return nn.functional.batch_norm(x, None, None, gamma, beta, True, 0.0, eps)


class _Unit:
    """An optional batch norm, an optional ReLU after it, and a convolution or a
    pooling."""

    def __init__(
        self, bn: Any, relu: bool, method: type[_Method], settings: Any
    ) -> None:
        self.eps = 0.0 if bn is None else bn.eps
        self.relu, self.method, self.settings = relu, method, settings

    def parts(
        self, x: Tensor, weight: Tensor | None, *vectors: Any
    ) -> tuple[Any, _Method]:
        """The norm and the method for one pass."""
        gamma, beta, mean, var = vectors
        norm = None if gamma is None else _Norm(x, gamma, beta, mean, var, self.eps)
        return norm, self.method(self.settings, weight, x)

    def activate(self, x: Tensor, norm: _Norm | None) -> Tensor:
        if norm is None:
            return _channels_last(x)
        x = _channels_last(norm.apply(x))
        return x.relu_() if self.relu else x

    def forward(self, x: Tensor, norm: _Norm | None, method: _Method) -> Tensor:
        first, *rest = _pieces(x, method.step)
        result = method.forward(self.activate(first, norm), None)
        if not rest:
            return result
        out = _new_map(result, x.shape[0], *result.shape[1:])
        first, *outs = _pieces(out, method.step)
        first.copy_(result)
        for piece, into in zip(rest, outs, strict=True):
            method.forward(self.activate(piece, norm), into)
        return out

    def backward(
        self,
        x: Tensor,
        grad: Tensor,
        parts: Any,
        needs: tuple[bool, bool],
        out: Tensor | None,
    ) -> Any:
        """Takes the gradient of one piece back to the norm's output, if that is
        needed."""
        (norm, method), (needs_input, needs_weight) = parts, needs
        active, grad = self.activate(x, norm), _channels_last(grad)
        if needs_weight:
            method.tally(active, grad)
        if not needs_input:
            return None
        grad = method.input_grad(active, grad, out)
        if self.relu:
            _relu_backward(grad, active, grad)
        return grad

    def after_norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        """The rest of the unit, in differentiable operators."""
        return self.method(self.settings, weight, x).textbook(
            x.relu() if self.relu else x
        )

    def textbook(
        self, x: Tensor, weight: Tensor | None, gamma: Any, beta: Any
    ) -> Tensor:
        if gamma is not None:
            x = _textbook_norm(x, gamma, beta, eps=self.eps)
        return self.after_norm(x, weight)


class _RunUnit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, gamma: Any, beta: Any, bn: Any, unit: _Unit
    ) -> Tensor:
        saved = (
            x,
            weight,
            gamma,
            beta,
            *((None, None) if bn is None else _measure(bn, x)),
        )
        ctx.unit = unit
        ctx.save_for_backward(*saved)
        return unit.forward(x, *unit.parts(*saved))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, unit = ctx.saved_tensors, ctx.unit
        if not _is_plain_backward(grad):
            return *_textbook_grads(unit.textbook, saved[:4], grad), None, None
        x, (norm, method) = saved[0], unit.parts(*saved)
        needs_x, needs_weight, needs_gamma, needs_beta = ctx.needs_input_grad[:4]
        needs = needs_x or needs_gamma or needs_beta, needs_weight
        pieces = _pieces(x, method.step)
        whole = _new_map(x, *x.shape) if needs[0] and len(pieces) > 1 else None
        outs = [None] * len(pieces) if whole is None else _pieces(whole, method.step)
        for piece, g, into in zip(
            pieces, _pieces(grad, method.step), outs, strict=True
        ):
            inner = unit.backward(piece, g, (norm, method), needs, into)
            if needs[0] and norm is not None and norm.in_pieces:
                norm.tally(inner, piece)
        grads = inner if whole is None else whole, None, None
        if needs[0] and norm is not None:
            if norm.in_pieces:
                grads = norm.finish(grads[0], x, grads[0], method.step)
            else:
                grads = norm.native_backward(inner, x, True)
        return (
            grads[0],
            method.weight_grad() if needs_weight else None,
            *grads[1:],
            None,
            None,
        )


def _channels(x: Tensor, start: int, count: int) -> Tensor:
    return x if count == x.shape[1] else x.narrow(1, start, count)


class _AddInto(torch.autograd.Function):
    """Adds to some channels in place, where autograd would copy the whole gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, skip: Tensor, start: int) -> Tensor:
        ctx.channels = start, skip.shape[1]
        ctx.mark_dirty(out)
        _channels(out, *ctx.channels).add_(skip)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, _channels(grad, *ctx.channels), None


class _NormAdd(torch.autograd.Function):
    """A batch norm, an optional sum and an optional ReLU in one sweep, for the CPU."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, skip: Any, *plan: Any
    ) -> Tensor:
        bn, start, relu, droppable = plan
        saved = x, gamma, beta, *_measure(bn, x)
        norm = _Norm(*saved, bn.eps)
        step = _images_per_piece(x, x.numel() // x.shape[0])
        channels = None if skip is None else (start, skip.shape[1])

        def compute() -> Tensor:
            out = _new_map(x, *x.shape)
            maps = (x, out) if skip is None else (x, out, skip)
            for piece, into, *added in zip(
                *(_pieces(t, step) for t in maps), strict=True
            ):
                norm.apply(piece, into)
                if channels:
                    _channels(into, *channels).add_(added[0])
                if relu:
                    into.relu_()
            return out

        out = compute()
        if droppable:
            _note_recipe(out, x, skip, compute)
        ctx.plan = bn.eps, step, channels
        ctx.save_for_backward(out if relu else None, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, x, gamma, beta, mean, var = ctx.saved_tensors
        eps, step, channels = ctx.plan
        if _is_plain_backward(grad):
            norm = _Norm(x, gamma, beta, mean, var, eps)
            inner = _channels_last(grad) if out is None else _new_map(x, *x.shape)
            maps = (x, inner) if out is None else (x, inner, grad, out)
            for piece, g, *outer in zip(*(_pieces(t, step) for t in maps), strict=True):
                if outer:
                    _relu_backward(outer[0], outer[1], g)
                norm.tally(g, piece)
            into = _new_map(x, *x.shape) if out is None or channels else inner
            grads: Any = norm.finish(inner, x, into, step)
        else:
            inner = grad if out is None else grad * (out > 0)
            grads = _textbook_grads(
                lambda *inputs: _textbook_norm(*inputs, eps=eps),
                (x, gamma, beta),
                inner,
            )
        grad_skip = _channels(inner, *channels) if channels else None
        return *grads, grad_skip, None, None, None, None
