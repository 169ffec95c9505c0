"""Normalisation and per-channel scaling."""

from archdsl.ir.code import Code, Value, call, option
from archdsl.ir.op import Op
from archdsl.ir.ops.windows import require_groups
from archdsl.ir.options import Count, Epsilon, Flag, Positive, Real, Share
from archdsl.ir.shapes import Shape, VanishedFault, require_rank, show


class _Affine(Op):
    """A norm with a trainable scale and shift for each channel."""

    category = "norm"

    def params(self, *inputs: Shape) -> int:
        return 2 * inputs[0][0]

    def _built(self, init: float, kind: str, *arguments: Code) -> Code:
        layer = call(kind, *arguments)
        return layer if init == 1 else call("scale_init", layer, Value("scale", init))


class BatchNorm(_Affine):
    """Batch normalisation of a map or a vector.

    `momentum` weights the new batch, as in PyTorch. The scale starts at `init`: `bn(init = 0)` as
    the last layer of a residual branch makes the block start as its shortcut.
    """

    name = "bn"

    eps: Epsilon = 1e-5
    momentum: Share = 0.1
    init: Real = 1.0

    def caption(self) -> str:
        return "BN"

    def module(self, *inputs: Shape) -> Code:
        return self._built(
            self.init,
            "nn.BatchNorm2d" if len(inputs[0]) == 3 else "nn.BatchNorm1d",
            Value("in_channels", inputs[0][0]),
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
        require_groups(self.name, self.groups, input=inputs[0][0])
        return inputs[0]

    def caption(self) -> str:
        return "GN"

    def module(self, *inputs: Shape) -> Code:
        groups, channels = Value("groups", self.groups), Value("in_channels", inputs[0][0])
        return self._built(
            self.init, "nn.GroupNorm", groups, channels, option("eps", self.eps, 1e-5)
        )


class LayerNorm(_Affine):
    """Normalises a vector, or a map's channels at each position. The scale starts at `init`."""

    name = "layer_norm"

    eps: Epsilon = 1e-5
    init: Real = 1.0

    def infer(self, *inputs: Shape) -> Shape:
        if len(inputs[0]) != 1:
            require_rank(inputs[0], 3, self.name)
        return inputs[0]

    def caption(self) -> str:
        return "LN"

    def module(self, *inputs: Shape) -> Code:
        kind = "LayerNorm2d" if len(inputs[0]) == 3 else "nn.LayerNorm"
        channels = Value("in_channels", inputs[0][0])
        return self._built(self.init, kind, channels, option("eps", self.eps, 1e-5))


class InstanceNorm(_Affine):
    """Normalises each channel of each sample. With `affine`, the scale starts at `init`."""

    name = "instance_norm"

    eps: Epsilon = 1e-5
    affine: Flag = True
    init: Real = 1.0

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 3, self.name)
        if inputs[0][1:] == (1, 1):
            raise VanishedFault(
                f"`{self.name}` needs more than one position, but gets {show(inputs[0])}",
                "use a larger input, or `layer_norm`",
            )
        return inputs[0]

    def params(self, *inputs: Shape) -> int:
        return super().params(*inputs) * self.affine

    def caption(self) -> str:
        return "IN"

    def module(self, *inputs: Shape) -> Code:
        return self._built(
            self.init if self.affine else 1,
            "nn.InstanceNorm2d",
            Value("in_channels", inputs[0][0]),
            option("eps", self.eps, 1e-5),
            option("affine", self.affine, False),
        )


class LocalResponseNorm(Op):
    """Local response normalisation over `size` channels. As in PyTorch, it divides `alpha`."""

    name = "lrn"
    category = "norm"

    size: Count = 5
    alpha: Positive = 1e-4
    beta: Positive = 0.75
    k: Positive = 1.0

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 3, self.name)
        return inputs[0]

    def caption(self) -> str:
        return "LRN"

    def module(self, *inputs: Shape) -> Code:
        return call(
            "nn.LocalResponseNorm",
            Value("size", self.size),
            option("alpha", self.alpha, 1e-4),
            option("beta", self.beta, 0.75),
            option("k", self.k, 1.0),
        )


class ChannelScale(Op):
    """Multiplies each channel by a trainable number that starts at `init`."""

    name = "channel_scale"
    category = "norm"

    init: Real = 1.0

    def params(self, *inputs: Shape) -> int:
        return inputs[0][0]

    def caption(self) -> str:
        return "scale"

    def module(self, *inputs: Shape) -> Code:
        return call(
            "ChannelScale",
            Value("in_channels", inputs[0][0]),
            option("init", self.init, 1.0),
            option("spatial_dims", len(inputs[0]) - 1, 2),
        )
