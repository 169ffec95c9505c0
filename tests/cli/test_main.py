"""The command line as a process: statuses, streams, and files as people save them."""

import io
import json
import os
import pty
import subprocess
import sys

import pytest

import archdsl
from archdsl import files
from archdsl.cli.main import COMMANDS, main

SPEC = "# 小网络\nnetwork Net(w = 4) {\n  input 3x8x8\n  主干: conv(w, 3) # é\n    -> relu\n}\n"
COMMAND = [sys.executable, "-m", "archdsl"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *argv: (main([str(a) for a in argv]), *capsys.readouterr())


@pytest.mark.parametrize(
    "data",
    [
        SPEC.replace("\n", "\r\n").encode(),
        SPEC.replace("\n", "\r").encode(),
        SPEC.encode("utf-8-sig"),
        SPEC.replace("  ", "\t").encode(),
        SPEC.replace("  ", "\u00a0\u3000").encode(),
        SPEC.rstrip().encode(),
    ],
)
def test_files_as_people_save_them(data, run, tmp_path):
    path = tmp_path / "mes modèles" / "net [v2].arch"
    path.parent.mkdir()
    path.write_bytes(data)
    assert run("compile", path) == (0, archdsl.parse(SPEC).source(), "")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SPEC.encode("utf-16"), "not UTF-8"),
        (SPEC.encode("gbk"), "not UTF-8"),
        ("network N {}".encode("utf-16-le"), "UTF-16"),
        (b"", "is empty"),
        (b"block b { relu }", "has no network"),
    ],
)
def test_an_unusable_file_names_the_cause(data, cause, run, tmp_path):
    (tmp_path / "net.arch").write_bytes(data)
    status, out, err = run("check", "net.arch")
    assert (status, out) == (1, "")
    assert cause in err


def test_a_wrong_spec_name_names_the_cause(run, tmp_path):
    assert "is a folder" in run("check", tmp_path)[2]
    assert "did you mean `resnet50`" in run("check", "resnet_50")[2]
    (tmp_path / "resnet50").mkdir()
    assert run("check", "resnet50")[0] == 0


@pytest.mark.parametrize(
    "argv",
    [
        [],
        ["chek"],
        ["check"],
        ["check", "lenet5", "--set", "a"],
        ["compile", "lenet5", "--to", "c"],
    ],
)
def test_a_wrong_call_ends_with_2(argv, run):
    status, out, err = run(*argv)
    assert (status, out) == (2, "")
    assert "usage:" in err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(command, run):
    status, out, _ = run(command, "--help")
    assert status == 0
    assert f"archdsl {command}" in out.partition("examples:")[2]


def test_version(run):
    assert run("--version")[:2] == (0, f"archdsl {archdsl.__version__}\n")


def test_list_describes_every_shipped_spec(run):
    rows = [line.split(maxsplit=1) for line in run("list")[1].splitlines()]
    assert [name for name, _ in rows] == files.shipped_names()


def test_check_goes_on_after_a_bad_spec_and_speaks_json(run, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(SPEC.replace("relu", "rleu").encode()))
    )
    status, out, err = run("check", "-", "lenet5", "--format", "json")
    bad, good = json.loads(out)
    assert (status, err, bad["ok"], good["ok"], good["params"]) == (1, "", False, True, 61706)
    assert [(d["line"], d["column"], d["end_column"]) for d in bad["diagnostics"]] == [(5, 8, 12)]


def test_output_is_whole_or_untouched_and_never_a_spec(run, tmp_path, monkeypatch):
    (tmp_path / "base.arch").write_text(SPEC, encoding="utf-8")
    (tmp_path / "top.arch").write_text('use "base.arch"\nnetwork Top = Net')
    (tmp_path / "link.py").symlink_to("base.arch")
    (tmp_path / "net.py").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for output in ("top.arch", "./base.arch", "link.py"):
        assert "being read" in run("compile", "top.arch", "-o", output)[2]
    assert "No such file" in run("compile", "top.arch", "-o", "nowhere/net.py")[2]
    assert run("compile", "top.arch", "--set", "w=0", "-o", "net.py")[0] == 1

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space left" in run("compile", "top.arch", "-o", "net.py")[2]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_edit_loop_needs_no_torch_and_no_dot(tmp_path):
    script = """if True:
        import sys
        from archdsl.cli.main import main
        for line in ("check", "summary", "compile --to torch", "compile --to json",
                     "draw -o a.svg", "draw -o a.png"):
            assert main([*line.split(), "resnet50"]) == 0, line
        assert "torch" not in sys.modules
    """
    environment = {**os.environ, "PATH": ""}
    subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        check=True,
        capture_output=True,
    )


def test_a_locale_that_is_not_utf8(tmp_path):
    (tmp_path / "modèle.arch").write_text(SPEC, encoding="utf-8")
    environment = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    result = subprocess.run(
        [*COMMAND, "compile", "modèle.arch"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert result.stdout.decode() == archdsl.parse(SPEC).source()


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [*COMMAND, "compile", "resnet50"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_only_on_a_terminal_that_wants_it(no_color, run):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run([*COMMAND, "check", "nothing"], stderr=theirs, env=environment)
    assert (b"\x1b[" in os.read(ours, 1000)) == (not no_color)
    os.close(ours)
    os.close(theirs)
    assert "\x1b" not in run("check", "nothing")[2]
