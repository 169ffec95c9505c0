"""Attention in each of its spellings."""

from __future__ import annotations

from math import isclose, sqrt
from typing import NamedTuple

from archdsl.capture import Call, Value
from archdsl.importer.lift.arithmetic import applied, binary_name, combined, with_number
from archdsl.importer.lift.arranging import arranged, in_runs, in_windows
from archdsl.importer.lift.biases import Scores, Term, bias_tensor, read_bias, term_view
from archdsl.importer.lift.factoring import matched, reshaped
from archdsl.importer.lift.flow import KEEPS_VALUES, RESHAPES, Flow, Source, name_of, rows
from archdsl.importer.lift.lifter import Cut, Lifter, rule
from archdsl.importer.lift.products import dense, einsum_labels, multiplied
from archdsl.importer.lift.reductions import softmax_of
from archdsl.importer.lift.views import (
    Group,
    Refusal,
    View,
    flat,
    fresh,
    has_batch,
    size_of,
    unbatched,
    with_item,
)
from archdsl.ir.ops.activations import Dropout, Softmax, Times
from archdsl.ir.ops.attention import Attend
from archdsl.ir.ops.axes import Roll
from archdsl.ir.ops.elementwise import OverNumber
from archdsl.ir.ops.token_windows import ToWindows
from archdsl.ir.shapes import Map, Tokens

_MASKED = -1e4


class Recipe(NamedTuple):
    """How queries and keys become weights. A `scale` of None is the usual one."""

    scale: float | None = None
    terms: tuple[Term, ...] = ()
    dropout: float = 0.0
    causal: bool = False


def _unscaled(lifter: Lifter, view: View) -> tuple[View, float]:
    step = lifter.made_by(view, Times, OverNumber)
    if not step:
        return view, 1.0
    (number,) = step.op.values.values()
    return view.on(step.inputs[0]), number if isinstance(step.op, Times) else 1 / number


def _as_tokens(lifter: Lifter, view: View, heads: Group, like: View | None = None) -> View:
    positions, channels = view.axes[-2], heads + view.axes[-1]
    model = like or view
    is_grid = model.kind in (Tokens, Map) and flat(model.positions) == positions
    return arranged(
        lifter, view, Tokens, (*(model.positions if is_grid else [positions]), channels)
    )


def _cut_with(lifter: Lifter, view: View, shift: tuple[int, ...]) -> View:
    """The same windows of a grid that was rolled earlier, but cut with the shift of the mask."""
    step = lifter.made_by(view, ToWindows) if any(shift) else None
    if not step or not isinstance(step.op, ToWindows) or step.op.interleaved or any(step.op.shift):
        return view
    grid = step.inputs[0]
    sides = zip(grid.shape.axis_names(), shift, grid.shape, step.op.size, strict=False)
    for name, places, side, size in sides:
        if places and side > size:
            grid = lifter.emit(Roll(along=name[1:], shift=places), grid)
        elif places:
            return view
    windows = lifter.emit(step.op.with_values({"shift": shift}), grid)
    lifter.cuts[windows] = Cut(grid, False, shift)
    return view.on(windows)


def attended(lifter: Lifter, query: View, key: View, value: View, recipe: Recipe) -> View | None:
    """Each has its tokens and then its channels last. None if `attend` cannot be this."""
    rank = max(len(view.axes) for view in (query, key, value))
    lead = list(range(rank - 2))
    labels = [[*lead, *own] for own in ("qd", "kd", "ke")]
    (query, by_query), (key, by_key) = _unscaled(lifter, query), _unscaled(lifter, key)
    views = query, key, value = matched(
        lifter, [v.of_rank(rank) for v in (query, key, value)], labels
    )
    axes = tuple(
        [max([v.axes[dim] for v in views], key=lambda g: (has_batch(g), len(g))) for dim in lead]
    )
    size = query.axes[-1]
    if has_batch(flat([g for v in views for g in v.axes[-2:]])) or any(
        atom.follows for atom in size
    ):
        return None
    atoms = unbatched(flat(axes))
    heads = tuple([atom for atom in atoms if any(atom in view.channels for view in views)])
    if not heads and axes and not has_batch(axes[-1]) and not any(a.follows for a in axes[-1]):
        heads = axes[-1]
    counts = tuple([atom for atom in atoms if atom not in heads])
    shared = heads
    while shared and not any(shared[-1] in flat(view.layout) for view in (key, value)):
        shared = shared[:-1]
    scale = 1 / sqrt(size_of(size)) if recipe.scale is None else recipe.scale
    ratio = scale * by_query * by_key * sqrt(size_of(size))
    if not counts:
        query, key = _as_tokens(lifter, query, heads), _as_tokens(lifter, key, shared)
        value = _as_tokens(lifter, value, shared, key)
    else:
        cut = in_windows if all({*counts} <= {*flat(v.layout)} for v in views) else in_runs
        query, key, value = (
            cut(lifter, view, counts, view.axes[-2], own + view.axes[-1])
            for view, own in zip(views, (heads, shared, shared), strict=True)
        )
        half = len(query.layout) // 2
        if key.layout[:half] != query.layout[:half] or key.positions != value.positions:
            return None
        counts = flat(query.layout[:half])
    scores = Scores((*axes, query.axes[-2], key.axes[-2]), counts, heads, query)
    bias = read_bias(lifter, recipe.terms, scores)
    extra = [bias_tensor(lifter, bias.views, scores)] if bias.views else []
    if extra and extra[0] is None:
        return None
    query, key, value = (_cut_with(lifter, view, bias.shift) for view in (query, key, value))
    if not isclose(ratio, 1, rel_tol=1e-6):
        query = query.on(lifter.emit(Times(factor=float(f"{ratio:.12g}")), query.tensor))
    op = Attend(
        heads=size_of(heads),
        key_heads=size_of(shared),
        causal=bias.causal or recipe.causal,
        dropout=recipe.dropout,
        shift=bias.shift,
    )
    tensor = lifter.emit(op, query.tensor, key.tensor, value.tensor, *filter(None, extra))
    is_relative = all(
        each and lifter.maker[each].op.name == "relative_bias"
        for each in extra
        if each in lifter.maker
    )
    if not is_relative and any(atom.follows for atom in query.axes[-2]):
        lifter.hold(tensor)
    layout = (*query.positions, heads + value.axes[-1])
    return View(tensor, layout, (*axes, query.axes[-2], value.axes[-1]))


def _in_any_form(lifter: Lifter, query: View, key: View, value: View, recipe: Recipe) -> View:
    if recipe.dropout and not lifter.training:
        raise Refusal("keeps its dropout on in evaluation")
    if found := attended(lifter, query, key, value, recipe):
        return found
    if recipe.causal:
        raise Refusal("has causal attention over axes that are not tokens")
    scale = 1 / sqrt(query.shape[-1]) if recipe.scale is None else recipe.scale
    scores = with_number(lifter, "mul", multiplied(lifter, query, key.swapped(-1, -2)), scale)
    if recipe.scale is None and any(atom.follows for atom in query.axes[-1]):
        lifter.hold(scores.tensor)
    for term in recipe.terms:
        scores = combined(lifter, "add", scores, term_view(lifter, term, scores.shape))
    weights = softmax_of(lifter, scores, -1, Softmax())
    if recipe.dropout:
        weights = applied(lifter, weights, Dropout(p=recipe.dropout))
    return multiplied(lifter, weights, value)


@rule("scaled_dot_product_attention")
def fused_attention(
    lifter: Lifter,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> View:
    views = [lifter.view(each) for each in (query, key, value)]
    for place, view in enumerate(views if enable_gqa else ()):
        copies = fresh(query.shape[-3] // view.shape[-3])
        views[place] = view.having(with_item(view.axes, len(view.axes) - 3, view.axes[-3] + copies))
    shape = (*lifter.call.outputs[0].shape[:-1], key.shape[-2])
    terms = (Term(attn_mask, shape),) if attn_mask else ()
    return _in_any_form(
        lifter, views[0], views[1], views[2], Recipe(scale, terms, dropout_p, is_causal)
    )


def _factors(call: Call) -> tuple[Value, Value, bool] | None:
    """Of a product of matrices, with whether the second is transposed."""
    if name_of(call) in ("matmul", "bmm") and min(len(each.shape) for each in call.inputs) > 1:
        return call.inputs[0], call.inputs[1], False
    if call.name == "einsum" and len(call.inputs) == 2 and isinstance(call.args[0], str):
        (first, second), kept = einsum_labels(call.args[0], call.inputs)
        if (
            len(kept) > 1
            and first[:-1] == kept[:-1]
            and second[:-2] == kept[:-2]
            and first[-1] not in kept
        ) and second[-2:] in ([first[-1], kept[-1]], [kept[-1], first[-1]]):
            return call.inputs[0], call.inputs[1], second[-1] == first[-1]
    return None


def _maker(flow: Flow, value: Value) -> Call | None:
    """Past calls that leave each matrix as it is. None if something else reads one of them."""
    while (call := flow.maker.get(value)) and len(flow.readers.get(value, ())) == 1:
        if (
            name_of(call) not in KEEPS_VALUES | RESHAPES
            or call.inputs[0].shape[-2:] != value.shape[-2:]
        ):
            return call
        value = call.inputs[0]
    return None


def _scored(
    flow: Flow, value: Value, recipe: Recipe
) -> tuple[Call, Recipe, list[tuple[str, Value]]] | None:
    """The product behind these scores, with what scales each head."""
    call = _maker(flow, value)
    if not call or _factors(call):
        return (call, recipe, []) if call else None
    name, shape = binary_name(name_of(call)), call.outputs[0].shape
    if (
        name == "masked_fill"
        and len(call.args) == 3
        and (flow.number(call.args[2]) or 0) <= _MASKED
    ):
        terms = (Term(call.args[1], shape, False), *recipe.terms)
        return _scored(flow, call.args[0], recipe._replace(terms=terms))
    if name == "where" and len(call.args) == 3 and (flow.number(call.args[2]) or 0) <= _MASKED:
        return _scored(
            flow, call.args[1], recipe._replace(terms=(Term(call.args[0], shape), *recipe.terms))
        )
    if name not in ("add", "mul", "div") or len(call.args) != 2 or any(call.kwargs.values()):
        return None
    for own, other in [call.args, call.args[::-1]][: 1 + (name != "div")]:
        if not isinstance(own, Value) or own.shape != shape or flow.source(own) != Source.INPUT:
            continue
        if name != "add" and (number := flow.number(other)):
            scale = (recipe.scale or 1) * (number if name == "mul" else 1 / number)
            return _scored(flow, own, recipe._replace(scale=scale))
        if not isinstance(other, Value):
            continue
        added = recipe._replace(terms=(Term(other, shape), *recipe.terms))
        if name == "add" and recipe.scale == 1 and (found := _scored(flow, own, added)):
            return found
        found = _scored(flow, own, recipe) if name != "add" and other.shape[-2:] == (1, 1) else None
        if found and found[1].terms == recipe.terms and found[0].outputs[0].shape == shape:
            return found[0], found[1], [*found[2], (name, other)]
    return None


@rule("matmul bmm einsum", priority=1)
def spelled_out(lifter: Lifter, *_: object) -> View | None:
    """A product with a softmax of a product."""
    flow, factors = lifter.flow, _factors(lifter.call)
    if not factors:
        return None
    weights, given, is_turned = factors
    call, is_mirrored = _maker(flow, given), False
    if call and call.name in ("transpose", "permute", "mT") and not is_turned:
        inner, before = _maker(flow, call.inputs[0]), lifter.view(call.inputs[0])
        is_swap = before.swapped(-1, -2).axes == lifter.view(given).axes
        if is_swap and inner and inner.name in ("softmax", "dropout"):
            weights, given, is_turned, is_mirrored = call.inputs[0], weights, True, True
    call, recipe = _maker(flow, weights), Recipe(1.0)
    if call and call.name == "dropout" and call.kwargs.get("training") in (False, lifter.training):
        recipe = Recipe(1.0, dropout=call.kwargs["p"] * call.kwargs["training"])
        call = _maker(flow, call.inputs[0])
    if not call or call.name != "softmax" or flow.source(weights) != Source.INPUT:
        return None
    dim = call.args[1] if call.args[1:] else call.kwargs.get("dim")
    found = (
        _scored(flow, call.inputs[0], recipe)
        if dim in (-1, len(call.inputs[0].shape) - 1)
        else None
    )
    if not found or not (pair := _factors(found[0])) or found[0].outputs[0].shape != weights.shape:
        return None
    query, key, value = map(lifter.view, (pair[0], pair[1], given))
    for name, factor in found[2]:
        query = combined(lifter, name, query, lifter.view(factor))
    key, value = (
        key if pair[2] else key.swapped(-1, -2),
        value.swapped(-1, -2) if is_turned else value,
    )
    view = attended(lifter, query, key, value, found[1])
    return view and (view.swapped(-1, -2) if is_mirrored else view)


@rule("multi_head_attention_forward")
def multi_head(
    lifter: Lifter,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    in_weight: Value | None,
    in_bias: Value | None,
    bias_k: Value | None,
    bias_v: Value | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Value,
    out_bias: Value | None,
    training: bool = True,
    key_padding_mask: Value | None = None,
    attn_mask: Value | None = None,
    is_causal: bool = False,
    **more: object,
) -> list[View] | None:
    """Its second result, the weights, is refused where it is used."""
    stored, views = lifter.flow.stored, []
    joint, offsets, last = stored(in_weight), stored(in_bias), stored(out_weight)
    if (
        bias_k
        or add_zero_attn
        or more.get("static_k")
        or more.get("static_v")
        or len(query.shape) != 3
    ):
        return None
    if not last or (in_bias and not offsets) or (out_bias and not stored(out_bias)):
        return None
    for place, (letter, each) in enumerate(zip("qkv", (query, key, value), strict=True)):
        own = list(range(place * width, (place + 1) * width))
        weight = rows(joint, own) if joint else stored(more.get(f"{letter}_proj_weight"))
        if not weight:
            return None
        view = dense(
            lifter, lifter.view(each).swapped(0, 1), width, weight, offsets and rows(offsets, own)
        )
        views.append(reshaped(lifter, view, (*view.shape[:2], heads, width // heads)).swapped(1, 2))
    length, batch, _ = query.shape
    shape, terms = (batch, heads, length, key.shape[0]), []
    if attn_mask:
        terms.append(
            Term(attn_mask, (batch * heads, *shape[2:]) if attn_mask.shape[2:] else shape, False)
        )
    if key_padding_mask:
        return None
    recipe = Recipe(None, tuple(terms), dropout_p * training)
    first, own_heads, tokens, size = (
        view := _in_any_form(lifter, views[0], views[1], views[2], recipe)
    ).axes
    view = dense(
        lifter, view.having([first, tokens, own_heads + size]), width, last, stored(out_bias)
    )
    return [view.swapped(0, 1)]
