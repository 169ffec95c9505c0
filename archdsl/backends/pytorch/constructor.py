"""A class's `__init__`: its arguments, its checks and its submodules."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.definitions import Definitions
from archdsl.backends.pytorch.forward import Statement
from archdsl.backends.pytorch.names import MODULE_ATTRIBUTES, Names
from archdsl.backends.pytorch.scope import Line, Scope, parameter_of
from archdsl.backends.pytorch.variants import Cases, Merged, implies, stretches
from archdsl.ir.code import Call, Code, Constant, Operand, Symbolic, Text, call, keyword
from archdsl.ir.derivation import Scalar
from archdsl.ir.formulas import functions as f
from archdsl.ir.formulas.parts import Domain, exact, values_of
from archdsl.ir.terms import Term, atom_of

_KINDS: dict[Domain, type] = {"flag": bool, "real": Fraction, 0: int, 1: int}
_SEQUENCES = ("nn.Sequential", "StreamSequence")


class Parameter(NamedTuple):
    """An argument of a class. It holds one variable or, as a list, several."""

    name: str
    variables: tuple[str, ...]
    kind: type
    default: tuple[Scalar, ...] | None

    @property
    def is_list(self) -> bool:
        return self.variables[0].endswith("]")


def flag(term: Term) -> Code:
    return Symbolic("", term, bool)


def free_attributes(steps: Sequence[Statement], others: Sequence[str] = ()) -> Names:
    taken = [name for step in steps for name in (step.attribute, *dict(step.before))]
    return Names({*MODULE_ATTRIBUTES, *taken, *others})


def with_attributes(
    step: Statement, attributes: Names, stored: dict[Term, str], lines: list[tuple[str, Code]]
) -> Statement:
    """The step with an attribute for each of its formulas. New ones are added to `lines`."""

    def leaf(part: Symbolic | Operand) -> Code:
        if isinstance(part, Operand):
            return part
        if part.term not in stored:
            atom = atom_of(part.term)
            is_argument = atom and atom.kind == "variable" and atom.name.isidentifier()
            stored[part.term] = attributes.take(atom.name if atom and is_argument else part.name)
            lines.append((stored[part.term], part))
        return Text(f"self.{stored[part.term]}")

    code = printing.replaced(step.code, leaf)
    if isinstance(code, Text) and "::{}" in code.template:  # As a formatter spaces a slice.
        pieces = code.template.split("{}")
        gaps = [
            " " * (p.endswith("::") and printing.flat(c).startswith("self"))
            for p, c in zip(pieces, [Text(""), *code.parts[1:]], strict=False)
        ]
        code = code._replace(
            template="".join(f"{p}{g}{{}}" for p, g in zip(pieces, gaps, strict=False)) + pieces[-1]
        )
    return step._replace(code=code)


class Constructor:
    """`statements` are those of `forward`, and `condition` says which arguments the class takes."""

    def __init__(self, merged: Merged, file: Definitions, known: Term = 1) -> None:
        """`known` holds wherever the file builds the class, which need not check it again.

        If the variants are of a group, it takes those of its network's arguments that it uses.
        """
        self._merged, self._cases = merged, Cases([v.conditions for v in merged.variants])
        self._domains = merged.variants[0].form.interface.family.domains
        self.statements: list[Statement] = []
        checks, self.condition = self._checks(known)
        body = [*checks, *self._assignments()]
        codes = [
            *[line.code for lines in body for line in lines],
            *[s.code for s in self.statements],
        ]
        self.uses = {function for code in codes for function in printing.functions(code)}
        """The global names that the class needs."""
        names, first = file.locals(), merged.variants[0]
        self.modules = {weights: names.take(name) for weights, (name, _) in first.shared.items()}
        """The arguments through which it is given shared weights."""
        self.uses.update(["store_once"] * first.hands_on)
        self._scope = Scope(body, self._domains, file, names, self.uses)
        self.parameters = self._parameters(first.block.kind == "network")

    def _checks(self, known: Term) -> tuple[list[list[Line]], Term]:
        first, *others = variants = self._merged.variants
        common = {
            condition: message
            for condition, message in first.conditions.items()
            if all(variant.meets(condition) for variant in others)
        }
        rest = self._cases.test(range(len(variants)), None, common) if others else 1
        checks = []
        for condition, message in (*common.items(), (rest, "")):
            if not implies(known, condition):
                is_branch = condition == rest or condition in first.form.facts.branches
                words = "has other layers unless" if is_branch else "needs"
                reason = Text(f'"{first.block.name} {words} {{}}"', (flag(condition),))
                error = call("ValueError", Constant("", message) if message else reason)
                test = Line("if ", flag(f.negated(condition)), ":", certain=False)
                checks.append([test, Line("raise ", error, depth=3, certain=False)])
        return checks, f.every([*common, rest])

    def _assignments(self) -> list[list[Line]]:
        first = self._merged.variants[0]
        attributes = free_attributes(first.statements, [name for name, _ in first.shared.values()])
        everyone, result = range(len(self._merged.variants)), list[list[Line]]()
        stored: dict[Term, str] = {}
        for stretch in stretches(self._merged.columns):
            present = [place for place in everyone if stretch[0][place]]
            optional = len(present) < len(everyone)
            firsts = _without_plain_skips(stretch, optional)
            modules = [step.attribute for step in firsts if step.attribute]
            switch = attributes.take("has_shortcut") if optional and not modules else ""
            given = f"self.{modules[0]} is not None" if modules else f"self.{switch}"
            assigned: list[tuple[str, Code]] = []
            known = dict(stored) if optional else stored
            for step, column in zip(firsts, stretch, strict=True):
                assigned += step.before
                step = with_attributes(self._fed(step, column), attributes, known, assigned)
                self.statements.append(step._replace(given=given) if optional else step)
                if step.attribute:
                    assigned.append((step.attribute, self._either(column)))
            if not optional:
                result += [_assignment(*pair) for pair in assigned]
                continue
            test = self._cases.test(present, [place for place in everyone if place not in present])
            if switch:
                result.append([Line(f"self.{switch} = ", flag(test))])
                continue
            inside = [
                Line(f"self.{name} = ", code, depth=3, certain=False) for name, code in assigned
            ]
            absent = [Line(f"self.{name} = None", depth=3) for name in modules]
            result.append([Line("if ", flag(test), ":"), *inside, Line("else:"), *absent])
        return result

    def _fed(self, step: Statement, column: Sequence[Statement | None]) -> Statement:
        """The step, with a choice of its input if the variants give it different ones."""
        reads = [each.inputs if each else step.inputs for each in column]
        if len(set(reads)) == 1:
            return step
        late, early = max(reads), min(reads)
        chosen = [place for place, inputs in enumerate(reads) if inputs == late]
        test = self._cases.test(chosen, set(range(len(reads))) - set(chosen))
        source = next((s.node.name for s in reversed(self.statements) if late[0] in s.outputs), "x")
        choice = (Operand(0), Symbolic(f"{step.attribute}_reads_{source}", test, bool), Operand(1))
        code = call(f"self.{step.attribute}", Text(printing.CHOICE, choice))
        return step.on(late + early)._replace(code=code)

    def _either(self, column: Sequence[Statement | None]) -> Code:
        """The builder of a submodule, which may choose among those of the variants."""
        builders = {
            place: step.builder for place, step in enumerate(column) if step and step.builder
        }
        first = next(iter(builders.values()))
        chosen = [place for place, builder in builders.items() if builder == first]
        if len(chosen) == len(builders):
            return first
        test = self._cases.test(chosen, builders.keys() - chosen)
        if test == 1:  # Where their cases overlap, any of them is right.
            return first
        rest = self._either(
            [None if place in chosen else step for place, step in enumerate(column)]
        )
        return Text(printing.CHOICE, (first, flag(test), rest))

    def _parameters(self, is_network: bool) -> list[Parameter]:
        form = self._merged.variants[0].form
        assert form.block.derivation
        values, family = values_of(form.block.derivation), form.interface.family
        held: dict[str, list[str]] = {}
        for name in sorted(values, key=lambda name: (name[0] == ".") == is_network):
            held.setdefault(parameter_of(name), []).append(name)
        defaults = form.block.definition.defaults() if form.block.definition else {}
        defaults = {name: value for name, value in defaults.items() if self._takes(name, value)}
        wanted = {parameter_of(name) for name in self._scope.variables}
        if (
            form.block.kind != "network"
        ):  # Its formulas may have been simplified on the strength of these.
            # What it takes from the place of a shared chain, the owner of that chain checks.
            elsewhere = form.block.derivation.captured.values() if self.modules else ()
            wanted |= {
                parameter_of(n)
                for n in form.interface.needs.difference(elsewhere)
                if "." not in n and self._domains[n] in (0, 1)
            }
        wanted = {name for name in held if name in wanted and held[name][0] not in family.fixed}
        order = sorted([n for n in held if n in wanted], key=lambda name: name in defaults)
        self._scope.declare(sorted(order, key=lambda name: name[0] == "."))
        result = []
        for name in order:
            default = tuple([values[v] for v in held[name]]) if is_network else None
            default = (defaults[name],) if name in defaults and held[name] == [name] else default
            kind = _KINDS[self._domains[held[name][0]]]
            result.append(
                Parameter(self._scope.identifiers[name], tuple(held[name]), kind, default)
            )
        return sorted(result, key=lambda parameter: parameter.default is not None)

    def _takes(self, name: str, value: Scalar) -> bool:
        """Whether the class can be given this value, as far as that one argument tells."""
        domain = self._domains.get(name)
        if domain is None or (domain == "flag") != (type(value) is bool):
            return False
        if isinstance(domain, int) and (type(value) is not int or value < domain):
            return False
        return f.substituted(self.condition, {name: exact(value)}) != 0

    def lines(self) -> list[str]:
        first, margin = self._merged.variants[0], printing.INDENT * 2
        body = self._argument_lines()
        body += [f"{margin}self.{first.shared[w][0]} = {name}" for w, name in self.modules.items()]
        body += [*self._scope.lines(), *[f"{margin}store_once(self)"] * first.hands_on]
        if not body:
            return []
        declared = [Text("self"), *map(self._declaration, self.parameters)]
        if self.modules:
            declared += [Text("*"), *[Text(f"{name}: nn.Module") for name in self.modules.values()]]
        head = printing.statement(Call("__init__", tuple(declared)), 1, "def ", ":")
        return [*head, f"{printing.INDENT * 2}super().__init__()", *body, ""]

    def _declaration(self, parameter: Parameter) -> Code:
        kind = "float" if parameter.kind is Fraction else parameter.kind.__name__
        text = f"{parameter.name}: {f'tuple[{kind}, ...]' if parameter.is_list else kind}"
        if parameter.default is None:
            return Text(text)
        number = self._scope.arithmetic.argument
        items = [
            Text(repr(v) if isinstance(v, bool | float) else number(v).text)
            for v in parameter.default
        ]
        return Text(
            f"{text} = {printing.flat(printing.listed(items) if parameter.is_list else items[0])}"
        )

    def _argument_lines(self) -> list[str]:
        lines = []
        for parameter in self.parameters:
            if parameter.is_list:
                name, count = parameter.name, len(parameter.variables)
                lines.append(f"{printing.INDENT * 2}if len({name}) != {count}:")
                lines += printing.statement(
                    call("ValueError", Constant("", f"{name} must have {count} items")), 3, "raise "
                )
        for least in (1, 0):
            sizes = [
                keyword(p.name, Text(p.name))
                for p in self.parameters
                if self._domains[p.variables[0]] == least
            ]
            if sizes:
                self.uses.add("check_sizes")
                lines += printing.statement(
                    call("check_sizes", *[Text("0")] * (not least), *sizes), 2
                )
        for name, variables, _, _ in self.parameters:
            if parameter_of(variables[0]) in self._scope.computed:
                self.uses.add("Fraction")
                exact = (
                    f"[Fraction(str(item)) for item in {name}]"
                    if variables[0].endswith("]")
                    else f"Fraction(str({name}))"
                )
                lines += printing.statement(Text(exact), 2, f"{name} = ")
        return lines


def _without_plain_skips(
    stretch: Sequence[Sequence[Statement | None]], optional: bool
) -> list[Statement]:
    """The first variant's steps, where a shortcut that is always the identity has no module."""
    firsts, bare = [step for column in stretch if (step := column[0])], []
    for step, column in zip(firsts, stretch, strict=True):
        skips = all(each.is_plain_skip and each.inputs == step.inputs for each in column if each)
        bare.append(step.without_module() if skips else step)
    # Optional steps keep their numbers beside a submodule.
    computes = any(leaf for step in firsts for leaf in printing.leaves(step.code))
    return firsts if optional and computes and not any(s.attribute for s in bare) else bare


def _assignment(attribute: str, code: Code) -> list[Line]:
    """With `if` and `else` where it chooses among submodules, and `for` where it repeats one."""
    if isinstance(code, Call) and code.function in _SEQUENCES and code.arguments:
        *firsts, last = code.arguments
        if isinstance(last, Text) and last.template == printing.UNPACKED_LIST:
            unit, clause = last.parts
            return [
                Line(f"self.{attribute} = ", call(code.function, *firsts)),
                Line("", clause, ":"),
                Line("", call(f"self.{attribute}.append", unit), depth=3),
            ]
    lines: list[Line] = []
    while isinstance(code, Text) and code.template == printing.CHOICE:
        then, test, code = code.parts
        lines.append(Line("elif " if lines else "if ", test, ":", certain=not lines))
        lines.append(Line(f"self.{attribute} = ", then, depth=3, certain=False))
    if not lines:
        return [Line(f"self.{attribute} = ", code)]
    return [*lines, Line("else:"), Line(f"self.{attribute} = ", code, depth=3, certain=False)]
