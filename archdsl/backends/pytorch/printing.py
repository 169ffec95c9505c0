"""Code trees to text, with lines broken as ruff's formatter would leave them."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Hashable, Iterator, Sequence

from archdsl.ir.code import Call, Code, Constant, Data, Operand, Text

WIDTH = 88
INDENT = "    "
_KEYWORD, _UNPACKED_LOOP = "{}={}", "*[{} {}]"


def keyword(name: str, code: Code) -> Code:
    return Text(_KEYWORD, (Text(name), code))


def unpacked_loop(item: Code, clause: Code) -> Code:
    """`*[item clause]`"""
    return Text(_UNPACKED_LOOP, (item, clause))


def in_place_of(value: Constant, code: Code) -> Code:
    """An expression, passed as the constant would have been."""
    return keyword(value.name, code) if value.keyword else code


def children(code: Code) -> tuple[Code, ...]:
    return (
        code.arguments if isinstance(code, Call) else code.parts if isinstance(code, Text) else ()
    )


def values(code: Code) -> Iterator[Constant]:
    if isinstance(code, Constant):
        yield code
    for child in children(code):
        yield from values(child)


def replaced(code: Code, leaf: Callable[[Constant | Operand], Code]) -> Code:
    """The tree with its leaves replaced, in the order in which `values` gives them."""
    if isinstance(code, Call):
        return Call(code.function, tuple([replaced(part, leaf) for part in code.arguments]))
    if isinstance(code, Text):
        return code._replace(parts=tuple([replaced(part, leaf) for part in code.parts]))
    return leaf(code)


def filled(code: Code, parts: Sequence[Code]) -> Code:
    """The tree with these in place of its constants."""
    remaining = iter(parts)
    return replaced(code, lambda leaf: next(remaining) if isinstance(leaf, Constant) else leaf)


def skeleton(code: Code) -> Hashable:
    """What trees share if they differ only in their constants."""
    if isinstance(code, Constant):
        return (code.name, code.keyword, code.default)
    return (code[0], *map(skeleton, children(code)))


def same(a: object, b: object) -> bool:
    return a == b and type(a) is type(b)


def literal(value: Data) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    return json.dumps(value) if isinstance(value, str) else repr(value).replace("e+", "e")


def _passed(call: Call) -> list[Code]:
    return [
        part
        for part in call.arguments
        if not (isinstance(part, Constant) and part.keyword and same(part.value, part.default))
    ]


def _brackets(call: Call) -> tuple[str, str]:
    return ("[", "]") if call.function == "[" else (f"{call.function}(", ")")


def flat(code: Code) -> str:
    """The tree on one line."""
    if isinstance(code, Constant):
        return f"{code.name}={literal(code.value)}" if code.keyword else literal(code.value)
    if isinstance(code, Call):
        opening, closing = _brackets(code)
        return opening + ", ".join(map(flat, _passed(code))) + closing
    assert isinstance(code, Text), "operands are named before printing"
    if not code.parts:
        return code.template
    texts = []
    for part, after in zip(code.parts, code.template.split("{}")[1:], strict=True):
        tight = code.loose or after[:1] in (".", "[")
        needs_brackets = tight and isinstance(part, Text) and part.loose
        texts.append(f"({flat(part)})" if needs_brackets else flat(part))
    return code.template.format(*texts)


def lines(code: Code, depth: int, before: str = "", after: str = "") -> list[str]:
    """`before`, the tree and `after`, broken at brackets if they do not fit on a line."""
    margin = INDENT * depth
    whole = f"{margin}{before}{flat(code)}{after}"
    if len(whole) <= WIDTH:
        return [whole]
    if isinstance(code, Text) and code.template == _KEYWORD:
        return lines(code.parts[1], depth, f"{before}{flat(code.parts[0])}=", after)
    if isinstance(code, Text) and code.template == _UNPACKED_LOOP:
        inside = [line for part in code.parts for line in lines(part, depth + 1)]
        if len(joined := margin + INDENT + " ".join(map(flat, code.parts))) <= WIDTH:
            inside = [joined]
        return [f"{margin}{before}*[", *inside, f"{margin}]{after}"]
    if not isinstance(code, Call) or not (parts := _passed(code)):
        return [whole]
    opening, closing = _brackets(code)
    inside = [margin + INDENT + ", ".join(map(flat, parts))]
    is_series = (
        code.function == "["
        or sum(not isinstance(p, Constant) and "(" in flat(p) for p in parts) > 1
    )
    if len(parts) == 1 and code.function != "[":
        inside = lines(parts[0], depth + 1)
    elif len(inside[0]) > WIDTH or is_series:
        inside = [line for part in parts for line in lines(part, depth + 1, after=",")]
    return [f"{margin}{before}{opening}", *inside, f"{margin}{closing}{after}"]


def table_lines(name: str, items: tuple[Data, ...], depth: int) -> list[str]:
    """A long tuple, packed; a formatter would give each item a line."""
    margin, text = INDENT * depth, ", ".join(map(literal, items))
    if len(whole := f"{margin}{name} = ({text})") <= WIDTH:
        return [whole]
    rows = textwrap.wrap(text + ",", WIDTH - len(margin + INDENT), break_on_hyphens=False)
    return [
        f"{margin}{name} = (",
        *[margin + INDENT + row for row in rows],
        f"{margin})  # fmt: skip",
    ]
