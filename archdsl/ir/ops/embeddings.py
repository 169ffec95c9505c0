"""Learned tables: of words, of positions, and of tokens that lead a sequence."""

from math import prod

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Constant, X, call, option
from archdsl.ir.op import Op, Saves, WeightShapes
from archdsl.ir.ops.tokens import refuse_windows, require_sequence
from archdsl.ir.options import Count, Deviation, Flag, Index, Offset, Positive, draw_of
from archdsl.ir.shapes import Ids, Shape, Tokens, Vector, show
from archdsl.ir.sizes import now


def table(kind: str, init: Deviation, *arguments: Code) -> Code:
    """The module of a table, which draws its own weights from a normal."""
    name, std = (isinstance(init, str) and draw_of(init)) or ("normal", init)
    if name == "normal":
        return call(kind, *arguments, option("std", std, 0.02))
    return call("truncated_table", call(kind, *arguments), option("std", std))


class Embedding(Op):
    """A token of `width` channels for each id below `words`, from a normal with deviation `init`.

    On tokens or a vector it runs backwards, and scores every word. So an embedding that is
    `shared` serves as the tied output layer too. The row of the id `pad_id`, if that is not −1,
    starts at zero and gets no gradient from being looked up.
    """

    name = "embedding"
    category = "embedding"
    takes = (Ids, Tokens, Vector)

    words: Count
    width: Count
    init: Deviation = 0.02
    pad_id: Index = -1

    def infer(self, *inputs: Shape) -> Shape:
        if not -1 <= now(self.pad_id) < now(self.words):
            raise Fault(f"`pad_id` is {self.pad_id}, but the ids run from 0 to {self.words - 1}")
        if isinstance(inputs[0], Ids):
            return Tokens((*inputs[0], self.width))
        if inputs[0].channels != self.width:
            raise Fault(
                f"`embedding` gets {inputs[0].noun} of {show(inputs[0])}, "
                f"and can score only {self.width} channels against its words",
                f"to look words up, declare the input as `ids({inputs[0][0]})`; "
                f"for an output layer, put `linear({self.width})` before it",
            )
        return inputs[0].with_channels(self.words)

    def weights(self, *inputs: Shape) -> WeightShapes:
        return {"weight": (self.words, self.width)}

    def macs(self, *inputs: Shape) -> int:
        return 0 if isinstance(inputs[0], Ids) else inputs[0].size * self.words

    def saves(self, *inputs: Shape) -> Saves:
        return "nothing" if isinstance(inputs[0], Ids) else "input"

    def scratch(self, *inputs: Shape) -> int:
        """The ids, at two float32 values each."""
        return 2 * inputs[0].size if isinstance(inputs[0], Ids) else 0

    def caption(self) -> str:
        return f"embedding, {self.words}×{self.width}"

    def module(self, *inputs: Shape) -> Code:
        sizes = Constant("words", self.words), Constant("width", self.width)
        return table("Embedding", self.init, *sizes, option("pad_id", self.pad_id, -1))


class ClassToken(Op):
    """Puts `count` learned tokens in front of a sequence. `init` is their deviation."""

    name = "class_token"
    category = "embedding"
    takes = (Tokens,)
    keeps = "nothing"

    count: Count = 1
    init: Deviation = 0.02

    def infer(self, *inputs: Shape) -> Shape:
        require_sequence(inputs[0], self.name)
        return Tokens((inputs[0][0] + self.count, inputs[0].channels))

    def weights(self, *inputs: Shape) -> WeightShapes:
        return {"weight": (self.count, inputs[0].channels)}

    def module(self, *inputs: Shape) -> Code:
        channels = Constant("in_channels", inputs[0].channels)
        return table("ClassToken", self.init, channels, option("count", self.count, 1))


class Positions(Op):
    """Adds a learned vector for each position of a sequence or a grid. `init` is their deviation.

    With a `length`, the table has that many rows, and a shorter sequence uses the first of them.
    """

    name = "positions"
    category = "embedding"
    takes = (Tokens,)
    keeps = "nothing"

    length: Offset = 0
    init: Deviation = 0.02

    def infer(self, *inputs: Shape) -> Shape:
        refuse_windows(inputs[0], self.name)
        if now(self.length):
            require_sequence(inputs[0], "positions(length)")
            if (count := prod(map(now, inputs[0].positions))) > now(self.length):
                raise Fault(
                    f"`positions` has a table of {self.length}, but gets {count} tokens",
                    f"use a shorter input, or a `length` of at least {count}",
                )
        return inputs[0]

    def weights(self, *inputs: Shape) -> WeightShapes:
        rows = (self.length,) if now(self.length) else inputs[0].positions
        return {"weight": (*rows, inputs[0].channels)}

    def module(self, *inputs: Shape) -> Code:
        sizes = [Constant("size", size) for size in self.weights(*inputs)["weight"]]
        kind = "SequencePositions" if now(self.length) else "Positions"
        return table(kind, self.init, *sizes)


class SinePositions(Op):
    """Adds the fixed sines and cosines of position · base^(−2i/channels) to a sequence.

    They alternate along the channels, as in the Transformer, or with `halves` the sines come first.
    """

    name = "sine_positions"
    category = "embedding"
    takes = (Tokens,)
    keeps = "nothing"

    base: Positive = 10000.0
    halves: Flag = False

    def infer(self, *inputs: Shape) -> Shape:
        require_sequence(inputs[0], self.name)
        if (channels := now(inputs[0].channels)) % 2:
            raise Fault(f"`{self.name}` fills pairs of channels, but gets {channels}")
        return inputs[0]

    def function(self, *inputs: Shape) -> Code:
        return call(
            "add_sines", X, Constant("base", self.base), option("halves", self.halves, False)
        )
