"""Lays the bodies of a class's instances over each other. What differs is a column or a choice."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from archdsl.analysis.align import GAP, align
from archdsl.importer.structure.forms import NONE, PASS, SHARED, Body, Callee, Form, Value, Wire
from archdsl.importer.structure.shortcuts import LIBRARY
from archdsl.importer.structure.vocabulary import as_word

ACTIVATION = Callee("activation", ("act",), template="{}")
"""Stands for whichever activation an instance has."""


@dataclass(eq=False)
class Column:
    """An option's value in each instance that needs one. `hint` is its layer's attribute name."""

    option: str
    values: dict[int, Value]
    callee: Callee
    hint: str


@dataclass(eq=False)
class Slot:
    """One step of the block, with the form that it is in each instance that has it.

    `source` is the slot that a label stands for, or else the number of the block's input.
    """

    callee: Callee
    forms: dict[int, Form]
    columns: dict[str, list[Column]] = field(default_factory=dict)
    parts: dict[str, list[Item]] = field(default_factory=dict)
    source: Slot | int | None = None
    is_labelled: bool = False

    @property
    def form(self) -> Form:
        return next(iter(self.forms.values()))


@dataclass(eq=False)
class Choice:
    holds: dict[int, bool]
    then: list[Item]
    otherwise: list[Item]


Item: TypeAlias = Slot | Choice


def every(items: list[Item]) -> Iterator[Item]:
    """Each before what it holds."""
    for item in items:
        yield item
        for part in item.parts.values() if isinstance(item, Slot) else (item.then, item.otherwise):
            yield from every(part)


def slots(items: list[Item]) -> list[Slot]:
    return [item for item in every(items) if isinstance(item, Slot)]


def attribute(path: str) -> str:
    """The last part of a module's path that is not a number."""
    return next((part for part in reversed(path.split(".")) if not part.isdigit()), "")


def _is_activation(form: Form) -> bool:
    return form.category == "activation" and "factor" not in form.options


def _kind(form: Form) -> Hashable:
    """Equal for forms that one slot can stand for."""
    if _is_activation(form):
        return ACTIVATION
    texts = [v for name, v in form.options.items() if isinstance(v, str) or name == "place"]
    unit = [inner.callee for inner in form.parts.get("unit", ())]
    return form.callee, *form.parts, *texts, *unit


def skeleton(body: Body, places: dict[Wire, int]) -> Hashable:
    """Equal for bodies that differ only in options. `places` starts with the inputs' numbers."""
    steps = []
    for form in body:
        parts = [skeleton(part, places) for part in form.parts.values()]
        steps.append((_kind(form), places.get(form.target) if form.target else None, *parts))
        places[form.gives] = places.get(form.gives, len(places))
    return tuple(steps)


def overlay(bodies: Mapping[int, Body], inputs: Mapping[int, list[Wire]]) -> list[Item] | None:
    """None if some label would stand for different steps in different instances."""
    items = _overlaid(bodies, frozenset())
    owners: dict[tuple[int, Wire | None], Slot | int] = {
        (k, wire): place for k in bodies for place, wire in enumerate(inputs[k])
    }
    found = slots(items)
    declared = {s for slot in found if slot.callee is SHARED for s in slots(slot.parts["chain"])}
    for slot in found:
        if slot not in declared and not slot.form.target:
            for k, form in slot.forms.items():
                owners.setdefault((k, form.gives), slot)
    for slot in found:
        if slot.form.target:
            slot.source, *others = {owners[k, form.target] for k, form in slot.forms.items()}
            if others:
                return None
            if isinstance(slot.source, Slot):
                slot.source.is_labelled = True
    return items


def _traits(form: Form) -> list[object]:
    """What hints that two forms of one kind have the same job, each as often as it counts."""
    options = form.options
    return [attribute(form.path), *[options.get("kernel") == 1, options.get("groups", 1) == 1] * 3]


def _aligned(bodies: Mapping[int, Body]) -> list[dict[int, Form]]:
    """Rows of forms that correspond. Each distinct sequence is lined up only once."""
    alike: dict[tuple[Hashable, ...], list[int]] = {}
    for k, body in bodies.items():
        alike.setdefault(tuple(map(_kind, body)), []).append(k)
    rows: list[dict[int, Form]] = []
    for kinds, members in sorted(alike.items(), key=lambda item: -len(item[0])):
        rows = _joined(rows, [{k: bodies[k][at] for k in members} for at in range(len(kinds))])
    return [dict(sorted(forms.items())) for forms in rows]


def _joined(old: list[dict[int, Form]], new: list[dict[int, Form]]) -> list[dict[int, Form]]:
    firsts = [[next(iter(row.values())) for row in side] for side in (old, new)]
    left, right = ([(_kind(form), _traits(form)) for form in side] for side in firsts)

    def cost(i: int, j: int) -> int:
        unlike = sum(a != b for a, b in zip(left[i][1], right[j][1], strict=True))
        return unlike if left[i][0] == right[j][0] else 3 * GAP

    rows, waiting = list[dict[int, Form]](), list[dict[int, Form]]()
    for i, j in align(len(old), len(new), lambda i, j: not cost(i, j), cost):
        if i is not None and j is not None and cost(i, j) < GAP:
            rows += [*waiting, old[i] | new[j]]
            waiting = []
        else:  # Between two matches, each side's own rows stay together.
            rows += [] if i is None else [old[i]]
            waiting += [] if j is None else [new[j]]
    return rows + waiting


def _overlaid(bodies: Mapping[int, Body], plain: frozenset[int]) -> list[Item]:
    """The instances in `plain` have no shortcut around this body."""
    row = [_slot(forms) for forms in _aligned(bodies)]
    for slot in row:
        if slot.callee.name == "drop_path":  # A missing one has the rate 0.
            for k in bodies.keys() - plain - slot.forms.keys():
                slot.columns["p"][0].values[k] = 0.0
    row.sort(key=lambda slot: slot.callee is not NONE)
    return _chosen(row, frozenset(bodies))


def _slot(forms: dict[int, Form]) -> Slot:
    first = next(iter(forms.values()))
    slot, hint = Slot(first.callee, forms), attribute(first.path)
    if _is_activation(first) and len({form.callee for form in forms.values()}) > 1:
        return _any_activation(slot, frozenset(forms))
    for name in first.callee.parameters:
        values = {k: form.options[name] for k, form in forms.items() if name in form.options}
        lists = {k: value for k, value in values.items() if type(value) is tuple}
        if name == "shape" and lists == values and len({*map(len, lists.values())}) == 1:
            axes = [
                dict(zip(lists, axis, strict=True)) for axis in zip(*lists.values(), strict=True)
            ]
            slot.columns[name] = [Column("shape", axis, first.callee, hint) for axis in axes]
        elif values:
            slot.columns[name] = [Column(name, values, first.callee, hint)]
    ends = {k: [end.callee for end in form.parts.get("shortcut", ())] for k, form in forms.items()}
    plain = frozenset([k for k, callees in ends.items() if NONE in callees])
    for name in first.parts:
        parts = {k: form.parts[name] for k, form in forms.items()}
        if name == "shortcut":  # The library's are the identity by themselves where they can be.
            named = (part for part in parts.values() if part and part[0].callee in LIBRARY.values())
            usual = next(named, [])
            parts = {k: part or usual for k, part in parts.items()}
        slot.parts[name] = _overlaid(parts, plain)
    return slot


def _any_activation(slot: Slot, instances: frozenset[int]) -> Slot:
    values: dict[int, Value] = {
        k: as_word(slot.forms[k]) if k in slot.forms else PASS for k in sorted(instances)
    }
    slot.callee, slot.columns = ACTIVATION, {"act": [Column("act", values, ACTIVATION, "")]}
    return slot


def _present(slot: Slot) -> frozenset[int]:
    is_rate = slot.callee.name == "drop_path"
    return frozenset(slot.columns["p"][0].values if is_rate else slot.forms)


def _only_in(instances: frozenset[int], row: list[Slot], start: int) -> list[Slot]:
    """The slots from `start` on, as far as no other instance has one."""
    stop = start
    while stop < len(row) and _present(row[stop]) <= instances:
        stop += 1
    return row[start:stop]


def _chosen(row: list[Slot], instances: frozenset[int]) -> list[Item]:
    items: list[Item] = []
    place = 0
    while place < len(row):
        slot, some = row[place], _present(row[place])
        if some == instances:
            items.append(slot)
            place += 1
            continue
        then = _only_in(some, row, place)
        otherwise = _only_in(instances - some, row, place + len(then))
        place += len(then) + len(otherwise)
        if then == [slot] and not otherwise and _is_activation(slot.form):
            items.append(_any_activation(slot, instances))
            continue
        if slot.callee is NONE:
            then, otherwise, some = otherwise, then, instances - some
        holds = {k: k in some for k in sorted(instances)}
        items.append(Choice(holds, _chosen(then, some), _chosen(otherwise, instances - some)))
    return items
