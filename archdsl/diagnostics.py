"""What went wrong and where, as data, with one renderer for people and one for tools."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

_EXCERPT_WIDTH = 120
_TRACE_ENDS = 4


class Source(NamedTuple):
    """A spec's text under the name that messages show. `path` is None if it has no file."""

    name: str
    text: str
    path: str | None = None


class Span(NamedTuple):
    """A range of characters in a source. Lines and columns count from 1."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line_text(self) -> str:
        """The whole line on which the span starts."""
        text = self.source.text
        stop = text.find("\n", self.start)
        return text[self.start - self.column + 1 : stop if stop >= 0 else len(text)]

    def to(self, last: Span) -> Span:
        return Span(self.source, self.start, last.end)

    def __repr__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


class Note(NamedTuple):
    """A remark, usually about another place in the text."""

    text: str
    span: Span | None = None


class Diagnostic(NamedTuple):
    """One error or warning. `trace` lists the stages and blocks that led to it, outermost first."""

    message: str
    span: Span | None = None
    hint: str | None = None
    notes: tuple[Note, ...] = ()
    trace: tuple[Note, ...] = ()
    severity: Literal["error", "warning"] = "error"

    def render(self, colour: bool = False) -> str:
        def paint(text: str, code: str) -> str:
            return f"\x1b[{code}m{text}\x1b[0m" if colour else text

        tone = "1;31" if self.severity == "error" else "1;33"
        lines = [f"{paint(self.severity, tone)}: {paint(printable(self.message), '1')}"]
        if self.span:
            number = str(self.span.line)
            text, offset, length = _excerpt(self.span)
            margin = " " * len(number)
            lines += [
                f" {margin}{paint('-->', '34')} {printable(repr(self.span))}",
                f" {paint(number + ' |', '34')} {text}",
                f" {margin} {paint('|', '34')} {' ' * offset}{paint('^' * length, tone)}",
            ]
        trace = list(reversed(self.trace))
        if len(trace) > 2 * _TRACE_ENDS + 1:
            skipped = Note(f"... {len(trace) - 2 * _TRACE_ENDS} more ...")
            trace[_TRACE_ENDS:-_TRACE_ENDS] = [skipped]
        for note in (*self.notes, *trace):
            lines.append(printable(f"  {note.text}" + (f" ({note.span})" if note.span else "")))
        if self.hint:
            lines.append(f"  {paint('hint', '1;36')}: {printable(self.hint)}")
        return "\n".join(lines)

    def as_json(self) -> dict[str, object]:
        return {
            "severity": self.severity,
            "message": self.message,
            **_position(self.span),
            "hint": self.hint,
            "notes": [{"message": note.text, **_position(note.span)} for note in self.notes],
            "trace": [{"message": note.text, **_position(note.span)} for note in self.trace],
        }


class ArchError(Exception):
    """A fault in what the user gave us, with a message that names the cause."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.diagnostics: tuple[Diagnostic, ...] = (Diagnostic(message, hint=hint),)

    def render(self, colour: bool = False) -> str:
        return "\n\n".join(diagnostic.render(colour) for diagnostic in self.diagnostics)

    def __str__(self) -> str:
        return self.render().removeprefix("error: ")


class SpecError(ArchError):
    """A spec cannot be read or does not check. `diagnostics` holds every independent error."""

    @classmethod
    def of(cls, diagnostics: Sequence[Diagnostic]) -> SpecError:
        error = cls(diagnostics[0].message)
        error.diagnostics = tuple(diagnostics)
        return error


class LimitError(SpecError):
    """A spec is refused because it is past a stated limit."""


class Fault(Exception):
    """An error on its way to becoming a diagnostic. Whoever knows the span fills it in."""

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        span: Span | None = None,
        notes: Sequence[Note] = (),
    ) -> None:
        super().__init__(message)
        self.message, self.hint, self.span, self.notes = message, hint, span, tuple(notes)

    def at(self, span: Span) -> Fault:
        self.span = self.span or span
        return self

    def diagnostic(self) -> Diagnostic:
        return Diagnostic(self.message, self.span, self.hint, self.notes)


class LimitFault(Fault):
    """A stated limit was passed. Checking stops at once."""


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """A hint that names the closest of the known spellings, if any is close."""
    import difflib

    spellings = {word.lower(): word for word in sorted(known) if word != name}
    close = difflib.get_close_matches(name.lower()[:80], spellings, n=1, cutoff=0.7)
    return f"did you mean `{spellings[close[0]]}`?" if close else None


def listed(words: Iterable[object], last: str = "and") -> str:
    """`a, b and c`."""
    *others, final = [str(word) for word in words]
    return f"{', '.join(others)} {last} {final}" if others else final


def _position(span: Span | None) -> dict[str, object]:
    if span is None:
        return dict.fromkeys(("file", "line", "column", "end_line", "end_column"))
    end = Span(span.source, span.end, span.end)
    return {
        "file": span.source.name,
        "line": span.line,
        "column": span.column,
        "end_line": end.line,
        "end_column": end.column,
    }


def printable(text: str) -> str:
    """Keeps a stranger's control characters away from the terminal."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def cells(text: str) -> int:
    """The columns that text takes in a terminal."""
    visible = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in visible)


def _excerpt(span: Span) -> tuple[str, int, int]:
    """The span's line, cut to a readable width, and where its underline starts and how long."""
    line, start = span.line_text, span.column - 1
    cut = start - _EXCERPT_WIDTH // 2 if start > _EXCERPT_WIDTH - 20 else 0
    line, start = printable(line[cut : cut + _EXCERPT_WIDTH]), start - cut
    marked = line[start : start + span.end - span.start]
    return line.rstrip(), cells(line[:start]), max(1, cells(marked))
