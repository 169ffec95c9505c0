"""Residual sums that are computed again in backward instead of being saved.

A block that ends in a batch norm and a sum has both terms saved already, the norm's
input by the norm and the shortcut by the block's first layer. So every other such sum
can be dropped.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_RECIPES: Any = WeakIdKeyDictionary()
_SAVING_HOOKS = getattr(
    torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True
)


def _saves_as_usual() -> bool:
    """Whether autograd keeps what is saved, with no hooks such as those of
    checkpointing."""
    return torch.is_grad_enabled() and not _SAVING_HOOKS(True)


def _note_recipe(out: Tensor, x: Tensor, skip: Tensor, compute: Any) -> None:
    """Notes that `compute()` makes `out` from `x` and `skip`, for as long as `out`
    lives."""
    if skip in _RECIPES or skip.is_inference():
        return
    versions = x._version, skip._version

    def rebuild(_: None) -> Any:
        if (x._version, skip._version) != versions:
            raise RuntimeError("a tensor needed for backward was modified in place")
        with torch.no_grad():
            return compute()

    _RECIPES[out] = out._version, rebuild


def _forget_input(out: Tensor, x: Tensor) -> None:
    """Lets the function that made `out` drop `x`, its first saved tensor, if that
    has a recipe."""
    version, rebuild = _RECIPES.get(x, (None, None))
    if rebuild and version == x._version and out.requires_grad and _saves_as_usual():
        node: Any = out.grad_fn
        node._raw_saved_tensors[0].register_hooks(lambda _: None, rebuild)
