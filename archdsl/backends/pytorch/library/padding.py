"""Layers that pad in ways that torch's own do not."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class SameConv1d(nn.Conv1d):
    """A convolution after `pad_same`."""

    def __init__(self, *args: Any, tensorflow: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sides = zip(self.kernel_size, self.dilation, strict=True)
        self.window = [dilation * (kernel - 1) + 1 for kernel, dilation in sides]
        self.steps = list(self.stride) if tensorflow else [1]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = pad_same(input, self.window, self.steps, self.padding_mode)
        weight, bias = self.weight, self.bias
        return F.conv1d(x, weight, bias, self.stride, 0, self.dilation, self.groups)


class SameConv2d(nn.Conv2d):
    """A convolution after `pad_same`."""

    def __init__(self, *args: Any, tensorflow: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sides = zip(self.kernel_size, self.dilation, strict=True)
        self.window = [dilation * (kernel - 1) + 1 for kernel, dilation in sides]
        self.steps = list(self.stride) if tensorflow else [1]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = pad_same(input, self.window, self.steps, self.padding_mode)
        weight, bias = self.weight, self.bias
        return F.conv2d(x, weight, bias, self.stride, 0, self.dilation, self.groups)


class SameConv3d(nn.Conv3d):
    """A convolution after `pad_same`."""

    def __init__(self, *args: Any, tensorflow: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sides = zip(self.kernel_size, self.dilation, strict=True)
        self.window = [dilation * (kernel - 1) + 1 for kernel, dilation in sides]
        self.steps = list(self.stride) if tensorflow else [1]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = pad_same(input, self.window, self.steps, self.padding_mode)
        weight, bias = self.weight, self.bias
        return F.conv3d(x, weight, bias, self.stride, 0, self.dilation, self.groups)


class StandardisedConv(nn.Module):
    """Takes over a convolution's weights, and standardises each filter before use."""

    def __init__(self, conv: Any, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = conv.weight, conv.bias, eps
        self.stride, self.padding = list(conv.stride), list(conv.padding)
        self.dilation, self.groups = list(conv.dilation), conv.groups
        self.pads = hasattr(conv, "window")
        self.window: list[int] = conv.window if self.pads else [1]
        self.steps: list[int] = conv.steps if self.pads else [1]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = pad_same(x, self.window, self.steps) if self.pads else x
        weight = F.layer_norm(self.weight, self.weight.shape[1:], eps=self.eps)
        bias, stride, zeros, gaps = self.bias, self.stride, self.padding, self.dilation
        if len(stride) == 1:
            return F.conv1d(x, weight, bias, stride, zeros, gaps, self.groups)
        if len(stride) == 2:
            return F.conv2d(x, weight, bias, stride, zeros, gaps, self.groups)
        return F.conv3d(x, weight, bias, stride, zeros, gaps, self.groups)


class SamePool(nn.Module):
    """A pool after `pad_same`."""

    def __init__(self, pool: Any, tensorflow: bool = False) -> None:
        super().__init__()
        self.pool = pool
        sizes = pool.kernel_size, pool.stride if tensorflow else 1
        self.window, self.steps = (list(n) if type(n) is tuple else [n] for n in sizes)
        self.fill = 0.0 if hasattr(pool, "count_include_pad") else float("-inf")
        self.counts_padding = getattr(pool, "count_include_pad", True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        padded = pad_same(x, self.window, self.steps, value=self.fill)
        out: torch.Tensor = self.pool(padded)
        if not self.counts_padding:
            ones = torch.ones_like(x[:1, :1])
            out = out / self.pool(pad_same(ones, self.window, self.steps))
        return out


class AvgPool3d(nn.AvgPool3d):
    """Unlike torch's, it takes a map with a side that is shorter than the kernel."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sizes = self.kernel_size, self.stride, self.padding
        self.sizes = [list(n) if isinstance(n, tuple) else [n] * 3 for n in sizes]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return average_3d(input, self.sizes, self.ceil_mode, self.count_include_pad)


@torch.fx.wrap
def average_3d(
    x: torch.Tensor, sizes: list[list[int]], ceil: bool, counts_padding: bool
) -> torch.Tensor:
    k, s, p = sizes[0], sizes[1], sizes[2]
    if x.shape[2] >= k[0] and x.shape[3] >= k[1] and x.shape[4] >= k[2]:
        return F.avg_pool3d(x, k, s, p, ceil, counts_padding)
    y = F.avg_pool2d(x.flatten(1, 2), k[1:], s[1:], p[1:], ceil, counts_padding)
    x = torch.unflatten(y, 1, x.shape[1:3]).flatten(3)
    x = F.avg_pool2d(x, [k[0], 1], [s[0], 1], [p[0], 0], ceil, counts_padding)
    return torch.unflatten(x, 3, y.shape[2:])


@torch.fx.wrap
def pad_same(
    x: torch.Tensor,
    window: list[int],
    steps: list[int],
    mode: str = "zeros",
    value: float = 0.0,
) -> torch.Tensor:
    """Pads as little as gives ceil(side / step) windows, with an odd one at the end."""
    edges: list[int] = []
    for i, side in enumerate(x.shape[2:]):
        total = max(window[i % len(window)] - 1 - (side - 1) % steps[i % len(steps)], 0)
        edges += [total - total // 2, total // 2]
    edges.reverse()
    return F.pad(x, edges, value=value) if mode == "zeros" else F.pad(x, edges, mode)
