"""Calls that work along an axis: reductions, and what is built on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from archdsl.capture import Value
from archdsl.importer.lift.arithmetic import applied, combined, parted, with_number
from archdsl.importer.lift.arranging import (
    arranged,
    on_channels,
    out_of_windows,
    settled,
)
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.moves import numbers
from archdsl.importer.lift.slices import sliced
from archdsl.importer.lift.views import (
    Refusal,
    View,
    flat,
    has_batch,
    size_of,
)
from archdsl.ir.op import Op
from archdsl.ir.ops import OPS
from archdsl.ir.ops import activations as act
from archdsl.ir.ops import elementwise as ew
from archdsl.ir.ops import reductions as red
from archdsl.ir.ops.pools import GlobalAvgPool, GlobalMaxPool
from archdsl.ir.shapes import Map, Tokens, Vector


def softmax_of(lifter: Lifter, view: View, dim: int, op: Op) -> View:
    view = on_channels(lifter, view, dim, (Map, Vector, Tokens))
    return view.on(lifter.emit(op, view.tensor))


@rule("softmax log_softmax")
def softmax(lifter: Lifter, input: Value, dim: int | None = None, *_: object, **__: object) -> View:
    dim = int(len(input.shape) not in (0, 1, 3)) if dim is None else dim
    return softmax_of(lifter, lifter.view(input), dim, OPS[lifter.call.name]())


def reduced(
    lifter: Lifter, kind: type[Op], view: View, dims: Sequence[int], keep: bool = True
) -> View:
    dims = [dim % len(view.axes) for dim in dims] or range(len(view.axes))
    gone = flat([view.axes[dim] for dim in dims])
    if has_batch(gone):
        raise Refusal("works across the samples of a batch")
    axes = [() if dim in dims else g for dim, g in enumerate(view.axes) if keep or dim not in dims]
    if not gone and kind not in (red.Variance, red.L2Norm):
        return view.having(axes)
    view = settled(lifter, view)
    missing = tuple([atom for atom in gone if atom not in flat(view.layout)])
    if missing or any(0 < len(set(group) & set(gone)) < len(group) for group in view.layout):
        view = out_of_windows(lifter, view)
        view = arranged(lifter, view, view.kind, parted((*view.layout, missing), gone))
    layout = tuple([() if set(group) & set(gone) else group for group in view.layout])
    names = [
        name[1:]
        for name, g in zip(view.tensor.shape.axis_names(), view.layout, strict=True)
        if set(g) & set(gone)
    ]
    if set(flat(view.positions)) == set(gone):
        names, pool = ["positions"], {"mean": GlobalAvgPool, "max": GlobalMaxPool}.get(kind.name)
        if pool and (view.kind is Map or not keep):
            layout = layout if view.kind is Map else layout[-1:]
            return View(lifter.emit(pool(), view.tensor), layout, tuple(axes))
    tensor = lifter.emit(kind.of({"over": " ".join(names)}), view.tensor)
    return View(tensor, layout, tuple(axes))


@rule("mean sum amax amin")
def reduce(
    lifter: Lifter, input: Value, dim: object = (), keepdim: bool = False, dtype: object = None
) -> View:
    kind = OPS[lifter.call.name.removeprefix("a")]
    return reduced(lifter, kind, lifter.view(input), numbers(dim), keepdim)


@rule("max min")
def extreme(lifter: Lifter, input: Value, dim: int, keepdim: bool = False) -> list[View]:
    """Its second result, the indices, is refused where it is used."""
    return [reduced(lifter, OPS[lifter.call.name], lifter.view(input), [dim], keepdim)]


@rule("var std")
def variance(
    lifter: Lifter,
    input: Value,
    dim: object = (),
    unbiased: bool = True,
    keepdim: bool = False,
    correction: int | None = None,
) -> View:
    whole, dims = lifter.view(input), numbers(dim)
    view = reduced(lifter, red.Variance, whole, dims, keepdim)
    atoms = flat([whole.axes[each] for each in dims] or whole.axes)
    if lost := int(unbiased) if correction is None else correction:
        view = with_number(lifter, "mul", view, size_of(atoms) / (size_of(atoms) - lost))
        if any(atom.follows for atom in atoms):
            lifter.hold(view.tensor)
    return applied(lifter, view, ew.Sqrt()) if lifter.call.name == "std" else view


@rule("norm linalg_vector_norm linalg_norm")
def norm(
    lifter: Lifter,
    input: Value,
    p: Any = 2,
    dim: object = (),
    keepdim: bool = False,
    **more: object,
) -> View | None:
    p, dims = more.pop("ord", p), numbers(dim)
    is_of_matrix = lifter.call.name == "linalg_norm" and len(dims) != 1 and p is not None
    if p not in (2, "fro", None) or any(more.values()) or is_of_matrix:
        return None
    return reduced(lifter, red.L2Norm, lifter.view(input), dims, keepdim)


@rule("normalize")
def normalize(
    lifter: Lifter, input: Value, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> View | None:
    if p != 2 or out:
        return None
    view = lifter.view(input)
    length = with_number(lifter, "maximum", reduced(lifter, red.L2Norm, view, numbers(dim)), eps)
    return combined(lifter, "div", view, length)


def standardised(
    lifter: Lifter, view: View, dims: Sequence[int], eps: float, centred: bool = True
) -> View:
    """A norm without a scale or a shift."""
    if centred:
        spread = reduced(lifter, red.Variance, view, dims)
        view = combined(lifter, "sub", view, reduced(lifter, red.Mean, view, dims))
    else:
        spread = reduced(lifter, red.Mean, with_number(lifter, "pow", view, 2), dims)
    deviation = applied(lifter, with_number(lifter, "add", spread, eps), ew.Sqrt())
    return combined(lifter, "div", view, deviation)


@rule("cosine_similarity")
def cosine_similarity(
    lifter: Lifter, x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8
) -> View | None:
    first, second = (normalize(lifter, each, 2, dim, eps) for each in (x1, x2))
    if not first or not second or x1.shape != x2.shape:
        return None
    return reduced(lifter, red.Sum, combined(lifter, "mul", first, second), [dim], False)


@rule("pairwise_distance")
def pairwise_distance(
    lifter: Lifter, x1: Value, x2: Value, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> View | None:
    gap = with_number(lifter, "add", combined(lifter, "sub", lifter.view(x1), lifter.view(x2)), eps)
    return reduced(lifter, red.L2Norm, gap, [-1], keepdim) if p == 2 else None


@rule("glu")
def glu(lifter: Lifter, input: Value, dim: int = -1) -> View:
    view, dim = lifter.view(input), dim % len(input.shape)
    halves = view.shape[dim] // 2, view.others[dim] // 2
    first, gate = (
        sliced(lifter, view, dim, *[range(place * half, (place + 1) * half) for half in halves])
        for place in (0, 1)
    )
    return combined(lifter, "mul", first, applied(lifter, gate, act.Sigmoid()))
