"""Copies matched tensors into a model. Whatever can fail does so before the first is copied."""

from __future__ import annotations

import torch
from torch import nn

from archdsl.diagnostics import ArchError
from archdsl.runtime.weights.layers import Adapter, Entry, Pairs


def adapted_keys(pairs: Pairs) -> dict[str, Adapter]:
    return {
        ours.main.key: ours.adapter
        for ours, theirs in pairs.items()
        if ours.adapter and ours.adapts(theirs)
    }


def sources_by_key(pairs: Pairs) -> dict[str, Entry]:
    return {
        entry.key: theirs.entries[role]
        for ours, theirs in pairs.items()
        for role, entry in ours.entries.items()
        if role in theirs.entries
    }


def fill(model: nn.Module, pairs: Pairs) -> None:
    filled, adapted = sources_by_key(pairs), adapted_keys(pairs)
    state = model.state_dict(keep_vars=True)
    values = {
        key: _converted(Entry(key, state[key]), given, adapted.get(key))
        for key, given in filled.items()
    }
    first_keys: dict[int, str] = {}
    for key, value in values.items():
        first = first_keys.setdefault(id(state[key]), key)
        if first != key and not torch.equal(values[first], value):
            raise ArchError(
                f"the model's `{first}` and `{key}` are one tensor, but the checkpoint's "
                f"`{filled[first].key}` and `{filled[key].key}` differ"
            )
    # A value that is the model's own could be overwritten before it is read.
    own = {state[key].untyped_storage().data_ptr() for key in values}
    for key, value in values.items():
        if value.untyped_storage().data_ptr() in own:
            values[key] = value.clone()
    state.update(values)
    model.load_state_dict(state)


def _converted(ours: Entry, theirs: Entry, adapter: Adapter | None) -> torch.Tensor:
    """A tensor that `load_state_dict` cannot fail on halfway."""
    target, tensor = ours.tensor, theirs.tensor.detach()
    if target.is_meta:
        raise ArchError(
            f"the model's `{ours.key}` is on the meta device, where it can hold no values",
            "call `to_empty(device=...)` first",
        )
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ArchError(f"the checkpoint's `{theirs.key}` is not an ordinary tensor with values")
    if target.is_floating_point() and not tensor.is_floating_point():
        raise ArchError(f"the checkpoint's `{theirs.key}` holds {tensor.dtype}, not real numbers")
    if adapter:
        tensor = adapter.fitted(tensor.cpu().double())
    if tensor.numel() != target.numel():
        raise ArchError(f"the checkpoint's {theirs} does not fit the model's {ours}")
    return tensor.to(target.dtype).reshape(target.shape)
