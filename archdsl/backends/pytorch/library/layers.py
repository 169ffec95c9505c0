"""The layers that torch lacks, in their textbook form."""

import torch
import torch.nn.functional as F
from torch import nn


class LayerNorm1d(nn.LayerNorm):
    """Layer norm over the channels at each position."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input.permute(0, 2, 1)
        x = F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
        return x.permute(0, 2, 1)


class LayerNorm2d(nn.LayerNorm):
    """Layer norm over the channels at each position."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input.permute(0, 2, 3, 1)
        x = F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
        return x.permute(0, 3, 1, 2)


class LayerNorm3d(nn.LayerNorm):
    """Layer norm over the channels at each position."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input.permute(0, 2, 3, 4, 1)
        x = F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
        return x.permute(0, 4, 1, 2, 3)


class MapRMSNorm(nn.RMSNorm):
    """RMS norm over the channels at each position."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.rms_norm(x.movedim(1, -1), self.normalized_shape, self.weight, self.eps)
        return x.movedim(-1, 1)


class PixelShuffleNd(nn.Module):
    """nn.PixelShuffle for a map with any number of sides."""

    def __init__(self, scale: int, sides: int) -> None:
        super().__init__()
        self.scale, self.sides = scale, sides

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for dim in range(self.sides + 1, 1, -1):
            x = torch.unflatten(x, 1, (-1, self.scale)).movedim(2, dim + 1)
            x = x.flatten(dim, dim + 1)
        return x


class PixelUnshuffleNd(nn.Module):
    """nn.PixelUnshuffle for a map with any number of sides."""

    def __init__(self, scale: int, sides: int) -> None:
        super().__init__()
        self.scale, self.sides = scale, sides

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for dim in range(2, self.sides + 2):
            x = torch.unflatten(x, dim, (-1, self.scale)).movedim(dim + 1, 2)
            x = x.flatten(1, 2)
        return x


class ChannelScale(nn.Module):
    def __init__(self, channels: int, init: float = 1.0, spatial_dims: int = 2) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels,), float(init)))
        self.shape = [channels] + [1] * spatial_dims

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight.view(self.shape)


class ChannelAffine(ChannelScale):
    def __init__(self, channels: int, init: float = 1.0, spatial_dims: int = 2) -> None:
        super().__init__(channels, init, spatial_dims)
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight.view(self.shape) + self.bias.view(self.shape)


class DropPath(nn.Module):
    """Stochastic depth: in training, zeroes its whole input with probability p."""

    def __init__(self, p: float, per_sample: bool = True, rescale: bool = True) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise ValueError(f"a drop rate must be at least 0 and below 1: {p}")
        self.p, self.per_sample, self.rescale = p, per_sample, rescale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training or self.p == 0:
            return x if self.rescale else x * (1 - self.p)
        return x * draw_survivors(x, 1 - self.p, self.per_sample, self.rescale)


@torch.fx.wrap
def draw_survivors(
    x: torch.Tensor, survival: float, per_sample: bool, rescale: bool
) -> torch.Tensor:
    shape = [x.shape[0] if per_sample else 1] + [1] * (x.dim() - 1)
    keep = x.new_empty(shape).bernoulli_(survival)
    return keep / survival if rescale else keep


@torch.fx.wrap
def add_alike(terms: list[torch.Tensor]) -> torch.Tensor:
    """The sum. At some input sizes its terms differ, and torch would broadcast them."""
    total = terms[0]
    for term in terms[1:]:
        if term.shape[1:] != total.shape[1:]:
            raise ValueError(f"at this size, a sum gets {total.shape} and {term.shape}")
        total = total + term
    return total


@torch.fx.wrap
def multiply_alike(a: torch.Tensor, b: torch.Tensor, maps: bool = True) -> torch.Tensor:
    """The product of tensors of one size, or of a map and a gate for its channels."""
    ones = [1] * (a.dim() - 2)
    pooled = list(a.shape[2:]) == ones or list(b.shape[2:]) == ones
    if maps and a.shape[2:] == b.shape[2:]:
        return a * b
    if a.shape[1] == b.shape[1] and (pooled if maps else a.shape[1:] == b.shape[1:]):
        return a * b
    raise ValueError(f"at this size, a product gets {a.shape} and {b.shape}")


@torch.fx.wrap
def einsum_alike(equation: str, factors: list[torch.Tensor]) -> torch.Tensor:
    """At some input sizes one name has two lengths, and torch would broadcast a 1."""
    sizes: dict[str, int] = {}
    for term, factor in zip(equation.split("->")[0].split(","), factors):  # noqa: B905
        for dim in range(1, len(term)):
            if sizes.setdefault(term[dim], factor.shape[dim]) != factor.shape[dim]:
                raise ValueError(f"at this size, {equation} gets {factor.shape}")
    return torch.einsum(equation, factors)


def shuffle_channels(x: torch.Tensor, groups: int) -> torch.Tensor:
    return torch.unflatten(x, 1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def crop_like(x: torch.Tensor, like: torch.Tensor, sides: int = 2) -> torch.Tensor:
    for dim in range(2, 2 + sides):
        x = x.narrow(dim, (x.shape[dim] - like.shape[dim]) // 2, like.shape[dim])
    return x


@torch.fx.wrap
def given_or(given: torch.Tensor | None, fallback: torch.Tensor) -> torch.Tensor:
    return fallback if given is None else given
