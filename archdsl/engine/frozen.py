"""`optimize`: a copy of a module for inference, whose weights the engine takes for constants."""

from __future__ import annotations

import copy
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from archdsl import private_torch
from archdsl.diagnostics import ArchError
from archdsl.engine.attach import RUNNER, speed_up
from archdsl.engine.runner import Runner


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
        for hook in chain(*[table.values() for table in private_torch.hooks(module)]):
            owner = getattr(hook, "__self__", hook)
            if not (isinstance(owner, nn.Module) and owner in modules):
                memo[id(hook)] = hook
        # Pruning and weight norm leave computed tensors on a module, which deepcopy refuses.
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo).eval().requires_grad_(False)


class Optimized(nn.Module):
    """Computes what `self.model` does. It stays in evaluation mode."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._attach()

    def _attach(self) -> None:
        vars(self)[RUNNER] = Runner(self, frozen=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._attach()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


speed_up(Optimized)
