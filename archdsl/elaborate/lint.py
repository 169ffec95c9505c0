"""Checks of the text that do not depend on running it, so they also cover untaken branches."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from archdsl import limits
from archdsl.diagnostics import Diagnostic, Fault, Source
from archdsl.elaborate.binding import check_argument
from archdsl.elaborate.habits import unknown_name
from archdsl.elaborate.program import Program
from archdsl.elaborate.values import Bound
from archdsl.syntax import tree
from archdsl.syntax.parser import parse_file


def undefined_names(program: Program) -> list[Diagnostic]:
    """Names that nothing could give a value, and keywords that their callee does not have."""
    found: list[Diagnostic] = []
    for file, scope in program.files:
        for name, keywords, local in _free_names(file.source):
            holder = next((s for s in scope.outwards() if name.text in s.names), None)
            try:
                if holder is None:
                    raise unknown_name(name, scope.visible() | local)
                if type(value := holder.names[name.text]) is Bound and value.callee.parameters:
                    for keyword in keywords:
                        check_argument(value.callee, keyword.text, keyword.span)
            except Fault as fault:
                found.append(fault.diagnostic())
            if len(found) == limits.ERRORS:
                return found
    return found


def unused_parameters(program: Program) -> Iterator[Diagnostic]:
    """Parameters in the spec's own file that its text never mentions."""
    for item in program.files[0][0].items:
        if not isinstance(item, tree.Definition):
            continue
        uses = list(_uses(item))
        # After a `let` of the same name, a mention no longer means the parameter.
        lets = {s.name.text: s for s in item.body.statements if isinstance(s, tree.Let)}
        mentioned = {
            n.text for n in uses if n.text not in lets or n.span.start < lets[n.text].span.end
        }
        yield from _unused_in_body(item, {name.text for name in uses})
        for name, _ in item.parameters:
            if name.text not in mentioned:
                effect = f"`--set {name.text}=…`" if item.is_network else "passing it"
                yield Diagnostic(
                    f"`{item.name.text}` never uses its argument `{name.text}`",
                    name.span,
                    f"{effect} does nothing; use it or remove it",
                    severity="warning",
                )


def _unused_in_body(item: tree.Definition, used: set[str]) -> Iterator[Diagnostic]:
    for node in item.body.statements:
        if isinstance(node, tree.Let) and isinstance(node.value, tree.Chain):
            name, hint = node.name, "`let` only names a chain; write the name as a step to run it"
        elif isinstance(node, tree.Shared):
            name, hint = node.name, "`shared` only declares it; write the name as a step to run it"
        elif isinstance(node, tree.Input) and node.label:
            name, hint = node.label, "the module will ask for it all the same; use it or remove it"
        else:
            continue
        if name.text not in used:
            yield Diagnostic(f"`{name.text}` is never used", name.span, hint, severity="warning")


@lru_cache(maxsize=256)
def _free_names(source: Source) -> list[tuple[tree.Name, list[tree.Name], frozenset[str]]]:
    """Each name that its definition does not declare, its keywords, and the names declared."""
    free: dict[object, tuple[tree.Name, list[tree.Name], frozenset[str]]] = {}
    for item in parse_file(source).items:
        nodes = list(tree.walk(item))
        given = ["input", *["output"] * isinstance(item, tree.Extern)]
        local = frozenset([*given, *(n.text for n in map(tree.declared_name, nodes) if n)])
        keywords = {
            id(node.callee if isinstance(node, tree.Call) else node.target): [
                argument.keyword for argument in node.arguments if argument.keyword
            ]
            for node in nodes
            if isinstance(node, tree.Call | tree.Default)
        }
        for name in _uses(item):
            if name.text not in local:
                named = keywords.get(id(name), [])
                free.setdefault((name.text, *[k.text for k in named]), (name, named, local))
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
