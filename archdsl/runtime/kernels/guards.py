"""The tests that decide whether a fast path may stand in for a stock module.

A fast path is taken only when nothing can observe the difference. A private torch query
that has gone missing counts as an observer.
"""

from typing import Any

import torch
from torch import Tensor, nn

_ARE_TRANSFORMS_ACTIVE = getattr(
    torch._C, "_are_functorch_transforms_active", lambda: True
)
_COUNT_DISPATCH_MODES = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_HAS_GLOBAL_HOOKS = getattr(nn.modules.module, "_has_any_global_hook", lambda: True)
_HAS_STORAGE = getattr(torch._C, "_has_storage", lambda tensor: False)
_FUNCTION_MODES = getattr(
    torch.overrides, "_get_current_function_mode_stack", lambda: [None]
)
# A default device, and the mode under which a CUDA recording is rehearsed, change no
# result.
_HARMLESS_MODES = "DeviceContext", "_DeviceOnly"
_SMALL_BATCH = 16


def _is_untraced(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and not torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    )


def _is_eager(x: Tensor) -> bool:
    """Whether `x` is a real batch of images that no tracer, transform or global hook
    follows."""
    return (
        _is_untraced(x)
        and x.dim() == 4
        and x.numel() > 0
        and (x.is_cpu or x.is_cuda)
        and x.is_floating_point()
        and _HAS_STORAGE(x)
        and not (
            _ARE_TRANSFORMS_ACTIVE() or _COUNT_DISPATCH_MODES() or _HAS_GLOBAL_HOOKS()
        )
        and getattr(torch.autograd.forward_ad, "_current_level", 0) < 0
        and all(type(mode).__name__ in _HARMLESS_MODES for mode in _FUNCTION_MODES())
    )


def _is_small_inference(x: Tensor) -> bool:
    """Whether there is so little to do, and nothing to save, that stock layers are
    the quickest."""
    return (
        not torch.is_grad_enabled()
        and _is_untraced(x)
        and x.is_cpu
        and x.shape[0] < _SMALL_BATCH
    )


def _is_stock(module: object, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would run `kind.forward` and nothing else."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or getattr(module, "_compiled_call_impl", None)
    )


def _is_ordinary(tensor: object, x: Tensor) -> bool:
    """Whether `tensor` is a plain tensor or parameter on the device of `x`."""
    return (
        type(tensor) is nn.Parameter or type(tensor) is Tensor
    ) and tensor.device == x.device


def _computes_in_type_of(x: Tensor, parameter: Tensor) -> bool:
    """Whether a convolution with `parameter` would take `x` in the type that it has."""
    if not _is_ordinary(parameter, x):
        return False
    device = "cpu" if x.is_cpu else "cuda"
    if torch.is_autocast_enabled(device) and parameter.itemsize < 8:
        return x.dtype == torch.get_autocast_dtype(device)
    return x.dtype == parameter.dtype


def _is_cpu_float(x: Tensor) -> bool:
    """Whether `x` suits the paths that trade more operator calls for arithmetic and
    cache."""
    return x.is_cpu and x.itemsize >= 4


def _is_plain_backward(grad: Tensor) -> bool:
    """Whether this backward pass is neither differentiated nor batched, so may work
    in place."""
    return not torch.is_grad_enabled() and type(grad) is Tensor and _HAS_STORAGE(grad)


def _textbook_grads(
    textbook: Any, inputs: tuple[Tensor | None, ...], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `textbook(*inputs)` by autograd, for a backward pass that is
    not plain."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Aliases, because one input may have been computed from another.
        aliases = [
            None if tensor is None else tensor.view_as(tensor) for tensor in inputs
        ]
        out = textbook(*aliases)
    wanted = {i: t for i, t in enumerate(aliases) if t is not None and t.requires_grad}
    grads = torch.autograd.grad(
        out, list(wanted.values()), grad, create_graph=create_graph
    )
    found = dict(zip(wanted, grads, strict=True))
    return [found.get(i) for i in range(len(inputs))]
