"""Errors from a model's own Python, made short and shown at the user's line."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import archdsl
from archdsl.capture.tracer import TORCH_FOLDER
from archdsl.diagnostics import ArchError, Diagnostic, Note, Source, Span

_PLUMBING = (TORCH_FOLDER, os.path.dirname(archdsl.__file__) + os.sep, "<")
_INSTALLED = tuple([sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")])
_LONGEST = 300


@contextmanager
def running(doing: str, hint: str | None = None) -> Iterator[None]:
    """Runs the user's code, whose prints stay out of the result. `doing` starts the message."""
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
            yield
    except ArchError:
        raise
    except (Exception, SystemExit) as error:
        raise failure(doing, error, hint) from error


def failure(doing: str, error: BaseException, hint: str | None = None) -> ArchError:
    places = [(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
    text = str(error)
    if isinstance(error, SyntaxError):
        places.append((error.filename or "<", error.lineno or 0))
        text = error.msg
    places = [place for place in places if not place[0].startswith(_PLUMBING)]
    own = [place for place in places if not place[0].startswith(_INSTALLED)] or places[-1:]
    spans = [span for place in reversed(own) if (span := _line(*place))]
    text = text.strip().partition("\n")[0][:_LONGEST]
    result = ArchError(message := f"{doing} raises {type(error).__name__}{text and ': '}{text}")
    notes = tuple([Note("called from", span) for span in spans[1:3]])
    result.diagnostics = (Diagnostic(message, spans[0] if spans else None, hint, notes),)
    return result


def _line(file: str, number: int) -> Span | None:
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    if not 0 < number <= len(lines):
        return None
    line, start = lines[number - 1], sum(map(len, lines[: number - 1]))
    source = Source(file.removeprefix(os.getcwd() + os.sep), "".join(lines))
    return Span(source, start + len(line) - len(line.lstrip()), start + len(line.rstrip()))
