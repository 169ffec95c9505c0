"""What a recorded pass depends on besides the values in its tensors.

A recording is replayed only while `_replay_key` gives the key it was made under and its
`_ReplayWatch` still holds. Between them they cover everything that the layers read.
"""

from typing import Any

import torch
from torch import nn

from archdsl.runtime.kernels.guards import _COUNT_DISPATCH_MODES, _is_eager

# torch's own import of the module, so that this file needs no other.
_THREADING: Any = getattr(torch.cuda, "threading", None)

_SETTING_TYPES = (bool, int, float, str, tuple, type(None))

# The parts of torch.nn whose layers do the same device work on every call.
_STEADY_LAYERS = {
    f"torch.nn.modules.{part}"
    for part in (
        *("activation", "batchnorm", "channelshuffle", "container", "conv", "dropout"),
        *("flatten", "linear", "module", "normalization", "padding", "pixelshuffle"),
        *("pooling", "upsampling"),
    )
}


def _is_intercepted() -> bool:
    """Whether something wants to see each operation or saved tensor, which a replay
    would hide."""
    try:
        return bool(
            torch.cuda.is_current_stream_capturing()
            or torch.is_anomaly_enabled()
            or _COUNT_DISPATCH_MODES()
            or torch._C._autograd._top_saved_tensors_default_hooks(True)
        )
    except (AttributeError, TypeError):  # A torch without these private names.
        return True


def _replay_key(inputs: list[Any]) -> tuple[Any, ...] | None:
    """All that decides which kernels a call runs, outside the module; None if it cannot
    replay."""
    tensors = [x for x in inputs if x is not None]
    if not (
        tensors
        and _is_eager(tensors[0])
        and all(type(x) is torch.Tensor and x.is_cuda for x in tensors)
        # One thread alone uses the recordings, so they need no lock.
        and _THREADING
        and _THREADING.current_thread() is _THREADING.main_thread()
        and not _is_intercepted()
    ):
        return None
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    return (
        *(
            x if x is None else (x.shape, x.stride(), x.dtype, x.requires_grad)
            for x in inputs
        ),
        *(x.device for x in tensors),
        torch.cuda.current_stream(tensors[0].device),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        cudnn.conv.fp32_precision,
        (matmul.fp32_precision, matmul.allow_fp16_accumulation),
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    )


def _stand_in(module: nn.Module, tensors: dict[int, torch.Tensor]) -> nn.Module:
    """The same module tree, with `tensors[id(t)]` in place of each tensor t."""
    twin = object.__new__(type(module))
    vars(twin).update(
        vars(module),
        _parameters={
            name: tensors.get(id(t)) for name, t in module._parameters.items()
        },
        _buffers={name: tensors.get(id(t)) for name, t in module._buffers.items()},
        _modules={
            name: None if child is None else _stand_in(child, tensors)
            for name, child in module._modules.items()
        },
    )
    return twin


class _ReplayWatch:
    """A snapshot of a module tree that is quick to compare, and does not keep its root
    alive."""

    def __init__(self, root: nn.Module) -> None:
        self.settings = self.settings_of(root)
        self.layers = list(root.modules())[1:]
        self.kinds: list[Any] = list(map(type, self.layers))
        self.code = {kind: kind.forward for kind in self.kinds}
        self.attributes = list(map(vars, self.layers))
        self.attributes_then = list(map(dict, self.attributes))
        self.hooks = [
            hooks
            for layer in self.layers
            for hooks in (
                *(layer._forward_hooks, layer._forward_pre_hooks),
                *(layer._backward_hooks, layer._backward_pre_hooks),
            )
        ]
        tables: list[dict[str, Any]] = [
            table
            for layer in (root, *self.layers)
            for table in (layer._modules, layer._parameters, layer._buffers)
        ]
        self.empty = [table for table in tables if not table]
        self.views = [table.values() for table in tables if table]
        # Held here, so that no newcomer can take one's identity.
        self.members = [member for view in self.views for member in view]
        self.identities = list(map(id, self.members))
        self.parameters: list[torch.Tensor] = list(root.parameters())
        self.tensors = [*self.parameters, *root.buffers()]
        # These keep the memory that a recording reads from going to another tensor.
        self.aliases = [tensor.data for tensor in self.tensors]
        self.addresses = list(map(torch.Tensor.data_ptr, self.aliases))
        self.learning = [tensor.requires_grad for tensor in self.tensors]

    @staticmethod
    def settings_of(root: nn.Module) -> dict[str, Any]:
        return {k: v for k, v in vars(root).items() if type(v) in _SETTING_TYPES}

    def is_in_place(self) -> bool:
        return list(map(torch.Tensor.data_ptr, self.tensors)) == self.addresses

    def is_steady(self, root: nn.Module, own: set[type]) -> bool:
        """Whether every layer is known to do the same device work on each call."""
        # What wraps the root's forward, or hooks on to it, runs outside the recording.
        extras = [value for name, value in vars(root).items() if "forward" not in name]
        harmless = (*_SETTING_TYPES, dict, set, torch.dtype, torch.memory_format)
        return (
            not any(self.hooks)
            and nn.SyncBatchNorm not in self.code
            and all(k in own or k.__module__ in _STEADY_LAYERS for k in self.code)
            and all(type(t) in (nn.Parameter, torch.Tensor) for t in self.tensors)
            and all(t.is_leaf and t.is_cuda for t in self.tensors)
            and not any(callable(value) or torch.is_tensor(value) for value in extras)
            and all(
                isinstance(v, harmless) for a in self.attributes for v in a.values()
            )
        )

    def holds(self, root: nn.Module) -> bool:
        """Whether nothing has changed but the values in parameters and buffers."""
        try:
            return (
                not (any(self.hooks) or any(self.empty))
                and self.settings_of(root) == self.settings
                and self.attributes == self.attributes_then
                and [id(m) for view in self.views for m in view] == self.identities
                and list(map(type, self.layers)) == self.kinds
                and all(kind.forward is forward for kind, forward in self.code.items())
                and self.is_in_place()
                and [t.requires_grad for t in self.tensors] == self.learning
                and all(map(torch.Tensor.is_set_to, self.parameters, self.aliases))
            )
        except (RuntimeError, ValueError):  # A setting has become an array.
            return False
