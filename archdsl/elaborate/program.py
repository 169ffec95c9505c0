"""A spec with all the files that it uses, parsed and linked into scopes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from archdsl import files, limits
from archdsl.diagnostics import Fault, Note, Source, SpecError, did_you_mean
from archdsl.elaborate.built_in import BUILT_IN
from archdsl.elaborate.values import Clash, Pending, Scope, SharedScope, Value, Written
from archdsl.syntax import tree
from archdsl.syntax.parser import parse_file

_DEFINED = re.compile(r"^(?:block|let) (\w+)", re.MULTILINE)


class Program(NamedTuple):
    """`files` starts with the spec itself, and pairs each file with its top-level scope.

    One that `is_stored` with a run gets a warning for what has since become an error.
    """

    files: tuple[tuple[tree.File, Scope], ...]
    is_stored: bool = False

    @property
    def source(self) -> Source:
        return self.files[0][0].source

    @property
    def scope(self) -> Scope:
        return self.files[0][1]

    @property
    def network(self) -> tree.Definition | tree.Variant | None:
        return next(iter(_networks(self.files[0][0])), None)

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple([file.source for file, _ in self.files])


def link(
    source: Source, stored: Iterable[Source] = (), library_folder: Path = files.LIBRARY
) -> Program:
    """Parses a spec and what it uses. Text in `stored` stands in for the file at its path."""
    linker = _Linker({source.path: source for source in stored}, library(library_folder))
    try:
        linker.load(source)
    except Fault as fault:
        raise SpecError.of([fault.diagnostic()]) from None
    return Program(tuple(linker.files))


@cache
def library(folder: Path) -> Scope:
    scope = SharedScope(BUILT_IN)
    sources = list(map(files.read_source, sorted(folder.glob("*.arch"))))
    if folder == files.LIBRARY:
        scope.names = _ShippedNames(sources, scope)
        return scope
    for source in sources:
        _define(parse_file(source), scope, scope.names)
    return scope


class _ShippedNames(dict[str, Value]):
    """The library's definitions. A file is parsed when one of its own is first looked up."""

    def __init__(self, sources: list[Source], scope: Scope) -> None:
        super().__init__({name: s for s in sources for name in _DEFINED.findall(s.text)})
        self._scope = scope

    def __getitem__(self, name: str) -> Value:
        if type(source := super().__getitem__(name)) is Source:
            defined: dict[str, Value] = {}
            _define(parse_file(source), self._scope, defined)
            for each, value in defined.items():
                if super().__getitem__(each) is source:  # Another thread may have been first.
                    self[each] = value
        return super().__getitem__(name)


def _networks(file: tree.File) -> list[tree.Definition | tree.Variant]:
    return [
        item
        for item in file.items
        if isinstance(item, tree.Variant) or (isinstance(item, tree.Definition) and item.is_network)
    ]


def _define(file: tree.File, scope: Scope, names: dict[str, Value]) -> None:
    for item in file.items:
        if isinstance(item, tree.Use):
            continue
        name = item.name
        if name.text in names:
            earlier = next(
                n for n in map(tree.declared_name, file.items) if n and n.text == name.text
            )
            note = Note("the first definition", earlier.span)
            raise Fault(f"`{name.text}` is defined twice", "rename one", name.span, [note])
        if isinstance(item, tree.Variant) or (
            isinstance(item, tree.Let) and item.parameters is None
        ):
            names[name.text] = Pending(item, scope)
        else:
            names[name.text] = Written(item, scope).bare


class _Linker:
    def __init__(self, stored: dict[str | None, Source], shared: Scope) -> None:
        self._library = shared
        self.files: list[tuple[tree.File, Scope]] = []
        self._stored = stored
        self._exports: dict[str | None, dict[str, Value]] = {}
        self._origins: dict[int, Source] = {}
        self._open: list[Source] = []

    def load(self, source: Source) -> dict[str, Value]:
        """Returns the names that the file brings to those that use it."""
        file = parse_file(source)
        if len(networks := _networks(file)) > 1:
            raise Fault(
                "a file holds at most one network",
                "make the first a block, or move one to a file of its own and `use` it",
                networks[1].name.span,
                [Note("the first network", networks[0].name.span)],
            )
        used = SharedScope(self._library)
        scope = SharedScope(used)
        self.files.append((file, scope))
        self._open.append(source)
        for item in file.items:
            if isinstance(item, tree.Use):
                try:
                    self._merge(used.names, self._use(item))
                except Fault as fault:
                    raise fault.at(item.span) from None
        self._open.pop()
        _define(file, scope, scope.names)
        self._origins.update({id(value): source for value in scope.names.values()})
        self._exports[source.path] = used.names | scope.names
        return self._exports[source.path]

    def _merge(self, names: dict[str, Value], brought: dict[str, Value]) -> None:
        for name, value in brought.items():
            if names.setdefault(name, value) is not value:
                sources = [*self._sources(names[name]), *self._sources(value)]
                names[name] = Clash(tuple(dict.fromkeys(sources)))

    def _sources(self, value: Value) -> tuple[Source, ...]:
        return value.sources if isinstance(value, Clash) else (self._origins[id(value)],)

    def _use(self, use: tree.Use) -> dict[str, Value]:
        path, name = self._locate(use)
        real = os.path.realpath(path)
        if real in self._exports:
            return self._exports[real]
        if real in (paths := [source.path for source in self._open]):
            cycle = [source.name for source in self._open[paths.index(real) :]]
            raise Fault(
                f"these files use each other in a cycle: {' -> '.join([*cycle, cycle[0]])}",
                "move what they share to a third file",
            )
        if len(self.files) == limits.FILES:
            raise Fault(f"the spec uses more than the limit of {limits.FILES} files")
        try:
            source = self._stored.get(real) or files.read_source(path, name)
        except SpecError as error:
            raise Fault(error.diagnostics[0].message, error.diagnostics[0].hint) from None
        return self.load(source)

    def _locate(self, use: tree.Use) -> tuple[Path, str | None]:
        """The file that a `use` line means, and what messages should call it."""
        if use.shipped:
            if path := files.shipped_path(use.target):
                return path, None
            raise Fault(
                f"there is no shipped spec named `{use.target}`",
                did_you_mean(use.target, files.shipped_names())
                or f'for a file of your own, write `use "{use.target}.arch"`',
            )
        user = use.span.source
        folder = Path(user.path).parent if user.path else Path()
        path = folder / use.target
        name = os.path.normpath(os.path.join(os.path.dirname(user.name), use.target))
        # Errors quote the lines of a used file, so a stranger's spec may name only other specs.
        if path.suffix.lower() == ".arch" and os.path.isfile(path):
            return path, name
        hint = did_you_mean(use.target, [other.name for other in folder.glob("*.arch")])
        if files.shipped_path(path.stem):
            hint = f"for the shipped spec, write `use {path.stem}`"
        raise Fault(f"there is no .arch file at `{name}`", hint or "the path starts from this file")
