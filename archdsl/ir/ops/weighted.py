"""Convolutions and linear layers."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, Self

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Constant, call, option
from archdsl.ir.op import Op, Saves, TorchArguments, WeightShapes
from archdsl.ir.ops.windows import Sides, Sliding, leave_groups_to_torch, require_margins
from archdsl.ir.options import Count, Epsilon, Fill, Flag, Init, Margin, Padding, PerSide, draw_of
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
from archdsl.ir.sizes import surely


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

    `same` pads dilation·(kernel − 1)/2 at each end, and puts an odd one last, so a side becomes
    ceil(side / stride). `same_tf` pads no more than that size needs, as TensorFlow does.
    `padding_mode` is as for `pad`. `init` is `he` (normal, by fan-out), `he_fan_in`,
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
    padding_mode: Fill = "zeros"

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
        if self.padding_mode != "zeros":
            margins = [(zeros + 1) // 2 for zeros in self.zeros_on(inputs[0])]
            require_margins(self.name, self.padding_mode, inputs[0], margins)
        return Map.of(self.width, self.slide(inputs[0]))

    def weights(self, *inputs: Shape) -> WeightShapes:
        weight = (self.width, inputs[0].channels // self.groups, *self.kernel)
        return _with_bias(weight, self.width, self.bias)

    def macs(self, *inputs: Shape) -> int:
        return prod(self.weights(*inputs)["weight"]) * prod(self.slide(inputs[0]))

    def _mode(self) -> str:
        return "zeros" if all(surely(zeros == 0) for zeros in self.zeros()) else self.padding_mode

    def _pads_itself(self) -> bool:
        """Torch's own layer pads unevenly only at stride 1."""
        return self.follows_size() or (self.is_uneven() and not is_unit(self.stride))

    def meaning(self) -> dict[str, Any]:
        return super().meaning() | {"padding_mode": self._mode()}

    def saves(self, *inputs: Shape) -> Saves:
        if self._mode() in ("reflect", "replicate"):
            return "tracked_input"
        return "nothing" if self.is_uneven() or self._mode() == "circular" else "input"

    def scratch(self, *inputs: Shape) -> int:
        """Any padding but even zeros makes a copy, which the convolution keeps."""
        if self._mode() != "zeros" or self._pads_itself():
            return self.padded_size(inputs[0])
        sides = [side + z % 2 for side, z in zip(inputs[0].sides, self.zeros(), strict=True)]
        return inputs[0].channels * prod(sides) * self.is_uneven()

    def warning(self, shape: Shape) -> tuple[str, str] | None:
        sides = zip(self.window(), self.stride, strict=True)
        if self.padding != "same" or not any(w == s > 2 and w % 2 == 0 for w, s in sides):
            return None
        return (
            f"`same` padding shifts these {show(self.kernel)} patches off the corner of the map",
            "write `padding = valid` to cut the map into patches",
        )

    def is_depthwise(self, *inputs: Shape) -> bool:
        return 1 < self.groups == inputs[0].channels

    def caption(self) -> str:
        parts = [f"{show(self.kernel)} conv", str(self.width)]
        parts += [f"/{show_folded(self.stride)}"] * (not is_unit(self.stride))
        parts += [f"{self.groups} groups"] * (self.groups != 1)
        parts += [f"dilation {show_folded(self.dilation)}"] * (not is_unit(self.dilation))
        return ", ".join(parts)

    def module(self, *inputs: Shape) -> Code:
        zeros, pads_itself = self.zeros(), self._pads_itself()
        padding = "same" if self.is_uneven() else folded(tuple([z // 2 for z in zeros]))
        layer = call(
            f"{'Same' if pads_itself else 'nn.'}Conv{len(zeros)}d",
            Constant("in_channels", inputs[0].channels),
            Constant("out_channels", self.width),
            Constant("kernel_size", folded(self.kernel)),
            option("stride", folded(self.stride), 1),
            option("padding", 0 if pads_itself else padding, 0),
            option("dilation", folded(self.dilation), 1),
            option("groups", self.groups, 1),
            option("bias", self.bias, True),
            option("padding_mode", self._mode(), "zeros"),
            option("tensorflow", self.follows_size(), False),
        )
        return _initialised(layer, self.init)


class StandardisedConv(Conv):
    """A `conv` whose filters are each shifted and scaled to mean 0 and variance 1 before use."""

    name = "standardised_conv"

    eps: Epsilon = 1e-6

    def infer(self, *inputs: Shape) -> Shape:
        if self.padding_mode != "zeros":
            raise Fault(f"`{self.name}` pads with zeros only", "put `pad` before it")
        return super().infer(*inputs)

    def _pads_itself(self) -> bool:
        return self.is_uneven()

    def caption(self) -> str:
        return super().caption().replace("conv", "standardised conv")

    def module(self, *inputs: Shape) -> Code:
        return call("StandardisedConv", super().module(*inputs), Constant("eps", self.eps))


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
