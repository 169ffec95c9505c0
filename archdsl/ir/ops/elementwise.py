"""Arithmetic and functions that act value by value. Only the operators here broadcast."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar, Self

from archdsl.diagnostics import Fault, Note
from archdsl.ir.code import Code, Constant, Operand, Text, X, call
from archdsl.ir.op import Op, Saves
from archdsl.ir.ops.merges import Add, Mul
from archdsl.ir.options import Positive, Real
from archdsl.ir.shapes import Ids, MisalignedFault, Shape, Tokens, Vector, show
from archdsl.ir.sizes import Variable, larger, now, surely


def _is_one(size: int) -> bool:
    """Whatever the arguments and the size of the input."""
    return not isinstance(size, Variable) and size == 1


def _aligned(shape: Shape, other: Shape) -> tuple[int, ...]:
    """The axes of a shape, with those that a vector gains to lie along the other's channels."""
    if not isinstance(shape, Vector):
        return shape
    ones = (1,) * (len(other) - 1)
    return (*ones, *shape) if isinstance(other, Tokens) else (*shape, *ones)


class _Operator(Op):
    """It has no name in a spec, so a message must not use its own."""

    hidden = True

    def fitted(self, *inputs: Shape) -> Self:
        if any(isinstance(shape, Ids) for shape in inputs):
            raise Fault("token ids take no arithmetic", "put `embedding(words, width)` before it")
        return self


class _Binary(_Operator):
    """Two tensors of one kind whose axes are equal or 1, or a vector along a tensor's channels."""

    category = "merge"
    branches = (2, 2)
    keeps: ClassVar[Saves] = "factors"
    written: ClassVar[str]
    """The operator or function of the language."""
    exact: ClassVar[type[Op] | None] = None
    """The merge that does the same without broadcasting."""

    def fitted(self, *inputs: Shape) -> Op:  # type: ignore[override]
        # An axis of 1 may be longer in just one of them, on a larger input.
        if self.exact and inputs[0] == inputs[1] and 1 not in inputs[0]:
            return self.exact().fitted(*inputs)
        return super().fitted(*inputs)

    def carrier(self, *inputs: Shape) -> int:
        first, second = [(prod(map(now, shape.positions)), len(shape)) for shape in inputs]
        return int(second > first)

    def infer(self, *inputs: Shape) -> Shape:
        first, second = inputs
        a, b = _aligned(first, second), _aligned(second, first)
        full = inputs[self.carrier(*inputs)]
        kinds = {isinstance(shape, Tokens) for shape in inputs if not isinstance(shape, Vector)}
        if len(a) != len(b) or len(kinds) > 1:
            raise self._mismatch(Fault, "`rearrange` gives a tensor other axes", inputs)
        for m, n in zip(a, b, strict=True):
            if not (_is_one(m) or _is_one(n) or m == n or m == 1 or n == 1):
                channels = {now(shape.channels) for shape in inputs}
                if len(channels - {1}) < 2:
                    raise self._mismatch(MisalignedFault, "each axis must be equal or 1", inputs)
                layer = f"conv({now(full.channels)}, 1)"
                if not inputs[1 - self.carrier(*inputs)].sides:
                    layer = f"linear({now(full.channels)})"
                raise self._mismatch(Fault, f"their channels differ; add `{layer}`", inputs)
        return type(full)([n if _is_one(m) else larger(m, n) for m, n in zip(a, b, strict=True)])

    def _mismatch(self, kind: type[Fault], hint: str, inputs: Sequence[Shape]) -> Fault:
        notes = [
            Note(f"the {place} is {shape.noun} of {show(shape)}")
            for place, shape in zip(("first", "second"), inputs, strict=True)
        ]
        return kind(f"`{self.written}` cannot line up its two tensors", hint, notes=notes)

    def _operands(self, inputs: Sequence[Shape]) -> tuple[Code, ...]:
        operands: list[Code] = [Operand(0), Operand(1)]
        for port, (shape, other) in enumerate(zip(inputs, inputs[::-1], strict=True)):
            if isinstance(shape, Vector) and len(other) > 1:
                index = ":" if isinstance(other, Tokens) else ":, :"
                index += ", None" * (len(other) - 1)
                operands[port] = Text(f"{{}}[{index}]", (Operand(port),))
        return tuple(operands)

    def function(self, *inputs: Shape) -> Code:
        if self.written in "+-*/":
            return Text(f"{{}} {self.written} {{}}", self._operands(inputs), loose=True)
        return call(f"torch.{self.name}", *self._operands(inputs))


class Plus(_Binary):
    name, written, sign, keeps = "plus", "+", "+", "nothing"
    exact, commutes = Add, True


class Minus(_Binary):
    name, written, sign, keeps = "minus", "-", "−", "nothing"


class Product(_Binary):
    name, written, sign = "product", "*", "×"
    exact, commutes = Mul, True

    def is_gate(self, port: int, inputs: Sequence[Shape]) -> bool:
        carrier = self.carrier(*inputs)
        return port != carrier and inputs[port] != inputs[carrier]


class Quotient(_Binary):
    name, written, sign = "quotient", "/", "÷"


class Power(_Binary):
    name, written = "pow", "**"

    def scratch(self, *inputs: Shape) -> int:
        return self.infer(*inputs).size


class Maximum(_Binary):
    name, written, commutes = "maximum", "max", True


class Minimum(_Binary):
    name, written, commutes = "minimum", "min", True


class _WithNumber(_Operator):
    """An operator between a tensor and a fixed number."""

    category = "arithmetic"
    keeps: ClassVar[Saves] = "input"
    shown: ClassVar[str]
    """The caption, with `{}` for the number."""

    number: Real

    def _number(self, name: str, keyword: bool = False) -> Constant:
        is_whole = type(self.number) is float and abs(self.number) < 1e9 and not self.number % 1
        return Constant(name, int(self.number) if is_whole else self.number, keyword)

    def caption(self) -> str:
        return self.shown.format(format(self.number, "g"))


class PlusNumber(_WithNumber):
    name, shown, keeps = "plus_number", "+ {}", "nothing"

    def function(self, *inputs: Shape) -> Code:
        return Text("{} + {}", (X, self._number("offset")), loose=True)


class MinusNumber(_WithNumber):
    name, shown, keeps = "minus_number", "− {}", "nothing"

    def function(self, *inputs: Shape) -> Code:
        return Text("{} - {}", (X, self._number("offset")), loose=True)


class NumberMinus(_WithNumber):
    name, shown, keeps = "number_minus", "{} − x", "nothing"

    def function(self, *inputs: Shape) -> Code:
        return Text("{} - {}", (self._number("offset"), X), loose=True)


class OverNumber(_WithNumber):
    name, shown, keeps = "over_number", "÷ {}", "nothing"

    def infer(self, *inputs: Shape) -> Shape:
        if surely(self.number == 0):
            raise Fault("this divides by zero")
        return inputs[0]

    def function(self, *inputs: Shape) -> Code:
        return Text("{} / {}", (X, self._number("divisor")), loose=True)


class NumberOver(_WithNumber):
    name, shown = "number_over", "{} ÷ x"

    def function(self, *inputs: Shape) -> Code:
        return Text("{} / {}", (self._number("numerator"), X), loose=True)


class ToPower(_WithNumber):
    name, shown = "to_power", "x^{}"

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.pow({})", (X, self._number("exponent")))


class NumberToPower(_WithNumber):
    name, shown, keeps = "number_to_power", "{}^x", "both"

    number: Positive

    def function(self, *inputs: Shape) -> Code:
        return call("torch.pow", self._number("base"), X)


class AtLeast(_WithNumber):
    name, shown = "at_least", "max(x, {})"

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.clamp({})", (X, self._number("min", keyword=True)))


class AtMost(_WithNumber):
    name, shown = "at_most", "min(x, {})"

    def function(self, *inputs: Shape) -> Code:
        return Text("{}.clamp({})", (X, self._number("max", keyword=True)))


class Negative(_Operator):
    name = "negative"
    category = "arithmetic"
    keeps = "nothing"

    def caption(self) -> str:
        return "−x"

    def function(self, *inputs: Shape) -> Code:
        return Text("-{}", (X,), loose=True)


class _Function(Op):
    category = "arithmetic"

    def function(self, *inputs: Shape) -> Code:
        return call(f"torch.{self.name}", X)


class Abs(_Function):
    """Each value without its sign."""

    name = "abs"


class Sqrt(_Function):
    """The square root of each value."""

    name, keeps = "sqrt", "output"


class Exp(_Function):
    """e to the power of each value."""

    name, keeps = "exp", "output"


class Log(_Function):
    """The natural logarithm of each value."""

    name = "log"


class Sin(_Function):
    """The sine of each value, in radians."""

    name = "sin"


class Cos(_Function):
    """The cosine of each value, in radians."""

    name = "cos"
