"""How a block came about: the expression behind each option, and each decision on the way.

The nodes of a block hold numbers. Its derivation says how those follow from the block's arguments
and input, so that `ir.formulas` can state the block for other arguments too. A number without an
expression is a constant.

Tensors have marks here, counted through the whole block, its groups included. The tensor that
enters is 0, further inputs are -1, -2, …, and every unit of a stage counts on from the same mark.
"""

from __future__ import annotations

from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from archdsl.ir.allocation import new
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape

_LARGEST_EXPRESSION = 400
_MOST_DECISIONS = 500
"""Past these sizes, which no real spec reaches, numbers are taken for constants."""

Scalar: TypeAlias = bool | int | Fraction | float


class Expression(NamedTuple):
    """An operator or a built-in function of the language, `if`, or one of these:

    - `argument(name)`, and `index(mark)` for the place in the stage whose units start at a mark
    - `axis(mark, axis, name)` of a tensor
    - `stride(mark, since, side)` between two; side -1 stands for all sides, which are equal
    - `let(name, value)`, a value that the spec names, and `count(name, value)`, one of blocks
    - `fits(a, b)`, whether two uses of shared weights get equal channels
    - `call(name, result, *parameters)` of a function, each a `parameter(name, value)`
    - `table(name, rule, count)` of a rule's results for k = `place()`, and `item(table, index)`
    """

    operator: str
    operands: tuple[Operand, ...]
    size: int = 1


Operand: TypeAlias = "Expression | Scalar | str"
Written: TypeAlias = "Operand | tuple[Operand, ...]"
"""What an option or an argument was given: one number, or a list of them."""


@lru_cache(maxsize=1024)
def _argument(name: str) -> Expression:
    return Expression("argument", (name,))


class Derived:
    """A number or a flag with its expression, in terms of the block that is `level` deep."""

    __slots__ = ("expression", "level", "value")

    def __init__(self, value: Scalar, expression: Expression, level: int) -> None:
        self.value, self.expression, self.level = value, expression, level

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is Derived
            and (self.value, self.level) == (other.value, other.level)
            and self.expression == other.expression
        )

    def __hash__(self) -> int:
        return hash((self.value, self.level, self.expression.size))


class Applied(NamedTuple):
    """A layer on tensors of these shapes. It has no `outputs` if it was left out as an identity."""

    op: Op
    options: tuple[tuple[str, Written], ...]
    inputs: tuple[int, ...]
    shapes: tuple[Shape, ...]
    outputs: int


class Called(NamedTuple):
    """A block on the tensor `input`, with the arguments that were given to it."""

    callee: Derivation
    arguments: tuple[tuple[str, Operand], ...]
    input: int


class Entered(NamedTuple):
    """A further input, with the expression for each of its axes and each side of its stride."""

    shape: Shape
    axes: tuple[Operand, ...]
    stride: tuple[Operand, ...]
    name: str = ""
    """That of the parameter which holds it, if one does."""


class Decided(NamedTuple):
    """A condition and how it came out. That of a `require` has its message."""

    condition: Expression
    outcome: bool
    message: str = ""


class Pinned(NamedTuple):
    """A number that was put to a use that no formula follows, such as the length of a loop."""

    expression: Expression


class Unit(NamedTuple):
    entries: list[Entry]
    result: int


class Staged(NamedTuple):
    """A stage. It is `closed` if each unit reads only the one before.

    With `resets_stride`, the units after the first are given a `stride` of 1.
    """

    repeats: Operand
    input: int
    units: list[Unit]
    closed: bool
    resets_stride: bool


Entry: TypeAlias = Applied | Called | Decided | Pinned | Staged


class Derivation:
    """`values` has the numbers and flags among the arguments; a list's are `name[0]`, `name[1]`.

    Those in `given` came from the caller, and the others are the definition's defaults. A number
    of an enclosing block that is used here is `captured` as one more argument. A network has the
    `axes` of its input, each None where it is a constant.
    """

    __slots__ = (
        *("level", "shape", "values", "given", "captured", "axes", "entries"),
        *(
            "marks",
            "entered",
            "frozen",
            "tensor_names",
            "borrows",
            "unrecorded",
            "like",
            "stand_ins",
            "_decisions",
        ),
    )

    def __init__(self, shape: Shape, level: int = 0) -> None:
        self.shape, self.level = shape, level
        self.values: dict[str, Scalar] = {}
        self.given: tuple[str, ...] = ()
        self.captured: dict[Derived, str] = {}
        self.axes: tuple[Expression | None, ...] = ()
        self.entries: list[Entry] = []
        self.marks = 1
        """How many tensors have a mark so far."""
        self.entered: list[Entered] = []
        self.frozen = False
        """Whether it holds only for its very arguments, whatever the entries say."""
        self.tensor_names: dict[tuple[int, int], str] = {}
        """The parameters that hold tensors of enclosing blocks, by level and mark."""
        self.borrows = False
        self.unrecorded = False
        """Whether a check that is not among the entries might go another way for other numbers."""
        self.like: Derivation | None = None
        """An earlier one whose entries these are, but for their numbers."""
        self.stand_ins: list[object] = []
        """Groups among its entries that are in no node, and only give an `extern` its shape."""
        self._decisions = 0

    def argument(self, name: str, value: Scalar) -> Derived:
        self.values[name] = value
        return Derived(value, _argument(name), self.level)

    def derive(
        self, value: Scalar, operator: str, *operands: Derived | Operand
    ) -> Derived | Scalar:
        """The value, as the result of an operator."""
        parts, size = [], 1
        for operand in operands:
            if type(operand) is Derived and operand.level == self.level:
                part: Operand = operand.expression
            else:
                part = operand if type(operand) is int else self.express(operand)
            if type(part) is Expression:
                size += part.size
            parts.append(part)
        expression = new(Expression, (operator, tuple(parts), size))
        if size <= _LARGEST_EXPRESSION:
            return Derived(value, expression, self.level)
        self._note(Pinned(expression))
        return value

    def express(self, number: Derived | Operand) -> Operand:
        """What a number is in this block's terms."""
        if not isinstance(number, Derived):
            return Expression("approximately", (repr(number),)) if type(number) is float else number
        if number.level == self.level:
            return number.expression
        name = self.captured.get(number) or self._capture(number)
        argument = _argument(name)
        if type(number.value) is not float:
            return argument
        self._note(Pinned(argument))  # An argument is exact, and this is not.
        return self.express(number.value)

    def pass_on(self, number: Derived, use: str) -> Operand:
        """As `express`, for a number that goes unchanged to `use`. It may be approximate."""
        if type(number.value) is not float or number.level == self.level:
            return self.express(number)
        return _argument(self.captured.get(number) or self._capture(number, use))

    def _capture(self, number: Derived, use: str = "value") -> str:
        operator, (first, *rest), _ = number.expression
        name = str(first) if operator in ("argument", "let") else use
        name = name.replace("[", "").replace("]", "")
        if operator in ("axis", "stride") and isinstance(first, int):
            tensor = self.tensor_names.get((number.level, first), "other")
            name = f"{tensor}{rest[-1]}" if operator == "axis" else f"{tensor}.stride{rest[-1]}"
        if name in self.values or f"{name}[0]" in self.values:
            name = f"{name}'{len(self.values)}"
        self.captured[number], self.values[name] = name, number.value
        return name

    def decide(self, condition: Derived, message: str = "") -> bool:
        expression = self.express(condition)
        assert isinstance(expression, Expression)
        self._note(Decided(expression, condition.value is True, message))
        return condition.value is True

    def pin(self, number: Derived) -> Scalar:
        if isinstance(expression := self.express(number), Expression):
            self._note(Pinned(expression))
        return number.value

    def _note(self, entry: Decided | Pinned) -> None:
        self._decisions += 1
        if self._decisions > _MOST_DECISIONS:
            self.frozen = True
        else:
            self.entries.append(entry)

    def record(self, entry: Entry, outputs: int) -> int:
        """Returns the mark of the entry's first output."""
        self.entries.append(entry)
        self.marks += outputs
        return self.marks - outputs

    def enter(self, entered: Entered) -> int:
        self.entered.append(entered)
        return -len(self.entered)

    def axis(self, mark: int, shape: Shape, axis: int) -> Derived:
        return Derived(
            shape[axis], Expression("axis", (mark, axis, shape.axis_names()[axis])), self.level
        )

    def stride(self, mark: int, since: int, side: int, value: int | Fraction) -> Derived:
        return Derived(value, Expression("stride", (mark, since, side)), self.level)
