"""`archdsl draw`, and its `--watch`."""

import os
import subprocess
import sys

import pytest
from support.figures import texts

from archdsl.cli import watch
from archdsl.cli.main import main


def process(*arguments, code="", **environment):
    program = f"import sys; from archdsl.cli.main import main; s = main(sys.argv[1:]); {code}"
    return subprocess.run(
        [sys.executable, "-c", f"{program}\nsys.exit(s)", "draw", *map(str, arguments)],
        env={**os.environ, "PATH": "", **environment},
        capture_output=True,
    )


@pytest.mark.parametrize(
    ("suffix", "start"),
    [
        ("svg", b"<svg"),
        ("PNG", b"\x89PNG"),
        ("pdf", b"%PDF"),
        ("dot", b"digraph"),
        ("html", b"<!doc"),
    ],
)
def test_the_suffix_chooses_the_format(tmp_path, suffix, start):
    assert main(["draw", "lenet5", "-o", str(tmp_path / f"net.{suffix}")]) == 0
    assert (tmp_path / f"net.{suffix}").read_bytes().startswith(start)


def test_svg_is_the_same_in_every_process_and_loads_nothing_heavy():
    heavy = "{'torch', 'networkx', 'pydantic', 'matplotlib', 'pygraphviz', 'graphviz'}"
    check = f"assert not {heavy} & set(sys.modules)"
    one, two = (process("efficientnet_b0", code=check, PYTHONHASHSEED=seed) for seed in "12")
    assert (one.returncode, one.stderr) == (0, b"")
    assert one.stdout == two.stdout
    assert "mbconv" in texts(one.stdout)


def test_png_needs_no_dot_and_makes_no_noise():
    done = process("lenet5", "--format", "png", code="assert 'torch' not in sys.modules")
    assert (done.returncode, done.stderr, done.stdout[:4]) == (0, b"", b"\x89PNG")


@pytest.mark.skipif(sys.platform != "linux", reason="fonts are found through Fontconfig")
def test_without_fonts_the_old_file_stays(tmp_path):
    (tmp_path / "fonts.conf").write_text(
        f"<fontconfig><cachedir>{tmp_path}</cachedir></fontconfig>"
    )
    (tmp_path / "net.png").write_text("old")
    done = process(
        "lenet5", "-o", tmp_path / "net.png", FONTCONFIG_FILE=str(tmp_path / "fonts.conf")
    )
    assert done.returncode == 1
    assert b"need a font" in done.stderr
    assert (tmp_path / "net.png").read_text() == "old"


def test_a_profile_names_each_spec(tmp_path, capsys):
    spec = tmp_path / "=<a>&'\".arch"
    spec.write_text("use resnet20\nnetwork Mine = ResNet20(depth = 8)\n")
    assert main(["draw", "--profile", "resnet20", str(spec), "--set", "classes=100"]) == 0
    shown = texts(capsys.readouterr().out)
    assert "resnet20 (276K parameters)" in shown
    assert any(text.startswith("=<a>&'\" (") for text in shown)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lenet5 -o net.jpg", "cannot be a .jpg file"),
        ("lenet5 -o net.svg --format png", "does not go with"),
        ("lenet5 resnet20", "--profile plots several"),
        ("lenet5 --profile --expand", "do not go with --profile"),
        ("lenet5 --profile -o net.html", "svg, png or pdf"),
        ("lenet5 --watch", "--watch needs"),
        ("- --watch -o net.svg", "--watch needs"),
    ],
)
def test_a_wrong_call_writes_nothing(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    assert main(["draw", *line.split()]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_the_spec_is_never_overwritten(tmp_path):
    spec = tmp_path / "net.arch"
    spec.write_text(text := "network N {\n  input 1x4x4\n  relu\n}\n")
    assert main(["draw", str(spec), "--format", "svg", "-o", str(spec)]) == 1
    assert spec.read_text() == text


def test_watch_follows_use_and_survives_errors(tmp_path, monkeypatch, capsys):
    spec, part, output = tmp_path / "net.arch", tmp_path / "sub" / "part.arch", tmp_path / "net.svg"
    spec.write_text('use "sub/part.arch"\nnetwork N {\n  input 1x8x8\n  part\n}\n')
    part.parent.mkdir()

    def edits():
        """Each step runs while the watcher sleeps."""
        assert "there is no .arch file" in capsys.readouterr().err
        yield part.write_text("block part() { conv(5, 3) }")
        assert "3×3 conv, 5" in texts(output.read_bytes())
        assert "wrote" in capsys.readouterr().err
        yield
        assert capsys.readouterr().err == ""
        for broken in ("block part() { conv(5, ", "block part() { linear(5) }"):
            yield part.write_text(broken)
            yield
            assert capsys.readouterr().err.count("error:") == 1
            assert "3×3 conv, 5" in texts(output.read_bytes())
        yield spec.rename(tmp_path / "aside")
        yield (tmp_path / "aside").rename(spec), part.write_text("block part() { conv(7, 3) }")
        assert "3×3 conv, 7" in texts(output.read_bytes())
        raise KeyboardInterrupt

    steps = edits()
    monkeypatch.setattr(watch.time, "sleep", lambda seconds: next(steps))
    assert main(["draw", str(spec), "--watch", "-o", str(output)]) == 130
