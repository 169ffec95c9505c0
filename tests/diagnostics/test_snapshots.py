"""Every diagnostic beside its source. `pytest --refresh` rewrites what follows each `---`.

A case is `=== title [--set name=value]`, a spec, `---`, and what `archdsl check` prints.
"""

import re
from pathlib import Path

import pytest

from archdsl.cli.main import main

CASE = re.compile(r"^=== (.*?)\n(.*?)^---\n", re.MULTILINE | re.DOTALL)
TWO_INPUTS = "network Two {\n  input 3x8x8\n  input depth: 1x8x8\n  concat(identity, depth)\n}\n"


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.txt")), ids=lambda p: p.stem)
def test_diagnostics(path, tmp_path, monkeypatch, capsys, golden):
    monkeypatch.chdir(tmp_path)
    Path("two.arch").write_text(TWO_INPUTS)
    snapshot = ""
    for title, source in CASE.findall(path.read_text("utf-8")):
        Path("net.arch").write_text(source, encoding="utf-8")
        status = main(["check", "net.arch", *re.findall(r"--set|(?<=--set )\S+", title)])
        printed = capsys.readouterr().err
        assert status == (0 if path.stem == "warnings" else 1), title
        assert printed, title
        # Lines of the shipped specs move as they are edited.
        printed = re.sub(r"(specs/\S+\.arch):\d+:\d+", r"\1", printed)
        snapshot += f"=== {title}\n{source}---\n{printed}\n"
    golden(path, snapshot)
