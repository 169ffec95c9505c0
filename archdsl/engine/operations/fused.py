"""A unit for a device that can do its norm and its layer in one kernel.

Besides its result, it hands its neighbours what spares them a sweep: the sums for the next norm's
moments, and its input, so that the gradients of that input's later readers come back through it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from archdsl.engine.kernels.maps import CHANNELS_LAST, laid_out, new_map
from archdsl.engine.kernels.reference import Affine, NormSettings, Pair
from archdsl.engine.kernels.streams import branching
from archdsl.engine.operations.backward import is_ordinary
from archdsl.engine.operations.unit import (
    BETA,
    BIAS,
    GAMMA,
    INGREDIENTS,
    MEAN,
    SKIP,
    WEIGHT,
    Measure,
    Unit,
    X,
    pair,
)

Summary = Callable[
    [Tensor, Tensor | None, Pair | None, Pair | None, tuple[float, float, float], Any],
    tuple[Tensor, Tensor, Tensor | None],
]


@dataclass(kw_only=True)
class Summarise(Measure):
    """Takes the sums that the map's maker gathered, if any, and perhaps a norm's gamma and beta.

    For those, its third output is a table of the norm's scales and shifts.
    """

    summary: Summary
    eps: float = 0.0

    def __call__(self, x: Tensor, *others: Tensor | None) -> Any:
        running, known, sums, affine = others[:2], others[2:4], others[4], pair(*others[5:])
        norm = affine and (*affine, self.eps)
        return self.summary(x.detach(), sums, pair(*known), pair(*running), self.shares(x), norm)


class Operands(NamedTuple):
    norm: NormSettings | None
    x: Tensor
    affine: Affine
    weight: Tensor | None


class Results(NamedTuple):
    out: Tensor
    sums: Tensor | None = None
    kept: Tensor | None = None
    """What else backward needs."""


class Onward(NamedTuple):
    """What becomes of the gradient of `x`."""

    total: Tensor | None
    """The gradient from its later readers, to be added."""
    in_place: bool
    debt: Tensor | None
    deferred: int
    """As for a FusedUnit."""


class Gradients(NamedTuple):
    x: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    weight: Tensor | None = None
    debt: Tensor | None = None


class Fusion:
    """The kernels for a whole unit."""

    def forward(
        self, operands: Operands, bias: Tensor | None, table: Tensor | None, out: Tensor | None
    ) -> Results:
        raise NotImplementedError

    def backward(
        self,
        operands: Operands,
        kept: Tensor | None,
        grad: Tensor,
        onward: Onward | None,
        learns: bool,
    ) -> Gradients:
        """Without `onward`, only the weight's gradient is wanted."""
        raise NotImplementedError


@dataclass(kw_only=True)
class FusedUnit(Unit):
    """Its inputs end in a table, a note of debt and a dense block's features. Its outputs are the
    result, `x`, the sums and a note of debt. Any but the result may be None.

    A norm's gradient has a correction for the moments, which is linear in `x`. In a dense block
    the norms share both, so each leaves its correction to the unit before it, as the gradient of
    that one's note, and a channel is corrected once, by the first unit that read it.
    """

    fusion: Fusion | None = None
    """None leaves the layer to torch, between the norm's sweeps."""
    failed: bool = False
    """Whether that is because the fused kernels failed their check."""
    passes_on: bool = False
    deferred: int = 0
    """The channels that the unit before it will correct."""
    owed: int = 0
    """The channels of the unit after it, if that leaves it a debt."""
    appends: int = 0
    """If its result extends the features, the number of those channels."""

    @property
    def maps(self) -> tuple[int, ...]:  # type: ignore[override]
        if self.maker:
            return (*Unit.maps, INGREDIENTS + WEIGHT + 2)
        return X, INGREDIENTS + 2

    def __call__(self, *inputs: Tensor | None) -> Any:
        *own, table, note, features = inputs
        place = None
        if features is not None:
            shape, start = list(features.shape), int(features.storage_offset()) + features.shape[1]
            shape[1] = self.appends
            place = features.data.as_strided(shape, features.stride(), start).data
        return _Differentiated.apply(self, (table, place), note, *own)

    def operands(self, x: Tensor, inputs: tuple[Any, ...]) -> Operands:
        return Operands(self.norm, x, Affine(*inputs[GAMMA:SKIP]), inputs[WEIGHT])

    def gradients(
        self,
        saved: tuple[Any, ...],
        kept: Tensor | None,
        needs: tuple[bool, ...],
        grad: Tensor,
        total: Tensor | None,
        debt: Tensor | None,
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        """The debt that it leaves, and the gradients of a unit's inputs."""
        if not (is_ordinary(grad) and (total is None or is_ordinary(total))):
            if debt is not None and total is not None:
                slope, offset = debt[:, : total.shape[1], None, None]
                owed = slope * (saved[X] - saved[MEAN][:, None, None]) + offset
                total = (total + owed).to(total.dtype)
            return None, self._by_reference(saved, needs, grad, total)
        x = self.maker.activate_again(saved[INGREDIENTS:], True) if self.maker else saved[X]
        onward = None
        if needs[X] or needs[GAMMA] or needs[BETA]:
            owned = self.chain.owned(total) if self.chain and total is not None else None
            onward = Onward(
                total if owned is None else owned, owned is not None, debt, self.deferred
            )
        if self.fusion:
            found = self.fusion.backward(self.operands(x, saved), kept, grad, onward, needs[WEIGHT])
        else:
            found = self._by_library(self.operands(x, saved), grad, onward, needs[WEIGHT])
        grads: list[Tensor | None] = [None] * len(needs)
        grads[X], grads[GAMMA], grads[BETA] = found[:3]
        if found.weight is not None:
            grads[WEIGHT] = laid_out(found.weight, self.weight_layout)
        if needs[BIAS]:
            grads[BIAS] = grad.sum((0, 2, 3))
        return found.debt, grads

    def _by_reference(
        self, saved: tuple[Any, ...], needs: tuple[bool, ...], grad: Tensor, total: Tensor | None
    ) -> list[Tensor | None]:
        """A fusion's weight may have more input channels than `x`."""
        weight, x = saved[WEIGHT], saved[INGREDIENTS if self.maker else X]
        extra = weight.shape[1] - x.shape[1] if self.fusion and weight is not None else 0
        if extra:
            saved = *saved[:WEIGHT], weight[:, :-extra], *saved[WEIGHT + 1 :]
        grads = self.backward(saved, needs, grad, total)
        if extra and (found := grads[WEIGHT]) is not None:
            grads[WEIGHT] = F.pad(found, (0, 0, 0, 0, 0, extra))
        return grads

    def _by_library(
        self, operands: Operands, grad: Tensor, onward: Onward | None, learns: bool
    ) -> Gradients:
        """The weight's gradient is found beside the input's."""
        norm, x, affine, weight = operands
        layer, grad_weight = self.layer, None
        assert layer
        grad = laid_out(grad, layer.layout)
        with branching(x.device) as beside:
            if learns:
                with beside():
                    activated = self.activate_again((x, *affine, None), True)
                    grad_weight = layer.backward(activated, weight, grad, (False, True, False))[1]
                    del activated
            if onward is None:
                return Gradients(weight=grad_weight)
            # Only its shape is read.
            blank = x if x.is_contiguous(memory_format=CHANNELS_LAST) else new_map(x, x.shape)
            inner = layer.backward(blank, weight, grad, (True, False, False))[0]
            assert inner is not None
            del blank
            total = onward.total
            if norm is None:
                if total is not None:
                    inner = total.add_(inner) if onward.in_place else inner.add_(total)
                return Gradients(inner, weight=grad_weight)
            if total is None or onward.in_place:
                found = self.form.backward(norm, x, affine, None, inner, True, total)
            else:
                found = self.form.backward_plus(norm, x, affine, inner, total)
            return Gradients(*found[:3], grad_weight)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, unit: FusedUnit, extras: tuple[Any, Any], note: Tensor | None, *inputs: Any
    ) -> Any:
        x = inputs[X]
        if unit.fusion:
            out, sums, kept = unit.fusion.forward(unit.operands(x, inputs), inputs[BIAS], *extras)
        else:
            out, sums, kept = Results(unit.forward(*inputs))
        ctx.unit, ctx.shape = unit, out.shape
        ctx.save_for_backward(kept, *unit.saves(inputs, out))
        ctx.set_materialize_grads(False)
        passed = x.detach() if unit.passes_on else None
        constants = sums, None if x.requires_grad else passed
        ctx.mark_non_differentiable(*[each for each in constants if each is not None])
        note = x.new_empty(2, unit.owed, dtype=torch.float32) if unit.owed else None
        return out.detach(), passed, sums, note

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, total: Tensor | None, _: None, debt: Tensor | None
    ) -> Any:
        needs = ctx.needs_input_grad[3:]
        if grad is None:
            if debt is None or total is None:
                return None, None, None, total, *[None] * (len(needs) - 1)
            grad = new_map(total, ctx.shape).zero_()
        kept, *saved = ctx.saved_tensors
        debt, grads = ctx.unit.gradients(tuple(saved), kept, needs, grad, total, debt)
        return None, None, debt, *grads
