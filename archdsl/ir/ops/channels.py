"""Operations that rearrange values without arithmetic."""

from math import prod

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Text, Value, X, call, option
from archdsl.ir.op import Op
from archdsl.ir.ops.windows import require_groups
from archdsl.ir.options import Count, Offset, Sides
from archdsl.ir.shapes import Shape, require_rank, show


class Flatten(Op):
    """All values as one vector, channel by channel."""

    name = "flatten"
    category = "shape"

    def infer(self, *inputs: Shape) -> Shape:
        return (prod(inputs[0]),)

    def window(self, *inputs: Shape) -> None:
        return None

    def module(self, *inputs: Shape) -> Code:
        return call("nn.Flatten")

    def function(self, *inputs: Shape) -> Code:
        return call("torch.flatten", X, Text("1"))


class Reshape(Op):
    """The same values, in the same order, under another `shape`."""

    name = "reshape"
    category = "shape"

    shape: Sides

    def infer(self, *inputs: Shape) -> Shape:
        if prod(inputs[0]) != prod(self.shape):
            raise Fault(
                f"`reshape` gets {prod(inputs[0])} values ({show(inputs[0])}), "
                f"but the shape {show(self.shape)} holds {prod(self.shape)}"
            )
        return self.shape

    def window(self, *inputs: Shape) -> None:
        return None

    def caption(self) -> str:
        return f"reshape to {show(self.shape)}"

    def function(self, *inputs: Shape) -> Code:
        # A bare reshape(-1, ...) would change the batch size on an input of the wrong size.
        return Text("{}.flatten(1).unflatten(1, {})", (X, Value("shape", self.shape)))


class PadChannels(Op):
    """Widens a map to `width` channels with zeros: `before` of them in front, the rest behind."""

    name = "pad_channels"
    category = "shape"

    width: Count
    before: Offset = 0

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 3, self.name)
        if self.width < inputs[0][0]:
            raise Fault(
                f"zeros cannot narrow {inputs[0][0]} channels to {self.width}",
                "a narrowing block needs a projection, such as `shortcut = B`",
            )
        if self.after(*inputs) < 0:
            raise Fault(
                f"{self.before} zeros and {inputs[0][0]} channels are more than {self.width}"
            )
        return (self.width, *inputs[0][1:])

    def after(self, *inputs: Shape) -> int:
        return self.width - inputs[0][0] - self.before

    def is_identity(self, *inputs: Shape) -> bool:
        return self.width == inputs[0][0]

    def caption(self) -> str:
        return f"zero-pad to {self.width}"

    def function(self, *inputs: Shape) -> Code:
        zeros = (Value("zeros_before", self.before), Value("zeros", self.after(*inputs)))
        return call("F.pad", X, Text("(0, 0, 0, 0, {}, {})", zeros))


class ChannelSlice(Op):
    """The channels from `start` up to, but not including, `stop`."""

    name = "channel_slice"
    category = "shape"

    start: Offset
    stop: Count

    def infer(self, *inputs: Shape) -> Shape:
        if not self.start < self.stop <= inputs[0][0]:
            raise Fault(
                f"`{self.name}` cannot take channels {self.start} to {self.stop} "
                f"of {show(inputs[0])}",
                f"it needs start < stop <= {inputs[0][0]}",
            )
        return (self.stop - self.start, *inputs[0][1:])

    def caption(self) -> str:
        return f"channels {self.start}:{self.stop}"

    def function(self, *inputs: Shape) -> Code:
        length = Value("length", self.stop - self.start)
        return Text("{}.narrow(1, {}, {})", (X, Value("start", self.start), length))


class ChannelShuffle(Op):
    """Interleaves the channels of `groups` equal groups."""

    name = "channel_shuffle"
    category = "shape"

    groups: Count

    def infer(self, *inputs: Shape) -> Shape:
        require_groups(self.name, self.groups, input=inputs[0][0])
        return inputs[0]

    def function(self, *inputs: Shape) -> Code:
        return call("shuffle_channels", X, option("groups", self.groups))


class ChannelMean(Op):
    """The mean over the channels, as one channel."""

    name = "channel_mean"
    category = "pool"

    def infer(self, *inputs: Shape) -> Shape:
        return (1, *inputs[0][1:])

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.mean(1, keepdim=True)", (X,))


class ChannelMax(ChannelMean):
    """The largest value over the channels, as one channel."""

    name = "channel_max"

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.amax(1, keepdim=True)", (X,))
