"""Checks of the Triton kernels one by one, each against its reference form in float64."""

import random
from dataclasses import replace
from math import inf

import torch
import torch.nn.functional as F

from archdsl.capture import Value
from archdsl.engine.kernels.maps import CHANNELS_LAST, CONTIGUOUS
from archdsl.engine.kernels.reference import Affine, Convolution, NormSettings, Pooling, plain_norm
from archdsl.engine.operations.fused import FusedUnit
from archdsl.engine.operations.unit import REFERENCE_NORM, Chain, Unit

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def _map(rng, device, dtype, batch, width, *sides):
    """Some channels of a wider map, whose others are NaN."""
    before, after = rng.choice([0, 0, 2, 3, 8]), rng.choice([0, -width % 8, 5])
    whole = torch.full((batch, *sides, before + width + after), torch.nan, device=device)
    part = whole.to(dtype).permute(0, 3, 1, 2)[:, before : before + width]
    return part.copy_(torch.randn(part.shape))


def _compare(got, wanted, tolerance, case):
    for place, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        error = (ours.double() - theirs).norm() / theirs.norm()
        assert error <= tolerance, (case, place, float(error))


def norm(seed, device, dtype, batch=3):
    """Seeds 0 to 3 have each kind of sum, ReLU and mode."""
    from archdsl.engine.kernels.gpu.norms import TritonNorm

    rng, form = random.Random(seed), TritonNorm(CHANNELS_LAST)
    torch.manual_seed(seed)
    kinds = [(1, 1, inf, 0), (1, 0, 6.0, 1), (0, 1, None, 0), (0, 0, inf, 1)]
    training, adds, top, accumulates = kinds[seed % 4]
    width, *sides = rng.choice([1, 7, 12, 24, 70, 136]), rng.randint(2, 13), rng.randint(2, 7)
    x, grad, total = (_map(rng, device, dtype, batch, width, *sides) for _ in range(3))
    x += 30 * (dtype is torch.float32)
    length = rng.randint(1, width) * adds
    settings = NormSettings(1e-3, bool(training), rng.randint(0, width - length), length, top)
    skip = _map(rng, device, dtype, batch, length, *sides) if adds else None
    vectors = torch.randn(2, width).to(device) * 3
    exact = Affine(*vectors.double(), *REFERENCE_NORM.moments(x.double()))
    y = plain_norm(settings._replace(top=None), x.double(), exact, skip.double() if adds else None)
    grad *= (y.abs() > 0.01) & ((y - 6).abs() > 0.1)  # So no rounding can flip a ReLU that counts.
    found = []
    for each, kind in (REFERENCE_NORM, torch.float64), (form, dtype):
        real = torch.promote_types(kind, torch.float32)
        affine = Affine(*vectors.to(real), *each.moments(x.to(kind)))
        out = each.forward(settings, x.to(kind), affine, skip.to(kind) if adds else None, False)
        into = total.to(kind) if accumulates else None
        grads = each.backward(settings, x.to(kind), affine, out, grad.to(kind), False, into)
        found.append([*affine[2:], out, *grads[: 3 + adds]])
    _compare(found[1], found[0], TOLERANCES[dtype], (seed, settings, x.shape))


LAYERS = [
    # The side or the pooling, the outputs, the ReLU, and what becomes of the input's gradient.
    (1, 20, inf, "in place"),
    (3, 6, 6.0, "added"),
    (1, 150, None, "alone"),
    (3, 30, inf, "in place"),
    (1, 40, "no norm", "added"),
    ((3, 2, 1, True), 0, inf, "alone"),
    ((2, 2, 0, False), 0, None, "in place"),
]


def unit(seed, device, dtype, batch=3, tolerance=None):
    """Seeds 0 to 6 have each kind of layer."""
    from archdsl.engine.kernels.gpu import layers, norms, tiles

    rng = random.Random(seed)
    torch.manual_seed(seed)
    side, outputs, top, onward = case = LAYERS[seed % len(LAYERS)]
    shape = batch, rng.choice([5, 12, 36, 70]), rng.randint(3, 11), rng.randint(3, 7)
    x, width = _map(rng, device, dtype, *shape), shape[1]
    settings = None if top == "no norm" else NormSettings(1e-3, True, top=top)
    gamma, beta = (torch.randn(2, width).to(device) * 3).unbind() if settings else (None, None)
    weight = bias = None
    if outputs:
        layer = Convolution(CONTIGUOUS, (1, 1), (side // 2,) * 2, (1, 1), 1)
        sizes = tiles.for_convolution(Value.of(x), outputs, side, bool(settings))
        fusion = layers.FusedConvolution(sizes, True)
        weight = torch.randn(outputs, width, side, side).to(device, dtype) / width
        bias = torch.randn(outputs).to(device, dtype)
    else:
        layer = Pooling(CONTIGUOUS, *[(n, n) for n in side[:3]], False, None if side[3] else True)
        fusion = layers.FusedPooling(*side)
    chain = Chain(CHANNELS_LAST, width + -width % 16, True) if onward == "in place" else None
    fused = FusedUnit(settings, layer, dtype, chain=chain, fusion=fusion, passes_on=True)

    def ours(x, gamma, beta, weight, bias):
        tabled = (gamma, beta, settings.eps) if settings and outputs else None
        mean, var, table = norms.summary(x.detach(), None, None, None, (1, 0, 0), tabled)
        weight = F.pad(weight, (0, 0, 0, 0, 0, -width % 8)) if outputs else None
        out, x, sums, _ = fused(x, gamma, beta, mean, var, None, weight, bias, table, None, None)
        return out, x, norms.summary(out, sums, None, None, (1, 0, 0), None)[:2]

    def reference(x, gamma, beta, weight, bias):
        # In half precision, rounding makes ties among the maxima.
        plain = replace(Unit(settings, layer, x.dtype), dtype=x.dtype if outputs else dtype)
        out = plain(x, gamma, beta, *REFERENCE_NORM.moments(x.detach()), None, weight, bias)
        return out.double(), x, REFERENCE_NORM.moments(out.detach().double())

    found, given = [], (x, gamma, beta, weight, bias)
    for function, convert in (ours, torch.Tensor.detach), (reference, torch.Tensor.double):
        leaves = [None if t is None else convert(t).requires_grad_() for t in given]
        out, passed, moments = function(*leaves)
        ends = [out] if onward == "alone" else [out, passed]
        torch.manual_seed(seed + 1)
        seeds = [torch.randn(end.shape).to(device, dtype).to(end.dtype) for end in ends]
        grads = torch.autograd.grad(ends, [t for t in leaves if t is not None], seeds)
        found.append([out.detach(), *moments, *grads])
    _compare(*found, tolerance or TOLERANCES[dtype], (seed, case, shape))


def small_corrections_are_kept(device, dtype):
    """A correction of a tenth of a step must move the mean of what it is added to."""
    from archdsl.engine.kernels.gpu import norms

    step = torch.finfo(dtype).eps
    total = torch.full((4, 16, 16, 8), 1.5, device=device, dtype=dtype).permute(0, 3, 1, 2)
    ones = torch.ones(8, device=device)
    correction = torch.stack([0 * ones, 0.1 * step * ones])
    norms.spread(total, norms.Norm(*[ones] * 4, 0.0), 0, None, correction, total, total)
    moved = (total.double().mean((0, 2, 3)) - 1.5) / step
    assert ((moved - 0.1).abs() < 0.01).all(), moved
