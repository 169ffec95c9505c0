"""Channels-last feature maps: how they are viewed, cut into pieces and allocated.

Memory kept from one step to the next is handed out again only once no tensor uses it,
stays within a quarter above the most that was in use at once, and is freed with the
last model that used it.
"""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from archdsl.runtime.kernels.guards import _is_cpu_float

# Values per thread in a piece of the batch: few enough to stay in the cache between
# operators.
_PIECE_SIZE = 1 << 18
# From this size on, glibc gets each block from the system afresh, at a page fault every
# 4 KiB.
_HUGE_BYTES = 31 << 20
_COUNT_USERS = getattr(torch._C, "_storage_Use_Count", lambda address: 0)


class _Workspace:
    """What the CPU paths keep between steps: huge blocks of memory, and index
    tables."""

    def __init__(self) -> None:
        self.blocks: list[torch.UntypedStorage] = []
        self.most_in_use = 0
        self.tables: dict[tuple[object, ...], tuple[Tensor, ...]] = {}

    def lend(
        self, like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Tensor:
        """A tensor in a block that nothing else uses."""
        wanted = shape[0] * strides[0] * like.itemsize
        idle, busy = [], []
        for block in self.blocks:
            # The claim comes before the count, so two threads cannot both find a block
            # free.
            claim = like.new_empty(0).set_(block)
            if _COUNT_USERS(block._cdata) != 2:
                busy.append(block)
            elif block.nbytes() != wanted:
                idle.append(block)
            else:
                break
        else:
            in_use = wanted + sum(block.nbytes() for block in busy)
            self.most_in_use = max(self.most_in_use, in_use)
            while (
                in_use + sum(block.nbytes() for block in idle) > 1.25 * self.most_in_use
            ):
                del idle[0]
            claim = like.new_empty(shape[0] * strides[0])
            block = claim.untyped_storage()
            self.blocks = (
                [*idle, *busy, block] if _COUNT_USERS(block._cdata) == 2 else []
            )
        # DLPack gives the loan a storage of its own, without which autograd would not
        # add to it.
        return torch.utils.dlpack.from_dlpack(claim.as_strided(shape, strides))


_WORKSPACE_KEEPERS = WeakIdKeyDictionary()
_WORKSPACE = [WeakIdRef(_Workspace())]


def _workspace(keeper: nn.Module | None = None) -> _Workspace:
    """The workspace, which from now on lives at least as long as `keeper`."""
    workspace: _Workspace | None = _WORKSPACE[0]()
    if workspace is None:
        workspace = _Workspace()
        _WORKSPACE[0] = WeakIdRef(workspace)
    if keeper is not None:
        _WORKSPACE_KEEPERS[keeper] = workspace
    return workspace


def _new_map(
    like: Tensor, batch: int, channels: int, height: int, width: int
) -> Tensor:
    """An uninitialised channels-last map with the type and device of `like`."""
    shape = batch, channels, height, width
    strides = height * width * channels, 1, width * channels, channels
    if like.is_cpu and batch * strides[0] * like.itemsize >= _HUGE_BYTES:
        return _workspace().lend(like, shape, strides)
    return like.new_empty_strided(shape, strides)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _rows(x: Tensor, width: int) -> Tensor:
    """The memory of a channels-last map as rows of `width` values."""
    return x.permute(0, 2, 3, 1).view(-1, width)


def _images_per_piece(x: Tensor, image_size: int) -> int:
    """How many images of `x` to work on at a time, if each takes `image_size`
    values."""
    batch = x.shape[0]
    if not _is_cpu_float(x):
        return batch
    size = _PIECE_SIZE * max(2, torch.get_num_threads())
    most = max(1, size // max(1, image_size))
    return -(batch // (-batch // most))


def _pieces(x: Tensor, step: int) -> tuple[Tensor, ...]:
    return (x,) if step >= x.shape[0] else torch.split(x, step)
