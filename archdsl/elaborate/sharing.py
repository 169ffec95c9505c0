"""Uses of shared weights. Each runs the chain again, and must come to the same layers."""

from __future__ import annotations

from itertools import zip_longest
from typing import NamedTuple

from archdsl.diagnostics import Fault, Note, Span
from archdsl.elaborate.context import Context
from archdsl.elaborate.values import Shared
from archdsl.ir.builder import UNKNOWN, BlockBuilder
from archdsl.ir.derivation import Derived
from archdsl.ir.graph import Block
from archdsl.ir.op import Op
from archdsl.ir.shapes import Ids, Shape, show
from archdsl.ir.unfold import open_all, unfold


class _Layer(NamedTuple):
    name: str
    op: Op
    reads: tuple[int, ...]
    shapes: tuple[Shape, ...]


def use_shared(runner: Context, shared: Shared, into: BlockBuilder, x: int, span: Span) -> int:
    name, reporter, inner = shared.weights.name, runner.reporter, into.child(x)
    inner.is_shared = True
    around, runner.replacements = runner.replacements, shared.replacements
    reporter.enter("in the shared `{}`", (name,), span)
    try:
        result = runner.apply(shared.chain, inner, 0, shared.chain.defaults, span)
    finally:
        runner.replacements = around
    reporter.trace.pop()
    block = inner.finish("group", name, result)
    reporter.work(3 + block.size)
    if all(shape is not UNKNOWN for shape in block.shapes_of((*block.inputs, *block.outputs))):
        if shared.first:
            _require_same(name, *shared.first, block)
        else:
            shared.first = block, span
        if block.params and x not in into.bundles:
            _note_channels(shared, into, x)
    return into.add_block(block, tuple(inner.inputs.values()), span, weights=shared.weights)


def _note_channels(shared: Shared, into: BlockBuilder, x: int) -> None:
    """Holds a class to those of its arguments that give the uses equal channels."""
    derivation, shape = into.derivation, into.shapes[x]
    if isinstance(shape, Ids):
        return
    channels = into.axis(x, shape.channel_dim - 1)
    first, entries = shared.channels = shared.channels or (channels, derivation.entries)
    if entries is derivation.entries and first is not channels and first.value == channels.value:
        fits = derivation.derive(True, "fits", channels, first)
        if type(fits) is Derived:
            derivation.decide(fits)


def _layers(block: Block) -> list[_Layer]:
    view = unfold(block, open_all)
    made = [*view.inputs, *[tensor for node in view.nodes for tensor in node.outputs]]
    order = {tensor: place for place, tensor in enumerate(made)}
    return [
        _Layer(
            node.name,
            node.target,
            tuple([order[tensor] for tensor in node.inputs]),
            tuple([view.shapes[tensor] for tensor in node.inputs]),
        )
        for node in view.nodes
        if isinstance(node.target, Op)
    ]


def _require_same(name: str, first: Block, place: Span, block: Block) -> None:
    if first.shapes_of(first.inputs) == block.shapes_of(block.inputs):
        return
    for before, now in zip_longest(_layers(first), _layers(block)):
        if cause := _difference(before, now):
            entry, earlier = (each.shapes[each.inputs[0]] for each in (block, first))
            if entry.channels != earlier.channels:
                hint = f"bring this to {earlier.channels} channels first, or give it its own layers"
            elif entry.sides and len(entry.sides) == len(earlier.sides):
                hint = "pool to one size before that layer, or share only the layers before it"
            else:
                hint = "give this use layers of its own"
            note = Note(f"its first use is on {show(earlier)}", place)
            message = f"the shared `{name}` does not fit {show(entry)}: {cause}"
            raise Fault(message, hint, notes=[note])


def _difference(before: _Layer | None, now: _Layer | None) -> str | None:
    """Why one module cannot be both layers."""
    if not before or not now or (before.name, before.reads) != (now.name, now.reads):
        here, there = (f"`{each.name}`" if each else "nothing" for each in (now, before))
        return f"it would have other layers here, from {here} in the place of {there} on"
    had, needs = before.op.weights(*before.shapes), now.op.weights(*now.shapes)
    for key in needs:
        if key in had and had[key] != needs[key]:
            return (
                f"the {key} of `{now.name}` is {show(had[key])}, "
                f"and here it would have to be {show(needs[key])}"
            )
    counts = [op.params(*shapes) for _, op, _, shapes in (before, now)]
    if counts[0] != counts[1]:
        return f"`{now.name}` has {counts[0]:,} parameters, and here it would have {counts[1]:,}"
    if (before.op.name, before.op.values) != (now.op.name, now.op.values):
        return f"`{now.name}` would be `{now.op.caption()}` here, with other options than at first"
    texts = [(op.module(*shapes), op.function(*shapes)) for _, op, _, shapes in (before, now)]
    if texts[0] != texts[1]:
        one, other = before.shapes[0], now.shapes[0]
        return f"`{now.name}` is built for {one.noun} of {show(one)}, and here gets {show(other)}"
    return None
