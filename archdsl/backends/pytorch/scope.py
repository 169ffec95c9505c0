"""The statements of one `__init__`, with names for its arguments and for recurring formulas."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.arithmetic import Arithmetic, function_of
from archdsl.backends.pytorch.definitions import Definitions
from archdsl.backends.pytorch.names import Names
from archdsl.ir.code import Call, Code, Operand, Symbolic, Text, call, keyword
from archdsl.ir.formulas.functions import ROUNDINGS
from archdsl.ir.formulas.parts import Domain
from archdsl.ir.terms import Atom, Sum, Term, at_least, atom_of, atoms_in

_TIMES_WRITTEN = {"let": 0, "size": 0, "table": 0, "checked": 0, "call": 2}
"""A part of this kind gets a name if it would otherwise be written more often than this."""


class Line(NamedTuple):
    """`before`, the code and `after`, at a depth of 2 or, in a branch, 3."""

    before: str
    code: Code = Text("")
    after: str = ""
    depth: int = 2
    certain: bool = True
    """Whether its formulas are worked out for all arguments."""


def parameter_of(variable: str) -> str:
    """The argument that holds a variable: an item's is its list."""
    return variable.partition("[")[0]


class Scope:
    def __init__(
        self,
        statements: Sequence[Sequence[Line]],
        domains: Mapping[str, Domain],
        file: Definitions,
        names: Names,
        uses: set[str],
    ) -> None:
        self._statements, self._domains, self._names = statements, domains, names
        self._function, self.arithmetic = file.function, Arithmetic(self._name_of, uses)
        self._globals = uses
        self.identifiers: dict[str, str] = {}
        """For each argument and loop variable."""
        self.variables: set[str] = set()
        self.computed: set[str] = set()
        """The arguments that are not whole and take part in arithmetic, which must be exact."""
        self._uses: Counter[Atom] = Counter()
        self._certain: set[Atom] = set()
        self._defined: dict[Atom, str] = {}
        self._pending: list[str] = []
        self._read: set[Atom] = set()
        """The named parts that the present statement has read so far."""
        for statement in statements:
            for line in statement:
                for leaf in printing.leaves(line.code):
                    bare = atom_of(leaf.term)
                    self._survey(leaf.term, line.certain, bool(bare) and leaf.kind is not int)

    def _survey(self, term: Term, certain: bool, as_given: bool) -> None:
        """With `as_given`, a float would do for the term as well as its exact value."""
        for atom in atoms_in(term):
            if atom.kind == "variable":
                self.variables.add(atom.name)
                if not as_given and self._domains.get(atom.name) == "real":
                    self.computed.add(parameter_of(atom.name))
                continue
            if atom.kind == "call":  # Its name is settled before any local takes it.
                self._function(function_of(atom))
            if atom.kind in _TIMES_WRITTEN:
                self._uses[atom] += 1
                if self._uses[atom] > 1 and atom in self._certain:
                    continue
                if certain and not any(name[0] == "#" for name in atom.free):
                    self._certain.add(atom)
            first, *others = atom.operands or [0]
            compares = atom.kind in ("==", "<") or (atom.kind == "%" and as_given)
            if compares and type(first) is int:
                first, others = others[0], [first]
            lenient = compares and type(others[0]) is int and atom_of(first) is not None
            for operand in atom.operands:
                self._survey(operand, certain and atom.kind not in ("if", "or"), lenient)

    def declare(self, parameters: Iterable[str]) -> None:
        for name in parameters:
            wanted = f"in_{name[1:]}" if name[0] == "." else name.partition("'")[0]
            self.identifiers[name] = self._names.take(wanted)

    def _name_of(self, atom: Atom) -> str | None:
        if atom.kind == "variable":
            name = parameter_of(atom.name)
            if name not in self.identifiers:
                self.identifiers[name] = self._names.take(name[1:2])
            return self.identifiers[name] + atom.name[len(name) :]
        if atom.kind == "function":
            return self._function(atom)
        if atom not in self._certain:
            return None
        if atom not in self._defined:
            if self._uses[atom] <= _TIMES_WRITTEN[atom.kind]:
                return None
            self._define(atom)
        self._uses[atom] -= 1
        self._read.add(atom)
        return self._defined[atom]

    def _define(self, atom: Atom) -> None:
        read, inner = set(self._read), atom_of(atom.operands[0])
        is_rounded = inner is not None and inner.kind in ROUNDINGS
        checks = is_rounded and atom.kind in ("let", "checked") and atom.least == 1
        if checks:
            code: Code = Text(self.arithmetic.exact(atom.operands[0]).text)
        elif atom.kind == "table":
            code = Text(printing.LIST, tuple(map(Text, self.arithmetic.table(atom))))
        else:
            code = Text(self.arithmetic.definition(atom).text)
        self._read = read
        wanted = self._wanted(atom)
        spent = [
            other
            for other in self._defined
            if not self._uses[other] and other not in self._read and self._wanted(other) == wanted
        ]
        name = self._defined.pop(spent[0]) if spent else self._names.take(wanted)
        self._defined[atom], before = name, f"{name} = "
        if isinstance(code, Text) and atom.whole and code.template.startswith(f"{name} + "):
            code, before = Text(code.template.removeprefix(f"{name} + ")), f"{name} += "
        self._pending += printing.statement(code, 2, before)
        if checks and not at_least(atom.operands[0], 1):
            self._globals.add("check_sizes")
            self._pending += printing.statement(call("check_sizes", keyword(name, Text(name))), 2)

    def _wanted(self, atom: Atom) -> str:
        if atom.kind == "table":
            return f"{atom.name}s"
        if atom.kind == "call":  # `width24` for a function of 24 times the width.
            first = atom.operands[0]
            (product, factor), *others = (
                first.parts.items() if isinstance(first, Sum) else [((), 0)]
            )
            scales = not others and type(factor) is int and factor > 1 and len(product) == 1
            return (
                f"{product[0][0].name}{factor}"
                if scales and product[0][0].name.isalpha()
                else "size"
            )
        return "channels" if atom.kind == "checked" and atom.name == "width" else atom.name

    def _leaf(self, leaf: Symbolic | Operand) -> Code:
        assert isinstance(leaf, Symbolic)
        term, arithmetic = leaf.term, self.arithmetic
        if leaf.kind is bool:
            return Text(arithmetic.flag(term).text)
        if leaf.kind is int:
            return Text(arithmetic.whole(term, None).text)
        if leaf.kind is Fraction:
            python = arithmetic.exact(term) if isinstance(term, Sum) else arithmetic.argument(term)
            return Text(python.text)
        return Text(arithmetic.rate(term).text)

    def _whole_lists(self, code: Code) -> Code:
        """The code with a list's name in the place of all its items."""
        if isinstance(code, Call):
            return Call(code.function, tuple(map(self._whole_lists, code.arguments)))
        if not isinstance(code, Text) or not code.parts:
            return code
        items = [atom_of(part.term) if isinstance(part, Symbolic) else None for part in code.parts]
        name = parameter_of(items[0] or "")
        every = [variable for variable in self._domains if variable.startswith(f"{name}[")]
        if code == printing.listed(code.parts) and items == every:
            return Text(self.identifiers[name])
        return code._replace(parts=tuple(map(self._whole_lists, code.parts)))

    def lines(self) -> list[str]:
        result = []
        for statement in self._statements:
            self._read.clear()
            own = []
            for before, code, after, depth, _ in statement:
                own += printing.statement(
                    printing.replaced(self._whole_lists(code), self._leaf), depth, before, after
                )
            result += [*self._pending, *own]
            self._pending.clear()
        return result
