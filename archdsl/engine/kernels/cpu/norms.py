"""A batch norm's passes on the CPU, with the sum and the ReLU after it done in the same sweep.

Sums are kept in float64, and the mean is subtracted before anything is scaled, so the error grows
neither with the size of a map nor with its offset.
"""

from __future__ import annotations

from math import inf

import torch
from torch import Tensor

from archdsl.engine.kernels.cpu.builder import Array, Builder, Lanes, Sum, Vector
from archdsl.engine.kernels.cpu.launch import ELEMENTS, launch
from archdsl.engine.kernels.maps import CHANNELS_LAST, as_rows, new_map
from archdsl.engine.kernels.reference import Affine, NormForm, NormGrads, NormSettings, Pair

_CENTRE, _SCALE, _SHIFT, _SLOPE, _OFFSET = range(5)


class GeneratedNorm(NormForm):
    reads_output = False

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = x.new_empty(x.shape[1], dtype=torch.float64)
        var = torch.empty_like(mean)
        launch(_moments, None, as_rows(x), mean, var)
        return mean, var

    def track(self, moments: Pair, running: Pair, shares: tuple[float, float, float]) -> None:
        if all(kept.dtype in ELEMENTS for kept in running):
            launch(_track, None, *moments, *running, *shares)
        else:
            super().track(moments, running, shares)

    def forward(
        self, norm: NormSettings, x: Tensor, affine: Affine, skip: Tensor | None, spent: bool
    ) -> Tensor:
        x = as_rows(x)
        out = x if spent else new_map(x, x.shape)
        added = None if skip is None else as_rows(skip), norm.start, norm.length
        launch(_forward, norm.top, x, out, *affine, norm.eps, *added)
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
        x, given, grad = as_rows(x), grad, as_rows(grad)
        spent = spent or grad.data_ptr() != given.data_ptr()
        # Otherwise the ReLU's slope is found from `x`, which is read anyway.
        gates = norm.top is not None and (norm.adds or not norm.training)
        inner = (grad if spent else new_map(x, x.shape)) if gates and norm.adds else None
        reuses = spent and not norm.adds and grad.is_contiguous(memory_format=CHANNELS_LAST)
        into = total if total is not None else grad if reuses else new_map(x, x.shape)
        grad_gamma, grad_beta = map(torch.empty_like, affine[:2])
        options = norm.top, norm.training, total is not None
        gate = (as_rows(out), inner) if gates and out is not None else (None, None)
        launch(_backward, options, x, grad, into, *gate, *affine, norm.eps, grad_gamma, grad_beta)
        return NormGrads(into, grad_gamma, grad_beta, grad if inner is None else inner)


def _add_up(k: Builder, lanes: Lanes) -> tuple[Vector, Vector]:
    """The two sums of all the parts, always in the same order."""
    sums = Sum(k, "double"), Sum(k, "double")
    with k.loop("0", "%parts") as part:
        for index, running in enumerate(sums):
            running.add(k.partial(part, index)[lanes])
    return sums[0].total, sums[1].total


def _carry(k: Builder, part: str, lanes: Lanes, *sums: Sum) -> None:
    for index, running in enumerate(sums):
        partial = k.partial(part, index)
        partial[lanes] = partial[lanes] + running.total.to("double")


def _moments(k: Builder, _: None, x: Array, mean: Array, var: Array) -> None:
    """One sweep, in which values are measured from the first pixel's."""
    with k.parallel() as (part, top, bottom):
        for lanes in k.channels():
            pivot, sums, squares = x[lanes].to("double"), Sum(k, "double"), Sum(k, "double")
            with k.loop(top, bottom) as row:
                distance = x.row(row)[lanes].to("double") - pivot
                sums.add(distance)
                squares.add(distance, distance)
            _carry(k, part, lanes, sums, squares)
    for lanes in k.channels():
        first, second = (total / k.row_count() for total in _add_up(k, lanes))
        spread = second - first * first
        mean[lanes] = x[lanes].to("double") + first
        var[lanes] = spread.unless(spread, "le", 0, to=0)


def _track(
    k: Builder, _: None, mean: Array, var: Array, kept_mean: Array, kept_var: Array, *shares: str
) -> None:
    for lanes in k.channels():
        for kept, new, share in zip((kept_mean, kept_var), (mean, var), shares[1:], strict=True):
            old = kept[lanes].to("double") * k.broadcast(shares[0])
            kept[lanes] = new[lanes].to("double").times_plus(k.broadcast(share), old)


def _prepare(
    k: Builder, x: Array, gamma: Array, beta: Array, mean: Array, var: Array, eps: str
) -> None:
    """Writes the norm as (x - centre) * scale + shift, where centre is the rounded mean."""
    for lanes in k.channels():
        scale = gamma[lanes].to("double") / (var[lanes].to("double") + k.broadcast(eps)).sqrt()
        k.shared(_CENTRE, x.real)[lanes] = mean[lanes]
        k.shared(_SCALE, x.real)[lanes] = scale
        k.shared(_SHIFT, x.real)[lanes] = (
            beta[lanes].to("double") - _lost(k, x, mean, lanes) * scale
        )


def _lost(k: Builder, x: Array, mean: Array, lanes: Lanes) -> Vector:
    """What rounding took from the mean."""
    return mean[lanes].to("double") - mean[lanes].to(x.real).to("double")


def _constants(k: Builder, x: Array, lanes: Lanes, *slots: int) -> list[Vector]:
    return [k.shared(slot, x.real)[lanes] for slot in slots]


def _forward(
    k: Builder,
    top: float | None,
    x: Array,
    out: Array,
    gamma: Array,
    beta: Array,
    mean: Array,
    var: Array,
    eps: str,
    skip: Array | None,
    start: str,
    length: str,
) -> None:
    _prepare(k, x, gamma, beta, mean, var, eps)
    with k.parallel() as (_, first, last):
        ranges: list[tuple[str, str, Array | None]] = [("0", "%channels", None)]
        if skip:
            stop = k.whole("add", start, length)
            ranges = [("0", start, None), (start, stop, skip), (stop, "%channels", None)]
        for low, high, added in ranges:
            for lanes in k.channels(low, high):
                centre, scale, shift = _constants(k, x, lanes, _CENTRE, _SCALE, _SHIFT)
                with k.loop(first, last) as row:
                    y = (x.row(row)[lanes] - centre).times_plus(scale, shift)
                    if added:
                        y = y + added.row(row, starts_at=start)[lanes]
                    if top is not None:
                        y = y.unless(y, "le", 0, to=0)
                        y = y if top == inf else y.unless(y, "ge", top, to=top)
                    out.row(row)[lanes] = y


def _backward(
    k: Builder,
    options: tuple[float | None, bool, bool],
    x: Array,
    grad: Array,
    into: Array,
    out: Array | None,
    inner: Array | None,
    gamma: Array,
    beta: Array,
    mean: Array,
    var: Array,
    eps: str,
    grad_gamma: Array,
    grad_beta: Array,
) -> None:
    """Two sweeps: the sums that the parameters' gradients are, and then the input's gradient."""
    top, training, accumulates = options

    def gated(g: Vector, y: Vector) -> Vector:
        if top is None:
            return g
        g = g.unless(y, "le", 0, to=0)
        return g if top == inf else g.unless(x.rounded(y), "ge", top, to=0)

    _prepare(k, x, gamma, beta, mean, var, eps)
    with k.parallel() as (part, first, last):
        for lanes in k.channels():
            centre, scale, shift = _constants(k, x, lanes, _CENTRE, _SCALE, _SHIFT)
            sums, products = Sum(k, x.real), Sum(k, x.real)
            with k.loop(first, last) as row:
                distance = x.row(row)[lanes] - centre
                y = out.row(row)[lanes] if out else distance.times_plus(scale, shift)
                g = gated(grad.row(row)[lanes], y)
                if inner:
                    inner.row(row)[lanes] = g
                sums.add(g)
                products.add(g, distance)
            _carry(k, part, lanes, sums, products)
    for lanes in k.channels():
        total, product = _add_up(k, lanes)
        lost, spread = _lost(k, x, mean, lanes), var[lanes].to("double") + k.broadcast(eps)
        product = product - lost * total
        grad_gamma[lanes], grad_beta[lanes] = product / spread.sqrt(), total
        share = gamma[lanes].to("double") / spread.sqrt() / k.row_count() * -1
        slope = share * product / spread
        k.shared(_SLOPE, x.real)[lanes] = slope
        k.shared(_OFFSET, x.real)[lanes] = share * total - slope * lost
    with k.parallel() as (_, first, last):
        for lanes in k.channels():
            centre, scale, shift, slope, offset = _constants(k, x, lanes, *range(5))
            with k.loop(first, last) as row:
                distance = x.row(row)[lanes] - centre
                if inner:
                    g = inner.row(row)[lanes]
                else:
                    y = out.row(row)[lanes] if out else distance.times_plus(scale, shift)
                    g = gated(grad.row(row)[lanes], y)
                g = (
                    g.times_plus(scale, distance.times_plus(slope, offset))
                    if training
                    else g * scale
                )
                into.row(row)[lanes] = g + into.row(row)[lanes] if accumulates else g
