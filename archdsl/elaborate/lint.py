"""Checks of the text that do not depend on running it, so they also cover untaken branches."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from archdsl.diagnostics import Diagnostic, Source
from archdsl.elaborate.expressions import unknown_name
from archdsl.elaborate.program import Program
from archdsl.syntax import tree
from archdsl.syntax.parser import parse_file

_MOST_HINTS = 20


def undefined_names(program: Program) -> list[Diagnostic]:
    """Names that nothing in their definition, their file or beyond could give a value."""
    found: list[Diagnostic] = []
    for file, scope in program.files:
        for name, local in _free_names(file.source):
            if len(found) < _MOST_HINTS and all(name.text not in s.names for s in scope.outwards()):
                found.append(unknown_name(name, scope.visible() | local).diagnostic())
    return found


def unused_parameters(program: Program) -> Iterator[Diagnostic]:
    """Parameters in the spec's own file that its text never mentions."""
    for item in program.files[0][0].items:
        if not isinstance(item, tree.Definition):
            continue
        mentioned = {name.text for name in _uses(item)}
        for name, _ in item.parameters:
            if name.text not in mentioned:
                effect = f"`--set {name.text}=…`" if item.is_network else "passing it"
                yield Diagnostic(
                    f"`{item.name.text}` never uses its argument `{name.text}`",
                    name.span,
                    f"{effect} does nothing; use it or remove it",
                    severity="warning",
                )


@lru_cache(maxsize=256)
def _free_names(source: Source) -> list[tuple[tree.Name, frozenset[str]]]:
    """The first use of each name that its definition does not declare, with those that it does."""
    free: dict[str, tuple[tree.Name, frozenset[str]]] = {}
    for item in parse_file(source).items:
        declared = filter(None, map(tree.declared_name, tree.walk(item)))
        local = frozenset(["input", *(name.text for name in declared)])
        for name in _uses(item):
            if name.text not in local:
                free.setdefault(name.text, (name, local))
    return list(free.values())


def _uses(item: tree.Item) -> Iterator[tree.Name]:
    """The names that are looked up, as against those that are declared or are keywords."""
    other: set[int] = set()
    for node in tree.walk(item):
        match node:
            case tree.Name() if id(node) not in other:
                yield node
            case (
                tree.Argument(keyword=name)
                | tree.Schedule(parameter=name)
                | tree.Attribute(name=name)
            ):
                other.add(id(name))
            case _:
                other.add(id(tree.declared_name(node)))
