"""Text to syntax tree. Any text gives a tree or a SpecError with one error per bad statement."""

from __future__ import annotations

import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from archdsl import limits
from archdsl.diagnostics import Fault, Source, Span, SpecError, did_you_mean
from archdsl.files import GRAMMARS
from archdsl.syntax import tree
from archdsl.syntax.errors import hidden_break, stray_character, unexpected
from archdsl.syntax.tokens import CLOSERS, refine, span_of

_LONGEST_NUMBER = 60


@lru_cache(maxsize=256)
def parse_file(source: Source) -> tree.File:
    return tree.File(source, _parse(source, []))


def parse_expression(source: Source) -> tree.Expression:
    """One value, as `--set` gives it."""
    expression: tree.Expression = _parse(source, [Token("SETTING", "", 0, end_pos=0)])
    return expression


def lex(source: Source, keep_all: bool = False) -> Iterator[Token]:
    """The lexer's tokens; with `keep_all`, comments and spaces too."""
    if fault := hidden_break(source):
        raise fault
    try:
        yield from _lark().lex(source.text, dont_ignore=keep_all)
    except UnexpectedCharacters as error:
        raise stray_character(source, error.pos_in_stream or 0) from None


@cache
def _lark() -> Lark:
    grammar = (GRAMMARS / "arch.lark").read_text("utf-8")
    return Lark(
        grammar, parser="lalr", lexer="basic", keep_all_tokens=True, transformer=_TreeBuilder()
    )


class _Word(Token):
    """A token that knows its span, so that the tree builder needs no state."""

    __slots__ = ("span",)
    span: Span


def _parse(source: Source, prefix: list[Token]) -> Any:
    faults: list[Fault] = []
    try:
        words = []
        for token in [*prefix, *refine(source, lex(source))]:
            word = _Word(token.type, token.value)
            word.span = span_of(source, token)
            words.append(word)
        result = _feed(source, words, faults)
    except Fault as fault:
        faults.append(fault)
    if faults:
        raise SpecError.of([fault.diagnostic() for fault in faults])
    return result


def _feed(source: Source, words: list[_Word], faults: list[Fault]) -> Any:
    """Parses the words. A statement that fails is reported and cut out, and the rest reparsed."""
    end = _Word("$END", "")
    end.span = Span(source, len(source.text.rstrip()), len(source.text.rstrip()))
    while True:
        parser = _lark().parse_interactive()
        position, word = 0, end
        try:
            for position, word in enumerate([*words, end]):  # noqa: B007
                result = parser.feed_token(word)
            return result
        except UnexpectedToken:
            start, stop = _statement_around(words, position)
            accepted = parser.accepts()  # type: ignore[no-untyped-call]
            span = word.span
            if word == "}" and position:  # What is missing belongs at the end of the line before.
                span = span._replace(
                    start=words[position - 1].span.end, end=words[position - 1].span.end
                )
            faults.append(unexpected(span, words[start:position], word, accepted))
        if (
            (words and words[0].type == "SETTING")
            or start == stop
            or len(faults) * len(words) > 50_000
            or len(faults) == limits.ERRORS
        ):
            return None
        if stop < len(words) and words[stop].type == "NEWLINE":
            stop += 1
        elif start and words[start - 1].type == "NEWLINE":
            start -= 1
        words = words[:start] + words[stop:]


def _statement_around(words: list[_Word], position: int) -> tuple[int, int]:
    """The range of the innermost statement that holds, or ends at, this position."""
    starts = [0]
    for index, word in enumerate(words[:position]):
        if word == "{":
            starts.append(index + 1)
        elif word == "}":
            starts.pop()
        elif word.type == "NEWLINE":
            starts[-1] = index + 1
    depth = 0
    for stop in range(starts[-1], len(words)):
        depth += (words[stop] in CLOSERS) - (words[stop] in CLOSERS.values())
        if depth < 0 or (depth == 0 and words[stop].type == "NEWLINE"):
            return starts[-1], stop
    return starts[-1], len(words)


def _span(parts: list[Any]) -> Span:
    first: Span = parts[0].span
    return first.to(parts[-1].span)


def _nodes(parts: list[Any]) -> tuple[Any, ...]:
    return tuple(part for part in parts if not isinstance(part, Token))


def _name(word: _Word) -> tree.Name:
    return tree.Name(word.span, str(word))


def _number(word: _Word, text: str) -> int | Fraction:
    if len(text) > _LONGEST_NUMBER or re.search(r"[eE][+-]?0*([3-9]\d\d|[1-9]\d{3})", text):
        raise Fault(
            f"this number is past the limit of {_LONGEST_NUMBER} digits and exponents below 300",
            span=word.span,
        )
    value = Fraction(text)
    return value.numerator if value.denominator == 1 else value


def _distinct(names: list[tree.Name], what: str) -> None:
    seen = set()
    for name in names:
        if name.text in seen:
            raise Fault(f"the {what} `{name.text}` is given twice", "remove one", name.span)
        seen.add(name.text)


class _Listed(tuple[Any, ...]):
    """Parameters or arguments, with the span of their brackets."""

    span: Span

    @classmethod
    def of(cls, parts: list[Any]) -> _Listed:
        items = cls(_nodes(parts))
        items.span = _span(parts)
        return items


class _TreeBuilder:
    """One method for each rule or alias of the grammar."""

    def file(self, p: list[Any]) -> tuple[tree.Item, ...]:
        return _nodes(p)

    def setting(self, p: list[Any]) -> Any:
        return p[1]

    def use(self, p: list[Any]) -> tree.Use:
        return tree.Use(_span(p), p[1].strip('"'), p[1].type == "NAME")

    def definition(self, p: list[Any]) -> tree.Definition:
        parameters = tuple(p[2]) if len(p) == 4 else ()
        return tree.Definition(_span(p), p[0] == "network", _name(p[1]), parameters, p[-1])

    def variant(self, p: list[Any]) -> tree.Variant:
        return tree.Variant(_span(p), _name(p[1]), p[3])

    def extern(self, p: list[Any]) -> tree.Extern:
        nodes = _nodes(p)
        parameters = tuple(nodes[0]) if nodes and type(nodes[0]) is _Listed else ()
        counts = tuple([node for node in nodes if type(node) is tree.Argument])
        like = next((after for word, after in pairwise(p) if word == "="), None)
        keywords = [keyword for keyword, _ in counts if keyword]
        _distinct(keywords, "count")
        for keyword in keywords:
            if keyword.text not in ("params", "macs"):
                hint = did_you_mean(keyword.text, ("params", "macs"))
                message = f"an `extern` can state `params` and `macs`, but not `{keyword.text}`"
                raise Fault(message, hint, keyword.span)
        span = p[0].span.to((counts[-1].value if counts else p[-1]).span)
        return tree.Extern(span, _name(p[1]), parameters, like, counts)

    def let(self, p: list[Any]) -> tree.Let:
        return tree.Let(_span(p), _name(p[1]), tuple(p[2]) if len(p) == 5 else None, p[-1])

    def parameters(self, p: list[Any]) -> _Listed:
        _distinct([parameter.name for parameter in _nodes(p)], "parameter")
        return _Listed.of(p)

    def parameter(self, p: list[Any]) -> tree.Parameter:
        return tree.Parameter(_name(p[0]), p[2] if len(p) == 3 else None)

    def body(self, p: list[Any]) -> tree.Body:
        return tree.Body(_span(p), _nodes(p))

    def run(self, p: list[Any]) -> tree.Line:
        return tree.Line(p[0].span, None, p[0])

    def labelled(self, p: list[Any]) -> tree.Line:
        return tree.Line(_span(p), _name(p[0]), p[2])

    def stage(self, p: list[Any]) -> tree.Stage:
        return tree.Stage(_span(p), _name(p[1]), p[3], p[5])

    def widen(self, p: list[Any]) -> tree.Schedule:
        return tree.Schedule(_span(p), None, p[1], p[2])

    def schedule(self, p: list[Any]) -> tree.Schedule:
        return tree.Schedule(_span(p), _name(p[1]), p[3], p[4])

    def default(self, p: list[Any]) -> tree.Default:
        return tree.Default(_span(p), _name(p[1]), tuple(p[2]))

    def replace(self, p: list[Any]) -> tree.Replace:
        return tree.Replace(_span(p), _name(p[1]), p[3])

    def shared(self, p: list[Any]) -> tree.Shared:
        return tree.Shared(_span(p), _name(p[1]), p[3])

    def require(self, p: list[Any]) -> tree.Require:
        return tree.Require(_span(p), p[1], p[3][1:-1])

    def loop(self, p: list[Any]) -> tree.For:
        return tree.For(_span(p), _name(p[1]), p[3], p[4])

    def input(self, p: list[Any]) -> tree.Input:
        return tree.Input(_span(p), None, p[1], None)

    def named_input(self, p: list[Any]) -> tree.Input:
        return tree.Input(_span(p), _name(p[1]), p[3], p[5] if len(p) == 6 else None)

    def output(self, p: list[Any]) -> tree.Output:
        return tree.Output(_span(p), _nodes(p))

    def branch(self, p: list[Any]) -> tree.If:
        otherwise = p[4] if len(p) == 5 else None
        if isinstance(otherwise, tree.If):
            otherwise = tree.Body(otherwise.span, (otherwise,))
        return tree.If(_span(p), p[1], p[2], otherwise)

    def chain(self, p: list[Any]) -> tree.Chain:
        return tree.Chain(_span(p), _nodes(p))

    def call_with_body(self, p: list[Any]) -> tree.Call:
        if isinstance(p[0], tree.Call) and p[0].body is None:
            return tree.Call(_span(p), p[0].callee, p[0].arguments, p[1])
        return tree.Call(_span(p), p[0], (), p[1])

    def choice(self, p: list[Any]) -> tree.Choice:
        return tree.Choice(_span(p), p[0], p[2], p[4])

    def binary(self, p: list[Any]) -> tree.Binary:
        return tree.Binary(_span(p), str(p[1]), p[0], p[2])

    def unary(self, p: list[Any]) -> tree.Unary:
        return tree.Unary(_span(p), str(p[0]), p[1])

    def name(self, p: list[Any]) -> tree.Name:
        return _name(p[0])

    def literal(self, p: list[Any]) -> tree.Literal:
        word = p[0]
        match word.type:
            case "NUMBER":
                return tree.Literal(word.span, _number(word, word))
            case "SHAPE":
                sides = re.split("[x×]", word)
                return tree.Literal(word.span, tuple(int(_number(word, side)) for side in sides))
            case "STRING":
                return tree.Literal(word.span, word[1:-1])
        return tree.Literal(word.span, word == "true")

    def group(self, p: list[Any]) -> Any:
        return p[1]._replace(span=_span(p))

    def items(self, p: list[Any]) -> tree.Items:
        return tree.Items(_span(p), _nodes(p))

    def comprehension(self, p: list[Any]) -> tree.Comprehension:
        return tree.Comprehension(_span(p), p[1], _name(p[3]), p[5], p[7] if len(p) > 7 else None)

    def call(self, p: list[Any]) -> tree.Call:
        return tree.Call(_span(p), p[0], tuple(p[1]), None)

    def index(self, p: list[Any]) -> tree.Index:
        return tree.Index(_span(p), p[0], p[2])

    def attribute(self, p: list[Any]) -> tree.Attribute:
        return tree.Attribute(_span(p), p[0], _name(p[2]))

    def arguments(self, p: list[Any]) -> _Listed:
        _distinct([argument.keyword for argument in _nodes(p) if argument.keyword], "argument")
        return _Listed.of(p)

    def argument(self, p: list[Any]) -> tree.Argument:
        return tree.Argument(_name(p[0]) if len(p) == 3 else None, p[-1])
