"""The small kernels that add up what the programs of a large one have each summed."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from archdsl.engine.kernels.gpu.launch import Block, ceiling, inline, kernel, launch, wait
from archdsl.engine.kernels.gpu.parts import Norm, line, vector
from archdsl.engine.kernels.reference import Pair

_PARTS, _CHANNELS = tl.constexpr(512), tl.constexpr(4)
"""A program's tile of a norm's sums."""
_SLICES, _WEIGHTS = tl.constexpr(32), tl.constexpr(128)
"""And its tile of a weight's gradients."""


class Running(NamedTuple):
    """The running statistics, and the shares of the old and the new that they are made of."""

    mean: Block
    var: Block
    kept: float
    of_mean: float
    of_var: float


class Table(NamedTuple):
    """A norm, and where its scales and shifts go. Zeros fill both up to a multiple of 8."""

    gamma: Block
    beta: Block
    eps: float
    out: Block


@kernel
def _summarise(
    sums: Block,
    known: "tuple[Block, Block]",
    means: Block,
    variances: Block,
    running: Running,
    table: Table,
    parts: int,
    first: int,
    channels: int,
    tracked: int,
    tabled: int,
    EARLY: tl.constexpr,
) -> None:
    """The parts' means are measured from the first one's, so an offset costs no digits.

    The norm's own vectors have only `tracked` and `tabled` channels, as a map may be wider.
    """
    wait(EARLY)
    start = tl.program_id(0) * _CHANNELS
    c, fresh = start + tl.arange(0, _CHANNELS), channels - first
    is_fresh = (c >= first) & (c < channels)
    pivot = tl.load(sums + c - first, is_fresh, 0.0)
    counts = tl.zeros((_PARTS, 1), tl.float32)
    distances = tl.zeros((_PARTS, _CHANNELS), tl.float32)
    squares = tl.zeros((_PARTS, _CHANNELS), tl.float32)
    for top in range(0, tl.where(start + _CHANNELS > first, parts, 0), _PARTS):
        part = top + tl.arange(0, _PARTS)[:, None]
        row, inside = sums + part.to(tl.int64) * (2 * fresh + 1), (part < parts) & is_fresh[None, :]
        count = tl.load(row + 2 * fresh, part < parts, 0.0)
        distance = tl.load(row + (c - first)[None, :], inside, 0.0) - pivot[None, :]
        weighted = count * distance
        counts += count
        distances += weighted
        squares += tl.load(row + (fresh + c - first)[None, :], inside, 0.0) + weighted * distance
    pixels = tl.maximum(tl.sum(counts), 1.0)
    distance = tl.sum(distances, 0) / pixels
    mean, var = pivot + distance, tl.sum(squares, 0) / pixels - distance * distance
    var = tl.where(var < 0.0, 0.0, var)
    mean = tl.where(c < first, vector(known[0], c, first), mean)
    var = tl.where(c < first, vector(known[1], c, first), var)
    tl.store(means + c, mean, c < channels)
    tl.store(variances + c, var, c < channels)
    old_mean, old_var = vector(running.mean, c, tracked), vector(running.var, c, tracked)
    gamma, beta = vector(table.gamma, c, tabled), vector(table.beta, c, tabled)
    tl.debug_barrier()  # Every warp has a copy of these few values, and one stores them.
    tl.store(running.mean + c, old_mean * running.kept + mean * running.of_mean, c < tracked)
    tl.store(running.var + c, old_var * running.kept + var * running.of_var, c < tracked)
    if tabled > 0:
        scale, shift = line(gamma, beta, mean, tl.where(c < channels, var, 1.0), table.eps)
        padded = tl.cdiv(channels, 8) * 8
        tl.store(table.out + c, scale, c < padded)
        tl.store(table.out + padded + c, shift, c < padded)


def summarise(
    sums: Tensor,
    known: Pair | None,
    running: Pair | None,
    shares: tuple[float, float, float],
    norm: tuple[Tensor, Tensor, float] | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The means, the variances and, given a norm's gamma, beta and eps, its scales and shifts.

    `sums` are of the channels that follow the `known` ones.
    """
    first = len(known[0]) if known else 0
    channels = first + sums.shape[1] // 2
    mean, var = sums.new_empty(channels), sums.new_empty(channels)
    width = channels + -channels % 8
    table = sums.new_empty(2, width) if norm else None
    # What is not there has no channels, so one variant of the kernel does for all.
    absent = mean, var
    launch(
        _summarise,
        sums.device,
        ceiling(width, _CHANNELS.value),
        *(sums, known or absent, mean, var, Running(*(running or absent), *map(float, shares))),
        Table(norm[0], norm[1], float(norm[2]), table) if norm else Table(*absent, 0.0, mean),
        *(len(sums), first, channels, *[len(each[0]) if each else 0 for each in (running, norm)]),
    )
    return mean, var, table


class NormSums(NamedTuple):
    """What a norm's gradients are made from, and where they go."""

    sums: Block
    norm: Norm
    grad_gamma: Block
    grad_beta: Block
    correction: Block
    """The gradient that reaches `x` through its moments is `[0] * (x - mean) + [1]`."""


@inline
def _settle_norm(
    job: NormSums, debt: Block, parts: int, channels: int, owed: int, pixels: int
) -> None:
    c = tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS)
    first = tl.zeros((_PARTS, _CHANNELS), tl.float32)
    second = tl.zeros((_PARTS, _CHANNELS), tl.float32)
    for top in range(0, parts, _PARTS):
        part = top + tl.arange(0, _PARTS)[:, None]
        places = job.sums + part.to(tl.int64) * (2 * channels) + c[None, :]
        inside = (part < parts) & (c[None, :] < channels)
        first += tl.load(places, inside, 0.0)
        second += tl.load(places + channels, inside, 0.0)
    var = tl.load(job.norm.var + c, c < channels, 1.0).to(tl.float32)
    invstd = tl.rsqrt(var + job.norm.eps)
    grad_beta, grad_gamma = tl.sum(first, 0), tl.sum(second, 0) * invstd
    tl.store(job.grad_gamma + c, grad_gamma, c < channels)
    tl.store(job.grad_beta + c, grad_beta, c < channels)
    share = -vector(job.norm.gamma, c, channels) * invstd / pixels
    slope, offset = share * invstd * grad_gamma, share * grad_beta
    slope += vector(debt, c, owed)
    offset += vector(debt + owed, c, owed)
    tl.store(job.correction + c, slope, c < channels)
    tl.store(job.correction + channels + c, offset, c < channels)


@inline
def _add_slices(slices: Block, out: Block, program: Block, count: int, size: int) -> None:
    """`size` is a multiple of 8."""
    size = size // 8 * 8
    places = program * _WEIGHTS + tl.arange(0, _WEIGHTS)
    total = tl.zeros((_SLICES, _WEIGHTS), tl.float32)
    for top in range(0, count, _SLICES):
        row = top + tl.arange(0, _SLICES)[:, None]
        inside = (row < count) & (places[None, :] < size)
        total += tl.load(slices + row.to(tl.int64) * size + places[None, :], inside, 0.0)
    tl.store(out + places, tl.sum(total, 0), places < size)


@kernel
def _conclude(
    job: "NormSums | None",
    debt: Block,
    weight: "tuple[Block, Block] | None",
    parts: int,
    channels: int,
    owed: int,
    pixels: int,
    slices: int,
    size: int,
    EARLY: tl.constexpr,
) -> None:
    wait(EARLY)
    program = tl.program_id(0) - tl.cdiv(channels, _CHANNELS)
    if program < 0:
        if job is not None:
            _settle_norm(job, debt, parts, channels, owed, pixels)
    elif weight is not None:
        _add_slices(weight[0], weight[1], program, slices, size)


def norm_sums(sums: Tensor, norm: Norm) -> NormSums:
    grads = torch.empty_like(norm.gamma), torch.empty_like(norm.beta)
    return NormSums(sums, norm, *grads, sums.new_empty(2, len(norm.gamma)))


def conclude(
    job: NormSums | None, pixels: int, debt: Tensor | None = None, weight: Pair | None = None
) -> None:
    """Fills in a norm's gradients, and adds up the slices of a weight's, in one launch.

    `debt` is a correction that later norms of the same channels have left to this one.
    """
    parts, channels = (len(job.sums), len(job.grad_gamma)) if job else (0, 0)
    slices, size = (len(weight[0]), weight[1].numel()) if weight else (0, 0)
    summed = job or weight
    assert summed
    first = summed[0]
    debt, owed = (first, 0) if debt is None else (debt, debt.shape[1])
    programs = ceiling(channels, _CHANNELS.value) + ceiling(size, _WEIGHTS.value)
    sizes = parts, channels, owed, pixels, slices, size
    launch(_conclude, first.device, programs, job, debt, weight, *sizes)
