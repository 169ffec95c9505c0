"""The instances of a block that a stage or a run consists of, and what can be said of them."""

from __future__ import annotations

from typing import NamedTuple

from archdsl.backends.figure.branches import fold_branches
from archdsl.backends.figure.captions import pace, progression, symbol
from archdsl.backends.figure.diagram import Cell, Row
from archdsl.backends.figure.flow import (
    Flow,
    Link,
    Opening,
    Repeat,
    Step,
    every_layer,
    flow_of,
    inner_steps,
    is_straight,
    port,
)
from archdsl.backends.figure.formulas import Formulas
from archdsl.backends.figure.marks import clipped
from archdsl.backends.figure.repeats import fold_repeats
from archdsl.ir.graph import Block, Node, distinct_blocks
from archdsl.ir.op import Op

_LONGEST_CHAIN = 12
"""A block with more layers is never written out inside another."""
_LONGEST_UNFOLDED = 60


class Unit:
    """One instance. Equal instances share a unit, as they share a block."""

    def __init__(self, name: str, block: Block | None, flow: Flow) -> None:
        self.name, self.block, self.flow = name, block, flow
        self.arguments = block.arguments if block else {}
        self.entry, self.shape = flow[0].shape, flow[-1].shape

    @property
    def grows(self) -> bool:
        """Whether its result is its input with more channels appended."""
        last = self.flow[self.flow[-1].inputs[0].step]
        return last.dense and Link(0) in last.inputs


class Series(NamedTuple):
    """Blocks in a row that are drawn as one bar: a `stage`, `folded` repeats, or a single one."""

    units: list[Unit]
    stage: bool = False
    folded: bool = False


class Units:
    """Makes each unit of a network once."""

    def __init__(self, root: Block) -> None:
        self._instances: dict[str, list[Block]] = {}
        self._varying: dict[str, dict[str, str]] = {}
        self._staged: dict[str, list[Block]] = {}
        self._paces: dict[tuple[str, str], str] = {}
        self._widest = 1
        self.formulas = Formulas(root)
        for block in distinct_blocks(root):
            if block.kind == "block":
                self._instances.setdefault(block.name, []).append(block)
            elif block.kind == "stage":
                for unit in (node.target for node in block.nodes):
                    if isinstance(unit, Block):
                        self._staged.setdefault(unit.name, []).append(unit)
                self._widest = max(self._widest, *(shape.channels for shape in block.shapes))
        self._units: dict[tuple[Block, str], Unit] = {}
        self._runs: dict[Block | int, Series] = {}
        self._mains: dict[Block | str, int | None] = {}

    def varying(self, name: str) -> dict[str, str]:
        """The arguments in which the blocks of this name differ, each with its symbol."""
        if name not in self._varying:
            given = [block.arguments for block in self._instances.get(name, ())]
            names = dict.fromkeys(argument for arguments in given for argument in arguments)
            self._varying[name] = {
                n: symbol(n, names) for n in names if len({a.get(n) for a in given}) > 1
            }
        return self._varying[name]

    def _pace(self, name: str, argument: str) -> str:
        if (name, argument) not in self._paces:
            given = [block.arguments.get(argument) for block in self._staged.get(name, ())]
            values = [value for value in given if isinstance(value, int)]
            self._paces[name, argument] = pace(values) if len(values) == len(given) else ""
        return self._paces[name, argument]

    def row(self, run: Series, index: int | None = None) -> Row:
        """The block's name and count, how its arguments run, and how the channels grow."""
        units, first, notes = run.units, run.units[0], []
        channels = [unit.shape.channels for unit in units]
        dense = len(units) > 1 and all(unit.grows for unit in units)
        widening = not dense and len(set(channels)) > 2 and channels == sorted(channels)
        said = False
        for name, written in self.varying(first.name).items():
            values = [unit.arguments.get(name) for unit in units]
            if note := progression(written, values, self._pace(first.name, name) * run.stage):
                notes.append(note)
                said |= "→" in note and name == "width"
        if dense or (widening and not said):
            counts = [first.entry.channels] * dense + channels
            notes.append(f"{counts[0]} → {counts[-1]} channels{pace(counts)}")
        widest = max(self._widest, *channels)
        widths = tuple([count / widest for count in channels]) if widening else ()
        cell = Cell(
            clipped(" … ".join(dict.fromkeys([first.name, units[-1].name]))), "block", index
        )
        return Row((cell,), len(units), (), tuple(notes), widths, dense)

    def main_layers(self, block: Block) -> int | None:
        """The most in any block of its name, if all are short, straight chains; otherwise None."""
        key = block.name if block.kind == "block" else block
        if key not in self._mains:
            alike = self._instances[block.name] if block.kind == "block" else [block]
            short = all(b.layers <= _LONGEST_CHAIN and b.kind != "stage" for b in alike)
            flows = [flow_of(b, every_layer) for b in alike] if short else []
            chains = short and all(map(is_straight, flows))
            self._mains[key] = max(map(main_layers, flows)) if chains else None
        return self._mains[key]

    def run(self, step: Step) -> Series:
        target = step.target
        assert isinstance(target, Block | Repeat)
        key = target if isinstance(target, Block) else id(target)
        if key not in self._runs:
            self._runs[key] = self._run(target, f"{step.owner} block" if step.owner else "repeat")
        return self._runs[key]

    def _run(self, target: Block | Repeat, label: str) -> Series:
        if isinstance(target, Repeat):
            return Series(
                [u for flow in target.flows for u in self._repeated(flow, label)], folded=True
            )
        if target.kind != "stage":
            return Series([self._unit(target, target.name)])
        units = []
        for node in target.nodes:
            if isinstance(inner := node.target, Block):
                name = inner.name if inner.kind == "block" else f"{target.name} block"
                units.append(self._unit(inner, name))
            else:
                units.append(_layer_unit(node, inner, target))
        return Series(units, stage=True)

    def _repeated(self, flow: Flow, label: str) -> list[Unit]:
        steps = inner_steps(flow)
        if len(steps) == 1 and isinstance(steps[0].target, Block | Repeat):
            return self.run(steps[0]).units
        return [Unit(label, None, flow)]

    def _unit(self, block: Block, name: str) -> Unit:
        if (block, name) not in self._units:
            flow = fold_branches(flow_of(block, self.opening))
            flow = fold_repeats(flow) if len(flow) > _LONGEST_UNFOLDED else flow
            self._units[block, name] = Unit(name, block, flow)
        return self._units[block, name]

    def opening(self, node: Node, block: Block) -> Opening:
        """Inside a block, groups and short chains are written out."""
        return "open" if block.kind == "group" or self.main_layers(block) is not None else "closed"


def _layer_unit(node: Node, op: Op, stage: Block) -> Unit:
    flow = [port("", shape) for shape in stage.shapes_of(node.inputs)]
    links, shape = tuple(map(Link, range(len(flow)))), stage.shapes[node.outputs[0]]
    flow.append(Step(node.name, "", op, links, flow[0].shape, shape, node.params, node.macs))
    return Unit(f"{stage.name} block", None, [*flow, port("", shape, Link(len(flow) - 1))])


def main_layers(flow: Flow) -> int:
    return sum(not step.is_minor for step in inner_steps(flow))
