"""Lays a body out in lines, and gives them their labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from archdsl.importer.structure.forms import LABEL, LOOP, OUTPUT, RULE, SHARED, STAGE, USE
from archdsl.importer.structure.steps import ARROW, Steps, fits
from archdsl.importer.structure.templates import Choice, Column, Item, Slot, attribute, slots
from archdsl.importer.structure.vocabulary import Namer, spelled
from archdsl.importer.structure.wrapping import WIDTH, Row, Text, flat, wrapped

_NOUNS = {
    "stage": "blocks",
    "streams": "streams",
    "shared": "tied",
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
_WORDY = ("rearrange", "max_pool", "avg_pool")
_MOST_IN_A_STEM = 4


def statements(
    items: list[Item],
    texts: Mapping[Column | Choice, str],
    inputs: list[str],
    names: Namer,
    is_network: bool = False,
) -> list[str]:
    draft = _Lines(Steps(texts, inputs), Namer(names), Counter())
    draft.lines(items, 2, is_network)
    return _Lines(Steps(texts, inputs), Namer(names), draft.wanted).lines(items, 2, is_network)


def _is_heavy(item: Item) -> bool:
    return any(slot.callee.is_heavy or slot.callee is STAGE for slot in slots([item]))


def _is_unit(item: Item) -> bool:
    if isinstance(item, Choice):
        return True
    return item.callee.is_unit or item.callee in (STAGE, RULE) or "body" in item.parts


def _stands_alone(item: Item) -> bool:
    if isinstance(item, Choice):
        inner = slots([item])
        is_long = len(inner) > 1 or any(s.callee.name in _WORDY for s in inner)
        return is_long or _is_heavy(item) or any(s.is_labelled or s.callee is LABEL for s in inner)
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
        is_separable = has_heavy and _category(phrases[-1][-1]) == _category(item) == "conv"
        if has_heavy and starts and not is_separable:
            phrases.append([])
            has_heavy = False
        phrases[-1].append(item)
        has_heavy, heavy_left = has_heavy or _is_heavy(item), heavy_left - _is_heavy(item)
    return phrases


def _names_for(slot: Slot, phrase: list[Item], wanted: str, is_row: bool) -> list[str]:
    """Best first: the source's name for the tensor or for a module that made it, then a noun."""
    steps = [s for s in phrase[::-1] if isinstance(s, Slot) and s.callee not in (LABEL, USE)]
    steps.sort(key=lambda step: not _is_heavy(step))
    names = [attribute(slot.form.gives.name), wanted]
    for step in steps:
        parts = [part for part in step.form.path.split(".") if not part.isdigit()]
        names += [part for part in parts if part[-1:].isdigit()] + parts[::-1]
    noun = _NOUNS.get(slot.callee.name) or _NOUNS.get(slot.form.category, "result")
    if is_row or slot.callee.is_block:
        noun = "layer"
    return [*filter(None, names), noun]


class _Lines:
    """It runs twice, because a label is numbered only if its name is `repeated`."""

    def __init__(self, steps: Steps, names: Namer, repeated: Counter[str]) -> None:
        self.wanted, self._in_loop = Counter[str](), False
        self._steps, self._names, self._repeated = steps, names, repeated

    def lines(self, items: list[Item], indent: int, at_top: bool = False) -> list[str]:
        """`at_top` of the network, every line with weights has a label, as a row of its table."""
        runs, lines = _runs(items, at_top), list[str]()
        ends = _ends(runs) if at_top and indent == 2 else {}
        for place, run in enumerate(runs):
            if _stands_alone(run[-1]):
                lines += self._statement(run[-1], run[:-1], indent, at_top)
                continue
            norms = sum(_category(item) == "norm" for item in run)
            is_short = norms < 2 and fits(self._steps.chain(run), WIDTH - 12 - indent)
            for phrase in [run] if place in ends or (is_short and not at_top) else _phrases(run):
                last, texts = phrase[-1], self._steps.steps(phrase)
                is_row = place in ends or (at_top and any(map(_is_heavy, phrase)))
                label = ""
                if isinstance(last, Slot) and (last.is_labelled or is_row):
                    label = f"{self._label(last, phrase, ends.get(place, ''), is_row)}: "
                *before, final = [texts] if is_row else _split(texts, WIDTH - indent - len(label))
                for some in before:
                    lines += _line(Row(some, ARROW), indent)
                lines += _line(Row([label, Row(final, ARROW)]), indent)
        return lines

    def _label(self, slot: Slot, phrase: list[Item], wanted: str = "", is_row: bool = False) -> str:
        name = next(n for n in _names_for(slot, phrase, wanted, is_row) if not Namer.is_reserved(n))
        if self._in_loop:
            name = name.rstrip("0123456789_") or name
        self.wanted[name] += not self._in_loop  # A loop numbers its labels itself.
        if self._in_loop and (self._repeated[name] or Namer.is_reserved(name)):
            form = slot.form
            shrinks = form.entry and form.entry.stride != form.gives.stride
            name = "down" if shrinks and not _is_unit(slot) else "level"
        elif self._repeated[name] > 1:
            name += "_" * name[-1].isdigit() + str(self.wanted[name])
        self._steps.labels[slot] = self._names.take(name)
        return self._steps.labels[slot]

    def _statement(self, item: Item, lead: list[Item], indent: int, at_top: bool) -> list[str]:
        steps = self._steps
        if isinstance(item, Choice):
            return self._choice(item, indent)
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
        if item.callee in (RULE, LOOP):
            around, self._in_loop = self._in_loop, item.callee is LOOP
            opening = spelled(item.form.options["opening"])
            lines, self._in_loop = self._braced(opening, item.parts["body"], indent, at_top), around
            return lines
        label = f"{self._label(item, [item])}: " if item.is_labelled else ""
        start: list[Text] = [steps.chain(lead), " -> "] if lead else []
        lines, opening_text = [], steps.opening(item)
        if item.parts.get("shortcut") and not fits(
            Row([label, *start, opening_text]), WIDTH - indent - 2
        ):
            name, chain = self._names.take("project"), item.parts["shortcut"]
            shortcut = name
            if isinstance(only := chain[0], Choice) and len(chain) == 1 and not only.otherwise:
                shortcut, chain = f"{name} if {steps.texts[only]} else identity", only.then
            lines = _line(Row([f"let {name} = ", steps.chain(chain)]), indent)
            opening_text = steps.opening(item, shortcut)
        return lines + self._braced(Row([label, *start, opening_text]), item.parts["body"], indent)

    def _choice(self, choice: Choice, indent: int) -> list[str]:
        opening = f"if {self._steps.texts[choice]}"
        if not choice.otherwise:
            return self._braced(opening, choice.then, indent)
        then, otherwise = (self.lines(side, indent + 2) for side in (choice.then, choice.otherwise))
        lines = [f"{opening} {{", *then, "} else {", *otherwise, "}"]
        if len(choice.otherwise) == 1 and otherwise[0].lstrip().startswith("if "):
            return [*lines[: len(then) + 1], f"}} else {otherwise[0].lstrip()}", *otherwise[1:]]
        joined = " " * indent + " ".join(map(str.strip, lines))
        return [joined] if len(lines) == 5 and len(joined) <= WIDTH else lines

    def _braced(
        self, opening: Text, items: list[Item], indent: int, at_top: bool = False
    ) -> list[str]:
        *above, last = _line(opening, indent)
        inner = self.lines(items, indent + 2, at_top)
        if len(inner) == 1 and not at_top and len(last) + len(inner[0].lstrip()) + 5 <= WIDTH:
            return [*above, f"{last} {{ {inner[0].lstrip()} }}"]
        return [*above, f"{last} {{", *inner, " " * indent + "}"]


def _resumes(item: Item) -> bool:
    return isinstance(item, Slot) and item.callee is LABEL


def _runs(items: list[Item], at_top: bool) -> list[list[Item]]:
    """The stretches that could each be one line."""
    runs: list[list[Item]] = []
    is_open = False
    for item in items:
        is_own, joins = _stands_alone(item) or (at_top and _is_unit(item)), is_open
        if joins and _stands_alone(item):
            has_braces = (
                isinstance(item, Slot) and "body" in item.parts and item.callee not in (RULE, LOOP)
            )
            joins = has_braces and len(runs[-1]) == 1 and _resumes(runs[-1][0])
        elif joins and is_own:
            joins = len(runs[-1]) < 3 and not any(map(_is_heavy, runs[-1]))
        if joins and not _resumes(item):
            runs[-1].append(item)
        else:
            runs.append([item])
        is_open = not is_own and not (isinstance(item, Slot) and item.is_labelled)
    return runs


def _ends(runs: list[list[Item]]) -> dict[int, str]:
    """The places of the stem and the head, where short runs stand around the network's units."""
    places = [
        k
        for k, (s, *_) in enumerate(runs)
        if isinstance(s, Choice) or s.callee not in (SHARED, OUTPUT)
    ]
    ends = {places[0]: "stem", places[-1]: "head"} if len(places) > 1 else {}
    return {
        place: name
        for place, name in ends.items()
        if not any(_is_unit(item) or _stands_alone(item) for item in runs[place])
        and 0 < sum(map(_is_heavy, runs[place])) <= _MOST_IN_A_STEM
    }


def _split(texts: list[Text], room: int) -> list[list[Text]]:
    """A long chain as several statements."""
    parts = [texts[:1]]
    for text in texts[1:]:
        is_lead = (
            len(parts[-1]) == 1
            and fits(parts[-1][0], 20)
            and (len(parts) == 1 or not fits(text, room))
        )
        if is_lead or fits(Row([*parts[-1], text], ARROW), room - 2):
            parts[-1].append(text)
        else:
            parts.append([text])
    return parts


def _line(text: Text, indent: int) -> list[str]:
    written = wrapped(text, indent)
    if written.startswith("input["):  # This would declare an input.
        written = "(" + written.replace("]", "])", 1)
    return (" " * indent + written).split("\n")
