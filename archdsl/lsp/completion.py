"""What may be written at the cursor, judged from the words before it alone."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from archdsl import files
from archdsl.diagnostics import Source, Span
from archdsl.lsp import reference
from archdsl.lsp.names import Names
from archdsl.lsp.symbols import Symbol, outline
from archdsl.lsp.words import Word

_NAMING = ("block", "network", "let", "shared", "extern", "stage", "for", "schedule")


class Offers(NamedTuple):
    """`typed` is what an offer replaces. `arguments` are written with their `=`, and come first."""

    typed: Span
    symbols: list[Symbol]
    arguments: tuple[Symbol, ...] = ()


def complete(names: Names, source: Source, offset: int) -> Offers:
    own, here = outline(source), Span(source, offset, offset)
    line = here.line_text[: here.column - 1]
    if path := re.fullmatch(r'\s*use\s*"([^"]*)', line):
        folder, _, name = path[1].rpartition("/")
        return Offers(here._replace(start=offset - len(name)), _nearby(source, folder))
    if not re.fullmatch(r'([^"#]|"[^"]*")*', line):  # In a comment or a string.
        return Offers(here, [])

    before = own.words.last_from(offset - 1)
    if before.kind == "NAME" and before.end >= offset:
        here, before = here._replace(start=before.start), before.before
    elif before.kind in ("NUMBER", "SHAPE") and before.end >= offset:
        return Offers(here, [])
    bracket = _enclosing(before)
    on_new_line = own.words.breaks(before, offset) and before.text != "->"

    if before.text == ".":
        is_label = before.before.kind == "NAME"
        return Offers(here, names.members(source, before.before) if is_label else [])
    if bracket is None and (on_new_line or not before.text):
        return Offers(here, [*reference.FILE_KEYWORDS.values()])
    visible = [*names.visible(source, here.start)]
    steps = [symbol for symbol in visible if _may_run(symbol)]
    if bracket and bracket.text == "{" and (on_new_line or before is bracket):
        return Offers(here, _nearest([*reference.BODY_KEYWORDS.values(), *steps]))
    if before.text == "use" and before.head is before:
        return Offers(here, [Symbol(name, "file", "") for name in files.shipped_names()])
    if before.text in _NAMING and (before.head is before or before.text == "for"):
        return Offers(here, [])
    if before.text == "output" and before.head is before:
        return Offers(here, _nearest(symbol for symbol in visible if symbol.kind == "label"))
    if before.text == "->" or (before.text == "x" and before.is_keyword):
        return Offers(here, _nearest(steps))
    values = _nearest([*visible, *reference.VALUE_KEYWORDS.values()])
    if bracket is None or bracket.text != "(" or before.text not in ("(", ","):
        return Offers(here, values)
    if bracket.before.start in own.declared:  # A new parameter is being named.
        return Offers(here, [])
    given = {w.text for w in bracket.children if w.after.text == "=" and w.start != here.start}
    filled = _position(source, names.callee(source, bracket), bracket, offset)
    left = names.arguments(source, bracket)[filled:]
    return Offers(here, values, tuple(symbol for symbol in left if symbol.name not in given))


def call_at(names: Names, source: Source, offset: int) -> tuple[Symbol, Symbol | None] | None:
    """The callee whose arguments hold the cursor, and the parameter that is being given."""
    bracket = _enclosing(outline(source).words.last_from(offset - 1))
    while bracket and bracket.text != "{":
        if callee := names.callee(source, bracket):
            return callee, _parameter(source, callee, bracket, offset)
        bracket = bracket.parent
    return None


def _parameter(source: Source, callee: Symbol, bracket: Word, offset: int) -> Symbol | None:
    *_, current = _argument_starts(bracket, offset)
    if current.after.text == "=":
        return next((p for p in callee.parameters if p.name == current.text), None)
    position = _position(source, callee, bracket, offset)
    return None if position is None else next(iter(callee.parameters[position:]), None)


def _argument_starts(bracket: Word, offset: int) -> list[Word]:
    commas = [word for word in bracket.children if word.text == "," and word.start < offset]
    return [word.after for word in (bracket, *commas)]


def _position(source: Source, callee: Symbol | None, bracket: Word, offset: int) -> int | None:
    """The parameters filled in order before the cursor. An alias or a body makes that unknown."""
    is_direct = callee is not None and callee.name == bracket.before.text
    if not is_direct or outline(source).words.last_from(bracket.reach).after.text == "{":
        return None
    return sum(word.after.text != "=" for word in _argument_starts(bracket, offset)[:-1])


def _enclosing(before: Word) -> Word | None:
    """The bracket that is open just behind a word."""
    return before if before.text in ("(", "[", "{") else before.parent


def _may_run(symbol: Symbol) -> bool:
    is_word = symbol.kind == "constant" and symbol.span is None
    return not (symbol.is_data or is_word or (symbol.kind == "function" and not symbol.span))


def _nearest(symbols: Iterable[Symbol]) -> list[Symbol]:
    first: dict[str, Symbol] = {}
    for symbol in symbols:
        first.setdefault(symbol.name, symbol)
    return [*first.values()]


def _nearby(source: Source, folder: str) -> list[Symbol]:
    """The other specs, and the folders, at a path that starts from this file."""
    if source.path is None:
        return []
    try:
        paths = sorted((Path(source.path).parent / folder).iterdir())
    except (OSError, ValueError):
        return []
    return [
        Symbol(path.name + "/" * os.path.isdir(path), "file", "")
        for path in paths
        if (path.suffix == ".arch" or os.path.isdir(path))
        and not path.name.startswith(".")
        and os.path.realpath(path) != source.path
    ]
