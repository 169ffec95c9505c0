"""Normalisation, and the other layers with a weight for each channel or position."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from archdsl.capture import Value, leaves
from archdsl.importer.lift.arithmetic import combined
from archdsl.importer.lift.arranging import arranged, as_in_source, on_channels, settled
from archdsl.importer.lift.factoring import reshaped
from archdsl.importer.lift.flow import Selection, Source
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.moves import numbers
from archdsl.importer.lift.reductions import standardised
from archdsl.importer.lift.statics import repeats_along, start_of
from archdsl.importer.lift.views import Refusal, View, flat, has_batch, size_of, unbatched
from archdsl.importer.listing import Stored
from archdsl.ir.op import Op
from archdsl.ir.ops import norms
from archdsl.ir.ops.activations import Prelu
from archdsl.ir.ops.embeddings import Positions
from archdsl.ir.shapes import Map, Tokens, Vector


def _weights(lifter: Lifter, **given: Value | None) -> dict[str, Stored] | None:
    found = {name: lifter.flow.stored(value) for name, value in given.items()}
    return {name: each for name, each in found.items() if each} if all(found.values()) else None


def _layer(lifter: Lifter, view: View, dim: int, op: Op, weights: dict[str, Stored]) -> View:
    view = on_channels(
        lifter, view, dim, [kind for kind in op.takes if kind in (Map, Vector, Tokens)]
    )
    return view.on(lifter.emit(op, view.tensor, weights=weights))


def _scaled(
    lifter: Lifter, view: View, weight: Value | None, bias: Value | None, after: int
) -> View:
    """`after` counts the axes behind those of the weights."""
    for name, value in ("mul", weight), ("add", bias):
        if value is not None:
            found = lifter.flow.selection(value)
            index = found and found.places.reshape(*value.shape, *[1] * after)
            named = (
                found
                and index is not None
                and with_weight(lifter, name, view, found._replace(places=index))
            )
            if named:
                view = named
            else:
                other = lifter.view(value)
                view = combined(lifter, name, view, other.having(other.axes + ((),) * after))
    return view


def _require_samples(view: View) -> None:
    if unbatched(view.axes[0]) or has_batch(flat(view.axes[1:])):
        raise Refusal("takes statistics over parts of a sample that it keeps in the batch")


@rule("batch_norm")
def batch_norm(
    lifter: Lifter,
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> View:
    weights = _weights(lifter, weight=weight, bias=bias)
    if not weights or not (running_mean and running_mean.name and running_var and running_var.name):
        raise Refusal("has a batch norm without weights or running statistics")
    if training != lifter.training:
        raise Refusal("has a batch norm that does not follow the model's mode")
    if getattr(lifter.call.scope.module, "momentum", 0) is None:
        raise Refusal("has a batch norm that averages over all batches")
    weights |= {"running_mean": Stored(running_mean.name), "running_var": Stored(running_var.name)}
    counter = running_mean.name.removesuffix("running_mean") + "num_batches_tracked"
    if counter in lifter.buffers:
        weights["num_batches_tracked"] = Stored(counter)
    return _layer(
        lifter, lifter.view(input), 1, norms.BatchNorm(eps=eps, momentum=momentum), weights
    )


@rule("layer_norm")
def layer_norm(
    lifter: Lifter,
    input: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> View:
    view, count = lifter.view(input), len(numbers(normalized_shape))
    if count == 1 and (weights := _weights(lifter, weight=weight, bias=bias)):
        return _layer(lifter, view, -1, norms.LayerNorm(eps=eps), weights)
    return _scaled(lifter, standardised(lifter, view, range(-count, 0), eps), weight, bias, 0)


@rule("rms_norm")
def rms_norm(
    lifter: Lifter,
    input: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    eps: float | None = None,
) -> View:
    view, count = lifter.view(input), len(numbers(normalized_shape))
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    if count == 1 and (weights := _weights(lifter, weight=weight)):
        return _layer(lifter, view, -1, norms.RmsNorm(eps=eps), weights)
    return _scaled(
        lifter, standardised(lifter, view, range(-count, 0), eps, False), weight, None, 0
    )


@rule("group_norm")
def group_norm(
    lifter: Lifter,
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> View:
    view = lifter.view(input)
    if (weights := _weights(lifter, weight=weight, bias=bias)) and not unbatched(view.axes[0]):
        _require_samples(view)
        return _layer(lifter, view, 1, norms.GroupNorm(groups=num_groups, eps=eps), weights)
    first, channels, *sides = input.shape
    view = reshaped(lifter, view, (first, num_groups, channels // num_groups, *sides))
    view = reshaped(lifter, standardised(lifter, view, range(2, len(view.axes)), eps), input.shape)
    return _scaled(lifter, view, weight, bias, len(sides))


@rule("instance_norm")
def instance_norm(
    lifter: Lifter,
    input: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> View | None:
    weights = _weights(lifter, weight=weight, bias=bias) if weight or bias else {}
    if running_mean or weights is None:
        return None
    _require_samples(view := lifter.view(input))
    return _layer(lifter, view, 1, norms.InstanceNorm(eps=eps, affine=bool(weights)), weights)


@rule("local_response_norm")
def local_response_norm(
    lifter: Lifter, input: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1
) -> View:
    op = norms.LocalResponseNorm(size=size, alpha=alpha, beta=beta, k=k)
    return _layer(lifter, lifter.view(input), 1, op, {})


@rule("prelu")
def prelu(lifter: Lifter, input: Value, weight: Value) -> View | None:
    weights, view = _weights(lifter, weight=weight), settled(lifter, lifter.view(input))
    if not weights:
        return None
    is_shared = weight.shape == (1,)
    if is_shared and view.kind is Tokens:
        view = arranged(lifter, view, Map, (view.channels, *view.positions))
    if is_shared:
        return view.on(lifter.emit(Prelu(shared=True), view.tensor, weights=weights))
    return _layer(lifter, view, 1, Prelu(), weights)


def with_weight(lifter: Lifter, name: str, view: View, found: Selection) -> View | None:
    """A product or a sum with a parameter, as the layer that has that parameter."""
    index = found.places.reshape((1,) * (len(view.axes) - found.places.dim()) + found.places.shape)
    if index.dim() != len(view.axes) or any(
        n not in (1, m) for n, m in zip(index.shape, view.shape, strict=True)
    ):
        return None
    for dim in range(index.dim()):
        index = index.narrow(dim, 0, 1) if repeats_along(index, dim) else index
    found, view = found._replace(places=index), settled(lifter, view)
    atoms = flat([group for group, size in zip(view.axes, index.shape, strict=True) if size > 1])
    if atoms and atoms == view.channels and found.is_whole:
        stored, start = found.stored((size_of(atoms),)), start_of(found.parameter)
        if name == "mul":
            scale = norms.ChannelScale(init=1.0 if start is None else start)
            return view.on(lifter.emit(scale, view.tensor, weights={"weight": stored}))
        step = lifter.made_by(view, norms.ChannelScale)
        if step and "bias" not in step.weights and step.scope is lifter.call.scope:
            weights = {**step.weights, "bias": stored}
            return view.on(
                lifter.emit(step.op.with_values({"bias": True}), *step.inputs, weights=weights)
            )
    is_sequence = len(view.axes) == 3 and len(found.parameter.shape) > 1
    if (
        name != "add"
        or atoms != flat(view.axes[1:])
        or not has_batch(view.axes[0])
        or unbatched(view.axes[0])
    ):
        return None
    if (
        len(view.axes) < 3
        or not view.axes[-1]
        or view.channels != view.axes[-1]
        or not flat(view.axes[1:-1])
    ):
        return None
    view = as_in_source(lifter, view, Tokens)
    op, shape = Positions(), view.shape[1:]
    count, width = torch.Size(found.parameter.shape).numel(), view.shape[-1]
    starts = (
        is_sequence
        and not count % width
        and torch.equal(index.flatten(), torch.arange(index.numel()))
    )
    if starts and (not found.is_whole or _is_cut(lifter, found.parameter)):
        op, shape = Positions(length=count // width), (count // width, width)
        found = found._replace(places=torch.arange(count))
    elif not found.is_whole:
        return None
    return view.on(lifter.emit(op, view.tensor, weights={"weight": found.stored(shape)}))


@rule("add mul", priority=1)
def weighted(lifter: Lifter, input: object, other: object) -> View | None:
    for tensor, weight in (input, other), (other, input):
        if isinstance(tensor, Value) and lifter.flow.source(tensor) == Source.INPUT:
            found = lifter.flow.selection(weight)
            if found and found.is_only_use:
                return with_weight(lifter, lifter.call.name.strip("_"), lifter.view(tensor), found)
    return None


def _is_cut(lifter: Lifter, parameter: Value) -> bool:
    """Whether the source asks for some rows of a table, even if that is all of them this time."""
    call = lifter.flow.readers[parameter][0]
    is_sliced = call.name == "__getitem__" and any(leaves(call.args[1], int))
    return is_sliced or call.name in ("embedding", "narrow")
