"""Operations that turn maps into tokens and back, and pick or regroup tokens."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar

from archdsl.diagnostics import Fault, Note
from archdsl.ir.code import Call, Code, Constant, Operand, Text, X, call, option
from archdsl.ir.op import Category, Op, Saves
from archdsl.ir.options import Count, Index, Offset
from archdsl.ir.reach import Reads, sliding
from archdsl.ir.shapes import Map, Shape, Stride, Tokens, VanishedFault, Vector, Windows, show
from archdsl.ir.sizes import now


def require_sequence(shape: Shape, layer: str) -> None:
    refuse_windows(shape, layer)
    if len(shape) > 2:
        raise Fault(
            f"`{layer}` needs a sequence of tokens, but gets a grid of {show(shape)}",
            "put `tokens` before it",
        )


def refuse_windows(shape: Shape, layer: str) -> None:
    if isinstance(shape, Windows):
        raise Fault(
            f"`{layer}` cannot run on {shape.noun} of {show(shape)}",
            "put it before the windows are cut, or after they are joined",
        )


class Regrouping(Op):
    """It moves tokens about, and computes nothing."""

    category: ClassVar[Category] = "shape"
    takes: ClassVar[tuple[type[Shape], ...]] = (Tokens,)
    keeps: ClassVar[Saves] = "view"


class ToTokens(Regrouping):
    """A sequence with one token for each position of a map or a grid, row by row.

    A vector becomes one token. `count` and `channels` are for an input, as in
    `input tokens(197, 768)`; the layer checks them if they are given.
    """

    name = "tokens"
    takes = (Map, Tokens, Vector)

    count: Offset = 0
    channels: Offset = 0

    def infer(self, *inputs: Shape) -> Shape:
        result = Tokens((prod(inputs[0].positions), inputs[0].channels))
        stated = zip((self.count, self.channels), result, strict=True)
        if any(now(wanted) not in (0, now(size)) for wanted, size in stated):
            raise Fault(
                f"`tokens` gives {show(result)} here, and not what its arguments state",
                "as a layer it needs no arguments; a strided `conv` before it makes patches",
            )
        return result

    def is_identity(self, *inputs: Shape) -> bool:
        return isinstance(inputs[0], Tokens) and len(inputs[0]) == 2

    def saves(self, *inputs: Shape) -> Saves:
        """A map is copied here, or else each linear layer that reads it would make a copy."""
        return "nothing" if inputs[0].sides else "view"

    def module(self, *inputs: Shape) -> Code | None:
        return call("ToTokens") if inputs[0].sides else None

    def function(self, *inputs: Shape) -> Code:
        if isinstance(inputs[0], Tokens):
            return Text("{}.flatten(1, -2)", (X,))
        if not inputs[0].sides:
            return Text("{}.unsqueeze(1)", (X,))
        return Text("{}.flatten(2).transpose(1, 2).contiguous()", (X,))


class ToGrid(Regrouping):
    """A map as tokens that keep their rows and columns: C×H×W becomes H×W×C."""

    name = "grid"
    takes = (Map, Tokens)
    keeps = "nothing"

    def infer(self, *inputs: Shape) -> Shape:
        refuse_windows(inputs[0], self.name)
        return Tokens((*inputs[0].positions, inputs[0].channels))

    def is_identity(self, *inputs: Shape) -> bool:
        return isinstance(inputs[0], Tokens)

    def module(self, *inputs: Shape) -> Code:
        return call("ToGrid")

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.movedim(1, -1).contiguous()", (X,))


class ToMap(Regrouping):
    """Tokens as a map. A sequence takes the sides of the label `like`, or else has one side."""

    name = "to_map"
    takes = (Tokens, Map)
    optional_operand = "like"
    size_ports = (1,)

    def infer(self, *inputs: Shape) -> Shape:
        shape, like = inputs[0], inputs[-1]
        for each in inputs:
            refuse_windows(each, self.name)
        if not isinstance(shape, Tokens):
            raise Fault(f"`to_map` needs tokens, but gets {shape.noun} of {show(shape)}")
        count, room = prod(map(now, shape.positions)), prod(map(now, like.positions))
        if count != room:
            raise Fault(
                f"`to_map` has {count} tokens for the {room} positions of {show(like.positions)}",
                f"`skip_tokens({count - room})` leaves out class tokens" if count > room else None,
            )
        return Map.of(shape.channels, like.positions)

    def function(self, *inputs: Shape) -> Code:
        if len(inputs) == 1:
            return Text("{}.movedim(-1, 1)", (X,))
        flat = X if len(inputs[0]) == 2 else Text("{}.flatten(1, -2)", (X,))
        sides = Text("{}.shape[2:]" if inputs[1].sides else "{}.shape[1:-1]", (Operand(1),))
        return Text("{}.transpose(1, 2).unflatten(2, {})", (flat, sides))


class Token(Regrouping):
    """One token of a sequence, as a vector. They count from 0, and −1 is the last."""

    name = "token"

    place: Index

    def infer(self, *inputs: Shape) -> Shape:
        require_sequence(inputs[0], self.name)
        count = now(inputs[0][0])
        if not -count <= now(self.place) < count:
            raise Fault(
                f"there is no token {self.place} among {count}",
                f"they count from 0, so the last is `token({count - 1})` or `token(-1)`",
            )
        return Vector((inputs[0].channels,))

    def caption(self) -> str:
        return f"token {self.place}"

    def module(self, *inputs: Shape) -> Code:
        return call("PickToken", Constant("place", self.place))

    def function(self, *inputs: Shape) -> Code:
        return Text("{}[:, {}]", (X, Constant("place", self.place)))


class SkipTokens(Regrouping):
    """A sequence without its first `count` tokens, such as a class token."""

    name = "skip_tokens"

    count: Count = 1

    def infer(self, *inputs: Shape) -> Shape:
        require_sequence(inputs[0], self.name)
        length, channels = inputs[0]
        if length <= self.count:
            raise VanishedFault(f"`skip_tokens({self.count})` leaves nothing of {length} tokens")
        return Tokens((length - self.count, channels))

    def caption(self) -> str:
        return f"tokens from {self.count}"

    def function(self, *inputs: Shape) -> Code:
        count = Constant("count", self.count)
        return Text("{}[:, {}:]" if type(self.count) is int else "{}[:, {} :]", (X, count))


class ConcatTokens(Regrouping):
    """The sequences that several chains give, one after the other."""

    name = "concat_tokens"
    category = "merge"
    branches = (2, None)
    keeps = "nothing"

    def infer(self, *inputs: Shape) -> Shape:
        for shape in inputs:
            require_sequence(shape, self.name)
        channels = inputs[0].channels
        if any(shape.channels != channels for shape in inputs[1:]):
            raise Fault(
                "`concat_tokens` needs branches with the same channels",
                f"`linear({channels})` gives a branch those of the first",
                notes=[Note(f"branch {i} gives {show(s)}") for i, s in enumerate(inputs, 1)],
            )
        return Tokens((sum([shape[0] for shape in inputs]), channels))

    def function(self, *inputs: Shape) -> Code:
        parts = Call("[", tuple(map(Operand, range(len(inputs)))))
        return call("torch.cat", parts, option("dim", 1))


class Transpose(Regrouping):
    """Swaps the tokens of a sequence with its channels. `across_tokens` is built on it."""

    name = "transpose"

    def infer(self, *inputs: Shape) -> Shape:
        require_sequence(inputs[0], self.name)
        return Tokens(inputs[0][::-1])

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return "whole"

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.transpose(1, 2)", (X,))


class MergePatches(Regrouping):
    """Joins the channels of each `size` × `size` patch of a grid, column by column, in one token.

    Sides that do not divide are padded with zeros at their ends.
    """

    name = "merge_patches"
    keeps = "nothing"

    size: Count = 2

    def infer(self, *inputs: Shape) -> Shape:
        refuse_windows(inputs[0], self.name)
        sides = [(side + self.size - 1) // self.size for side in inputs[0].positions]
        return Tokens((*sides, inputs[0].channels * self.size ** len(sides)))

    def step(self, *inputs: Shape) -> Stride:
        return (self.size,) * len(inputs[0].positions)

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return (sliding(0, self.size, self.size),) * len(inputs[0].positions)

    def caption(self) -> str:
        return f"merge patches of {self.size}"

    def function(self, *inputs: Shape) -> Code:
        return call("merge_patches", X, Constant("size", self.size))
