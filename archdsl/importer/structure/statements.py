"""Lays a body out in lines, and gives them their labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from archdsl.importer.structure.forms import LABEL, OUTPUT, RULE, SHARED, STAGE, STREAMS
from archdsl.importer.structure.steps import Steps, fits
from archdsl.importer.structure.templates import Choice, Column, Item, Slot, attribute, slots
from archdsl.importer.structure.vocabulary import Namer, spelled
from archdsl.importer.structure.wrapping import WIDTH, Row, Text, flat, wrapped

_NOUNS = {
    "add": "total",
    "plus": "total",
    "residual": "total",
    "concat": "joined",
    "dense": "joined",
    "channel_slice": "part",
    "parameter": "table",
    "constant": "table",
    "attend": "attended",
    "mul": "scaled",
    "product": "scaled",
    "conv": "features",
    "linear": "projected",
    "pool": "pooled",
    "norm": "normed",
    "shape": "arranged",
    "activation": "active",
}
"""A label for the result of a layer, or of a category, that has no attribute name."""
_MOST_IN_A_STEM = 4


def statements(
    items: list[Item],
    texts: Mapping[Column | Choice, str],
    inputs: list[str],
    names: Namer,
    home: str | None,
) -> list[str]:
    """`home` is the path of the block's first instance, and None for the network."""
    draft = _Lines(Steps(texts, inputs), Namer(names), home, Counter())
    draft.lines(items, 2, home is None)
    final = _Lines(Steps(texts, inputs), Namer(names), home, draft.wanted)
    return final.lines(items, 2, home is None)


def _is_heavy(item: Item) -> bool:
    return any(slot.callee.is_heavy or slot.callee is STAGE for slot in slots([item]))


def _is_unit(item: Item) -> bool:
    if isinstance(item, Choice):
        return True
    return item.callee.is_unit or item.callee in (STAGE, RULE) or "body" in item.parts


def _stands_alone(item: Item) -> bool:
    if isinstance(item, Choice):
        inner = slots([item])
        return _is_heavy(item) or any(s.is_labelled or s.callee is LABEL for s in inner)
    return item.callee in (STAGE, SHARED, OUTPUT) or "body" in item.parts


def _category(item: Item) -> str:
    return item.form.category if isinstance(item, Slot) else ""


def _phrases(run: list[Item]) -> list[list[Item]]:
    """One for each heavy step, with the light ones after it or, in pre-activation, before it."""
    first = next((item for item in run if _category(item) == "norm" or _is_heavy(item)), run[0])
    phrases: list[list[Item]] = [[]]
    has_heavy, heavy_left = False, sum(map(_is_heavy, run))
    for item in run:
        starts = _is_heavy(item) or (
            _category(first) == _category(item) == "norm" and heavy_left > 0
        )
        if has_heavy and starts:
            phrases.append([])
            has_heavy = False
        phrases[-1].append(item)
        has_heavy, heavy_left = has_heavy or _is_heavy(item), heavy_left - _is_heavy(item)
    return phrases


class _Lines:
    """It runs twice, because a label is numbered only if its name is `repeated`."""

    def __init__(
        self, steps: Steps, names: Namer, home: str | None, repeated: Counter[str]
    ) -> None:
        self.wanted = Counter[str]()
        self._steps, self._names, self._home, self._repeated = steps, names, home, repeated

    def lines(self, items: list[Item], indent: int, at_top: bool = False) -> list[str]:
        """At the top of the network, every line with weights has a label."""
        lines: list[str] = []
        run: list[Item] = []
        units = [place for place, item in enumerate(items) if _is_unit(item)] or [0, len(items)]
        whole = self._home is None and at_top and indent == 2

        def flush(stop: int) -> None:
            end = (
                "stem"
                if stop <= units[0] and not lines
                else "head"
                if stop - len(run) > units[-1] and stop == len(items)
                else ""
            )
            lines.extend(self._run(run, indent, at_top, end if whole else ""))
            run.clear()

        for place, item in enumerate(items):
            is_own = at_top and _is_unit(item)
            if _stands_alone(item):
                lead = run[:] if len(run) == 1 and _takes_lead(run[0], item) else []
                del run[: len(lead)]
                flush(place)
                lines += self._statement(item, lead, indent, at_top)
                continue
            if (isinstance(item, Slot) and item.callee is LABEL) or (is_own and not _resumes(run)):
                flush(place)
            run.append(item)
            if is_own or (isinstance(item, Slot) and item.is_labelled):
                flush(place + 1)
        flush(len(items))
        return lines

    def _run(self, run: list[Item], indent: int, at_top: bool, end: str) -> list[str]:
        if not run:
            return []
        phrases = _phrases(run)
        if at_top:
            is_one = bool(end) and len(phrases) <= _MOST_IN_A_STEM
            end *= is_one
        else:
            norms = sum(_category(item) == "norm" for item in run)
            is_one = norms < 2 and fits(self._steps.chain(run), WIDTH - 12 - indent)
        lines = []
        for phrase in [run] if is_one else phrases:
            last, text = phrase[-1], self._steps.chain(phrase)
            is_named = at_top and (bool(end) or any(map(_is_heavy, phrase)))
            if isinstance(last, Slot) and (last.is_labelled or is_named):
                text = Row([f"{self._label(last, phrase, end)}: ", text])
            lines += _line(text, indent)
        return lines

    def _label(self, slot: Slot, phrase: list[Item], wanted: str = "") -> str:
        steps = [
            item for item in phrase[::-1] if isinstance(item, Slot) and item.callee is not LABEL
        ]
        steps.sort(key=lambda step: not _is_heavy(step))
        skipped = self._home.count(".") + 1 if self._home else 0
        paths = [".".join(step.form.path.split(".")[skipped:]) for step in steps]
        found = [attribute(slot.form.gives.name), wanted, *map(attribute, paths)]
        noun = _NOUNS.get(slot.callee.name) or _NOUNS.get(slot.form.category, "result")
        if slot.callee is STAGE or slot.callee.is_block:
            noun = "blocks" if slot.callee is STAGE else "unit"
        elif slot.callee in (STREAMS, SHARED):
            noun = "streams" if slot.callee is STREAMS else "tied"
        name = next((name for name in found if name and not Namer.is_reserved(name)), noun)
        self.wanted[name] += 1
        if self._repeated[name] > 1:
            name += "_" * name[-1].isdigit() + str(self.wanted[name])
        self._steps.labels[slot] = self._names.take(name)
        return self._steps.labels[slot]

    def _statement(self, item: Item, lead: list[Item], indent: int, at_top: bool) -> list[str]:
        steps = self._steps
        if isinstance(item, Choice):
            lines = self._braced(f"if {steps.texts[item]}", item.then, indent)
            if not item.otherwise:
                return lines
            others = self._braced("else", item.otherwise, indent)
            joined = f"{lines[-1]} {others[0].lstrip()}"
            return [
                *lines[:-1],
                *([joined] if len(joined) <= WIDTH else [lines[-1], others[0]]),
                *others[1:],
            ]
        if item.callee is OUTPUT:
            return _line(
                f"output {', '.join(flat(steps.chain(p)) for p in item.parts.values())}", indent
            )
        if item.callee is SHARED:
            opening = f"shared {self._label(item, [])} = "
            return _line(Row([opening, steps.chain(item.parts["chain"])]), indent)
        if item.callee is STAGE:
            count = steps.texts[item.columns["count"][0]]
            opening = f"stage {self._label(item, [item])}: {count} x "
            return _line(Row([opening, steps.chain(item.parts["unit"])]), indent)
        if item.callee is RULE:
            return self._braced(
                spelled(item.form.options["rule"]), item.parts["body"], indent, at_top
            )
        label = f"{self._label(item, [item])}: " if item.is_labelled else ""
        start: list[Text] = [steps.chain(lead), " -> "] if lead else []
        return self._braced(Row([label, *start, steps.opening(item)]), item.parts["body"], indent)

    def _braced(
        self, opening: Text, items: list[Item], indent: int, at_top: bool = False
    ) -> list[str]:
        *above, last = _line(opening, indent)
        inner = self.lines(items, indent + 2, at_top)
        if len(inner) == 1 and not at_top and len(last) + len(inner[0].lstrip()) + 5 <= WIDTH:
            return [*above, f"{last} {{ {inner[0].lstrip()} }}"]
        return [*above, f"{last} {{", *inner, " " * indent + "}"]


def _resumes(run: list[Item]) -> bool:
    """Whether it only says what the next step runs on."""
    return len(run) == 1 and isinstance(run[0], Slot) and run[0].callee in (LABEL, STREAMS)


def _takes_lead(before: Item, item: Item) -> bool:
    is_plain = isinstance(item, Slot) and "body" in item.parts and item.callee is not RULE
    return is_plain and isinstance(before, Slot) and before.callee is LABEL


def _line(text: Text, indent: int) -> list[str]:
    written = wrapped(text, indent)
    if written.startswith("input["):  # This would declare an input.
        written = "identity -> " + written
    return (" " * indent + written).split("\n")
