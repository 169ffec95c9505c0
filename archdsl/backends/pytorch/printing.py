"""Code trees to text, with lines broken as ruff's formatter would leave them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

from archdsl.ir.code import KEYWORD, Call, Code, Constant, Data, Operand, Symbolic, Text

WIDTH = 88
INDENT = "    "
ENTRY = "{}: {}"
CHOICE, LIST, UNPACKED_LIST = "{} if {} else {}", "[{} {}]", "*[{} {}]"
_LITERALS = {"[": ("[", "]"), "{": ("{", "}")}


def leaves(code: Code) -> Iterator[Symbolic]:
    if type(code) is Symbolic:
        yield code
    elif type(code) is Call or type(code) is Text:
        for part in code[1]:
            if type(part) is not Constant:
                yield from leaves(part)


def functions(code: Code) -> Iterator[str]:
    """The names of all that it calls."""
    if type(code) is Call:
        yield code.function
    if type(code) is Call or type(code) is Text:
        for part in code[1]:
            if type(part) is not Constant:
                yield from functions(part)


def replaced(code: Code, leaf: Callable[[Symbolic | Operand], Code]) -> Code:
    """The tree with its formulas and tensors replaced, from left to right."""
    if isinstance(code, Constant):
        return code
    if isinstance(code, Call):
        return Call(code.function, tuple([replaced(part, leaf) for part in code.arguments]))
    if isinstance(code, Text):
        parts = tuple([replaced(part, leaf) for part in code.parts])
        return Text(code.template, parts, code.loose) if parts else code
    return leaf(code)


def renamed(code: Code, names: Mapping[str, Code]) -> Code:
    """The tree with other code in the place of these names."""
    if isinstance(code, Call):
        return Call(code.function, tuple([renamed(part, names) for part in code.arguments]))
    if isinstance(code, Text) and code.parts:
        return code._replace(parts=tuple([renamed(part, names) for part in code.parts]))
    return names.get(code.template, code) if isinstance(code, Text) else code


def listed(items: Sequence[Code]) -> Code:
    return Text(f"({', '.join(['{}'] * len(items))}{',' * (len(items) == 1)})", tuple(items))


def literal(value: Data) -> str:
    if type(value) is int or type(value) is bool:
        return str(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, str):
        plain = (c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in value)
        return '"' + "".join(plain).replace('"', '\\"') + '"'
    return repr(value).replace("e+", "e")


def _passed(call: Call) -> list[Code]:
    return [
        part
        for part in call.arguments
        if type(part) is not Constant
        or not (
            part.keyword and part.value == part.default and type(part.value) is type(part.default)
        )
    ]


def _brackets(call: Call) -> tuple[str, str]:
    return _LITERALS.get(call.function) or (f"{call.function}(", ")")


def flat(code: Code) -> str:
    """The tree on one line."""
    if isinstance(code, Text):
        if not code.parts:
            return code.template
        if code.template == KEYWORD:
            return f"{flat(code.parts[0])}={flat(code.parts[1])}"
        texts = []
        for part, after in zip(code.parts, code.template.split("{}")[1:], strict=True):
            tight = code.loose or after[:1] in (".", "[")
            needs_brackets = tight and isinstance(part, Text) and part.loose
            texts.append(f"({flat(part)})" if needs_brackets else flat(part))
        return code.template.format(*texts)
    if isinstance(code, Constant):
        return f"{code.name}={literal(code.value)}" if code.keyword else literal(code.value)
    assert isinstance(code, Call), "formulas and tensors are named before printing"
    opening, closing = _brackets(code)
    return opening + ", ".join(map(flat, _passed(code))) + closing


def statement(code: Code, depth: int, before: str = "", after: str = "") -> list[str]:
    """`before`, the tree and `after`. What a formatter might break otherwise is marked."""
    unusual: list[Code] = []
    result = _lines(code, depth, before, after, unusual)
    if unusual:
        result[-1] += "  # fmt: skip"
    return result


def _operands(text: str) -> list[str]:
    """An expression, cut before each of its outermost `or`s, `and`s or else sums."""
    depths = list(accumulate([(c in "([") - (c in ")]") for c in text]))
    for operator in (" or ", " and ", " [+-] "):
        if cuts := [m.start() for m in re.finditer(operator, text) if not depths[m.start()]]:
            return [text[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]
    return [text]


def _lines(code: Code, depth: int, before: str, after: str, unusual: list[Code]) -> list[str]:
    margin = INDENT * depth
    whole = f"{margin}{before}{flat(code)}{after}"
    if len(whole) <= WIDTH:
        return [whole]

    def inner(part: Code, before: str = "", after: str = "") -> list[str]:
        return _lines(part, depth + 1, before, after, unusual)

    if isinstance(code, Text) and code.template in (KEYWORD, ENTRY):
        before += code.template.format(flat(code.parts[0]), "")
        return _lines(code.parts[1], depth, before, after, unusual)
    if isinstance(code, Text) and code.template in (LIST, UNPACKED_LIST):
        inside = [margin + INDENT + " ".join(map(flat, code.parts))]
        if len(inside[0]) > WIDTH:
            inside = [line for part in code.parts for line in inner(part)]
        return [f"{margin}{before}{code.template.partition('{')[0]}", *inside, f"{margin}]{after}"]
    if isinstance(code, Text) and code.template == CHOICE:
        unusual.append(code)
        pairs = zip(code.parts, ("", "if ", "else "), strict=True)
        inside = [line for pair in pairs for line in inner(*pair)]
        return [f"{margin}{before}(", *inside, f"{margin}){after}"]
    is_statement = before in ("if ", "elif ", "return ") or before.endswith(" = ")
    if is_statement and isinstance(code, Text) and len(operands := _operands(flat(code))) > 1:
        inside = [margin + INDENT + " ".join(operands)]
        if len(inside[0]) > WIDTH:
            inside = [margin + INDENT + operand for operand in operands]
        unusual += [code] * (len(operands) < 3 or max(map(len, inside)) > WIDTH)
        return [f"{margin}{before}(", *inside, f"{margin}){after}"]
    if not isinstance(code, Call) or not (parts := _passed(code)):
        unusual += [code] * (not isinstance(code, Constant))
        return [whole]
    opening, closing = _brackets(code)
    inside = [margin + INDENT + ", ".join(map(flat, parts))]
    layers = sum(
        isinstance(p.parts[-1] if isinstance(p, Text) and p.parts else p, Call) or flat(p)[0] == "*"
        for p in parts
    )
    if len(parts) == 1 and code.function not in (*_LITERALS, "__init__"):
        inside = inner(parts[0])
    elif len(inside[0]) > WIDTH or code.function in _LITERALS or layers > 1:
        inside = [line for part in parts for line in inner(part, after=",")]
    return [f"{margin}{before}{opening}", *inside, f"{margin}{closing}{after}"]
