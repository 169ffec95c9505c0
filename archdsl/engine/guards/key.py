"""What a call depends on outside the module: the form of its arguments, and torch's modes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from archdsl import private_torch
from archdsl.engine.guards.allowed import CONTAINERS, SCALARS

_IS_JIT_TRACING: Any = torch.jit.is_tracing  # type: ignore[attr-defined]


class Unkeyable(Exception):
    """An argument is of a kind that a plan cannot take.

    It `splits` the call if the module's parts may still be given ordinary tensors.
    """

    def __init__(self, what: str, splits: bool) -> None:
        super().__init__(what)
        self.splits = splits


def modes() -> Hashable | None:
    """torch's modes, or None if one of them wants to see each operation as it is written."""
    devices = private_torch.default_devices()
    if (
        devices is None
        or private_torch.is_transformed()
        or private_torch.has_global_hooks()
        or _IS_JIT_TRACING()
        or torch.is_anomaly_enabled()
        # It runs the pass again in backward, where the engine might decide otherwise.
        or private_torch.is_checkpointing()
    ):
        return None
    return (
        devices,
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        *[(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        torch.backends.mkldnn.enabled,
        torch.get_num_threads(),
    )


def form(tree: Any, tensors: list[Tensor]) -> Hashable:
    """All but the values in its tensors, which are added to `tensors` in order."""
    kind: Any = type(tree)
    if kind is Tensor or kind is nn.Parameter:
        if not (tree.is_cpu or tree.is_cuda) or tree.layout is not torch.strided or tree.is_nested:
            raise Unkeyable("a tensor that is not a dense one on a CPU or a CUDA device", False)
        if vars(tree):
            raise Unkeyable("a tensor with attributes", True)
        same = next((place for place, other in enumerate(tensors) if other is tree), None)
        tensors.append(tree)
        return kind, same, tree.shape, tree.stride(), tree.dtype, tree.device, tree.requires_grad
    if kind in SCALARS:
        return kind, tree
    if kind is tuple or kind is list:
        return kind, *[form(item, tensors) for item in tree]
    if kind in CONTAINERS and isinstance(tree, dict) and set(map(type, tree)) <= SCALARS:
        return kind, *[(name, form(item, tensors)) for name, item in tree.items()]
    is_traced = isinstance(tree, Tensor | torch.fx.Proxy)
    raise Unkeyable(f"an object of the class `{kind.__name__}`", not is_traced)
