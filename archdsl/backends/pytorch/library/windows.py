"""Windows and patches of a grid of tokens, which is batch × sides × channels."""

import torch
import torch.nn.functional as F


def cut_into_patches(x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """To batch × patches along each side × a patch's sides × channels, with zeros."""
    zeros, shape = [0, 0], [x.shape[0], x.shape[-1]]
    for dim in range(len(sizes), 0, -1):
        size = sizes[dim - 1]
        count = (x.shape[dim] + size - 1) // size
        zeros += [0, count * size - x.shape[dim]]
        shape.insert(1, size)
        shape.insert(1, count)
    x = F.pad(x, zeros).reshape(shape)
    for dim in range(1, len(sizes)):
        x = x.movedim(1 + 2 * dim, 1 + dim)
    return x


def join_patches(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Undoes `cut_into_patches` of a grid with the sides of `like`."""
    sides = like.dim() - 2
    shape = [x.shape[0], x.shape[-1]]
    for dim in range(sides, 0, -1):
        shape.insert(1, x.shape[dim] * x.shape[sides + dim])
    for dim in range(sides - 1, 0, -1):
        x = x.movedim(1 + dim, 1 + 2 * dim)
    x = x.reshape(shape)
    for dim in range(1, 1 + sides):
        x = x.narrow(dim, 0, like.shape[dim])
    return x


def roll_windows(x: torch.Tensor, dim: int, step: int, windows: int) -> torch.Tensor:
    """Rolls back by `step`, unless there is one window. No branch hangs on the size."""
    side = x.shape[dim]
    places = torch.arange(side, device=x.device) + step * min(windows - 1, 1)
    return x.index_select(dim, torch.where(places < side, places, places - side))


@torch.fx.wrap
def to_windows(x: torch.Tensor, size: list[int], shift: list[int]) -> torch.Tensor:
    """A side that fits in one window is that window's, and is not rolled."""
    for dim, step in enumerate(shift):
        if step > 0:
            count = (x.shape[1 + dim] + size[dim] - 1) // size[dim]
            x = roll_windows(x, 1 + dim, step, count)
    sizes = [min(side, x.shape[1 + dim]) for dim, side in enumerate(size)]
    return cut_into_patches(x, sizes).contiguous()


@torch.fx.wrap
def from_windows(
    windows: torch.Tensor, like: torch.Tensor, shift: list[int]
) -> torch.Tensor:
    x = join_patches(windows, like)
    for dim, step in enumerate(shift):
        if step > 0:
            x = roll_windows(
                x, 1 + dim, x.shape[1 + dim] - step, windows.shape[1 + dim]
            )
    return x


def swap_patch_axes(x: torch.Tensor) -> torch.Tensor:
    """Trades the place of a patch in the grid for the place of a token in its patch."""
    for _ in range(x.dim() // 2 - 1):
        x = x.movedim(-2, 1)
    return x


@torch.fx.wrap
def to_interleaved(x: torch.Tensor, size: list[int]) -> torch.Tensor:
    """A window holds the tokens that have the same place in their patches."""
    sizes = [min(side, x.shape[1 + dim]) for dim, side in enumerate(size)]
    return swap_patch_axes(cut_into_patches(x, sizes)).contiguous()


@torch.fx.wrap
def from_interleaved(windows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return join_patches(swap_patch_axes(windows), like)


@torch.fx.wrap
def merge_patches(x: torch.Tensor, size: int) -> torch.Tensor:
    """One token for each patch, with the channels of its tokens column by column."""
    sides = x.dim() - 2
    x = cut_into_patches(x, [size] * sides)
    for dim in range(1, sides):
        x = x.movedim(-2, sides + dim)
    return x.flatten(1 + sides)
