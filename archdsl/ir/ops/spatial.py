"""Operations that change the rows and columns of a map."""

from fractions import Fraction
from typing import ClassVar

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Operand, Text, Value, X, call, option, pair
from archdsl.ir.op import Op, same_as
from archdsl.ir.ops.windows import require_groups, slide, total_padding
from archdsl.ir.options import Count, Flag, Interpolation, Margin, Padding, Pair
from archdsl.ir.shapes import MisalignedFault, Shape, Stride, require_rank, show, show_pair


class _OnMaps(Op):
    """Keeps the channels, and has a rule for the other two sides."""

    def infer(self, *inputs: Shape) -> Shape:
        for shape in inputs:
            require_rank(shape, 3, self.name)
        return (inputs[0][0], *self._sides(*inputs))

    def _sides(self, *inputs: Shape) -> Shape:
        raise NotImplementedError


class _Pool(_OnMaps):
    category = "pool"

    kernel: Pair
    stride: Pair = same_as("kernel")
    padding: Padding = (0, 0)
    ceil: Flag = False

    def _zeros(self) -> tuple[int, int]:
        zeros = total_padding(self.padding, self.kernel, self.stride)
        if any(z % 2 or z > k for z, k in zip(zeros, self.kernel, strict=True)):
            raise Fault(
                f"`{self.name}` pads evenly, by at most half its {show(self.kernel)} kernel",
                "use less padding, or put `zero_pad` before it",
            )
        return zeros

    def _sides(self, *inputs: Shape) -> Shape:
        return slide(self.name, inputs[0], self.kernel, self.stride, self._zeros(), self.ceil)

    def step(self, *inputs: Shape) -> Stride:
        return self.stride

    def window(self, *inputs: Shape) -> tuple[int, int]:
        return self.kernel

    def caption(self) -> str:
        stride = f", /{show_pair(self.stride)}" if self.stride != (1, 1) else ""
        return f"{show(self.kernel)} {super().caption()}{stride}"

    def _arguments(self) -> tuple[Code, ...]:
        rows, columns = self._zeros()
        return (
            Value("kernel_size", pair(self.kernel)),
            option("stride", pair(self.stride)),
            option("padding", pair((rows // 2, columns // 2)), 0),
            option("ceil_mode", self.ceil, False),
        )


class MaxPool(_Pool):
    """The largest value in each window. With `ceil`, a last partial window counts."""

    name = "max_pool"

    def module(self, *inputs: Shape) -> Code:
        return call("nn.MaxPool2d", *self._arguments())


class AvgPool(_Pool):
    """The mean of each window. Padding counts as zeros unless `count_padding` is false."""

    name = "avg_pool"

    count_padding: Flag = True

    def module(self, *inputs: Shape) -> Code:
        counted = option("count_include_pad", self.count_padding, True)
        return call("nn.AvgPool2d", *self._arguments(), counted)


class GlobalAvgPool(_OnMaps):
    """The mean of each channel, as a C×1×1 map."""

    name = "global_avg_pool"
    category = "pool"
    torch_class: ClassVar[str] = "nn.AdaptiveAvgPool2d"

    def _sides(self, *inputs: Shape) -> tuple[int, int]:
        return (1, 1)

    def window(self, *inputs: Shape) -> None:
        return None

    def module(self, *inputs: Shape) -> Code:
        return call(self.torch_class, Value("size", pair(self._sides())))


class GlobalMaxPool(GlobalAvgPool):
    """The largest value of each channel, as a C×1×1 map."""

    name = "global_max_pool"
    torch_class = "nn.AdaptiveMaxPool2d"


class AdaptiveAvgPool(GlobalAvgPool):
    """Average pooling to a fixed `size`, whatever the input's."""

    name = "adaptive_avg_pool"

    size: Pair

    def _sides(self, *inputs: Shape) -> tuple[int, int]:
        return self.size

    def caption(self) -> str:
        return f"{super().caption().removeprefix('adaptive ')} to {show(self.size)}"


class AdaptiveMaxPool(AdaptiveAvgPool):
    """Max pooling to a fixed `size`, whatever the input's."""

    name = "adaptive_max_pool"
    torch_class = GlobalMaxPool.torch_class


class Subsample(_OnMaps):
    """Keeps every `stride`-th row and column, starting with the first."""

    name = "subsample"
    category = "pool"

    stride: Pair

    def _sides(self, *inputs: Shape) -> Shape:
        return slide(self.name, inputs[0], (1, 1), self.stride, (0, 0))

    def step(self, *inputs: Shape) -> Stride:
        return self.stride

    def is_identity(self, *inputs: Shape) -> bool:
        return self.stride == (1, 1)

    def caption(self) -> str:
        return f"subsample, /{show_pair(self.stride)}"

    def function(self, *inputs: Shape) -> Code:
        return Text("{}[:, :, ::{}, ::{}]", (X, *(Value("stride", s) for s in self.stride)))


class Upsample(_OnMaps):
    """Enlarges a map `scale` times."""

    name = "upsample"
    category = "resize"

    scale: Pair
    mode: Interpolation = "nearest"
    align_corners: Flag = False

    def _sides(self, *inputs: Shape) -> Shape:
        if self.align_corners and self.mode == "nearest":
            raise Fault("`align_corners` needs `mode = bilinear`")
        return (inputs[0][1] * self.scale[0], inputs[0][2] * self.scale[1])

    def step(self, *inputs: Shape) -> Stride:
        return (Fraction(1, self.scale[0]), Fraction(1, self.scale[1]))

    def window(self, *inputs: Shape) -> tuple[int, int]:
        return (1, 1) if self.mode == "nearest" else (2, 2)

    def caption(self) -> str:
        return f"upsample ×{show_pair(self.scale)}"

    def module(self, *inputs: Shape) -> Code:
        return call(
            "nn.Upsample",
            option("scale_factor", pair(self.scale)),
            option("mode", self.mode, "nearest"),
            option("align_corners", self.align_corners, False),
        )


class Resize(_OnMaps):
    """Resizes a map to the rows and columns of the label `like`, at any input size."""

    name = "resize"
    category = "resize"
    operands = ("like",)

    mode: Interpolation = "nearest"

    def _sides(self, *inputs: Shape) -> Shape:
        return inputs[1][1:]

    def carrier(self, *inputs: Shape) -> int:
        return 1

    def function(self, *inputs: Shape) -> Code:
        size = Text("{}.shape[2:]", (Operand(1),))
        return call("F.interpolate", X, size, option("mode", self.mode, "nearest"))


class Crop(_OnMaps):
    """Cuts the centre of a map down to the rows and columns of the label `like`."""

    name = "crop"
    category = "resize"
    operands = ("like",)

    def _sides(self, *inputs: Shape) -> Shape:
        if inputs[0][1] < inputs[1][1] or inputs[0][2] < inputs[1][2]:
            raise MisalignedFault(
                f"`crop` cannot cut {show(inputs[1][1:])} out of a {show(inputs[0])} map",
                "`resize` can enlarge a map",
            )
        return inputs[1][1:]

    def function(self, *inputs: Shape) -> Code:
        return call("crop_like", X, Operand(1))


class ZeroPad(_OnMaps):
    """Adds zeros `before` (top, left) and `after` (bottom, right) a map."""

    name = "zero_pad"
    category = "shape"

    before: Margin
    after: Margin = same_as("before")

    def _sides(self, *inputs: Shape) -> Shape:
        return tuple(map(sum, zip(inputs[0][1:], self.before, self.after, strict=True)))

    def module(self, *inputs: Shape) -> Code:
        edges = (self.before[1], self.after[1], self.before[0], self.after[0])
        return call("nn.ZeroPad2d", Value("padding", edges))


class PixelShuffle(Op):
    """Moves channels into space: C·scale² × H × W becomes C × H·scale × W·scale."""

    name = "pixel_shuffle"
    category = "resize"

    scale: Count

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 3, self.name)
        channels, rows, columns = inputs[0]
        require_groups(self.name, self.scale**2, None, input=channels)
        return (channels // self.scale**2, rows * self.scale, columns * self.scale)

    def step(self, *inputs: Shape) -> Stride:
        return (Fraction(1, self.scale), Fraction(1, self.scale))

    def module(self, *inputs: Shape) -> Code:
        return call("nn.PixelShuffle", Value("scale", self.scale))


class PixelUnshuffle(Op):
    """Moves space into channels: the inverse of `pixel_shuffle`."""

    name = "pixel_unshuffle"
    category = "resize"

    scale: Count

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 3, self.name)
        channels, rows, columns = inputs[0]
        if rows % self.scale or columns % self.scale:
            raise MisalignedFault(
                f"`{self.name}` cannot cut a {show(inputs[0])} map into squares of {self.scale}"
            )
        return (channels * self.scale**2, rows // self.scale, columns // self.scale)

    def step(self, *inputs: Shape) -> Stride:
        return self.window()

    def window(self, *inputs: Shape) -> tuple[int, int]:
        return (self.scale, self.scale)

    def module(self, *inputs: Shape) -> Code:
        return call("nn.PixelUnshuffle", Value("scale", self.scale))
