"""A derivation's expressions as terms."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping
from fractions import Fraction

from archdsl.ir.derivation import Expression, Operand
from archdsl.ir.formulas import functions as f
from archdsl.ir.formulas.facts import Facts
from archdsl.ir.formulas.parts import Tensor
from archdsl.ir.terms import (
    APPROXIMATE,
    NAMED,
    Sum,
    Term,
    as_fraction,
    at_least,
    atom_of,
    atoms_in,
    free_in,
    holds,
    multiply,
    variable,
)

COMPARISONS: dict[str, Callable[[Term, Term], Term]] = {
    "==": f.equal,
    "!=": lambda a, b: f.negated(f.equal(a, b)),
    "<": f.less,
    ">": lambda a, b: f.less(b, a),
    "<=": lambda a, b: f.negated(f.less(b, a)),
    ">=": lambda a, b: f.negated(f.less(a, b)),
    "and": f.both,
    "or": f.either,
}
_PLAIN = frozenset({"+", "-", "*", "/", "<", ">", "!=", "round", "ceil", "floor", "min", "max"})


def _apart_from(given: Container[object], operand: Operand) -> Hashable:
    """A function's result, apart from what its parameters were given."""
    if type(operand) is not Expression:
        return operand
    if operand.operator == "parameter" and operand.operands in given:
        return operand.operands[0], None
    return operand.operator, *[_apart_from(given, part) for part in operand.operands]


def index_name(start: int) -> str:
    return f"#i{start}"


class Translator:
    """`variables` has the term for each argument and index, and `tensor` gives a mark's."""

    def __init__(
        self,
        facts: Facts,
        variables: dict[str, Term],
        counts: Mapping[Expression, int],
        tensor: Callable[[int], Tensor],
    ) -> None:
        self.facts, self.variables, self._counts, self._tensor = facts, variables, counts, tensor
        self.measured: set[int] = set()
        self._parameters: dict[tuple[Operand, ...], Term] = {}
        self._known: dict[int, Term] = {}
        self._of_unit: set[int] = set()
        """The known expressions that hold only for the present unit of a stage."""
        self._passing = 0
        self._bodies: dict[Hashable, Term] = {}
        self._names = True
        self._guarded = 0

    def forget(self) -> None:
        """To be called when an index or the tensors of a unit change."""
        for key in self._of_unit:
            self._known.pop(key, None)
        self._of_unit.clear()

    def unnamed(self, operand: Operand) -> Term:
        """The term without `let`s, which may rely on what it is about to check."""
        known, self._known, self._names = self._known, {}, False
        term = self.term(operand)
        self._known, self._names = known, True
        return term

    def term(self, operand: Operand) -> Term:
        if type(operand) is not Expression:
            assert isinstance(operand, int | Fraction), operand
            return int(operand) if type(operand) is bool else operand
        if operand.operator == "argument":
            return self.variables[operand.operands[0]]  # type: ignore[index]
        if (known := self._known.get(id(operand))) is None:
            before = self._passing
            known = self._known[id(operand)] = self._translate(operand)
            if self._passing != before:
                self._of_unit.add(id(operand))
        elif id(operand) in self._of_unit:
            self._passing += 1
        return known

    def _translate(self, expression: Expression) -> Term:
        operator, operands, _ = expression
        self._passing += operator in ("index", "axis", "stride")
        if operator in _PLAIN:
            return self._apply(operator, [self.term(operand) for operand in operands])
        match operator, operands:
            case "index", (int(start),):
                return self.variables[index_name(start)]
            case "place", _:
                return variable(f.PLACE, 1)
            case "approximately", (str(text),):
                return f.approximate(text)
            case "axis", (int(mark), int(axis), _):
                self.measured.add(mark)
                return self._tensor(mark).axes[axis]
            case "fits", (a, b):  # No layer takes its size from these.
                before = set(self.measured)
                flag, self.measured = f.equal(self.term(a), self.term(b)), before
                return flag
            case "stride", (int(mark), int(since), int(side)):
                return self._stride(mark, since, side)
            case "let", (str(name), value):
                term = self.term(value)
                atom = atom_of(term)
                if f.is_flag(term):
                    return term
                if (
                    not self._names
                    or self._parameters
                    or (atom and atom.kind in ("variable", "let"))
                ):
                    return term
                return f.named(name, self.facts.built(term), self._counts.get(expression))
            case "count", (str(name), value):
                term = self.term(value)
                return (
                    term
                    if f.is_short(term) or not self._names
                    else f.named(name, self.facts.built(term), 1, "size")
                )
            case "parameter", (_, value):
                return self._parameters.get(operands) or self.term(value)
            case "call", (str(name), result, *parameters):
                return self._call(name, result, parameters)
            case "item", (Expression(operands=(str(name), rule, count)), index):
                return f.item(name, self._maybe(rule), self.term(count), self.term(index))
            case "==", (flag, bool(value)):
                return self.term(flag) if value else f.negated(self.term(flag))
            case "==", (a, Expression(operator="floor", operands=(b,))) if a == b:
                above, below = as_fraction(self.term(a))
                return f.equal(f.modulo(above, below), 0)
            case "if" | "and" | "or", (first, *others):
                terms = [self.term(first), *map(self._maybe, others)]
            case _:
                terms = [self.term(operand) for operand in operands]
        return self._apply(operator, terms)

    def _maybe(self, operand: Operand) -> Term:
        """A part that is not always worked out, and so must not add conditions."""
        self._guarded += 1
        term = self.term(operand)
        self._guarded -= 1
        return term

    def _apply(self, operator: str, terms: list[Term]) -> Term:
        if operator in COMPARISONS:
            return COMPARISONS[operator](*terms)
        if operator in ("/", "//", "%") and type(terms[1]) is Sum and not at_least(terms[1], 1):
            self._passing += 1
            if not self._guarded:
                self.facts.assume(f.negated(f.equal(terms[1], 0)), found=False)
        if operator in ("+", "-", "*", "/"):
            return f.arithmetic(operator, *terms)
        match operator, terms:
            case "//" | "%", _ if any(holds(term, APPROXIMATE) for term in terms):
                return f.opaque(self.facts.fresh(), terms, whole=False)
            case "//", (a, b):
                return f.floor_divide(a, b)
            case "%", (a, b):
                return f.modulo(a, b)
            case "floor" | "ceil" | "round", (value,):
                return f.rounded(operator, value)
            case "floor" | "ceil" | "round", (value, step):
                whole = f.rounded(operator, f.arithmetic("/", value, step))
                return f.arithmetic("*", whole, step)
            case "min" | "max", _:
                return f.extreme(operator, *terms)
            case "abs", (value,):
                return f.extreme("max", value, multiply(value, -1))
            case "if", _:
                return f.choice(*terms)
            case "sum", (result, *others):
                for term in others:
                    result = f.arithmetic("+", result, term)
                return result
        return f.arithmetic(operator, *terms)

    def _stride(self, mark: int, since: int, side: int) -> Term:
        self.measured.add(mark)
        whole, first = self._tensor(mark).stride, self._tensor(since).stride
        if len(first) != len(whole):
            first = first[:1] * len(whole) if len(set(first)) == 1 else (1,) * len(whole)
        sides = [f.arithmetic("/", *pair) for pair in zip(whole, first, strict=True)] or [1]
        for other in sides[1:] if side < 0 else ():
            self.facts.assume(f.equal(sides[0], other), found=False)
        return sides[side if 0 <= side < len(sides) else 0]  # What never was a map has only one.

    def _call(self, name: str, result: Operand, parameters: list[Operand]) -> Term:
        """A function that rounds or chooses stays a function. Others are written out."""
        given = {p.operands: self.term(p) for p in parameters if isinstance(p, Expression)}
        names = tuple([f"${operands[0]}" for operands in given])
        before = self._parameters, self._known
        self._parameters, self._known = dict(zip(given, map(variable, names), strict=True)), {}
        key = (name, names, _apart_from(given, result))
        if (body := self._bodies.get(key)) is None:
            body = self._maybe(result)
        self._parameters, self._known = before
        simple = all(atom.kind in ("variable", "call") for atom in atoms_in(body))
        if (
            simple
            or not free_in(body) <= set(names)
            or any(holds(t, ~NAMED) for t in (body, *given.values()))
        ):
            return self.term(result)
        self._bodies[key] = body
        return f.applied(name, body, names, *given.values())
