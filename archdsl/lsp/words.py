"""The words, brackets and statements of any text, whether or not it parses.

A line that is being typed seldom parses, and help is wanted most just then.
"""

from __future__ import annotations

import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from lark import Token

from archdsl.diagnostics import Fault, Source, Span
from archdsl.syntax.parser import lex
from archdsl.syntax.tokens import CLOSERS, RESERVED, STATEMENT_WORDS, span_of

DEFINING = ("block", "network", "let", "shared", "extern")


@dataclass(eq=False, slots=True)
class Word:
    """`parent` is the bracket that it lies in, and `head` the first word of its statement."""

    kind: str
    text: str
    start: int
    end: int
    before: Word = field(init=False, repr=False)
    after: Word = field(init=False, repr=False)
    head: Word = field(init=False, repr=False)
    parent: Word | None = field(default=None, repr=False)
    reach: int = 0
    """For an opening bracket, where its content ends."""
    stop: int = 0
    """For a head, where its statement ends."""
    children: list[Word] = field(default_factory=list, repr=False)

    @property
    def is_keyword(self) -> bool:
        """As the parser sees it, `block` and `output` are names except where they act."""
        if self.kind != "NAME" or self.after.text == ":":
            return False
        if self.text == "x":
            return self.head.text == "stage" and self.before.is_value_end
        if self.text == "input" and self.after.kind in ("SIGN", "MULTIPLY", "POWER"):
            return False
        if self.text == "input" and self.after.start == self.end and self._is_in_block():
            return False  # As in `input[0]`.
        if self.text in STATEMENT_WORDS and self.head is self:
            return self.after.head is self and self.after.text not in ("->", ".", "{", "}")
        return self.text in RESERVED

    def _is_in_block(self) -> bool:
        outermost = self
        while outermost.parent:
            outermost = outermost.parent
        return outermost.head.text == "block"

    @property
    def is_value_end(self) -> bool:
        return self.kind in ("NUMBER", "RPAR", "RSQB") or (
            self.kind == "NAME" and self.text not in RESERVED
        )


class Words:
    """The words of a source without its comments, between two empty words that mark the ends."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.comments: list[Span] = []
        self.items = [Word("START", "", 0, 0), *self._scan()]
        self.items.append(Word("END", "", len(source.text) + 1, len(source.text) + 1))
        for index, word in enumerate(self.items):
            word.before = self.items[max(index - 1, 0)]
            word.after = self.items[min(index + 1, len(self.items) - 1)]
            word.head = word
        self._nest()

    def span(self, word: Word) -> Span:
        return Span(self.source, word.start, word.end)

    def last_from(self, offset: int) -> Word:
        """The last word that starts at or before the offset."""
        return self.items[max(bisect_right(self.items, offset, key=lambda w: w.start) - 1, 0)]

    def at(self, offset: int) -> Word | None:
        """The name or string under a cursor, which may stand just behind it."""
        word = self.last_from(offset)
        touched = [w for w in (word, word.before) if w.start <= offset <= w.end]
        return next((w for w in touched if w.kind in ("NAME", "STRING")), None)

    def breaks(self, word: Word, offset: int) -> bool:
        """Whether a line ends between the word and a later offset."""
        return self.source.text.find("\n", word.end, offset) >= 0

    def _scan(self) -> Iterator[Word]:
        offset = 0
        for line in self.source.text.split("\n"):
            for token, start, end in _line_tokens(line):
                if token.type == "COMMENT":
                    self.comments.append(Span(self.source, offset + start, offset + end))
                elif token.type != "SPACE":
                    text = unicodedata.normalize("NFC", token)
                    yield Word(token.type, text, offset + start, offset + end)
            offset += len(line) + 1

    def _nest(self) -> None:
        opened: list[Word] = []
        head = self.items[0]

        def close(depth: int, word: Word) -> None:
            for opener in opened[depth:]:
                opener.reach = word.start
            del opened[depth:]

        for word in self.items[1:-1]:
            on_new_line = self.breaks(word.before, word.start)
            # What can only start a statement, or end a body, ends the brackets left open before it.
            restarts = on_new_line and _declares(word)
            if restarts and word.text in ("block", "network") and word.after.text != ":":
                close(0, word)
            while opened and opened[-1].text != "{" and (restarts or word.text == "}"):
                close(len(opened) - 1, word)
            if opened and word.text == CLOSERS[opened[-1].text]:
                head = opened[-1].head
                close(len(opened) - 1, word)
            elif not opened or opened[-1].text == "{":
                continues = word.before.text == "->" or word.text in ("->", "else", "{")
                if word.before.text in ("{", "") or restarts or (on_new_line and not continues):
                    head = word
            word.head, word.parent = head, opened[-1] if opened else None
            head.stop = word.end
            if opened:
                opened[-1].children.append(word)
            if word.text in CLOSERS:
                opened.append(word)
        close(0, self.items[-1])


def _declares(word: Word) -> bool:
    if word.text in (*DEFINING, "stage") and word.after.is_value_end:
        return word.after.after.text in ("(", "{", "=", ":")
    return word.kind == "NAME" and word.after.text == ":"


@lru_cache(maxsize=4096)
def _line_tokens(line: str) -> list[tuple[Token, int, int]]:
    """No token spans lines, so a stray character spoils only the rest of its own."""
    source, tokens = Source("", line), []
    with suppress(Fault):
        for token in lex(source, keep_all=True):
            tokens.append((token, *span_of(source, token)[1:]))
    return tokens
