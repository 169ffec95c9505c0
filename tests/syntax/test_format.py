import random
import re

import pytest

import archdsl
from archdsl import files, limits
from archdsl.diagnostics import ArchError, Source, Span, SpecError
from archdsl.syntax import format as formatter
from archdsl.syntax.parser import lex, parse_file

SHIPPED = sorted(files.SPECS.rglob("*.arch"))
EVERY_FORM = """\
# Every form of the grammar.

use "other.arch"
use resnet50

let f(a, b = -1) = -a * -b ** 2 - [1, 2][-1] // (3 % 2)
let widths = [
  f(i) if not i == 1 or true and i >= 2 else 1e-5
  for i in range(3) if i != 2
]

# A comment.
block 块(x, input_width = .5, output = same) {
  stem: conv(3, [3, 1]) -> bn  # Trailing.
    # Within a chain.
    -> relu
  if x { relu } else if stem.channels < 3 {
    bn
  } else {}

  stage s: x x (relu -> bn)
  stage t: (1 + 1) × unit()
  concat(
    input, stem,
    add(identity, residual {
      relu
      # Last in a body.
    })
      -> relu,
  )
}

network Net() {
  input 3x8x8
  input label: [10] = flatten -> linear(10)
  default conv(bias = false)
  replace relu = gelu
  require (1 < 2), "a # is no comment  here"
  widen additive(4) {
    schedule drop = ramp(0.1) {
      for w in [1, 2] { stage: relu }
    }
  }
  output a, body.b
}

network Other = Net(input = 1×2×3)
"""


def fmt(text):
    return formatter.format_source(Source("test.arch", text))


def meaning(node):
    """A syntax tree without its positions."""
    if isinstance(node, Span | Source):
        return None
    return (type(node).__name__, *map(meaning, node)) if isinstance(node, tuple) else node


def tokens(text):
    return list(lex(Source("test.arch", text), keep_all=True))


def comments(text):
    return [token.rstrip() for token in tokens(text) if token.type == "COMMENT"]


def with_other_spaces(text, rng):
    parts = []
    for token in tokens(text):
        space = "".join(rng.choices(" \t\u00a0", k=rng.randrange(3)))
        parts.append(space or " " if token.type == "SPACE" else space + token)
    return "".join(parts)


def with_breaks_and_comments(text, rng):
    """Adds line ends, with and without comments, wherever a statement may hold one."""
    parts, opened, last, rate = [], [], "\n", rng.choice([0.03, 0.2, 0.9])
    for token in tokens(text):
        if token.type not in ("SPACE", "COMMENT"):
            is_free = (
                (opened and opened[-1] != "{")
                or last in ("\n", "->", "{")
                or token in ("\n", "->", "{", "}", "else")
            )
            while is_free and rng.random() < rate * 0.6:
                parts.append(rng.choice(["\n", "\n\n", f' # {len(parts)} ({{ " -> \n', "#\n"]))
            if token in ("(", "[", "{"):
                opened.append(token)
            elif token in (")", "]", "}"):
                opened.pop()
            last = token
        parts.append(token)
    return "".join(parts)


def test_shipped_specs_are_formatted():
    texts = {path.name: files.read_source(path).text for path in SHIPPED}
    assert texts
    assert [name for name, text in texts.items() if fmt(text) != text] == []


def test_every_form_keeps_the_house_style():
    assert fmt(EVERY_FORM) == EVERY_FORM


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        (" \n\n", ""),
        ("\n\n  #only  \n\n\n#two", "#only\n\n#two\n"),
        ("let a=[ 1,2, ]#c", "let a = [1, 2]  #c\n"),
        ("let a = f(1,\n2)", "let a = f(\n  1,\n  2,\n)\n"),
        ("let a = f(1 # one\n, 2)", "let a = f(\n  1,  # one\n  2,\n)\n"),
        ("let a = f(\n\n)", "let a = f()\n"),
        ("let a = f( # none\n)", "let a = f(  # none\n)\n"),
        ("let a = (1\n+ 2)", "let a = (\n  1\n  + 2\n)\n"),
        ("let a = b[\n0]", "let a = b[\n  0\n]\n"),
        ("let a = 1 if b\nelse 2", "let a = 1 if b\n  else 2\n"),
        ("let a = bn -> # c\n\nrelu", "let a = bn  # c\n  -> relu\n"),
        ("block a\n{\n\nrelu\n\n\n\nbn\n\n}", "block a {\n  relu\n\n  bn\n}\n"),
        ("block a # c\n{ relu }", "block a {  # c\n  relu\n}\n"),
        ("block a {stage s:3x relu}", "block a { stage s: 3 x relu }\n"),
        ("block a {relu\n-1}", "block a {\n  relu\n  -1\n}\n"),
        ("block a {\nif b {}\nelse {}}", "block a {\n  if b {} else {}\n}\n"),
        ("block a {\nif b {} # c\nelse {}}", "block a {\n  if b {}  # c\n  else {}\n}\n"),
        ("block a {dense {\nrelu}}", "block a {\n  dense {\n    relu\n  }\n}\n"),
        (
            "let a = 1\n# c\nblock b {\nrelu\n}\nlet c = 2\nlet d = 3",
            "let a = 1\n\n# c\nblock b {\n  relu\n}\n\nlet c = 2\nlet d = 3\n",
        ),
    ],
)
def test_rules(before, after):
    assert fmt(before) == after
    assert fmt(after) == after


@pytest.mark.parametrize("seed", range(10))
def test_spaces_make_no_difference(seed):
    rng = random.Random(seed)
    for text in (EVERY_FORM, files.read_source(rng.choice(SHIPPED)).text):
        assert fmt(with_other_spaces(text, rng)) == fmt(text)


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.slow)], ids=str
)
def test_comments_and_breaks_anywhere(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        original = EVERY_FORM if seed % 2 else files.read_source(rng.choice(SHIPPED)).text
        mangled = with_other_spaces(with_breaks_and_comments(original, rng), rng)
        result = fmt(mangled)
        trees = [meaning(parse_file(Source("test.arch", text))) for text in (original, result)]
        assert trees[0] == trees[1], seed
        assert comments(result) == comments(mangled), seed
        assert fmt(result) == result, seed
        assert not re.search(r"[^\S\n]\n|\n\n\n|\A\n|\n\n\Z", result), seed


def test_the_network_is_the_same():
    text = files.read_source(files.SPECS / "lenet5.arch").text
    result = fmt(with_breaks_and_comments(text, random.Random(0)))
    before, after = (archdsl.parse(spec).graph for spec in (text, result))
    assert result != text
    assert list(after.edges) == list(before.edges)
    assert dict(after.nodes(data="shape")) == dict(before.nodes(data="shape"))


def test_a_syntax_error_is_reported():
    with pytest.raises(SpecError, match="never closed"):
        fmt("block a {")


@pytest.mark.parametrize("damaged", ["let a = 2  # c\n", "let a = 1\n"])
def test_a_result_with_other_content_is_refused(monkeypatch, damaged):
    monkeypatch.setattr(formatter, "_render", lambda words: damaged)
    with pytest.raises(ArchError, match="would change its content"):
        fmt("let a = 1 # c")


def test_a_result_too_large_to_read_is_refused():
    padding = "#" * (limits.FILE_BYTES - len("\nlet a=1"))
    with pytest.raises(ArchError, match=r"would take .* over the limit"):
        fmt(padding + "\nlet a=1")


def test_a_bracket_that_opens_a_line_is_no_call_of_the_line_before():
    text = "network N {\n  input 3x8x8\n  relu\n  (\n    tanh\n    -> relu\n  ) + identity\n}\n"
    assert "," not in fmt(text)
    assert archdsl.parse(fmt(text)).output_shape == (3, 8, 8)
