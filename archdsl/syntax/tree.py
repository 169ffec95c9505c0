"""The syntax tree. Nodes are immutable, and each knows the text that it came from."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from archdsl.diagnostics import Source, Span


class Name(NamedTuple):
    span: Span
    text: str


class Literal(NamedTuple):
    span: Span
    value: bool | int | Fraction | str | tuple[int, ...]


class Items(NamedTuple):
    """`[a, b]`"""

    span: Span
    items: tuple[Expression, ...]


class Comprehension(NamedTuple):
    """`[item for variable in values if condition]`"""

    span: Span
    item: Expression
    variable: Name
    values: Expression
    condition: Expression | None


class Unary(NamedTuple):
    span: Span
    operator: str
    operand: Expression


class Binary(NamedTuple):
    span: Span
    operator: str
    left: Expression
    right: Expression


class Choice(NamedTuple):
    """`then if condition else otherwise`"""

    span: Span
    then: Expression
    condition: Expression
    otherwise: Expression


class Argument(NamedTuple):
    keyword: Name | None
    value: Expression


class Call(NamedTuple):
    """`callee(arguments) { body }`, where either the brackets or the braces may be missing."""

    span: Span
    callee: Expression
    arguments: tuple[Argument, ...]
    body: Body | None


class Index(NamedTuple):
    span: Span
    values: Expression
    position: Expression


class Attribute(NamedTuple):
    span: Span
    owner: Expression
    name: Name


class Chain(NamedTuple):
    """`a -> b`"""

    span: Span
    steps: tuple[Expression, ...]


class Body(NamedTuple):
    span: Span
    statements: tuple[Statement, ...]


class Parameter(NamedTuple):
    name: Name
    default: Expression | None


class Line(NamedTuple):
    """A chain as a statement, with or without a label."""

    span: Span
    label: Name | None
    chain: Expression


class Stage(NamedTuple):
    span: Span
    label: Name
    repeats: Expression
    unit: Expression


class Schedule(NamedTuple):
    """`schedule parameter = rule { … }`, or `widen rule { … }` if there is no parameter."""

    span: Span
    parameter: Name | None
    rule: Expression
    body: Body


class Default(NamedTuple):
    span: Span
    target: Name
    arguments: tuple[Argument, ...]


class Replace(NamedTuple):
    span: Span
    target: Name
    replacement: Expression


class Let(NamedTuple):
    """A constant, or a function if it has parameters."""

    span: Span
    name: Name
    parameters: tuple[Parameter, ...] | None
    value: Expression


class Shared(NamedTuple):
    """`shared name = chain`"""

    span: Span
    name: Name
    chain: Expression


class Require(NamedTuple):
    span: Span
    condition: Expression
    message: str


class If(NamedTuple):
    span: Span
    condition: Expression
    then: Body
    otherwise: Body | None


class For(NamedTuple):
    span: Span
    variable: Name
    values: Expression
    body: Body


class Input(NamedTuple):
    """`input shape`, or `input label: shape = fallback`."""

    span: Span
    label: Name | None
    shape: Expression
    fallback: Expression | None


class Output(NamedTuple):
    span: Span
    tensors: tuple[Expression, ...]


class Use(NamedTuple):
    span: Span
    target: str
    shipped: bool


class Definition(NamedTuple):
    """A block or a network."""

    span: Span
    is_network: bool
    name: Name
    parameters: tuple[Parameter, ...]
    body: Body


class Variant(NamedTuple):
    span: Span
    name: Name
    base: Expression


class Extern(NamedTuple):
    """`extern name(parameters) = like, params = …, macs = …`, of which only the name is needed."""

    span: Span
    name: Name
    parameters: tuple[Parameter, ...]
    like: Expression | None
    counts: tuple[Argument, ...]


class File(NamedTuple):
    source: Source
    items: tuple[Item, ...]


Expression: TypeAlias = (
    Name
    | Literal
    | Items
    | Comprehension
    | Unary
    | Binary
    | Choice
    | Call
    | Index
    | Attribute
    | Chain
)
Statement: TypeAlias = (
    Line | Stage | Schedule | Default | Replace | Let | Shared | Require | If | For | Input | Output
)
Item: TypeAlias = Use | Definition | Variant | Extern | Let


def walk(node: object) -> Iterator[object]:
    """Every node at or below this one, in the order of the text."""
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, tuple) and not isinstance(node, Span | Source):
            if type(node) is not tuple:
                yield node
            pending += reversed(node)


def declared_name(node: object) -> Name | None:
    """The name that this node gives to a tensor or a value, if it gives one."""
    match node:
        case Line() | Stage() | Input():
            return node.label
        case Let() | Shared() | Parameter() | Definition() | Variant() | Extern():
            return node.name
        case For() | Comprehension():
            return node.variable
    return None


def labels_in(body: Body) -> Iterator[str]:
    """Those that its own statements may give, and not those of the bodies that it passes on."""
    for node in body.statements:
        if isinstance(node, Line | Stage) and node.label:
            yield node.label.text
        elif isinstance(node, If | For | Schedule):
            for inner in node:
                yield from labels_in(inner) if isinstance(inner, Body) else ()


def is_simple(node: Expression) -> bool:
    """Whether it is only names, numbers and operators, and so quick to work out."""
    if type(node) is Binary:
        return is_simple(node.left) and is_simple(node.right)
    if type(node) is Unary:
        return is_simple(node.operand)
    if type(node) is Choice:
        return all(map(is_simple, node[1:]))
    if type(node) is Attribute:
        return node.name.text != "stride" and is_simple(node.owner)
    return type(node) in (Name, Literal)


def is_constant(expression: Expression) -> bool:
    """Whether it names nothing."""
    return not any(type(node) is Name for node in walk(expression))
