"""What the kernels share: a norm's arithmetic, a pooling's windows and a program's tiles."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import triton.language as tl

from archdsl.engine.kernels.gpu.launch import Block, Map, inline, load
from archdsl.engine.kernels.reference import Affine, NormSettings

NO_RELU, RELU, RELU6 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(6)


class Norm(NamedTuple):
    gamma: Block
    beta: Block
    mean: Block
    var: Block
    eps: float


def norm_of(settings: NormSettings, affine: Affine) -> Norm:
    return Norm(*affine, float(settings.eps))


def relu_of(settings: NormSettings | None) -> int:
    top = settings.top if settings else None
    return int((NO_RELU if top is None else RELU if top == inf else RELU6).value)


@inline
def vector(values: Block, c: Block, channels: int) -> Block:
    return tl.load(values + c, c < channels, 0.0).to(tl.float32)


@inline
def line(gamma: Block, beta: Block, mean: Block, var: Block, eps: float) -> tuple[Block, Block]:
    """The norm as `x * scale + shift`."""
    scale = gamma * tl.rsqrt(var + eps)
    return scale, beta - mean * scale


@inline
def coefficients(norm: Norm, c: Block, channels: int) -> tuple[Block, Block, Block]:
    """The mean, the scale and the shift. All are zero past the last channel."""
    mean, var = vector(norm.mean, c, channels), tl.load(norm.var + c, c < channels, 1.0)
    gamma, beta = vector(norm.gamma, c, channels), vector(norm.beta, c, channels)
    scale, shift = line(gamma, beta, mean, var.to(tl.float32), norm.eps)
    return mean, scale, shift


@inline
def activated(y: Block, TOP: tl.constexpr) -> Block:
    if TOP != NO_RELU:
        y = tl.maximum(y, 0.0, tl.PropagateNan.ALL)
    if TOP == RELU6:
        y = tl.minimum(y, 6.0, tl.PropagateNan.ALL)
    return y


@inline
def gated(grad: Block, y: Block, TOP: tl.constexpr) -> Block:
    """The gradient ahead of the ReLU. As in torch, it passes where `y` is NaN."""
    if TOP != NO_RELU:
        grad = tl.where(y <= 0.0, 0.0, grad)
    if TOP == RELU6:
        grad = tl.where(y >= 6.0, 0.0, grad)
    return grad


@inline
def position(rows: Block, height: int, width: int) -> tuple[Block, Block, Block]:
    """The sample, the line and the column of each pixel."""
    lines = (rows.to(tl.uint32) // tl.cast(width, tl.uint32)).to(tl.int32)
    samples = (lines.to(tl.uint32) // tl.cast(height, tl.uint32)).to(tl.int32)
    return samples, lines - samples * height, rows - lines * width


@inline
def within(line: Block, column: Block, height: int, width: int) -> Block:
    """Read without its sign, a negative number is too large."""
    in_height = line.to(tl.uint32) < tl.cast(height, tl.uint32)
    return in_height & (column.to(tl.uint32) < tl.cast(width, tl.uint32))


@inline
def write_moments(
    sums: Block, part: Block, c: Block, channels: int, count: Block, mean: Block, squares: Block
) -> None:
    """One row of the means, the sums of squared distances from them, and the number of pixels."""
    row = sums + part.to(tl.int64) * (2 * channels + 1)
    tl.store(row + c, mean, c < channels)
    tl.store(row + channels + c, squares, c < channels)
    tl.store(row + 2 * channels + c, count, c == 0)


@inline
def write_sums(
    sums: Block, part: Block, c: Block, channels: int, first: Block, second: Block
) -> None:
    """One row of the sums of a gradient, and of its products with the centred input."""
    row = sums + part.to(tl.int64) * (2 * channels)
    tl.store(row + c, first, c < channels)
    tl.store(row + channels + c, second, c < channels)


class Window(NamedTuple):
    """A square pooling. For a maximum, `places` says which of its window's pixels each one is."""

    SIDE: tl.constexpr
    STRIDE: tl.constexpr
    PADDING: tl.constexpr


@inline
def unpooled(
    grad: Map,
    places: "Map | None",
    window: Window,
    rows: Block,
    c: Block,
    inside: Block,
    height: int,
    width: int,
) -> Block:
    """The gradient of a pooling's input, from the windows that each pixel lies in."""
    SIDE: tl.constexpr = window.SIDE
    STRIDE: tl.constexpr = window.STRIDE
    lines = (height + 2 * window.PADDING - SIDE) // STRIDE + 1
    columns = (width + 2 * window.PADDING - SIDE) // STRIDE + 1
    sample, line, column = position(rows, height, width)
    line, column = line + window.PADDING, column + window.PADDING
    total = tl.zeros((rows.shape[0], c.shape[1]), tl.float32)
    for i in tl.static_range((SIDE + STRIDE - 1) // STRIDE):
        for j in tl.static_range((SIDE + STRIDE - 1) // STRIDE):
            down, across = line % STRIDE + i * STRIDE, column % STRIDE + j * STRIDE
            y, x = line // STRIDE - i, column // STRIDE - j
            covers = inside & (down < SIDE) & (across < SIDE) & within(y, x, lines, columns)
            source = (sample * lines + y) * columns + x
            share = load(grad, source, c, covers).to(tl.float32)
            if places is None:
                total += share * (1.0 / (SIDE * SIDE))
            else:
                is_top = load(places, source, c, covers) == down * SIDE + across
                total += tl.where(is_top, share, 0.0)
    return total
