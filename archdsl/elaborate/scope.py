"""Where names live: local scopes, then the file, the files it uses, the library, the built-ins."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from archdsl.diagnostics import Source
from archdsl.elaborate.arithmetic import FUNCTIONS
from archdsl.elaborate.values import Intrinsic, Layer, Site, Value
from archdsl.ir.ops import OPS
from archdsl.ir.options import WORDS
from archdsl.syntax import tree

RESIDUAL = Intrinsic("residual", ("body", "shortcut"), ("body",))
IDENTITY = Intrinsic("identity", (), ())
NONE = Intrinsic("none", (), ())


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
        return {name for scope in self.outwards() for name in scope.names}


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


BUILT_IN = SharedScope(
    None,
    {word: word for word in WORDS}
    | {
        callee.name: callee.bare
        for callee in (*map(Layer, OPS.values()), RESIDUAL, IDENTITY, NONE, *FUNCTIONS)
    },
)
