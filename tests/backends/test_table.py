"""Each format is read back by a parser that is not ours, where there is one."""

import csv
import html
import io
import json
import re

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

import archdsl
from archdsl.backends.table.model import Column, Table, count
from archdsl.backends.table.report import Report

TEXTS = [
    "=1+1",
    " @SUM(A1)",
    "-2+3",
    "+x",
    "a|b \\| c",
    '<b>&amp;"q"</b>',
    "*x* _y_ a_b __c__ `z` ~~s~~ [l](u) ![i](u)",
    "http://x.org www.x.org a@x.org",
    "\\input{x} 100% $a^2$ #1 ~",
    "[1] --",
    "畳み込み",
    "กุญแจ",
    "e\u0301",
]


def report(texts=TEXTS, title="title"):
    rows = [{"name": text, "n": -number} for number, text in enumerate(texts)]
    table = Table([Column("name", "Name"), count("n", "N")], rows, {"name": "Total", "n": 1000})
    return Report(title, {"rows": rows}, [table], [title])


def test_terminal_columns_line_up_with_wide_and_combining_characters():
    lines = report().render().split("\n\n")[1].splitlines()
    assert len({cell_len(line) for line in lines}) == 1


def test_labels_in_any_script_line_up():
    net = archdsl.parse("network 網 {\n input 3x8x8\n 畳み込み: conv(4, 3)\n b: bn\n}")
    assert len({cell_len(line) for line in str(net.summary()).split("\n\n")[1].split("\n")}) == 1


@pytest.mark.parametrize("format", ["text", "csv", "markdown", "latex"])
def test_control_characters_never_get_through(format):
    text = "a\x1b[2J\r\nb\u202e\udcff"
    result = report([text], text).render(format)
    assert result.count("\n") == report(["a"]).render(format).count("\n")
    assert result.replace("\n", "").isprintable()


def test_json_is_exact():
    assert [row["name"] for row in json.loads(report().render("json"))["rows"]] == TEXTS


def test_csv_has_no_formulas_and_keeps_numbers():
    rows = list(csv.DictReader(io.StringIO(report().render("csv"))))
    assert [row["name"] for row in rows] == [f"'{text}" for text in TEXTS[:4]] + TEXTS[4:]
    assert [int(row["n"]) for row in rows] == [-n for n in range(len(TEXTS))]


def test_markdown_renders_as_the_text_itself():
    parser = MarkdownIt().enable(["table", "strikethrough"])
    page = parser.render(report(title=TEXTS[5] + TEXTS[6]).render("markdown"))
    tags = {"h3", "table", "thead", "tbody", "tr", "th", "td", "ul", "li"}
    assert set(re.findall(r"<(\w+)", page)) == tags
    cells = [html.unescape(cell) for cell in re.findall("<td>(.*)</td>", page)]
    assert cells == [*(text.strip() for text in TEXTS), "Total"]


def test_latex_has_only_our_commands_and_two_cells_a_row():
    body = report().render("latex").partition("\\toprule\n")[2].partition("\\bottomrule")[0]
    for line in body.replace("\\midrule\n", "").splitlines():
        bare = re.sub(r"\\[&%$#_{}]|\\text[a-z]+\{\}|\{[-*[]\}", "", line.removesuffix("\\\\"))
        assert bare.count("&") == 1
        assert not set(bare) & set("\\%$#_{}~^<>|[*`")
