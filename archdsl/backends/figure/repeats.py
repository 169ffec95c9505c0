"""Folds runs that a spec wrote out or looped over, so that they draw like a stage.

A run is folded only if one tensor enters it and one leaves, so no connection is ever hidden.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from archdsl.backends.figure.flow import Flow, Link, Repeat, Step, inner_steps, last_readers, port
from archdsl.ir.graph import Block
from archdsl.ir.op import Op

_LONGEST_PERIOD = 24
_CROWDED = 48
"""With more main steps than this, runs are folded across labels and whatever their numbers."""


def fold_repeats(flow: Flow) -> Flow:
    flow = _fold(flow, _exactly, 2)
    if sum(not step.is_minor for step in flow) > _CROWDED:
        flow = _fold(flow, likeness, 3)
    return flow


def _exactly(step: Step) -> Hashable:
    target = step.target
    if isinstance(target, Block):
        return step.owner, target.name, target.layers, tuple(target.arguments.items())
    return step.owner, target if isinstance(target, Op) else object()


def likeness(step: Step) -> Hashable:
    """Equal for steps that differ at most in their labels and numbers."""
    target = step.target
    if isinstance(target, Repeat):
        return tuple([likeness(inner) for inner in inner_steps(target.flows[0])])
    if isinstance(target, Block) and target.kind == "stage":
        return target.kind, target.nodes[0].target.name
    if isinstance(target, Block):
        return target.name if target.kind == "block" else (target.kind, target.layers)
    return object() if target is None else type(target)


def _fold(flow: Flow, identity: Callable[[Step], Hashable], least: int) -> Flow:
    numbers: dict[Hashable, int] = {}
    keys = [
        numbers.setdefault(
            (identity(step), *[(i - link.step, link.style) for link in step.inputs]), len(numbers)
        )
        for i, step in enumerate(flow)
    ]
    readers = last_readers(flow)
    folded: Flow = []
    moved: dict[int, int] = {}
    start = 0
    while start < len(flow):
        period, times = _run_at(flow, keys, readers, start, least)
        stop = start + period * times
        step = flow[start] if times == 1 else _repeat(flow, start, period, times)
        moved[stop - 1] = len(folded)
        folded.append(step.renumbered(moved))
        start = stop
    return folded


def _run_at(
    flow: Flow, keys: list[int], readers: list[int], start: int, least: int
) -> tuple[int, int]:
    """The period and count of the longest run that starts here."""
    best, reach = (1, 1), 0
    for period in range(1, min(_LONGEST_PERIOD, (len(flow) - start) // least) + 1):
        end = start + period
        if any(link.step < start - 1 for link in flow[end - 1].inputs):
            break
        if keys[end] == keys[start] and reach < end:
            times = 0
            while keys[(at := start + times * period) : at + period] == keys[start:end] and all(
                reader < at + period for reader in readers[at : at + period - 1]
            ):
                times += 1
                if readers[at + period - 1] >= at + 2 * period:
                    break
            stop = start + period * times
            # `bn conv bn conv bn` reads better from its convolution on.
            rotated = period > 1 and flow[start].is_minor and keys[stop] == keys[start]
            escapes = readers[stop - period - 1] >= stop
            if times >= least and not rotated and not escapes and stop - start > best[0] * best[1]:
                best = (period, times)
        reach = max(reach, readers[end - 1])
    return best


def _repeat(flow: Flow, start: int, period: int, times: int) -> Step:
    steps = flow[start : start + period * times]
    flows = []
    for at in range(start, start + len(steps), period):
        unit = [
            step._replace(inputs=tuple([Link(i - at + 1, style) for i, style in step.inputs]))
            for step in flow[at : at + period]
        ]
        flows.append([port("", flow[at - 1].shape), *unit, port("", unit[-1].shape, Link(period))])
    first, last = steps[0], steps[-1]
    names = [step.owner or step.path for step in (first, last)]
    return first._replace(
        path=" … ".join(names),
        owner=first.owner if first.owner == last.owner else " … ".join(names),
        target=Repeat(tuple(flows)),
        inputs=first.inputs[:1],
        shape=last.shape,
        params=sum(step.params for step in steps),
        macs=sum(step.macs for step in steps),
    )
