"""The images and text files beneath a folder, and which names stand for a split."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from archdsl.diagnostics import ArchError

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".avif", ".gif", ".ppm", ".pgm"),
)
_UNREAD = (".heic", ".heif", ".jp2", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw")
_TEXT_EXTENSIONS = (".csv", ".tsv", ".txt")
_CLUTTER = ("__MACOSX", "lost+found", "@eaDir")

Split: TypeAlias = Literal["train", "test", "val"]
_SPLIT_WORDS: dict[Split, str] = {
    "train": "train|training|trainval|trn",
    "test": "test|tests|testing|tst",
    "val": "val|valid|validation|validate|validating|dev|eval|evaluation|holdout",
}
_FILLER = "set|sets|data|dataset|image|images|img|imgs|split|labels|list"


@dataclass(frozen=True, eq=False)
class Folder:
    """The paths of the files directly in it. `unread` are images that Pillow cannot open."""

    path: str
    images: list[str]
    texts: list[str]
    unread: list[str]
    children: list[Folder]

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def walk(self) -> Iterator[Folder]:
        yield self
        for child in self.children:
            yield from child.walk()

    @cached_property
    def all_images(self) -> list[str]:
        """The images at any depth, in order of folder and then of name."""
        folders = sorted(self.walk(), key=lambda folder: folder.path)
        return [path for folder in folders for path in folder.images]

    @cached_property
    def filled(self) -> list[Folder]:
        """The subfolders that hold an image."""
        return [child for child in self.children if child.all_images]

    def notes(self) -> list[str]:
        """Says so if any images, at any depth, are in a format that is not read."""
        paths = [path for folder in self.walk() for path in folder.unread]
        count = f"{len(paths):,} image{'s' * (len(paths) > 1)}"
        return [f"not used: {count} in a format that is not read, as `{p}` is" for p in paths[:1]]


def scan(path: str, above: tuple[str, ...] = ()) -> Folder:
    """Follows links, except back to a folder `above`, and passes over what is hidden."""
    folder, real = Folder(path, [], [], [], []), os.path.realpath(path)
    if real in above:
        return folder
    try:
        with os.scandir(path) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _CLUTTER:
                continue
            if entry.is_dir():
                folder.children.append(scan(entry.path, (*above, real)))
            elif is_image(entry.name):
                folder.images.append(entry.path)
            elif is_text(entry.name):
                folder.texts.append(entry.path)
            elif entry.name.lower().endswith(_UNREAD):
                folder.unread.append(entry.path)
    except OSError as error:
        raise ArchError(f"cannot read `{error.filename or path}`: {error.strerror}") from None
    return folder


def find_images(places: Iterable[str | os.PathLike[str]]) -> tuple[list[str], list[str]]:
    """Files as they are named and the images at any depth of each folder, with their notes."""
    paths: list[str] = []
    notes: list[str] = []
    for place in (os.fspath(place) for place in places):
        if not os.path.exists(place):
            raise ArchError(f"there is no image or folder named `{place}`")
        if os.path.isdir(place):
            paths += require_images(folder := scan(place))
            notes += folder.notes()
        else:
            paths.append(place)
    return paths, notes


def require_images(folder: Folder) -> list[str]:
    if not folder.all_images:
        raise ArchError(f"`{folder.path}` has no images", f"images end in {' '.join(EXTENSIONS)}")
    return folder.all_images


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_text(name: str) -> bool:
    return name.lower().endswith(_TEXT_EXTENSIONS)


def composed(name: str) -> str:
    """One spelling for `é`, which macOS stores as two characters and other systems as one."""
    return unicodedata.normalize("NFC", name)


def words(name: str) -> list[str]:
    """`trainLabels_v2` gives `train`, `labels` and `v`."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def split_of(name: str) -> Split | None:
    """The split that a name such as `Train`, `seg_test` or `valset2017` speaks of."""
    found = [
        split
        for split, pattern in _SPLIT_WORDS.items()
        if any(re.fullmatch(f"({pattern})({_FILLER})?", word) for word in words(name))
    ]
    return found[0] if len(found) == 1 or found == ["train", "val"] else None


def is_only_split(name: str) -> bool:
    """True for `test` and `test_images`, and false for `test_tube`, which may be a class."""
    return bool(split_of(name)) and all(
        split_of(word) or re.fullmatch(_FILLER, word) for word in words(name)
    )
