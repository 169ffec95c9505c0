"""The server as an editor meets it: a process, spoken to by a real client over standard I/O."""

import asyncio
import re
import sys

import pytest
import pytest_lsp
from lsprotocol import types

from archdsl import files, limits

pytestmark = pytest.mark.asyncio(loop_scope="module")

SPEC = """\
# A small network.

use "parts.arch"

let wide = 32  # The widest map.

# Two convolutions,
# side by side.
block pair(width, stride = 1) {
  concat(conv(width, 1, stride = stride), conv(width, 3, stride = stride)) -> relu
}

network Small(unit = pair, dropout = 0.1) {
  input 3x32x32
  stem: conv(8, 3) -> bn  # 😀
  stage one: 2 x unit(floor(wide / 4), stride = 2)
  for w in [1, 2, 3] {
    halve(w * stem.channels)
  }
  basic(24)
  head: flatten -> dropout(dropout) -> linear(10)
}
"""
PARTS = "# Halves the sides.\nblock halve(width) {\n  conv(width, 3, stride = 2) -> relu\n}\n"
EVERYWHERE = types.Range(types.Position(0, 0), types.Position(1000, 0))


@pytest_lsp.fixture(
    scope="module",
    loop_scope="module",
    config=pytest_lsp.ClientServerConfig([sys.executable, "-m", "archdsl", "lsp", "--stdio"]),
)
async def client(lsp_client: pytest_lsp.LanguageClient):
    capabilities = pytest_lsp.client_capabilities("visual-studio-code")
    capabilities.workspace.inlay_hint = None  # The test client cannot answer a refresh.
    await lsp_client.initialize_session(types.InitializeParams(capabilities))
    yield
    await lsp_client.shutdown_session()


class Buffer:
    """A file in the editor. `‸` in a text marks the cursor."""

    def __init__(self, client, uri, text):
        self.client, self.uri, self.version = client, uri, 0
        self.document = types.TextDocumentIdentifier(uri)
        self._take(text)
        item = types.TextDocumentItem(uri, "arch", 0, self.text)
        client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def _take(self, text):
        lines = re.split("\r?\n", text.partition("‸")[0])
        self.cursor = types.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)
        self.text = text.replace("‸", "")
        self.client.diagnostics.pop(self.uri, None)

    def type(self, text):
        self._take(text)
        self.version += 1
        self.client.text_document_did_change(
            types.DidChangeTextDocumentParams(
                types.VersionedTextDocumentIdentifier(self.version, self.uri),
                [types.TextDocumentContentChangeWholeDocument(self.text)],
            )
        )

    def close(self):
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(self.document))

    def covered(self, range):
        lines = [line.encode("utf-16-le") for line in re.split("\r?\n", self.text)]
        assert range.start.line == range.end.line
        line = lines[range.start.line]
        return line[2 * range.start.character : 2 * range.end.character].decode("utf-16-le")

    async def diagnostics(self):
        async with asyncio.timeout(30):
            while self.uri not in self.client.diagnostics:
                await asyncio.sleep(0.01)
        return list(self.client.diagnostics.pop(self.uri))

    async def hints(self, range=EVERYWHERE):
        """Each hint's label, under the text of its line up to it."""
        params = types.InlayHintParams(self.document, range)
        hints = await self.client.text_document_inlay_hint_async(params)
        before = [types.Range(types.Position(h.position.line, 0), h.position) for h in hints]
        return {self.covered(r).strip(): h.label for r, h in zip(before, hints, strict=True)}

    async def hover(self):
        params = types.HoverParams(self.document, self.cursor)
        hover = await self.client.text_document_hover_async(params)
        return hover and hover.contents.value

    async def definition(self):
        params = types.DefinitionParams(self.document, self.cursor)
        return await self.client.text_document_definition_async(params)

    async def completions(self):
        params = types.CompletionParams(self.document, self.cursor)
        items = await self.client.text_document_completion_async(params)
        return {item.label: item for item in sorted(items, key=lambda item: item.sort_text)}

    async def signature(self):
        params = types.SignatureHelpParams(self.document, self.cursor)
        answer = await self.client.text_document_signature_help_async(params)
        return answer and answer.signatures[answer.active_signature]

    async def edits(self):
        params = types.DocumentFormattingParams(self.document, types.FormattingOptions(8, False))
        return list(await self.client.text_document_formatting_async(params))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my spécs"
    folder.mkdir()
    (folder / "parts.arch").write_text(PARTS)
    return folder


@pytest.fixture
def edit(client, folder):
    buffers = []

    def open_buffer(text, name="main.arch", uri=None):
        buffers.append(Buffer(client, uri or (folder / name).as_uri(), text))
        return buffers[-1]

    yield open_buffer
    for buffer in buffers:
        buffer.close()
    assert client.messages == []  # Where pygls reports a handler that raised.


def at(marked, text=SPEC):
    """The text with a cursor, placed by a piece of it that holds one."""
    assert marked.replace("‸", "") in text
    return text.replace(marked.replace("‸", ""), marked, 1)


async def test_errors_come_and_go(edit):
    buffer = edit(SPEC)
    assert await buffer.diagnostics() == []
    buffer.type(SPEC.replace("-> bn", "-> bnn").replace("linear(10)", "linear(10, bais = true)"))
    first, second = await buffer.diagnostics()
    assert (buffer.covered(first.range), buffer.covered(second.range)) == ("bnn", "bais")
    assert first.message == "`bnn` is not defined\nhint: did you mean `bn`?"
    assert first.severity == types.DiagnosticSeverity.Error
    buffer.type(SPEC.replace("linear(10)", "linear(10) relu"))
    assert [buffer.covered(d.range) for d in await buffer.diagnostics()] == ["relu"]
    buffer.type(SPEC)
    assert await buffer.diagnostics() == []


async def test_warnings(edit):
    buffer = edit(SPEC.replace("Small(", "Small(spare = 1, "))
    (warning,) = await buffer.diagnostics()
    assert warning.severity == types.DiagnosticSeverity.Warning
    assert buffer.covered(warning.range) == "spare"


async def test_closing_clears_diagnostics(edit):
    buffer = edit("block {")
    assert await buffer.diagnostics()
    buffer.close()
    assert await buffer.diagnostics() == []


async def test_a_file_without_a_network(edit):
    assert await edit("", "empty.arch").diagnostics() == []
    buffer = edit("block a(spare) {\n  rellu\n}\n")
    assert [buffer.covered(d.range) for d in await buffer.diagnostics()] == ["rellu", "spare"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
async def test_positions_count_utf16_units(edit, line_end):
    text = '\ufefflet 𠀀 = "😀" # \u2028\x0c\nnetwork N {\n input 3x8x8\n 𠀁: conv(4, 3)\n'
    buffer = edit((text + " 𠀂: 𠀁 -> rellu -> 𠀁‸\n}").replace("\n", line_end))
    (error,) = await buffer.diagnostics()
    assert (error.range.start, buffer.covered(error.range)) == (types.Position(4, 11), "rellu")
    assert buffer.covered((await buffer.definition()).range) == "𠀁"
    assert (await buffer.hints())["𠀁: conv(4, 3)"] == "4×8×8"


async def test_an_error_in_a_used_file_shows_where_it_is_reached(edit, folder):
    (folder / "parts.arch").write_text(PARTS.replace("relu", "linear(2)"))
    buffer = edit(SPEC)
    (error,) = await buffer.diagnostics()
    assert buffer.covered(error.range) == "halve(w * stem.channels)"
    place = error.related_information[0].location
    assert (place.uri, place.range.start.line) == ((folder / "parts.arch").as_uri(), 2)


async def test_a_syntax_error_two_files_away_shows_on_the_use_line(edit, folder):
    (folder / "parts.arch").write_text('use "deep.arch"')
    (folder / "deep.arch").write_text("\nblock a")
    buffer = edit('use lenet5\nuse "parts.arch"\n')
    (error,) = await buffer.diagnostics()
    assert buffer.covered(error.range) == 'use "parts.arch"'
    assert "deep.arch:2:8" in error.message


async def test_unsaved_text_of_a_used_file_counts_until_it_is_closed(edit):
    main, parts = edit(SPEC), edit(PARTS, "parts.arch")
    assert await main.diagnostics() == []
    parts.type(PARTS.replace("halve", "shrink"))
    assert [main.covered(d.range) for d in await main.diagnostics()] == ["halve"]
    parts.close()
    assert await main.diagnostics() == []


async def test_a_change_on_disk_is_seen(edit, folder, client):
    main = edit(SPEC)
    assert await main.diagnostics() == []
    (folder / "parts.arch").unlink()
    event = types.FileEvent((folder / "parts.arch").as_uri(), types.FileChangeType.Deleted)
    client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([event]))
    assert [main.covered(d.range) for d in await main.diagnostics()] == ['use "parts.arch"']


async def test_a_buffer_without_a_file(edit):
    buffer = edit("block a { rellu }\nblock b { a‸ }", uri="untitled:Untitled-1")
    assert len(await buffer.diagnostics()) == 1
    assert (await buffer.definition()).uri == "untitled:Untitled-1"


async def test_a_buffer_past_the_limit_is_reported_and_never_emptied(edit):
    buffer = edit("#" * (limits.FILE_BYTES + 1))
    assert "over the limit" in (await buffer.diagnostics())[0].message
    assert await buffer.edits() == []
    buffer.type("")
    assert await buffer.diagnostics() == []


async def test_shapes(edit):
    buffer = edit(SPEC)
    assert list((await buffer.hints()).items())[1:] == [
        ("stem: conv(8, 3) -> bn", "8×32×32"),
        ("stage one: 2 x unit(floor(wide / 4), stride = 2)", "16×16×16"),
        ("halve(w * stem.channels)", "8×8×8 … 24×2×2"),
        ("basic(24)", "24×2×2"),
        ("head: flatten -> dropout(dropout) -> linear(10)", "10"),
    ]
    inside_pair = types.Range(types.Position(8, 0), types.Position(10, 1))
    assert list((await buffer.hints(inside_pair)).values()) == ["16×16×16"]


async def test_shapes_on_each_line_of_a_statement(edit):
    lines = ["conv(4, 3)", "-> concat(", "conv(1, 1) -> relu,", "identity,", ")", "-> max_pool(2)"]
    buffer = edit("\n".join(["network N {", "input 3x8x8", *lines, "}"]))
    assert await buffer.hints() == {
        "conv(4, 3)": "4×8×8",
        "conv(1, 1) -> relu,": "1×8×8",
        "identity,": "4×8×8",
        ")": "5×8×8",
        "-> max_pool(2)": "5×4×4",
    }


@pytest.mark.parametrize("slip", ["basik(24)", "basic(24"])
async def test_shapes_stay_above_an_error(edit, slip):
    buffer = edit(SPEC)
    before = await buffer.hints()
    buffer.type(SPEC.replace("basic(24)", slip))
    assert list((await buffer.hints()).items()) == list(before.items())[:-2]


@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ("stem: co‸nv", ["conv(width, kernel, stride = 1", "A convolution"]),
        ("= pair‸", ["block pair(width, stride = 1)\n", "Two convolutions,\nside by side."]),
        ("‸halve(", ["block halve(width)", "Halves the sides."]),
        ("bas‸ic", ["block basic(width"]),
        ("network Sm‸all", ["network Small(unit = pair, dropout = 0.1)", "A small network."]),
        ("(wi‸de /", ["let wide = 32\n", "The widest map."]),
        ("fl‸oor", ["floor(value, multiple = 1)", "Rounds down"]),
        ("st‸age", ["first block only"]),
        ("2 ‸x", ["first block only"]),
        ("inp‸ut 3x", ["without the batch"]),
        ("stem.cha‸nnels", ["The tensor's channels"]),
        ("1, str‸ide = stride", ["stride = 1", "one for each side"]),
        ("drop‸out(dropout)", ["In training"]),
        ("dropout(drop‸out)", ["dropout = 0.1"]),
    ],
)
async def test_hover(edit, marked, expected):
    text = await edit(at(marked)).hover()
    assert [piece for piece in expected if piece not in text] == []


@pytest.mark.parametrize("marked", ["# Two conv‸olutions", "3x3‸2x32", "\n‸\nlet wide"])
async def test_no_hover(edit, marked):
    assert await edit(at(marked)).hover() is None


async def test_a_comment_stays_text_in_a_hover(edit):
    text = await edit("# ![a](b.png) <img src=c>\nblock d‸ {}").hover()
    assert text.endswith(r"![a\](b.png) \<img src=c>")


@pytest.mark.parametrize(
    ("marked", "target"),
    [
        ("conv(wi‸dth, 3", "pair(‸width"),
        ("= pa‸ir", "block ‸pair"),
        ("x un‸it", "(‸unit = "),
        ("(wi‸de /", "let ‸wide"),
        ("(‸w *", "for ‸w"),
        ("st‸em.channels", "‸stem:"),
        ("4), str‸ide = 2", "width, ‸stride = 1"),
    ],
)
async def test_definition_in_the_file(edit, marked, target):
    buffer = edit(at(marked))
    found = await buffer.definition()
    buffer.type(at(target))
    assert (found.uri, found.range.start) == (buffer.uri, buffer.cursor)


async def test_definition_in_other_files(edit, folder):
    async def target(text):
        found = await edit(text).definition()
        path = next(p for p in paths if p.as_uri() == found.uri)
        return path, path.read_text("utf-8").split("\n")[found.range.start.line]

    paths = [folder / "parts.arch", *files.SPECS.rglob("*.arch")]
    assert await target(at("hal‸ve(")) == (paths[0], "block halve(width) {")
    assert await target(at('"pa‸rts')) == (paths[0], "# Halves the sides.")
    path, line = await target(at("bas‸ic"))
    assert (path.parent, line[:12]) == (files.LIBRARY, "block basic(")
    path, line = await target("use lenet5\nnetwork LeNet5 = LeNet‸5(classes = 2)")
    assert (path.name, line[:15]) == ("lenet5.arch", "network LeNet5(")
    _, line = await target("use lenet5\nblock b {\n body: LeNet5\n body.he‸ad\n}")
    assert line.strip().startswith("head:")
    assert await edit(at("stem: co‸nv")).definition() is None


@pytest.mark.parametrize(
    ("line", "offered", "withheld"),
    [
        ("‸", "stage let conv basic halve pair unit stem one", "head w width block floor wide"),
        ("relu -> ‸", "conv halve stem", "stage same wide"),
        ("relu ->\n co‸", "conv", "stage"),
        ("conv(‸", "width= kernel= stride= wide floor true stem", "stage features="),
        ("conv(8, stride = 2,\n  ke‸", "kernel=", "stride= width="),
        ("conv(8, padding = ‸", "same valid", "kernel="),
        ("conv(max(1, 2), ‸) $ ]", "kernel=", ""),
        ("concat(relu -> linear(‸", "features=", "a="),
        ("stage two: 2 x unit(‸", "width= stride=", "two"),
        ("default halve(‸", "width=", ""),
        ("residual(sh‸) {", "shortcut=", ""),
        ("let n = stem.‸", "channels rows columns shape stride", "conv"),
        ("let f(a, b) = ‸", "a b f", ""),
        ("let n = [‸ for i in range(2)]", "i", "n"),
        ("if true {\n inner: relu\n}\n‸", "inner", ""),
        ("residual {\n inner: relu\n}\n‸", "stem", "inner"),
        ("conv(8,\n later: relu\n ‸", "later stage", "kernel="),
        ("output ‸", "stem one", "conv"),
    ],
)
async def test_completion_in_a_body(edit, line, offered, withheld):
    labels = await edit(SPEC.replace("basic(24)", line)).completions()
    found = {label.replace(" ", "") for label in labels}
    assert (set(offered.split()) - found, set(withheld.split()) & found) == (set(), set())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("‸", ["use", "block", "network", "extern", "let"]),
        ("use res‸", files.shipped_names()),
        ('use "‸', ["parts.arch"]),
        ('use "../my spécs/p‸"', ["parts.arch"]),
        ('use "nowhere/‸', []),
        ("# conv(‸", []),
        ('block a { require true, "con‸', []),
        ("block ‸", []),
        ("block a(‸", []),
        ("let a = 0.‸", []),
    ],
)
async def test_completion_elsewhere(edit, text, expected):
    assert list(await edit(text).completions()) == expected


async def test_completion_in_a_body_that_is_not_closed(edit):
    labels = await edit("block a(depth) {\n  conv(‸\n\nblock later(other) {}").completions()
    assert {"depth", "later"} <= set(labels)
    assert "other" not in labels


async def test_completion_puts_arguments_first_and_replaces_what_is_typed(edit):
    buffer = edit("use lenet5\nnetwork Mine = LeNet5(cla‸")
    first, second, *_ = (await buffer.completions()).values()
    assert (first.text_edit.new_text, second.text_edit.new_text) == ("classes = ", "input = ")
    assert buffer.covered(first.text_edit.range) == "cla"


@pytest.mark.parametrize(
    ("call", "active"),
    [
        ("conv(‸", ["width"]),
        ("conv(min(1, 2), [3, ‸", ["kernel"]),
        ("conv(8, groups = ‸", ["groups = 1"]),
        ("conv(8, nothing = ‸", []),
    ],
)
async def test_signature_help(edit, call, active):
    signature = await edit("block a {\n" + call).signature()
    assert signature.label.startswith("conv(width, kernel")
    assert [parameter.label for parameter in signature.parameters] == active


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
async def test_formatting(edit, line_end):
    buffer = edit("block a{\nrelu}#😀‸".replace("\n", line_end))
    (change,) = await buffer.edits()
    assert change.range == types.Range(types.Position(0, 0), buffer.cursor)
    assert change.new_text == "block a {\n  relu\n}  #😀\n".replace("\n", line_end)
    for text in (change.new_text, "block  a {"):
        buffer.type(text)
        assert await buffer.edits() == []
