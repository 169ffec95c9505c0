"""Linear layers, and other sums of products."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters

from archdsl.capture import Value, leaves
from archdsl.importer.lift.arithmetic import combined, with_number
from archdsl.importer.lift.arranging import (
    MOST_AXES,
    arranged,
    axis_letters,
    on_channels,
    out_of_windows,
)
from archdsl.importer.lift.factoring import matched
from archdsl.importer.lift.flow import Source, name_of, rows, transposed
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.reductions import reduced
from archdsl.importer.lift.slices import gathered
from archdsl.importer.lift.views import (
    Group,
    Groups,
    Refusal,
    View,
    flat,
    fresh,
    has_batch,
    runs,
    unbatched,
    with_item,
)
from archdsl.importer.listing import Stored, Tensor
from archdsl.ir.ops.embeddings import Embedding
from archdsl.ir.ops.merges import Concat
from archdsl.ir.ops.patterned import Einsum
from archdsl.ir.ops.reductions import Sum
from archdsl.ir.ops.weighted import Linear
from archdsl.ir.shapes import Ids, Tokens, Vector


def contracted(
    lifter: Lifter,
    views: Sequence[View],
    labels: Sequence[Sequence[object]],
    kept: Sequence[object],
) -> View:
    views = matched(lifter, [out_of_windows(lifter, view) for view in views], labels)
    groups: dict[object, Group] = {}
    for view, own in zip(views, labels, strict=True):
        for label, group in zip(own, view.axes, strict=True):
            groups[label] = max(groups.get(label, ()), group, key=lambda g: (has_batch(g), len(g)))
    axes = tuple([groups[label] for label in kept])
    if any(has_batch(group) for label, group in groups.items() if label not in kept):
        raise Refusal("works across the samples of a batch")
    real = {atom for view in views for atom in flat(view.layout)}
    result = tuple([atom for atom in flat(axes) if atom in real])
    if any(atom not in real for atom in unbatched(flat(groups.values())) if atom not in flat(axes)):
        raise Refusal("sums over copies of a tensor")
    layouts = [view.layout for view in views]
    parts = runs(*layouts, tuple([tuple([a for a in g if a in real]) for g in axes]))
    terms = [_in_order(parts, flat(each)) for each in (*layouts, (result,))]
    starts = {part[0] for part in parts if any(atom.follows for atom in part)}
    needs_sizes = any(len(starts & {*group}) > 1 for layout in layouts for group in layout)
    if needs_sizes or max(map(len, terms)) > MOST_AXES:
        by_role: dict[tuple[bool, ...], Group] = {}
        for atom in dict.fromkeys([*result, *flat(map(flat, layouts))]):
            role = tuple([atom in flat(each) for each in (*layouts, (result,))])
            by_role[role] = (*by_role.get(role, ()), atom)
        parts = list(by_role.values())
        terms = [_in_order(parts, flat(each)) for each in (*layouts, (result,))]
    if not all(terms):  # A tensor needs an axis, so each gets one of size 1.
        terms = [(*term, ()) for term in terms]
    names: dict[Group, str] = {(): "o"}
    for view in views:
        axis_letters(view, parts, names)
    tensors = [
        arranged(lifter, v, v.kind, term).tensor for v, term in zip(views, terms, strict=False)
    ]
    *given, wanted = ["b " + " ".join([names[part] for part in term]) for term in terms]
    tensor = lifter.emit(Einsum(pattern=f"{', '.join(given)} -> {wanted}"), *tensors)
    return View(tensor, terms[-1], axes)


def _in_order(parts: Sequence[Group], order: Group) -> Groups:
    return tuple(sorted([p for p in parts if p[0] in order], key=lambda p: order.index(p[0])))


def multiplied(lifter: Lifter, first: View, second: View) -> View:
    """As matmul."""
    lead = range(-max(len(first.axes), len(second.axes), 2) + 2, 0)
    left = [*lead, "m", "k"][-len(first.axes) :]
    right = [*lead, "k", "n"][-len(second.axes) :] if len(second.axes) > 1 else ["k"]
    kept = [label for label in (*lead, "m", "n") if label in left + right]
    return contracted(lifter, [first, second], [left, right], kept)


def einsum_labels(
    equation: str, values: Sequence[Value]
) -> tuple[list[list[object]], list[object]]:
    given, arrow, wanted = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = given.split(",")
    counts = [len(value.shape) - len(term) + 1 for term, value in zip(terms, values, strict=True)]
    most = max([count for count, term in zip(counts, terms, strict=True) if "." in term], default=0)
    if not arrow:
        wanted = "." + "".join(sorted(c for c in ascii_letters if given.count(c) == 1))

    def spelled(term: str, count: int) -> list[object]:
        return [label for c in term for label in (range(-count, 0) if c == "." else [c])]

    return list(map(spelled, terms, counts)), spelled(wanted, most)


@rule("einsum")
def einsum(lifter: Lifter, equation: object, *tensors: object) -> View | None:
    values = list(leaves(tensors, Value))
    if not isinstance(equation, str):
        return None
    labels, kept = einsum_labels(equation, values)
    if any(len(set(own)) < len(own) for own in labels):
        return None
    views = list(map(lifter.view, values))
    if len(views) > 1:
        return contracted(lifter, views, labels, kept)
    gone = [dim for dim, label in enumerate(labels[0]) if label not in kept]
    view = reduced(lifter, Sum, views[0], gone) if gone else views[0]
    return lifter.moved(view.permuted(map(labels[0].index, kept)))


@rule("outer")
def outer(lifter: Lifter, input: Value, vec2: Value) -> View:
    return contracted(lifter, [lifter.view(input), lifter.view(vec2)], ["m", "n"], "mn")


def dense(lifter: Lifter, view: View, width: int, weight: Stored, bias: Stored | None) -> View:
    view = on_channels(lifter, view, -1, (Vector, Tokens))
    weights = {"weight": weight} | ({"bias": bias} if bias else {})
    op = Linear(features=width, bias=bias is not None)
    return _with_width(view, lifter.emit(op, view.tensor, weights=weights))


def _with_width(view: View, tensor: Tensor) -> View:
    new = fresh(tensor.shape.channels)
    return View(tensor, with_item(view.layout, view.channel_axis, new), (*view.axes[:-1], new))


def _biased_in_parts(lifter: Lifter, view: View, weight: Stored, bias: object) -> View | None:
    """One layer for each part of a bias that is joined from parameters and zeros."""
    call = lifter.flow.maker.get(bias) if isinstance(bias, Value) else None
    if not call or name_of(call) != "cat":
        return None
    tensors, start = [], 0
    view = on_channels(lifter, view, -1, (Vector, Tokens))
    for part in call.inputs:
        stored, table = lifter.flow.stored(part), lifter.flow.constant(part)
        if not stored and (table is None or bool(table.any())):
            return None
        own = rows(weight, list(range(start, start := start + part.shape[0])))
        tensors.append(dense(lifter, view, part.shape[0], own, stored).tensor)
    return _with_width(view, lifter.emit(Concat(), *tensors))


def _affine(lifter: Lifter, input: Value, weight: Value, bias: object, turned: bool) -> View:
    """The weight is outputs × inputs, unless it is `turned`."""
    view, stored = lifter.view(input), lifter.flow.stored(weight)
    offset = lifter.flow.stored(bias) if isinstance(bias, Value) and len(bias.shape) == 1 else None
    if not stored or len(weight.shape) != 2 or has_batch(view.axes[-1]):
        matrix = lifter.view(weight)
        view = multiplied(lifter, view, matrix if turned else matrix.having(matrix.axes[::-1]))
    elif (table := lifter.tables.get(stored.key)) and not turned and stored == Stored(stored.key):
        view = on_channels(lifter, view, -1, (Vector, Tokens))
        view = _with_width(view, lifter.emit(table, view.tensor, weights={"weight": stored}))
    else:
        stored = transposed(stored) if turned else stored
        if found := _biased_in_parts(lifter, view, stored, bias):
            return found
        view = dense(lifter, view, weight.shape[turned], stored, offset)
        bias = None if offset else bias
    return view if bias is None else combined(lifter, "add", view, lifter.view(bias))


@rule("linear")
def linear(lifter: Lifter, input: Value, weight: Value, bias: Value | None = None) -> View:
    return _affine(lifter, input, weight, bias, False)


@rule("addmm")
def addmm(lifter: Lifter, input: Value, mat1: Value, mat2: Value) -> View:
    return _affine(lifter, mat1, mat2, input, True)


@rule("matmul bmm mm")
def matmul(lifter: Lifter, input: Value, other: Value) -> View:
    made = lifter.flow.maker.get(other)
    if made and name_of(made) in ("t", "T") and len(other.shape) == 2:
        return _affine(lifter, input, made.inputs[0], None, False)
    return _affine(lifter, input, other, None, True)


@rule("embedding")
def embedding(
    lifter: Lifter,
    input: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: object,
    **__: object,
) -> View | None:
    if (index := lifter.flow.constant(input)) is not None:
        return gathered(lifter, lifter.view(weight), 0, index)
    stored = lifter.flow.stored(weight)
    if max_norm is not None or not stored or lifter.flow.source(input) != Source.INPUT:
        return None
    view, (words, width) = lifter.view(input), weight.shape
    op = Embedding(
        words=words, width=width, pad_id=-1 if padding_idx is None else padding_idx % words
    )
    if view.kind is not Ids:
        return None
    lifter.tables[stored.key], new = op, fresh(op.width)
    tensor = lifter.emit(op, view.tensor, weights={"weight": stored})
    return View(tensor, (*view.layout, new), (*view.axes, new))


@rule("baddbmm")
def baddbmm(
    lifter: Lifter, input: Value, batch1: Value, batch2: Value, beta: float = 1, alpha: float = 1
) -> View:
    view = with_number(
        lifter, "mul", multiplied(lifter, lifter.view(batch1), lifter.view(batch2)), alpha
    )
    if not beta:
        return view
    return combined(lifter, "add", view, with_number(lifter, "mul", lifter.view(input), beta))
