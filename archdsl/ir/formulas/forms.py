"""The form of every block in a network. Instances that take the same way share one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import count, groupby

from archdsl.ir.derivation import Applied, Called, Decided, Derivation, Entry, Scalar, Staged, Unit
from archdsl.ir.formulas import functions as f
from archdsl.ir.formulas.families import Census, fix_whole_lists, settle
from archdsl.ir.formulas.parts import (
    CallPart,
    Family,
    Form,
    Interface,
    LayerPart,
    Parts,
    StagePart,
    Tensor,
    exact,
    values_of,
)
from archdsl.ir.formulas.walk import Walk
from archdsl.ir.graph import Block
from archdsl.ir.prune import prune
from archdsl.ir.terms import free_in


class Forms:
    """Works out a family's forms when one of them is first asked for."""

    def __init__(self, root: Block, complete: bool = True) -> None:
        """Unless `complete`, it keeps to the cases that occur in this network."""
        draft = root.draft or root
        assert draft.derivation
        self._census = Census(draft, complete)
        self._waiting = self._census.families()[::-1]
        self._by_name: dict[str, list[Family]] = {}
        for family in self._waiting:
            self._by_name.setdefault(family.blocks[0].name, []).append(family)
        self._forms: dict[Derivation, Form] = {}
        self._names = count()

    def form(self, derivation: Derivation) -> Form:
        while derivation not in self._forms:
            self._work_out(self._waiting.pop())
        return self._forms[derivation]

    def is_shortcut(self, form: Form) -> bool:
        return any(
            block.derivation in self._census.shortcuts for block in form.interface.family.blocks
        )

    def distinction(self, form: Form) -> list[str]:
        """The layers and blocks that it was given, where others of its name were given others."""
        if not (definition := form.block.definition):
            return []
        alike = [each.blocks[0].definition for each in self._by_name[form.block.name]]
        traits = [other.traits() for other in alike if other]
        return [v for k, v in definition.traits().items() if any(t.get(k) != v for t in traits)]

    def second(self, stage: Staged) -> Unit | None:
        return stage.units[1] if len(stage.units) > 1 else self._census.seconds.get(id(stage))

    def key(self, unit: Unit) -> Hashable:
        keys: list[Hashable] = [unit.result]
        for entry in unit.entries:
            if type(entry) is Applied:
                op, options, inputs, _, outputs = entry
                values = {**vars(op), **dict(options)} if options else vars(op)
                keys.append((type(op), inputs, outputs, *values.values()))
            elif type(entry) is Called:
                keys.append((self._forms[entry.callee].interface, *entry[1:]))
            elif type(entry) is Staged:
                units = {id(unit): unit for unit in entry.units}
                inner = {name: self.key(unit) for name, unit in units.items()}
                keys.append((entry.repeats, entry.input, *[inner[id(u)] for u in entry.units]))
            else:
                keys.append(entry)
        return tuple(keys)

    def _work_out(self, family: Family) -> None:
        ways: dict[Hashable, list[tuple[Block, Derivation]]] = {}
        keys: dict[Hashable, int] = {}
        numbers: dict[Hashable, int] = {}
        for block in family.blocks:
            derivation, key = block.derivation, None
            assert derivation
            if len(family.blocks) > 1:
                calls = [e.callee for e in derivation.entries if type(e) is Called]
                like = (derivation.like or derivation, *[self._forms[c].interface for c in calls])
                if (key := keys.get(like)) is None:
                    entries = self.key(Unit(derivation.entries, derivation.frozen))
                    results = [block.marks[tensor] for tensor in block.outputs]
                    inputs = [(type(e.shape), *e[1:]) for e in derivation.entered]
                    key = keys[like] = numbers.setdefault(
                        (entries, *results, *inputs), len(numbers)
                    )
            ways.setdefault(key, []).append((block, derivation))
        settle(
            family, [way[0][1] for way in ways.values()], lambda d: self._forms[d].interface.family
        )
        while True:
            found = {
                derivation: form
                for way in ways.values()
                for derivation, form in self._follow(family, way)
            }
            forms = list(dict.fromkeys(found.values()))
            if not _fix_more(family, forms):
                break
        _give_interfaces(family, forms, self._ranks(forms))
        self._forms |= found
        sites: dict[Hashable, dict[Form, None]] = {}
        for derivation, form in found.items():
            self._note_calls(form.parts, derivation.entries, (), sites)

    def _ranks(self, forms: list[Form]) -> list[int]:
        """Forms that decide alike but call other interfaces get different ranks.

        No condition tells them apart, so one call must not stand for both.
        """
        kinds: dict[Hashable, dict[Hashable, int]] = {}
        ranks = []
        for form in forms:
            assert form.block.derivation
            decisions = tuple([e for e in form.block.derivation.entries if type(e) is Decided])
            known = kinds.setdefault(decisions, {})
            called = tuple([interface for interface, _ in groupby(_interfaces(form.parts))])
            ranks.append(known.setdefault(called, len(known)))
        return ranks

    def _follow(
        self, family: Family, way: list[tuple[Block, Derivation]]
    ) -> list[tuple[Derivation, Form]]:
        forms: dict[Hashable, list[Form]] = {}
        found, pins = [], list[str]()
        for block, derivation in way:
            values = values_of(derivation)
            alike = forms.setdefault(tuple([values[name] for name in pins]), [])
            form = next((form for form in alike[-8:] if _holds(form, values)), None)
            if form is None:
                form = Walk(block, family, self, self._names).form()
                pins = sorted(form.facts.pins)
                forms.setdefault(tuple([values[name] for name in pins]), []).append(form)
            found.append((derivation, form))
        return found

    def _note_calls(
        self,
        parts: Parts,
        entries: Sequence[Entry],
        path: tuple[int, ...],
        sites: dict[Hashable, dict[Form, None]],
    ) -> None:
        """Calls at one place in the forms of a family share what they know of their callees."""
        calls = [entry for entry in entries if type(entry) is Called or type(entry) is Staged]
        inner = [item for item in parts.items() if type(item[1]) is not LayerPart] if calls else []
        for entry, (mark, part) in zip(calls, inner, strict=True):
            if isinstance(entry, Called) and isinstance(part, CallPart):
                forms = sites.setdefault((part.interface, path, mark), part.forms)
                forms[self._forms[entry.callee]] = None
                if forms is not part.forms:
                    parts[mark] = part._replace(forms=forms)
            elif isinstance(entry, Staged) and isinstance(part, StagePart):
                units = entry.units
                if len(units) == 1 and part.repeats is not None and (second := self.second(entry)):
                    units = [*units, second]
                for place, unit in enumerate(units):
                    if (
                        place < 2
                        or unit is not units[place - 1]
                        or part.unit(place) is not part.unit(place - 1)
                    ):
                        where = (*path, mark, place if part.repeats is None else -1 - bool(place))
                        self._note_calls(part.unit(place), unit.entries, where, sites)


def _interfaces(parts: Parts) -> Iterator[Interface]:
    for part in parts.values():
        if isinstance(part, CallPart):
            yield part.interface
        elif isinstance(part, StagePart):
            for unit in part.units:
                yield from _interfaces(unit)


def _holds(form: Form, values: dict[str, Scalar]) -> bool:
    return all(
        f.substituted(condition, {name: exact(values[name]) for name in free_in(condition)}) == 1
        for condition in form.facts.found
    )


def _fix_more(family: Family, forms: list[Form]) -> bool:
    """Fixes the variables that every form holds to one and the same value."""
    first, *others = [form.facts.constants() for form in forms]
    derivation = forms[0].block.derivation
    assert derivation
    values, before = values_of(derivation), len(family.fixed)
    names = [name for name in first if all(other.get(name) == first[name] for other in others)]
    if derivation.axes:  # One item of a network's list holds the others too.
        lists = {name.partition("[")[0] for name in names}
        names = [name for name in values if name.partition("[")[0] in lists]
    family.fixed |= {name: values[name] for name in names}
    fix_whole_lists(family, values)
    return len(family.fixed) > before


def _give_interfaces(family: Family, forms: list[Form], ranks: list[int]) -> None:
    """The form with the most parts states the outputs, and others join it if they agree."""
    interfaces: dict[Hashable, list[Interface]] = {}
    by_call: dict[Hashable, list[Interface]] = {}
    for form, rank in sorted(zip(forms, ranks, strict=True), key=lambda pair: -len(pair[0].parts)):
        block, derivation = form.block, form.block.derivation
        assert derivation
        captured = [
            (n, None if "." in n else v.expression, v.level) for v, n in derivation.captured.items()
        ]
        reads = [prune(block, (t,), False).inputs for t in block.outputs if len(block.inputs) > 1]
        ports = tuple([tuple(map(block.inputs.index, inputs)) for inputs in reads])
        outputs = tuple([block.outputs.index(tensor) for tensor in block.outputs])
        call = (rank, frozenset(captured), len(block.inputs), len(block.ports.gives), *block.shared)
        alike = interfaces.setdefault((call, ports, outputs), [])
        interface = next((i for i in alike[-8:] if _gives(form, i.outputs)), None)
        if interface is None:
            exported = [
                Tensor(kind, *[tuple([f.expanded(t, False) for t in terms]) for terms in sizes])
                for kind, *sizes in form.outputs
            ]
            interface = Interface(family, exported, by_call.setdefault(call, []))
            alike.append(interface)
            interface.alike.append(interface)
            interface.shows = frozenset[str]().union(
                *[free_in(t) for o in exported for t in (*o.axes, *o.stride)]
            )
        form.interface = interface
        interface.forms.append(form)
        interface.needs |= form.facts.needs.union(*map(free_in, form.facts.conditions))
        interface.needs |= {
            n for n in derivation.values if isinstance(family.domains[n], int) and "." not in n
        }


def _gives(form: Form, outputs: list[Tensor]) -> bool:
    return all(
        (a.kind, len(a.axes), len(a.stride)) == (b.kind, len(b.axes), len(b.stride))
        and all(map(form.facts.prove_equal, (*a.axes, *a.stride), (*b.axes, *b.stride)))
        for a, b in zip(form.outputs, outputs, strict=True)
    )
