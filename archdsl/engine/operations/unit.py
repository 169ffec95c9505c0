"""A batch norm with what follows it, as one operation that saves only its input.

What the norm and its ReLU give is computed again in backward, just before it is needed.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor

from archdsl.engine.graph import Operation
from archdsl.engine.kernels.maps import CONTIGUOUS, allocated, laid_out, strides_in
from archdsl.engine.kernels.reference import (
    Affine,
    Convolution,
    LayerForm,
    NormForm,
    NormSettings,
    Pair,
    plain_norm,
)
from archdsl.engine.operations.backward import is_ordinary

X, GAMMA, BETA, MEAN, VAR, SKIP, WEIGHT, BIAS, INGREDIENTS = range(9)
"""The places of a unit's inputs. The ingredients are inputs 0 to 5 of the unit that made `x`."""
REFERENCE_NORM = NormForm(CONTIGUOUS)


@dataclass
class Measure(Operation):
    """A map's mean and variance, for a norm in training, which also go into its running statistics.

    They carry no gradient: the unit that is given them knows how they depend on its input. If
    those of the first channels are known, only the other channels are read.
    """

    momentum: float
    form: NormForm = REFERENCE_NORM
    maps = (X,)

    def __call__(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        known_mean: Tensor | None,
        known_var: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        known, running = pair(known_mean, known_var), pair(running_mean, running_var)
        return self.form.measure(x.detach(), known, running, self.shares(x))

    def shares(self, x: Tensor) -> tuple[float, float, float]:
        """Those of the running statistics themselves, of the mean and of the biased variance."""
        pixels, new = x.numel() // x.shape[1], self.momentum
        return 1 - new, new, new * pixels / max(pixels - 1, 1)


def pair(first: Tensor | None, second: Tensor | None) -> Pair | None:
    return None if first is None or second is None else (first, second)


@dataclass(eq=False)
class Chain:
    """The identity of one dense block. It marks the gradient memory that its units may add to."""

    layout: torch.memory_format
    channels: int
    """The width of the buffer."""
    padded: bool = False
    """Whether the gradient's memory is that wide too, so that its rows are aligned."""

    def owned(self, total: Tensor) -> Tensor:
        """The features' gradient, in memory that only this block's units have."""
        if getattr(total.untyped_storage(), "chain", None) is not self:
            batch, width, *sides = total.shape
            shape = batch, self.channels if self.padded else width, *sides
            buffer = allocated(total, shape, strides_in(self.layout, shape))
            total = (buffer[:, :width] if self.padded else buffer).copy_(total)
            vars(total.untyped_storage())["chain"] = self
        return total


@dataclass
class Unit(Operation):
    """`layer(relu(norm(x) + skip))`. Each part is optional, and a skip rules out a layer."""

    norm: NormSettings | None
    layer: LayerForm | None
    dtype: torch.dtype
    """The type in which the layer works, which under autocast need not be the input's."""
    form: NormForm = REFERENCE_NORM
    weight_layout: torch.memory_format = CONTIGUOUS
    """The layout of the model's own weight, and so of its gradient."""
    chain: Chain | None = None
    """If `x` is a dense block's features, they are passed on as a second output."""
    maker: Unit | None = None
    """The unit that can make `x` again from the ingredients, which are then saved in its place."""
    overwrites: bool = False
    """Whether the result may take the place of `x`."""
    maps = (X, SKIP, INGREDIENTS + X, INGREDIENTS + SKIP)

    @property
    def label(self) -> str:  # type: ignore[override]
        parts = []
        if norm := self.norm:
            parts = ["bn", *["add"] * norm.adds]
            parts += [] if norm.top is None else ["relu" if norm.top == inf else "relu6"]
        if self.layer:
            parts.append("conv" if isinstance(self.layer, Convolution) else "pool")
        return " → ".join(parts)

    def __call__(self, *inputs: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            return _Differentiated.apply(self, *inputs)
        out = self.forward(*inputs)
        return (out, inputs[X]) if self.chain else out

    def _activate(self, inputs: tuple[Any, ...], spent: bool = False) -> Tensor:
        x: Tensor = inputs[X]
        if self.norm is None:
            return x
        return self.form.forward(self.norm, x, Affine(*inputs[GAMMA:SKIP]), inputs[SKIP], spent)

    def forward(self, *inputs: Tensor | None) -> Tensor:
        out = self._activate(inputs, self.overwrites)
        if self.layer is None:
            return out
        out = out if out.dtype is self.dtype else out.to(self.dtype)
        return self.layer.forward(out, inputs[WEIGHT], inputs[BIAS])

    def saves(self, inputs: tuple[Tensor | None, ...], out: Tensor) -> list[Tensor | None]:
        """The inputs that backward needs, with the output in the place of the skip."""
        norm = self.norm
        gates = norm and not self.layer and norm.top == inf
        shows_slope = gates and norm and (norm.adds or not norm.training or self.form.reads_output)
        first = None if self.maker else inputs[X]
        kept = out if shows_slope else None
        return [first, *inputs[GAMMA:SKIP], kept, inputs[WEIGHT], None, *inputs[INGREDIENTS:]]

    def activate_again(self, inputs: tuple[Any, ...], ordinary: bool) -> Tensor:
        if ordinary or self.norm is None:
            return self._activate(inputs)
        return plain_norm(self.norm, inputs[X], Affine(*inputs[GAMMA:SKIP]), inputs[SKIP])

    def backward(
        self, saved: tuple[Any, ...], needs: tuple[bool, ...], grad: Tensor, total: Tensor | None
    ) -> list[Tensor | None]:
        """A pass that is itself differentiated, or batched, takes the reference forms.

        `total` is what the features' later readers have contributed.
        """
        ordinary = is_ordinary(grad) and (total is None or is_ordinary(total))
        x, out, weight = saved[X], saved[SKIP], saved[WEIGHT]
        if self.maker:
            x = self.maker.activate_again(saved[INGREDIENTS:], ordinary)
        grads: list[Tensor | None] = [None] * len(needs)
        needs_inner = needs[X] or needs[GAMMA] or needs[BETA]
        if self.layer:
            out = self.activate_again((x, *saved[GAMMA:SKIP], None), ordinary)
            layer = self.layer if ordinary else self.layer.reference()
            wanted = needs_inner, needs[WEIGHT], needs[BIAS]
            inner, grads[WEIGHT], grads[BIAS] = layer.backward(
                out.to(self.dtype), weight, grad, wanted
            )
            if ordinary and (grad_weight := grads[WEIGHT]) is not None:
                grads[WEIGHT] = laid_out(grad_weight, self.weight_layout)
            if inner is None or not needs_inner:
                return grads
            grad = inner.to(x.dtype)
        into = self.chain.owned(total) if self.chain and ordinary and total is not None else None
        if norm := self.norm:
            form = self.form if ordinary else REFERENCE_NORM
            grad, grads[GAMMA], grads[BETA], summed = form.backward(
                norm, x, Affine(*saved[GAMMA:SKIP]), out, grad, bool(self.layer), into
            )
            if norm.adds:
                # Not a view where it need not be, so that autograd can add to it in place.
                is_whole = norm.length == summed.shape[1]
                grads[SKIP] = summed if is_whole else summed.narrow(1, norm.start, norm.length)
        elif into is not None:
            grad = into.add_(grad)
        grads[X] = grad if total is None or into is not None else total + grad
        return grads


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, unit: Unit, *inputs: Any) -> Any:
        # Detached, since autograd refuses a later in-place change to an output that is a view.
        out = unit.forward(*inputs).detach()
        ctx.unit = unit
        ctx.save_for_backward(*unit.saves(inputs, out))
        ctx.set_materialize_grads(False)
        if not unit.chain:
            return out
        features = inputs[X].detach()
        ctx.mark_non_differentiable(*[features] * (not inputs[X].requires_grad))
        return out, features

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, total: Tensor | None = None) -> Any:
        needs = ctx.needs_input_grad[1:]
        if grad is None:
            return None, total, *[None] * (len(needs) - 1)
        return None, *ctx.unit.backward(ctx.saved_tensors, needs, grad, total)
