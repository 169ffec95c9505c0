"""Turns what differs between a block's instances into as few parameters as will do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from archdsl.importer.structure import formulas
from archdsl.importer.structure.forms import CLASSES, NONE, PASS, STAGE, Value, Wire, Word
from archdsl.importer.structure.formulas import Known, Test, numbers, unequal
from archdsl.importer.structure.templates import Choice, Column, Item, attribute, every, slots
from archdsl.importer.structure.vocabulary import Namer, spelled

_RENAMED = {"index": "place", "number": "amount", "channels": "whole", "activation": "act"}
_MOST_NAMED = 3
_NEUTRAL = {"stride": 1, "groups": 1, "dilation": 1, "index": 0, "drop": 0, "dropout": 0}
_NO_WIDTHS = ("stride", "kernel", "heads", "dilation", "scale")
_SPECIAL = ("stride", "index", "dropout", "classes")
"""Names that a parameter may have, though nothing else may."""


class Instance(NamedTuple):
    """`place` is its number in the source's container, or 0."""

    inputs: list[Wire]
    output: Wire
    place: int


class Parameters:
    """`texts` has the expression of each column and the condition of each choice.

    `values` has each parameter's value in the instances that depend on it.
    """

    def __init__(self, items: list[Item], instances: Mapping[int, Instance], names: Namer) -> None:
        self.texts: dict[Column | Choice, str] = {}
        self.values: dict[str, dict[int, Value]] = {}
        self.defaults: dict[str, Value] = {}
        self.widths: set[str] = set()
        self.lets: list[str] = []
        self._instances, self._names = instances, names
        self._entering = _entering(instances)
        self._widths, self._others = [*self._entering], list[Known]()
        self._tests: list[Test] = []
        self._out = {k: each.output.shape.channels for k, each in instances.items()}
        columns = [c for slot in slots(items) for row in slot.columns.values() for c in row]
        widths = sorted(filter(_is_width, columns), key=self._precedence)
        others = sorted([c for c in columns if not _is_width(c)], key=_reach, reverse=True)
        varying = {tuple(c.values.items()) for c in widths if len(set(c.values.values())) > 2}
        self._is_table = len(varying) > _MOST_NAMED and not any(
            self._share_of_output(column.values) for column in widths if len(column.values) > 1
        )
        """Whether the widths are like the columns of a table, none of them the main one."""
        for column in filter(_is_width, columns) if self._is_table else widths:
            self.texts[column] = self._width(column)
        for column in others:
            self.texts[column] = self._other(column)
        self._prepare_tests(widths)
        for item in every(items):
            if isinstance(item, Choice):
                self.texts[item] = self._condition(item)
        self._name_repeats()
        self._settle_defaults(sum(slot.callee.is_heavy for slot in slots(items)) == 1)

    def order(self) -> tuple[str, ...]:
        """Those without a default come first, and `width` before all."""
        rank = {"width": 0, "kernel": 2, "stride": 2, "index": 4}
        return tuple(
            sorted(
                self.values,
                key=lambda n: (n in self.defaults, rank.get(n, 3 - 2 * (n in self.widths))),
            )
        )

    def _share_of_output(self, values: Mapping[int, Value]) -> int:
        """n if the output has n times these channels in every instance, and otherwise 0."""
        shares = {divmod(self._out[k], value) for k, value in numbers(values).items() if value}
        (share, rest), *others = shares or [(0, 0)]
        return 0 if others or rest else share

    def _precedence(self, column: Column) -> tuple[int, ...]:
        """What the output's width is a multiple of comes first, and then the wider columns."""
        is_main = column.callee.name != "squeeze_excite" and column.option != "groups"
        share = self._share_of_output(column.values) * is_main
        return -len(column.values), -share * (share <= 8), -sum(numbers(column.values).values())

    def _new(self, wanted: str, values: Mapping[int, Value], hint: str = "") -> str:
        if wanted in _SPECIAL and wanted not in self.values and wanted not in self._names.taken:
            self._names.taken.add(name := wanted)
        else:
            is_open = wanted not in self._names or not hint
            name = self._names.take(wanted if is_open else f"{hint}_{wanted}")
        self.values[name] = dict(values)
        return name

    def _width(self, column: Column) -> str:
        values, whole = column.values, numbers(column.values)
        distinct = set(values.values())
        if distinct <= {0, 1}:
            return self._other(column)
        if text := formulas.equal(values, self._widths[::-1]):
            return text
        keeps_width = formulas.equal(self._out, self._entering) is not None
        if whole and (len(self._instances) > 1 or keeps_width):
            is_inner = len(distinct) > 1 or not self._share_of_output(values)
            if is_inner and (text := formulas.scaled(whole, self._widths)):
                return text
        if len(distinct) == 1 and CLASSES not in distinct:
            return spelled(*distinct)
        is_main = bool(self._share_of_output(values)) and "width" not in self.values
        if (
            whole
            and not (is_main or self._is_table)
            and (ratio := formulas.steadier_ratio(whole, self._widths))
        ):
            name = self._new("ratio", ratio.values, column.hint)
            self._others.append(Known(name, ratio.values))
            inner = self._names.take("hidden" if "hidden" not in self._names else "inner")
            self.lets.append(f"let {inner} = {name} * {ratio.text}")
            self._widths.append(Known(inner, values))
            return inner
        wanted = "hidden" if column.option in ("width", "features", "shape") else column.option
        if wanted in ("start", "stop"):
            wanted = "part"
        if column.callee.name == "squeeze_excite":
            wanted = "squeezed"
        elif distinct == {CLASSES}:
            wanted = "classes"
        elif self._is_table:
            wanted = f"{column.hint}_width".lstrip("_")
        elif is_main or (wanted == "hidden" and not self.widths):
            wanted = "width"
        name = self._new(wanted, values, "" if self._is_table else column.hint)
        self.widths.add(name)
        self._widths.append(Known(name, values))
        return name

    def _other(self, column: Column) -> str:
        values, whole, option = column.values, numbers(column.values), column.option
        distinct = set(values.values())
        if len(distinct) == 1:
            strides = [known for known in self._others if known.text == "stride"]
            is_stride = option == "stride" and distinct != {1}
            return (is_stride and formulas.equal(values, strides)) or spelled(*distinct)
        if text := formulas.equal(values, self._others):
            return text
        for known in self._others if _is_rate(column) else ():
            if known.text == "drop" and (text := formulas.share_of(values, known)):
                return text
        explained = [Known(t, c.values) for c, t in self.texts.items() if isinstance(c, Column)]
        if option == "heads" and (text := formulas.equal(values, explained)):
            return text
        for text, base in formulas.covering(whole, self._others):
            if option in ("padding", "shift") and all(base[k] // 2 == n for k, n in whole.items()):
                return f"{text} // 2"
        may_scale = whole and column.callee is not STAGE and option not in _NO_WIDTHS
        if may_scale and (text := formulas.scaled(whole, self._widths)):
            return text
        if odd := self._alternating(whole):
            self.values["index"] = {k: each.place for k, each in self._instances.items()}
            size = self._other(Column(option, odd, column.callee, column.hint))
            return f"{size} * (index % 2)"
        wanted = _RENAMED.get(option, option)
        if option == "p" and column.callee.name in ("dropout", "drop_path"):
            wanted = "drop" if column.callee.name == "drop_path" else "dropout"
        elif option == "count" and column.callee is STAGE:
            wanted = "depth"
        if wanted == "stride" and wanted not in self.values:
            values = dict.fromkeys(self._instances, 1) | values
        name = self._new(wanted, values, column.hint)
        self._others.append(Known(name, values))
        return name

    def _alternating(self, values: dict[int, int]) -> dict[int, Value]:
        """Those of the odd instances of each container, if the even ones have 0."""
        odd: dict[int, Value] = {k: n for k, n in values.items() if self._instances[k].place % 2}
        is_so = not any(n for k, n in values.items() if k not in odd)
        return odd if is_so and len(odd) < len(values) and sum(map(bool, odd.values())) > 1 else {}

    def _prepare_tests(self, widths: list[Column]) -> None:
        ones = Known("1", dict.fromkeys(self._instances, 1))
        for known in self._others:
            if {*map(type, known.values.values())} == {bool}:
                self._tests.append(_flag(known.text, known.values))
            elif known.text in ("stride", "ratio", "dilation", "groups", "scale"):
                self._tests.append(unequal(known, ones))
        strided = [test for test in self._tests if test.text == "stride != 1"]
        distinct = {
            self.texts[column]: Known(self.texts[column], column.values) for column in widths[::-1]
        }
        varying = [known for known in distinct.values() if len(set(known.values.values())) > 1]
        varying = [
            known for known in varying if len(known.values) == len(self._instances)
        ] or varying
        varying.sort(key=lambda known: self._share_of_output(known.values) or 99)
        if varying and (share := self._share_of_output(varying[0].values)) > 1:
            varying.insert(0, Known(f"{share} * {varying[0].text}", self._out))
        changed = [unequal(known, entry) for entry in self._entering[:1] for known in varying[:4]]
        self._tests += changed
        self._tests[:0] = [formulas.either(a, b) for a in strided for b in changed[:1]]

    def _condition(self, choice: Choice) -> str:
        is_gate = [slot.callee.name for slot in slots(choice.then)] == ["squeeze_excite"]
        tests = [test for test in self._tests if not (is_gate and "=" in test.text)]
        if text := formulas.condition(choice.holds, tests):
            return text
        chosen = {k for k, holds in choice.holds.items() if holds}
        for name, values in self.values.items():
            is_own = name in self.widths and values.keys() == chosen and not choice.otherwise
            if is_own and all(values.values()):
                values |= dict.fromkeys(choice.holds.keys() - chosen, 0)
                self.defaults[name] = 0
                self._tests.append(
                    unequal(Known(name, values), Known("0", dict.fromkeys(values, 0)))
                )
                return f"{name} != 0"
        name = self._new(f"has_{_subject(choice)}", choice.holds)
        self._tests.append(_flag(name, choice.holds))
        return name

    def _name_repeats(self) -> None:
        """A long expression gets a `let` if it stands several times, or beside a long step."""
        counts, names = Counter(self.texts.values()), dict[str, str]()
        columns = {user: text for user, text in self.texts.items() if isinstance(user, Column)}
        heads = {text for column, text in columns.items() if column.option == "heads"}
        for user, text in self.texts.items():
            times = counts[text] - 1
            if isinstance(user, Choice):
                times += any(slot.callee.is_heavy for slot in slots(user.then))
                wanted = "reshapes" if " or " in text else "keeps_shape" if " and " in text else ""
            elif text in heads:
                wanted = "heads"
            else:
                wanted = "half" if text.endswith("// 2") else "inner" * _is_width(user)
            if wanted and text not in names and " " in text and times * len(text) > 30:
                names[text] = self._names.take(wanted)
                self.lets.append(f"let {names[text]} = {text}")
        self.texts = {user: names.get(text, text) for user, text in self.texts.items()}

    def _settle_defaults(self, is_row: bool) -> None:
        for name, values in self.values.items():
            tally = Counter([value for value in values.values() if value not in (CLASSES, PASS)])
            usual, times = tally.most_common(1)[0] if tally else (1, 0)
            is_given = (
                name in self.widths or name in ("depth", "heads") or (name == "kernel" and is_row)
            )
            is_needed = len(values) < len(self._instances) or isinstance(usual, bool | Word)
            if name in _NEUTRAL:
                self.defaults[name] = _NEUTRAL[name]
            elif is_needed or (not is_given and 2 * times > len(values)):
                self.defaults.setdefault(name, usual)


def _reach(column: Column) -> tuple[int, float]:
    """A column can explain those with fewer instances, and a rate the lower rates."""
    rates = [v for v in column.values.values() if isinstance(v, float) and _is_rate(column)]
    return len(column.values), sum(rates)


def _is_rate(column: Column) -> bool:
    return column.option == "drop" or (column.callee.name, column.option) == ("drop_path", "p")


def _subject(choice: Choice) -> str:
    """A word for what is there if the choice holds."""
    steps = sorted(slots(choice.then), key=lambda slot: not slot.callee.is_heavy)
    if not steps or any(slot.callee is NONE for slot in slots(choice.otherwise)):
        return "skip"
    path, callee = steps[0].form.path, steps[0].callee
    if path.rpartition(".")[2].isdigit() and not callee.op:
        return callee.name.lower()
    return (attribute(path.partition(".")[0]) or attribute(path) or callee.name).lower()


def _flag(name: str, values: Mapping[int, Value]) -> Test:
    return Test(name, f"not {name}", {k: bool(value) for k, value in values.items()})


def _is_width(column: Column) -> bool:
    if column.option == "shape":
        return bool(numbers(column.values))
    return column.option in column.callee.widths


def _entering(instances: Mapping[int, Instance]) -> list[Known]:
    """The channels of the running tensor, or of each of its streams."""
    found: dict[str, dict[int, Value]] = {}
    for k, (inputs, *_) in instances.items():
        entry = inputs[0]
        named = {f"input[{place}]": wire for place, wire in enumerate(entry.streams)}
        for name, wire in (named or {"input": entry}).items():
            if wire.shape and wire.shape.channel_dim <= len(wire.shape):
                found.setdefault(f"{name}.channels", {})[k] = wire.shape.channels
    return [Known(text, values) for text, values in found.items()]
