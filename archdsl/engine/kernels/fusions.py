"""Picks the kernels that do a whole unit at once, and proves them equal to plain."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from archdsl.capture import Value
from archdsl.engine.graph import Node
from archdsl.engine.kernels import choice, gpu, proof
from archdsl.engine.kernels.maps import CHANNELS_LAST, laid_out, new_map, with_strides
from archdsl.engine.kernels.reference import Affine, Convolution, Pooling, plain_norm
from archdsl.engine.operations.batched import Prepare, cut
from archdsl.engine.operations.dense import Append
from archdsl.engine.operations.fused import FusedUnit, Fusion
from archdsl.engine.operations.unit import BIAS, GAMMA, MEAN, WEIGHT, Chain
from archdsl.engine.operations.widen import Widen

WEIGHT_STEP = 8
"""A fused convolution's weight has zeros up to a multiple of this many input channels."""
_WIDEST_WINDOW = 3


def candidate(node: Node, unit: FusedUnit, measures: bool) -> Fusion | None:
    """None where no kernel fits, or where torch's should be quicker."""
    from archdsl.engine.kernels.gpu import layers, tiles

    layer, x, weight = unit.layer, node.x, node.inputs[WEIGHT]
    if not gpu.takes(*node.inputs, node.output):
        return None
    if isinstance(layer, Pooling):
        window = [set(sizes) for sizes in (layer.kernel, layer.stride, layer.padding)]
        if layer.ceil or any(len(sizes) > 1 for sizes in window):
            return None
        (side,), (stride,), (padding,) = window
        takes_maximum = layer.count_padding is None
        if side > _WIDEST_WINDOW or 2 * stride < side or (padding and not takes_maximum):
            return None
        return layers.FusedPooling(side, stride, padding, takes_maximum)
    assert isinstance(layer, Convolution) and weight
    outputs, _, side, other_side = weight.shape
    geometry = layer.stride, layer.dilation, layer.padding, layer.groups, other_side
    if side not in (1, 3) or geometry != ((1, 1), (1, 1), (side // 2,) * 2, 1, side):
        return None
    if x.dtype is torch.float32 and not gpu.allows_tf32():
        return None
    if prod(weight.shape) >= 2**30 or x.shape[3] >= 2**13:  # Offsets within a tile have 32 bits.
        return None
    sizes = tiles.for_convolution(x, outputs, side, unit.norm is not None)
    return layers.FusedConvolution(sizes, measures) if sizes else None


def proves(node: Node, unit: FusedUnit, appends_at: int) -> bool:
    """Its maps lie in memory as they will in use, so that the same variants of the kernels run."""
    from archdsl.engine.kernels.gpu.norms import summary

    norm, layer, x = unit.norm, unit.layer, node.x
    assert layer
    pitch = x.shape[1] + -x.shape[1] % 16
    chain = unit.chain and Chain(CHANNELS_LAST, pitch, True)
    alone = replace(unit, chain=chain, deferred=0, owed=0)
    given = {
        "x": choice.first_samples(x),
        **dict(zip(("gamma", "beta"), node.inputs[GAMMA:MEAN], strict=True)),
        "weight": _as(node.inputs[WEIGHT], x),
        "bias": _as(node.inputs[BIAS], x),
    }
    names = [name for name, value in given.items() if value]
    before = 16 + appends_at % 16

    def fast(*tensors: Tensor) -> list[Tensor]:
        x, gamma, beta, weight, bias = map(dict(zip(names, tensors, strict=True)).get, given)
        assert x is not None
        x = Append(pitch, CHANNELS_LAST, True, ())(x) if chain else laid_out(x, CHANNELS_LAST)
        mean = var = table = features = None
        if norm:
            tabled = None if weight is None else (gamma, beta, norm.eps)
            mean, var, table = summary(x.detach(), None, None, None, (1, 0, 0), tabled)
        if weight is not None:
            weight = F.pad(weight, (0, 0, 0, 0, 0, -x.shape[1] % WEIGHT_STEP))
        if unit.appends:
            width = before + unit.appends + -(before + unit.appends) % 16
            features = new_map(x, (len(x), width, *x.shape[2:]))[:, :before]
        inputs = x, gamma, beta, mean, var, None, weight, bias, table, None, features
        out, passed, sums, _ = alone(*inputs)
        moments = () if sums is None else summary(out, sums, None, None, (1, 0, 0), None)[:2]
        return [out, *[passed] * unit.passes_on, *moments]

    def plain(*tensors: Tensor) -> list[Tensor]:
        x, gamma, beta, weight, bias = map(dict(zip(names, tensors, strict=True)).get, given)
        assert x is not None
        out = x
        if norm and gamma is not None and beta is not None:
            out = plain_norm(norm, x, Affine(gamma, beta, gamma, beta), None)
        out = layer.reference().forward(out, weight, bias)
        var, mean = torch.var_mean(out.detach().float(), (0, 2, 3), correction=0)
        return [out, *[x] * unit.passes_on, *[mean, var] * getattr(unit.fusion, "measures", False)]

    def prove() -> bool:
        with torch.autocast(x.device.type, enabled=False):
            return proof.agree(fast, plain, choice.samples(*given.values()), True)

    key = unit.fusion, layer, norm, bool(chain), unit.passes_on, unit.appends and before
    return choice.proved(key, list(given.values()), prove)


def preparation(sources: Sequence[Value], targets: Sequence[Value]) -> Prepare | None:
    """The operation that copies these parameters at once, if it gives exactly torch's results."""
    from archdsl.engine.kernels.gpu.copies import Copier

    # Not the Values of the parameters, which would keep them alive.
    sources = [replace(value, tensor=None) for value in sources]
    prepare = Prepare(sources, targets, Copier(sources, targets), Copier(targets, sources))

    def prove() -> bool:
        given = [
            with_strides(x, v.strides)
            for x, v in zip(choice.samples(*sources), sources, strict=True)
        ]
        try:
            made = prepare.there(given)
            returned = prepare.back(made)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
        same = [
            (new == Widen(new.shape)(old).to(new.dtype)).all() & (back == cut(new, source)).all()
            for old, new, back, source in zip(given, made, returned, sources, strict=True)
        ]
        return bool(torch.stack(same).all())

    both = *sources, *targets
    return prepare if choice.proved(tuple([v.strides for v in both]), both, prove) else None


def _as(value: Value | None, x: Value) -> Value | None:
    return value and replace(value, dtype=x.dtype)
