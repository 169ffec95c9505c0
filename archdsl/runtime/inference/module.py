"""The optimised module: a frozen copy of a model, and programs that may stand in for it.

The copy alone is state; programs are built from it on first use and dropped when it changes.
Every call that a program could not answer as the copy would is given to the copy itself.
"""

import copy
import operator
import threading
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_unflatten

from archdsl.diagnostics import ArchError
from archdsl.runtime.inference.convolution import Target, computed_in, target_for
from archdsl.runtime.inference.program import Program
from archdsl.runtime.inference.recognise import recognise
from archdsl.runtime.inference.rewrite import rewrite
from archdsl.runtime.inference.trace import Unsupported, trace

_PROGRAMS_KEPT = 8
_FIXED_ARGUMENTS = (type(None), bool, int, float, str)
_version = operator.attrgetter("_version")
_training = operator.attrgetter("training")
_requires_grad = operator.attrgetter("requires_grad")


def optimize(model: nn.Module) -> nn.Module:
    """A faster copy of `model` for inference, in evaluation mode. `model` is left as it is."""
    if not isinstance(model, nn.Module):
        raise ArchError(
            f"optimize takes a torch module, not {type(model).__name__}",
            "build one with to_torch(), as in optimize(net.to_torch())",
        )
    with torch.inference_mode(False):
        return Optimized(_frozen_copy(model.model if isinstance(model, Optimized) else model))


def _frozen_copy(model: nn.Module) -> nn.Module:
    modules = set(model.modules())
    memo: dict[int, Any] = {}
    for module in modules:
        # A hook must report to the object that registered it, not to a copy of that object.
        for hook in chain(module._forward_hooks.values(), module._forward_pre_hooks.values()):
            owner = getattr(hook, "__self__", hook)
            if not (isinstance(owner, nn.Module) and owner in modules):
                memo[id(hook)] = hook
        # Pruning and weight norm leave computed tensors on a module, which deepcopy refuses.
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo).eval().requires_grad_(False)


class _Snapshot:
    """Tells quickly whether a model's layers, weights or modes have changed since it was taken."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        tables = [t for m in self._modules for t in (m._modules, m._parameters, m._buffers) if t]
        self._views = [table.values() for table in tables]
        self._members = list(chain.from_iterable(self._views))
        self._tensors = [t for t in self._members if isinstance(t, Tensor) and not t.is_inference()]
        self._hooks = [t for m in self._modules for t in (m._forward_hooks, m._forward_pre_hooks)]
        self._hooks += [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self._marks = self._take_marks()
        self.model = model
        self.weights = [t for t in self._members if isinstance(t, nn.Parameter)]
        self._kinds = {(weight.device, weight.dtype) for weight in self.weights if weight.dim() > 1}
        self.programs: dict[Any, Callable[..., Any] | None] = {}

    def _take_marks(self) -> tuple[int, int, list[bool]]:
        versions = sum(map(_version, self._tensors))
        return versions, sum(map(len, self._views)), list(map(_training, self._modules))

    def is_current(self) -> bool:
        members = chain.from_iterable(self._views)
        return self._marks == self._take_marks() and all(map(operator.is_, members, self._members))

    def has_hooks(self) -> bool:
        return any(self._hooks)

    def suits(self, x: Tensor, target: Target) -> bool:
        """Whether the input and every layer's weights meet on one device and in one type."""
        return x.is_floating_point() and all(
            device == target.device and computed_in(device, dtype) is target.dtype
            for device, dtype in self._kinds
        )


class Optimized(nn.Module):
    """Computes what `self.model` does. It stays in evaluation mode."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._forget()

    def _forget(self) -> None:
        self._snapshot: _Snapshot | None = None
        self._building = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        return {key: state[key] for key in state.keys() - {"_snapshot", "_building"}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._forget()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._forget()
        return nn.Module._apply(self, fn, recurse)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        if not (traced or torch.compiler.is_compiling()):
            tensors = [value for value in (*args, *kwargs.values()) if type(value) is Tensor]
            if program := self._program(tensors, args, kwargs):
                try:
                    return program(*tensors)
                except Unsupported:
                    pass  # An input of a shape that no layer expected: the model has the answer.
        return self.model(*args, **kwargs)

    def _program(
        self, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[..., Any] | None:
        """The program for this call, or None if only the model itself will do."""
        signature = tuple(map(_describe, (*args, *kwargs.values())))
        if None in signature or not tensors or tensors[0].is_meta:
            return None
        snapshot = self._snapshot
        if snapshot is None or snapshot.model is not self.model or not snapshot.is_current():
            snapshot = self._snapshot = _Snapshot(self.model)
        if snapshot.has_hooks() or any(map(_is_transformed, tensors)):
            return None
        if torch.is_grad_enabled() and any(map(_requires_grad, chain(tensors, snapshot.weights))):
            return None
        target = target_for(tensors[0])
        if not snapshot.suits(tensors[0], target):
            return None
        key = (target, signature, tuple(kwargs))
        with self._building:
            if key not in snapshot.programs:
                if len(snapshot.programs) >= _PROGRAMS_KEPT:
                    snapshot.programs.clear()
                snapshot.programs[key] = _build(snapshot, target, args, kwargs)
            return snapshot.programs[key]


def _is_transformed(x: Tensor) -> bool:
    """Whether `x` is under vmap, forward-mode differentiation or the like."""
    return torch.func.debug_unwrap(x) is not x or unpack_dual(x).tangent is not None


def _describe(value: Any) -> Any:
    """All that a program assumes about an argument, or None if it can assume nothing."""
    if type(value) is Tensor:
        if value.layout is torch.strided and not value.is_nested:
            return value.dtype, value.dim(), value.shape[1] if value.dim() == 4 else None
    elif type(value) in _FIXED_ARGUMENTS:
        return type(value), value
    return None


def _build(
    snapshot: _Snapshot, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[..., Any] | None:
    try:
        with torch.no_grad():
            graph, nesting = trace(snapshot.model, args, kwargs)
            if not snapshot.is_current():
                raise Unsupported("its forward pass changes its own state")
            recognise(graph)
            rewrite(graph, target)
    except Unsupported as reason:
        name = type(snapshot.model).__name__
        warnings.warn(f"{name} runs without optimisation, because {reason}", stacklevel=6)
        return None
    program: Callable[..., Any] = Program(graph, sliced=target.device.type == "cpu")
    return lambda *tensors: tree_unflatten(program(*tensors), nesting)
