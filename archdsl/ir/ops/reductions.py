"""Reductions over named axes. Each leaves an axis of 1, so its result broadcasts back."""

from collections.abc import Sequence
from typing import ClassVar

from archdsl.diagnostics import Fault, did_you_mean, listed
from archdsl.ir.code import Code, Constant, Text, X, call, option
from archdsl.ir.op import Op, Saves
from archdsl.ir.options import Axes
from archdsl.ir.reach import Reads, sliding
from archdsl.ir.shapes import Shape, show


def named_axes(shape: Shape) -> dict[str, list[int]]:
    """The axes that each name stands for, counted without the batch."""
    each = {name[1:]: [axis] for axis, name in enumerate(shape.axis_names())}
    positions = [axis for axis in range(len(shape)) if axis != shape.channel_dim - 1]
    return each | {"positions": positions} if positions else each


class _Reduction(Op):
    category = "pool"
    keeps: ClassVar[Saves] = "nothing"
    method: ClassVar[str]

    over: Axes

    def _axes(self, shape: Shape) -> list[int]:
        known, names = named_axes(shape), self.over.replace(",", " ").split()
        for name in names:
            if name not in known:
                raise Fault(
                    f"`{self.name}` finds no axis `{name}` in {shape.noun} of {show(shape)}",
                    did_you_mean(name, known) or f"it has {listed(known)}",
                )
        return sorted({axis for name in names for axis in known[name]})

    def _dims(self, shape: Shape) -> Constant:
        dims = tuple([axis + 1 for axis in self._axes(shape)])
        return option("dim", dims[0] if len(dims) == 1 else dims)

    def infer(self, *inputs: Shape) -> Shape:
        axes = self._axes(inputs[0])
        return type(inputs[0])([1 if i in axes else size for i, size in enumerate(inputs[0])])

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        axes, sides = self._axes(inputs[0]), inputs[0].sides
        spans = [side if axis in axes else 1 for axis, side in enumerate(sides, 1)]
        if all(axis in axes for axis in range(1, len(sides) + 1)):
            return "all"
        return tuple([sliding(0, span, span) for span in spans])

    def caption(self) -> str:
        return f"{super().caption()} over {self.over}"

    def function(self, *inputs: Shape) -> Code:
        return Text(f"{{}}.{self.method}({{}}, keepdim=True)", (X, self._dims(inputs[0])))


class Mean(_Reduction):
    """The mean `over` some axes, as in `mean("channels")` or `mean("rows columns")`.

    `positions` is every axis but the channels. Each axis that is reduced stays, with a size of 1.
    """

    name = method = "mean"


class Sum(_Reduction):
    """The total over some axes, which are named as for `mean`."""

    name = method = "sum"


class Max(_Reduction):
    """The largest value over some axes."""

    name, method, keeps = "max", "amax", "both"


class Min(_Reduction):
    """The smallest value over some axes."""

    name, method, keeps = "min", "amin", "both"


class Variance(_Reduction):
    """The mean squared distance from the mean over some axes, as the norms take it."""

    name, keeps = "variance", "input"

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.var({}, correction=0, keepdim=True)", (X, self._dims(inputs[0])))


class L2Norm(_Reduction):
    """The root of the sum of squares over some axes. Its gradient at zero is zero."""

    name, keeps = "l2_norm", "both"

    def caption(self) -> str:
        return f"L2 norm over {self.over}"

    def function(self, *inputs: Shape) -> Code:
        return call("torch.linalg.vector_norm", X, self._dims(inputs[0]), option("keepdim", True))
