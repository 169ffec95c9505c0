"""Operations that stretch, cut, pad or fold the sides of a map."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil, floor
from typing import ClassVar

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Constant, Operand, Text, X, call, option
from archdsl.ir.op import Category, Op, Saves, same_as
from archdsl.ir.ops.windows import require_groups, require_margins
from archdsl.ir.options import Count, Fill, Flag, Interpolation, Margin, PerSide, Resampling
from archdsl.ir.reach import Reach, Reads, scaled, sliding
from archdsl.ir.shapes import Map, MisalignedFault, Shape, Stride, folded, ratio, show, show_folded

_HALF = Fraction(1, 2)
_TORCH_PADS = {
    "zeros": "Zero",
    "reflect": "Reflection",
    "replicate": "Replication",
    "circular": "Circular",
}


class _Resizing(Op):
    category: ClassVar[Category] = "resize"
    takes = (Map,)
    keeps: ClassVar[Saves] = "nothing"

    def _interpolated(self, inputs: Sequence[Shape], mode: str, corners: bool = False) -> Reads:
        def reach(source: int, result: int) -> Reach:
            step = Fraction(source - 1, max(result - 1, 1)) if corners else Fraction(source, result)
            if mode == "nearest":
                return scaled(step, lambda i: (floor(i * step), floor(i * step)))
            shift = 0 if corners else _HALF * (step - 1)
            return scaled(step, lambda i: (floor(i * step + shift), ceil(i * step + shift)))

        return tuple(map(reach, inputs[0].sides, self.infer(*inputs).sides))


def _torch_mode(mode: str, shape: Shape) -> Code:
    linear = ("linear", "bilinear", "trilinear")[len(shape.sides) - 1]
    return option("mode", linear if mode == "bilinear" else mode, "nearest")


class Upsample(_Resizing):
    """Enlarges a map `scale` times. `bilinear` is linear along each side, however many."""

    name = "upsample"

    scale: PerSide
    mode: Interpolation = "nearest"
    align_corners: Flag = False

    def infer(self, *inputs: Shape) -> Shape:
        if self.mode == "nearest" and self.align_corners:
            raise Fault("`align_corners` needs `mode = bilinear`")
        sides = zip(inputs[0].sides, self.scale, strict=True)
        return Map.of(inputs[0].channels, [side * scale for side, scale in sides])

    def step(self, *inputs: Shape) -> Stride:
        return tuple([ratio(1, scale) for scale in self.scale])

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return self._interpolated(inputs, self.mode, self.align_corners)

    def caption(self) -> str:
        return f"upsample ×{show_folded(self.scale)}"

    def module(self, *inputs: Shape) -> Code:
        return call(
            "nn.Upsample",
            option("scale_factor", folded(self.scale)),
            _torch_mode(self.mode, inputs[0]),
            option("align_corners", self.align_corners, False),
        )


class ResizeTo(_Resizing):
    """Resizes a map to a fixed `size`. `bicubic` and `antialias` need two sides."""

    name = "resize_to"

    size: PerSide
    mode: Resampling = "nearest"
    align_corners: Flag = False
    antialias: Flag = False

    def infer(self, *inputs: Shape) -> Shape:
        if self.mode == "nearest" and (self.align_corners or self.antialias):
            raise Fault("`align_corners` and `antialias` need `mode = bilinear` or `bicubic`")
        if len(self.size) != 2 and (self.mode == "bicubic" or self.antialias):
            raise Fault(f"`bicubic` and `antialias` need two sides, not {show(inputs[0].sides)}")
        return Map.of(inputs[0].channels, self.size)

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        if self.mode == "bicubic" or self.antialias:
            return "unknown"
        return self._interpolated(inputs, self.mode, self.align_corners)

    def caption(self) -> str:
        return f"resize to {show(self.size)}"

    def function(self, *inputs: Shape) -> Code:
        return call(
            "F.interpolate",
            X,
            Constant("size", self.size),
            _torch_mode(self.mode, inputs[0]),
            option("align_corners", self.align_corners, False),
            option("antialias", self.antialias, False),
        )


class _Like(_Resizing):
    operands = ("like",)
    size_ports = (1,)

    def infer(self, *inputs: Shape) -> Shape:
        if len(inputs[0].sides) != len(inputs[1].sides):
            raise Fault(
                f"`{self.name}` cannot give {show(inputs[0])} the sides of {show(inputs[1])}"
            )
        return inputs[1].with_channels(inputs[0].channels)


class Resize(_Like):
    """Resizes a map to the sides of the label `like`, at any input size."""

    name = "resize"

    mode: Interpolation = "nearest"

    def carrier(self, *inputs: Shape) -> int:
        return 1

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return self._interpolated(inputs, self.mode)

    def function(self, *inputs: Shape) -> Code:
        size = Text("{}.shape[2:]", (Operand(1),))
        return call("F.interpolate", X, size, _torch_mode(self.mode, inputs[0]))


class Crop(_Like):
    """Cuts the centre of a map down to the sides of the label `like`."""

    name = "crop"
    keeps = "view"

    def infer(self, *inputs: Shape) -> Shape:
        result = super().infer(*inputs)
        if any(side < wanted for side, wanted in zip(inputs[0].sides, result.sides, strict=True)):
            raise MisalignedFault(
                f"`crop` cannot cut {show(result.sides)} out of a {show(inputs[0])} map",
                "`resize` can enlarge a map",
            )
        return result

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        sides = zip(inputs[0].sides, inputs[1].sides, strict=True)
        return tuple([sliding((side - wanted) // 2, 1, 1) for side, wanted in sides])

    def function(self, *inputs: Shape) -> Code:
        return call("crop_like", X, Operand(1), option("sides", len(inputs[0].sides), 2))


class ZeroPad(_Resizing):
    """Adds zeros `before` (top, left) and `after` (bottom, right) a map."""

    name = "zero_pad"
    category = "shape"

    before: Margin
    after: Margin = same_as("before")

    def infer(self, *inputs: Shape) -> Shape:
        sides = zip(inputs[0].sides, self.before, self.after, strict=True)
        return Map.of(inputs[0].channels, map(sum, sides))

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return tuple([sliding(-zeros, 1, 1) for zeros in self.before])

    def _built(self, kind: str) -> Code:
        ends = zip(self.before[::-1], self.after[::-1], strict=True)
        edges = tuple([zeros for both in ends for zeros in both])
        return call(f"nn.{kind}Pad{len(self.before)}d", Constant("padding", folded(edges)))

    def module(self, *inputs: Shape) -> Code:
        return self._built("Zero")


class Pad(ZeroPad):
    """As `zero_pad`, with any `mode` of filling the margin.

    `reflect` mirrors the map about its edge, `replicate` repeats the edge, and `circular` wraps
    around to the other end.
    """

    name = "pad"

    mode: Fill = "zeros"

    def infer(self, *inputs: Shape) -> Shape:
        for margins in (self.before, self.after):
            require_margins(self.name, self.mode, inputs[0], margins)
        return super().infer(*inputs)

    def saves(self, *inputs: Shape) -> Saves:
        return "input" if self.mode in ("reflect", "replicate") else "nothing"

    def caption(self) -> str:
        return "zero pad" if self.mode == "zeros" else f"{self.mode} pad"

    def module(self, *inputs: Shape) -> Code:
        return self._built(_TORCH_PADS[self.mode])


class _Shuffle(_Resizing):
    torch_class: ClassVar[str]

    scale: Count

    def module(self, *inputs: Shape) -> Code:
        scale, sides = Constant("scale", self.scale), len(inputs[0].sides)
        if sides == 2:
            return call(f"nn.{self.torch_class}", scale)
        return call(f"{self.torch_class}Nd", scale, option("sides", sides))


class PixelShuffle(_Shuffle):
    """Moves channels into space: C·scale² × H × W becomes C × H·scale × W·scale."""

    name, torch_class = "pixel_shuffle", "PixelShuffle"

    def infer(self, *inputs: Shape) -> Shape:
        channels, sides = inputs[0].channels, inputs[0].sides
        cell = self.scale ** len(sides)
        require_groups(self.name, cell, None, input=channels)
        return Map.of(channels // cell, [side * self.scale for side in sides])

    def step(self, *inputs: Shape) -> Stride:
        return (ratio(1, self.scale),) * len(inputs[0].sides)

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return self._interpolated(inputs, "nearest")


class PixelUnshuffle(_Shuffle):
    """Moves space into channels: the inverse of `pixel_shuffle`."""

    name, torch_class = "pixel_unshuffle", "PixelUnshuffle"

    def infer(self, *inputs: Shape) -> Shape:
        channels, sides = inputs[0].channels, inputs[0].sides
        if any(side % self.scale for side in sides):
            raise MisalignedFault(
                f"`{self.name}` cannot cut a {show(inputs[0])} map into squares of {self.scale}"
            )
        return Map.of(channels * self.scale ** len(sides), [side // self.scale for side in sides])

    def step(self, *inputs: Shape) -> Stride:
        return (self.scale,) * len(inputs[0].sides)

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return (sliding(0, self.scale, self.scale),) * len(inputs[0].sides)
