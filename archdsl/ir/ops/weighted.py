"""Convolutions and linear layers."""

from fractions import Fraction
from math import prod

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Value, call, option, pair
from archdsl.ir.op import Op
from archdsl.ir.ops.windows import require_groups, slide, total_padding
from archdsl.ir.options import Count, Flag, Init, Margin, Padding, Pair
from archdsl.ir.shapes import Shape, Stride, VanishedFault, require_rank, show, show_pair


def _initialised(layer: Code, init: Init) -> Code:
    if init == "pytorch":
        return layer
    if isinstance(init, str):
        return call("he_init", layer, option("fan_in", init == "he_fan_in", False))
    return call("normal_init", layer, option("std", init))


class Conv(Op):
    """A 2-D convolution to `width` channels.

    `same` pads dilation·(kernel − 1)/2 on each side, at any stride. With an even kernel it puts
    the odd zero at the end, and needs stride 1. `init` is `he` (normal, by fan-out), `he_fan_in`,
    `pytorch`, or the standard deviation of a normal; all but `pytorch` start the bias at zero.
    """

    name = "conv"
    category = "conv"

    width: Count
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Padding = "same"
    groups: Count = 1
    dilation: Pair = (1, 1)
    bias: Flag = True
    init: Init = "he"

    def window(self, *inputs: Shape) -> tuple[int, int]:
        (rows, columns), (down, across) = self.kernel, self.dilation
        return (down * (rows - 1) + 1, across * (columns - 1) + 1)

    def zeros(self) -> tuple[int, int]:
        """Padding along rows and along columns, both ends together."""
        return total_padding(self.padding, self.window(), self.stride)

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 3, self.name)
        require_groups(self.name, self.groups, input=inputs[0][0], output=self.width)
        return (self.width, *slide(self.name, inputs[0], self.window(), self.stride, self.zeros()))

    def _weights(self, channels: int) -> int:
        return self.width * channels // self.groups * prod(self.kernel)

    def params(self, *inputs: Shape) -> int:
        return self._weights(inputs[0][0]) + self.width * self.bias

    def macs(self, *inputs: Shape) -> int:
        return self._weights(inputs[0][0]) * prod(self.infer(*inputs)[1:])

    def step(self, *inputs: Shape) -> Stride:
        return self.stride

    def caption(self) -> str:
        parts = [f"{show(self.kernel)} conv", str(self.width)]
        parts += [f"/{show_pair(self.stride)}"] * (self.stride != (1, 1))
        parts += [f"{self.groups} groups"] * (self.groups != 1)
        parts += [f"dilation {show_pair(self.dilation)}"] * (self.dilation != (1, 1))
        return ", ".join(parts)

    def module(self, *inputs: Shape) -> Code:
        rows, columns = self.zeros()
        padding = "same" if rows % 2 or columns % 2 else pair((rows // 2, columns // 2))
        layer = call(
            "nn.Conv2d",
            Value("in_channels", inputs[0][0]),
            Value("out_channels", self.width),
            Value("kernel_size", pair(self.kernel)),
            option("stride", pair(self.stride), 1),
            option("padding", padding, 0),
            option("dilation", pair(self.dilation), 1),
            option("groups", self.groups, 1),
            option("bias", self.bias, True),
        )
        return _initialised(layer, self.init)


class ConvTranspose(Op):
    """A transposed convolution, as in PyTorch.

    Each side becomes (side − 1)·stride − 2·padding + kernel + output_padding, so at stride 2
    a kernel of 2, or a kernel of 4 with padding 1, doubles it.
    """

    name = "conv_transpose"
    category = "conv"

    width: Count
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Margin = (0, 0)
    output_padding: Margin = (0, 0)
    groups: Count = 1
    bias: Flag = True
    init: Init = "he"

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 3, self.name)
        require_groups(self.name, self.groups, input=inputs[0][0], output=self.width)
        if any(extra >= step for extra, step in zip(self.output_padding, self.stride, strict=True)):
            raise Fault(
                f"`output_padding` is {show_pair(self.output_padding)}, "
                f"but must be below the stride of {show_pair(self.stride)}"
            )
        sides = [
            (size - 1) * self.stride[i] - 2 * self.padding[i] + self.kernel[i] + extra
            for i, (size, extra) in enumerate(zip(inputs[0][1:], self.output_padding, strict=True))
        ]
        if min(sides) < 1:
            raise VanishedFault(
                f"`{self.name}` leaves nothing of a {show(inputs[0])} map", "use less padding"
            )
        return (self.width, *sides)

    def params(self, *inputs: Shape) -> int:
        return self.macs((inputs[0][0], 1, 1)) + self.width * self.bias

    def macs(self, *inputs: Shape) -> int:
        return prod(inputs[0]) * self.width // self.groups * prod(self.kernel)

    def step(self, *inputs: Shape) -> Stride:
        return (Fraction(1, self.stride[0]), Fraction(1, self.stride[1]))

    def window(self, *inputs: Shape) -> tuple[int, int]:
        return (-(-self.kernel[0] // self.stride[0]), -(-self.kernel[1] // self.stride[1]))

    def caption(self) -> str:
        return f"{show(self.kernel)} up-conv, {self.width}, ×{show_pair(self.stride)}"

    def module(self, *inputs: Shape) -> Code:
        layer = call(
            "nn.ConvTranspose2d",
            Value("in_channels", inputs[0][0]),
            Value("out_channels", self.width),
            Value("kernel_size", pair(self.kernel)),
            option("stride", pair(self.stride), 1),
            option("padding", pair(self.padding), 0),
            option("output_padding", pair(self.output_padding), 0),
            option("groups", self.groups, 1),
            option("bias", self.bias, True),
        )
        return _initialised(layer, self.init)


class Linear(Op):
    """A fully connected layer on a vector. `init` is as for `conv`."""

    name = "linear"
    category = "linear"

    features: Count
    bias: Flag = True
    init: Init = "pytorch"

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 1, self.name)
        return (self.features,)

    def params(self, *inputs: Shape) -> int:
        return (inputs[0][0] + self.bias) * self.features

    def macs(self, *inputs: Shape) -> int:
        return inputs[0][0] * self.features

    def window(self, *inputs: Shape) -> None:
        return None

    def caption(self) -> str:
        return f"linear, {self.features}"

    def module(self, *inputs: Shape) -> Code:
        layer = call(
            "nn.Linear",
            Value("in_channels", inputs[0][0]),
            Value("out_channels", self.features),
            option("bias", self.bias, True),
        )
        return _initialised(layer, self.init)
