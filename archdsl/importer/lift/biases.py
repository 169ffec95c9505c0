"""What is added to attention's scores, told by its values: masks and biases by position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch

from archdsl.backends.pytorch.library.attention import offset_index, shift_mask
from archdsl.capture import Value
from archdsl.importer.lift.arithmetic import combined
from archdsl.importer.lift.arranging import arranged
from archdsl.importer.lift.factoring import matched, reshaped
from archdsl.importer.lift.flow import MOVES, Selection, Source, tags
from archdsl.importer.lift.lifter import Lifter
from archdsl.importer.lift.moves import expanded
from archdsl.importer.lift.statics import repeats_along, table_view
from archdsl.importer.lift.views import Group, Groups, Refusal, View, flat, fresh, size_of
from archdsl.importer.listing import Tensor
from archdsl.ir.ops.attention import RelativeBias
from archdsl.ir.shapes import Map, Vector, Windows

_NEVER = -100.0
"""A score that is lowered by this much gets no weight in float32."""
_LOWEST = -1e9


class Term(NamedTuple):
    """Added to scores of this `shape`. A mask of flags keeps the scores where it is `keeps`."""

    value: Value
    shape: tuple[int, ...]
    keeps: bool = True


class Scores(NamedTuple):
    """`axes` are those of the scores in the source. `query` is laid out for `attend`."""

    axes: Groups
    counts: Group
    heads: Group
    query: View


@dataclass
class Bias:
    """In the terms of `attend`."""

    causal: bool = False
    shift: tuple[int, ...] = (0,)
    views: list[View] = field(default_factory=list)


def _additive(table: torch.Tensor, keeps: bool) -> torch.Tensor:
    if table.dtype is torch.bool:
        return torch.where(table == keeps, 0.0, _LOWEST)
    return table.clamp(min=_LOWEST)


def term_view(lifter: Lifter, term: Term, shape: tuple[int, ...]) -> View:
    table = lifter.flow.constant(term.value)
    if table is None and not term.value.dtype.is_floating_point:
        raise Refusal("masks its attention by flags that it is given or computes")
    view = (
        lifter.view(term.value)
        if table is None
        else table_view(lifter, _additive(table, term.keeps))
    )
    if term.shape == shape:
        return view.of_rank(len(shape))
    return reshaped(lifter, expanded(lifter, view, term.shape, term.shape), shape)


def _by_role(table: torch.Tensor, term: Term, scores: Scores) -> torch.Tensor | None:
    """As windows × heads × queries × keys, with 1 where it repeats. None if samples differ."""
    shape = tuple(map(size_of, scores.axes))
    if term.shape != shape:
        table = table.expand(*term.shape[:-2], *table.shape[-2:]).reshape(
            *shape[:-2], *table.shape[-2:]
        )
    table = table.reshape((1,) * (len(shape) - table.dim()) + table.shape)
    atoms = flat(scores.axes[:-2])
    sizes = [
        a.size if n > 1 else 1
        for g, n in zip(scores.axes[:-2], table.shape, strict=False)
        for a in g
    ]
    table = table.reshape(*sizes, *table.shape[-2:])
    for dim in range(len(atoms)):
        table = table.narrow(dim, 0, 1) if repeats_along(table, dim) else table
    others = tuple([atom for atom in atoms if atom not in scores.counts + scores.heads])
    table = table.permute(*map(atoms.index, others + scores.counts + scores.heads), -2, -1)
    if prod(table.shape[: len(others)]) > 1:
        return None
    table = table.reshape(table.shape[len(others) :])
    for place, group in enumerate([scores.counts, scores.heads]):
        before, own, after = (
            table.shape[:place],
            table.shape[place:][: len(group)],
            table.shape[place + len(group) :],
        )
        full = [atom.size for atom in group] if prod(own) > 1 else own
        table = table.expand(*before, *full, *after).reshape(*before, -1, *after)
    return table


def _take_mask(table: torch.Tensor, scores: Scores, bias: Bias) -> bool:
    """Whether it is nothing, the causal mask or that of shifted windows."""
    barred, shape = table != 0, scores.query.tensor.shape
    if not bool(barred.any()):
        return True
    if table.shape[1] > 1 or float(table[barred].max()) > _NEVER:
        return False
    if (
        float(table[barred].max()) <= 100 * _NEVER
        and table.shape[2:] == tuple(map(size_of, scores.axes[-2:]))
        and bool((barred == torch.ones(table.shape[2:], dtype=torch.bool).triu(1)).all())
    ):
        bias.causal = True
        return True
    if not isinstance(shape, Windows) or any(bias.shift):
        return False
    windows, halves = torch.empty(()).expand(1, *shape), tuple([side // 2 for side in shape.window])
    for shift in halves, *[(step,) * len(halves) for step in range(1, min(shape.window))]:
        seams = shift_mask(windows, list(shift))
        if seams is not None and torch.equal(seams != 0, barred[:, 0]):
            bias.shift = shift
            return True
    return False


def _relative(lifter: Lifter, found: Selection, scores: Scores) -> View | None:
    shape, heads = scores.query.tensor.shape, size_of(scores.heads)
    sides = shape.window if isinstance(shape, Windows) else shape.positions
    op = RelativeBias(heads=heads)
    size = op.weights(shape)["weight"]
    if found.places.shape != (1, heads, prod(sides), prod(sides)) or prod(size) != prod(
        found.parameter.shape
    ):
        return None
    offsets = offset_index(torch.empty(()).expand(1, *shape), list(sides))
    given, table = found.places[0].permute(1, 2, 0), torch.zeros(size, dtype=torch.long)
    table[offsets] = given
    if (
        not torch.equal(table[offsets], given)
        or not (found := found._replace(places=table)).is_whole
    ):
        return None
    tensor = lifter.emit(op, scores.query.tensor, weights={"weight": found.stored(size)})
    layout = (scores.heads, *scores.axes[-2:])
    axes = [tuple([a for a in group if a in flat(layout)]) for group in scores.axes]
    full = [group if own else () for group, own in zip(scores.axes, axes, strict=True)]
    return View(tensor, layout, tuple(full))


def _take_table(lifter: Lifter, term: Term, scores: Scores, bias: Bias) -> bool:
    """Whether it is a relative bias, perhaps with a mask added."""
    flow = lifter.flow
    starts, calls = flow.between(term.value, MOVES | {"add"})
    if len(starts) != 1 or not flow.is_parameter(starts[0]):
        return False
    numbers = tags(starts[0]).float()
    if numbers.numel() > 2**20 or sum(
        len([v for v in c.inputs if flow.source(v)]) > 1 for c in calls
    ):
        return False
    mask, marked = (flow.run(calls, {starts[0]: x}, term.value) for x in (0 * numbers, numbers))
    roles = [_by_role(table, term, scores) for table in (mask, (marked - mask).round().long())]
    if roles[0] is None or roles[1] is None or bool((mask.abs() > 1e4).any()):
        return False
    view = _relative(lifter, Selection(starts[0], roles[1]), scores)
    if not view or not _take_mask(roles[0], scores, bias):
        return False
    bias.views.append(view)
    return True


def read_bias(lifter: Lifter, terms: Sequence[Term], scores: Scores) -> Bias:
    bias, shape = Bias(), tuple(map(size_of, scores.axes))
    for term in terms:
        if (table := lifter.flow.constant(term.value)) is not None:
            roles = _by_role(_additive(table, term.keeps), term, scores)
            if roles is not None and _take_mask(roles, scores, bias):
                continue
        elif lifter.flow.source(term.value) == Source.WEIGHT and _take_table(
            lifter, term, scores, bias
        ):
            continue
        bias.views.append(term_view(lifter, term, shape))
    return bias


def bias_tensor(lifter: Lifter, views: Sequence[View], scores: Scores) -> Tensor | None:
    """Their sum as a `score_bias`. None if it differs from window to window."""
    total = views[0]
    for view in views[1:]:
        total = combined(lifter, "add", total, view)
    roles = (scores.counts, scores.heads, *scores.axes[-2:])
    marker = View(total.tensor, roles, scores.axes)
    marker, total = matched(lifter, [marker, total], [range(len(scores.axes))] * 2)
    _counts, heads, queries, keys = marker.layout
    real = set(flat(total.layout))
    if not real <= set(heads + queries + keys):
        return None
    if total.kind is Vector and real == set(keys):
        return arranged(lifter, total, Vector, [keys]).tensor
    layout = [group if real & set(group) else fresh(1) for group in (heads, queries)]
    return arranged(lifter, total, Map, (*layout, keys)).tensor
