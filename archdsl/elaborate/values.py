"""The values of the language. All are immutable and hashable, so equal calls can share a block.

Numbers are `int`, `Fraction`, or `float` where approximate. Lists and shapes are tuples.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from archdsl.diagnostics import Fault, Span
from archdsl.ir.builder import BlockBuilder
from archdsl.ir.op import Op
from archdsl.syntax import tree

if TYPE_CHECKING:
    from archdsl.elaborate.scope import Scope

Value: TypeAlias = Any
Arguments: TypeAlias = Mapping[str, Value]
NUMBERS = (int, Fraction, float)
BRANCHES = "branches"
"""The argument under which a merge collects its chains."""


class Poisoned(Exception):
    """Something depends on what an earlier error spoiled, and is given up without a message."""


POISON = object()


class Callee:
    """Anything with a name and parameters. `bare` is its value before any call."""

    noun = "block"
    inputs: tuple[str, ...] = ()
    """A network's inputs, which are arguments too."""

    def __init__(self, name: str, parameters: tuple[str, ...], required: tuple[str, ...]) -> None:
        self.name, self.parameters, self.required = name, parameters, required
        self.bare = Bound(self, {}, None)


class Layer(Callee):
    noun = "layer"

    def __init__(self, op: type[Op]) -> None:
        needed = [name for name, o in op.options.items() if o.default is None and not o.follows]
        super().__init__(op.name, (*op.operands, *op.options), (*op.operands, *needed))
        self.op = op


class Intrinsic(Callee):
    """`residual`, `identity` or `none`."""

    noun = "layer"


class Written(Callee):
    """A block, network or function that a spec defines, with the scope that it was written in."""

    def __init__(self, syntax: tree.Definition | tree.Let, scope: Scope) -> None:
        parameters = syntax.parameters or ()
        super().__init__(
            syntax.name.text,
            tuple([p.name.text for p in parameters]),
            tuple([p.name.text for p in parameters if p.default is None]),
        )
        self.syntax, self.scope = syntax, scope
        if isinstance(syntax, tree.Let):
            self.noun = "function"
        elif syntax.is_network:
            self.noun = "network"
            lines = [s for s in syntax.body.statements if isinstance(s, tree.Input)]
            self.inputs = ("input", *[line.label.text for line in lines if line.label])


class Native(Callee):
    """A built-in function. Without `parameters`, it takes any number of positional arguments."""

    noun = "function"

    def __init__(
        self, name: str, parameters: tuple[str, ...], required: int, function: Callable[..., Value]
    ) -> None:
        super().__init__(name, parameters, parameters[:required])
        self.function = function


class Defaults:
    """What `default` statements have set. Equal changes give the same object."""

    __slots__ = ("_derived", "table")

    def __init__(self, table: Mapping[Callee, Arguments]) -> None:
        self.table = table
        self._derived: dict[Hashable, Defaults] = {}

    def changed(self, callee: Callee, arguments: Arguments) -> Defaults:
        key = (callee, key_of(arguments))
        if key not in self._derived:
            merged = {**self.table.get(callee, {}), **arguments}
            self._derived[key] = Defaults({**self.table, callee: merged})
        return self._derived[key]

    def under(self, inner: Defaults) -> Defaults:
        """These defaults, overridden by the inner ones."""
        if inner is self or not self.table:
            return inner
        result = self
        for callee, arguments in inner.table.items():
            result = result.changed(callee, arguments)
        return result


class Bound:
    """A callee with some arguments, and the defaults in force where it was called.

    `sites` says where each argument was written, for errors only.
    """

    __slots__ = ("_cached_key", "arguments", "callee", "defaults", "sites")

    def __init__(
        self,
        callee: Callee,
        arguments: Arguments,
        defaults: Defaults | None,
        sites: Mapping[str, Site] = {},
    ) -> None:
        self.callee, self.arguments, self.defaults, self.sites = callee, arguments, defaults, sites
        self._cached_key: Hashable | None = None

    def rebound(
        self, arguments: Arguments, defaults: Defaults, sites: Mapping[str, Site] = {}
    ) -> Bound:
        """The result of calling it with these named arguments where `defaults` are in force."""
        if self.defaults is None:
            return Bound(self.callee, arguments, defaults, sites)
        # A finished layer is a chain of one, and keeps the defaults of where it was written.
        is_chain = self.callee.noun == "layer" and all(
            n in self.arguments for n in self.callee.required
        )
        defaults = self.defaults if is_chain else self.defaults.under(defaults)
        kept = {name: site for name, site in self.sites.items() if name not in arguments}
        arguments = {**self.arguments, **arguments}
        return Bound(self.callee, arguments, defaults, {**kept, **sites})

    def _is_shallow(self, levels: int = 3) -> bool:
        inner = [v for a in self.arguments.values() for v in (a if type(a) is tuple else [a])]
        if not levels or len(inner) > 16:
            return not inner
        return all(
            value._is_shallow(levels - 1) if type(value) is Bound else type(value) is not tuple
            for value in inner
        )

    def _key(self) -> Hashable:
        # Comparing calls nested in calls can take exponential time, so those go by identity.
        if self._cached_key is None:
            content = key_of(self.arguments) if self._is_shallow() else object()
            self._cached_key = (self.callee, content, self.defaults)
        return self._cached_key

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Bound) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())


Site: TypeAlias = tuple[tree.Expression, "Scope"]


class Chain:
    """Steps that have been evaluated but not run."""

    __slots__ = ("defaults", "steps")

    def __init__(self, steps: tuple[tuple[Value, Span], ...], defaults: Defaults) -> None:
        self.steps, self.defaults = steps, defaults


class Body:
    """Statements in braces, with the names and defaults of the place where they stand."""

    __slots__ = ("defaults", "scope", "syntax")

    def __init__(self, syntax: tree.Body, scope: Scope, defaults: Defaults) -> None:
        self.syntax, self.scope, self.defaults = syntax, scope, defaults


class Tensor:
    """What a label or `input` stands for. `label` is its name within its block."""

    __slots__ = ("label", "number", "owner")

    def __init__(self, owner: BlockBuilder, number: int, label: str = "") -> None:
        self.owner, self.number, self.label = owner, number, label


RUNNABLE = (Bound, Chain, Body)


def key_of(arguments: Arguments) -> Hashable:
    """With the types, because Python takes `true`, 1 and an approximate 1 for equal."""
    return (*arguments.items(), *map(_type_of, arguments.values()))


def _type_of(value: Value) -> object:
    return tuple(map(type, value)) if type(value) is tuple else type(value)


def describe(value: Value, depth: int = 0) -> str:
    """A value as a message shows it."""
    match value:
        case bool():
            return str(value).lower()
        case int():
            return str(value) if abs(value) < 10**20 else f"a {len(str(abs(value)))}-digit number"
        case Fraction() if max(abs(value.numerator), value.denominator) > 10**20:
            return "a fraction of many digits"
        case Fraction():
            exact = 10**6 % value.denominator == 0
            return f"{float(value):.12g}" if exact else f"{value} (about {float(value):.4g})"
        case float():
            return f"approximately {value:.6g}"
        case str():
            return f'"{value[:40]}"'
        case tuple() if depth > 1:
            return "[…]"
        case tuple():
            items = [describe(item, depth + 1) for item in value[:8]] + ["…"] * (len(value) > 8)
            return f"[{', '.join(items)}]"
        case Bound():
            return f"the {value.callee.noun} `{value.callee.name}`"
        case Tensor():
            return f"the tensor `{value.label or 'input'}`"
    return "a chain" if isinstance(value, Chain) else "a body"


def not_a_step(value: Value) -> Fault:
    hint = "leave out the quotes" if type(value) is str else None
    return Fault(f"a layer, block or label is needed here, but this is {describe(value)}", hint)


def expect(value: Value, kind: Literal["number", "whole", "flag", "list"], what: str) -> Value:
    """The value, if it is of this kind. `what` names its place in the message."""
    types, meaning = _KINDS[kind]
    if type(value) not in types:
        hint = whole_hint(value) if kind == "whole" else None
        if kind == "list" and type(value) is int:
            hint = f"`range({describe(value)})` counts from 0"
        raise Fault(f"{what} must be {meaning}, but is {describe(value)}", hint)
    return value


def whole_hint(value: Value) -> str | None:
    if type(value) in (Fraction, float):
        return "choose numbers that divide, or say how to round: `floor`, `ceil` or `round`"
    return None


_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "number": (NUMBERS, "a number"),
    "whole": ((int,), "a whole number"),
    "flag": ((bool,), "`true` or `false`"),
    "list": ((tuple,), "a list"),
}
