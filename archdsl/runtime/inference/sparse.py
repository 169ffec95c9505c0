"""Convolutions written as a matrix product between fixed sparse maps of pixels.

In channels-last memory a feature map is a matrix with one row a pixel. `embedding_bag` multiplies
a sparse matrix by such a matrix in one vectorised pass, so a table of pixel numbers and weights
does the padding, the tiling and both directions of a Winograd transform without any copy.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

# Interpolation points besides infinity, by output tile. For tiles of 4 these lose about a
# quarter as much to rounding as the textbook 0, ±1, ±2, and are as sparse.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}
_TABLES_KEPT = 64
_CPU = torch.device("cpu")

Pair = tuple[int, int]


class Table(NamedTuple):
    """A sparse matrix, by rows."""

    columns: Tensor
    row_starts: Tensor
    weights: Tensor

    def times(self, rows: Tensor) -> Tensor:
        columns, row_starts, weights = self
        return torch.embedding_bag(rows, columns, row_starts, False, 0, False, weights, True)[0]


def through(tables: list[Table], rows: Tensor) -> Tensor:
    for table in tables:
        rows = table.times(rows)
    return rows


class _Axis(NamedTuple):
    """A sparse map along one axis: what each (group, member) sums, zero weights being absent."""

    source: Tensor
    weight: Tensor


def _count(n: int) -> Tensor:
    return torch.arange(n, dtype=torch.int32, device=_CPU)


def _table(down: _Axis, across: _Axis, batch: int, sample_step: int) -> Table:
    """Both axes' maps at once, with rows in the order sample, groups, members."""
    on_rows, on_columns = (slice(None), None) * 3, (None, slice(None)) * 3
    weight = down.weight[on_rows] * across.weight[on_columns]
    present = weight != 0
    chosen = present.flatten().nonzero()[:, 0]
    columns = (down.source[on_rows] + across.source[on_columns]).flatten()[chosen]
    lengths = present.sum((-1, -2)).flatten().repeat(batch)
    return Table(
        (columns + _count(batch)[:, None] * sample_step).flatten(),
        torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int(),
        weight.flatten()[chosen].float().repeat(batch),
    )


def _windows(size: int, count: int, step: int, width: int, padding: int) -> tuple[Tensor, Tensor]:
    """The positions in `count` sliding windows, and which of them are not padding."""
    position = _count(count)[:, None, None] * step + _count(width) - padding
    return position, (position >= 0) & (position < size)


@cache
def _winograd_matrices(tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """Toom-Cook matrices with after @ ((kernel @ g) * (before @ d)) = g correlated with d."""

    def evaluation(terms: int) -> Tensor:
        finite = [[point**power for power in range(terms)] for point in _POINTS[tile]]
        at_infinity = [0.0] * (terms - 1) + [1.0]
        return torch.tensor([*finite, at_infinity], dtype=torch.float64, device=_CPU)

    before = torch.linalg.inv(evaluation(tile + 2)).T
    before = before.masked_fill(before.abs() < 1e-9, 0)
    return before, evaluation(3), evaluation(tile).T


def winograd_weights(weight: Tensor, tile: int) -> Tensor:
    """A 3x3 convolution's weights as one (out, in) matrix for each position in a tile."""
    kernel = _winograd_matrices(tile)[1]
    both = torch.kron(kernel, kernel).to(weight.dtype)
    return (both @ weight.reshape(-1, 9).T).view(-1, *weight.shape[:2])


def _kept(groups: int, group_step: int, members: int = 1, member_step: int = 0) -> _Axis:
    """The map that leaves an axis as it is."""
    index = _count(groups)[:, None, None] * group_step + _count(members)[:, None] * member_step
    return _Axis(index, torch.ones_like(index, dtype=torch.float32))


@lru_cache(_TABLES_KEPT)
def winograd_input(
    batch: int, size: Pair, tiles: Pair, padding: Pair, tile: int, two_passes: bool
) -> list[Table]:
    """Pixels to (tile, position) rows. Two passes, one for each axis, sum fewer terms than one."""
    before, span, (rows, columns) = _winograd_matrices(tile)[0], tile + 2, size

    def along(axis: int, step: int) -> _Axis:
        position, inside = _windows(size[axis], tiles[axis], tile, span, padding[axis])
        return _Axis((position * step).expand(-1, span, -1), (before * inside).float())

    if not two_passes:
        return [_table(along(0, columns), along(1, 1), batch, rows * columns)]
    band = columns * span
    return [
        _table(along(0, columns), _kept(columns, 1), batch, rows * columns),
        _table(_kept(tiles[0], band, span, 1), along(1, span), batch, tiles[0] * band),
    ]


@lru_cache(_TABLES_KEPT)
def winograd_output(
    batch: int, tiles: Pair, out: Pair, tile: int, by_position: bool, two_passes: bool
) -> list[Table]:
    """(tile, position) rows to pixels, or (position, tile) rows if `by_position`."""
    after, span, per_sample = _winograd_matrices(tile)[2], tile + 2, tiles[0] * tiles[1]
    tile_step, position_step = (1, batch * per_sample) if by_position else (span * span, 1)

    def along(axis: int, tile_step: int, position_step: int) -> _Axis:
        pixel = _count(out[axis])
        index = (pixel // tile)[:, None] * tile_step + _count(span) * position_step
        return _Axis(index[:, None], after[pixel % tile][:, None].float())

    steps_down = tiles[1] * tile_step, span * position_step
    across, sample_step = along(1, tile_step, position_step), per_sample * tile_step
    if not two_passes:
        return [_table(along(0, *steps_down), across, batch, sample_step)]
    band = out[1] * span
    return [
        _table(_kept(tiles[0], steps_down[0], span, steps_down[1]), across, batch, sample_step),
        _table(along(0, band, 1), _kept(out[1], span), batch, tiles[0] * band),
    ]


@lru_cache(_TABLES_KEPT)
def tap_table(batch: int, size: Pair, out: Pair, padding: Pair) -> Table:
    """Sums (pixel, tap) rows, each a pixel times one tap of a 3x3 kernel, into output pixels."""

    def along(axis: int, pixel_step: int, tap_step: int) -> _Axis:
        position, inside = _windows(size[axis], out[axis], 1, 3, padding[axis])
        return _Axis(position * pixel_step + _count(3) * tap_step, inside.float())

    return _table(along(0, 9 * size[1], 3), along(1, 9, 1), batch, 9 * size[0] * size[1])
