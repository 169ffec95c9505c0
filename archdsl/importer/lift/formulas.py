"""Layers that the source spells out in arithmetic, told by what they make of trial values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import exp, log, prod

import torch
import torch.nn.functional as F

from archdsl.backends.pytorch.library.attention import add_sines, rotate
from archdsl.capture import Call, Value
from archdsl.importer.lift.arithmetic import POINTWISE, applied
from archdsl.importer.lift.arranging import arranged, on_channels
from archdsl.importer.lift.factoring import reshaped
from archdsl.importer.lift.flow import (
    KEEPS_VALUES,
    MOVES,
    Flow,
    Source,
    name_of,
    operands,
    reshaped_weight,
    words,
)
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.sliding import conv_of, slid, with_bias
from archdsl.importer.lift.views import View
from archdsl.importer.listing import Stored
from archdsl.ir.op import Op
from archdsl.ir.ops import activations as act
from archdsl.ir.ops.attention import Rotary
from archdsl.ir.ops.embeddings import SinePositions
from archdsl.ir.ops.norms import ChannelScale, LayerNorm, RmsNorm
from archdsl.ir.ops.weighted import StandardisedConv
from archdsl.ir.shapes import Map, Tokens, Vector

_ACTIVATIONS: dict[Op, Callable[[torch.Tensor], torch.Tensor]] = {
    act.Silu(): F.silu,
    act.Gelu(): F.gelu,
    act.Gelu(approximate=True): partial(F.gelu, approximate="tanh"),
    act.Hardswish(): F.hardswish,
    act.Hardsigmoid(): F.hardsigmoid,
    act.Mish(): F.mish,
}
_MOST_CALLS = 16
_STATISTICS = POINTWISE | KEEPS_VALUES | words("mean var sum rsqrt square reciprocal")
_TURNS = MOVES | words("neg mul add sub cat")


def formulas_for(
    flow: Flow, end: Value, passes: frozenset[str]
) -> Iterator[tuple[Value, list[Call]]]:
    """Each tensor from which these calls and constants alone make `end`, the nearest first."""
    starts, calls = {end}, list[Call]()
    while len(calls) < _MOST_CALLS and starts:
        makers = [flow.maker[value] for value in starts if value in flow.maker]
        call = max(makers, key=flow.time.__getitem__, default=None)
        if not call or name_of(call) not in passes:
            return
        calls.insert(0, call)
        starts -= set(call.outputs)
        starts |= {value for value in operands(call) if flow.source(value) != Source.CONSTANT}
        if len(starts) == 1 and len(calls) > 1:
            yield next(iter(starts)), list(calls)


def are_close(a: torch.Tensor, b: torch.Tensor, tolerance: float = 1e-6) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=tolerance, atol=tolerance)


def trial(*shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def _is_alone(flow: Flow, calls: list[Call]) -> bool:
    """Whether nothing else reads what lies between them."""
    inner = [flow.readers.get(value, []) for call in calls[:-1] for value in call.outputs]
    return all(reader in calls for readers in inner for reader in readers)


def _has_numbers_only(flow: Flow, calls: list[Call]) -> bool:
    constants = [v for call in calls for v in operands(call) if flow.source(v) == Source.CONSTANT]
    return all(prod(value.shape) == 1 for value in constants)


@rule("mul div", priority=1)
def activation(lifter: Lifter, *_: object) -> View | None:
    flow, end = lifter.flow, lifter.call.outputs[0]
    for start, calls in formulas_for(flow, end, POINTWISE):
        if start.shape == end.shape and _has_numbers_only(flow, calls) and _is_alone(flow, calls):
            points = torch.cat([3 * trial(64), 300 * trial(16)])
            found = flow.run(calls, {start: points}, end).flatten()
            for op, function in _ACTIVATIONS.items():
                if are_close(found, function(points)):
                    return applied(lifter, lifter.view(start), op)
    return None


def _norm_behind(flow: Flow, end: Value, dim: int) -> tuple[Value, bool, float] | None:
    """The tensor that `end` is the norm of, whether that is centred, and its epsilon."""
    for start, calls in formulas_for(flow, end, _STATISTICS):
        if (
            start.shape != end.shape
            or not _has_numbers_only(flow, calls)
            or not _is_alone(flow, calls)
        ):
            continue
        if not any(call.name in ("mean", "var", "sum") for call in calls):
            continue
        x = trial(*[size if d == dim else min(size, 2) for d, size in enumerate(end.shape)])
        small, large = (flow.run(calls, {start: x * scale}, end) for scale in (1e-3, 1))
        for centred in False, True:
            own = x - x.mean(dim, keepdim=True) * centred
            square = own.square().mean(dim, keepdim=True)
            eps = float(f"{float((1e-6 * ((own / small).square() - square)).median()):.4g}")
            if 0 < eps < 1 and are_close(large, own / (square + eps).sqrt(), 1e-9):
                return start, centred, eps
    return None


@rule("mul add", priority=2)
def norm(lifter: Lifter, input: object, other: object) -> View | None:
    """An RMS norm at its scale, and a layer norm at its shift."""
    flow, weights, values = lifter.flow, {}, [input, other]
    for name in ["bias", "weight"][name_of(lifter.call) == "mul" :]:
        given = sorted([v for v in values if isinstance(v, Value)], key=flow.source)
        if list(map(flow.source, given)) != [Source.WEIGHT, Source.INPUT]:
            return None
        (weight, tensor), found = given, flow.selection(given[0])
        dims = [dim - len(weight.shape) for dim, size in enumerate(weight.shape) if size > 1]
        if not found or not found.is_whole or len(dims) != 1 or len(flow.readers[tensor]) > 1:
            return None
        weights[name, dims[0]] = found.stored((prod(weight.shape),))
        call = flow.maker.get(tensor)
        values = list(call.args) if call and name_of(call) == "mul" else []
    dim = dims[0] % len(tensor.shape)
    behind = _norm_behind(flow, tensor, dim)
    if not behind or behind[1] != (len(weights) == 2) or len({d for _, d in weights}) > 1:
        return None
    view = on_channels(lifter, lifter.view(behind[0]), dim, (Map, Vector, Tokens))
    op = LayerNorm(eps=behind[2]) if behind[1] else RmsNorm(eps=behind[2])
    return view.on(lifter.emit(op, view.tensor, weights={n: w for (n, _), w in weights.items()}))


def _base_of(before: torch.Tensor, after: torch.Tensor) -> float:
    """From the second token, and the pair that turns second fastest."""
    half = before.shape[-1] // 2
    pairs = [torch.complex(x[0, 1, :, 1], x[0, 1, :, half + 1]) for x in (before, after)]
    angle = float((pairs[1] * pairs[0].conj()).sum().angle())
    return float(f"{angle**-half:.3g}") if 1e-3 < angle < 1 and -half * log(angle) < 99 else 0


def _turning(flow: Flow, calls: list[Call], start: Value, end: Value) -> tuple[int, float] | None:
    """The axis of the tokens and the base, if these calls are rotary positions."""
    x = trial(*start.shape).float()
    y, x = flow.run(calls, {start: x}, end), x.reshape(end.shape)
    for dim in 2, 1:
        before, after = (each[:1].movedim(dim, 1) for each in (x, y))
        base = end.shape[dim] > 1 and _base_of(before, after)
        if base and are_close(
            rotate(before.flatten(2), before.shape[2], base), after.flatten(2), 2e-3
        ):
            return dim, base
    return None


@rule("add cat", priority=1)
def rotary(lifter: Lifter, *_: object, **__: object) -> View | None:
    flow, end = lifter.flow, lifter.call.outputs[0]
    if len(end.shape) != 4 or end.shape[-1] % 2 or end.shape[-1] < 4:
        return None
    for start, calls in formulas_for(flow, end, _TURNS):
        tables = [flow.constant(v) for c in calls if name_of(c) == "mul" for v in c.inputs]
        sums = [float(table.sum()) for table in tables if table is not None and table.numel() > 1]
        if len(sums) not in (2, 4) or prod(start.shape) != prod(end.shape):
            continue
        key = repr([sums, *[(call.name, call.args, call.kwargs) for call in calls]])
        if key not in lifter.turnings:
            lifter.turnings[key] = _turning(flow, calls, start, end)
        if not (found := lifter.turnings[key]):
            return None
        (dim, base), view = found, reshaped(lifter, lifter.view(start), end.shape, lifter.others)
        if view.axes[0] != (lifter.batch,):
            return None
        view = arranged(lifter, view, Tokens, (view.axes[dim], view.axes[3 - dim] + view.axes[3]))
        return view.on(lifter.emit(Rotary(heads=end.shape[3 - dim], base=base), view.tensor))
    return None


@rule("add", priority=1)
def sine_positions(lifter: Lifter, input: object, other: object) -> View | None:
    for tensor, value in (input, other), (other, input):
        table = lifter.flow.constant(value)
        if table is None or not isinstance(tensor, Value) or tensor not in lifter.views:
            continue
        view = lifter.view(tensor)
        if len(view.axes) != 3 or (lifter.batch,) not in view.axes[:2] or min(view.shape) < 2:
            continue
        dim = view.axes.index((lifter.batch,))
        table = table.expand(view.shape).movedim(dim, 0).float()
        for halves in (False, True) if view.shape[2] > 3 and not view.shape[2] % 2 else ():
            angle = float(table[0, 1, 1 if halves else 2].asin())
            exponent = -view.shape[2] / 2 * log(angle) if 0 < angle < 1 else 99
            op = SinePositions(base=float(f"{exp(min(exponent, 30)):.3g}"), halves=halves)
            if are_close(add_sines(torch.zeros_like(table), op.base, halves), table, 2e-4):
                view = arranged(lifter, view, Tokens, (view.axes[1 - dim], view.axes[2]))
                return view.on(lifter.emit(op, view.tensor))
    return None


@rule("conv1d conv2d conv3d", priority=1)
def standardised_conv(
    lifter: Lifter, input: Value, weight: Value, bias: Value | None = None, *_: object, **__: object
) -> View | None:
    """Each filter may have a gain, which is then a scale on the channel that it makes."""
    flow = lifter.flow
    if weight.name or flow.source(weight) != Source.WEIGHT:
        return None
    starts, calls = flow.between(
        weight, MOVES | _STATISTICS | words("batch_norm layer_norm std var_mean std_mean")
    )
    filters = [
        value for value in starts if value.shape == weight.shape and flow.is_parameter(value)
    ]
    gains = [
        value for value in starts if prod(value.shape) == weight.shape[0] and value not in filters
    ]
    if len(filters) != 1 or len(starts) != 1 + len(gains[:1]) or not all(v.name for v in gains):
        return None
    x, gain = trial(*weight.shape), 2 + trial(weight.shape[0]).sin()
    given = {value: gain.view(value.shape) for value in gains}
    tiny, small, large = (
        flow.run(calls, given | {filters[0]: x * scale}, weight).flatten(1)
        / (gain[:, None] if gains else 1)
        for scale in (1e-3, 1, 1e4)
    )
    own = x.flatten(1) - x.flatten(1).mean(1, keepdim=True)
    square = own.square().mean(1, keepdim=True)
    factor = float((large / own * square.sqrt()).median())
    eps = float(f"{float((1e-6 * ((factor * own / tiny).square() - square)).median()):.4g}")
    if not 0 < eps < 1 or not are_close(small, factor * own / (square + eps).sqrt(), 1e-9):
        return None
    input, plain = conv_of(lifter, input)
    offset, factor = flow.stored(bias), float(f"{factor:.9g}")
    is_plain = not gains and factor == 1
    op = StandardisedConv.of(plain.values | {"eps": eps, "bias": bool(offset) and is_plain})
    weights = {"weight": Stored(filters[0].name)} | (
        {"bias": offset} if offset and is_plain else {}
    )
    view = slid(lifter, input, op, **weights)
    if factor != 1:
        view = applied(lifter, view, act.Times(factor=factor))
    if gains:
        weights = {"weight": reshaped_weight(Stored(gains[0].name), (op.width,))}
        weights |= {"bias": offset} if offset else {}
        view = view.on(lifter.emit(ChannelScale(bias=bool(offset)), view.tensor, weights=weights))
    return with_bias(lifter, view, None if "bias" in weights else bias)
