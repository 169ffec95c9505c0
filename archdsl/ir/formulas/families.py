"""Sorts a network's blocks into families, and settles what each variable may be."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from graphlib import CycleError, TopologicalSorter
from itertools import product

from archdsl.ir.derivation import (
    Applied,
    Called,
    Decided,
    Derivation,
    Entry,
    Expression,
    Operand,
    Pinned,
    Scalar,
    Staged,
    Unit,
)
from archdsl.ir.formulas.parts import Domain, Family, values_of
from archdsl.ir.graph import Block, Definition
from archdsl.ir.shapes import Shape

_ROUNDING = frozenset({"floor", "ceil", "round", "//"})
_MOST_TRIALS = 64
_SOME_RATE = Fraction(1, 10)


class Census:
    """Every block with a derivation, and a few more that other arguments would bring about.

    Those are the second unit of a stage that has one, a block with a rate turned on or off, and
    a shortcut in the cases that do not occur.
    """

    def __init__(self, root: Block, complete: bool) -> None:
        self.blocks: dict[Derivation, Block] = {}
        self.seconds: dict[int, Unit] = {}
        """By the identity of the stage."""
        self._keys: dict[Derivation, Hashable] = {}
        self._numbers: dict[Hashable, int] = {}
        self._callees: dict[Derivation, dict[Derivation, None]] = {}
        self._inside: dict[Derivation, set[str]] = {}
        """The names of each block and of all that it calls."""
        self.shortcuts: dict[Derivation, None] = {}
        self._trials = _MOST_TRIALS * complete
        self._visit(root)
        self._add_rates()
        self._add_shortcuts()

    def _visit(self, block: Block) -> None:
        derivation = block.derivation
        assert derivation
        if derivation in self._callees:
            return
        callees = self._callees[derivation] = {}
        groups = [block, *[group for group in derivation.stand_ins if isinstance(group, Block)]]
        for group in groups:
            for node in group.nodes:
                if type(inner := node.target) is not Block:
                    continue
                if inner.derivation is None:
                    groups.append(inner)
                elif inner.derivation not in callees:
                    callees[inner.derivation] = None
                    self._visit(inner)
                    if node.role == "shortcut":
                        self.shortcuts[inner.derivation] = None
        for entry in derivation.entries:
            if type(entry) is Staged and len(entry.units) == 1:
                self._add_second(entry, callees)
        if derivation.like in self._keys:
            self._keys[derivation] = self._keys[derivation.like]
        else:
            flags = tuple([(name, type(v) is bool) for name, v in derivation.values.items()])
            own = flags[: len(flags) - len(derivation.captured)]
            key: Hashable = derivation
            if definition := block.definition:
                recurs = any(block.name in self._inside[callee] for callee in callees)
                key = (definition.family() if recurs else definition.kin(), own)
            self._keys[derivation] = self._numbers.setdefault(key, len(self._numbers))
        self.blocks[derivation] = block
        self._inside[derivation] = {block.name}.union(*[self._inside[each] for each in callees])

    def _again(
        self, definition: Definition, changed: Mapping[str, Scalar], shape: Shape
    ) -> Block | None:
        self._trials -= 1
        return definition.again(changed, shape) if self._trials >= 0 else None

    def _add_second(self, stage: Staged, callees: dict[Derivation, None]) -> None:
        entries = stage.units[0].entries
        if len(entries) != 1 or not isinstance(call := entries[0], Called) or not stage.closed:
            return
        block, changed = self.blocks[call.callee], {"stride": 1} if stage.resets_stride else {}
        decides = any(type(entry) is Decided for entry in call.callee.entries)
        if not (decides or type(stage.repeats) is Expression):
            return
        if not block.definition or not changed.keys() <= call.callee.values.keys():
            return
        second = self._again(block.definition, changed, block.shapes[block.outputs[0]])
        if second and second.derivation:
            self._visit(second)
            callees[second.derivation] = None
            arguments = {**dict(call.arguments), **changed}
            if second.derivation.captured.items() <= call.callee.captured.items():
                call = Called(second.derivation, tuple(arguments.items()), call.input)
                self.seconds[id(stage)] = Unit([call], stage.units[0].result)

    def _add_rates(self) -> None:
        """A block that asks whether a rate is 0, with the other answer, if it keeps its weights."""
        for derivation, block in list(self.blocks.items()):
            if derivation.like or derivation.borrows or not block.definition:
                continue
            for name in _compared_with_zero(derivation.entries):
                if name in derivation.given and 0 <= (rate := derivation.values[name]) < 1:
                    changed = {name: 0 if rate else _SOME_RATE}
                    other = self._again(block.definition, changed, derivation.shape)
                    if other and other.params == block.params:
                        self._visit(other)

    def _add_shortcuts(self) -> None:
        """Each kind of shortcut, widening and not, at a stride of 1 and at another that occurs."""
        cases: dict[Hashable, dict[tuple[bool, bool], Derivation]] = {}
        for shortcut in self.shortcuts:
            values = shortcut.values
            if "channels" in values and "stride" in values and not shortcut.borrows:
                case = values["stride"] == 1, values["channels"] == shortcut.shape.channels
                cases.setdefault(self._keys[shortcut], {}).setdefault(case, shortcut)
        for seen in cases.values():
            first = next(iter(seen.values()))
            likes = {True: first} | {unit: like for (unit, _), like in seen.items()}
            for (unit, like), keeps in product(likes.items(), (True, False)):
                if (unit, keeps) not in seen and (definition := self.blocks[like].definition):
                    stride = 1 if unit else like.values["stride"]
                    changed = {"channels": like.shape.channels * (2 - keeps), "stride": stride}
                    if block := self._again(definition, changed, like.shape):
                        self._visit(block)

    def families(self) -> list[Family]:
        """Each after those that it calls. A block that calls its like is apart from it."""
        try:
            return self._sorted(self._keys)
        except CycleError:
            heights: dict[Derivation, int] = {}
            for derivation in self.blocks:
                heights[derivation] = 1 + max(
                    map(heights.__getitem__, self._callees[derivation]), default=0
                )
            return self._sorted({d: (key, heights[d]) for d, key in self._keys.items()})

    def _sorted(self, keys: dict[Derivation, Hashable]) -> list[Family]:
        by_key: dict[Hashable, Family] = {}
        homes: dict[Derivation, Family] = {}
        below: dict[Family, dict[Family, None]] = {}
        for derivation, block in self.blocks.items():
            if (family := by_key.get(keys[derivation])) is None:
                family = by_key[keys[derivation]] = Family()
            family.blocks.append(block)
            homes[derivation] = family
            below.setdefault(family, {}).update({homes[c]: None for c in self._callees[derivation]})
        return list(TopologicalSorter(below).static_order())


class _Uses:
    """How the arguments of some derivations are used."""

    def __init__(self, home: Callable[[Derivation], Family]) -> None:
        self.built: set[str] = set()
        """They reach a layer or a stage's count."""
        self.least: dict[str, int] = {}
        """For those that reach a whole number without a rounding, 0 if that may leave them 0."""
        self.pinned: set[str] = set()
        self.counts: dict[Expression, int] = {}
        self._home = home
        self._seen: set[tuple[int, int | None]] = set()

    def scan(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if type(entry) is Applied:
                for name, written in entry.options:
                    value, kind = vars(entry.op)[name], entry.op.kind_of(name)
                    least = kind.bounds.get("ge") if type(value) in (int, tuple) else None
                    for operand in written if type(written) is tuple else (written,):
                        self.use(operand, least)  # type: ignore[arg-type]
            elif type(entry) is Called:
                callee = self._home(entry.callee)
                for name, operand in entry.arguments:
                    if name in callee.fixed:
                        self.pinned.update(_bare(operand))
                    elif isinstance(domain := callee.domains.get(name), int):
                        self.use(operand, domain)
                    else:
                        self.use(operand, None)
            elif type(entry) is Staged:
                self.use(entry.repeats, 1)
                for unit in {
                    id(unit): unit for unit in (*entry.units[:2], entry.units[-1])
                }.values():
                    self.scan(unit.entries)
            elif type(entry) is Pinned:
                self.pinned.update(_arguments(entry.expression))
            elif type(entry) is Decided and entry.condition.operator == ("!=", "==")[entry.outcome]:
                left, right = entry.condition.operands
                self.pinned.update(() if type(right) is Expression else _bare(left))

    def use(self, operand: Operand, least: int | None) -> None:
        inner = operand
        while least is not None and type(inner) is Expression and inner.operator == "let":
            self.counts.setdefault(inner, least)
            inner = inner.operands[1]
        self._descend(operand, least)

    def _descend(self, operand: Operand, least: int | None) -> None:
        if type(operand) is not Expression or (id(operand), least) in self._seen:
            return
        self._seen.add((id(operand), least))
        operator, operands, _ = operand
        if operator == "argument":
            self.built.add(name := str(operands[0]))
            if least is not None:
                whole = name.partition("[")[0]  # The items of a list have one domain.
                self.least[whole] = max(least, self.least.get(whole, 0))
        elif operator == "call":
            self._descend(operands[1], least)
        elif operator == "item":
            self._descend(operands[0], least)
        else:
            least = None if operator in _ROUNDING else least and int(operator != "+")
            for place, part in enumerate(operands):
                self._descend(part, None if operator == "if" and not place else least)


def _bare(operand: Operand) -> list[str]:
    is_argument = type(operand) is Expression and operand.operator == "argument"
    return [str(operand.operands[0])] if is_argument else []  # type: ignore[union-attr]


def _compared_with_zero(entries: Sequence[Entry]) -> Iterator[str]:
    for entry in entries:
        if type(entry) is Decided and entry.condition.operator in ("==", "!=", ">"):
            left, right = entry.condition.operands
            yield from _bare(left) if type(right) is int and not right else ()


def _arguments(operand: Operand) -> Iterator[str]:
    if type(operand) is Expression:
        yield from _bare(operand)
        for part in operand.operands:
            yield from _arguments(part)


def settle(
    family: Family, samples: Sequence[Derivation], home: Callable[[Derivation], Family]
) -> None:
    """Fills in the family's variables. `samples` has a derivation for each way through it."""
    uses = _Uses(home)
    for sample in samples:
        uses.counts = {}
        uses.scan(sample.entries)
        if sample is samples[0]:
            family.counts = uses.counts
        else:
            family.counts = {
                let: n for let, n in family.counts.items() if uses.counts.get(let) == n
            }
        for axis in (*sample.axes, *[axis for e in sample.entered for axis in e.axes]):
            uses.use(axis or 0, 1)
    columns: dict[str, set[Scalar]] = {}
    given: set[str] = set()
    for block in family.blocks:
        assert block.derivation
        given.update(block.derivation.given, block.derivation.captured.values())
        for name, value in values_of(block.derivation).items():
            columns.setdefault(name, set()).add(value)
    is_network = bool(samples[0].axes)
    lists: dict[str, set[Scalar]] = {}
    for name, column in columns.items():
        lists.setdefault(name.partition("[")[0], set()).update(column)
    for name, column in columns.items():
        whole, value = name.partition("[")[0], next(iter(column))
        least = 1 if "." in name and ".stride" not in name else uses.least.get(whole)
        domain: Domain = "flag" if type(value) is bool else "real"
        if least is not None and all(type(v) is int and v >= 0 for v in lists[whole]):
            domain = 1 if least and min(lists[whole]) else 0
        family.domains[name] = domain
        unused = name not in (uses.built if is_network else given) and not name.startswith(".")
        if len(column) == 1 and (unused or domain == "flag" or name in uses.pinned):
            family.fixed[name] = value
    fix_whole_lists(family, values_of(samples[0]))


def fix_whole_lists(family: Family, values: dict[str, Scalar]) -> None:
    """A list is an argument with all of its items, or with none."""
    loose = {name.partition("[")[0] for name in values if name not in family.fixed}
    for name in values:
        if "[" in name and name.partition("[")[0] in loose:
            family.fixed.pop(name, None)
