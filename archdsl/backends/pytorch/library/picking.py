"""Picks values along one axis."""

import torch


@torch.fx.wrap
def slice_along(
    x: torch.Tensor, dim: int, start: int, stop: int, stride: int = 1, groups: int = 1
) -> torch.Tensor:
    """Slices each of `groups` equal parts of an axis. A `stop` of 0 is the end."""
    parts = torch.unflatten(x, dim, (groups, -1)).movedim(dim + 1, -1)
    parts = parts[..., start : stop if stop != 0 else parts.shape[-1] : stride]
    return parts.movedim(-1, dim + 1).flatten(dim, dim + 1)


@torch.fx.wrap
def take_along(x: torch.Tensor, dim: int, places: list[float]) -> torch.Tensor:
    return x.index_select(dim, torch.tensor([int(n) for n in places], device=x.device))


@torch.fx.wrap
def spread_by_offset(
    table: torch.Tensor,
    sides: list[int],
    unsigned: bool = False,
    stride: int = 1,
    class_token: bool = False,
) -> torch.Tensor:
    """For each query and key, the entry of their offset in the table's last axis."""
    index = torch.zeros(1, 1, dtype=torch.long, device=table.device)
    for side in sides:
        keys = torch.arange(side, device=table.device)
        offsets = keys[::stride, None] - keys
        offsets = offsets.abs() if unsigned else offsets + side - 1
        count = side if unsigned else 2 * side - 1
        index = index[:, None, :, None] * count + offsets[:, None]
        index = index.flatten(2).flatten(0, 1)
    if class_token:
        last = table.shape[-1] - 1
        index = torch.cat([torch.full_like(index[:1], last - 2), index])
        column = torch.full_like(index[1:, :1], last - 1)
        index = torch.cat([torch.cat([column[:1] + 1, column]), index], dim=1)
    return table[..., index]
