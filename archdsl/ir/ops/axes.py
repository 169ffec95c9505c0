"""Operations along one named axis."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar

from archdsl.diagnostics import Fault, did_you_mean, listed
from archdsl.ir.code import Call, Code, Constant, Operand, Text, X, call, option
from archdsl.ir.op import Category, Op, Saves
from archdsl.ir.ops.reductions import named_axes
from archdsl.ir.ops.tokens import refuse_windows
from archdsl.ir.options import Axes, Count, Flag, Index, Table, WrittenShape
from archdsl.ir.reach import Reads
from archdsl.ir.shapes import Map, MisalignedFault, Shape, VanishedFault, show
from archdsl.ir.sizes import now


class _Along(Op):
    category: ClassVar[Category] = "shape"
    keeps = "nothing"

    along: Axes

    def axis(self, shape: Shape) -> int:
        """Counted without the batch."""
        known = {name: axes[0] for name, axes in named_axes(shape).items() if name != "positions"}
        if self.along not in known:
            raise Fault(
                f"`{self.name}` finds no axis `{self.along}` in {shape.noun} of {show(shape)}",
                did_you_mean(self.along, known) or f"it has {listed(known)}",
            )
        return known[self.along]

    def _resized(self, shape: Shape, size: int) -> Shape:
        if self.along != "channels":
            refuse_windows(shape, self.name)
        axis = self.axis(shape)
        return type(shape)((*shape[:axis], size, *shape[axis + 1 :]))

    def _dim(self, shape: Shape) -> Constant:
        return Constant("dim", self.axis(shape) + 1)

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return "point" if self.along == "channels" else "whole"

    def caption(self) -> str:
        return f"{self.name} {self.along}"


class Slice(_Along):
    """Every `stride`-th place from `start` up to `stop`, `along` one axis: `slice("rows", 1, -1)`.

    Axes are named as for `mean`. A negative place counts from the end, and a `stop` of 0 is the
    end. With `groups`, the axis is cut into that many equal parts, and each of them is sliced.
    """

    name = "slice"

    start: Index = 0
    stop: Index = 0
    stride: Count = 1
    groups: Count = 1

    def infer(self, *inputs: Shape) -> Shape:
        whole = inputs[0][self.axis(inputs[0])]
        if now(whole) % now(self.groups):
            raise MisalignedFault(f"`slice` cannot cut {now(whole)} into {self.groups} groups")
        size = whole // self.groups
        first = self.start + size if self.start < 0 else self.start
        last = self.stop + size if self.stop <= 0 else self.stop
        if not 0 <= first < last <= size:
            raise VanishedFault(
                f"`slice` cannot take {self.start} to {self.stop} of {now(size)} {self.along}"
            )
        count = (last - first + self.stride - 1) // self.stride
        return self._resized(inputs[0], count * self.groups)

    def saves(self, *inputs: Shape) -> Saves:
        return "view" if self.groups == 1 else "nothing"

    def function(self, *inputs: Shape) -> Code:
        ends = Constant("start", self.start), Constant("stop", self.stop)
        more = option("stride", self.stride, 1), option("groups", self.groups, 1)
        return call("slice_along", X, self._dim(inputs[0]), *ends, *more)


class Roll(_Along):
    """Moves every value `shift` places on `along` one axis. Those that fall off start it again."""

    name = "roll"

    shift: Index

    def infer(self, *inputs: Shape) -> Shape:
        self.axis(inputs[0])
        return inputs[0]

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.roll({}, {})", (X, Constant("shift", self.shift), self._dim(inputs[0])))


class Take(_Along):
    """The values at a list of `places` `along` one axis, as in `take("channels", [2, 1, 0])`."""

    name = "take"

    places: Table

    def infer(self, *inputs: Shape) -> Shape:
        size = now(inputs[0][self.axis(inputs[0])])
        for place in self.places:
            if place % 1 or not 0 <= place < size:
                raise Fault(f"`take` finds no place {place:g} among {size}", "they count from 0")
        return self._resized(inputs[0], len(self.places))

    def function(self, *inputs: Shape) -> Code:
        places = Call("[", tuple([Constant("place", place) for place in self.places]))
        return call("take_along", X, self._dim(inputs[0]), places)


class Join(_Along):
    """Puts `other` after the running tensor, `along` an axis. `concat` is this for channels."""

    name = "join"
    category = "merge"
    operands = ("other",)

    def infer(self, *inputs: Shape) -> Shape:
        if len({(type(shape), len(shape)) for shape in inputs}) > 1 or any(
            self._resized(shape, 1) != self._resized(inputs[0], 1) for shape in inputs
        ):
            raise MisalignedFault(
                f"`join` needs tensors that differ only in their {self.along}, "
                f"but gets {show(inputs[0])} and {show(inputs[1])}"
            )
        return self._resized(inputs[0], sum([shape[self.axis(shape)] for shape in inputs]))

    def function(self, *inputs: Shape) -> Code:
        parts = Call("[", tuple(map(Operand, range(len(inputs)))))
        return call("torch.cat", parts, option("dim", self.axis(inputs[0]) + 1))


class ByOffset(Op):
    """Spreads heads × offsets over the pairs of positions in `sides`: heads × queries × keys.

    It makes a `score_bias` from a table that is computed, or that `relative_bias` does not have.
    Offsets run row by row, from the most negative, or from 0 if they are `unsigned`. Queries lie
    `stride` apart. A `class_token` has three more: as the query, as the key, and as both.
    """

    name = "by_offset"
    category = "embedding"
    takes = (Map,)
    keeps = "nothing"

    sides: WrittenShape
    unsigned: Flag = False
    stride: Count = 1
    class_token: Flag = False

    def offsets(self) -> int:
        each = [side if self.unsigned else 2 * side - 1 for side in self.sides]
        return prod(each) + 3 * self.class_token

    def infer(self, *inputs: Shape) -> Shape:
        if tuple(map(now, inputs[0].sides)) != (now(self.offsets()),):
            raise Fault(
                f"`by_offset` needs heads × {now(self.offsets())} offsets, "
                f"but gets {show(inputs[0])}"
            )
        queries = prod([(side + self.stride - 1) // self.stride for side in self.sides])
        counts = queries, prod(self.sides)
        return Map.of(inputs[0].channels, [count + self.class_token for count in counts])

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return "all"

    def function(self, *inputs: Shape) -> Code:
        return call(
            "spread_by_offset",
            X,
            Constant("sides", self.sides),
            option("unsigned", self.unsigned, False),
            option("stride", self.stride, 1),
            option("class_token", self.class_token, False),
        )
