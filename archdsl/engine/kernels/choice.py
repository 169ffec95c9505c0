"""Picks the form of each kernel: the device's own if it proves equal to plain, else the reference.

No stopwatch has a say, so the same call gives the same bits in every run.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from math import inf, prod
from typing import TypeVar

import torch
from torch import Tensor

from archdsl.capture import Value, substituted
from archdsl.engine.graph import Node, Target, TorchCall
from archdsl.engine.kernels import gpu, pieces, proof
from archdsl.engine.kernels.cpu import native
from archdsl.engine.kernels.cpu.launch import ELEMENTS
from archdsl.engine.kernels.cpu.norms import GeneratedNorm
from archdsl.engine.kernels.maps import CHANNELS_LAST, CONTIGUOUS, laid_out
from archdsl.engine.kernels.packed import Packed
from archdsl.engine.kernels.reference import (
    Affine,
    Convolution,
    Form,
    LayerForm,
    NormForm,
    NormSettings,
    plain_norm,
)
from archdsl.engine.operations.folded import Folded
from archdsl.engine.operations.unit import REFERENCE_NORM, Unit

_PROVED: dict[Hashable, bool] = {}
_TRIED: ContextVar[set[Hashable] | None] = ContextVar("proofs tried", default=None)
_MOST_PROOFS_KEPT = 20_000
_CUDA_ALIGNMENT = 8
_FAILED = "the faster kernel failed its check"
_Form = TypeVar("_Form", bound=Form)


def target_for(device: torch.device, frozen: bool) -> Target:
    if is_cuda(device):
        return Target(CHANNELS_LAST, _CUDA_ALIGNMENT, True, frozen, gpu.is_usable(device))
    # torch's own channels-last norms lose digits on the CPU, so the layout needs our kernels.
    return Target(CHANNELS_LAST if native.machine() else CONTIGUOUS, 1, False, frozen)


def _plainly(reference: _Form, why: str) -> _Form:
    return replace(reference, remark=f"in plain's layout because {why}")


def is_cuda(device: torch.device) -> bool:
    return torch.empty(0, device=device).is_cuda


def proved(key: Hashable, values: Sequence[Value | None], prove: Callable[[], bool]) -> bool:
    forms = [value and (value.shape, value.dtype, value.device) for value in values]
    key = key, *forms, torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    if (known := _PROVED.get(key)) is None:
        if (tried := _TRIED.get()) is not None:
            if key not in tried:
                tried.add(key)
                prove()
            return True
        if len(_PROVED) > _MOST_PROOFS_KEPT:
            _PROVED.clear()
        known = _PROVED[key] = prove()
    return known


@contextmanager
def compiling(device: torch.device) -> Iterator[None]:
    """Proofs only ask for their kernels, which are then compiled together. They all hold."""
    from archdsl.engine.kernels.gpu import launch

    before = _TRIED.set(set())
    try:
        with launch.compiling(device):
            yield
    finally:
        _TRIED.reset(before)


def samples(*values: Value | None) -> list[Tensor]:
    present = filter(None, values)
    return [proof.sample(v.shape, v.dtype, v.device, seed) for seed, v in enumerate(present)]


def first_samples(value: Value) -> Value:
    return replace(value, shape=proof.sliced(value)) if len(value.shape) == 4 else value


def norm(
    settings: NormSettings, inputs: Sequence[Value | None], grad: bool, target: Target
) -> NormForm:
    """`inputs` are the map, its four vectors and the skip."""
    values = [value and first_samples(value) for value in inputs]
    x, *_ = present = list(filter(None, values))
    form = NormForm(CHANNELS_LAST)
    if not is_cuda(x.device):
        if target.layout is CONTIGUOUS or any(value.dtype not in ELEMENTS for value in present):
            return _plainly(REFERENCE_NORM, "there is no generated kernel for it here")
        form = GeneratedNorm(CHANNELS_LAST)
    elif target.fuses and gpu.takes(*inputs):
        from archdsl.engine.kernels.gpu.norms import TritonNorm

        form = TritonNorm(CHANNELS_LAST, remark=gpu.REMARK)
    unit = Unit(settings, None, x.dtype, form)

    def affine(gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor) -> Affine:
        return Affine(4 * gamma, beta, mean.detach(), var.detach() + 1.5)

    def fast(x: Tensor, *others: Tensor) -> object:
        x, vectors = laid_out(x, CHANNELS_LAST), affine(*others[:4])
        moments = form.moments(x.detach()) if settings.training else vectors[2:]
        return unit(x, *vectors[:2], *moments, others[4] if settings.adds else None, None, None)

    def plain(x: Tensor, *others: Tensor, settings: NormSettings = settings) -> Tensor:
        return plain_norm(settings, x, affine(*others[:4]), others[4] if settings.adds else None)

    def clear_of_ties(*tensors: Tensor) -> Tensor:
        y = plain(*tensors, settings=settings._replace(top=None))
        return (y.abs() > 0.2) & ((y - (settings.top or inf)).abs() > 0.2)

    def prove() -> bool:
        with torch.autocast(x.device.type, enabled=False):
            return proof.agree(fast, plain, samples(*values), grad, clear_of_ties)

    return (
        form if proved((form, settings, grad), values, prove) else _plainly(REFERENCE_NORM, _FAILED)
    )


def layer(
    reference: LayerForm, x: Value, weight: Value | None, grad: bool, target: Target
) -> LayerForm:
    form = replace(reference, layout=target.layout)
    if isinstance(form, Convolution) and weight and not is_cuda(x.device):
        misreads = x.dtype.itemsize == 2 and _reads_unwritten_memory(form, x, weight)
        if misreads or (grad and _writes_past_its_buffer(form, weight)):
            return _plainly(reference, "torch's channels-last kernel for it is faulty")
        if not target.frozen and _is_mostly_weights(x, weight):
            return _plainly(reference, "its weights outweigh its input")
    values = first_samples(x), weight and replace(weight, dtype=x.dtype)

    def fast(x: Tensor, weight: Tensor | None = None) -> object:
        return Unit(None, form, x.dtype)(x, *[None] * 5, weight, None)

    def plain(x: Tensor, weight: Tensor | None = None) -> Tensor:
        return reference.forward(x, weight, None)

    def prove() -> bool:
        with torch.autocast(x.device.type, enabled=False):
            return proof.agree(fast, plain, samples(*values), grad)

    holds = form == reference or proved((form, grad), values, prove)
    return form if holds else _plainly(reference, _FAILED)


def in_pieces(form: LayerForm, x: Value, out: Value) -> LayerForm:
    """For the CPU, a form that never has torch allocate a huge map."""
    sizes = [prod(value.shape) * out.dtype.itemsize for value in (out, x)]
    if is_cuda(x.device) or form.layout is CONTIGUOUS or x.shape[0] == 1:
        return form
    pieces.keep_freed_memory()
    splits = sizes[0] > pieces.MAPPED_BYTES, sizes[1] > pieces.MAPPED_BYTES and out.requires_grad
    samples = max(1, x.shape[0] * pieces.PIECE_BYTES // max(sizes))
    remark = form.remark
    return (
        pieces.InPieces(form.layout, form, samples, *splits, remark=remark) if any(splits) else form
    )


def _writes_past_its_buffer(conv: Convolution, weight: Value) -> bool:
    """oneDNN's channels-last weight gradient does, for a strided 1×1 on under 16 channels.

    Its result is right, so a proof passes, and the process crashes at some later allocation.
    """
    return max(conv.stride) > 1 and prod(weight.shape[2:]) == 1 and weight.shape[1] < 16


def _reads_unwritten_memory(conv: Convolution, x: Value, weight: Value) -> bool:
    """oneDNN's 16-bit channels-last kernels do, if dilated or if a stride leaves one column.

    A proof can miss that, as the memory may happen to hold zeros.
    """
    spare = x.shape[-1] + 2 * conv.padding[-1] - weight.shape[-1]
    return max(conv.dilation) > 1 or (conv.stride[-1] > 1 and spare < conv.stride[-1])


def _is_mostly_weights(x: Value, weight: Value) -> bool:
    """torch copies a kernel into the layout of the map, so the smaller of the two gives way."""
    taps = prod(weight.shape[2:])
    if taps == 1 or weight.strides[1] == 1:
        return False
    # A map is turned in long runs. A kernel is read a tap at a time, which costs more for each tap.
    return prod(weight.shape) * taps > 64 * prod(x.shape)


def frozen_convolution(
    conv: Convolution, x: Value, weight: Tensor, dtype: torch.dtype
) -> Convolution:
    """For the CPU, a form with packed weights."""
    packs = dtype in (torch.float32, torch.bfloat16) and torch.backends.mkldnn.enabled
    if not packs or conv.layout is CONTIGUOUS or is_cuda(x.device):
        return conv
    values = replace(first_samples(x), dtype=dtype), Value.of(weight)

    def fast(x: Tensor, weight: Tensor) -> Tensor:
        return Packed.of(conv, weight, tuple(x.shape)).forward(x, None, None)

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return conv.forward(x, weight, None)

    try:
        if proved(
            (Packed, conv), values, lambda: proof.agree(fast, plain, samples(*values), False)
        ):
            return Packed.of(conv, weight, x.shape)
    except AttributeError:  # This torch has no oneDNN.
        pass
    return conv


def cudnn_fuses(folded: Folded, x: Value, out: Value) -> bool:
    """Whether cuDNN has one kernel for all of it, which lets a NaN through."""
    norm, dtype = folded.norm, folded.weight.dtype
    if norm.top != inf or norm.length not in (0, out.shape[1]) or folded.layer.groups != 1:
        return False
    if dtype is torch.float64 or not torch.backends.cudnn.enabled:
        return False
    values = first_samples(x), first_samples(out) if norm.adds else None
    fused = replace(folded, by_cudnn=True)

    def prove() -> bool:
        forms = [lambda x, skip=None, form=form: form(x, skip) for form in (fused, folded)]
        return proof.agree(forms[0], forms[1], samples(*values), False)

    return proved((Folded, folded.layer, norm), (*values, Value.of(folded.weight)), prove)


def works_in_layout(node: Node, target: Target) -> bool:
    """Whether one of torch's own calls gives the same on maps in the target's layout."""
    call = node.operation
    assert isinstance(call, TorchCall)
    batch = node.x.shape[:1]
    values = [v and (first_samples(v) if v.shape[:1] == batch else v) for v in node.inputs]
    if call.name == "conv_transpose2d":  # Its weight has no batch.
        values[1:] = node.inputs[1:]
        if node.output.dtype.itemsize == 2 and node.x.shape[-1] == 1 and not is_cuda(node.x.device):
            return False  # See `_reads_unwritten_memory`.
    grad = node.output.requires_grad

    def fast(*tensors: Tensor) -> object:
        return call(*[laid_out(x, target.layout) if x.dim() == 4 else x for x in tensors])

    options = repr(substituted((call.args, call.kwargs), Value, lambda _: None))
    key = call.function, options, node.output.dtype, grad
    return proved(key, values, lambda: proof.agree(fast, call, samples(*values), grad))
