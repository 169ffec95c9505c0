"""Sorts the blocks of a network into families by name, and each family into its wirings.

Instances that differ only in their numbers share one panel, where the numbers are written in
terms of the block's arguments.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import count, groupby

from archdsl.backends.figure import captions
from archdsl.backends.figure.captions import CHANNELS, Number
from archdsl.backends.figure.diagram import Cell, Diagram, Panel, Row
from archdsl.backends.figure.flow import Flow, Step, inner_steps, is_straight
from archdsl.backends.figure.formulas import Instances
from archdsl.backends.figure.gather import gather, layer_row
from archdsl.backends.figure.marks import clipped
from archdsl.backends.figure.units import Series, Unit, Units, main_layers
from archdsl.diagnostics import listed
from archdsl.ir.graph import Block
from archdsl.ir.op import Op
from archdsl.ir.shapes import show
from archdsl.ir.terms import Term
from archdsl.ir.wiring import Part, Wirings

_MOST_PLACES = 4


class _Wiring:
    """`places` holds, for each stage or label that uses it, which of the blocks there do."""

    def __init__(self) -> None:
        self.tag = ""
        self.units: list[Unit] = []
        self.places: dict[str, str] = {}

    @cached_property
    def choices(self) -> list[int]:
        """The steps at which its units have different activations."""
        return [
            i
            for i, step in enumerate(self.units[0].flow)
            if step.is_minor and len({type(unit.flow[i].target) for unit in self.units}) > 1
        ]


class Catalog:
    """Everything that a backbone leaves closed, at any depth."""

    def __init__(self, backbone: Flow, units: Units) -> None:
        self._units = units
        self._families: dict[str, dict[Hashable, _Wiring]] = {}
        self._wirings: dict[Unit, _Wiring] = {}
        self._keys = Wirings()
        self._collect(backbone, "")
        wirings = (wiring for family in self._families.values() for wiring in family.values())
        for number, wiring in enumerate(wirings):
            wiring.tag = _letters(number)

    def _collect(self, flow: Flow, parent: str) -> None:
        for step in inner_steps(flow):
            if isinstance(step.target, Op) or _is_written_out(run := self._units.run(step)):
                continue
            found = [self._wiring(unit) for unit in run.units]
            for wiring in dict.fromkeys(found):
                uses = found.count(wiring)
                share = "some"
                if uses == len(found):
                    share = "all"
                elif (uses, found[0] is wiring) in ((1, True), (len(found) - 1, False)):
                    share = "first" if found[0] is wiring else "rest"
                place = clipped(parent or step.owner or step.path)
                known = wiring.places.setdefault(place, share)
                wiring.places[place] = "all" if "all" in (known, share) else share

    def _wiring(self, unit: Unit) -> _Wiring:
        if unit not in self._wirings:
            family = self._families.setdefault(unit.name, {})
            key = self._keys.of((), map(self._part, unit.flow, count()), ())
            wiring = self._wirings[unit] = family.setdefault(key, _Wiring())
            wiring.units.append(unit)
            self._collect(unit.flow, unit.name)
        return self._wirings[unit]

    def _part(self, step: Step, place: int) -> Part:
        kind = (self._kind(step), *[link.style for link in step.inputs])
        return Part(kind, [link.step for link in step.inputs], (place,))

    def _kind(self, step: Step) -> Hashable:
        target = step.target
        if target is None:
            return None
        if isinstance(target, Op):
            kind = target.category if target.category == "activation" else target.name
            return kind, captions.is_depthwise(step)
        run = self._units.run(step)
        if _is_written_out(run):
            return tuple(_written_out(run))
        return run.units[0].name, len(run.units)

    def rows(self, steps: Sequence[Step], instances: Instances | None = None) -> list[Row]:
        """For one step of the backbone, or for the same step of each instance of a block."""
        if isinstance(steps[0].target, Op):
            return [layer_row(steps, text=captions.caption(steps, instances))]
        runs = [self._units.run(step) for step in steps]
        if _is_written_out(runs[0]):
            return _written_out(runs[0])
        arguments = self._units.varying(runs[0].units[0].name)
        rows = {self._units.row(run): None for run in runs}
        tags = dict.fromkeys(self._wirings[unit].tag for run in runs for unit in run.units)
        row = next(iter(rows))._replace(tags=tuple(tags))
        if instances and len(rows) > 1:
            notes = _passed(steps, [run.units for run in runs], arguments, instances)
            row = row._replace(notes=tuple(notes), widths=())
        else:
            row = row._replace(notes=(*row.notes, *self._choices(runs)))
        return [row]

    def _choices(self, runs: Sequence[Series]) -> list[str]:
        """The activations that these runs have where their panel offers several."""
        units = dict.fromkeys(unit for run in runs for unit in run.units)
        steps = [unit.flow[i] for unit in units for i in self._wirings[unit].choices]
        return list(dict.fromkeys(captions.caption([step]) for step in steps))

    def panels(self) -> list[Panel]:
        families = [list(family.values()) for family in self._families.values()]
        return [self._panel(wiring, family) for family in families for wiring in family]

    def _panel(self, wiring: _Wiring, family: list[_Wiring]) -> Panel:
        units = wiring.units
        numbers = _numbers(units, self._units.varying(units[0].name))
        symbols = {name: symbol for name, (symbol, _) in numbers.items()} | {".channels": CHANNELS}
        instances = Instances(self._units.formulas, [unit.block for unit in units], symbols)
        flow = units[0].flow

        def rows(i: int) -> list[Row]:
            return _named(flow, i, self.rows([unit.flow[i] for unit in units], instances))

        diagram = gather(flow, rows, tails=False)
        usage = _usage(wiring, family) if len(family) > 1 else ""
        if usage and units[0].name in wiring.places:  # In a recursion, the place says nothing.
            ends = [f"{n} = {captions.spread(v)}" for n, v in numbers.values()]
            usage = ", ".join(ends) or usage
        return Panel(
            wiring.tag, clipped(units[0].name), usage, _with_ends(diagram, units, instances)
        )


def _named(flow: Flow, index: int, rows: list[Row]) -> list[Row]:
    """Puts a label before its linear layer if that is all it has, as for a query and its key."""
    step = flow[index]
    is_linear = isinstance(step.target, Op) and step.target.category == "linear"
    if not (is_linear and step.owner and sum(other.owner == step.owner for other in flow) == 1):
        return rows
    (cell,) = rows[0].cells
    return [Row((cell._replace(text=f"{clipped(step.owner)}: {cell.text}"),))]


def _is_written_out(run: Series) -> bool:
    """Whether a stage is simple enough to show its layers in place of a panel."""
    first = run.units[0]
    if not (run.stage or run.folded) or not all(
        is_straight(unit.flow)
        and len(unit.flow) == len(first.flow)
        and all(isinstance(step.target, Op) for step in inner_steps(unit.flow))
        for unit in dict.fromkeys(run.units)
    ):
        return False
    return main_layers(first.flow) <= 1 and 0 < len(inner_steps(first.flow)) <= 4


def _written_out(run: Series) -> list[Row]:
    cells = {
        unit: tuple([layer_row([step]).cells[0] for step in inner_steps(unit.flow)])
        for unit in dict.fromkeys(run.units)
    }
    rows = [Row(row, len(list(same))) for row, same in groupby(cells[unit] for unit in run.units)]
    if len(rows) > 3:
        hidden = sum(row.times for row in rows[1:-1])
        rows[1:-1] = [Row((Cell(f"… {hidden} more …", "other"),))]
    return rows


def _numbers(
    units: Sequence[Unit], arguments: Mapping[str, str]
) -> dict[str, tuple[str, list[Number]]]:
    """The arguments, and the items of lists, that hold numbers. Each comes with its symbol."""
    found: dict[str, tuple[str, list[Number]]] = {}
    for name, written in arguments.items():
        values = [unit.arguments.get(name) for unit in units]
        columns = {"": values}
        if all(isinstance(value, tuple) for value in values):
            sides = zip(*[value for value in values if isinstance(value, tuple)], strict=False)
            columns = {f"[{i}]": list(side) for i, side in enumerate(sides)}
        for item, column in columns.items():
            numbers = [v for v in column if isinstance(v, int | Fraction | float)]
            if len(numbers) == len(column) and not isinstance(numbers[0], bool):
                found[name + item] = written + item, numbers
    return found


def _passed(
    steps: Sequence[Step],
    runs: Sequence[Sequence[Unit]],
    arguments: Mapping[str, str],
    instances: Instances,
) -> Iterator[str]:
    """The arguments that the instances of one block pass to another inside it."""
    for name, (written, numbers) in _numbers([units[0] for units in runs], arguments).items():
        if name in arguments and all(
            u.arguments.get(name) == us[0].arguments[name] for us in runs for u in us
        ):

            def term_in(place: int, block: Block, name: str = name) -> Term | None:
                node = steps[place].node
                return node and instances.formulas.argument(block, node, name)

            text = len(set(numbers)) > 1 and instances.text(term_in, numbers)
            if text != written:
                yield f"{written} = {text or captions.spread(numbers)}"


def _with_ends(diagram: Diagram, units: Sequence[Unit], instances: Instances) -> Diagram:
    """Writes on each input and output its shape or, where that varies, its channels."""
    for i, box in enumerate(diagram.boxes):
        if box.form == "port":
            shapes = [unit.flow[box.step].shape for unit in units]
            counts, port = [shape.channels for shape in shapes], box.step - len(units[0].flow)

            def term_in(place: int, block: Block, port: int = port) -> Term:
                return instances.formulas.channels(block, port)

            channels = None
            if len(set(counts)) > 1 and not box.step:
                channels = CHANNELS
            elif len(set(counts)) > 1 and units[0].flow[port].inputs:
                channels = instances.text(term_in, counts)
            text = f"{channels or captions.spread(counts)} channels"
            diagram.boxes[i] = box._replace(
                aside=show(shapes[0]) if len(set(shapes)) == 1 else text
            )
    return diagram


def _usage(wiring: _Wiring, family: list[_Wiring]) -> str:
    order = list(dict.fromkeys(place for other in family for place in other.places))
    words = {"first": "first block of", "rest": "later blocks of", "some": "some blocks of"}
    parts = []
    for share in ("all", "first", "rest", "some"):
        if places := [place for place, given in wiring.places.items() if given == share]:
            at = order.index(places[0])
            if len(places) > 2 and order[at : at + len(places)] == places:
                names = f"{places[0]} to {places[-1]}"
            elif len(places) > _MOST_PLACES:
                names = listed([*places[:2], f"{len(places) - 2} more"])
            else:
                names = ", ".join(places)
            parts.append(f"{words.get(share, 'in')} {names}")
    return "; ".join(parts)


def _letters(number: int) -> str:
    rest, letter = divmod(number, 26)
    return (_letters(rest - 1) if rest else "") + chr(ord("a") + letter)
