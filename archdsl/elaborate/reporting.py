"""Turns faults into diagnostics that point at the user's own line and say how it was reached."""

from __future__ import annotations

import os
from typing import TypeAlias

from archdsl import files, limits
from archdsl.diagnostics import Diagnostic, Fault, LimitFault, Note, Source, Span
from archdsl.elaborate.describing import describe
from archdsl.elaborate.settings import is_setting
from archdsl.elaborate.values import NUMBERS, Site, plain
from archdsl.syntax import tree

Visit: TypeAlias = tuple[str, tuple[object, ...], Span]
"""A format string, its values and a place. It is formatted only if an error needs it."""
_MOST_ORIGINS = 6


class Origin(Note):
    """Says where a number came from."""

    __slots__ = ()


class Reporter:
    """Collects errors, and counts the work done against the limits."""

    def __init__(self, entry: Source, steps: int | None = None) -> None:
        """With `steps`, that is all there is; without, the stated limit holds."""
        self.trace: list[Visit] = []
        self.diagnostics: list[Diagnostic] = []
        self.faults: list[Fault] = []
        self.steps_left = limits.STEPS if steps is None else steps
        self._stage_blocks_left = limits.STAGE_BLOCKS if steps is None else 0
        self.entry = entry
        self.tolerated: dict[Span | None, Diagnostic] | None = None
        """If set, it collects warnings in place of the errors that an earlier release let pass."""
        self._seen: set[object] = set()

    def work(self, steps: int = 1) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise LimitFault(
                f"working out this spec takes more than the limit of {limits.STEPS:,} steps"
            )

    def allow_for_stage_block(self) -> None:
        if self._stage_blocks_left:
            self._stage_blocks_left -= 1
            self.steps_left += limits.STAGE_STEPS

    def enter(self, template: str, values: tuple[object, ...], span: Span) -> None:
        """Pair with `trace.pop()`, but not in a `finally`: a fault's catcher reads the trace."""
        if len(self.trace) > limits.CALL_DEPTH:
            raise LimitFault(
                f"blocks and functions are nested past the limit of {limits.CALL_DEPTH}",
                "one that calls itself needs an `if` that ends the calls",
                span,
            )
        self.trace.append((template, values, span))

    def report(self, fault: Fault, depth: int, again: bool = False) -> None:
        """Records a fault that was caught where the trace was `depth` long; one to a place."""
        diagnostic = self._diagnostic(fault)
        del self.trace[depth:]
        # One wrong number that reaches several places is one mistake.
        sources = tuple([note for note in fault.notes if isinstance(note, Origin)])
        keys: set[object] = {diagnostic.span, *[(sources, fault.hint)] * bool(sources)}
        if diagnostic.span and _within(diagnostic.span.source, files.SPECS):
            keys |= {fault.span, fault.message}  # So is one argument that breaks a shipped spec.
        if again or self._seen.isdisjoint(keys):
            self._seen |= keys
            self.diagnostics.append(diagnostic)
            self.faults.append(fault)
            if len(self.diagnostics) == limits.ERRORS:
                raise LimitFault(f"stopped at the limit of {limits.ERRORS} errors")

    def refuse_or_tolerate(self, fault: Fault) -> None:
        if self.tolerated is None:
            raise fault
        self.tolerated.setdefault(fault.span, self._diagnostic(fault)._replace(severity="warning"))

    def _diagnostic(self, fault: Fault) -> Diagnostic:
        trace = [Note(template.format(*values), span) for template, values, span in self.trace]
        return at_users_line(fault.diagnostic()._replace(trace=tuple(trace)), self.entry)


def at_users_line(diagnostic: Diagnostic, entry: Source) -> Diagnostic:
    """Points a diagnostic from inside a shipped file at the nearest line that the user wrote.

    The trace comes in with the network itself first, and goes out without it.
    """
    folder = files.LIBRARY if _within(entry, files.SPECS) else files.SPECS

    def is_users(span: Span) -> bool:
        return span.source is entry or not _within(span.source, folder)

    span, notes, trace = diagnostic.span, diagnostic.notes, diagnostic.trace
    if span and not is_users(span):
        places = [note.span for note in reversed(trace) if note.span]
        if own := next(filter(is_users, places), None):
            notes += (Note(f"found at `{span.line_text.strip()}`", span),)
            span = own
    return diagnostic._replace(span=span, notes=notes, trace=trace[1:])


def _within(source: Source, folder: os.PathLike[str]) -> bool:
    return (source.path or "").startswith(f"{folder}{os.sep}")


def origins(site: Site) -> list[Note]:
    """Where the numbers in an expression came from, nearest first."""
    notes: list[Note] = []
    pending = [site]
    while pending and len(notes) < _MOST_ORIGINS:
        expression, scope = pending.pop(0)
        for node in tree.walk(expression):
            if not isinstance(node, tree.Name):
                continue
            holder = next((s for s in scope.outwards() if node.text in s.names), None)
            if holder is None or type(plain(holder.names[node.text])) not in (
                *NUMBERS,
                tuple,
                bool,
            ):
                continue
            text = f"`{node.text}` is {describe(holder.names[node.text])}"
            origin = holder.sites.get(node.text)
            if origin and not isinstance(origin[0], tree.Literal | tree.Items):
                text += f", from `{' '.join(origin[0].span.text.split())[:60]}`"
            span = origin[0].span if origin else None
            if span and is_setting(span.source):
                text, span = f"{text}, as set by the caller", None
            note = Origin(text, span)
            if note not in notes:
                notes.append(note)
                pending += [origin] if origin else []
    return notes[:_MOST_ORIGINS]
