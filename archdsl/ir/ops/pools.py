"""Operations that shrink a map by pooling, or by skipping positions."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil, floor, prod
from operator import lt
from typing import ClassVar, Self

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Constant, Text, X, call, option
from archdsl.ir.op import Op, Saves, TorchArguments, same_as
from archdsl.ir.ops.windows import Sides, Sliding
from archdsl.ir.options import Flag, Padding, PerSide
from archdsl.ir.reach import Reach, Reads, scaled
from archdsl.ir.shapes import (
    Map,
    Shape,
    Tokens,
    Vector,
    folded,
    is_unit,
    show,
    show_folded,
)
from archdsl.ir.sizes import surely

_INDEX = 2
"""The float32 values that an int64 index is worth."""


class _Pool(Sliding):
    category = "pool"

    kernel: PerSide
    stride: PerSide = same_as("kernel")
    padding: Padding = (0,)
    ceil: Flag = False

    @staticmethod
    def _window_of(given: TorchArguments) -> dict[str, object]:
        return {
            "kernel": given["kernel_size"],
            "stride": given.get("stride") or given["kernel_size"],
            "padding": given.get("padding", 0),
            "ceil": given.get("ceil_mode", False),
        }

    def window(self) -> Sides:
        return self.kernel

    def moves(self) -> tuple[Sides, Padding]:
        return self.stride, self.padding

    def infer(self, *inputs: Shape) -> Shape:
        if any(z > k for z, k in zip(self.zeros(), self.kernel, strict=True)):
            raise Fault(
                f"`{self.name}` pads by at most half its {show(self.kernel)} kernel",
                "use less padding, or put `pad` before it",
            )
        return Map.of(inputs[0].channels, self.slide(inputs[0], self._rounds_up()))

    def _rounds_up(self) -> bool:
        """Uneven padding leaves no window partial."""
        return False if self.is_uneven() else self.ceil

    def saves(self, *inputs: Shape) -> Saves:
        return "nothing" if self.is_uneven() else "input"

    def scratch(self, *inputs: Shape) -> int:
        return self.padded_size(inputs[0]) * self.is_uneven()

    def caption(self) -> str:
        stride = f", /{show_folded(self.stride)}" * (not is_unit(self.stride))
        return f"{show(self.kernel)} {super().caption()}{stride}"

    def _built(self, kind: str, *arguments: Code) -> Code:
        tiles = all(surely(s == k) for s, k in zip(self.stride, self.kernel, strict=True))
        zeros = (0,) if self.is_uneven() else self.zeros()
        pool = call(
            f"{kind}{len(self.kernel)}d",
            Constant("kernel_size", folded(self.kernel)),
            option("stride", None if tiles else folded(self.stride)),
            option("padding", folded(tuple([z // 2 for z in zeros])), 0),
            option("ceil_mode", self._rounds_up(), False),
            *arguments,
        )
        if not self.is_uneven():
            return pool
        return call("SamePool", pool, option("tensorflow", self.follows_size(), False))


class MaxPool(_Pool):
    """The largest value in each window. With `ceil`, a last partial window counts.

    `padding` is as for `conv`.
    """

    name = "max_pool"
    torch_calls = "max_pool1d max_pool2d max_pool3d"
    torch_parameters = "input kernel_size stride padding dilation ceil_mode return_indices"

    @classmethod
    def from_torch(cls, given: TorchArguments) -> Self | None:
        is_dilated = given.get("dilation", 1) not in (1, (1,), (1, 1), (1, 1, 1))
        return None if is_dilated or given.get("return_indices") else cls.of(cls._window_of(given))

    def scratch(self, *inputs: Shape) -> int:
        return super().scratch(*inputs) + _INDEX * self.infer(*inputs).size

    def module(self, *inputs: Shape) -> Code:
        return self._built("nn.MaxPool")


class AvgPool(_Pool):
    """The mean of each window. Padding counts as zeros unless `count_padding` is false."""

    name = "avg_pool"
    torch_calls = "avg_pool1d avg_pool2d avg_pool3d"
    torch_parameters = (
        "input kernel_size stride padding ceil_mode count_include_pad divisor_override"
    )

    count_padding: Flag = True

    @classmethod
    def from_torch(cls, given: TorchArguments) -> Self | None:
        counted = {"count_padding": given.get("count_include_pad", True)}
        return None if "divisor_override" in given else cls.of(cls._window_of(given) | counted)

    def _may_overhang(self) -> bool:
        """Whether a 3-D window may be longer than a side, which torch's own layer refuses."""
        padded = not all(surely(zeros == 0) for zeros in self.zeros())
        return len(self.kernel) == 3 and not self.is_uneven() and (padded or bool(self.ceil))

    def scratch(self, *inputs: Shape) -> int:
        """Such a window is taken in two passes."""
        if self._may_overhang() and any(map(lt, inputs[0].sides, self.kernel)):
            return prod((*inputs[0][:2], *self.infer(*inputs)[2:]))
        return super().scratch(*inputs)

    def module(self, *inputs: Shape) -> Code:
        kind = "AvgPool" if self._may_overhang() else "nn.AvgPool"
        return self._built(kind, option("count_include_pad", self.count_padding, True))


class GlobalAvgPool(Op):
    """The mean of each channel, as a C×1×1 map. Of tokens it gives a vector."""

    name = "global_avg_pool"
    category = "pool"
    takes: ClassVar[tuple[type[Shape], ...]] = (Map, Tokens)
    keeps: ClassVar[Saves] = "nothing"
    takes_largest: ClassVar[bool] = False

    def _sides(self, shape: Shape) -> Sides:
        return (1,) * len(shape.sides)

    def infer(self, *inputs: Shape) -> Shape:
        if isinstance(inputs[0], Tokens):
            return Vector((inputs[0].channels,))
        return Map.of(inputs[0].channels, self._sides(inputs[0]))

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        sides = self._sides(inputs[0])
        return "all" if is_unit(sides) else tuple(map(_bins, inputs[0].sides, sides))

    def saves(self, *inputs: Shape) -> Saves:
        return "both" if self.takes_largest and not inputs[0].sides else self.keeps

    def scratch(self, *inputs: Shape) -> int:
        return _INDEX * self.infer(*inputs).size * (self.takes_largest and bool(inputs[0].sides))

    def module(self, *inputs: Shape) -> Code | None:
        if not inputs[0].sides:
            return None
        sides, kind = self._sides(inputs[0]), "Max" if self.takes_largest else "Avg"
        return call(f"nn.Adaptive{kind}Pool{len(sides)}d", Constant("size", folded(sides)))

    def function(self, *inputs: Shape) -> Code | None:
        if inputs[0].sides:
            return None
        dims = option("dim", folded(tuple(range(1, len(inputs[0])))))
        return Text(f"{{}}.{'amax' if self.takes_largest else 'mean'}({{}})", (X, dims))


def _bins(source: int, result: int) -> Reach:
    ratio = Fraction(source, result)
    return scaled(ratio, lambda i: (floor(i * ratio), ceil((i + 1) * ratio) - 1))


class GlobalMaxPool(GlobalAvgPool):
    """The largest value of each channel, in the same shape."""

    name = "global_max_pool"
    keeps, takes_largest = "input", True


class AdaptiveAvgPool(GlobalAvgPool):
    """Average pooling to a fixed `size`, whatever the input's."""

    name = "adaptive_avg_pool"
    takes = (Map,)
    keeps = "input"

    size: PerSide

    def _sides(self, shape: Shape) -> Sides:
        return self.size

    def caption(self) -> str:
        return f"{super().caption().removeprefix('adaptive ')} to {show(self.size)}"


class AdaptiveMaxPool(AdaptiveAvgPool):
    """Max pooling to a fixed `size`, whatever the input's."""

    name = "adaptive_max_pool"
    takes_largest = True


class Subsample(Sliding):
    """Keeps every `stride`-th position along each side, starting with the first."""

    name = "subsample"
    category = "pool"
    keeps = "view"

    stride: PerSide

    def window(self) -> Sides:
        return (1,) * len(self.stride)

    def moves(self) -> tuple[Sides, Padding]:
        return self.stride, (0,) * len(self.stride)

    def infer(self, *inputs: Shape) -> Shape:
        return Map.of(inputs[0].channels, self.slide(inputs[0]))

    def is_identity(self, *inputs: Shape) -> bool:
        return is_unit(self.stride)

    def caption(self) -> str:
        return f"subsample, /{show_folded(self.stride)}"

    def function(self, *inputs: Shape) -> Code:
        steps = [Constant("stride", step) for step in self.stride]
        return Text(f"{{}}[:, :{', ::{}' * len(steps)}]", (X, *steps))
