"""A convolution as a matrix product, with the norm before it applied on the way in.

It has a stride of 1 and keeps the map's size. The weight is a matrix with a row for each output
channel and tap, and zeros up to a multiple of 8 input channels.
"""

from __future__ import annotations

import triton.language as tl

from archdsl.engine.kernels.gpu.launch import Block, Map, inline, kernel, load, store, wait
from archdsl.engine.kernels.gpu.parts import (
    NO_RELU,
    RELU6,
    Norm,
    activated,
    coefficients,
    gated,
    position,
    vector,
    within,
    write_moments,
    write_sums,
)


@inline
def _looked_up(table: Block, c: Block, channels: int) -> tuple[Block, Block]:
    """The scales and the shifts, as rows."""
    padded = tl.cdiv(channels, 8) * 8
    return vector(table, c, padded)[None, :], vector(table + padded, c, padded)[None, :]


@inline
def _cleared(y: Block, shift: Block, TOP: tl.constexpr) -> Block:
    """A ReLU that also clears whatever was read past the last channel, where the scale is zero.

    Its maximum drops a NaN unless both operands are one. A NaN anywhere in a channel is in that
    channel's shift too, so it still gets through.
    """
    if TOP != NO_RELU:
        y = tl.maximum(y, shift * 0.0)
    if TOP == RELU6:
        y = tl.minimum(y, 6.0, tl.PropagateNan.ALL)
    return y


@inline
def _finish(
    total: Block,
    bias: "Block | None",
    out: Map,
    sums: "Block | None",
    tile: Block,
    top: Block,
    inside: Block,
    count: Block,
    k: Block,
    outputs: int,
) -> None:
    """Stores the `count` rows that are `inside`, and their moments."""
    if bias is not None:
        total += vector(bias, k, outputs)[None, :]
    result = total.to(out.base.dtype.element_ty)
    store(out, tl.arange(0, total.shape[0])[:, None], k[None, :], inside, result, top)
    if sums is not None:
        values, count = tl.where(inside, result.to(tl.float32), 0.0), count.to(tl.float32)
        mean = tl.sum(values, 0) * (1.0 / count)
        distance = tl.where(inside, values - mean[None, :], 0.0)
        write_moments(sums, tile, k, outputs, count, mean, tl.sum(distance * distance, 0))


@kernel
def forward(
    x: Map,
    table: "Block | None",
    weight: Map,
    bias: "Block | None",
    out: Map,
    sums: "Block | None",
    pixels: int,
    channels: int,
    outputs: int,
    TOP: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
    BK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A 1×1. `table` has the norm's scales and shifts, and the output's moments go to `sums`."""
    wait(EARLY)
    across = tl.cdiv(outputs, BK)
    tile, k = tl.program_id(0) // across, tl.program_id(0) % across * BK + tl.arange(0, BK)
    rows, count = tl.arange(0, BM)[:, None], tl.minimum(pixels - tile * BM, BM)
    total = tl.zeros((BM, BK), tl.float32)
    for step in range(tl.cdiv(channels, BC)):
        c = step * BC + tl.arange(0, BC)
        a = load(x, rows, c[None, :], rows < count, tile * BM)
        if table is not None:
            scale, shift = _looked_up(table, c, channels)
            a = _cleared(a.to(tl.float32) * scale + shift, shift, TOP).to(a.dtype)
        w = load(weight, k[None, :], c[:, None], k[None, :] < outputs, 0)
        total = tl.dot(a, w, total, input_precision="tf32")
    _finish(total, bias, out, sums, tile, tile * BM, rows < count, count, k, outputs)


@kernel
def forward_3x3(
    x: Map,
    table: Block,
    weight: Map,
    bias: "Block | None",
    out: Map,
    sums: "Block | None",
    pixels: int,
    channels: int,
    outputs: int,
    height: int,
    width: int,
    TOP: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
    BK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A line of taps shares one tile of the input, and their products are shifted at the end.

    So a tile's first and last pixels only serve their neighbours.
    """
    wait(EARLY)
    across = tl.cdiv(outputs, BK)
    tile, k = tl.program_id(0) // across, tl.program_id(0) % across * BK + tl.arange(0, BK)
    rows, top = tl.arange(0, BM)[:, None], tile * (BM - 2) - 1
    exists = (top + rows >= 0) & (top + rows < pixels)
    _, line, column = position(top + rows, height, width)
    left = tl.zeros((BM, BK), tl.float32)
    middle, right = left, left
    for step in range(3 * tl.cdiv(channels, BC)):
        down, c = step % 3 - 1, step // 3 * BC + tl.arange(0, BC)
        inside = exists & ((line + down).to(tl.uint32) < tl.cast(height, tl.uint32))
        a = load(x, rows, c[None, :], inside, top + down * width)
        scale, shift = _looked_up(table, c, channels)
        # Padding is zero after the norm.
        a = activated(a.to(tl.float32) * scale + shift * inside.to(tl.float32), TOP).to(a.dtype)
        taps, real = k[None, :] * 9, k[None, :] < outputs
        w = load(weight, taps, c[:, None], real, 3 * down + 3)
        left = tl.dot(a, w, left, input_precision="tf32")
        w = load(weight, taps, c[:, None], real, 3 * down + 4)
        middle = tl.dot(a, w, middle, input_precision="tf32")
        w = load(weight, taps, c[:, None], real, 3 * down + 5)
        right = tl.dot(a, w, right, input_precision="tf32")
    left = tl.gather(left, tl.broadcast_to(tl.maximum(rows - 1, 0), (BM, BK)), 0)
    right = tl.gather(right, tl.broadcast_to(tl.minimum(rows + 1, BM - 1), (BM, BK)), 0)
    total = middle + tl.where(column > 0, left, 0.0) + tl.where(column < width - 1, right, 0.0)
    count = tl.minimum(pixels - top - 1, BM - 2)
    _finish(total, bias, out, sums, tile, top, (rows > 0) & (rows <= count), count, k, outputs)


@inline
def _tap_and_output(
    j: Block, outputs: int, V: tl.constexpr, SIDE: tl.constexpr
) -> tuple[Block, Block]:
    """Counted in vectors, so that the compiler sees which neighbours share a tap."""
    if SIDE == 1:
        tap, k = (j >= outputs // V * V).to(tl.int32), j
    else:
        tap = ((j // V).to(tl.uint32) // tl.cast(outputs // V, tl.uint32)).to(tl.int32)
        k = (j // V - tap * (outputs // V)) * V + j % V
    return tap, k


@inline
def _reached(
    grad: Map,
    top: Block,
    rows: Block,
    count: Block,
    first: Block,
    tap: Block,
    k: Block,
    height: int,
    width: int,
    SIDE: tl.constexpr,
) -> Block:
    """The gradient of the output that each pixel reaches through each tap.

    The tile lies in its image as the one at `first` does.
    """
    inside = rows < count
    if SIDE > 1:
        _, line, column = position(first + rows, height, width)
        down, right = SIDE // 2 - tap // SIDE, SIDE // 2 - tap % SIDE
        inside &= (tap < SIDE * SIDE) & within(line + down, column + right, height, width)
        rows += down * width + right
    return load(grad, rows, k, inside, top)


@kernel
def backward(
    x: Map,
    norm: "Norm | None",
    weight: Map,
    grad: Map,
    total: "Map | None",
    into: "Map | None",
    sums: "Block | None",
    slices: "Block | None",
    pixels: int,
    channels: int,
    outputs: int,
    height: int,
    width: int,
    TOP: tl.constexpr,
    SIDE: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
    BJ: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The input's gradient goes `into` a map, and each program's share of the weight's to `slices`.

    A tile has a row for each input channel, and `j` runs over the taps and the output channels.
    Both gradients can be had at once if `BJ` covers those. With a norm, the input's gradient is
    that of the norm's output, or else it is scaled and added to `total`. Either way it lacks the
    correction for the moments, which is made from the `sums`.

    In a 3×3, a program's tiles must be whole images apart, so that they meet the padding alike.
    """
    wait(EARLY)
    TAPS: tl.constexpr = SIDE * SIDE
    across, steps = tl.cdiv(channels, BC), tl.cdiv(TAPS * outputs, BJ)
    team = across if slices is None else across * steps
    member, part = tl.program_id(0) % team, tl.program_id(0) // team
    c = member % across * BC + tl.arange(0, BC)
    if norm is not None:
        mean, scale, shift = coefficients(norm, c, channels)
    tap, k = _tap_and_output(member // across * BJ + tl.arange(0, BJ), outputs, grad.V, SIDE)
    if into is not None and slices is not None:
        w = load(weight, (k * TAPS + tap)[None, :], c[:, None], tap[None, :] < TAPS)
    first, second = tl.zeros((BC,), tl.float32), tl.zeros((BC,), tl.float32)
    grad_weight = tl.zeros((BC, BJ), tl.float32)
    rows = tl.arange(0, BM)
    for tile in tl.range(part, tl.cdiv(pixels, BM), tl.num_programs(0) // team, num_stages=DEPTH):
        top, count = tile * BM, pixels - tile * BM
        inside = rows[None, :] < count
        if norm is not None or slices is not None:
            a = load(x, rows[None, :], c[:, None], inside, top)
        if slices is None:
            g = tl.zeros((BC, BM), tl.float32)
            for step in range(steps):
                taps, ks = _tap_and_output(step * BJ + tl.arange(0, BJ), outputs, grad.V, SIDE)
                w = load(weight, (ks * TAPS + taps)[None, :], c[:, None], taps[None, :] < TAPS, 0)
                d = _reached(
                    grad,
                    top,
                    rows[None, :],
                    count,
                    part * BM,
                    taps[:, None],
                    ks[:, None],
                    height,
                    width,
                    SIDE,
                )
                g = tl.dot(w, d, g, input_precision="tf32")
        if norm is not None:
            values = a.to(tl.float32)
            y = values * scale[:, None] + shift[:, None]
            a = activated(y, TOP).to(a.dtype)
        if slices is not None:
            d = _reached(
                grad,
                top,
                rows[:, None],
                count,
                part * BM,
                tap[None, :],
                k[None, :],
                height,
                width,
                SIDE,
            )
            if into is not None:
                g = tl.dot(w, tl.trans(d), input_precision="tf32")
            grad_weight = tl.dot(a, d, grad_weight, input_precision="tf32")
        if into is not None:
            if norm is not None:
                g = gated(g, y, TOP)
                first += tl.sum(g, 1)
                second += tl.sum(g * (values - mean[:, None]), 1)
            if total is not None:
                if norm is not None:  # Channels past the last are written back as they were.
                    g = tl.where(c[:, None] < channels, g * scale[:, None], 0.0)
                g += load(total, rows[None, :], c[:, None], inside, top).to(tl.float32)
            store(into, rows[None, :], c[:, None], inside, g, top)
    if sums is not None:
        write_sums(sums, part, c, channels, first, second)
    if slices is not None:
        padded = tl.cdiv(channels, 8) * 8
        row = part.to(tl.int64) * (TAPS * outputs) + k * TAPS + tap
        grad_weight = tl.where(c[:, None] < channels, grad_weight, 0.0)
        wanted = (tap[None, :] < TAPS) & (c[:, None] < padded)
        tl.store(slices + row[None, :] * padded + c[:, None], grad_weight, wanted)
