"""The protocol's requests and notices. Nothing here knows the language, or writes a file."""

from __future__ import annotations

import asyncio

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from archdsl import __version__
from archdsl.diagnostics import ArchError, Diagnostic, Source, Span
from archdsl.ir.shapes import show
from archdsl.lsp import positions
from archdsl.lsp.completion import call_at, complete
from archdsl.lsp.symbols import Kind, Symbol
from archdsl.lsp.workspace import OpenFiles
from archdsl.syntax.format import format_source

_PAUSE_SECONDS = 0.1
"""Typing must rest this long before a check starts, so that checks do not queue up behind keys."""
_ITEM_KINDS: dict[Kind, types.CompletionItemKind] = {
    "layer": types.CompletionItemKind.Method,
    "block": types.CompletionItemKind.Class,
    "network": types.CompletionItemKind.Class,
    "function": types.CompletionItemKind.Function,
    "constant": types.CompletionItemKind.Constant,
    "parameter": types.CompletionItemKind.Variable,
    "label": types.CompletionItemKind.Reference,
    "attribute": types.CompletionItemKind.Property,
    "keyword": types.CompletionItemKind.Keyword,
    "file": types.CompletionItemKind.File,
}


class Server(LanguageServer):
    def __init__(self) -> None:
        # Specs are small, and pygls applies partial changes by other line ends than the protocol's.
        super().__init__(
            "archdsl", __version__, text_document_sync_kind=types.TextDocumentSyncKind.Full
        )
        self.files = OpenFiles()
        self._due: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None

    def range(self, span: Span) -> types.Range:
        return positions.to_range(self.workspace.position_codec, span)

    def location(self, span: Span) -> types.Location:
        return types.Location(self.files.uri_of(span.source), self.range(span))

    def source(self, document: types.TextDocumentIdentifier) -> Source:
        """A file that is not open has nothing to offer."""
        return self.files.sources.get(document.uri, Source("", ""))

    def cursor(
        self, document: types.TextDocumentIdentifier, position: types.Position
    ) -> tuple[Source, int]:
        source = self.source(document)
        return source, positions.to_offset(self.workspace.position_codec, source, position)

    def check_soon(self, uris: set[str]) -> None:
        self._due |= uris
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._publish)

    def _publish(self) -> None:
        due, self._due = self._due, set()
        for uri in sorted(due):
            found = self.files.checked(uri).diagnostics if uri in self.files.sources else []
            document = self.workspace.text_documents.get(uri)
            self.text_document_publish_diagnostics(
                types.PublishDiagnosticsParams(
                    uri, [*map(self._diagnostic, found)], document.version if document else None
                )
            )
        client = self.client_capabilities.workspace
        if client and client.inlay_hint and client.inlay_hint.refresh_support:
            self.workspace_inlay_hint_refresh(None)

    def _diagnostic(self, found: Diagnostic) -> types.Diagnostic:
        assert found.span
        notes = (*found.notes, *reversed(found.trace))
        lines = [found.message, *(note.text for note in notes if not note.span)]
        return types.Diagnostic(
            self.range(found.span),
            "\n".join(lines + [f"hint: {found.hint}"] * bool(found.hint)),
            types.DiagnosticSeverity[found.severity.title()],
            source="archdsl",
            related_information=[
                types.DiagnosticRelatedInformation(self.location(note.span), note.text)
                for note in notes
                if note.span
            ],
        )


server = Server()


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def changed(params: types.DidOpenTextDocumentParams | types.DidChangeTextDocumentParams) -> None:
    uri = params.text_document.uri
    server.check_soon(server.files.update(uri, server.workspace.get_text_document(uri).source))


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def closed(params: types.DidCloseTextDocumentParams) -> None:
    server.files.close(params.text_document.uri)
    server.check_soon({params.text_document.uri, *server.files.reread()})


@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
@server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
def saved(params: types.DidSaveTextDocumentParams | types.DidChangeWatchedFilesParams) -> None:
    server.check_soon(server.files.reread())


@server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
def inlay_hints(params: types.InlayHintParams) -> list[types.InlayHint]:
    if params.text_document.uri not in server.files.sources:
        return []
    checked, hints = server.files.checked(params.text_document.uri), []
    for offset, shapes in checked.shapes.items():
        position = server.range(Span(checked.source, offset, offset)).start
        if params.range.start.line <= position.line <= params.range.end.line:
            shown = [*map(show, shapes)]
            is_long = len(shown) > 2
            hints.append(
                types.InlayHint(
                    position,
                    f"{shown[0]} … {shown[-1]}" if is_long else ", ".join(shown),
                    types.InlayHintKind.Type,
                    tooltip=", ".join(shown) if is_long else None,
                    padding_left=True,
                )
            )
    return hints


@server.feature(types.TEXT_DOCUMENT_HOVER)
def hover(params: types.HoverParams) -> types.Hover | None:
    found = server.files.names().at(*server.cursor(params.text_document, params.position))
    if found is None:
        return None
    span, symbol = found
    text = f"```arch\n{symbol.signature}\n```\n\n{symbol.doc}"
    return types.Hover(_markdown(text.rstrip()), server.range(span))


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
def definition(params: types.DefinitionParams) -> types.Location | None:
    found = server.files.names().at(*server.cursor(params.text_document, params.position))
    return server.location(found[1].span) if found and found[1].span else None


@server.feature(
    types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=[".", '"'])
)
def completion(params: types.CompletionParams) -> list[types.CompletionItem]:
    offers = complete(server.files.names(), *server.cursor(params.text_document, params.position))
    typed = server.range(offers.typed)
    written: list[tuple[str, Symbol]] = [(f"{s.name} = ", s) for s in offers.arguments]
    written += [(symbol.name, symbol) for symbol in offers.symbols]
    return [
        types.CompletionItem(
            text.rstrip(),
            kind=_ITEM_KINDS[symbol.kind],
            detail=symbol.signature or None,
            documentation=_markdown(symbol.doc) if symbol.doc else None,
            sort_text=f"{rank:05}",
            text_edit=types.TextEdit(typed, text),
        )
        for rank, (text, symbol) in enumerate(written)
    ]


@server.feature(
    types.TEXT_DOCUMENT_SIGNATURE_HELP, types.SignatureHelpOptions(trigger_characters=["(", ","])
)
def signature_help(params: types.SignatureHelpParams) -> types.SignatureHelp | None:
    call = call_at(server.files.names(), *server.cursor(params.text_document, params.position))
    if call is None:
        return None
    callee, active = call
    # Only the parameter at the cursor is listed: clients mark the first if none is said to be.
    shown = [active] if active and active.signature in callee.signature else []
    signature = types.SignatureInformation(
        callee.signature,
        _markdown(callee.doc),
        [types.ParameterInformation(p.signature, _markdown(p.doc)) for p in shown],
    )
    return types.SignatureHelp([signature], 0, 0)


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def formatting(params: types.DocumentFormattingParams) -> list[types.TextEdit]:
    source = server.source(params.text_document)
    try:
        text = format_source(source)
    except ArchError:  # It is on show as a diagnostic, and saving should not raise a dialog.
        return []
    if text == source.text:
        return []
    if "\r\n" in server.workspace.get_text_document(params.text_document.uri).source:
        text = text.replace("\n", "\r\n")
    return [types.TextEdit(server.range(Span(source, 0, len(source.text))), text)]


def _markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)
