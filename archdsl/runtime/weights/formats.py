"""Reads one checkpoint file, or the shards of one. Reading runs no code from it."""

from __future__ import annotations

import json
import pickle
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from archdsl.diagnostics import ArchError

SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.\w+)")
# Torch can list the classes in a file only since it writes zip files. Older files get these.
_USUAL_CLASSES = (
    "argparse.Namespace",
    "collections.defaultdict",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy.dtype",
    "numpy.ndarray",
    "builtins.dict",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
)


def read_file(path: Path) -> object:
    """What a file holds. An index, or any one shard, stands for all the shards."""
    if path.suffix == ".json":
        return _joined(_indexed_shards(path))
    if shard := SHARD.fullmatch(path.name):
        stem, count, suffix = shard.groups()
        names = (f"{stem}-{n + 1:05}-of-{count}{suffix}" for n in range(int(count)))
        return _joined([path.with_name(name) for name in names])
    return _read(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ArchError(f"cannot read `{path}`: {first_line(error)}") from None
    return stored if isinstance(stored, dict) else {}


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _indexed_shards(index: Path) -> list[Path]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise ArchError(f"`{index}` is not the index of a sharded checkpoint")
    names = sorted(set(map(str, places.values())))
    if outside := [name for name in names if Path(name).name != name]:
        raise ArchError(f"`{index}` names the shard `{outside[0]}`, which is not in its folder")
    return [index.parent / name for name in names]


def _joined(shards: list[Path]) -> dict[str, object]:
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise ArchError(f"the checkpoint's shard `{missing[0]}` is missing")
    tensors: dict[str, object] = {}
    for shard in shards:
        part = _read(shard)
        if not isinstance(part, Mapping):
            raise ArchError(f"the shard `{shard}` holds no state dict")
        if twice := tensors.keys() & part.keys():
            raise ArchError(f"`{min(twice)}` is in `{shard}` and in another shard")
        tensors.update(part)
    in_no_order = any(shard.suffix.lower() == ".safetensors" for shard in shards)
    return dict(sorted(tensors.items())) if in_no_order else tensors


def _read(path: Path) -> object:
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start.startswith(b"version https://git-lfs"):
            raise ArchError(f"`{path}` is a Git LFS pointer, not the weights", "run `git lfs pull`")
        return _safetensors(path) if path.suffix.lower() == ".safetensors" else _unpickled(path)
    except ArchError:
        raise
    except pickle.UnpicklingError:
        raise ArchError(
            f"`{path}` is not a checkpoint of tensors and plain data, so it is not loaded",
            "save a `state_dict()` with `torch.save` or with safetensors",
        ) from None
    except Exception as error:  # Both readers raise all kinds of errors on a damaged file.
        hint = (
            None
            if isinstance(error, PermissionError)
            else "it may be incomplete, or of another kind"
        )
        raise ArchError(f"cannot read the checkpoint `{path}`: {first_line(error)}", hint) from None


def _safetensors(path: Path) -> dict[str, torch.Tensor]:
    from safetensors.torch import load_file

    tensors = dict(sorted(load_file(path).items()))
    # A run's checkpoint holds the optimizer's state beside the model's.
    if all(key.startswith(("model/", "optimizer/")) for key in tensors):
        return {key[6:]: value for key, value in tensors.items() if key.startswith("model/")}
    return tensors


def _unpickled(path: Path) -> object:
    """Torch's restricted reader, with a stand-in for each class and function that it refuses."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names: list[str] = list(_USUAL_CLASSES)
        if zipfile.is_zipfile(path):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [
            (_ListStandIn if name == "collections.deque" else _StandIn, name) for name in names
        ]
        with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
            saved = torch.load(file, map_location="cpu", weights_only=True, encoding="latin1")
    if isinstance(saved, Mapping) and _holds_only_modules(saved):
        raise ArchError(
            f"`{path}` holds a pickled model, which takes code to rebuild, so it is not loaded",
            "save its `state_dict()` instead",
        )
    return saved


class _StandIn:
    """Makes an empty dictionary in place of any object, so a subclass of dict keeps its items.

    It is a Counter because that is the one type on which torch's reader both sets items and calls
    `__setstate__`.
    """

    def __new__(cls, *arguments: object) -> Any:
        made: Any = Counter()

        def set_state(state: object) -> None:
            made.was_module = isinstance(state, Mapping) and "_parameters" in state

        made.__setstate__ = set_state
        return made


class _ListStandIn:
    def __new__(cls, *arguments: object) -> Any:
        return []


def _holds_only_modules(saved: Mapping[object, object]) -> bool:
    values = (saved, *saved.values())
    inner = (item for value in values if isinstance(value, Mapping) for item in value.values())
    has_tensors = any(isinstance(item, torch.Tensor) and item.dim() > 1 for item in inner)
    return not has_tensors and any(getattr(value, "was_module", False) for value in values)
