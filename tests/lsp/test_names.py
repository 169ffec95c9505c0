"""The editor's reading of a text, against the compiler's."""

import random

import pytest

from archdsl import files
from archdsl.diagnostics import Source
from archdsl.elaborate import attributes, built_in
from archdsl.lsp import reference
from archdsl.lsp.completion import call_at, complete
from archdsl.lsp.names import Names
from archdsl.lsp.symbols import outline
from archdsl.syntax import tree
from archdsl.syntax.format import format_source
from archdsl.syntax.parser import lex, parse_file
from archdsl.syntax.tokens import RESERVED, STATEMENT_WORDS

SHIPPED = [files.read_source(path) for path in sorted(files.SPECS.rglob("*.arch"))]


def test_all_that_is_built_in_has_help():
    assert set(reference.BUILT_IN) == set(built_in.BUILT_IN.names)
    assert set(reference.KEYWORDS) == {*STATEMENT_WORDS, *RESERVED, "x"}
    assert set(reference.ATTRIBUTES) == set(attributes.ATTRIBUTES)
    for name, symbol in reference.BUILT_IN.items():
        assert symbol.doc
        callee = getattr(built_in.BUILT_IN.names[name], "callee", None)
        parameters = callee.parameters if callee and name not in ("rearrange", "einsum") else ()
        assert tuple(p.name for p in symbol.parameters) == parameters


def test_declarations_are_the_parsers():
    for source in SHIPPED:
        names = filter(None, map(tree.declared_name, tree.walk(parse_file(source).items)))
        found = {symbol.span for symbol in outline(source).declared.values()}
        assert found == {name.span for name in names}, source.name


def test_every_name_in_the_shipped_specs_is_understood():
    names, unknown = Names([]), []
    for source in SHIPPED:
        nodes = list(tree.walk(parse_file(source).items))
        scheduled = [node.parameter for node in nodes if isinstance(node, tree.Schedule)]
        calls = [n for n in nodes if isinstance(n, tree.Call) and n.callee.span.text == "rearrange"]
        axes = [argument.keyword for call in calls for argument in call.arguments]
        for node in nodes:
            if isinstance(node, tree.Name) and node not in scheduled + axes:
                found = names.at(source, node.span.start)
                if found is None or found[1].name != node.text or found[1].kind == "keyword":
                    unknown.append((node.span, node.text))
    assert unknown == []


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 5000), marks=pytest.mark.slow)], ids=str
)
def test_any_text_gets_an_answer_within_it(seeds):
    pieces = [*'(){}[],.:="#$\n', "->", "let ", "block ", "for ", "use ", "stage ", " x ", "input"]
    for seed in seeds:
        rng = random.Random(seed)
        original = rng.choice(SHIPPED)
        parts = [*map(str, lex(original, keep_all=True))]
        for _ in range(rng.choice([1, 5, 50])):
            place = rng.randrange(len(parts) + 1)
            parts[place : place + rng.randrange(3)] = rng.choices(pieces, k=rng.randrange(3))
        text = "".join(parts[: rng.choice([None, rng.randrange(len(parts) + 1)])])
        source, names = Source("typed.arch", text, original.path), Names([])
        for offset in (0, len(text), *rng.choices(range(len(text) + 1), k=12)):
            typed = complete(names, source, offset).typed
            assert typed.end == offset and "\n" not in typed.text, seed
            if found := names.at(source, offset):
                assert found[0].start <= offset <= found[0].end, seed
            if call := call_at(names, source, offset):
                assert call[1] is None or call[1] in call[0].parameters, seed


def meaning(text, word):
    return Names([]).at(Source("typed.arch", text), text.index(word))[1]


def test_input_is_indexed_in_a_block_and_declared_in_a_network():
    text = "block b {\n  input[0] -> relu\n}\nnetwork N {\n  input[784]\n}\n"
    assert [meaning(text, word).kind for word in ("input[0]", "input[784]")] == ["label", "keyword"]
    formatted = format_source(Source("typed.arch", text))
    assert "  input[0] -> relu\n" in formatted and "  input [784]\n" in formatted


def test_shared_chains_externs_and_reductions_have_help():
    text = 'extern gain\nnetwork N {\nshared f = linear(2)\nf -> gain -> sum("length")\n}'
    assert meaning(text, "f ->").signature == "shared f = linear(2)"
    assert meaning(text, "gain ->").signature == "extern gain"
    for name in ("sum", "min", "max"):
        assert f'`{name}("channels")` reduces over' in meaning(text.replace("sum", name), name).doc
