"""Operations that join tensors."""

from collections.abc import Sequence
from math import prod
from typing import Self

from archdsl.diagnostics import Fault, Note
from archdsl.ir.code import Call, Code, Operand, Text, X, call, option
from archdsl.ir.op import Op, TorchArguments
from archdsl.ir.shapes import Map, MisalignedFault, Shape, is_unit, show
from archdsl.ir.sizes import larger, may_differ, now, surely


def _mismatch(message: str, hint: str, inputs: tuple[Shape, ...], sign: str = "") -> Fault:
    """`sign` is the operator that does the same, and broadcasts."""
    notes = [Note(f"branch {i} gives {show(shape)}") for i, shape in enumerate(inputs, 1)]
    small, *_, full = sorted(inputs, key=lambda shape: shape.size)
    one_position = prod(small.positions) == 1 and max(full.positions, default=0) > 2
    if sign and one_position and small.channels == full.channels:
        hint = f"write `a {sign} b`, which repeats the smaller branch at every position"
        return Fault(message, hint, notes=notes)
    if all(shape.sides for shape in inputs) and len({shape.sides for shape in inputs}) > 1:
        return MisalignedFault(message, "check each branch's strides and padding", notes=notes)
    return Fault(message, hint, notes=notes)


def _aligned(inputs: tuple[Shape, ...]) -> bool:
    """Whether the tensors differ at most in their channels."""
    first = inputs[0]
    return all(
        shape.channel_dim == first.channel_dim and shape.positions == first.positions
        for shape in inputs[1:]
    )


def _may_differ(first: Shape, second: Shape) -> bool:
    return any(map(may_differ, first, second))


def _operands(inputs: tuple[Shape, ...]) -> tuple[Code, ...]:
    return tuple(Operand(i) for i in range(len(inputs)))


class Add(Op):
    """The sum of chains that each run on the same input. It never broadcasts."""

    name = "add"
    category = "merge"
    torch_calls = "add"
    torch_parameters = "input other"
    branches = (2, None)
    commutes, sign, keeps = True, "+", "nothing"

    @classmethod
    def from_torch(cls, given: TorchArguments) -> Self | None:
        shapes = [getattr(given[name], "shape", None) for name in ("input", "other")]
        return cls() if shapes[0] == shapes[1] else None

    def infer(self, *inputs: Shape) -> Shape:
        if not _aligned(inputs) or any(s.channels != inputs[0].channels for s in inputs[1:]):
            hint = "a 1×1 `conv` or `pad_channels` changes a branch's channels"
            raise _mismatch("`add` needs branches of one shape", hint, inputs, "+")
        return inputs[0]

    def function(self, *inputs: Shape) -> Code:
        if len(inputs) > 4 or any(_may_differ(inputs[0], shape) for shape in inputs[1:]):
            return call("add_alike", Call("[", _operands(inputs)))
        return Text(" + ".join(["{}"] * len(inputs)), _operands(inputs), loose=True)


class Concat(Op):
    """The channels of chains that each run on the same input, in order."""

    name = "concat"
    category = "merge"
    torch_calls = "cat concat"
    torch_parameters = "tensors dim"
    branches = (1, None)
    keeps = "nothing"

    @classmethod
    def from_torch(cls, given: TorchArguments) -> Self | None:
        return cls() if given.get("dim", 0) % len(given["tensors"][0].shape) == 1 else None

    def infer(self, *inputs: Shape) -> Shape:
        if not _aligned(inputs):
            message = "`concat` needs branches that differ only in their channels"
            raise _mismatch(message, "`flatten` turns any branch into a vector", inputs)
        return inputs[0].with_channels(sum([shape.channels for shape in inputs]))

    def is_identity(self, *inputs: Shape) -> bool:
        return len(inputs) == 1

    def function(self, *inputs: Shape) -> Code:
        return call("torch.cat", Call("[", _operands(inputs)), option("dim", inputs[0].channel_dim))


class Mul(Op):
    """The product of two chains. One may be a gate: C×1×1 for channels, or 1×H×W for positions."""

    name = "mul"
    category = "merge"
    branches = (2, 2)
    commutes, sign, keeps = True, "×", "factors"

    def carrier(self, *inputs: Shape) -> int:
        return int(prod(map(now, inputs[1])) > prod(map(now, inputs[0])))

    def is_gate(self, port: int, inputs: Sequence[Shape]) -> bool:
        carrier, shape = self.carrier(*inputs), inputs[port]
        pooled = bool(shape.sides) and is_unit(shape.sides)
        return port != carrier and (pooled or shape != inputs[carrier])

    def infer(self, *inputs: Shape) -> Shape:
        carrier = self.carrier(*inputs)
        full, gate = inputs[carrier], inputs[1 - carrier]
        maps = len(full.sides) == len(gate.sides) > 0
        if now(gate.channels) == now(full.channels):
            fits = gate.channels == full.channels and (
                (maps and is_unit(gate.sides)) or _aligned(inputs)
            )
        else:
            fits = maps and gate.channels == 1 and _aligned(inputs)
        if not fits:
            message = "`mul` needs branches of one shape, or a map and its gate"
            hint = f"a gate for {show(full)} is {show([full.channels, *[1] * len(full.positions)])}"
            fault = _mismatch(message, hint, inputs, "*")
            if any(shape.sides and is_unit(shape.sides) for shape in inputs):
                raise Fault(message, hint, notes=fault.notes)
            raise fault
        return Map.of(full.channels, map(larger, full.sides, gate.sides)) if maps else full

    def function(self, *inputs: Shape) -> Code:
        pooled = any(s.sides and all(surely(side == 1) for side in s.sides) for s in inputs)
        if not pooled and _may_differ(*inputs):
            return call(
                "multiply_alike", *_operands(inputs), option("maps", bool(inputs[0].sides), True)
            )
        return Text("{} * {}", _operands(inputs), loose=True)


class Fallback(Op):
    """An optional input, or the tensor that stands in when the caller leaves it out."""

    hidden = True
    name = "fallback"
    category = "merge"
    takes = (Shape,)
    keeps = "view"

    def infer(self, *inputs: Shape) -> Shape:
        if not inputs[0].matches(inputs[1]):
            raise Fault(f"this input is {show(inputs[0])}, but its fallback is {show(inputs[1])}")
        return inputs[0]

    def caption(self) -> str:
        return "input, if given"

    def function(self, *inputs: Shape) -> Code:
        return call("given_or", X, Operand(1))
