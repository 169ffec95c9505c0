"""Checks an open file as `archdsl check` would. Every diagnostic gets a place in that file."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from archdsl.api import Network
from archdsl.diagnostics import Diagnostic, Note, Source, Span, SpecError
from archdsl.elaborate.lint import undefined_names, unused_parameters
from archdsl.elaborate.network import LineShapes, elaborate
from archdsl.elaborate.program import link
from archdsl.ir.shapes import Shape
from archdsl.lsp.symbols import outline

_END_OF_CODE = re.compile(r"(?:[^\S\n]*(?:[,}]|->))*(?=[^\S\n]*(?:#|$))", re.MULTILINE)


class Checked(NamedTuple):
    """`shapes` maps the end of a line's code to the shapes that the line gives, in running order.

    `paths` are the files that were read, or None if one of them does not parse or is missing.
    """

    source: Source
    diagnostics: list[Diagnostic]
    shapes: dict[int, tuple[Shape, ...]]
    paths: frozenset[str | None] | None


def check(source: Source, unsaved: Sequence[Source], last: Checked | None = None) -> Checked:
    """While the text does not parse, the shapes of `last` are kept above the first changed line."""
    shapes: LineShapes = {}
    program = None
    try:
        program = link(source, unsaved)
        if program.network is None:
            found = [*undefined_names(program), *unused_parameters(program)]
        else:
            found = [*Network(program, {}, elaborate(program, {}, shapes)).warnings]
    except SpecError as error:
        found = [*error.diagnostics]
    placed = [_placed(diagnostic, source, unsaved) for diagnostic in found]
    if program is None:
        return Checked(source, placed, dict(_kept(last, source)) if last else {}, None)
    paths = frozenset(used.path for used in program.sources)
    return Checked(source, placed, _by_line(shapes, source), paths)


def _kept(last: Checked, source: Source) -> Iterator[tuple[int, tuple[Shape, ...]]]:
    old = last.source.text
    for offset, shapes in last.shapes.items():
        if not source.text.startswith(old[: old.find("\n", offset) + 1 or len(old)]):
            return
        yield offset, shapes


def _by_line(shapes: LineShapes, source: Source) -> dict[int, tuple[Shape, ...]]:
    """For each line, the outermost step that ends it. An `input` line shows its shape already."""
    words, lines = outline(source).words, {}
    own = [span for span in shapes if span.source == source]
    for span in sorted(own, key=lambda span: (span.end, -span.start)):
        first = words.last_from(span.start)
        rest = _END_OF_CODE.match(source.text, span.end)
        if rest and not (first.text == "input" and first.is_keyword):
            lines[rest.end()] = tuple(shapes[span])
    return lines


def _placed(diagnostic: Diagnostic, source: Source, unsaved: Sequence[Source]) -> Diagnostic:
    """One that lies in a used file moves to the line that leads there, with a note of its place."""
    span = diagnostic.span
    if span is None:
        return diagnostic._replace(span=Span(source, 0, 0))
    if span.source == source:
        return diagnostic
    visits = [note.span for note in reversed(diagnostic.trace) if note.span]
    uses = (use for use in outline(source).uses if _leads_to(span.source, use, unsaved))
    place = next((visit for visit in visits if visit.source == source), None)
    return diagnostic._replace(
        message=f"{diagnostic.message} (at {span})",
        span=place or next(uses, Span(source, 0, 0)),
        notes=(Note(f"found at `{span.line_text.strip()[:120]}`", span), *diagnostic.notes),
    )


def _leads_to(target: Source, use: Span, unsaved: Sequence[Source]) -> bool:
    try:
        reached = link(use.source._replace(text=use.text), unsaved).sources
    except SpecError as error:
        reached = tuple(d.span.source for d in error.diagnostics if d.span)
    return any(source.path == target.path for source in reached)
