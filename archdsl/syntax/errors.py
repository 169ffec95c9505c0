"""Syntax errors in words: what was found, what was expected, and the likely slip."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence, Set

from lark import Token

from archdsl.diagnostics import Fault, Source, Span, did_you_mean, listed

FALSE_BREAKS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"
"""All that `str.splitlines` breaks at, besides the line ends themselves."""
_HIDDEN = re.compile(f"[{FALSE_BREAKS}][^\\S\\n{FALSE_BREAKS}]*[^\\s#]")
_STRINGS = re.compile(r'#.*|"[^"\n]*"')
_CHARACTER_HINTS = {
    "\0": "the file may be UTF-16 or binary; save it as UTF-8",
    '"': 'a string ends with `"` on the same line',
    "'": "strings take double quotes",
    ";": "a statement ends with its line; join layers with `->`",
    "^": "a power is written `**`",
    "!": "write `not`, or `!=`",
    "&": "write `and`",
    "|": "write `or`",
    "→": "write `->`",
    "“": 'write `"`',
    "”": 'write `"`',
    "−": "write `-`",
    "–": "write `-`",
}
_WORDS = {
    "NAME": "a name",
    "STRING": "a string",
    "TIMES": "`x`",
    "IN": "`in`",
    "COLON": "`:`",
    "EQUAL": "`=`",
    "COMMA": "`,`",
    "LPAR": "`(`",
    "RPAR": "`)`",
    "RSQB": "`]`",
    "LBRACE": "`{`",
    "ELSE": "`else`",
    "ARROW": "`->`",
    "NEWLINE": "the end of the line",
}
_TOP_LEVEL = ("use", "let", "block", "network")
_IN_SHAPES = ("TIMES", "COMMA", "NAME")
_FOREIGN = {
    "return": "a network returns its last tensor, or those that `output a, b` names",
    "elif": "write `else if`",
    "import": 'write `use "other.arch"`, or `use` and a shipped spec',
    "def": "write `block name(a, b) { … }`",
}
_FORMS = {
    "use": 'use "other.arch"',
    "let": "let n = 3",
    "block": "block name(width, stride = 1) { … }",
    "network": "network Name(classes = 10) { … }",
    "extern": "extern name(width) = conv(width, 3), params = 100, macs = 200",
    "stage": "stage name: 3 x basic(64)",
    "widen": "widen additive(48) { … }",
    "schedule": "schedule drop = ramp(0.1) { … }",
    "default": "default conv(bias = false)",
    "replace": "replace relu = gelu",
    "shared": "shared name = conv(64, 3) -> relu",
    "require": 'require depth > 2, "message"',
    "input": "input 3x32x32",
    "output": "output a, b",
    "for": "for w in [64, 128] { … }",
    "if": "if condition { … } else { … }",
}


def stray_character(source: Source, position: int) -> Fault:
    character = source.text[position]
    shown = f"`{character}`" if character.isprintable() else f"U+{ord(character):04X}"
    hint = _CHARACTER_HINTS.get(character)
    if (plain := unicodedata.normalize("NFKC", character)) != character and plain.isascii():
        hint = f"write `{plain}`"
    return Fault(f"unexpected character {shown}", hint, Span(source, position, position + 1))


def hidden_break(source: Source) -> Fault | None:
    """For the first character that many editors show as a line break, between two texts.

    It ends no line, so what looks like a statement after it would join a comment or the line.
    """
    if not _HIDDEN.search(source.text):
        return None
    text = _STRINGS.sub(lambda m: m[0] if m[0][0] == "#" else '"' * len(m[0]), source.text)
    for match in _HIDDEN.finditer(text):
        position = match.start()
        before = source.text[source.text.rfind("\n", 0, position) + 1 : position]
        if before.strip():
            return Fault(
                f"U+{ord(match[0][0]):04X} is a line break in many editors, but ends no line",
                "replace it with a line end, or with a space",
                Span(source, position, position + 1),
            )
    return None


def unexpected(span: Span, before: Sequence[Token], found: Token, accepted: Set[str]) -> Fault:
    """`before` holds the tokens of the statement up to the one that the parser refused."""
    what = {
        "NEWLINE": "the end of the line",
        "RBRACE": "the end of the body",
        "$END": "the end of the text",
    }.get(found.type, f"`{found[:40]}`")
    if "BLOCK" in accepted and found in _TOP_LEVEL:
        return Fault(f"`{found}` needs a name", f"the form is `{_FORMS[found]}`", span)
    if "BLOCK" in accepted and found.type == "SHARED":
        hint = "move it into the network or block that is to hold the weights"
        return Fault("`shared` belongs in a body", hint, span)
    if "BLOCK" in accepted:
        expected = listed((f"`{word}`" for word in _TOP_LEVEL), "or")
        hint = did_you_mean(found, _TOP_LEVEL) or "layers go inside `network Name { … }`"
        return Fault(
            f"expected {expected}, found {what}", _slip(span, before, found, accepted) or hint, span
        )
    if "STAGE" in accepted:
        expected = "a statement"
    elif "NUMBER" in accepted:
        expected = "a layer" if before and before[-1] == "->" else "a value"
    else:
        # After a value, a call or a body could always follow; naming them would only distract.
        skipped = {"LPAR", "LBRACE"} if "ARROW" in accepted else {"LPAR"}
        shown = accepted - skipped if "DOT" in accepted else accepted
        words = [word for kind, word in _WORDS.items() if kind in shown]
        expected = listed(words or ["the end of the statement"], "or")
    return Fault(f"expected {expected}, found {what}", _slip(span, before, found, accepted), span)


def _slip(span: Span, before: Sequence[Token], found: Token, accepted: Set[str]) -> str | None:
    first = str(before[0] if before else found)
    if not before and first not in _FOREIGN:
        if found in ("//", "/"):
            return "a comment starts with `#`"
        if found.type in ("USE", "BLOCK", "NETWORK", "EXTERN"):
            return f"`{found}` belongs at the top level of the file; is a `}}` missing above?"
        return None
    text = span.source.text
    if first == "extern" and (
        found == "." or found in ("from", "import") or found.type == "STRING"
    ):
        return "a spec names no Python: supply the class with `--layers my_layers.py`"
    if first in _FOREIGN:
        return _FOREIGN[first]
    if found == "->" and first in ("input", "output"):
        return f"`->` joins layers, and cannot follow an `{first}` line"
    if (first == "input" and len(before) > 1) or (first == "" and found.type in _IN_SHAPES):
        return "a shape is written `3x224x224`, or `[3, size, size]`"
    if found.type == "TIMES" and first != "stage":
        return f"repeats belong to a stage: `{_FORMS['stage']}`"
    if found == "{" and before[-1].type in ("TIMES", "COLON"):
        return "join the layers with `->`, or make them a block"
    if text.startswith(("=>", ">"), span.start) and first not in ("if", "require", "let"):
        return "write `->` between layers"
    if found == "," and "NEWLINE" in accepted and first not in _FORMS:
        return "join layers with `->`"
    if found.startswith("_") and before[-1].type == "NUMBER":
        return "write the number without `_`"
    if found == "=" and len(before) == 1 and first not in _FORMS:
        return f"write `let {first} = …` for a constant, or `{first}: …` for a label"
    if found == "=" and first in ("if", "require"):
        return "compare with `==`"
    if found == ":" and "COMMA" in accepted and "RPAR" in accepted:
        return "name an argument with `=`, as in `stride = 2`"
    if found == "," and "RPAR" in accepted:
        return "a list takes square brackets, as in `[3, 3]`"
    if found.type == "COMPARE" and "COMPARE" not in accepted:
        return "join comparisons with `and`"
    if first == "network" and found == "=":
        return "a variant has its base's arguments and none of its own: `network A = B(k = 1)`"
    if first in _FORMS:
        return f"the form is `{_FORMS[first]}`"
    if len(before) == 1 and (keyword := did_you_mean(first, _FORMS)):
        return keyword
    if found.type == "NAME" and "ARROW" in accepted:
        return "separate arguments with `,`" if "COMMA" in accepted else "join layers with `->`"
    return None
