"""Convolutions and linear layers."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Self

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Constant, call, option
from archdsl.ir.op import Op, Saves, TorchArguments, WeightShapes
from archdsl.ir.ops.windows import Sides, Sliding, leave_groups_to_torch
from archdsl.ir.options import Count, Flag, Init, Margin, Padding, PerSide, draw_of
from archdsl.ir.reach import Reads, sampled
from archdsl.ir.shapes import (
    Map,
    Shape,
    Stride,
    Tokens,
    VanishedFault,
    Vector,
    folded,
    is_unit,
    ratio,
    show,
    show_folded,
)


def _initialised(layer: Code, init: Init) -> Code:
    if init == "pytorch":
        return layer
    if init in ("he", "he_fan_in"):
        return call("he_init", layer, option("fan_in", init == "he_fan_in", False))
    return drawn(layer, init)


def drawn(layer: Code, init: str | float) -> Code:
    """The layer with its weight drawn from a distribution, or from a normal of this deviation."""
    name, std = (isinstance(init, str) and draw_of(init)) or ("normal", init)
    return call(f"{name}_init", layer, option("std", std))


def _with_bias(weight: tuple[int, ...], width: int, bias: bool) -> WeightShapes:
    return {"weight": weight, "bias": (width,)} if bias else {"weight": weight}


class Conv(Sliding):
    """A convolution to `width` channels.

    `same` pads dilation·(kernel − 1)/2 on each side, at any stride. With an even kernel it puts
    the odd zero at the end, and needs stride 1. `init` is `he` (normal, by fan-out), `he_fan_in`,
    `pytorch`, the standard deviation of a normal, or `truncated_normal(std)`, which is cut off at
    two deviations; all but `pytorch` start the bias at zero.
    """

    name = "conv"
    category = "conv"
    torch_calls = "conv1d conv2d conv3d"
    torch_parameters = "input weight bias stride padding dilation groups"

    width: Count
    kernel: PerSide
    stride: PerSide = (1,)
    padding: Padding = "same"
    groups: Count = 1
    dilation: PerSide = (1,)
    bias: Flag = True
    init: Init = "he"

    @classmethod
    def from_torch(cls, given: TorchArguments) -> Self | None:
        width, _, *kernel = given["weight"].shape
        options = {name: value for name, value in given.items() if name in cls.options}
        found = {"width": width, "kernel": tuple(kernel), "bias": "bias" in given}
        return cls.of({"padding": 0} | options | found)

    def window(self) -> Sides:
        return tuple([d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True)])

    def moves(self) -> tuple[Sides, Padding]:
        return self.stride, self.padding

    def infer(self, *inputs: Shape) -> Shape:
        leave_groups_to_torch(self.name, self.groups, input=inputs[0].channels, output=self.width)
        return Map.of(self.width, self.slide(inputs[0]))

    def weights(self, *inputs: Shape) -> WeightShapes:
        weight = (self.width, inputs[0].channels // self.groups, *self.kernel)
        return _with_bias(weight, self.width, self.bias)

    def macs(self, *inputs: Shape) -> int:
        return prod(self.weights(*inputs)["weight"]) * prod(self.slide(inputs[0]))

    def _is_uneven(self) -> bool:
        return any(zeros % 2 for zeros in self.zeros())

    def saves(self, *inputs: Shape) -> Saves:
        return "nothing" if self._is_uneven() else "input"

    def scratch(self, *inputs: Shape) -> int:
        """Uneven padding makes a padded copy, which is kept in place of the input."""
        sides = [side + z % 2 for side, z in zip(inputs[0].sides, self.zeros(), strict=True)]
        return inputs[0].channels * prod(sides) * self._is_uneven()

    def is_depthwise(self, *inputs: Shape) -> bool:
        return 1 < self.groups == inputs[0].channels

    def caption(self) -> str:
        parts = [f"{show(self.kernel)} conv", str(self.width)]
        parts += [f"/{show_folded(self.stride)}"] * (not is_unit(self.stride))
        parts += [f"{self.groups} groups"] * (self.groups != 1)
        parts += [f"dilation {show_folded(self.dilation)}"] * (not is_unit(self.dilation))
        return ", ".join(parts)

    def module(self, *inputs: Shape) -> Code:
        zeros = self.zeros()
        padding = "same" if self._is_uneven() else folded(tuple([z // 2 for z in zeros]))
        layer = call(
            f"nn.Conv{len(zeros)}d",
            Constant("in_channels", inputs[0].channels),
            Constant("out_channels", self.width),
            Constant("kernel_size", folded(self.kernel)),
            option("stride", folded(self.stride), 1),
            option("padding", padding, 0),
            option("dilation", folded(self.dilation), 1),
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
    takes = (Map,)

    width: Count
    kernel: PerSide
    stride: PerSide = (1,)
    padding: Margin = (0,)
    output_padding: Margin = (0,)
    groups: Count = 1
    bias: Flag = True
    init: Init = "he"

    def infer(self, *inputs: Shape) -> Shape:
        leave_groups_to_torch(self.name, self.groups, input=inputs[0].channels, output=self.width)
        if any(extra >= step for extra, step in zip(self.output_padding, self.stride, strict=True)):
            raise Fault(
                f"`output_padding` is {show_folded(self.output_padding)}, "
                f"but must be below the stride of {show_folded(self.stride)}"
            )
        sides = [
            (size - 1) * self.stride[i] - 2 * self.padding[i] + self.kernel[i] + extra
            for i, (size, extra) in enumerate(
                zip(inputs[0].sides, self.output_padding, strict=True)
            )
        ]
        if any(side < 1 for side in sides):
            raise VanishedFault(
                f"`{self.name}` leaves nothing of a {show(inputs[0])} map", "use less padding"
            )
        return Map.of(self.width, sides)

    def weights(self, *inputs: Shape) -> WeightShapes:
        weight = (inputs[0].channels, self.width // self.groups, *self.kernel)
        return _with_bias(weight, self.width, self.bias)

    def macs(self, *inputs: Shape) -> int:
        return prod(self.weights(*inputs)["weight"]) * prod(inputs[0].sides)

    def step(self, *inputs: Shape) -> Stride:
        return tuple([ratio(1, step) for step in self.stride])

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        def at(kernel: int, stride: int, zeros: int, position: int) -> tuple[int, int]:
            last = (position + zeros) // stride
            return min((position + zeros - kernel) // stride + 1, last), last

        sides = zip(self.kernel, self.stride, self.padding, strict=True)
        return tuple([sampled(side[1], 1, partial(at, *side)) for side in sides])

    def caption(self) -> str:
        return f"{show(self.kernel)} up-conv, {self.width}, ×{show_folded(self.stride)}"

    def module(self, *inputs: Shape) -> Code:
        layer = call(
            f"nn.ConvTranspose{len(self.kernel)}d",
            Constant("in_channels", inputs[0].channels),
            Constant("out_channels", self.width),
            Constant("kernel_size", folded(self.kernel)),
            option("stride", folded(self.stride), 1),
            option("padding", folded(self.padding), 0),
            option("output_padding", folded(self.output_padding), 0),
            option("groups", self.groups, 1),
            option("bias", self.bias, True),
        )
        return _initialised(layer, self.init)


class Linear(Op):
    """A fully connected layer on a vector. `init` is as for `conv`."""

    name = "linear"
    category = "linear"
    takes = (Vector, Tokens)

    features: Count
    bias: Flag = True
    init: Init = "pytorch"

    def infer(self, *inputs: Shape) -> Shape:
        return inputs[0].with_channels(self.features)

    def weights(self, *inputs: Shape) -> WeightShapes:
        return _with_bias((self.features, inputs[0].channels), self.features, self.bias)

    def macs(self, *inputs: Shape) -> int:
        return inputs[0].size * self.features

    def caption(self) -> str:
        return f"linear, {self.features}"

    def module(self, *inputs: Shape) -> Code:
        layer = call(
            "nn.Linear",
            Constant("in_channels", inputs[0].channels),
            Constant("out_channels", self.features),
            option("bias", self.bias, True),
        )
        return _initialised(layer, self.init)
