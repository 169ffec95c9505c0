"""Shows, at first use, that a kernel gives what plain gives: outputs, gradients and NaNs.

It runs alone, on made-up values, two samples and a generator of its own, so it leaves no trace.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import nan
from typing import Any

import torch
from torch import Tensor

from archdsl.capture import Value, leaves

Function = Callable[..., Any]
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-2, torch.float16: 2e-2, torch.bfloat16: 5e-2}
"""Relative errors. They leave room for TF32, and a faulty kernel is off by far more."""


def sliced(value: Value) -> tuple[int, ...]:
    """The shape of the first samples of a map."""
    return (min(value.shape[0], 2), *value.shape[1:])


def sample(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1, generator=generator)


def agree(
    fast: Function,
    plain: Function,
    inputs: Sequence[Tensor],
    grad: bool,
    clear_of_ties: Function | None = None,
) -> bool:
    """Whether the two functions of these tensors are the same.

    `clear_of_ties` gives a mask of the outputs that no rounding can move across a ReLU's knee.
    Only those are given a gradient, so a flipped ReLU fails nothing.
    """
    keep = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with torch.inference_mode(False), torch.no_grad(), keep:
        try:
            mask = clear_of_ties(*inputs) if clear_of_ties and grad else None
            wanted = _results(plain, inputs, grad, mask)
            if not all(map(_is_close, _results(fast, inputs, grad, mask), wanted)):
                return False
            if grad:
                return True
            spoiled = inputs[0].clone()
            spoiled[(0,) * spoiled.dim()] = nan
            got, wanted = (_results(f, [spoiled, *inputs[1:]], False, None) for f in (fast, plain))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
    return all(bool((a.isnan() | ~b.isnan()).all()) for a, b in zip(got, wanted, strict=True))


def _results(
    function: Function, inputs: Sequence[Tensor], grad: bool, mask: Tensor | None
) -> list[Tensor]:
    with torch.set_grad_enabled(grad):
        sources = [x.clone().requires_grad_(grad) for x in inputs]
        # Copies, which the function may overwrite.
        outputs = list(leaves(function(*[x.clone() if grad else x for x in sources]), Tensor))
    ends = [y for y in outputs if y.requires_grad]
    if not ends:
        return outputs
    seeds = [sample(y.shape, y.dtype, y.device, len(inputs) + i) for i, y in enumerate(ends)]
    seeds = seeds if mask is None else [seed * mask for seed in seeds]
    grads = torch.autograd.grad(ends, sources, seeds, materialize_grads=True)
    return [*map(Tensor.detach, outputs), *grads]


def _is_close(got: Tensor, wanted: Tensor) -> bool:
    if got.shape != wanted.shape or got.dtype is not wanted.dtype:
        return False
    got, reference = (x.float() if x.itemsize == 2 else x for x in (got, wanted))
    error, size = (torch.linalg.vector_norm(x) for x in (got - reference, reference))
    if not size.isfinite():  # A root or a logarithm of a negative number.
        return torch.allclose(got, reference, _TOLERANCES[wanted.dtype], 1e-3, equal_nan=True)
    # Terms of about 1 may cancel to nothing.
    return bool(error <= _TOLERANCES[wanted.dtype] * size.clamp_min(1))
