"""Runs an action again whenever a spec, or a file that it uses, changes.

Files are compared by their text, so no save is missed however an editor writes it.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from archdsl import files
from archdsl.cli import common
from archdsl.diagnostics import ArchError, Source
from archdsl.elaborate.program import link

_POLL_SECONDS = 0.2


def watch(specs: Sequence[str], action: Callable[[], None], output: str) -> None:
    """Ends only on an interrupt. A failed action is reported, and its output left as it was."""
    for spec in specs:
        if not files.is_model(spec):
            files.find_spec(spec)
        elif ".py:" not in spec:
            raise common.UsageError(f"--watch needs a file to read, and `{spec}` is none")
    print("watching for changes; press Ctrl-C to stop", file=sys.stderr)
    while True:
        seen = _state(specs)
        try:
            action()
            print(f"{time.strftime('%H:%M:%S')} wrote {output}", file=sys.stderr)
        except ArchError as error:
            common.show(error.diagnostics)
        while True:
            time.sleep(_POLL_SECONDS)
            if not _is_current(seen) and _state(specs) != seen:
                break


def _state(specs: Sequence[str]) -> list[Source] | str:
    """Every file in use, or the error that keeps them from being known."""
    try:
        return [source for spec in specs for source in _sources(spec)]
    except ArchError as error:
        return error.render()
    except OSError as error:
        return str(error)


def _sources(spec: str) -> Sequence[Source]:
    if files.is_model(spec):
        return [Source(spec, Path(spec.rpartition(":")[0]).read_text("utf-8", "replace"))]
    return link(common.read_spec(spec)).sources


def _is_current(seen: list[Source] | str) -> bool:
    """A cheap test that spares parsing while nothing changes."""
    if isinstance(seen, str):
        return False
    try:
        return all(files.read_source(Path(s.path or ""), s.name) == s for s in seen)
    except ArchError:
        return False
