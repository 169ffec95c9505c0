"""The layers and initialisers that torch lacks, in their textbook form."""

import torch
import torch.nn.functional as F
from torch import nn


def chain(**layers: nn.Module) -> nn.Sequential:
    """An nn.Sequential whose layers keep their names."""
    sequence = nn.Sequential()
    for name, layer in layers.items():
        sequence.add_module(name, layer)
    return sequence


def he_init(layer: nn.Module, fan_in: bool = False) -> nn.Module:
    """Normal weights of variance 2 / fan, and a zero bias."""
    # Torch reads a transposed convolution's fans the wrong way round.
    by_inputs = fan_in != getattr(layer, "transposed", False)
    weight = layer.get_parameter("weight")
    fan = weight.shape[1 if by_inputs else 0] * weight[0, 0].numel()
    return normal_init(layer, std=(2 / fan) ** 0.5)


def normal_init(layer: nn.Module, std: float) -> nn.Module:
    nn.init.normal_(layer.get_parameter("weight"), std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def scale_init(norm: nn.Module, scale: float) -> nn.Module:
    nn.init.constant_(norm.get_parameter("weight"), scale)
    return norm


class PaddedShortcut(nn.Module):
    """Averages each window, or takes its first pixel, and adds zero channels."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int | tuple[int, int] = 1,
        average: bool = True,
        before: int = 0,
    ) -> None:
        super().__init__()
        self.stride = (stride, stride) if isinstance(stride, int) else stride
        self.average = average
        self.before, self.after = before, out_channels - in_channels - before

    def shrink(self, x: torch.Tensor) -> torch.Tensor:
        if self.stride == (1, 1):
            return x
        if self.average:
            return F.avg_pool2d(x, self.stride, ceil_mode=True)
        return x[:, :, :: self.stride[0], :: self.stride[1]]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.pad(self.shrink(x), (0, 0, 0, 0, self.before, self.after))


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
        self.shape = (channels,) + (1,) * spatial_dims

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight.view(self.shape)


class DropPath(nn.Module):
    """Stochastic depth: in training, zeroes its whole input with probability p."""

    def __init__(self, p: float, per_sample: bool = True, rescale: bool = True) -> None:
        super().__init__()
        self.p, self.per_sample, self.rescale = p, per_sample, rescale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        survival = 1 - self.p
        if not self.training or self.p == 0:
            return x if self.rescale else x * survival
        draws = x.shape[0] if self.per_sample else 1
        keep = x.new_empty((draws,) + (1,) * (x.dim() - 1)).bernoulli_(survival)
        return x * (keep / survival if self.rescale else keep)


def shuffle_channels(x: torch.Tensor, groups: int) -> torch.Tensor:
    return torch.unflatten(x, 1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def crop_like(x: torch.Tensor, like: torch.Tensor, sides: int = 2) -> torch.Tensor:
    for dim in range(2, 2 + sides):
        x = x.narrow(dim, (x.shape[dim] - like.shape[dim]) // 2, like.shape[dim])
    return x


def given_or(given: torch.Tensor | None, fallback: torch.Tensor) -> torch.Tensor:
    return fallback if given is None else given
