"""What would silently lose a chain or a statement is an error, except in a stored run."""

import pytest

import archdsl
from archdsl.files import text_source
from archdsl.syntax.format import format_source
from archdsl.training.snapshot import restore, snapshot

BREAKS = [c for c in map(chr, range(0x3000)) if len(f"a{c}b".splitlines()) > 1 and c not in "\r\n"]


def spec(body):
    return f"network N {{\ninput 4x8x8\n{body}\n}}\n"


@pytest.mark.parametrize(
    "chain",
    [
        *("a -> relu", "identity -> a -> relu", "b -> b", "relu -> add(identity, a)"),
        *("a -> [identity, b] -> add", "a -> resize(b)", "a -> identity * b"),
    ],
)
def test_a_label_that_loses_nothing_is_a_step_like_any_other(chain):
    assert archdsl.parse(spec(f"a: conv(4, 1)\nb: conv(4, 1)\n{chain}")).output_shape == (4, 8, 8)


@pytest.mark.parametrize("character", BREAKS, ids=lambda c: f"U+{ord(c):04X}")
def test_a_character_that_looks_like_a_line_break_hides_no_statement(character):
    for line in ("conv(4, 3) # note@ conv(8, 3)", "relu@(tanh)", 'relu # "@tanh"'):
        with pytest.raises(archdsl.SpecError, match=rf"U\+{ord(character):04X} is a line break"):
            archdsl.parse(spec(line.replace("@", character)))
    harmless = spec('@\n@relu # one@# two@\nrequire true, "a@b"').replace("@", character)
    assert archdsl.parse(harmless).params == 0
    assert format_source(text_source(harmless, "spec")).count("relu") == 1


def test_a_stored_run_opens_as_it_was_trained_with_a_warning(tmp_path):
    trained = spec("big: conv(4, 1)\nhead: conv(2, 1)\nagain: head\noutput head, again")
    network = archdsl.parse(trained)
    (tmp_path / "lib").mkdir()
    for name, text in snapshot(network).items():
        text = text.replace("again: head", "again: big -> head # \u2028conv(9, 9)")
        (tmp_path / name).write_text(text, "utf-8")
    with pytest.warns(UserWarning, match="opens as it was trained") as caught:
        opened = restore(tmp_path)
    assert ["U+2028" in str(w.message) for w in caught] == [True, False]
    assert "shared head" in str(caught[1].message) and opened.warnings
    assert opened.to_torch().state_dict().keys() == network.to_torch().state_dict().keys()
    assert opened.output_shape == network.output_shape
