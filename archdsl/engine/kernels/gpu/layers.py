"""A unit's norm and its convolution or pooling, in the same kernels."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import torch
import triton.language as tl
from torch import Tensor

from archdsl.engine.kernels.gpu import norms, products, sums, sweeps
from archdsl.engine.kernels.gpu.launch import ceiling, launch, matrix, pixels_of
from archdsl.engine.kernels.gpu.parts import Norm, Window, norm_of, relu_of
from archdsl.engine.kernels.gpu.tiles import Products, Tiles
from archdsl.engine.kernels.maps import as_rows, new_map
from archdsl.engine.kernels.reference import Pair
from archdsl.engine.kernels.streams import branching
from archdsl.engine.operations.fused import Fusion, Gradients, Onward, Operands, Results


@dataclass(frozen=True)
class FusedConvolution(Fusion):
    tiles: Products
    measures: bool
    """Whether it gathers the sums for its output's moments."""

    def forward(
        self, operands: Operands, bias: Tensor | None, table: Tensor | None, out: Tensor | None
    ) -> Results:
        norm, x, _, weight = operands
        assert weight is not None
        (batch, channels, *sides), (outputs, _, side, _) = x.shape, weight.shape
        out = new_map(x, (batch, outputs, *sides)) if out is None else out
        tiles, pixels = self.tiles.forward, pixels_of(x)
        parts, partial = ceiling(pixels, tiles.pixels - side + 1), None
        if self.measures:
            partial = x.new_empty(parts, 2 * outputs + 1, dtype=torch.float32)
        top = relu_of(norm)
        launch(
            products.forward if side == 1 else products.forward_3x3,
            x.device,
            parts * ceiling(outputs, tiles.outputs),
            *(
                matrix(x, rounded=bool(top) and side == 1),
                table,
                matrix(weight),
                bias,
                matrix(out),
                partial,
            ),
            *(pixels, channels, outputs, *sides * (side > 1), top, *tiles[:3]),
            warps=tiles.warps,
            stages=tiles.stages,
        )
        return Results(out, partial)

    def backward(
        self,
        operands: Operands,
        kept: Tensor | None,
        grad: Tensor,
        onward: Onward | None,
        learns: bool,
    ) -> Gradients:
        operands, grad = operands._replace(x=as_rows(operands.x)), as_rows(grad)
        if onward and learns and self.tiles.both:
            return _Backward(operands, grad, self.tiles.both).run(onward, True)
        with branching(grad.device) as beside:
            weight = None
            if learns:
                with beside():
                    weight = _Backward(operands, grad, self.tiles.weight).run(None, True).weight
            if onward is None:
                return Gradients(weight=weight)
            found = _Backward(operands, grad, self.tiles.input).run(onward, False)
            return found._replace(weight=weight)


class _Backward:
    """One launch of the backward product, and the small ones that follow it."""

    def __init__(self, operands: Operands, grad: Tensor, tiles: Tiles) -> None:
        self.settings, self.x, affine, weight = operands
        assert weight is not None
        self.weight, self.grad, self.tiles = weight, grad, tiles
        self.norm = norm_of(self.settings, affine) if self.settings else None

    def run(self, onward: Onward | None, learns: bool) -> Gradients:
        x, norm = self.x, self.norm
        if onward is None:
            _, weight = self._multiply(None, None, False, learns)
            sums.conclude(None, 0, None, weight)
            return Gradients(weight=weight and weight[1])
        total, in_place = onward.total, onward.in_place
        into = total if total is not None and in_place else new_map(x, x.shape)
        # A norm's result is otherwise rounded once more, in the sweep that corrects it.
        added = total if in_place or norm is None else None
        partial, weight = self._multiply(added, into, in_place, learns)
        job = None if norm is None or partial is None else sums.norm_sums(partial, norm)
        if job or weight:
            sums.conclude(job, pixels_of(x), onward.debt, weight)
        grad_weight = weight[1] if weight else None
        if norm is None or job is None:
            return Gradients(into, weight=grad_weight)
        debt = self._correct(norm, job.correction, onward, into)
        return Gradients(into, job.grad_gamma, job.grad_beta, grad_weight, debt)

    def _correct(
        self, norm: Norm, correction: Tensor, onward: Onward, into: Tensor
    ) -> Tensor | None:
        """Returns the debt, if it leaves one."""
        if not onward.in_place:
            norms.spread(self.x, norm, 0, into, correction, onward.total, into)
            return None
        first = onward.deferred
        if first < self.x.shape[1]:
            own = into[:, first:]
            norms.spread(self.x[:, first:], norm, 0, None, correction, own, own, first)
        return correction if first else None

    def _multiply(
        self, total: Tensor | None, into: Tensor | None, in_place: bool, learns: bool
    ) -> tuple[Tensor | None, Pair | None]:
        """The norm's sums, and the slices of the weight's gradient with a place for their sum."""
        x, weight, tiles = self.x, self.weight, self.tiles
        (_, channels, *sides), (outputs, _, side, _) = x.shape, weight.shape
        team = ceiling(channels, tiles.channels)
        team *= ceiling(side * side * outputs, tiles.outputs) if learns else 1
        period = tiles.period(prod(sides)) if side > 1 else 1
        parts, normed = tiles.parts(pixels_of(x), team, x.device, period), self.norm is not None
        partial = slices = None
        if normed and into is not None:
            partial = x.new_empty(parts, 2 * channels, dtype=torch.float32)
        if learns:
            slices = x.new_empty(parts, weight.numel(), dtype=torch.float32)
        maps = [None if t is None else matrix(t, in_place and normed) for t in (total, into)]
        launch(
            products.backward,
            x.device,
            parts * team,
            *(
                matrix(x, True),
                self.norm,
                matrix(weight),
                matrix(self.grad),
                *maps,
                partial,
                slices,
            ),
            *(pixels_of(x), channels, outputs, *sides, relu_of(self.settings), side, *tiles[:3]),
            tiles.depth,
            warps=tiles.warps,
            stages=tiles.stages,
        )
        return partial, None if slices is None else (slices, new_map(weight, weight.shape))


@dataclass(frozen=True)
class FusedPooling(Fusion):
    side: int
    stride: int
    padding: int
    takes_maximum: bool

    def _window(self) -> Window:
        return Window(*map(tl.constexpr, (self.side, self.stride, self.padding)))

    def forward(
        self, operands: Operands, bias: Tensor | None, table: Tensor | None, out: Tensor | None
    ) -> Results:
        norm, x, affine, _ = operands
        assert norm
        sides = [(size + 2 * self.padding - self.side) // self.stride + 1 for size in x.shape[2:]]
        out = new_map(x, (*x.shape[:2], *sides))
        places = torch.empty_like(out, dtype=torch.int8) if self.takes_maximum else None
        norms.Sweep(sweeps.pool, out, pools=True)(
            *(matrix(x), norm_of(norm, affine), matrix(out), norms.places_of(places, x)),
            *(self._window(), pixels_of(out), *x.shape[1:], relu_of(norm)),
        )
        return Results(out, kept=places)

    def backward(
        self,
        operands: Operands,
        kept: Tensor | None,
        grad: Tensor,
        onward: Onward | None,
        learns: bool,
    ) -> Gradients:
        norm, x, affine, _ = operands
        assert norm and onward
        into, pooled = onward.total if onward.in_place else None, norms.Pooled(kept, self._window())
        return Gradients(
            *norms.gradients(norm, x, affine, None, grad, onward.total, into, pooled)[:3]
        )
