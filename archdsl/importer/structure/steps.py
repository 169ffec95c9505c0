"""The text of one step, or of a chain of them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import chain, zip_longest

from archdsl.importer.structure.forms import IDENTITY, LABEL, STREAMS, USE, Callee
from archdsl.importer.structure.templates import Choice, Column, Item, Slot
from archdsl.importer.structure.vocabulary import spelled
from archdsl.importer.structure.wrapping import Listed, Row, Text, flat

ARROW = " -> "
_LONGEST_TERM = 32
_LONGEST_BARE = 76
"""A longer conditional gets brackets, within which its line may break."""


class Steps:
    """`labels` names the block's inputs by their numbers, and each slot once it has a label."""

    def __init__(self, texts: Mapping[Column | Choice, str], inputs: list[str]) -> None:
        self.texts = texts
        self.labels: dict[Slot | int | None, str] = dict(enumerate(inputs))

    def chain(self, items: list[Item]) -> Text:
        steps = self.steps(items)
        return Row(steps, ARROW) if steps else "identity"

    def steps(self, items: list[Item]) -> list[Text]:
        """A step that only stands for the next one's `identity` takes that place."""
        texts: list[Text] = []
        for before, item in zip([None, *items], items, strict=False):
            if not (isinstance(before, Slot) and isinstance(item, Slot)):
                texts.append(self._step(item, len(items) == 1))
            elif before.callee is LABEL and _names_its_input(item):
                texts[-1] = self._step(item, False, texts[-1])
            elif _is_term(before) and _takes_term(item) and fits(texts[-1], _LONGEST_TERM):
                is_loose = _is_infix(before.callee) and item.callee.template[:3] not in (
                    "max",
                    "min",
                )
                texts[-1] = self._step(
                    item, False, Row(["(", texts[-1], ")"]) if is_loose else texts[-1]
                )
            elif item.callee is not IDENTITY:
                texts.append(self._step(item, False))
        return texts

    def opening(self, slot: Slot, shortcut: str = "") -> Text:
        """What stands before the braces of a step with a body, whose `shortcut` may have a name."""
        chain = slot.parts.get("shortcut")
        given: list[Text] = [Row(["shortcut = ", shortcut or self.chain(chain)])] if chain else []
        return _call(slot.callee.name, given + self._options(slot))

    def _operand(self, items: list[Item]) -> Text:
        """In brackets, unless it binds tighter than any operator."""
        first = items[0] if len(items) == 1 else None
        is_tight = (
            isinstance(first, Slot) and "body" not in first.parts and not _is_infix(first.callee)
        )
        return self.chain(items) if is_tight or not items else Row(["(", self.chain(items), ")"])

    def _step(self, item: Item, alone: bool, running: Text = "identity") -> Text:
        if isinstance(item, Choice):
            test = f"if {self.texts[item]}"
            pieces = [self._operand(item.then), test, Row(["else ", self._operand(item.otherwise)])]
            text = Row(pieces, " ")
            return flat(text) if alone and fits(text, _LONGEST_BARE) else Row(["(", text, ")"])
        callee = item.callee
        if callee is LABEL:
            place = item.form.options.get("place")
            return self.labels[item.source] + f"[{place}]" * (place is not None)
        if callee is USE:
            return self.chain(item.parts["weights"])
        if "body" in item.parts:
            return Row([self.opening(item), " { ", self.chain(item.parts["body"]), " }"])
        if callee is STREAMS:
            return Listed("[", [self.chain(p) if p else running for p in item.parts.values()], "]")
        if callee.template:
            return self._operator(item, running)
        given: list[Text] = []
        labels: list[Text] = []
        for name, part in item.parts.items():
            if name.isdigit() or (callee.op and name in callee.op.operands):
                given.append(self.chain(part) if part else running)
            else:
                labels.append(Row([f"{name} = ", self.chain(part)]))
        return _call(callee.name, given + self._options(item) + labels)

    def _operator(self, slot: Slot, running: Text) -> Text:
        write = self._operand if _is_infix(slot.callee) else self.chain
        operands = [write(part) if part else running for part in slot.parts.values()]
        for (column,) in slot.columns.values():
            text = self.texts[column]
            is_loose = _is_infix(slot.callee) and (" " in text or text[0] == "-")
            operands.append(f"({text})" if is_loose else text)
        template = slot.callee.template.replace("identity", flat(running))
        pieces = zip_longest(template.split("{}"), operands, fillvalue="")
        return Row([*chain.from_iterable(pieces)])

    def _options(self, slot: Slot) -> list[Text]:
        callee, given = slot.callee, list[Text]()
        by_position = True
        texts = {name: self._value(columns) for name, columns in slot.columns.items()}
        for name in callee.parameters:
            text, usual = texts.get(name), texts.get(callee.follows.get(name, ""))
            if name in callee.defaults:
                usual = spelled(callee.defaults[name])
            by_position &= text is not None and name not in callee.follows
            by_position &= name not in callee.defaults and name not in callee.keywords
            if text is not None and text != usual:
                keyword = "" if by_position else f"{name} = "
                is_long = len(text) > 40 and text[0] == "["
                given.append(
                    Listed(f"{keyword}[", [*text[1:-1].split(", ")], "]")
                    if is_long
                    else keyword + text
                )
        return given

    def _value(self, columns: list[Column]) -> str:
        texts = [self.texts[column] for column in columns]
        if len(texts) == 1:
            return texts[0]
        return "x".join(texts) if all(map(str.isdigit, texts)) else f"[{', '.join(texts)}]"


def _is_label(item: Item | None) -> bool:
    return isinstance(item, Slot) and item.callee is LABEL


def _is_term(slot: Slot) -> bool:
    """Whether it is a function of the running tensor alone, as a part of a formula is."""
    is_light = slot.callee.op and slot.callee.op.category in ("arithmetic", "pool", "activation")
    return bool(is_light) and not slot.parts and not {"pattern", "table"} & slot.columns.keys()


def _takes_term(slot: Slot) -> bool:
    return not slot.parts and "identity" in slot.callee.template


def _names_its_input(slot: Slot) -> bool:
    """Whether it is a merge or an operator in which only `identity` is the running tensor."""
    starts = [part[0] for part in slot.parts.values() if part]
    is_apart = all(isinstance(s, Slot) and _is_label(s) for s in starts)
    return is_apart and ("0" in slot.parts or "identity" in slot.callee.template)


def _is_infix(callee: Callee) -> bool:
    return bool(re.search(r" [-+*/]+ ", callee.template))


def _call(name: str, given: list[Text]) -> Text:
    if len(given) == 1 and isinstance(only := given[0], Listed) and only.opening == "[":
        return Listed(f"{name}([", only.items, "])")
    return Listed(f"{name}(", given, ")") if given else name


def fits(text: Text, room: int) -> bool:
    return len(flat(text)) <= room
