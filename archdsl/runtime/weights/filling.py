"""Copies matched tensors into a model. Whatever can fail does so before the first is copied."""

from __future__ import annotations

import torch
from torch import nn

from archdsl.diagnostics import ArchError
from archdsl.runtime.weights.layers import Entry, Layer, Pairs, other_channels


def mark_first_convolution(model: nn.Module, ours: list[Layer]) -> None:
    """Lets it take a weight for other input channels."""
    for layer in ours:
        if not layer.is_bare and layer.main.tensor.dim() > 1:
            module = model.get_submodule(layer.main.key.rpartition(".")[0])
            plain = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups == 1
            layer.adapts = plain
            return


def adapted_keys(pairs: Pairs) -> tuple[str, ...]:
    return tuple(
        ours.main.key
        for ours, theirs in pairs.items()
        if ours.adapts and other_channels(ours.main.tensor, theirs.main.tensor)
    )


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
        key: _converted(Entry(key, state[key]), given, key in adapted)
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


def _converted(ours: Entry, theirs: Entry, adapt: bool) -> torch.Tensor:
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
    if adapt:
        tensor = _fit_channels(tensor.cpu().double(), target.shape[1])
    if tensor.numel() != target.numel():
        raise ArchError(f"the checkpoint's {theirs} does not fit the model's {ours}")
    return tensor.to(target.dtype).reshape(target.shape)


def _fit_channels(weight: torch.Tensor, channels: int) -> torch.Tensor:
    """A convolution's weight that gives the same result on an image with repeated channels.

    For fewer channels the filters are summed. For more, each is divided among its copies.
    """
    had = weight.shape[1]
    if channels < had:
        return torch.stack([weight[:, i::channels].sum(1) for i in range(channels)], 1)
    shares = [weight[:, i] / len(range(i, channels, had)) for i in range(had)]
    return torch.stack([shares[i % had] for i in range(channels)], 1)
