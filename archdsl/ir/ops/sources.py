"""Tensors that do not depend on the input, from which they take only the size of the batch."""

from typing import ClassVar

from archdsl.ir.code import Call, Code, Constant, call, option
from archdsl.ir.op import Category, Op, Saves, WeightShapes
from archdsl.ir.ops.weighted import drawn
from archdsl.ir.options import Count, ResultKind, Start, Table, WrittenShape
from archdsl.ir.shapes import Shape, Tokens, Vector, show, written


class _Source(Op):
    category: ClassVar[Category] = "arithmetic"
    takes = (Shape,)
    size_ports, is_free = (0,), True
    keeps: ClassVar[Saves] = "constant"


class Parameter(_Source):
    """A trainable tensor of this `shape`; one number gives a vector.

    Each value starts at `init`, which may also be `normal(0.02)` or `truncated_normal(0.02)`.
    Several axes are tokens after tokens and a map elsewhere, unless `kind` says which.
    """

    name = "parameter"
    keeps = "nothing"

    shape: WrittenShape
    init: Start = 0.0
    kind: ResultKind = "auto"

    def infer(self, *inputs: Shape) -> Shape:
        follows = self.kind == "auto" and isinstance(inputs[0], Tokens)
        if len(self.shape) == 1 or not (follows or self.kind == "tokens"):
            return written(self.shape)
        alike = follows and len(self.shape) == len(inputs[0])
        return type(inputs[0])(self.shape) if alike else Tokens(self.shape)

    def weights(self, *inputs: Shape) -> WeightShapes:
        return {"weight": self.shape}

    def caption(self) -> str:
        return f"parameter, {show(self.shape)}"

    def module(self, *inputs: Shape) -> Code:
        sizes = [Constant("size", size) for size in self.shape]
        if isinstance(self.init, str):
            return drawn(call("Learned", *sizes), self.init)
        return call("Learned", *sizes, option("init", self.init, 0.0))


class ConstantTable(_Source):
    """A list of numbers as a vector, which `reshape` can give more axes. It is not stored."""

    name = "constant"

    table: Table

    def infer(self, *inputs: Shape) -> Shape:
        return Vector((len(self.table),))

    def module(self, *inputs: Shape) -> Code:
        return call("Fixed", Call("[", tuple([Constant("value", value) for value in self.table])))


class Indices(_Source):
    """The vector 0, 1, …, `count` − 1."""

    name = "indices"

    count: Count

    def infer(self, *inputs: Shape) -> Shape:
        return Vector((self.count,))

    def caption(self) -> str:
        return f"indices below {self.count}"

    def module(self, *inputs: Shape) -> Code:
        return call("Indices", Constant("count", self.count))
