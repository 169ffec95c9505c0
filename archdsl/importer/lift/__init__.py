"""From the torch calls of a module to archdsl's operations."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from archdsl.capture import Trace, Value
from archdsl.importer.lift import tidy
from archdsl.importer.lift.aliases import with_assignments
from archdsl.importer.lift.flow import enclosing
from archdsl.importer.lift.modes import calls_alike, require_alike
from archdsl.importer.lift.refitting import hides_axes, refitted
from archdsl.importer.lift.views import Refusal
from archdsl.importer.lift.walk import Walk
from archdsl.importer.listing import Inexpressible, Listing, Step
from archdsl.ir.op import Op


def lift(
    evaluation: Trace,
    training: Trace | None = None,
    other: Trace | None = None,
    opaque: Collection[str] = (),
) -> Listing:
    """From traces of one module on at least two samples, whose results are the same dict.

    Buffers need their values. `other` is on another batch and, if the module takes them, other
    sides: it tells the sizes that are fixed from those that follow the input. It is in training
    if there is such a trace. The calls of the modules at the `opaque` paths become one step each.
    Raises Inexpressible.
    """
    trace = training or evaluation
    listing = _listing(trace, other, opaque, bool(training))
    if training and not calls_alike(training, evaluation, listing):
        require_alike(listing, _listing(evaluation, other, opaque, False))
    is_partial = other and not opaque and (listing.held or hides_axes(trace, other))
    if other and is_partial and other.result.keys() == trace.result.keys():
        with suppress(Inexpressible):
            return refitted(_listing(other, trace, opaque, bool(training)), listing) or listing
    return listing


def _listing(
    trace: Trace,
    larger: Trace | None,
    opaque: Collection[str],
    training: bool,
    windows_pad: bool = True,
) -> Listing:
    given = trace, larger
    trace, larger = with_assignments(trace), larger and with_assignments(larger)
    outputs: dict[str, Value] = trace.result
    *_, root = enclosing(trace.calls[0].scope)
    try:
        walk = Walk(trace, list(outputs.values()), larger, opaque, training, windows_pad)
    except Refusal as refusal:
        raise Inexpressible(root, str(refusal)) from None
    try:
        lifter, ends = walk.lifter, walk.ends(outputs)
    except Inexpressible:
        _raise_all(walk.always)  # The likely cause, as when the data goes through NumPy.
        raise
    names = _input_names(root.module.forward, len(lifter.inputs))
    steps = sorted(lifter.times, key=lifter.times.__getitem__)
    listing = Listing(
        type(root.module).__name__, dict(zip(names, lifter.inputs, strict=True)), steps, ends
    )
    tidy.prune(listing)
    if any(step.outputs[0] in (lifter.refilled or ()) for step in listing.steps):
        return _listing(*given, opaque, training, windows_pad=False)
    _raise_all([*walk.always, *[walk.refused[s] for s in listing.steps if s in walk.refused]])
    listing.held = list(dict.fromkeys([s.scope for s in listing.steps if s in lifter.held]))
    for each in tidy.split_joint_layers, tidy.keep_maps, tidy.shape_parameters, tidy.merge_sums:
        each(listing)
    tidy.choose_likes(listing, lifter.sides)
    _raise_all(list(_shared_wrongly(listing.steps)))
    return listing


def _input_names(forward: Any, count: int) -> list[str]:
    parameters = inspect.signature(forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return names[:count] if len(names) >= count else [f"input{i}" for i in range(1, count + 1)]


def _raise_all(refusals: Sequence[Inexpressible]) -> None:
    if refusals:
        first, *others = {each.scope: each for each in reversed(refusals)}.values().__reversed__()
        first.others = tuple(others)
        raise first


def _shared_wrongly(steps: Sequence[Step]) -> Iterator[Inexpressible]:
    """A spec shares whole layers, so two uses of a tensor must be the same layer."""
    owners: dict[tuple[str, int], tuple[Op, list[tuple[str, int]]]] = {}
    parts: dict[str, set[bool]] = {}
    for step in steps:
        keys = [(stored.key, stored.part) for stored in step.weights.values()]
        for key in keys:
            parts.setdefault(key[0], set()).add(key[1] == 0)
            if owners.setdefault(key, (step.op, keys)) != (step.op, keys) or len(parts[key[0]]) > 1:
                yield Inexpressible(step.scope, f"uses `{key[0]}` in two different ways")
