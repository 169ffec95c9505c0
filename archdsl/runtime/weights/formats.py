"""Reads one checkpoint file, or the shards of one. Reading runs no code from it."""

from __future__ import annotations

import json
import pickle
import pickletools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from archdsl.diagnostics import ArchError

SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.\w+)")
_NEWEST_PROTOCOL = 3
"""Torch's restricted reader knows no later protocol of pickle."""
_PICKLES_IN_OLD_FILES = 4
"""Before torch wrote zip files: a magic number, a version, the machine, and what was saved."""
_SAVE_AGAIN = (
    "if you trust it, load it in Python, with `weights_only=False` for `torch.load`, "
    "and save its state dict with a plain `torch.save`"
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
            start = file.read(512)
        if start.startswith(b"version https://git-lfs"):
            raise ArchError(f"`{path}` is a Git LFS pointer, not the weights", "run `git lfs pull`")
        is_safetensors = path.suffix.lower() == ".safetensors" or start[8:10] == b'{"'
        return _safetensors(path) if is_safetensors else _unpickled(path, start)
    except ArchError:
        raise
    except pickle.UnpicklingError:
        raise ArchError(
            f"`{path}` is not a checkpoint of tensors and plain data, so it is not loaded",
            _SAVE_AGAIN,
        ) from None
    except Exception as error:  # Both readers raise all kinds of errors on a damaged file.
        hint = (
            None
            if isinstance(error, PermissionError)
            else "it may be incomplete, or of another kind"
        )
        raise ArchError(f"cannot read the checkpoint `{path}`: {first_line(error)}", hint) from None


def _safetensors(path: Path) -> dict[str, torch.Tensor]:
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in list(file.keys())}
        notes = file.metadata() or {}
    # A tied tensor is stored once, and `save_model` notes its other names.
    tied = {key: tensors[kept] for key, kept in notes.items() if kept in tensors}
    tensors = dict(sorted((tied | tensors).items()))
    # A run's checkpoint holds the optimizer's state beside the model's.
    if all(key.startswith(("model/", "optimizer/")) for key in tensors):
        return {key[6:]: value for key, value in tensors.items() if key.startswith("model/")}
    return tensors


def _unpickled(path: Path, start: bytes) -> object:
    """Torch's restricted reader, with a stand-in for each class and function that it refuses."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stand_ins: list[Any] = [
            (_ListStandIn if name == "collections.deque" else _StandIn, name)
            for name in _globals_in(path, start)
        ]
        with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
            saved = torch.load(file, map_location="cpu", weights_only=True, encoding="latin1")
    if isinstance(saved, Mapping) and _holds_only_modules(saved):
        raise ArchError(
            f"`{path}` holds a pickled model, which takes code to rebuild, so it is not loaded",
            "save its `state_dict()` instead",
        )
    return saved


def _globals_in(path: Path, start: bytes) -> list[str]:
    """The classes and functions that a file's pickles name."""
    if start.startswith(b"PK"):
        if not zipfile.is_zipfile(path):
            raise ValueError("its end is missing")
        try:
            return torch.serialization.get_unsafe_globals_in_checkpoint(path)
        except pickle.UnpicklingError:
            with zipfile.ZipFile(path) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                _check_protocol(path, archive.read(name))
            raise
    if start.startswith(b"ustar", 257):
        raise _needs_code(path, "is a tar file, as the first versions of torch wrote")
    _check_protocol(path, start)
    with path.open("rb") as file:
        steps = (step for _ in range(_PICKLES_IN_OLD_FILES) for step in pickletools.genops(file))
        names = {str(argument) for code, argument, _ in steps if code.name == "GLOBAL"}
    # Pickle writes the built-in types under their names in Python 2.
    return [
        name.replace("__builtin__ xrange", "builtins range")
        .replace("__builtin__ ", "builtins ")
        .replace(" ", ".")
        for name in names
    ]


def _check_protocol(path: Path, start: bytes) -> None:
    if len(start) < 2 or not start.startswith(pickle.PROTO):
        raise ValueError("neither `torch.save` nor safetensors wrote it")
    if start[1] > _NEWEST_PROTOCOL:
        raise _needs_code(path, f"was saved with pickle protocol {start[1]}")


def _needs_code(path: Path, cause: str) -> ArchError:
    return ArchError(
        f"`{path}` {cause}, and torch reads that only by letting it run code, so it is not loaded",
        _SAVE_AGAIN,
    )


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
