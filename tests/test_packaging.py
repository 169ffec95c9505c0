"""Installed outside the checkout, the package finds its own grammar and specs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_compiles_and_draws_a_shipped_spec(origin, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    for folder in ("archdsl", "grammars", "specs"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if origin == "wheel":
        # By way of the source distribution, as a release is built.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy)
        package = next(tmp_path.glob("*.whl"))
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
            run("git", *command, cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package)
    shutil.rmtree(copy)

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    specs = run(sys.executable, "-c", "from archdsl.files import SPECS; print(SPECS)", **options)
    assert Path(specs.strip()).is_relative_to(site.resolve())
    assert "class PyramidNet(" in run(site / "bin/archdsl", "compile", "pyramidnet_a270", **options)
    run(site / "bin/archdsl", "draw", "pyramidnet_a270", "-o", "net.svg", **options)
    assert "<svg" in (tmp_path / "net.svg").read_text("utf-8")
