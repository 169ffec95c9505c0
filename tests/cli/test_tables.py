"""`summary`, `diff`, `sweep` and `fit`, as a user calls them."""

import csv
import io
import json
import shlex
import subprocess
import sys

import pytest

from archdsl import files
from archdsl.cli.main import main

CALLS = [
    "summary lenet5 --by layer",
    "diff lenet5 --set classes=5",
    "sweep lenet5 --over classes=0:2",
    "fit lenet5 --vary classes --params 62K",
]


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line, status=0):
        assert main(shlex.split(line)) == status
        out, err = capsys.readouterr()
        return err if status else out

    return call


def test_summary_totals_in_json(call):
    data = json.loads(call("summary resnet50 --format json"))
    assert (data["params"], data["macs"]) == (25_557_032, 4_089_184_256)


@pytest.mark.parametrize("line", CALLS)
def test_every_format_by_option_or_by_suffix(call, line, tmp_path):
    formats = {"text": "txt", "json": "json", "csv": "csv", "markdown": "md", "latex": "tex"}
    results = {name: call(f"{line} --format {name}") for name in formats}
    for name, suffix in formats.items():
        assert call(f"{line} -o out.{suffix}") == ""
        assert (tmp_path / f"out.{suffix}").read_text("utf-8") == results[name]
    rows = list(csv.DictReader(io.StringIO(results["csv"])))
    assert len(rows) == len(json.loads(results["json"])["rows"]) > 1
    assert "multiply-adds" in results["text"]


def test_nothing_heavy_is_imported():
    script = (
        "import sys\nfrom archdsl.cli.main import main\n"
        f"assert not any(main(line.split()) for line in {CALLS})\n"
        "assert not {'torch', 'networkx', 'pydantic', 'rich', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("options", "before", "after"),
    [
        ("--set classes=5", 10, 5),
        ("--set-a classes=5", 5, 10),
        ("--set classes=5 --set-b classes=7", 5, 7),
        ("lenet5 --set classes=5 --set-a classes=7", 7, 5),
    ],
)
def test_diff_between_settings(call, options, before, after):
    (change,) = json.loads(call(f"diff lenet5 {options} --format json"))["changes"]
    assert change["text"] == f"linear features {before} → {after}"


def test_diff_reads_standard_input_once(call, monkeypatch):
    text = (files.SPECS / "lenet5.arch").read_bytes()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text)))
    assert "1 structural change\n" in call("diff - --set classes=5")


def test_file_names_stay_text(call, tmp_path):
    name = "=<a>&'b'_.arch"
    (tmp_path / name).write_bytes((files.SPECS / "lenet5.arch").read_bytes())
    line = f"diff {shlex.quote(name)} lenet5"
    assert f"A is {name}, B is specs/lenet5.arch: no structural change" in call(line)
    assert json.loads(call(f"{line} --format json"))["a"]["name"] == name
    assert r"=\<a\>\&'b'\_.arch" in call(f"{line} --format markdown")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("10:30:10", [10, 20, 30]),
        ("3:1:-1", [3, 2, 1]),
        ("0.1:0.35:0.1", [0.1, 0.2, 0.3]),
        ("1, (1 + 1) * 2,max(1, 3),[1, 2],true,", [1, "(1 + 1) * 2", "max(1, 3)", "[1, 2]", True]),
    ],
)
def test_sweep_values(call, values, expected):
    data = json.loads(call(f"sweep lenet5 --over 'classes={values}' --format json"))
    assert [row["arguments"]["classes"] for row in data["rows"]] == expected


def test_sweep_needs_no_valid_default(call, tmp_path):
    (tmp_path / "n.arch").write_text("network N(w) {\n input 4\n linear(w)\n}")
    assert "2 points, of which 1 does not compile" in call("sweep n.arch --over w=0,1")


def test_fit_to_another_spec(call):
    data = json.loads(call("fit resnet20 --vary depth --macs resnet56 --format json"))
    assert (data["value"], data["miss"]) == (56, 0)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("summary lenet", 1, "did you mean `lenet5`"),
        ("diff lenet5", 2, "name a second spec"),
        ("sweep lenet5 --over classes=1:999999999999", 1, "limit of 10,000 points"),
        ("sweep lenet5 --over classes=1:5:0", 2, "do not lead"),
        ("sweep lenet5 --over classes=5:1", 2, "do not lead"),
        ("sweep lenet5 --over classes=1 --over classes=2", 2, "given twice"),
        ("sweep lenet5 --over classes=1,,2", 1, "expected a value"),
        ("fit lenet5 --vary classes --params 4X", 2, "such as 28.5M"),
        ("fit lenet5 --vary classes --params 1K", 1, "out of reach"),
        ("fit lenet5 --vary clases --params 1M", 1, "did you mean `classes`"),
        ("fit lenet5 --vary classes --params 1M --within 5", 2, "LOW:HIGH"),
    ],
)
def test_a_failed_call_says_why_and_leaves_the_output_alone(call, tmp_path, line, status, message):
    (tmp_path / "out.txt").write_text("kept")
    assert message in call(f"{line} -o out.txt", status)
    assert (tmp_path / "out.txt").read_text() == "kept"


@pytest.mark.parametrize("line", ["diff lenet5 n.arch", "fit lenet5 --vary classes --macs n.arch"])
def test_the_second_spec_is_never_overwritten(call, tmp_path, line):
    (tmp_path / "n.arch").write_bytes((files.SPECS / "lenet5.arch").read_bytes())
    assert "being read" in call(f"{line} -o n.arch", 1)
