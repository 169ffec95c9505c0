"""The manual's specs check, its Python runs, its commands parse and its links lead to files."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from support.manual import BLOCK, run_examples

from archdsl import files, limits
from archdsl.cli.main import _parser
from archdsl.ir.ops import OPS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    run_examples(page.read_text("utf-8"), page.name)


@each_page
def test_commands_parse(page):
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        pattern = r"^(?:\$ )?(?:\./dev )?archdsl ([a-z][^|&>\n]*)"
        for line in re.findall(pattern, code.replace("\\\n", ""), re.MULTILINE):
            if language in ("sh", "bash", "console") and "$" not in line:
                argv = shlex.split(line, comments=True)
                assert _parser(argv[0]).parse_args(argv).run


@each_page
def test_links_lead_to_files(page):
    prose = re.sub("`.*?`", "", BLOCK.sub("", page.read_text("utf-8")))
    for target in re.findall(r"(?:\]\(|src=\")(?!https?:|#)([^)\"#]+)", prose):
        assert (page.parent / target).exists(), target


def test_the_layer_reference_is_current(golden):
    page = runpy.run_path(str(ROOT / "docs/make_layers.py"))["page"]()
    golden(ROOT / "docs/layers.md", page)
    assert all(f"| `{name}" in page for name in OPS)


def test_the_readme_shows_the_flagship_as_it_ships():
    flagship = (files.SPECS / "pyramidnet_a270.arch").read_text("utf-8")
    assert flagship in (ROOT / "README.md").read_text("utf-8")


def test_the_stated_limits_are_the_real_ones():
    page = (ROOT / "docs/errors.md").read_text("utf-8")
    for name, value in vars(limits).items():
        if name.isupper():
            assert f"| {value // 1024 if name == 'FILE_BYTES' else value:,}" in page, name
