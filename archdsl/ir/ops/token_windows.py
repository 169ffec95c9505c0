"""Cuts a grid of tokens into windows, and joins them again."""

from collections.abc import Sequence
from typing import TypeVar

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Constant, Operand, X, call
from archdsl.ir.op import Op
from archdsl.ir.ops.tokens import Regrouping, refuse_windows
from archdsl.ir.options import Flag, Margin, PerSide
from archdsl.ir.reach import Reads
from archdsl.ir.shapes import Shape, Tokens, Windows, require_kind, show, show_folded
from archdsl.ir.sizes import now, smaller

_Op = TypeVar("_Op", bound=Op)


def spread(op: _Op, sides: Sequence[int]) -> _Op:
    """The operation with one entry for each of a grid's sides in its options."""
    values = {}
    for name, value in op.values.items():
        if op.options[name].kind.per_side:
            if len(value) not in (1, len(sides)):
                raise Fault(
                    f"`{name}` of `{op.name}` has {len(value)} numbers, "
                    f"but its tokens lie in {show(sides)}",
                    "give one number, or one for each side",
                )
            values[name] = value * (len(sides) // len(value))
    return op.with_values(values)


class ToWindows(Regrouping):
    """Cuts a grid or a sequence into windows of `size`, after rolling it back by `shift`.

    Zeros fill the last windows. Along a side that is no longer than `size`, the window is that
    side and nothing is rolled. With `interleaved`, a window holds the tokens that are `size`
    apart. H×W×C becomes windows down × windows across × rows × columns × C.
    """

    name = "windows"
    keeps = "nothing"

    size: PerSide
    shift: Margin = (0,)
    interleaved: Flag = False

    def fitted(self, *inputs: Shape) -> "ToWindows":
        if inputs[0].sides:
            raise Fault(
                f"`windows` needs tokens, but gets {inputs[0].noun} of {show(inputs[0])}",
                "put `grid` before it, or run it in `over_positions { … }`",
            )
        require_kind(inputs[0], self.name, Tokens)
        refuse_windows(inputs[0], self.name)
        return spread(self, inputs[0].positions)

    def infer(self, *inputs: Shape) -> Shape:
        if any(now(step) >= now(size) for step, size in zip(self.shift, self.size, strict=True)):
            raise Fault(
                f"a shift of {show_folded(self.shift)} is too far "
                f"for windows of {show_folded(self.size)}",
                f"the usual shift is half a window: {show_folded([s // 2 for s in self.size])}",
            )
        if any(map(now, self.shift)) and self.interleaved:
            raise Fault("interleaved windows cannot be shifted", "leave out `shift`")
        pairs = list(zip(inputs[0].positions, self.size, strict=True))
        counts = [(side + size - 1) // size for side, size in pairs]
        window = [smaller(size, side) for side, size in pairs]
        sides = (*window, *counts) if self.interleaved else (*counts, *window)
        return Windows((*sides, inputs[0].channels))

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        """What runs in an interleaved window reaches from edge to edge."""
        return "whole" if self.interleaved else "point"

    def caption(self) -> str:
        shift = f", shift {show_folded(self.shift)}" * (self.shift.count(0) < len(self.shift))
        kind = "windows interleaved by" if self.interleaved else "windows of"
        return f"{kind} {show_folded(self.size)}{shift}"

    def function(self, *inputs: Shape) -> Code:
        if self.interleaved:
            return call("to_interleaved", X, Constant("size", self.size))
        return call("to_windows", X, Constant("size", self.size), Constant("shift", self.shift))


class JoinWindows(Regrouping):
    """Undoes `windows`, given the label `like` of the grid that they were cut from."""

    name = "join_windows"
    operands = ("like",)
    size_ports = (1,)
    keeps = "nothing"

    shift: Margin = (0,)
    interleaved: Flag = False

    def fitted(self, *inputs: Shape) -> "JoinWindows":
        require_kind(inputs[0], self.name, Windows)
        require_kind(inputs[1], "join_windows(like)", Tokens)
        refuse_windows(inputs[1], "join_windows(like)")
        return spread(self, inputs[1].positions)

    def infer(self, *inputs: Shape) -> Shape:
        windows, like = inputs
        assert isinstance(windows, Windows)
        counts, sizes = tuple(map(now, windows.counts)), tuple(map(now, windows.window))
        counts, sizes = (sizes, counts) if self.interleaved else (counts, sizes)
        sides = tuple(map(now, like.positions))
        needed = [-(-side // size) for side, size in zip(sides, sizes, strict=False)]
        if len(sides) != len(sizes) or tuple(needed) != counts:
            raise Fault(
                f"windows of {show(windows)} do not make up a grid of {show(sides)}",
                "`in_windows(size) { … }` cuts and joins them for you",
            )
        return like.with_channels(windows.channels)

    def function(self, *inputs: Shape) -> Code:
        if self.interleaved:
            return call("from_interleaved", X, Operand(1))
        return call("from_windows", X, Operand(1), Constant("shift", self.shift))
