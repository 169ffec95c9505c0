"""From a file or a saved dictionary to plain named tensors. Reading a file runs no code in it."""

from __future__ import annotations

import argparse
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import torch

from archdsl.diagnostics import ArchError, listed

Checkpoint: TypeAlias = Mapping[str, object] | str | os.PathLike[str]
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")


def read_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The state dict, in its saved order, taken out of any dictionary that wraps it."""
    saved = _read(Path(checkpoint)) if isinstance(checkpoint, str | os.PathLike) else checkpoint
    if not isinstance(saved, Mapping):
        raise ArchError(
            f"a state dict or a file's path is needed, but this is a {type(saved).__name__}",
            "pass its `state_dict()`" if isinstance(saved, torch.nn.Module) else None,
        )
    inner = {key: value for key, value in saved.items() if _is_state_dict(value)}
    choices = [key for key in _USUAL_KEYS if key in inner] or list(inner)
    if len(choices) > 1:
        raise ArchError(
            f"the checkpoint holds several state dicts: {listed(f'`{key}`' for key in choices)}",
            f"pass the one you mean, as in `torch.load(path)[{choices[0]!r}]`",
        )
    tensors = inner[choices[0]] if choices else saved
    if not tensors:
        raise ArchError("the checkpoint holds no tensors")
    for key, value in tensors.items():
        if not isinstance(key, str) or not isinstance(value, torch.Tensor):
            raise ArchError(
                f"`{key}` in the checkpoint is not a named tensor",
                "pass a state dict, or a dictionary that has one under `state_dict`",
            )
    return dict(tensors)


def _is_state_dict(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and bool(value)
        and all(isinstance(item, torch.Tensor) for item in value.values())
    )


def _read(path: Path) -> object:
    if not os.path.isfile(path):
        raise ArchError(f"there is no checkpoint file at `{path}`")
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        # Training scripts often save their command line beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ArchError(
            f"`{path}` is not a checkpoint of tensors and plain data, so it is not loaded",
            "a pickled model can run code; save its `state_dict()` instead",
        ) from None
    except Exception as error:  # Both readers raise all kinds of errors on a damaged file.
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise ArchError(f"cannot read the checkpoint `{path}`: {reason}") from None
