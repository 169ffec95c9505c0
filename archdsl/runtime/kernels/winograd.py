"""Winograd's F(4×4, 3×3): a 3×3 convolution with a quarter of the multiplications.

A map is cut into 4×4 tiles, each tile is evaluated at 6×6 points, and each point is one
matrix product over the channels. The transforms between pixels and points are sparse
matrices, applied by `embedding_bag`, which gathers, weighs and sums rows in one pass
and so needs no padded copy.
"""

import torch
from torch import Tensor

from archdsl.runtime.kernels.memory import _workspace

# Evaluation at 0, ±3/4, ±3/2 and infinity, which rounds less than the usual ±1, ±2.
_NEAR = 0.75
_FAR = 1.5
_PAIRS = (_NEAR, _FAR), (-_NEAR, _FAR), (_FAR, _NEAR), (-_FAR, _NEAR)
_WINDOW_TO_POINTS = [
    [(_NEAR * _FAR) ** 2, 0, -(_NEAR**2 + _FAR**2), 0, 1, 0],
    *([0, -p * q**2, -(q**2), p, 1, 0] for p, q in _PAIRS),
    [0, (_NEAR * _FAR) ** 2, 0, -(_NEAR**2 + _FAR**2), 0, 1],
]
_TILE_TO_POINTS = [[1, 0, 0, 0], *([1, p, p**2, p**3] for p, _ in _PAIRS), [0, 0, 0, 1]]
_TAP_TO_POINTS: list[list[float]] = [
    [(_NEAR * _FAR) ** -2, 0, 0],
    *([p**k / (2 * p**2 * (p**2 - q**2)) for k in range(3)] for p, q in _PAIRS),
    [0, 0, 1],
]


def _transform_table(
    kind: str, outer: int, inner: int, length: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The sparse matrix between rows [outer, inner, length] and rows [outer, 6, inner,
    tiles].

    "windows" and "tiles" lead to the points, from 6 overlapping or 4 disjoint pixels at
    a time; "pixels" leads back. Returns the columns, row offsets and values.
    """
    with torch.device("cpu"):
        matrix = torch.tensor(
            _WINDOW_TO_POINTS if kind == "windows" else _TILE_TO_POINTS, dtype=dtype
        )
        tiles = (length + 3) // 4
        if kind == "pixels":
            pixel = torch.arange(length)
            points = torch.arange(outer * 6 * inner * tiles).view(
                outer, 6, inner, tiles
            )
            columns, values = (
                points.permute(0, 2, 3, 1)[:, :, pixel // 4],
                matrix.T[pixel % 4],
            )
        else:
            pixel = 4 * torch.arange(tiles)[:, None] + torch.arange(matrix.shape[1])
            pixel -= int(kind == "windows")
            columns = (
                length * torch.arange(outer * inner).view(outer, 1, inner, 1, 1) + pixel
            )
            values = matrix[:, None, None] * ((pixel >= 0) & (pixel < length))
        columns, values = torch.broadcast_tensors(columns, values)
        used = values != 0
        counts = used.sum(-1).flatten()
        offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        return columns[used].int(), offsets.int(), values[used]


def _transform(
    kind: str, x: Tensor, outer: int, inner: int, length: int, row: int
) -> Tensor:
    """Applies a transform along one axis of `x`, whose memory is read as rows of
    `row` values."""
    tables = _workspace().tables
    key = kind, outer, inner, length, x.dtype
    table = tables.get(key)
    if table is None:
        if sum(old[0].numel() for old in list(tables.values())) > 1 << 24:
            tables.clear()
        table = tables[key] = _transform_table(*key)
    columns, offsets, values = table
    return torch.embedding_bag(
        x.view(-1, row), columns, offsets, False, 0, False, values, True
    )[0]


def _to_points(kind: str, x: Tensor) -> Tensor:
    """A channels-last map as [36, tiles, channels]."""
    batch, channels, height, width = x.shape
    x = _transform(
        kind, x.detach().permute(0, 2, 3, 1), 1, batch, height, width * channels
    )
    x = _transform(kind, x, 6, x.shape[0] // 6, width, channels)
    return x.view(36, -1, channels)


def _to_pixels(points: Tensor, batch: int, height: int, width: int) -> Tensor:
    """[36, tiles, channels] as a channels-last map."""
    channels = points.shape[2]
    x = _transform("pixels", points, 6, batch * ((height + 3) // 4), width, channels)
    x = _transform("pixels", x, 1, batch, height, width * channels)
    return x.view(batch, height, width, channels).permute(0, 3, 1, 2)


def _kernel_transform(like: Tensor, flipped: bool) -> Tensor:
    """The [36, 9] matrix from the taps of a kernel, or of its mirror image, to the
    points."""
    matrix = like.new_tensor([row[::-1] if flipped else row for row in _TAP_TO_POINTS])
    return (matrix[:, None, :, None] * matrix[:, None]).view(36, 9)
