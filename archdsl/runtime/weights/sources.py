"""Finds the checkpoint that a name stands for, and the normalisation stated beside it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tqdm.auto import tqdm

from archdsl.diagnostics import ArchError, did_you_mean, listed
from archdsl.runtime.weights.formats import SHARD, first_line, read_json

Normalisation: TypeAlias = tuple[tuple[float, ...], tuple[float, ...]]

_HUB = "hf:"
_HUB_START = re.compile(r"^(hf|hf[-_]hub):|^https://huggingface\.co/")
"""Ours, timm's, and that of a model's page."""
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", re.ASCII)
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_OTHER_FILES = (".json", ".pkl", ".npz", ".h5", ".onnx", ".zip", ".gz")
_RUN, _RUN_WEIGHTS, _RUN_CHECKPOINT = "run.json", "weights.safetensors", "checkpoint.safetensors"
_CONFIG, _PREPROCESSOR = "config.json", "preprocessor_config.json"
_USUAL_FILES = tuple(
    name + index
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
    )
    for index in ("", ".index.json")
)
# What to fetch, in turn, until weights have come. A repository often has them in several formats.
_DOWNLOADS = (
    [*_USUAL_FILES[:4], "*model-?????-of-?????.safetensors"],
    [*_USUAL_FILES[4:], "*model-?????-of-?????.bin"],
    *([f"*{suffix}"] for suffix in _SUFFIXES),
)


class Located(NamedTuple):
    file: Path
    prefix: str | None
    normalisation: Normalisation | None


class _Progress(tqdm):  # type: ignore[type-arg]
    """Shown only on a terminal, and only for a download that takes a while."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        options.update(disable=None, delay=1, leave=False)
        super().__init__(*arguments, **options)


def locate(source: str | os.PathLike[str]) -> Located:
    """The file for a path or a Hugging Face name, either of which may end in `#prefix`."""
    name, prefix = os.fspath(source), None
    if "#" in os.path.basename(name) and not os.path.exists(name):
        name, _, prefix = name.rpartition("#")
    path = Path(os.path.expanduser(name))
    if not name or not os.path.exists(path):
        if not (isinstance(source, str) and _is_hub_name(name)):
            raise ArchError(f"there is no checkpoint file or folder at `{name}`", _near(name))
        path = _download(name)
    if not path.is_dir():
        described = path.name in (*_USUAL_FILES, _RUN_WEIGHTS, _RUN_CHECKPOINT) or SHARD.fullmatch(
            path.name
        )
        return Located(path, prefix, _normalisation(path.parent) if described else None)
    return Located(_weights_of(path, name), prefix, _normalisation(path))


def stated_normalisation(mean: Any, std: Any) -> Normalisation | None:
    try:
        return tuple(map(float, mean)), tuple(map(float, std))
    except (TypeError, ValueError):
        return None


def _is_hub_name(name: str) -> bool:
    """Whether it cannot be meant as a path: it is no file's name, and in no folder that exists."""
    return bool(
        _HUB_START.match(name)
        or (
            _HUB_NAME.fullmatch(name)
            and not name.lower().endswith(_SUFFIXES + _OTHER_FILES)
            and not os.path.isdir(os.path.dirname(name))
        )
    )


def _near(name: str) -> str | None:
    folder, last = os.path.split(name)
    try:
        close = did_you_mean(last, os.listdir(folder or "."))
    except (OSError, ValueError):
        return None
    if not close and _HUB_NAME.fullmatch(name) and not name.lower().endswith(_SUFFIXES):
        return f"`{folder}` is a folder here; for the Hugging Face model, write `{_HUB}{name}`"
    return close


def _download(name: str) -> Path:
    """The folder in the Hugging Face cache, which is all that is used when offline."""
    from huggingface_hub import snapshot_download

    repository, _, revision = _HUB_START.sub("", name).rstrip("/").partition("@")
    try:
        for patterns in _DOWNLOADS:
            folder = snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=[*patterns, _CONFIG, _PREPROCESSOR],
                ignore_patterns=["*/*"],
                tqdm_class=_Progress,
            )
            if _checkpoints_in(Path(folder)):
                break
    except Exception as error:  # Its HTTP client has errors of its own.
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        lacks = getattr(response, "status_code", None) in (401, 403, 404)
        raise ArchError(
            f"there is no checkpoint file or folder at `{name}`, and "
            + ("no such model is open to you on" if lacks else "it could not be fetched from")
            + " Hugging Face",
            "check the name; a private or gated model needs `hf auth login`"
            if lacks
            else first_line(error),
        ) from None
    return Path(folder)


def _checkpoints_in(folder: Path) -> list[Path]:
    """The usual file if it is there, or else every checkpoint, with one shard for each."""
    if usual := [folder / name for name in _USUAL_FILES if (folder / name).is_file()]:
        return usual[:1]
    files = sorted(path for path in folder.glob("*") if path.suffix.lower() in _SUFFIXES)
    return list({SHARD.sub(r"\1\3", path.name): path for path in files}.values())


def _weights_of(folder: Path, name: str) -> Path:
    if (folder / _RUN).is_file():
        if not (folder / _RUN_WEIGHTS).is_file():
            raise ArchError(
                f"the run `{name}` has no {_RUN_WEIGHTS}, which is written after each epoch",
                f"continue it with `archdsl train --resume {name}`",
            )
        return folder / _RUN_WEIGHTS
    found = _checkpoints_in(folder)
    if not found:
        raise ArchError(f"there is no checkpoint file in `{name}`")
    if len(found) > 1:
        names = listed(f"`{path.name}`" for path in found[:6])
        raise ArchError(
            f"`{name}` holds {len(found)} checkpoints, such as {names}",
            f"name the one you mean, as in `{found[0]}`",
        )
    return found[0]


def _normalisation(folder: Path) -> Normalisation | None:
    """The mean and deviation of pixels in 0…1, from a run, from transformers or from timm."""
    if (folder / _RUN).is_file():
        stated = read_json(folder / _RUN).get("data")
    elif (folder / _PREPROCESSOR).is_file():
        return _of_preprocessor(read_json(folder / _PREPROCESSOR))
    elif (folder / _CONFIG).is_file():
        config = read_json(folder / _CONFIG)
        stated = config.get("pretrained_cfg", config)
    else:
        return None
    if not isinstance(stated, dict):
        return None
    return stated_normalisation(stated.get("mean"), stated.get("std"))


def _of_preprocessor(config: dict[str, Any]) -> Normalisation | None:
    stated = stated_normalisation(config.get("image_mean"), config.get("image_std"))
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if not stated or not isinstance(factor, int | float) or factor <= 0:
        return None
    mean, std = stated
    if not config.get("do_normalize", True):
        mean, std = (0.0,) * len(mean), (1.0,) * len(std)
    scale = round(255 * factor, 9)
    return tuple(value / scale for value in mean), tuple(value / scale for value in std)
