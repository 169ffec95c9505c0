"""What a name stands for, by the language's order: local, file, used files, library, built in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from archdsl import files
from archdsl.diagnostics import Source, Span, SpecError
from archdsl.elaborate.program import link
from archdsl.lsp import reference
from archdsl.lsp.symbols import Symbol, outline
from archdsl.lsp.words import Word

_MOST_ALIASES = 8


class Names:
    """Looks names up. Text in `unsaved` stands in for the file at its path."""

    def __init__(self, unsaved: Sequence[Source]) -> None:
        self.unsaved = unsaved
        self._brought: dict[Span, tuple[Source, ...]] = {}

    def brought_by(self, use: Span) -> tuple[Source, ...]:
        """The file that a `use` line names, then those that it uses; empty if one is broken."""
        if use not in self._brought:
            try:
                sources = link(use.source._replace(text=use.text), self.unsaved).sources[1:]
            except SpecError:
                sources = ()
            self._brought[use] = sources
        return self._brought[use]

    def visible(self, source: Source, offset: int) -> Iterator[Symbol]:
        """Nearest first, with those that nearer ones hide."""
        own = outline(source)
        yield from own.locals_at(offset)
        yield from own.top.values()
        for use in own.uses:
            for used in self.brought_by(use):
                yield from outline(used).top.values()
        yield from _library()
        yield from reference.BUILT_IN.values()
        yield reference.INPUT

    def at(self, source: Source, offset: int) -> tuple[Span, Symbol] | None:
        """The word under the cursor, and what it stands for."""
        words = outline(source).words
        word = words.at(offset)
        symbol = word and self._meaning(source, word)
        return (words.span(word), symbol) if word and symbol else None

    def _meaning(self, source: Source, word: Word) -> Symbol | None:
        own = outline(source)
        if word.start in own.declared:
            return own.declared[word.start]
        if use := next((use for use in own.uses if use.end == word.end), None):
            return next(map(_file_symbol, self.brought_by(use)), None)
        if word.before.text == ".":
            options = self.members(source, word.before.before)
        elif word.is_keyword:
            return reference.KEYWORDS.get(word.text)
        elif word.after.text == "=" and word.parent and word.parent.text == "(":
            options = self.arguments(source, word.parent)
        elif word.before.text == "schedule" and word.before.is_keyword:
            return None  # It names a parameter of blocks that are yet to come.
        else:
            return self._find(source, word)
        return next((symbol for symbol in options if symbol.name == word.text), None)

    def _find(self, source: Source, word: Word) -> Symbol | None:
        found = [symbol for symbol in self.visible(source, word.start) if symbol.name == word.text]
        if word.head.text == "network" and word.before.text == "=" and not word.parent:
            # A variant may keep the name of the network that it varies.
            found = [
                s for s in found if s is not outline(source).declared.get(word.head.after.start)
            ]
        if word.after.text == "(" and word.after.head is word.head:
            found.sort(key=lambda symbol: symbol.is_data or symbol.kind == "label")
        return next(iter(found), None)

    def _origin(self, symbol: Symbol | None) -> Symbol | None:
        """The layer or definition behind a variant, a label or a name such as `unit = basic`."""
        for _ in range(_MOST_ALIASES):
            if symbol is None or symbol.base is None:
                return symbol
            source = symbol.base.source
            symbol = self._find(source, outline(source).words.last_from(symbol.base.start))
        return None

    def callee(self, source: Source, bracket: Word) -> Symbol | None:
        """What is called with the arguments in this bracket."""
        name = bracket.before
        if bracket.text != "(" or name.kind != "NAME" or name.head is not bracket.head:
            return None
        is_call = not name.is_keyword and name.start not in outline(source).declared
        return self._origin(self._find(source, name)) if is_call else None

    def arguments(self, source: Source, bracket: Word) -> list[Symbol]:
        callee = self.callee(source, bracket)
        if callee is None:
            return []
        return [*callee.parameters, *[reference.INPUT_ARGUMENT] * (callee.kind == "network")]

    def members(self, source: Source, owner: Word) -> list[Symbol]:
        """What may follow `owner.`: the attributes, and the labels of a network that it ran."""
        path = [owner]
        while path[-1].before.text == ".":
            path.append(path[-1].before.before)
        label, inner = self._find(source, path.pop()), []
        while origin := self._origin(label):
            inner = list(outline(origin.span.source).labels_of(origin.span)) if origin.span else []
            if not path:
                return [*reference.ATTRIBUTES.values(), *inner]
            name = path.pop().text
            label = next((symbol for symbol in inner if symbol.name == name), None)
        return [*reference.ATTRIBUTES.values()]


def _file_symbol(source: Source) -> Symbol:
    networks = [symbol for symbol in outline(source).top.values() if symbol.kind == "network"]
    signature, doc = (networks[0].signature, networks[0].doc) if networks else (source.name, "")
    return Symbol(source.name, "file", signature, doc, Span(source, 0, 0))


@cache
def _library() -> list[Symbol]:
    sources = map(files.read_source, sorted(files.LIBRARY.glob("*.arch")))
    return [symbol for source in sources for symbol in outline(source).top.values()]
