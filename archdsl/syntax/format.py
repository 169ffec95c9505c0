"""The formatter. It settles spaces, indents and blank lines, and leaves to the writer where a
long line breaks.

The result has the same tokens (trailing commas aside) and the same comments as the source, which
is verified on every call, and formatting it again changes nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby, pairwise

from archdsl import limits
from archdsl.diagnostics import ArchError, Source
from archdsl.syntax.parser import lex, parse_file
from archdsl.syntax.tokens import CLOSERS, refine, span_of

_INDENT = "  "
_VALUE_ENDS = frozenset({"NAME", "NUMBER", "SHAPE", "STRING", "BOOLEAN", "RPAR", "RSQB"})
_TIGHT_BEFORE = frozenset({"COMMA", "COLON", "DOT", "RPAR", "RSQB"})
_TIGHT_AFTER = frozenset({"DOT", "LPAR", "LSQB"})


@dataclass(slots=True)
class _Word:
    """A token and the gap before it.

    `gap` has an item for each line end since the last token: that line's comment, or "". So the
    first item trails the last token, and an empty item after it is a blank line.
    """

    kind: str
    text: str
    gap: list[str]
    starts_statement: bool = False
    spaced: bool = True

    @property
    def closes(self) -> bool:
        return self.text in CLOSERS.values()


def format_source(source: Source) -> str:
    """The spec in the house style. Raises SpecError if it does not parse."""
    parse_file(source)
    words = _words(source)
    expected = _content(words)
    words = _without_trailing_commas(words)
    _move_breaks(words)
    words = _with_open_brackets(words)
    _space(words)
    text = _render(words)

    # The line ends count twice, because the file may be saved with CRLF.
    if (
        text != source.text
        and len(text.encode("utf-8", "replace")) + text.count("\n") > limits.FILE_BYTES
    ):
        raise ArchError(
            f"formatting would take `{source.name}` "
            f"over the limit of {limits.FILE_BYTES // 1024} KiB",
            "move some of its blocks to another file, and `use` that",
        )
    result = source._replace(text=text)
    parse_file(result)
    if _content(_words(result)) != expected:
        raise ArchError(
            f"formatting `{source.name}` would change its content, so it is left as it is",
            "this is a fault in the formatter; please report it with the file",
        )
    return text


def _words(source: Source) -> list[_Word]:
    """The tokens, and an empty last word that holds the comments after them."""
    words, position, starts = [], 0, True
    for token in refine(source, lex(source)):
        if token.type == "NEWLINE":
            starts = True
            continue
        span = span_of(source, token)
        words.append(_Word(token.type, span.text, _gap(source.text[position : span.start]), starts))
        position, starts = span.end, token == "{"
    return [*words, _Word("END", "", _gap(source.text[position:] + "\n"), True)]


def _gap(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n")[:-1]]


def _content(words: list[_Word]) -> object:
    """All that formatting must keep."""
    tokens = [
        (word.kind, word.text, word.starts_statement)
        for word, following in pairwise(words)
        if not _is_trailing_comma(word, following)
    ]
    return tokens, [comment for word in words for comment in word.gap if comment]


def _is_trailing_comma(word: _Word, following: _Word) -> bool:
    return word.kind == "COMMA" and following.closes


def _joined(first: list[str], second: list[str]) -> list[str]:
    """The gap that is left when the token between two gaps moves away."""
    return first + second[1:] if first and second and not second[0] else first + second


def _without_trailing_commas(words: list[_Word]) -> list[_Word]:
    kept = []
    for word, following in pairwise(words):
        if _is_trailing_comma(word, following):
            following.gap = _joined(word.gap, following.gap)
        else:
            kept.append(word)
    return [*kept, words[-1]]


def _move_breaks(words: list[_Word]) -> None:
    """Commas and `{` end a line, `->` begins one, and `else` joins its `}`."""
    for word, following in pairwise(words):
        if word.kind == "LBRACE" and not any(word.gap):
            word.gap = []
        elif word.kind in ("COMMA", "LBRACE"):
            word.gap, following.gap = [], _joined(word.gap, following.gap)
        elif word.kind == "ARROW":
            word.gap, following.gap = _joined(word.gap, following.gap), []
        is_empty_pair = word.text in CLOSERS and following.closes
        joins_brace = word.kind == "RBRACE" and following.kind == "ELSE"
        if (is_empty_pair or joins_brace) and not any(following.gap):
            following.gap = []


@dataclass(slots=True)
class _Bracket:
    """`takes_comma` is false for a body, a group, an index and a comprehension."""

    position: int
    takes_comma: bool
    broken: bool = False
    tall: bool = False


def _with_open_brackets(words: list[_Word]) -> list[_Word]:
    """Puts the brackets around a line break on lines of their own, with a trailing comma.

    A call whose only breaks are inside one argument's own brackets stays closed around it.
    """
    result: list[_Word] = []
    opened = [_Bracket(0, False)]
    item, after_tall_item = 0, False
    for word in words:
        inner = opened[-1]
        if len(opened) == 1 and word.starts_statement:
            if after_tall_item:
                _set_apart(word)
            item, after_tall_item = len(result), False
        inner.broken |= bool(word.gap)
        inner.takes_comma &= word.kind != "FOR"
        if word.text in CLOSERS:
            follows_value = not word.starts_statement and result[-1].kind in _VALUE_ENDS
            is_list = word.text == ("(" if follows_value else "[")
            opened.append(_Bracket(len(result), is_list))
        elif word.closes:
            opened.pop()
            opened[-1].tall |= inner.broken or inner.tall
            if inner.broken or (inner.tall and word.kind == "RBRACE"):
                if len(result) > inner.position + 1:
                    first = result[inner.position + 1]
                    first.gap = first.gap or [""]
                    result += [_Word("COMMA", ",", [])] * inner.takes_comma
                word.gap = word.gap or [""]
                if len(opened) == 1 and word.kind == "RBRACE":
                    after_tall_item = True
                    if item:
                        _set_apart(result[item])
        result.append(word)
    return result


def _set_apart(word: _Word) -> None:
    """Sees to a blank line before a top-level item and its comment."""
    if all(word.gap[1:]):
        word.gap.insert(1, "")


def _space(words: list[_Word]) -> None:
    is_unary = False
    for before, word in pairwise(words):
        applies = word.kind in ("LPAR", "LSQB") and before.kind in _VALUE_ENDS
        word.spaced = not (
            applies
            or is_unary
            or word.kind in _TIGHT_BEFORE
            or before.kind in _TIGHT_AFTER
            or (before.kind, word.kind) == ("LBRACE", "RBRACE")
        )
        is_unary = word.kind == "SIGN" and (word.starts_statement or before.kind not in _VALUE_ENDS)


def _render(words: list[_Word]) -> str:
    lines = [[""]]
    opened: list[tuple[str, int]] = []  # Each open bracket, with the indent of its line.
    indent, before = 0, None
    words[0].gap.insert(0, "")  # The first line trails no token.
    for word in words:
        if word.gap:
            bracket, outer = opened[-1] if opened else ("{", -1)
            follows_brace = before is not None and before.kind == "RBRACE"
            continues = word.kind == "ARROW" or (
                word.kind == "ELSE" and bracket == "{" and not follows_brace
            )
            continues |= not opened and not word.starts_statement and word.kind == "NAME"
            inner = outer + 1 + continues
            if word.gap[0]:
                lines[-1] += ["  ", word.gap[0]]
            lines += [[_INDENT * inner * bool(line), line] for line in _between(before, word)]
            indent = outer if word.closes else inner
            lines.append([_INDENT * indent])
        elif word.spaced:
            lines[-1].append(" ")
        lines[-1].append(word.text)
        if word.text in CLOSERS:
            opened.append((word.text, indent))
        elif word.closes:
            opened.pop()
        before = word
    return "\n".join(map("".join, lines[1:]))


def _between(before: _Word | None, word: _Word) -> list[str]:
    """The comments on lines of their own, with single blank lines where they part something."""
    lines: list[str] = []
    for is_comment, run in groupby(word.gap[1:], bool):
        lines += run if is_comment else [""] * (word.kind not in ("ARROW", "ELSE"))
    if lines and not lines[0] and (before is None or before.text in CLOSERS):
        del lines[0]
    if lines and not lines[-1] and (word.closes or word.kind == "END"):
        del lines[-1]
    return lines
