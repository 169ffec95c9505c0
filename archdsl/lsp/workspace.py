"""The files that are open in the editor, each checked again only when something it read changes."""

from __future__ import annotations

import os

from pygls.uris import from_fs_path, to_fs_path

from archdsl import files
from archdsl.diagnostics import Source, Span, SpecError
from archdsl.lsp.checking import Checked, check
from archdsl.lsp.names import Names


class OpenFiles:
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self._checked: dict[str, Checked] = {}
        self._stale: set[str] = set()

    def update(self, uri: str, text: str) -> set[str]:
        """Takes a file's new text, and returns the files whose results may have changed."""
        path = to_fs_path(uri)
        name = os.path.basename(path or uri)
        real = os.path.realpath(path) if path else None
        if text.startswith("\ufeff"):  # The editor counts it as a column.
            text = f" {text[1:]}"
        try:
            self.sources[uri] = files.text_source(text, name, real)
            self._stale.add(uri)
        except SpecError as error:
            empty = self.sources[uri] = Source(name, "")
            refusal = error.diagnostics[0]._replace(span=Span(empty, 0, 0))
            self._checked[uri] = Checked(empty, [refusal], {}, frozenset())
            self._stale.discard(uri)
        users = {
            user
            for user, checked in self._checked.items()
            if checked.paths is None or (real and real in checked.paths)
        }
        self._stale |= users - {uri}
        return users | {uri}

    def close(self, uri: str) -> None:
        self.sources.pop(uri, None)
        self._checked.pop(uri, None)

    def reread(self) -> set[str]:
        """Files on disk may have changed. Returns the files to check again."""
        self._stale |= {uri for uri, old in self._checked.items() if old.paths != frozenset()}
        return set(self.sources)

    def checked(self, uri: str) -> Checked:
        if uri in self._stale:
            self._checked[uri] = check(self.sources[uri], self._unsaved(), self._checked.get(uri))
            self._stale.remove(uri)
        return self._checked[uri]

    def names(self) -> Names:
        return Names(self._unsaved())

    def uri_of(self, source: Source) -> str:
        """An open file keeps the editor's own spelling, which may lead through a link."""
        for uri, other in self.sources.items():
            if other == source or (source.path and other.path == source.path):
                return uri
        return from_fs_path(source.path or source.name) or source.name

    def _unsaved(self) -> list[Source]:
        return [source for source in self.sources.values() if source.path]
