"""Follows a derivation with formulas for its numbers, through each operation's own rules."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

from archdsl.ir.code import Call, Code, Constant, Symbolic, Text, keyword
from archdsl.ir.derivation import (
    Applied,
    Called,
    Decided,
    Derivation,
    Entry,
    Expression,
    Pinned,
    Scalar,
    Staged,
    Unit,
)
from archdsl.ir.formulas import functions as f
from archdsl.ir.formulas.facts import Facts, Formula
from archdsl.ir.formulas.parts import (
    CallPart,
    Family,
    Form,
    LayerPart,
    Parts,
    StagePart,
    Tensor,
    exact,
    has_value,
    values_of,
)
from archdsl.ir.formulas.recurrence import Recurrence
from archdsl.ir.formulas.translate import COMPARISONS, Translator, index_name
from archdsl.ir.graph import Block
from archdsl.ir.op import Op
from archdsl.ir.terms import (
    APPROXIMATE,
    NAMED,
    OPAQUE,
    Sum,
    Term,
    at_least,
    free_in,
    holds,
    is_whole,
    multiply,
    variable,
)

_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIDES = (".length", ".rows", ".columns")
_LONGEST_TERM = 1500
"""In characters. A size with a longer formula counts as having none."""
_MOST_CONDITIONS = 16
_MOST_LOOPS = 2
"""Inside one another in one block. Each is followed three times."""


class Callees(Protocol):
    """What a walk needs to know of the rest of the network."""

    def form(self, derivation: Derivation) -> Form: ...

    def key(self, unit: Unit) -> Hashable:
        """Equal for units that are the same but for their numbers."""

    def second(self, stage: Staged) -> Unit | None:
        """A stage's second unit, or what that would be if it has only one."""


class Walk:
    def __init__(
        self, block: Block, family: Family, callees: Callees, names: Iterator[int]
    ) -> None:
        assert block.derivation
        self._block, self._derivation, self._callees = block, block.derivation, callees
        self._values = values_of(block.derivation)
        variables = {name: family.variable(name) for name in self._values}
        built_for: dict[str, Term] = {}
        self._terms = Translator(Facts(built_for, names), variables, family.counts, self.tensor)
        shape, axes = self._derivation.shape, list[Term]()
        for axis, name in enumerate(shape.axis_names()):
            term, is_channels = variables[name], axis == shape.channel_dim - 1
            if written := self._derivation.axes:  # A network is built for the input that it states.
                if (given := written[axis]) and not self._derivation.frozen:
                    term = self._whole(self._terms.unnamed(given), "size", 1)
                elif not is_channels:
                    term = shape[axis]
            built_for[f"~{name}"] = term
            axes.append(term if is_channels else variable(f"~{name}", 1))
        self.tensors = {0: Tensor(type(shape), tuple(axes), (1,) * len(shape.sides))}
        self._built_for = built_for
        self._depth = 0
        """How many stages the present entry is in."""
        self._idle: list[Code | None] = []

    @property
    def facts(self) -> Facts:
        return self._terms.facts

    def form(self) -> Form:
        parts = self.run(self._derivation.entries, 1)
        outputs = [self.tensor(self._block.marks[tensor]) for tensor in self._block.outputs]
        facts = self.facts
        if len(facts.conditions) > _MOST_CONDITIONS:
            for condition in facts.conditions:
                facts.pin(condition)
            facts.conditions, facts.found = {}, []
        if self._derivation.frozen:
            facts.pins |= {name for name in self._values if free_in(self._terms.variables[name])}
        for name in sorted(facts.pins):
            facts.assume(has_value(self._terms.variables[name], self._values[name]))
        form = Form(self._block, facts, parts, outputs)
        form.idle, form.measured = self._idle, self._terms.measured
        return form

    def tensor(self, mark: int) -> Tensor:
        if mark not in self.tensors:
            shape, written, stride, _ = self._derivation.entered[-1 - mark]
            axes = []
            for axis, operand in enumerate(written):
                term = self._terms.term(operand)
                if axis != shape.channel_dim - 1:
                    name = f"~input{-mark}.{axis}"
                    if not self._derivation.axes and isinstance(operand, Expression):
                        name = f"~{operand.operands[0]}"
                    self._built_for[name], term = self.facts.built(term), variable(name, 1)
                axes.append(term)
            self.tensors[mark] = Tensor(
                type(shape), tuple(axes), tuple(map(self._terms.term, stride))
            )
        return self.tensors[mark]

    def run(self, entries: Sequence[Entry], mark: int) -> Parts:
        """`mark` is that of the first tensor that the entries give."""
        parts: Parts = {}
        for entry in entries:
            outputs: Sequence[Tensor]
            if type(entry) is Applied:
                layer, outputs = self._layer(entry)
                if not outputs:
                    self._idle.append(layer.function)
                    continue
                parts[mark] = layer
            elif type(entry) is Called:
                parts[mark], outputs = self._call(entry)
            elif type(entry) is Staged:
                parts[mark], last = self._stage(entry, mark)
                outputs = [last]
            else:
                assert isinstance(entry, Decided | Pinned)
                self._decision(entry)
                continue
            for tensor in outputs:
                self.tensors[mark] = self._shortened(
                    tensor, type(entry) is not Applied and not self._depth
                )
                mark += 1
        return parts

    def _decision(self, entry: Decided | Pinned) -> None:
        if self._derivation.frozen:
            return
        if isinstance(entry, Pinned):
            self.facts.pin(self._terms.term(entry.expression))
            return
        flag = (self._terms.unnamed if entry.message else self._terms.term)(entry.condition)
        before = set(self.facts.conditions)
        self.facts.assume(flag if entry.outcome else f.negated(flag), entry.message, found=False)
        self.facts.branches |= self.facts.conditions.keys() - before

    def _shortened(self, tensor: Tensor, name: bool) -> Tensor:
        """With `name`, channels that take more than a product to state get one."""
        kind, axes, stride = tensor
        for term in (*axes, *stride):
            if type(term) is Sum and len(term.key) > _LONGEST_TERM:
                axes, stride = (tuple(map(self._bounded, terms)) for terms in (axes, stride))
                break
        if not name or (place := tensor.channel_axis) == len(axes):  # Ids have no channels.
            return Tensor(kind, axes, stride)
        if not holds(term := axes[place], ~NAMED) and not f.is_short(term):
            axes = (*axes[:place], f.named("channels", term, 1, "size"), *axes[place + 1 :])
        return Tensor(kind, axes, stride)

    def _bounded(self, term: Term) -> Term:
        too_long = isinstance(term, Sum) and len(term.key) > _LONGEST_TERM
        return f.opaque(self.facts.fresh(), [term]) if too_long else term

    def _settled(self, term: Term, value: Scalar) -> Term:
        """The term as a constructor can take it, which is its value if it has no formula."""
        if not isinstance(term, Sum):
            return term
        term = self.facts.built(term)
        if isinstance(term, Sum) and (term.holds & OPAQUE or not term.free):
            self.facts.pin(term)
            return exact(value)
        return term

    def _whole(self, term: Term, name: str, least: int) -> Term:
        return (
            term
            if is_whole(term) and at_least(term, least)
            else f.named(name, term, least, "checked")
        )

    def _option(self, op: Op, name: str, written: Any, value: Any) -> object:
        if type(value) is tuple:
            items = written if type(written) is tuple else (written,)
            if len(items) == 1:
                return (self._option(op, name, items[0], value[0]),) * len(value)
            return tuple([self._option(op, name, *pair) for pair in zip(items, value, strict=True)])
        term = self._settled(self._terms.term(written), value)
        kind = op.kind_of(name)
        if type(value) is int:
            term = self._whole(term, name, kind.bounds["ge"])
        elif type(value) is float and not (op.checks_rates or self._is_approximate(term)):
            limits = [COMPARISONS[_RELATIONS[r]](term, bound) for r, bound in kind.bounds.items()]
            message = f"{name} of {op.name} must be {kind.meaning}"
            self.facts.assume(f.every(limits), message, found=False)
        return Formula(value, term, self.facts) if type(term) is Sum else value

    def _is_approximate(self, term: Term) -> bool:
        given = [self._values.get(name) for name in free_in(term)]
        return holds(term, APPROXIMATE) or float in map(type, given)

    def _layer(self, entry: Applied) -> tuple[LayerPart, list[Tensor]]:
        op, facts = entry.op, self.facts
        tensors = [self.tensor(mark) for mark in entry.inputs]
        if entry.options and not self._derivation.frozen:
            values = vars(op)
            op = op.with_values({n: self._option(op, n, w, values[n]) for n, w in entry.options})
        shapes = [
            type(shape)(
                [_size(size, term, facts) for size, term in zip(shape, tensor.axes, strict=True)]
            )
            for shape, tensor in zip(entry.shapes, tensors, strict=True)
        ]
        facts.in_shape_rule = True
        results = op.outputs(*shapes)
        facts.in_shape_rule = False
        idle = bool(op.is_identity(*shapes))
        texts = op.module(*shapes), op.function(*shapes)
        layer = LayerPart(op, *[code and self._code(code) for code in texts])
        stride = tensors[op.carrier(*shapes)].stride
        if step := tuple(map(_term, op.step(*shapes))):
            stride = tuple(map(multiply, _fitted(stride, len(step)), step))
        outputs = [
            Tensor(type(shape), tuple(map(_term, shape)), _fitted(stride, len(shape.sides)))
            for shape in (() if idle else results)
        ]
        return layer, outputs

    def _code(self, code: Code) -> Code:
        """The text with terms for its formulas."""
        if type(code) is Constant:
            value: Any = code.value
            if type(value) is tuple and Formula in map(type, value):
                items = tuple([self._code(Constant(code.name, item)) for item in value])
                group = Text(f"({', '.join(['{}'] * len(items))}{',' * (len(items) == 1)})", items)
                return keyword(code.name, group) if code.keyword else group
            if type(value) is not Formula:
                return code
            term = self._settled(value.term, value.value)
            if not isinstance(term, Sum):
                return code._replace(value=value.value)
            self.facts.needs |= term.free
            leaf = Symbolic(code.name, term, type(value.value))
            return keyword(code.name, leaf) if code.keyword else leaf
        if type(code) is Call:
            return Call(code.function, tuple([self._code(part) for part in code.arguments]))
        if type(code) is Text and code.parts:
            return Text(code.template, tuple([self._code(part) for part in code.parts]), code.loose)
        return code

    def _call(self, entry: Called) -> tuple[CallPart, list[Tensor]]:
        interface, source = self._callees.form(entry.callee).interface, self.tensor(entry.input)
        family, facts, values = interface.family, self.facts, values_of(entry.callee)
        given = dict(zip(entry.callee.shape.axis_names(), source.axes, strict=True))
        if self._derivation.frozen:
            given |= {name: exact(value) for name, value in entry.callee.values.items()}
        else:
            given |= {name: self._terms.term(operand) for name, operand in entry.arguments}
        arguments, terms = {}, {}
        for name, value in values.items():
            if name not in given:
                terms[name] = arguments[name] = exact(value)
                continue
            terms[f"~{name}"] = term = given[name]
            is_passed_on = name in entry.callee.captured.values() and name not in family.fixed
            if (type(value) is float or holds(term, APPROXIMATE)) and not is_passed_on:
                facts.pin(term)
                term = exact(value)
            if name in family.fixed:
                facts.assume(has_value(term, value), found=False)
            elif name in interface.needs:
                term = self._settled(term, value)
                if isinstance(least := family.domains[name], int) and not is_whole(term):
                    term = f.named(name.lstrip("."), term, least, "checked")
                facts.needs |= free_in(term)
                terms[name] = arguments[name] = term
                if name in _SIDES and not (f.is_short(term) or holds(term, ~NAMED)):
                    sides = [facts.built(given[each]) for each in _SIDES if each in given]
                    word = "side" if sides == [term, term] else name[1:]
                    arguments[name] = f.named(word, term, 1, "size")
            elif name in interface.shows:
                terms[name] = facts.built(term)
        done: dict[Term, Term] = {}
        for tensor in interface.outputs:
            for term in (*tensor.axes, *tensor.stride):
                if term not in done:
                    done[term] = f.substituted(term, terms)
        outputs = []
        for kind, axes, stride in interface.outputs:
            total = source.stride
            if stride:
                total = tuple(
                    map(multiply, _fitted(total, len(stride)), map(done.__getitem__, stride))
                )
            outputs.append(Tensor(kind, tuple([done[term] for term in axes]), total))
        return CallPart(interface, arguments, {}), outputs

    def _unit(self, unit: Unit, start: int, source: Tensor, index: Term) -> tuple[Parts, Tensor]:
        self._terms.forget()
        self._terms.variables[index_name(start)], self.tensors[start] = index, source
        self._depth += 1
        parts = self.run(unit.entries, start + 1)
        self._depth -= 1
        self._terms.forget()
        return parts, self.tensor(unit.result)

    def _stage(self, stage: Staged, start: int) -> tuple[StagePart, Tensor]:
        """Its own mark is also that of the tensor which enters each unit."""
        count, frozen = len(stage.units), self._derivation.frozen
        repeats = count if frozen else self._settled(self._terms.term(stage.repeats), count)
        first, tensor = self._unit(stage.units[0], start, self.tensor(stage.input), 0)
        loops = repeats != 1 and stage.closed and not frozen and self._depth < _MOST_LOOPS
        if loops and (second := self._callees.second(stage)):
            key, distinct = self._callees.key, {id(unit): unit for unit in stage.units[2:]}
            if not distinct or {key(unit) for unit in distinct.values()} == {key(second)}:
                before, whole = self.facts, self._whole(repeats, "repeats", 1)
                if found := self._later(second, start, tensor, whole):
                    self.facts.needs |= free_in(whole)
                    return StagePart([first, found[0]], whole, f"#i{self._depth}"), found[1]
                self._terms.facts = before
        self.facts.pin(repeats)
        units = [first]
        for index, unit in enumerate(stage.units[1:], 1):
            if unit is stage.units[index - 1] and tensor == self.tensors[start]:
                units.append(units[-1])
            else:
                parts, tensor = self._unit(unit, start, tensor, index)
                units.append(parts)
        return StagePart(units), tensor

    def _later(
        self, unit: Unit, start: int, first: Tensor, repeats: Term
    ) -> tuple[Parts, Tensor] | None:
        """Any unit after the first, and the stage's result, if formulas can state them.

        A trial on a tensor of unknown sizes shows what a unit does to each of them.
        """
        counter = f"#i{self._depth}"
        facts, recurrence = self.facts, Recurrence(first, counter)
        self._terms.facts = facts.copy()
        trial = self._unit(unit, start, recurrence.unknown, recurrence.index)[1]
        if not (solution := recurrence.solve(trial, repeats, facts)):
            return None
        self._terms.facts = facts = facts.copy()
        parts = self._unit(unit, start, solution.entering, recurrence.index)[0]
        facts.needs.discard(counter)
        used = facts.pins.union(facts.needs, *map(free_in, facts.conditions))
        if facts.contradicted or not recurrence.variables.isdisjoint(used):
            return None
        return parts, solution.last


def _size(size: int, term: Term, facts: Facts) -> Any:
    return Formula(size, term, facts) if type(term) is Sum else size


def _term(size: Any) -> Term:
    return size.term if type(size) is Formula else size


def _fitted(stride: tuple[Term, ...], sides: int) -> tuple[Term, ...]:
    """As `stride_on`, for terms."""
    if sides in (0, len(stride)):
        return stride
    return stride[:1] * sides if len(set(stride)) == 1 else (1,) * sides
