"""Gathers the steps of a flow into boxes. Every step is in exactly one box."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeAlias

from archdsl.analysis.units import short
from archdsl.backends.figure.captions import caption, kind_of
from archdsl.backends.figure.diagram import Box, Cell, Diagram, Row, Wire
from archdsl.backends.figure.flow import Flow, Step
from archdsl.backends.figure.marks import clipped
from archdsl.ir.op import Op
from archdsl.ir.shapes import show

Describe: TypeAlias = Callable[[int], list[Row]]
"""The rows for the step of that number."""

_CELLS_IN_ROW = 4
_STEPS_IN_STACK = 7
_MAIN_STEPS_IN_CARD = 8
_LARGEST_FAN = 400


def layer_row(steps: Sequence[Step], index: int | None = None, text: str = "") -> Row:
    step = steps[0]
    assert isinstance(step.target, Op)
    return Row((Cell(text or caption(steps), kind_of(step.target), index, step.is_minor),))


def packed(rows: Sequence[Row], beside: bool) -> tuple[Row, ...]:
    """Minor layers share a row: with each other, and if `beside` with their main layer too."""
    result: list[Row] = []
    leading = bool(rows) and rows[0].cells[0].minor
    for row in rows:
        if result and _is_bare(result[-1]) and _is_bare(row):
            cells = result[-1].cells + row.cells
            mains = sum(not cell.minor for cell in cells)
            fits = beside and mains == 1 and cells[-1].minor != leading
            if len(cells) <= _CELLS_IN_ROW and (fits or not mains):
                result[-1] = Row(cells)
                continue
        result.append(row)
    return tuple(result)


def _is_bare(row: Row) -> bool:
    return row == Row(row.cells) and row.cells[0].kind != "block"


def gather(
    flow: Flow,
    describe: Describe,
    cards: bool = False,
    tails: bool = True,
    band: Callable[[Step], str] = lambda step: "",
) -> Diagram:
    """With `cards`, each label is one box under its name. Otherwise each main layer is a box."""
    bands = [band(step) for step in flow]
    groups = sorted(
        (part for chain in _chains(flow, cards, bands) for part in _parts(flow, chain, cards)),
        key=lambda group: group[-1],
    )
    home = {i: number for number, group in enumerate(groups) for i in group}
    forms = [_bare_form(flow, group) for group in groups]
    headed = {flow[group[-1]].owner: n for n, group in enumerate(groups) if forms[n] == "stack"}
    totals: Counter[str] = Counter()
    for step in flow:
        totals[step.owner] += step.params
    boxes, wires = [], []
    for number, (group, form) in enumerate(zip(groups, forms, strict=True)):
        first, last = flow[group[0]], flow[group[-1]]
        rows: list[Row] = []
        for i in group:
            rows += describe(i) if form == "stack" else []
            row = len(packed(rows, cards)) - 1 if flow[i].is_merge and len(group) > 1 else None
            links = [link for link in flow[i].inputs if home[link.step] != number]
            wires += [Wire(home[source], number, style, row) for source, style in links]
        shape = show(last.shape) * tails
        shown = _with_sharing(packed(rows, cards), [flow[i] for i in group])
        box = Box(form, shown, tail=shape, band=bands[group[0]], step=group[-1])
        if form == "port":
            box = box._replace(title=clipped(first.path), aside=shape, tail="")
        elif form == "joint":
            box = box._replace(title=_sign(first))
        elif cards and last.owner and headed[last.owner] == number:
            box = _card(box, last.owner, totals[last.owner])
        elif cards and not last.owner and (params := sum(flow[i].params for i in group)):
            box = _card(box, next(flow[i].path for i in group if flow[i].params), params)
        boxes.append(box._replace(fan=_is_fan(flow, group[0])))
    return _without_echoes(Diagram(boxes, wires))


def _with_sharing(rows: tuple[Row, ...], steps: Sequence[Step]) -> tuple[Row, ...]:
    """Says beneath the rows which shared weights they use."""
    names = dict.fromkeys(clipped(name) for step in steps for name in step.shared_names)
    if not (rows and names):
        return rows
    notes = (*rows[-1].notes, *[f"shared: {name}" for name in names])
    return (*rows[:-1], rows[-1]._replace(notes=notes))


def _bare_form(flow: Flow, group: list[int]) -> Literal["port", "joint", "stack"]:
    if flow[group[0]].target is None:
        return "port"
    return "joint" if len(group) == 1 and _sign(flow[group[0]]) else "stack"


def _card(box: Box, title: str, params: int) -> Box:
    aside = f"{short(params)} params" if params else ""
    return box._replace(form="card", title=clipped(title), aside=aside)


def _sign(step: Step) -> str:
    """What stands in the circle of a joint. Other steps have none."""
    return step.target.sign if isinstance(step.target, Op) else ""


def _chains(flow: Flow, cards: bool, bands: list[str]) -> Iterator[list[int]]:
    """Runs of steps in which each is the only reader of the one before."""
    readers = Counter(link.step for step in flow for link in step.inputs)
    depth: list[int] = []
    chains: dict[int, list[int]] = {}
    for i, step in enumerate(flow):
        link = max(step.inputs, key=lambda link: (depth[link.step], link.step), default=None)
        depth.append(depth[link.step] + 1 if link else 0)
        joins = False
        if link and readers[link.step] == 1 and bands[link.step] == bands[i]:
            before = flow[link.step]
            if cards and step.owner:
                alone = before.is_merge and len(chains[link.step]) == 1 and bool(_sign(before))
                shortcut = step.is_merge and any(link.style for link in step.inputs)
                joins = before.owner == step.owner and not (alone or shortcut)
                joins &= not (_is_fan(flow, i) or _is_fan(flow, link.step))
            else:
                joins = _is_layer(before) and _is_layer(step) and not (cards and before.owner)
                joins = joins and all(style == link.style for _, style in before.inputs)
        chains[i] = chains.pop(link.step) if link and joins else []
        chains[i].append(i)
    yield from chains.values()


def _is_layer(step: Step) -> bool:
    return isinstance(step.target, Op) and not step.is_merge


def _parts(flow: Flow, chain: list[int], cards: bool) -> Iterator[list[int]]:
    """Cuts a chain so that minor layers stay with the main layer that they go with."""
    labelled = cards and flow[chain[0]].owner
    most = _MAIN_STEPS_IN_CARD if labelled else 1
    leading = flow[chain[0]].is_minor
    last_main = max((i for i in chain if not flow[i].is_minor), default=-1)
    part: list[int] = []
    mains = 0
    for i in chain:
        starts_next = i <= last_main if leading else not flow[i].is_minor
        if (mains == most and starts_next) or len(part) == most * _STEPS_IN_STACK:
            yield part
            part, mains = [], 0
        part.append(i)
        mains += not flow[i].is_minor
    yield part


def _is_fan(flow: Flow, index: int) -> bool:
    """Whether the branches that merge here all do work, and all start from one tensor."""
    step = flow[index]
    if not step.is_merge or any(link.style for link in step.inputs):
        return False
    ends = {link.step for link in step.inputs}
    waiting = set(ends)
    while len(waiting) > 1:
        start = max(waiting)
        if (
            not flow[start].inputs
            or flow[start].owner != step.owner
            or index - start > _LARGEST_FAN
        ):
            return False
        waiting.remove(start)
        waiting.update(link.step for link in flow[start].inputs)
    return len(ends) == len(step.inputs) and ends.isdisjoint(waiting)


def _without_echoes(diagram: Diagram) -> Diagram:
    """Drops a shape that the next box repeats: an output, a sum, or a norm or activation."""
    boxes, readers = diagram.boxes, Counter(wire.source for wire in diagram.wires)
    for source, target, _, _ in diagram.wires:
        after = boxes[target]
        echoed = after.form == "port" or (after.form == "joint" and after.title == "+")
        echoed |= after.form == "stack" and all(c.minor for r in after.rows for c in r.cells)
        if echoed and readers[source] == 1:
            boxes[source] = boxes[source]._replace(tail="")
    return diagram
