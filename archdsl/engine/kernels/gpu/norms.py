"""A batch norm on CUDA, as a form of the engine's norm."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from archdsl.engine.kernels.gpu import sums, sweeps, tiles
from archdsl.engine.kernels.gpu.launch import Map, ceiling, launch, matrix, pixels_of
from archdsl.engine.kernels.gpu.parts import Norm, Window, norm_of, relu_of
from archdsl.engine.kernels.maps import as_rows, new_map
from archdsl.engine.kernels.reference import Affine, NormForm, NormGrads, NormSettings, Pair


class Sweep:
    """The launch of a kernel that has a tile for each few pixels and channels of `x`."""

    def __init__(self, function: Any, x: Tensor, pools: bool = False) -> None:
        self._function, self._device = function, x.device
        self._tiles = tiles.for_sweep(function.fn.__name__, x.shape[1], pools)
        self._team = ceiling(x.shape[1], self._tiles.channels)
        self.parts = self._tiles.parts(pixels_of(x), self._team, x.device)

    def __call__(self, *args: object) -> None:
        sizes, programs = self._tiles, self.parts * self._team
        args = *args, sizes.pixels, sizes.channels
        launch(self._function, self._device, programs, *args, warps=sizes.warps)


class Pooled(NamedTuple):
    """The pooling that a gradient has yet to pass through."""

    places: Tensor | None
    window: Window


def partial_moments(x: Tensor) -> Tensor:
    sweep = Sweep(sweeps.measure, x)
    partial = x.new_empty(sweep.parts, 2 * x.shape[1] + 1, dtype=torch.float32)
    sweep(matrix(x), partial, pixels_of(x), x.shape[1])
    return partial


def summary(
    x: Tensor,
    partial: Tensor | None,
    known: Pair | None,
    running: Pair | None,
    shares: tuple[float, float, float],
    norm: Any,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`x` is read only if its maker has left no `partial` sums."""
    if partial is None:
        partial = partial_moments(x[:, len(known[0]) :] if known else x)
    return sums.summarise(partial, known, running, shares, norm)


def places_of(places: Tensor | None, x: Tensor) -> Map | None:
    """The places of a map's maxima, in vectors no longer than the map's own."""
    return None if places is None else matrix(places, start=16 // x.itemsize)


def _source(grad: Tensor | None, pooled: Pooled | None) -> tuple[object, ...]:
    places, window = pooled or (None, None)
    if grad is None:
        return None, None, None
    return matrix(grad), places_of(places, grad), window


def spread(
    x: Tensor,
    norm: Norm,
    top: int,
    grad: Tensor | None,
    correction: Tensor | None,
    total: Tensor | None,
    into: Tensor,
    first: int = 0,
    pooled: Pooled | None = None,
) -> None:
    """Writes the gradient of `x`, plus any `total`. The maps hold the channels from `first` on."""
    Sweep(sweeps.spread, x, pooled is not None)(
        *(matrix(x), norm, *_source(grad, pooled), correction),
        *(None if total is None else matrix(total), matrix(into)),
        *(pixels_of(x), first, first + x.shape[1], *x.shape[2:], top),
    )


def gradients(
    settings: NormSettings,
    x: Tensor,
    affine: Affine,
    out: Tensor | None,
    grad: Tensor,
    total: Tensor | None,
    into: Tensor | None,
    pooled: Pooled | None = None,
) -> NormGrads:
    """`into` may be `grad` or `total`."""
    x, grad, norm, top = as_rows(x), as_rows(grad), norm_of(settings, affine), relu_of(settings)
    # Otherwise the ReLU's slope is found from `x`, which is read anyway.
    gates = settings.top is not None and (settings.adds or not settings.training)
    inner, gate = grad, (None, None)
    if gates and out is not None:
        inner = new_map(x, x.shape)
        gate = matrix(out), matrix(inner)  # type: ignore[assignment]
    sweep = Sweep(sweeps.gather, x, pooled is not None)
    job = sums.norm_sums(x.new_empty(sweep.parts, 2 * x.shape[1], dtype=torch.float32), norm)
    sizes = pixels_of(x), x.shape[1], *x.shape[2:]
    sweep(matrix(x), norm, *_source(grad, pooled), *gate, job.sums, *sizes, top)
    sums.conclude(job, pixels_of(x))
    into = new_map(x, x.shape) if into is None else into
    correction = job.correction if settings.training else None
    spread(x, norm, top * (inner is grad), inner, correction, total, into, pooled=pooled)
    return NormGrads(into, job.grad_gamma, job.grad_beta, inner)


class TritonNorm(NormForm):
    reads_output = False

    def moments(self, x: Tensor) -> Pair:
        return self.measure(x, None, None, (1, 0, 0))

    def measure(
        self,
        x: Tensor,
        known: Pair | None,
        running: Pair | None,
        shares: tuple[float, float, float],
    ) -> Pair:
        return summary(x, None, known, running, shares, None)[:2]

    def forward(
        self, norm: NormSettings, x: Tensor, affine: Affine, skip: Tensor | None, spent: bool
    ) -> Tensor:
        x = as_rows(x)
        out = x if spent else new_map(x, x.shape)
        added = None if skip is None else matrix(skip, start=norm.start)
        maps = matrix(x), norm_of(norm, affine), added, matrix(out)
        Sweep(sweeps.normalise, x)(*maps, pixels_of(x), x.shape[1], norm.start, relu_of(norm))
        return out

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
        grad = as_rows(grad)
        into = grad if total is None and spent and not norm.adds else total
        return gradients(norm, x, affine, out, grad, total, into)

    def backward_plus(
        self, norm: NormSettings, x: Tensor, affine: Affine, grad: Tensor, other: Tensor
    ) -> NormGrads:
        grad = as_rows(grad)
        return gradients(norm, x, affine, None, grad, other, grad)
