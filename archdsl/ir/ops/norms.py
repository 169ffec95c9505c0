"""Normalisation and per-channel scaling."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar, Self

from archdsl.ir.code import Code, Constant, call, option
from archdsl.ir.op import Op, TorchArguments, WeightShapes
from archdsl.ir.ops.windows import leave_groups_to_torch
from archdsl.ir.options import Count, Epsilon, Flag, Positive, Real, Share
from archdsl.ir.reach import Reads
from archdsl.ir.shapes import Capsules, Map, Shape, Tokens, VanishedFault, Vector, is_unit, show


class _Affine(Op):
    """A norm with a trainable scale and shift for each channel."""

    category = "norm"
    takes: ClassVar[tuple[type[Shape], ...]] = (Map, Vector, Capsules)

    def weights(self, *inputs: Shape) -> WeightShapes:
        return dict.fromkeys(("weight", "bias"), (inputs[0].channels,))

    def _built(self, init: float, kind: str, *arguments: Code) -> Code:
        layer = call(kind, *arguments)
        return layer if init == 1 else call("scale_init", layer, Constant("scale", init))


class BatchNorm(_Affine):
    """Batch normalisation of a map or a vector.

    `momentum` weights the new batch, as in PyTorch. The scale starts at `init`: `bn(init = 0)` as
    the last layer of a residual branch makes the block start as its shortcut.
    """

    name = "bn"
    torch_calls = "batch_norm"
    torch_parameters = "input running_mean running_var weight bias training momentum eps"

    eps: Epsilon = 1e-5
    momentum: Share = 0.1
    init: Real = 1.0

    @classmethod
    def from_torch(cls, given: TorchArguments) -> Self | None:
        return cls.of({name: given[name] for name in ("eps", "momentum") if name in given})

    def warning(self, shape: Shape) -> tuple[str, str] | None:
        if not shape.sides or not is_unit(shape.sides):
            return None
        return (
            f"batch norm on a {show(shape.sides)} map sees only one value a sample",
            "it cannot train on a batch of one; use a larger input or fewer strides, "
            "or `flatten` first if you mean it",
        )

    def caption(self) -> str:
        return "BN"

    def module(self, *inputs: Shape) -> Code:
        return self._built(
            self.init,
            f"nn.BatchNorm{len(inputs[0].sides) or 1}d",
            Constant("in_channels", inputs[0].channels),
            option("eps", self.eps, 1e-5),
            option("momentum", self.momentum, 0.1),
        )


class GroupNorm(_Affine):
    """Group normalisation. The scale starts at `init`."""

    name = "group_norm"

    groups: Count = 32
    eps: Epsilon = 1e-5
    init: Real = 1.0

    def infer(self, *inputs: Shape) -> Shape:
        leave_groups_to_torch(self.name, self.groups, input=inputs[0].channels)
        return inputs[0]

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return "statistics"

    def scratch(self, *inputs: Shape) -> int:
        return 2 * self.groups

    def caption(self) -> str:
        return "GN"

    def module(self, *inputs: Shape) -> Code:
        groups, channels = (
            Constant("groups", self.groups),
            Constant("in_channels", inputs[0].channels),
        )
        return self._built(
            self.init, "nn.GroupNorm", groups, channels, option("eps", self.eps, 1e-5)
        )


class LayerNorm(_Affine):
    """Normalises a vector, or a map's channels at each position. The scale starts at `init`."""

    name = "layer_norm"
    takes = (Map, Vector, Tokens)

    eps: Epsilon = 1e-5
    init: Real = 1.0

    def scratch(self, *inputs: Shape) -> int:
        return 2 * prod(inputs[0].positions)

    def caption(self) -> str:
        return "LN"

    def module(self, *inputs: Shape) -> Code:
        kind = f"LayerNorm{len(inputs[0].sides)}d" if inputs[0].sides else "nn.LayerNorm"
        channels = Constant("in_channels", inputs[0].channels)
        return self._built(self.init, kind, channels, option("eps", self.eps, 1e-5))


class RmsNorm(_Affine):
    """Divides by the root mean square of the channels. It has a scale, and no shift."""

    name = "rms_norm"
    takes = (Map, Vector, Tokens)

    eps: Epsilon = 1e-6
    init: Real = 1.0

    def weights(self, *inputs: Shape) -> WeightShapes:
        return {"weight": (inputs[0].channels,)}

    def scratch(self, *inputs: Shape) -> int:
        return inputs[0].size + prod(inputs[0].positions)

    def caption(self) -> str:
        return "RMS norm"

    def module(self, *inputs: Shape) -> Code:
        kind = "MapRMSNorm" if inputs[0].sides else "nn.RMSNorm"
        channels = Constant("in_channels", inputs[0].channels)
        return self._built(self.init, kind, channels, option("eps", self.eps))


class InstanceNorm(_Affine):
    """Normalises each channel of each sample. With `affine`, the scale starts at `init`."""

    name = "instance_norm"
    takes = (Map,)

    eps: Epsilon = 1e-5
    affine: Flag = True
    init: Real = 1.0

    def infer(self, *inputs: Shape) -> Shape:
        if prod(inputs[0].sides) == 1:
            raise VanishedFault(
                f"`{self.name}` needs more than one position, but gets {show(inputs[0])}",
                "use a larger input, or `layer_norm`",
            )
        return inputs[0]

    def weights(self, *inputs: Shape) -> WeightShapes:
        return super().weights(*inputs) if self.affine else {}

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return "statistics"

    def scratch(self, *inputs: Shape) -> int:
        return (2 + self.affine) * inputs[0].channels

    def caption(self) -> str:
        return "IN"

    def module(self, *inputs: Shape) -> Code:
        return self._built(
            self.init if self.affine else 1,
            f"nn.InstanceNorm{len(inputs[0].sides)}d",
            Constant("in_channels", inputs[0].channels),
            option("eps", self.eps, 1e-5),
            option("affine", self.affine, False),
        )


class LocalResponseNorm(Op):
    """Local response normalisation over `size` channels. As in PyTorch, it divides `alpha`."""

    name = "lrn"
    category = "norm"
    takes = (Map,)

    size: Count = 5
    alpha: Positive = 1e-4
    beta: Positive = 0.75
    k: Positive = 1.0

    def scratch(self, *inputs: Shape) -> int:
        padded = inputs[0].with_channels(inputs[0].channels + self.size - 1)
        return 2 * inputs[0].size + padded.size

    def caption(self) -> str:
        return "LRN"

    def module(self, *inputs: Shape) -> Code:
        return call(
            "nn.LocalResponseNorm",
            Constant("size", self.size),
            option("alpha", self.alpha, 1e-4),
            option("beta", self.beta, 0.75),
            option("k", self.k, 1.0),
        )


class ChannelScale(Op):
    """Multiplies each channel by a trainable number that starts at `init`; `bias` adds another."""

    name = "channel_scale"
    category = "norm"

    init: Real = 1.0
    bias: Flag = False

    def weights(self, *inputs: Shape) -> WeightShapes:
        return dict.fromkeys(
            ("weight", "bias") if self.bias else ("weight",), (inputs[0].channels,)
        )

    def caption(self) -> str:
        return "scale"

    def module(self, *inputs: Shape) -> Code:
        return call(
            "ChannelAffine" if self.bias else "ChannelScale",
            Constant("in_channels", inputs[0].channels),
            option("init", self.init, 1.0),
            option("spatial_dims", len(inputs[0]) - inputs[0].channel_dim, 2),
        )
