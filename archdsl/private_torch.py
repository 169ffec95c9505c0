"""Every private name of torch's that archdsl uses. A test fails when one of them disappears."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

_C: Any = torch._C

MODULE_CALL = nn.Module._call_impl.__code__
"""The code that runs a module's hooks and its `forward`."""
MODULE_PLUMBING = ("_wrapped_call_impl", "_call_impl", "__getattr__")
"""The methods of nn.Module that only find a member or pass a call on."""
COMPILED_CALL = "_compiled_call_impl"
"""What `module.compile()` sets, to be called in place of the module."""
ORIGINAL = "_orig_mod"
"""Where the result of `torch.compile` keeps the module that it was given."""
CONVERT = "_apply"
"""The method of nn.Module behind `to`, `cuda`, `half` and the like."""
OPERATOR_HOMES = (_C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft)
"""Their functions all report to a function mode."""
QUERIES = (_C._get_tracing_state, _C._is_tracing)
"""Functions that ask whether `torch.jit.trace` is at work."""
TENSOR_BASE: type = _C.TensorBase
LIBRARY: str = _C.__file__
"""The shared library through which torch's OpenMP runtime can be found."""

multiply_each: Callable[[list[Tensor], int], Any] = torch._foreach_mul
add_to_each: Callable[[list[Tensor], int], Any] = torch._foreach_add_
version: Callable[[Tensor], int] = attrgetter("_version")
"""How often a tensor has been written to. One made in inference mode has no such count."""


def members(module: nn.Module) -> tuple[Mapping[str, object], ...]:
    """A module's tables of children, parameters and buffers."""
    return module._modules, module._parameters, module._buffers


def hooks(module: nn.Module) -> tuple[Mapping[int, object], ...]:
    """A module's tables of forward and backward hooks."""
    before = module._forward_pre_hooks, module._backward_pre_hooks
    return *before, module._forward_hooks, module._backward_hooks


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made it, for one call."""
    return "_is_replica" in vars(module)


def has_global_hooks() -> bool:
    return bool(_module._has_any_global_hook())


def has_compiler() -> bool:
    """Whether `torch.compile` has been imported, as it is by its first use."""
    return "torch._dynamo" in sys.modules


def has_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def saves_tensors(step: object) -> bool:
    """Whether a node of autograd's graph keeps a tensor for backward."""
    saved = getattr(step, "_raw_saved_tensors", None)  # That of a custom function.
    return (
        any(name.startswith("_raw_saved_") for name in dir(step)) if saved is None else bool(saved)
    )


def is_batched(x: Tensor) -> bool:
    """Whether the tensor stands for several, as under `is_grads_batched`."""
    return not _C._has_storage(x)


def is_transformed() -> bool:
    """Whether a `torch.func` transform, forward-mode AD or a dispatch mode is at work."""
    return bool(
        _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )


def default_devices() -> tuple[torch.device, ...] | None:
    """The devices that `with torch.device(...)` has set, or None under any other function mode."""
    modes = _get_current_function_mode_stack()
    devices = tuple([mode.device for mode in modes if type(mode) is DeviceContext])
    return devices if len(devices) == len(modes) else None


def saving_hooks() -> Any:
    """The innermost hooks on tensors saved for backward, as checkpointing sets them, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def is_checkpointing() -> bool:
    """Whether a non-reentrant checkpoint is running its function, for the first time or again."""
    hooks = saving_hooks()
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def clear_cublas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


class OneDnn(NamedTuple):
    """The operators for convolutions whose weights are packed once."""

    pack: Callable[..., Tensor]
    layout: Callable[[Tensor], Tensor]
    convolve: Callable[..., Tensor]


@cache
def onednn() -> OneDnn:
    """Raises AttributeError if torch was built without oneDNN."""
    operators = torch.ops.mkldnn
    return OneDnn(
        operators._reorder_convolution_weight,
        operators._get_mkldnn_serialized_md,
        operators._convolution_pointwise.default,
    )
