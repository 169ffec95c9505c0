"""From the lexer's tokens to the parser's.

Only line ends that separate statements remain, brackets are known to match, nesting is within
its limit, and a word is a keyword only where it acts as one.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator
from itertools import pairwise

from lark import Token

from archdsl import limits
from archdsl.diagnostics import Fault, Note, Source, Span
from archdsl.syntax.errors import stray_character

CLOSERS = {"(": ")", "[": "]", "{": "}"}
RESERVED = {word: word.upper() for word in ("for", "in", "if", "else", "and", "or", "not")} | {
    "true": "BOOLEAN",
    "false": "BOOLEAN",
}
STATEMENT_WORDS = frozenset(
    {"use", "block", "network", "let", "stage", "widen", "schedule", "default", "replace"}
    | {"require", "input", "output", "shared", "extern"}
)
_DECLARING_WORDS = frozenset({"shared", "extern"})
"""They are keywords only before a name, so `shared if tied else other` is a chain."""
_VALUE_ENDS = frozenset({"NAME", "NUMBER", "SHAPE", "RPAR", "RSQB"})
_VALUE_STARTS = frozenset({"NAME", "NUMBER", "SHAPE", "STRING", "SIGN"})
_DEEPENING = frozenset(
    {"LPAR", "LSQB", "LBRACE", "DOT", "SIGN", "MULTIPLY", "POWER", "AND", "OR", "NOT", "IF"}
)


def span_of(source: Source, token: Token) -> Span:
    return Span(source, token.start_pos or 0, token.end_pos or 0)


def refine(source: Source, raw: Iterable[Token]) -> list[Token]:
    tokens = list(_separators_only(source, raw))
    before, in_block = "NEWLINE", False
    depths = [0]  # Operators since the last separator, for each open bracket.
    for token, following in pairwise([*tokens, Token("NEWLINE", "\n")]):
        if token.type == "NAME":
            token.type = _word_type(source, token, before, following)
            if token.type in ("BLOCK", "NETWORK"):
                in_block = token.type == "BLOCK"
            elif token.type == "INPUT" and in_block and following.start_pos == token.end_pos:
                token.type = "NAME"  # As in `input[0]`.
        before = token.type
        depths[-1] += before in _DEEPENING
        if token in CLOSERS:
            depths.append(0)
        elif token in CLOSERS.values():
            depths.pop()
        elif before in ("COMMA", "NEWLINE", "ARROW"):
            depths[-1] = 0
        if before in _DEEPENING and sum(depths) > limits.NESTING:
            raise _too_deep(span_of(source, token))
    return tokens


def _too_deep(span: Span) -> Fault:
    return Fault(
        f"brackets and operators are nested past the limit of {limits.NESTING}",
        "name the inner parts with `let` or as blocks",
        span,
    )


def _separators_only(source: Source, raw: Iterable[Token]) -> Iterator[Token]:
    opened: list[Token] = []
    last: Token | None = None
    line_end: Token | None = None
    suspect: Token | None = None  # The first `{` that a `}` further to the left was taken to close.
    for token in raw:
        if token.type == "NEWLINE":
            in_body = not opened or opened[-1] == "{"
            continues = last == "," and not opened  # Between the counts of an `extern`.
            if in_body and last not in (None, "->", "{") and not continues:
                line_end = line_end or token
            continue
        if line_end and token not in ("->", "}", "{", "else"):
            yield line_end
        last, line_end = token, None
        if token in CLOSERS:
            opened.append(token)
            if len(opened) > limits.NESTING:
                raise _too_deep(span_of(source, token))
        elif token in CLOSERS.values():
            opener = _close(source, opened, token)
            if token == "}" and not suspect and (token.column or 0) <= _indent(source, opener):
                suspect = opener
        yield token
    if opened:
        raise _unclosed(source, suspect if suspect and opened[-1] == "{" else opened[-1])


def _close(source: Source, opened: list[Token], closer: Token) -> Token:
    here = span_of(source, closer)
    if not opened or (opened[-1] == "{" and closer != "}"):
        raise Fault(f"this `{closer}` closes nothing", "remove it, or add its opening", here)
    opener = opened.pop()
    if CLOSERS[opener] != closer:
        raise _unclosed(source, opener, Note(f"`{closer}` comes first", here))
    return opener


def _indent(source: Source, token: Token) -> int:
    start = (token.start_pos or 0) - (token.column or 1) + 1
    lead = source.text[start : start + 200]
    return len(lead) - len(lead.lstrip())


def _unclosed(source: Source, opener: Token, *notes: Note) -> Fault:
    hint = f"add the `{CLOSERS[opener]}` that ends it"
    return Fault(f"this `{opener}` is never closed", hint, span_of(source, opener), notes)


def _word_type(source: Source, word: Token, before: str, following: Token) -> str:
    if word == "×" or (word == "x" and before in _VALUE_ENDS):
        return "TIMES"
    if not word.isidentifier():
        offset = next(i for i in range(len(word)) if not word[: i + 1].isidentifier())
        raise stray_character(source, (word.start_pos or 0) + offset)
    word.value = unicodedata.normalize("NFC", word)
    if following == ":" and before in ("NEWLINE", "LBRACE", "STAGE"):
        return "NAME"
    if word in RESERVED:
        return RESERVED[word]
    if word == "input" and following.type == "SIGN":  # As in `input + other`.
        return "NAME"
    if word in _DECLARING_WORDS and (following.type != "NAME" or following in RESERVED):
        return "NAME"
    if word in STATEMENT_WORDS and before in ("NEWLINE", "LBRACE"):
        takes_expression = word in ("widen", "require", "input")
        if following.type in _VALUE_STARTS or (takes_expression and following in ("(", "[")):
            return word.upper()
    return "NAME"
