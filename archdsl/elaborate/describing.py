"""Values as messages show them, and the errors for a value of the wrong kind."""

from __future__ import annotations

from fractions import Fraction
from typing import Literal

from archdsl.diagnostics import Fault
from archdsl.elaborate.values import NUMBERS, Bound, Chain, Poisoned, Shared, Tensor, Value, plain


def describe(value: Value, depth: int = 0) -> str:
    """A value as a message shows it."""
    match value := plain(value):
        case bool():
            return str(value).lower()
        case int():
            return str(value) if abs(value) < 10**20 else f"a {len(str(abs(value)))}-digit number"
        case Fraction() if max(abs(value.numerator), value.denominator) > 10**20:
            return "a fraction of many digits"
        case Fraction():
            exact = 10**6 % value.denominator == 0
            return f"{float(value):.12g}" if exact else f"{value} (about {float(value):.4g})"
        case float():
            return f"approximately {value:.6g}"
        case str():
            return f'"{value[:40]}"'
        case tuple() if depth > 1:
            return "[…]"
        case tuple():
            items = [describe(item, depth + 1) for item in value[:8]] + ["…"] * (len(value) > 8)
            return f"[{', '.join(items)}]"
        case Bound():
            return f"the {value.callee.noun} `{value.callee.name}`"
        case Shared():
            return f"the shared chain `{value.weights.name}`"
        case Tensor():
            return f"the tensor `{value.label or 'input'}`"
    return "a chain" if isinstance(value, Chain) else "a body"


def not_a_step(value: Value) -> Fault:
    hint = "leave out the quotes" if type(value) is str else None
    return Fault(f"a layer, block or label is needed here, but this is {describe(value)}", hint)


def expect(value: Value, kind: Literal["number", "whole", "flag", "list"], what: str) -> Value:
    """The value, if it is of this kind. `what` names its place in the message."""
    types, meaning = _KINDS[kind]
    if type(value) not in types and type(plain(value)) not in types:
        hint = whole_hint(value) if kind == "whole" else None
        if kind == "list" and type(value) is Tensor:
            if not value.owner.shapes[value.number]:  # After an error, it may have been streams.
                raise Poisoned
            hint = "this is one tensor; a list as a step, such as `[identity]`, gives streams"
        if kind == "list" and type(plain(value)) is int:
            hint = f"`range({describe(value)})` counts from 0"
        raise Fault(f"{what} must be {meaning}, but is {describe(value)}", hint)
    return value


def whole_hint(value: Value) -> str | None:
    if type(plain(value)) in (Fraction, float):
        return "choose numbers that divide, or say how to round: `floor`, `ceil` or `round`"
    return None


_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "number": (NUMBERS, "a number"),
    "whole": ((int,), "a whole number"),
    "flag": ((bool,), "`true` or `false`"),
    "list": ((tuple,), "a list"),
}
