"""A frozen convolution with the norm after it folded into its weights."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from archdsl.engine.graph import Operation
from archdsl.engine.kernels.maps import CHANNELS_LAST, laid_out
from archdsl.engine.kernels.reference import Convolution, NormSettings, finished


@dataclass
class Folded(Operation):
    """`relu(conv(x) + skip)`, with the sum and the ReLU as `norm` has them."""

    layer: Convolution
    norm: NormSettings
    weight: Tensor
    bias: Tensor
    by_cudnn: bool = False
    """Whether one of cuDNN's fused kernels does it all."""
    maps = (0, 1)
    label = "conv → bn, folded"

    def __call__(self, x: Tensor, skip: Tensor | None) -> Tensor:
        x, layer = x.to(self.weight.dtype), self.layer
        if not self.by_cudnn:
            return finished(self.norm, layer.forward(x, self.weight, self.bias), skip)
        x = laid_out(x, CHANNELS_LAST)
        rest = self.bias, layer.stride, layer.padding, layer.dilation, layer.groups
        if skip is None:
            return torch.cudnn_convolution_relu(x, self.weight, *rest)
        skip = laid_out(skip, CHANNELS_LAST)
        return torch.cudnn_convolution_add_relu(x, self.weight, skip, 1, *rest)
