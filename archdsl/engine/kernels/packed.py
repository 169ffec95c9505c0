"""A frozen convolution on the CPU, with its weights packed once in the layout that oneDNN wants.

Its fused ReLU is not used: that turns NaN into zero.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from archdsl import private_torch
from archdsl.engine.kernels.maps import CHANNELS_LAST, laid_out
from archdsl.engine.kernels.reference import Convolution

_PACKED = WeakIdKeyDictionary()
"""For each weight, its packed forms. The layout depends on the input's shape, but seldom."""


@dataclass(frozen=True)
class Packed(Convolution):
    packed: Tensor = field(compare=False)

    @classmethod
    def of(cls, conv: Convolution, weight: Tensor, shape: tuple[int, ...]) -> Packed:
        """Raises AttributeError or RuntimeError where oneDNN cannot do it."""
        onednn = private_torch.onednn()
        geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        packed = onednn.pack(weight.detach(), *geometry, shape)
        layout = tuple(onednn.layout(packed).tolist())
        key = layout, private_torch.version(weight), weight.data_ptr(), weight.stride()
        packed = _PACKED.setdefault(weight, WeakValueDictionary()).setdefault(key, packed)
        settings = conv.stride, conv.padding, conv.dilation, conv.groups
        return cls(CHANNELS_LAST, *settings, packed, remark="with packed weights")

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        geometry = self.padding, self.stride, self.dilation, self.groups
        x = laid_out(x, CHANNELS_LAST)
        return private_torch.onednn().convolve(x, self.packed, bias, *geometry, "none", [], "")
