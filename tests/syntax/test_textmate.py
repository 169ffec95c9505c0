"""The TextMate grammar has only single-line patterns, which Python's `re` reads alike."""

import json
import re

from archdsl import files
from archdsl.syntax.parser import lex
from archdsl.syntax.tokens import RESERVED, STATEMENT_WORDS, refine

GRAMMAR = json.loads((files.GRAMMARS / "arch.tmLanguage.json").read_text("utf-8"))
RULES = [(re.compile(rule["match"]), rule) for rule in GRAMMAR["patterns"]]
KEYWORD_SCOPES = ("keyword.other", "keyword.control", "keyword.operator.expression", "storage")


def scopes(line):
    """The scope at each start and end. The earliest match wins, and then the first rule."""
    found, position = {}, 0
    while matches := [(m, rule) for regex, rule in RULES if (m := regex.search(line, position))]:
        match, rule = min(matches, key=lambda pair: pair[0].start())
        for group, capture in rule.get("captures", {"0": rule}).items():
            found[match.span(int(group))] = capture["name"]
        position = match.end()
    return found


def is_keyword(scope):
    return scope.startswith((*KEYWORD_SCOPES, "constant.language"))


def test_the_keywords_are_the_parsers():
    listed = [re.findall(r"\(([a-z|]+)\)", rule["match"]) for _, rule in RULES]
    words = {word for groups in listed for group in groups for word in group.split("|")}
    assert words == {*STATEMENT_WORDS, *RESERVED}


def test_a_statement_word_may_be_a_name():
    for line in ("output: relu", "input -> relu", "concat(input, block)", "f(x)", "block(64)"):
        assert [s for s in scopes(line).values() if is_keyword(s) and "chain" not in s] == []


def test_shipped_specs_are_coloured_as_the_parser_reads_them():
    keywords = {word.upper() for word in STATEMENT_WORDS} | {*RESERVED.values(), "TIMES", "ARROW"}
    literals = {"NUMBER": "constant.numeric", "SHAPE": "constant.numeric", "STRING": "string"}
    for path in files.SPECS.rglob("*.arch"):
        source = files.read_source(path)
        lines = [scopes(line) for line in source.text.split("\n")]
        for token in refine(source, lex(source)):
            scope = lines[token.line - 1].get((token.column - 1, token.end_column - 1), "")
            assert is_keyword(scope) == (token.type in keywords), (path.name, token.line, token)
            assert scope.startswith(literals.get(token.type, "")), (path.name, token.line, token)


def test_the_extension_names_files_that_exist():
    package = json.loads((files.GRAMMARS / "package.json").read_text("utf-8"))
    (language,), (grammar,) = (package["contributes"][key] for key in ("languages", "grammars"))
    assert (grammar["language"], grammar["scopeName"]) == (language["id"], GRAMMAR["scopeName"])
    for name in (package["main"], language["configuration"], grammar["path"]):
        assert (files.GRAMMARS / name).is_file()
