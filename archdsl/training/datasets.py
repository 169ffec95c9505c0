"""Finding data: the named data sets, wherever they lie, or else a folder of images.

The user's folders are only read. A download goes to the cache, and lands there whole or not at all.
One process makes it while the others wait.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import zlib
from contextlib import redirect_stdout
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torchvision import datasets
from torchvision.datasets import mnist, utils

from archdsl.diagnostics import ArchError, did_you_mean, listed
from archdsl.training.folders import open_folder
from archdsl.training.images import Data, InMemory
from archdsl.training.tree import is_text

NAMED: dict[str, tuple[str, Any]] = {
    "cifar10": ("CIFAR-10", datasets.CIFAR10),
    "cifar100": ("CIFAR-100", datasets.CIFAR100),
    "fashion-mnist": ("Fashion-MNIST", datasets.FashionMNIST),
    "mnist": ("MNIST", datasets.MNIST),
}
SYSTEM_FOLDER = Path("/usr/share/datasets")
Split = tuple[Tensor, Tensor]


def open_data(data: str | None, folder: str | None = None) -> Data:
    """`data` is a name, a folder or a label list. `folder` says where the files of a name are.

    With no `data`, `folder` is a folder of images or a label list.
    """
    name = _spellings().get(_bare(data or ""))
    if data is None or (name and folder):
        return _open(name, _existing(folder or ""))
    if folder:
        raise ArchError(f"--data-dir goes with the name of a data set, and `{data}` is none")
    if name and not os.path.isdir(data):
        return _open(name, None)
    path = _existing(data)
    if name and _home(name, path):
        return _open(name, path)
    found = [known for known in NAMED if _home(known, path)]
    if found == ["fashion-mnist", "mnist"] and _home(found[0], path) == _home(found[1], path):
        # The two use the same file names.
        found = ["fashion-mnist" if "fashion" in "/".join(path.parts[-2:]).lower() else "mnist"]
    if len(found) > 1:
        raise ArchError(
            f"`{data}` holds {listed(NAMED[known][0] for known in found)}",
            f"choose one: --data {found[0]} --data-dir {data}",
        )
    return _open(found[0] if found else None, path)


def _bare(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _spellings() -> dict[str, str]:
    return {_bare(name): name for name in NAMED}


def _existing(folder: str) -> Path:
    if not os.path.isdir(folder) and not (is_text(folder) and os.path.isfile(folder)):
        raise ArchError(
            f"there is no folder, list or data set named `{folder}`",
            did_you_mean(folder, NAMED)
            or f"--data takes a folder, a label list, {listed(NAMED, 'or')}",
        )
    return Path(os.path.abspath(folder))


def _home(name: str, folder: Path) -> Path | None:
    """Where the files of a data set are, in a folder that torchvision or a person has filled."""
    kind = NAMED[name][1]
    if issubclass(kind, datasets.MNIST):
        places = [folder / kind.__name__ / "raw", folder / "raw", folder]
        marks = ["train-images-idx3-ubyte", "train-images-idx3-ubyte.gz"]
    else:
        places, marks = [folder / kind.base_folder, folder], [kind.train_list[0][0]]
    return next((p for p in places if any(os.path.isfile(p / mark) for mark in marks)), None)


def _open(name: str | None, folder: Path | None) -> Data:
    if name is None:
        assert folder
        return open_folder(folder)
    title, kind = NAMED[name]
    home = _home(name, folder or _fetch(name))
    if home is None:
        raise ArchError(
            f"the files of {title} are not in `{folder}`",
            "unpack them there, or leave out --data-dir to download them",
        )
    if issubclass(kind, datasets.MNIST):
        classes = kind.classes
        train, test = (_read_idx(home, part, len(classes)) for part in ("train", "t10k"))
    else:
        classes, train, test = _read_cifar(kind, home)
    digest = hashlib.sha256()
    for tensor in (*train, *test):
        digest.update(tensor.numpy().data)
    _, channels, rows, columns = train[0].shape
    return Data(
        *(name, str(folder) if folder else None, title, tuple(classes), channels, (rows, columns)),
        may_flip=name != "mnist",
        fingerprint=digest.hexdigest(),
        train=lambda shape, _: InMemory(*train, shape),
        test=lambda shape, _: InMemory(*test, shape),
    )


def _fetch(name: str) -> Path:
    """The folder of a data set that the system or an earlier download has, or a new download."""
    title, kind = NAMED[name]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "archdsl")
    for folder in (SYSTEM_FOLDER / name, cache / name):
        if _home(name, folder):
            return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = FileLock(cache / f".{name}.lock")
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            print(f"waiting for another process to download {title}", file=sys.stderr)
            held = lock.acquire()
        with held:
            if not any((cache / name).glob("*")):
                print(f"downloading {title} to {cache / name}", file=sys.stderr)
                _download(kind, cache / name)
    except (OSError, RuntimeError, HTTPException) as error:
        raise ArchError(
            f"cannot download {title}: {' '.join(str(error).split())}",
            "if you have its files, name their folder with --data-dir",
        ) from None
    if not _home(name, cache / name):
        raise ArchError(f"`{cache / name}` is incomplete", "delete it to download it again")
    return cache / name


def _download(kind: Any, folder: Path) -> None:
    """Call it with the lock held."""
    draft = folder.with_name(f".{folder.name}.part")
    shutil.rmtree(draft, ignore_errors=True)  # A download that was killed leaves one.
    try:
        with redirect_stdout(sys.stderr):
            kind(draft, download=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _read_idx(home: Path, part: str, classes: int) -> Split:
    def read(name: str, reader: Any) -> Tensor:
        path = home / name if os.path.exists(home / name) else home / f"{name}.gz"
        try:
            with TemporaryDirectory() as scratch:
                if path.suffix:
                    utils.extract_archive(path, scratch)
                tensor: Tensor = reader(os.path.join(scratch if path.suffix else home, name))
                return tensor
        except OSError as error:
            raise ArchError(f"cannot read `{path}`: {error.strerror or error}") from None
        except (
            *(AssertionError, EOFError, KeyError, RuntimeError, TypeError, ValueError),
            zlib.error,
        ):
            raise ArchError(f"`{path}` is damaged or cut short") from None

    pixels = read(f"{part}-images-idx3-ubyte", mnist.read_image_file)
    labels = read(f"{part}-labels-idx1-ubyte", mnist.read_label_file)
    if len(pixels) != len(labels) or labels.max() >= classes:
        raise ArchError(
            f"the `{part}` files in `{home}` do not give each image one of {classes} classes"
        )
    return pixels[:, None], labels


def _read_cifar(kind: Any, home: Path) -> tuple[list[str], Split, Split]:
    here = type(kind.__name__, (kind,), {"base_folder": ""})
    try:
        # These files are pickles, and torchvision opens only those with the published checksums.
        parts = [here(home, train=train) for train in (True, False)]
    except RuntimeError:
        raise ArchError(
            f"a file in `{home}` is missing, or is not the published one",
            f"unpack {kind.filename} again",
        ) from None
    train, test = (
        (torch.from_numpy(part.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(part.targets))
        for part in parts
    )
    return parts[0].classes, train, test
