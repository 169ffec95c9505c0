"""Terms as Python expressions that give exactly what the language gives.

Numbers are ints and Fractions. `/` on ints is used only right before a rounding or as a rate's
last step, where the nearest float gives the exact result.
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from archdsl.ir.code import Call, Code, Text
from archdsl.ir.formulas.functions import PLACE, modulo, negated, polarity
from archdsl.ir.terms import (
    APPROXIMATE,
    Atom,
    Number,
    Product,
    Sum,
    Term,
    add,
    as_fraction,
    at_least,
    atom_of,
    atoms_in,
    divide,
    holds,
    is_whole,
    summed,
)

CHOICE, OR, AND, COMPARISON, SUM, PRODUCT, SIGN, POWER, NAME = range(9)
_ROUNDINGS = {"floor": "math.floor", "ceil": "math.ceil", "round": "round_half_up"}
_RELATIONS = {("==", True): "==", ("==", False): "!=", ("<", True): "<", ("<", False): ">="}


class Python(NamedTuple):
    """An expression, and how tightly its outermost operator binds."""

    text: str
    binds: int = NAME

    def within(self, binds: int) -> str:
        return self.text if self.binds >= binds else f"({self.text})"


class Arithmetic:
    """`name_of` gives an atom's identifier, or None for a part that is to be written out.

    `used` collects the global names that the expressions need.
    """

    def __init__(self, name_of: Callable[[Atom], str | None], used: set[str]) -> None:
        self._name_of, self._used = name_of, used

    def _call(self, function: str, *arguments: Python) -> Python:
        self._used.add(function)
        return Python(f"{function}({', '.join([argument.text for argument in arguments])})")

    def exact(self, term: Term) -> Python:
        above, below = as_fraction(term)
        if below == 1:
            return self._sum(above)
        return self._call("Fraction", self._sum(above), self._sum(below))

    def code(self, term: Term) -> Code:
        """As `exact`, in a form that can be broken over lines."""
        atom = atom_of(term)
        if atom and atom.kind in ("min", "max"):
            return Call(atom.kind, tuple([Text(self.exact(each).text) for each in atom.operands]))
        return Text(self.exact(term).text)

    def quotient(self, term: Term, operator: str = "/") -> Python:
        above, below = as_fraction(term)
        if below == 1:
            return self._sum(above)
        left, right = self._sum(above).within(PRODUCT), self._sum(below).within(SIGN)
        return Python(f"{left} {operator} {right}", PRODUCT)

    def whole(self, term: Term, least: int | None) -> Python:
        """An int, which is checked unless it must be one of at least `least`."""
        if is_whole(term) and (least is None or at_least(term, least)):
            return self._sum(term)
        return self._call(
            "whole", self.quotient(term), *[Python(f"least={least or 0}")] * (least != 1)
        )

    def rate(self, term: Term) -> Python:
        """A float, as TorchScript takes no int or Fraction for one."""
        divides_ints = as_fraction(term)[1] != 1 and all(atom.whole for atom in atoms_in(term))
        return self.quotient(term) if divides_ints else self._call("float", self.quotient(term))

    def argument(self, number: Number) -> Python:
        """A number that its reader takes by its decimal text."""
        if (
            type(number) is not int
            and -1e15 < number < 1e15
            and Fraction(str(float(number))) == number
        ):
            return Python(repr(float(number)))
        return self.exact(number)

    def flag(self, term: Term) -> Python:
        if not isinstance(term, Sum):
            return Python(str(bool(term)))
        atom, positive = polarity(term)
        if atom.kind == "or":
            word, binds = ("or", OR) if positive else ("and", AND)
            parts = [self.flag(each if positive else negated(each)) for each in atom.operands]
            texts = [
                part.text if part.binds == binds else part.within(COMPARISON) for part in parts
            ]
            return Python(f" {word} ".join(texts), binds)
        if atom.kind not in ("==", "<"):
            value = self.atom(atom)
            return value if positive else Python(f"not {value.within(COMPARISON)}", COMPARISON)
        relation, (left, right) = _RELATIONS[atom.kind, positive], atom.operands
        inner = atom_of(left)
        if (
            atom.kind == "=="
            and right == 0
            and inner
            and inner.kind == "%"
            and inner.operands[1] == 2
        ):
            odd = add(inner.operands[0], 1)  # `k % 2 == 1` for `(k - 1) % 2 == 0`.
            if atom_of(odd):
                left, right = modulo(odd, 2), 1
        if not isinstance(left, Sum):
            relation, left, right = {"<": ">", ">=": "<="}.get(relation, relation), right, left
        sides = self.exact(left).within(SUM), self.exact(right).within(SUM)
        return Python(f"{sides[0]} {relation} {sides[1]}", COMPARISON)

    def _sum(self, term: Term) -> Python:
        """Of a term without a denominator."""
        if not isinstance(term, Sum):
            return Python(str(term), NAME if term >= 0 else SIGN)
        parts = term.parts
        if len(parts) == 1:
            return self._product(*next(iter(parts.items())))
        if shifted := self._shifted_floor(parts):
            return shifted
        shared = set(next(iter(parts))).intersection(*parts)
        if shared:
            common = summed({tuple(sorted(shared)): 1})
            outside, rest = self._sum(common), self._sum(divide(term, common))
            return Python(f"{outside.within(PRODUCT)} * {rest.within(SIGN)}", PRODUCT)
        text = ""
        for product, factor in sorted(parts.items(), key=lambda part: (part[1] < 0, not part[0])):
            if text:
                size = self._product(product, max(factor, -factor))
                text += f" {'+-'[factor < 0]} {size.within(PRODUCT)}"
            else:
                text = self._product(product, factor).within(PRODUCT)
        return Python(text, SUM)

    def _shifted_floor(self, parts: dict[Product, Number]) -> Python | None:
        """`(k - 1) // 2` in place of its normal form, `(k + 1) // 2 - 1`."""
        atom = (
            atom_of(summed({p: f for p, f in parts.items() if p})) if parts.get(()) == -1 else None
        )
        if atom and atom.kind == "floor" and not holds(inner := atom.operands[0], APPROXIMATE):
            return self.quotient(add(inner, -1), "//")
        return None

    def _product(self, product: Product, factor: Number) -> Python:
        if not product:
            return self._sum(factor)
        ordered = sorted(product, key=lambda factor: factor[0][0] in "#.")  # Indices go last.
        factors = [self.atom(atom) for atom, power in ordered for _ in range(power)]
        if factor not in (1, -1):
            factors.insert(0, self._sum(factor))
        if len(factors) == 1:
            result = factors[0]
        else:
            result = Python(" * ".join([each.within(SIGN) for each in factors]), PRODUCT)
        if factor != -1:
            return result
        return Python(f"-{result.text if len(factors) > 1 else result.within(POWER)}", PRODUCT)

    def atom(self, atom: Atom) -> Python:
        name = self._name_of(atom)
        return Python(name) if name else self.definition(atom)

    def definition(self, atom: Atom) -> Python:
        """The atom written out, whether or not it has a name."""
        kind, operands = atom.kind, atom.operands
        match kind:
            case "floor" if as_fraction(operands[0])[1] != 1 and not holds(
                operands[0], APPROXIMATE
            ):
                return self.quotient(operands[0], "//")
            case "floor" | "ceil" | "round":
                return self._call(_ROUNDINGS[kind], self.quotient(operands[0]))
            case "min" | "max":
                return self._call(kind, *map(self.exact, operands))
            case "call":
                return self._call(
                    self._name_of(function_of(atom)) or "", *map(self.exact, operands)
                )
            case "%":
                return self._binary("%", *map(self.exact, operands))
            case "**":
                base, exponent = map(self.exact, operands)
                return self._binary(
                    "**", base if atom.whole else self._call("Fraction", base), exponent
                )
            case "approximate" if not operands:
                return Python(atom.name, SIGN if atom.name[0] == "-" else NAME)
            case "approximate":
                left, right = map(self.exact, operands)
                if atom.name == "**" and isinstance(operands[1], Fraction):
                    right = Python(repr(float(operands[1])), SIGN if operands[1] < 0 else NAME)
                if isinstance(operands[0], Fraction) and _is_root(operands[1]):
                    left = Python(repr(float(operands[0])), SIGN if operands[0] < 0 else NAME)
                return self._call("approximate", self._binary(atom.name, left, right))
            case "if":
                then, otherwise = (self.exact(term).within(OR) for term in operands[1:])
                return Python(f"{then} if {self.flag(operands[0]).text} else {otherwise}", CHOICE)
            case "item":
                return Python(
                    f"{self.exact(operands[0]).text}[{self.whole(operands[1], None).text}]"
                )
            case "table":
                return Python("[{} {}]".format(*self.table(atom)))
            case "==" | "<" | "or":
                return self.flag(summed({((atom, 1),): 1}))
            case "let" | "checked" | "size" if atom.least is not None:
                is_known = kind == "size" and is_whole(operands[0])
                return self.whole(operands[0], None if is_known else atom.least)
        return self.exact(operands[0])

    def table(self, atom: Atom) -> tuple[str, str]:
        """The item and the clause of its list."""
        rule, count = atom.operands
        place = self._name_of(Atom.of("variable", (), True, name=PLACE, key=PLACE))
        return self.exact(
            rule
        ).text, f"for {place} in range(1, {self.whole(add(count, 1), None).text})"

    def _binary(self, operator: str, left: Python, right: Python) -> Python:
        if operator != "**":
            binds = SUM if operator in "+-" else PRODUCT
            return Python(f"{left.within(binds)} {operator} {right.within(binds + 1)}", binds)
        texts = left.within(NAME), right.within(SIGN)
        simple = all(text.lstrip("-").replace(".", "").replace("_", "").isalnum() for text in texts)
        return Python(("**" if simple else " ** ").join(texts), POWER)


def _is_root(term: Term) -> bool:
    """Whether it is a fractional power, which is a float for all arguments."""
    atom = atom_of(term)
    return bool(atom and atom.name == "**" and isinstance(atom.operands[1], Fraction))


def function_of(call: Atom) -> Atom:
    """The function of a call, as an atom whose operand is its body."""
    function = Atom.of("function", (call.body,), call.whole, name=call.name)
    function.parameters = call.parameters
    return function
