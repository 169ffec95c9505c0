"""How operations, values and names are spelled."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import count
from math import isclose

from archdsl.analysis.sameness import RATE_TOLERANCE
from archdsl.backends.pytorch.names import MODULE_ATTRIBUTES
from archdsl.elaborate.built_in import BUILT_IN
from archdsl.elaborate.program import library
from archdsl.files import LIBRARY
from archdsl.importer.structure.forms import Callee, Form, Node, Value, Word
from archdsl.ir.op import Op
from archdsl.ir.ops.patterned import Rearrange
from archdsl.ir.ops.weighted import Conv
from archdsl.ir.ops.windows import Sliding
from archdsl.ir.options import WORDS, draw_of
from archdsl.ir.shapes import Ids, Shape, Tokens
from archdsl.syntax.tokens import RESERVED, STATEMENT_WORDS

_OPERATORS = {
    "plus": "{} + {}",
    "minus": "{} - {}",
    "product": "{} * {}",
    "quotient": "{} / {}",
    "pow": "{} ** {}",
    "maximum": "max({}, {})",
    "minimum": "min({}, {})",
    "plus_number": "identity + {}",
    "minus_number": "identity - {}",
    "number_minus": "{} - identity",
    "over_number": "identity / {}",
    "number_over": "{} / identity",
    "to_power": "identity ** {}",
    "number_to_power": "{} ** identity",
    "at_least": "max(identity, {})",
    "at_most": "min(identity, {})",
    "negative": "(-identity)",
}
_LARGEST_DIVISOR = 2000
_HABITS = ("bias", "eps", "momentum", "init", "approximate", "slope", "affine", "count_padding")
"""The options that an author settles once for a whole network."""


def spelled(value: Value) -> str:
    if isinstance(value, Word):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, tuple):
        return f"[{', '.join(map(spelled, value))}]"
    if not value % 1 and abs(value) < 1e9:
        return str(int(value))
    if (
        len(text := repr(value)) > 12
        and float(near := Fraction(value).limit_denominator(_LARGEST_DIVISOR)) == value
    ):
        return f"{near.numerator} / {near.denominator}"
    return min(format(Decimal(text), "f"), text, key=lambda each: len(each) > 9)


def as_word(step: Node | Form) -> Word:
    """A layer with only options, as a value to pass."""
    changed = [item for item in step.options.items() if item not in step.callee.defaults.items()]
    given = ", ".join(f"{name} = {spelled(value)}" for name, value in changed)
    return Word(step.callee.name + f"({given})" * bool(given))


def spelled_input(shape: Shape) -> str:
    if isinstance(shape, Tokens | Ids):
        return f"{'ids' if isinstance(shape, Ids) else 'tokens'}({', '.join(map(str, shape))})"
    return "x".join(map(str, shape)) if len(shape) > 1 else f"[{shape[0]}]"


@cache
def _taken() -> frozenset[str]:
    words = {*BUILT_IN.names, *library(LIBRARY).names, *RESERVED, *STATEMENT_WORDS}
    words |= {*keyword.kwlist, "l", "O", "I"}  # The generated Python would rename these.
    return frozenset({*words, *MODULE_ATTRIBUTES, "x", "classes", "extern", "index", "channels"})


class Namer:
    """Hands out names that hide none of the language's, and that Python takes as they are."""

    def __init__(self, around: Namer | None = None) -> None:
        self._around, self.taken = _taken() if around is None else around, set[str]()
        self._counts = Counter[str]()

    def __contains__(self, name: object) -> bool:
        return name in self.taken or name in self._around

    @staticmethod
    def is_reserved(name: str) -> bool:
        return name in _taken()

    def take(self, wanted: str) -> str:
        stem = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", wanted)).strip("_")[:60]
        stem = next(name for name in (stem or "part", f"n{stem}", "part") if name.isidentifier())
        name = stem = stem + "_" * (stem in _taken())
        while name in self:
            self._counts[stem] += 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{self._counts[stem] + 1}"
        self.taken.add(name)
        return name


def _value(op: type[Op], name: str, value: Value) -> Value:
    if isinstance(value, str) and (value in WORDS or draw_of(value)):
        return Word(value)
    if isinstance(value, tuple) and len(set(value)) == 1:
        return (
            value[0]
            if op.options[name].kind.per_side or (name == "shape" and len(value) == 1)
            else value
        )
    return value


def options_of(op: Op) -> dict[str, Value]:
    """Each in its shortest spelling."""
    values = op.values
    if isinstance(op, Rearrange):
        sizes = dict(zip(values.pop("names").split(), values.pop("sizes"), strict=True))
        return values | sizes
    if op.name == "drop_path":
        near = float(Fraction(values["p"]).limit_denominator(_LARGEST_DIVISOR))
        values["p"] = (
            near if isclose(near, values["p"], rel_tol=RATE_TOLERANCE / 4) else values["p"]
        )
    elif isinstance(op, Conv) and op.padding != "same_tf":
        if op.zeros() == tuple([side - 1 for side in op.window()]):
            values["padding"] = "same"
        elif not any(op.zeros()):
            values["padding"] = "valid"
    elif isinstance(op, Sliding) and op.moves()[1] == "valid":
        values["padding"] = (0,)
    return {name: _value(type(op), name, value) for name, value in values.items()}


class Vocabulary:
    """The callee of each operation in one spec."""

    def __init__(self) -> None:
        self._callees: dict[object, Callee] = {}

    def callee(self, op: Op) -> Callee:
        kind, parameters = type(op), tuple(options_of(op))
        if (kind, parameters) not in self._callees:
            known = {name: kind.options[name] for name in parameters if name in kind.options}
            self._callees[kind, parameters] = Callee(
                kind.name,
                parameters,
                {n: _value(kind, n, o.default) for n, o in known.items() if o.default is not None},
                {name: option.follows for name, option in known.items() if option.follows},
                kind,
                _OPERATORS.get(kind.name, ""),
                is_heavy=kind.category in ("conv", "linear", "capsule") or kind.name == "embedding",
            )
        return self._callees[kind, parameters]


def ports(op: Op) -> Iterable[str]:
    """The names of a node's inputs, in order."""
    if op.branches:
        return map(str, count())
    return ("", *op.operands, op.optional_operand)


def settle_defaults(nodes: list[Node]) -> list[str]:
    """Makes the usual value of an option its default, and gives the statements that say so."""
    seen: dict[Callee, dict[str, Counter[Value]]] = {}
    for node in nodes:
        for name in _HABITS if node.callee.op else ():
            if name in node.options and name in node.callee.defaults:
                tally = seen.setdefault(node.callee, {}).setdefault(name, Counter())
                tally[node.options[name]] += 1
    lines = []
    for callee, tallies in seen.items():
        usual = {name: tally.most_common(1)[0] for name, tally in tallies.items()}
        changed = {
            name: value
            for name, (value, times) in usual.items()
            if times > 1 + tallies[name][callee.defaults[name]]
        }
        if changed and callee.name not in ("conv_transpose", "parameter"):
            callee.defaults = {**callee.defaults, **changed}
            given = ", ".join(f"{name} = {spelled(value)}" for name, value in changed.items())
            lines.append(f"default {callee.name}({given})")
    return lines
