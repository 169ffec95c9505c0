"""What the constructor of a model with shared weights calls."""

import torch
from torch import nn


def module_group(**layers: nn.Module) -> nn.Module:
    """Holds layers under one name, for the `forward` of its owner to call."""
    group = nn.Module()
    for name, layer in layers.items():
        group.add_module(name, layer)
    return group


def store_once(model: nn.Module) -> None:
    """Keeps weights that several submodules hold under one key of the state dict."""
    model.register_state_dict_post_hook(drop_repeated_keys)
    model.register_load_state_dict_pre_hook(fill_repeated_keys)


def repeated_keys(model: nn.Module, prefix: str) -> dict[str, str]:
    """Each later key of a tensor, with its first."""
    firsts: dict[torch.Tensor, str] = {}
    named = [
        *model.named_parameters(prefix[:-1], remove_duplicate=False),
        *model.named_buffers(prefix[:-1], remove_duplicate=False),
    ]
    homes = {key: firsts.setdefault(tensor, key) for key, tensor in named}
    return {key: first for key, first in homes.items() if key != first}


def drop_repeated_keys(
    model: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object
) -> None:
    for key in repeated_keys(model, prefix):
        state.pop(key, None)


def fill_repeated_keys(
    model: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object
) -> None:
    for key, first in repeated_keys(model, prefix).items():
        if first in state:
            state[key] = state[first]
