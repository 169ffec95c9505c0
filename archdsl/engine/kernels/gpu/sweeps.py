"""A batch norm's sweeps through memory, with the sum, the ReLU and any pooling done on the way.

A program keeps to a few channels, and takes every so-many-th tile of pixels. A sweep that follows
one over the same map runs from the end, where the cache still holds it.
"""

from __future__ import annotations

import triton.language as tl

from archdsl.engine.kernels.gpu.launch import Block, Map, inline, kernel, load, store, wait
from archdsl.engine.kernels.gpu.parts import (
    Norm,
    Window,
    activated,
    coefficients,
    gated,
    position,
    unpooled,
    vector,
    within,
    write_moments,
    write_sums,
)


@inline
def _share(channels: int, BC: tl.constexpr) -> tuple[Block, Block, Block]:
    """This program's channels, its first tile of pixels, and the step to its next."""
    across = tl.cdiv(channels, BC)
    c = tl.program_id(0) % across * BC + tl.arange(0, BC)
    return c, tl.program_id(0) // across, tl.num_programs(0) // across


@kernel
def measure(
    x: Map,
    sums: Block,
    pixels: int,
    channels: int,
    BM: tl.constexpr,
    BC: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Values are measured from the mean of the program's first tile."""
    wait(EARLY)
    c, part, parts = _share(channels, BC)
    rows = part * BM + tl.arange(0, BM)[:, None]
    count = tl.minimum(pixels - part * BM, BM)
    values = load(x, rows, c[None, :], rows < pixels).to(tl.float32)
    pivot = tl.sum(values, 0) / count
    distances = tl.where(rows < pixels, values - pivot[None, :], 0.0)
    squares = distances * distances
    for tile in range(part + parts, tl.cdiv(pixels, BM), parts):
        rows = tile * BM + tl.arange(0, BM)[:, None]
        values = load(x, rows, c[None, :], rows < pixels).to(tl.float32)
        distance = tl.where(rows < pixels, values - pivot[None, :], 0.0)
        distances += distance
        squares += distance * distance
        count += tl.minimum(pixels - tile * BM, BM)
    total = tl.sum(distances, 0)
    spread = tl.sum(squares, 0) - total * total / count
    write_moments(sums, part, c, channels, count.to(tl.float32), pivot + total / count, spread)


@kernel
def normalise(
    x: Map,
    norm: Norm,
    skip: "Map | None",
    out: Map,
    pixels: int,
    channels: int,
    start: int,
    TOP: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    wait(EARLY)
    c, part, parts = _share(channels, BC)
    _, scale, shift = coefficients(norm, c, channels)
    tiles = tl.cdiv(pixels, BM)
    for tile in range(part, tiles, parts):
        rows = (tiles - 1 - tile) * BM + tl.arange(0, BM)[:, None]
        y = load(x, rows, c[None, :], rows < pixels).to(tl.float32)
        y = y * scale[None, :] + shift[None, :]
        if skip is not None:
            own = c[None, :] - start // skip.V * skip.V
            y += load(skip, rows, own, (rows < pixels) & (own >= 0)).to(tl.float32)
        store(out, rows, c[None, :], rows < pixels, activated(y, TOP))


@kernel
def pool(
    x: Map,
    norm: Norm,
    out: Map,
    places: "Map | None",
    window: Window,
    pixels: int,
    channels: int,
    height: int,
    width: int,
    TOP: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`pixels` are the output's. As in torch, the first maximum counts, or else the last NaN."""
    wait(EARLY)
    SIDE: tl.constexpr = window.SIDE
    c, part, parts = _share(channels, BC)
    _, scale, shift = coefficients(norm, c, channels)
    lines = (height + 2 * window.PADDING - SIDE) // window.STRIDE + 1
    columns = (width + 2 * window.PADDING - SIDE) // window.STRIDE + 1
    tiles = tl.cdiv(pixels, BM)
    for tile in range(part, tiles, parts):
        rows = (tiles - 1 - tile) * BM + tl.arange(0, BM)[:, None]
        sample, top, left = position(rows, lines, columns)
        result = tl.full((BM, BC), 0.0 if places is None else float("-inf"), tl.float32)
        best = tl.zeros((BM, BC), tl.int32)
        for tap in tl.static_range(SIDE * SIDE):
            line = top * window.STRIDE + tap // SIDE - window.PADDING
            column = left * window.STRIDE + tap - tap // SIDE * SIDE - window.PADDING
            inside = (rows < pixels) & within(line, column, height, width)
            y = load(x, (sample * height + line) * width + column, c[None, :], inside)
            y = activated(y.to(tl.float32) * scale[None, :] + shift[None, :], TOP)
            if places is None:
                result += y * (1.0 / (SIDE * SIDE))
            else:
                y = y.to(x.base.dtype.element_ty).to(tl.float32)
                wins = inside & ((y > result) | (y != y))
                result, best = tl.where(wins, y, result), tl.where(wins, tap, best)
        store(out, rows, c[None, :], rows < pixels, result)
        if places is not None:
            store(places, rows, c[None, :], rows < pixels, best)


@inline
def _gradient(
    grad: Map,
    places: "Map | None",
    window: "Window | None",
    rows: Block,
    c: Block,
    pixels: int,
    height: int,
    width: int,
) -> Block:
    if window is None:
        found = load(grad, rows, c[None, :], rows < pixels).to(tl.float32)
    else:
        found = unpooled(grad, places, window, rows, c[None, :], rows < pixels, height, width)
    return found


@kernel
def gather(
    x: Map,
    norm: Norm,
    grad: Map,
    places: "Map | None",
    window: "Window | None",
    out: "Map | None",
    inner: "Map | None",
    sums: Block,
    pixels: int,
    channels: int,
    height: int,
    width: int,
    TOP: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Backward's first sweep. Given `out`, it writes the gradient ahead of the ReLU to `inner`."""
    wait(EARLY)
    c, part, parts = _share(channels, BC)
    mean, scale, shift = coefficients(norm, c, channels)
    first, second = tl.zeros((BM, BC), tl.float32), tl.zeros((BM, BC), tl.float32)
    for tile in range(part, tl.cdiv(pixels, BM), parts):
        rows = tile * BM + tl.arange(0, BM)[:, None]
        values = load(x, rows, c[None, :], rows < pixels).to(tl.float32)
        g = _gradient(grad, places, window, rows, c, pixels, height, width)
        if out is None:
            g = gated(g, values * scale[None, :] + shift[None, :], TOP)
        else:
            g = gated(g, load(out, rows, c[None, :], rows < pixels).to(tl.float32), TOP)
            store(inner, rows, c[None, :], rows < pixels, g)
        first += g
        second += g * (values - mean[None, :])
    write_sums(sums, part, c, channels, tl.sum(first, 0), tl.sum(second, 0))


@inline
def _dithered(values: Block, rows: Block, c: Block, kind: tl.constexpr) -> Block:
    """Rounds up or down in proportion, by a fixed pattern.

    A norm's correction is often under half a step of the gradient that it is added to. Rounding
    to the nearest would lose it at every pixel alike.
    """
    if kind != tl.float32:
        LOST: tl.constexpr = 23 - kind.fp_mantissa_width
        noise = (rows.to(tl.uint32) * 0x61C88647 + c.to(tl.uint32) * 0x3C6EF372) >> (32 - LOST)
        bits = (values.to(tl.uint32, bitcast=True) + noise) >> LOST << LOST
        values = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    return values


@kernel
def spread(
    x: Map,
    norm: Norm,
    grad: "Map | None",
    places: "Map | None",
    window: "Window | None",
    correction: "Block | None",
    total: "Map | None",
    into: Map,
    pixels: int,
    first: int,
    channels: int,
    height: int,
    width: int,
    TOP: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Backward's second sweep, over maps that hold the channels from `first` on."""
    wait(EARLY)
    c, part, parts = _share(channels - first, BC)
    mean, scale, shift = coefficients(norm, first + c, channels)
    if correction is not None:
        slope = vector(correction, first + c, channels)
        offset = vector(correction + channels, first + c, channels)
    tiles = tl.cdiv(pixels, BM)
    for tile in range(part, tiles, parts):
        rows = (tiles - 1 - tile) * BM + tl.arange(0, BM)[:, None]
        values = load(x, rows, c[None, :], rows < pixels).to(tl.float32)
        result = tl.zeros((BM, BC), tl.float32)
        if correction is not None:
            result = (values - mean[None, :]) * slope[None, :] + offset[None, :]
        if grad is not None:
            g = _gradient(grad, places, window, rows, c, pixels, height, width)
            result += gated(g, values * scale[None, :] + shift[None, :], TOP) * scale[None, :]
        if total is not None:
            result += load(total, rows, c[None, :], rows < pixels).to(tl.float32)
            result = _dithered(result, rows, c[None, :], into.base.dtype.element_ty)
        store(into, rows, c[None, :], rows < pixels, result)
