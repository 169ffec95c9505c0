"""What a text declares, and where each name can be used. The text need not parse."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from archdsl import files
from archdsl.diagnostics import Source, Span
from archdsl.lsp.words import DEFINING, Word, Words

Kind = Literal[
    "layer", "block", "network", "function", "constant", "parameter", "label", "attribute",
    "keyword", "file",
]  # fmt: skip
_LONGEST_SIGNATURE = 400
_NO_SCOPE = ("if", "widen", "schedule")


class Symbol(NamedTuple):
    """Anything that an editor can offer or explain. Built-in ones have no span."""

    name: str
    kind: Kind
    signature: str
    doc: str = ""
    span: Span | None = None
    parameters: tuple[Symbol, ...] = ()
    base: Span | None = None
    """The name that its value starts with, as `basic` in `unit = basic(64)`."""
    is_data: bool = False
    """Its value is plainly a number, a flag or a list, which a call passes over."""


class Outline:
    """`top` holds a file's definitions, and `uses` its `use` lines."""

    def __init__(self, source: Source) -> None:
        self.words = Words(source)
        self.top: dict[str, Symbol] = {}
        self.uses: list[Span] = []
        self.declared: dict[int, Symbol] = {}
        """Every declaration, by the offset of its name."""
        self._locals: list[tuple[range, Symbol]] = []
        self._comments = {comment.end: comment for comment in self.words.comments}
        for word in self.words.items:
            if word.kind == "NAME":
                self._read(word)

    def locals_at(self, offset: int) -> Iterator[Symbol]:
        """Nearest first."""
        return (symbol for reach, symbol in reversed(self._locals) if offset in reach)

    def labels_of(self, definition: Span) -> Iterator[Symbol]:
        """The labels that are in scope at the end of a block or network."""
        last = self.words.last_from(definition.start).head.stop - 1
        return (symbol for symbol in self.locals_at(last) if symbol.kind == "label")

    def _read(self, word: Word) -> None:
        name, head = word.after, word.head
        if word.after.text == ":" and (word is head or word.before is head):
            value = word.after.after if word is head else None
            self._add_local(self._symbol(word, "label", head, head.stop, value), head)
        elif word.text == "for" and word.parent and name.kind == "NAME":
            self._read_loop(word, word.parent)
        elif word is head and word.is_keyword:
            if word.text == "use":
                self.uses.append(Span(self.words.source, word.start, name.end))
            elif word.text in DEFINING and name.kind == "NAME":
                self._read_definition(word)

    def _read_loop(self, word: Word, bracket: Word) -> None:
        if word is word.head:
            body = _next_of(word, "{")
            reach, stop = range(body.end, body.reach + 1), body.before.end
        else:
            reach, stop = range(bracket.end, bracket.reach + 1), bracket.reach
        self._locals.append((reach, self._symbol(word.after, "constant", word, stop)))

    def _read_definition(self, head: Word) -> None:
        name = head.after
        has_parameters = name.after.text == "("
        parameters = tuple(self._parameters(name.after)) if has_parameters else ()
        mark = _next_of(head, "=", "{")
        kind: Kind = "block" if head.text == "block" else "network"
        if head.text in ("shared", "extern"):
            kind = "layer" if head.text == "extern" else "block"
        elif head.text == "let":
            kind = "function" if has_parameters else "constant"
        has_body = mark.text == "{" and head.text in ("block", "network")
        stop = mark.before.end if has_body else head.stop
        value = mark.after if mark.text == "=" and not has_parameters else None
        symbol = self._symbol(name, kind, head, stop, value)._replace(parameters=parameters)
        if kind == "network" and not symbol.doc:
            symbol = symbol._replace(doc=_as_markdown(files.description(self.words.source)))
        self.declared[name.start] = symbol
        if head.parent:
            self._add_local(symbol, head)
        else:
            self.top.setdefault(symbol.name, symbol)
        if has_parameters:
            # The last word, or the last `}`, may have yet to be typed.
            end = mark.reach if mark.text == "{" else self._line_end(head.stop)
            starts = [w.start for w in name.after.children if w.text == ","] + [name.after.reach]
            self._locals += zip((range(s, end + 1) for s in starts), parameters, strict=False)

    def _parameters(self, bracket: Word) -> Iterator[Symbol]:
        for word in bracket.children:
            if word.kind == "NAME" and word.before.text in ("(", ","):
                comma = _next_of(word, ",")
                stop = comma.start if comma.text == "," else bracket.reach
                value = word.after.after if word.after.text == "=" else None
                yield self._symbol(word, "parameter", word, stop, value)

    def _add_local(self, symbol: Symbol, head: Word) -> None:
        body = head.parent
        passed = (*_NO_SCOPE, "for") if symbol.kind == "label" else _NO_SCOPE  # Then as a list.
        while body and body.parent and body.head.text in passed:
            body = body.parent
        if body:
            start = head.after.end if symbol.kind == "function" else head.stop + 1
            self._locals.append((range(start, body.reach + 1), symbol))

    def _symbol(
        self, name: Word, kind: Kind, first: Word, stop: int, value: Word | None = None
    ) -> Symbol:
        source = self.words.source
        written = source.text[first.start : min(stop, first.start + _LONGEST_SIGNATURE)]
        is_data = value is not None and (
            value.kind in ("NUMBER", "SHAPE", "SIGN", "LSQB") or value.text in ("true", "false")
        )
        symbol = self.declared[name.start] = Symbol(
            name.text,
            kind,
            _on_one_line(written) + " …" * (stop > first.start + _LONGEST_SIGNATURE),
            _as_markdown(self._comment_for(first)),
            self.words.span(name),
            base=self.words.span(value) if value and value.kind == "NAME" else None,
            is_data=is_data,
        )
        return symbol

    def _line_end(self, offset: int) -> int:
        end = self.words.source.text.find("\n", offset)
        return end if end >= 0 else len(self.words.source.text)

    def _comment_for(self, first: Word) -> str:
        """The comment directly above a declaration that starts its line, or else the one behind."""
        text, lines = self.words.source.text, []
        if first.before.text and not self.words.breaks(first.before, first.start):
            return ""
        end = text.rfind("\n", 0, first.start)
        while comment := self._comments.get(end):
            end = text.rfind("\n", 0, end)
            if text[end + 1 : comment.start].strip():
                break
            lines.append(comment)
        if not lines and (behind := self._comments.get(self._line_end(first.start))):
            lines.append(behind)
        return "\n".join(line.text.lstrip("#").strip() for line in reversed(lines))


@lru_cache(maxsize=128)
def outline(source: Source) -> Outline:
    return Outline(source)


def _next_of(start: Word, *texts: str) -> Word:
    """The next such word in the same statement and bracket, or else the word that ends them."""
    word = start.after
    while word.text and (word.parent is not start.parent or word.text not in texts):
        is_outside = start.parent is not None and word.start >= start.parent.reach
        if is_outside or word.start >= start.head.stop:
            break
        word = word.after
    return word


def _on_one_line(text: str) -> str:
    text = re.sub(r'("[^"\n]*")|#.*', r"\1", text)
    text = " ".join(re.sub(r"\{\s*\n.*", "{ … }", text, flags=re.DOTALL).split())
    return re.sub(r"(?<=[(\[]) |,? (?=[)\]])", "", text)


def _as_markdown(comment: str) -> str:
    """A stranger's comment must not become a link, a fetched image or HTML."""
    return re.sub(r"[\\<*]|\](?=[(\[:])", r"\\\g<0>", comment)
