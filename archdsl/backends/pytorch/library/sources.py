"""Tensors that are the same for every sample of a batch."""

import torch
from torch import nn


class Learned(nn.Module):
    """A trainable tensor, once for each sample of its input."""

    def __init__(self, *shape: int, init: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full(shape, float(init)))
        self.bias = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return for_each_sample(self.weight, x)


class Fixed(nn.Module):
    """A constant vector, once for each sample of its input."""

    def __init__(self, values: list[float]) -> None:
        super().__init__()
        self.table = nn.Buffer(torch.tensor(values), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return for_each_sample(self.table, x)


@torch.fx.wrap
def for_each_sample(value: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """It copies, as torch's FLOP counter fails if a module returns its weight."""
    return value.clone().expand([x.shape[0]] + [-1] * value.dim())


class Indices(nn.Module):
    """0, 1, ... for each sample, in the module's own type also under autocast."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.like = nn.Buffer(torch.empty(0), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return count_up(x, self.count, self.like)


@torch.fx.wrap
def count_up(x: torch.Tensor, count: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(count, dtype=like.dtype, device=x.device).expand(x.shape[0], -1)
