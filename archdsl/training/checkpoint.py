"""Weights and checkpoints, as safetensors files with a format version: data, never a pickle.

A checkpoint is taken between epochs, and holds all that the next one depends on. It needs no random
state, because each epoch seeds itself. Tensors go by name, so their order in the module may change.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.optim import Optimizer

from archdsl.training.records import Epoch, check_format
from archdsl.training.run import history_of

Stored = tuple[dict[str, Tensor], dict[str, str]]
_VERSION, _FORMAT = "archdsl_format", 1


def pack(tensors: Mapping[str, Tensor], **notes: str) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return save(tensors, {_VERSION: str(_FORMAT), **notes})


def read(path: Path) -> Stored:
    with safe_open(path, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
        notes, names = file.metadata() or {}, file.keys()
        check_format(notes.get(_VERSION), path, _FORMAT)
        # A copy, so that nothing goes on mapping a file that is about to be replaced.
        return {name: file.get_tensor(name).clone() for name in names}, notes


def capture(model: nn.Module, optimizer: Optimizer, scaler: Any, history: Sequence[Epoch]) -> bytes:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for key, tensor in optimizer.state.get(parameter, {}).items():
            tensors[f"optimizer/{name}/{key}"] = tensor
    return pack(
        tensors,
        history=json.dumps([epoch.model_dump() for epoch in history]),
        scaler=json.dumps(scaler and scaler.state_dict()),
    )


def restore(stored: Stored, model: nn.Module, optimizer: Optimizer, scaler: Any) -> list[Epoch]:
    """Puts back what `capture` saw, and returns the epochs so far."""
    tensors, notes = stored
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = {names[id(parameter)]: number for number, parameter in enumerate(parameters)}
    weights: dict[str, Tensor] = {}
    state: dict[int, dict[str, Tensor]] = {}
    for path, tensor in tensors.items():
        owner, name, *key = path.split("/")
        if owner == "model":
            weights[name] = tensor
        else:
            state.setdefault(numbers[name], {})[key[0]] = tensor
    model.load_state_dict(weights)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    if scaler and (scale := json.loads(notes["scaler"])):
        scaler.load_state_dict(scale)
    return history_of(notes)
