"""What a block is made of, for any arguments."""

from __future__ import annotations

from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

from archdsl.ir.code import Code
from archdsl.ir.derivation import Derivation, Expression, Scalar
from archdsl.ir.formulas.facts import Facts
from archdsl.ir.formulas.functions import equal, negated
from archdsl.ir.graph import Block
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape
from archdsl.ir.terms import Term, add, variable

Domain: TypeAlias = Literal["flag", "real", 0, 1]
"""What a variable may be. A number stands for the whole numbers from there up."""


def values_of(derivation: Derivation) -> dict[str, Scalar]:
    """Its arguments, and then the axes of its input as `.channels`, `.rows` and so on."""
    shape = derivation.shape
    return derivation.values | dict(zip(shape.axis_names(), shape, strict=True))


def exact(value: Scalar) -> Term:
    if type(value) is int:
        return value
    return add(Fraction(str(value)) if isinstance(value, float) else value, 0)


def has_value(term: Term, value: Scalar) -> Term:
    if type(value) is bool:
        return term if value else negated(term)
    return equal(term, exact(value))


class Family:
    """The instances of one definition that differ only in their numbers and flags.

    A variable that is `fixed` has one value in all of them, and is written as that constant.
    `counts` has the `let`s that serve as whole numbers, each with the least that it may be.
    """

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.fixed: dict[str, Scalar] = {}
        self.domains: dict[str, Domain] = {}
        self.counts: dict[Expression, int] = {}

    def variable(self, name: str) -> Term:
        if name in self.fixed:
            return exact(self.fixed[name])
        domain = self.domains[name]
        return variable(name, domain if isinstance(domain, int) else None, domain == "flag")


class Tensor(NamedTuple):
    kind: type[Shape]
    axes: tuple[Term, ...]
    stride: tuple[Term, ...]

    @property
    def channel_axis(self) -> int:
        return self.kind((1,) * len(self.axes)).channel_dim - 1


class Interface:
    """What the forms of a family have in common if one call can stand for any of them."""

    def __init__(self, family: Family, outputs: list[Tensor], alike: list[Interface]) -> None:
        self.family, self.outputs = family, outputs
        self.alike = alike
        """It, and those that are called as it is, but have other outputs."""
        self.forms: list[Form] = []
        self.needs: set[str] = set()
        """The variables that building it takes."""
        self.shows = frozenset[str]()
        """The variables in its outputs."""


class LayerPart(NamedTuple):
    """An operation whose options may be formulas, and its PyTorch text."""

    op: Op
    module: Code | None
    function: Code | None


class CallPart(NamedTuple):
    """`forms` are those that this call has in the network at hand."""

    interface: Interface
    arguments: dict[str, Term]
    forms: dict[Form, None]


class StagePart(NamedTuple):
    """Without a `repeats`, it lists every unit.

    With one, it has the first unit, and then any later one in terms of its index, `variable`.
    """

    units: list[Parts]
    repeats: Term | None = None
    variable: str = ""

    def unit(self, place: int) -> Parts:
        return self.units[place if self.repeats is None else min(place, 1)]


Part: TypeAlias = LayerPart | CallPart | StagePart
Parts: TypeAlias = dict[int, Part]
"""By the mark of their first output."""


class Form:
    """A block for all arguments that meet the conditions of its `facts`.

    `block` is one instance, whose nodes find their `parts` by their marks. `idle` has the text
    of the layers that these conditions make identities, and `measured` the marks of the tensors
    whose sizes it reads.
    """

    interface: Interface

    def __init__(self, block: Block, facts: Facts, parts: Parts, outputs: list[Tensor]) -> None:
        self.block, self.facts, self.parts, self.outputs = block, facts, parts, outputs
        self.idle: list[Code | None] = []
        self.measured: set[int] = set()

    def as_it_is(self) -> list[Term]:
        """The conditions that hold every variable to its value in `block`."""
        assert self.block.derivation
        family, values = self.interface.family, values_of(self.block.derivation)
        names = [
            name for name in values if name not in family.fixed and name in self.interface.needs
        ]
        return [has_value(family.variable(name), values[name]) for name in names]
