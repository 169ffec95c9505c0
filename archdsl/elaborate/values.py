"""The values of the language, and the scopes that name them.

Values are immutable and hashable, so equal calls can share a block. Numbers are `int`,
`Fraction`, or `float` where approximate. Lists and shapes are tuples. A number or a flag that
follows from a block's arguments or input is `Derived`, and carries its expression.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from archdsl.diagnostics import Source, Span
from archdsl.ir.builder import BlockBuilder
from archdsl.ir.derivation import Derived
from archdsl.ir.graph import Block, Weights
from archdsl.ir.op import Op
from archdsl.syntax import tree

Value: TypeAlias = Any
"""A number, flag, string or `Derived`, a tuple of values, one of `RUNNABLE`, or a `Tensor`.

The evaluator tells them apart by `type(value)`, which narrows no union for a type checker.
`isinstance` would, but is slow for `Fraction` and takes a flag for a number.
"""
Arguments: TypeAlias = Mapping[str, Value]
NUMBERS = (int, Fraction, float)
BRANCHES = "branches"
"""The argument under which a merge collects its chains."""
LISTED = "[]"
"""After a label, the name under which a scope collects what its loops give that label."""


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


class Primitive(Callee):
    noun = "layer"

    def __init__(self, op: type[Op]) -> None:
        needed = [name for name, o in op.options.items() if o.default is None and not o.follows]
        last = [op.optional_operand] if op.optional_operand else []
        super().__init__(op.name, (*op.operands, *op.options, *last), (*op.operands, *needed))
        self.op = op
        self.followers = [(name, o.follows) for name, o in op.options.items() if o.follows]


class Intrinsic(Callee):
    """`residual`, `identity` or `none`."""

    noun = "layer"


class Written(Callee):
    """A block, network, function or `extern` of a spec, with the scope that it was written in."""

    def __init__(self, syntax: tree.Definition | tree.Let | tree.Extern, scope: Scope) -> None:
        parameters = syntax.parameters or ()
        super().__init__(
            syntax.name.text,
            tuple([p.name.text for p in parameters]),
            tuple([p.name.text for p in parameters if p.default is None]),
        )
        self.syntax, self.scope = syntax, scope
        if isinstance(syntax, tree.Let):
            self.noun = "function"
        elif isinstance(syntax, tree.Extern):
            self.noun = "layer"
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
    """What a label or `input` stands for. `label` is its name within its block.

    In the list of a loop's labels, it has the `suffix` of the pass that made it.
    """

    __slots__ = ("label", "number", "owner", "suffix")

    def __init__(self, owner: BlockBuilder, number: int, label: str = "", suffix: str = "") -> None:
        self.owner, self.number, self.label, self.suffix = owner, number, label, suffix

    @property
    def is_stream(self) -> bool:
        return self.label.endswith("]")


class Shared:
    """A chain with one set of weights, and the replacements in force where it was declared.

    `first` is the block of its first use and the place of that use, which the others must match.
    `channels` are those that it got there, with the entries of the derivation that they are from.
    """

    __slots__ = ("chain", "channels", "first", "replacements", "weights")

    def __init__(self, weights: Weights, chain: Chain, replacements: Replacements) -> None:
        self.weights, self.chain, self.replacements = weights, chain, replacements
        self.channels: tuple[Derived, object] | None = None
        self.first: tuple[Block, Span] | None = None


Replacements: TypeAlias = tuple[tuple[Callee, Value, int], ...]
"""What is replaced, by what, and how many of the replacements were in force before it."""
RUNNABLE = (Bound, Chain, Body, Shared)
STEPS = (*RUNNABLE, Tensor)


def is_step(value: Value) -> bool:
    return all(map(is_step, value)) if type(value) is tuple else type(value) in STEPS


def is_label(value: Value) -> bool:
    """Whether it is a tensor, or the streams of one label."""
    return type(value) is Tensor or (
        type(value) is tuple and bool(value) and type(value[0]) is Tensor and value[0].is_stream
    )


def labelled(owner: BlockBuilder, x: int, label: str = "") -> Tensor | tuple[Tensor, ...]:
    """What a label, or else `input`, stands for. Streams are a list of tensors."""
    if x not in owner.bundles:
        return Tensor(owner, x, label)
    streams = enumerate(owner.bundles[x])
    return tuple([Tensor(owner, t, f"{label or 'input'}[{place}]") for place, t in streams])


def plain(value: Value) -> Value:
    """The value, or the list of them, without expressions."""
    if type(value) is Derived:
        return value.value
    if type(value) is tuple:
        return tuple([item.value if type(item) is Derived else item for item in value])
    return value


def key_of(arguments: Arguments) -> tuple[Hashable, ...]:
    """With the types, because Python takes `true`, 1 and an approximate 1 for equal."""
    if not arguments:
        return ()
    types = [*map(type, arguments.values())]
    if tuple in types:
        return (*arguments.items(), *map(_type_of, arguments.values()))
    return (*arguments.items(), *types)


def _type_of(value: Value) -> object:
    return tuple(map(type, value)) if type(value) is tuple else type(value)


class Scope:
    """Names and their values. `sites` says where a constant or an argument got its value."""

    __slots__ = ("names", "parent", "sites")

    def __init__(self, parent: Scope | None, names: dict[str, Value] | None = None) -> None:
        self.parent = parent
        self.names: dict[str, Value] = {} if names is None else names
        self.sites: dict[str, Site] = {}

    def frozen(self) -> Scope:
        """The scope as it is now, for a body or function that runs after more names are added."""
        if self.parent is None:
            return self
        copy = Scope(self.parent.frozen(), self.names.copy())
        copy.sites = self.sites
        return copy

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def visible(self) -> set[str]:
        return {name.removesuffix(LISTED) for scope in self.outwards() for name in scope.names}

    def listed(self, label: str) -> tuple[Value, ...] | None:
        """All that loops have given this label so far."""
        key = label + LISTED
        return next((tuple(s.names[key]) for s in self.outwards() if key in s.names), None)


class SharedScope(Scope):
    """The top level of a file, which does not change once the file is loaded."""

    __slots__ = ()

    def frozen(self) -> Scope:
        return self


class Pending(NamedTuple):
    """A top-level `let` or variant. It is evaluated when it is first used."""

    syntax: tree.Let | tree.Variant
    scope: Scope


class Clash(NamedTuple):
    """A name that several used files define."""

    sources: tuple[Source, ...]
