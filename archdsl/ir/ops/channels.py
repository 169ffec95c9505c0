"""Operations that rearrange values without arithmetic."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar, Self

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Constant, Text, X, call, option
from archdsl.ir.op import Op, Saves, TorchArguments
from archdsl.ir.ops.windows import require_groups
from archdsl.ir.options import Count, Offset, WrittenShape
from archdsl.ir.reach import Reads
from archdsl.ir.shapes import Capsules, Map, Shape, Vector, show, written


class Flatten(Op):
    """All values as one vector, channel by channel."""

    name = "flatten"
    category = "shape"
    keeps = "view"

    def infer(self, *inputs: Shape) -> Shape:
        return Vector((inputs[0].size,))

    def module(self, *inputs: Shape) -> Code:
        return call("nn.Flatten")

    def function(self, *inputs: Shape) -> Code:
        return call("torch.flatten", X, Text("1"))


class Reshape(Op):
    """The same values, in the same order, under another `shape`."""

    name = "reshape"
    category = "shape"
    keeps = "view"

    shape: WrittenShape

    def infer(self, *inputs: Shape) -> Shape:
        if inputs[0].size != prod(self.shape):
            raise Fault(
                f"`reshape` gets {inputs[0].size} values ({show(inputs[0])}), "
                f"but the shape {show(self.shape)} holds {prod(self.shape)}"
            )
        return written(self.shape)

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return "all"

    def caption(self) -> str:
        return f"reshape to {show(self.shape)}"

    def function(self, *inputs: Shape) -> Code:
        # A bare reshape(-1, ...) would change the batch size on an input of the wrong size.
        return Text("{}.flatten(1).unflatten(1, {})", (X, Constant("shape", self.shape)))


class PadChannels(Op):
    """Widens a map to `width` channels with zeros: `before` of them in front, the rest behind."""

    name = "pad_channels"
    category = "shape"
    torch_calls = "pad"
    torch_parameters = "input pad mode value"
    takes = (Map,)
    keeps = "nothing"

    width: Count
    before: Offset = 0

    @classmethod
    def from_torch(cls, given: TorchArguments) -> Self | None:
        _, channels, *sides = given["input"].shape
        zeros, fill = given["pad"], (given.get("mode", "constant"), given.get("value", 0))
        if len(zeros) != 2 * len(sides) + 2 or any(zeros[:-2]) or min(zeros) < 0:
            return None
        return (
            cls(width=channels + sum(zeros), before=zeros[-2]) if fill == ("constant", 0) else None
        )

    def infer(self, *inputs: Shape) -> Shape:
        if self.width < inputs[0].channels:
            raise Fault(
                f"zeros cannot narrow {inputs[0].channels} channels to {self.width}",
                "a narrowing block needs a projection, such as `shortcut = B`",
            )
        if self.after(*inputs) < 0:
            raise Fault(
                f"{self.before} zeros and {inputs[0].channels} channels are more than {self.width}"
            )
        return inputs[0].with_channels(self.width)

    def after(self, *inputs: Shape) -> int:
        return self.width - inputs[0].channels - self.before

    def is_identity(self, *inputs: Shape) -> bool:
        return self.width == inputs[0].channels

    def caption(self) -> str:
        return f"zero-pad to {self.width}"

    def function(self, *inputs: Shape) -> Code:
        zeros = (Constant("zeros_before", self.before), Constant("zeros", self.after(*inputs)))
        return call("F.pad", X, Text(f"({'0, 0, ' * len(inputs[0].sides)}{{}}, {{}})", zeros))


class ChannelSlice(Op):
    """The channels from `start` up to, but not including, `stop`."""

    name = "channel_slice"
    category = "shape"
    keeps = "view"

    start: Offset
    stop: Count

    def infer(self, *inputs: Shape) -> Shape:
        if not self.start < self.stop <= inputs[0].channels:
            raise Fault(
                f"`{self.name}` cannot take channels {self.start} to {self.stop} "
                f"of {show(inputs[0])}",
                f"it needs start < stop <= {inputs[0].channels}",
            )
        return inputs[0].with_channels(self.stop - self.start)

    def caption(self) -> str:
        return f"channels {self.start}:{self.stop}"

    def function(self, *inputs: Shape) -> Code:
        length = Constant("length", self.stop - self.start)
        dim = Constant("dim", inputs[0].channel_dim)
        return Text("{}.narrow({}, {}, {})", (X, dim, Constant("start", self.start), length))


class ChannelShuffle(Op):
    """Interleaves the channels of `groups` equal groups."""

    name = "channel_shuffle"
    category = "shape"
    takes = (Map, Vector, Capsules)
    keeps = "nothing"

    groups: Count

    def infer(self, *inputs: Shape) -> Shape:
        require_groups(self.name, self.groups, input=inputs[0].channels)
        return inputs[0]

    def function(self, *inputs: Shape) -> Code:
        return call("shuffle_channels", X, option("groups", self.groups))


class ChannelMean(Op):
    """The mean over the channels, as one channel."""

    name = "channel_mean"
    category = "pool"
    keeps: ClassVar[Saves] = "nothing"

    def infer(self, *inputs: Shape) -> Shape:
        return inputs[0].with_channels(1)

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.mean({}, keepdim=True)", (X, Constant("dim", inputs[0].channel_dim)))


class ChannelMax(ChannelMean):
    """The largest value over the channels, as one channel."""

    name = "channel_max"
    keeps = "both"

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.amax({}, keepdim=True)", (X, Constant("dim", inputs[0].channel_dim)))
