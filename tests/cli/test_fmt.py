import io
import os
from pathlib import Path

import pytest

from archdsl.cli.main import main

UNTIDY = "network N{ # 网络\ninput 3x8x8\n\tconv(4,3)->relu}"
TIDY = "network N {  # 网络\n  input 3x8x8\n  conv(4, 3) -> relu\n}\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def read(path):
    return path.read_bytes().decode()


def test_a_file_is_rewritten_with_its_mode(capsys):
    path = write("my né.arch", UNTIDY)
    path.chmod(0o640)
    assert main(["fmt", str(path)]) == 0
    assert (read(path), path.stat().st_mode & 0o777) == (TIDY, 0o640)
    assert capsys.readouterr().out == "my né.arch: reformatted\n"
    assert os.listdir() == [path.name]


@pytest.mark.parametrize("text", [TIDY, "\ufeff" + TIDY.replace("\n", "\r\n"), ""])
def test_a_formatted_file_is_not_touched(text, capsys):
    path = write("a.arch", text)
    inode = path.stat().st_ino
    assert main(["fmt", "a.arch"]) == main(["fmt", "--check", "a.arch"]) == 0
    assert (read(path), path.stat().st_ino) == (text, inode)
    assert capsys.readouterr() == ("", "")


def test_windows_line_ends_are_kept():
    path = write("a.arch", UNTIDY.replace("\n", "\r\n"))
    assert main(["fmt", "a.arch"]) == 0
    assert read(path) == TIDY.replace("\n", "\r\n")


def test_check_lists_and_writes_nothing(capsys):
    untidy, _ = write("a.arch", UNTIDY), write("b.arch", TIDY)
    assert main(["fmt", "--check", "a.arch", "b.arch"]) == 1
    assert capsys.readouterr().out == "a.arch: would be reformatted\n"
    assert read(untidy) == UNTIDY


def test_a_folder_is_searched_for_its_own_specs():
    inside = [write(name, UNTIDY) for name in ("p/a.arch", "p/deep/b.arch")]
    others = [write(name, UNTIDY) for name in ("p/.venv/c.arch", "p/d.txt", "outside.arch")]
    Path("p/link.arch").symlink_to("../outside.arch")
    assert main(["fmt", "p"]) == 0
    assert [read(path) for path in inside + others] == [TIDY] * 2 + [UNTIDY] * 3


def test_a_named_link_stays_a_link():
    target = write("a.arch", UNTIDY)
    Path("link.arch").symlink_to(target)
    assert main(["fmt", "link.arch"]) == 0
    assert Path("link.arch").is_symlink()
    assert read(target) == TIDY


def test_bad_files_are_left_alone_and_the_rest_formatted(capsys):
    broken, good = write("a.arch", "block  a {"), write("c.arch", UNTIDY)
    Path("b.arch").write_bytes(b"#  caf\xe9")
    assert main(["fmt", ".", "missing.arch"]) == 1
    assert (read(broken), read(good)) == ("block  a {", TIDY)
    assert Path("b.arch").read_bytes() == b"#  caf\xe9"
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("never closed", "not UTF-8", "`missing.arch`"))


def test_a_failed_write_leaves_the_file(monkeypatch, capsys):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = write("a.arch", UNTIDY)
    monkeypatch.setattr(os, "fsync", full)
    assert main(["fmt", "a.arch"]) == 1
    assert (read(path), os.listdir()) == (UNTIDY, ["a.arch"])
    assert "No space left" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "text", "status", "output"),
    [
        ([], UNTIDY, 0, TIDY),
        ([], TIDY, 0, TIDY),
        ([], "block {", 1, ""),
        (["--check"], TIDY, 0, ""),
        (["--check"], UNTIDY, 1, "<stdin>: would be reformatted\n"),
    ],
)
def test_standard_input(options, text, status, output, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert main(["fmt", *options, "-"]) == status
    assert capsys.readouterr().out == output
