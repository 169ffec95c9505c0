"""Which images of a folder are for training and which for testing, and the class of each.

Labels come from class folders or from lists. What could be read in two ways is refused.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple, TypeAlias

from archdsl.diagnostics import ArchError, did_you_mean, listed
from archdsl.training.label_lists import Index, Row, UnclearColumns, read_list, read_names
from archdsl.training.tree import (
    Folder,
    Split,
    composed,
    is_only_split,
    require_images,
    scan,
    split_of,
    words,
)

Labels: TypeAlias = dict[str, str]
"""The class of each image, by its path."""
Parts: TypeAlias = dict[Split, Labels]

_LIST_WORDS = {"label", "labels", "annotation", "annotations", "classes", "metadata", "truth", "gt"}
# A competition's sample submission gives every test image a label that is made up.
_RESULT_WORDS = {"sample", "submission", "submit", "prediction", "predictions", "preds", "results"}
_NOT_CLASSES = ("images", "imgs", "jpegimages")
_IF_CLASSES = "if they are classes, move them all into a new folder `train`"


class Layout(NamedTuple):
    """`train` or `test` may be empty. `notes` say which images are not used, and why.

    `lists` are the files that may have given labels or splits.
    """

    classes: list[str]
    train: Labels
    test: Labels
    notes: list[str]
    lists: tuple[str, ...] = ()


def find_layout(path: str) -> Layout:
    """`path` is a folder, or a label list with its images beneath its own folder."""
    notes: list[str] = []
    used: list[str] = []
    if os.path.isdir(path):
        root = scan(path)
        parts = _from_folders_and_lists(root, notes, used)
    else:
        root = scan(os.path.dirname(path))
        splits = {split_of(f.name): f for f in root.filled if is_only_split(f.name)}
        used.append(path)
        parts = _from_lists([path], root, {s: f for s, f in splits.items() if s})
        if not parts:
            raise ArchError(
                f"`{path}` gives no image in `{root.path}` a label",
                "each line needs an image's file name and its class",
            )
    train, test = parts.get("train", {}), parts.get("test") or parts.get("val", {})
    classes = sorted(set((train or test).values()))
    if all(name.isdecimal() for name in classes) and not _in_class_folders(train or test):
        classes.sort(key=int)  # So that a list's label 10 is the network's output 10.
    known = {composed(name): name for name in classes}
    for image, label in test.items():
        test[image] = known.get(composed(label), "")
        if not test[image]:
            raise ArchError(
                f"`{label}` is a class that has no training images, and `{image}` is in it",
                did_you_mean(label, classes),
            )
    if os.path.isdir(path):
        notes += _unused(root, parts, test) + root.notes()
    return Layout(classes, train, test, notes, tuple(used))


def _from_folders_and_lists(root: Folder, notes: list[str], used: list[str]) -> Parts:
    """Adds to `notes`, and to the lists that are `used`."""
    wrappers = _wrappers(root)
    top = wrappers[-1]
    if parts := _by_class_then_split(top):
        return parts
    splits = _split_folders(top)
    homes = {split: _wrappers(folder, True)[-1] for split, folder in splits.items()}
    homes = homes or {"train": top}
    main: Split = "train" if "train" in homes else min(homes)
    parts = {split: _by_class(home) for split, home in homes.items() if _has_classes(home)}
    for split, home in homes.items():  # A test split may hold only one of the classes.
        if split not in parts and {f.name for f in home.filled} & {*parts.get(main, {}).values()}:
            parts[split] = _by_class(home)

    near = [*wrappers, *(f for split in splits.values() for f in _wrappers(split, True))]
    near += [f for f in top.children if f.name.lower() in (*_NOT_CLASSES, *_LIST_WORDS)]
    texts = [text for folder in near for text in _possible_lists(folder)]
    lists = [text for text in texts if _has_list_name(text)]
    # Where folders give the labels, a list that has gone stale does no harm.
    labelled = (*parts, "test", "val") if parts and not splits else tuple(parts)
    in_lists = _from_lists(lists, root, splits, labelled, notes)
    if not in_lists and main not in parts:
        lists = [text for text in texts if text not in lists]
        in_lists = _from_lists(lists, root, splits)
    if parts and not splits:
        _require_classes(top)
    parts = _reconciled(parts, in_lists, lists)
    used += lists

    if not splits and list(parts) == ["train"]:
        beside = [f for wrapper in wrappers for f in wrapper.children if not f.all_images]
        lists = [text for f in (*wrappers, *beside) for text in f.texts if _has_list_name(text)]
        used += lists
        return _split_by_names(parts["train"], lists)
    if main in parts or (parts and not splits):
        return parts
    home = homes[main]
    if len(home.filled) == 1 and not texts and home.filled[0].name.lower() not in _NOT_CLASSES:
        return {main: _by_class(home)}  # One class is enough to evaluate on.
    raise _unlabelled(home, splits, texts)


def _wrappers(folder: Folder, in_split: bool = False) -> list[Folder]:
    """The folder, and those inside it that only wrap the next, as an unpacked archive's do."""
    if len(folder.filled) != 1 or folder.images:
        return [folder]
    inner = _wrappers(child := folder.filled[0], in_split)
    is_split = split_of(child.name) and len(words(child.name)) == 1 and not in_split
    holds_splits = all(split_of(f.name) for f in inner[-1].filled)
    wraps = len(inner[-1].filled) > 1 and (holds_splits or not is_split)
    return [folder, *inner] if wraps else [folder]


def _split_folders(top: Folder) -> dict[Split, Folder]:
    """The folder of each split, or nothing if `top` holds classes or images."""
    named: dict[Split, list[Folder]] = defaultdict(list)
    for folder in top.filled:
        if split := split_of(folder.name):
            named[split].append(folder)
    # `train` may be a class beside `bus`, and `test_tube` beside `bullet_train`.
    sure = {
        split
        for split, folders in named.items()
        if any(is_only_split(f.name) or _has_classes(_wrappers(f)[-1]) for f in folders)
    }
    nothing_else = sum(map(len, named.values())) == len(top.filled)
    if not (("train" in sure and len(sure) > 1) or (nothing_else and (sure or len(named) > 1))):
        return {}
    splits = {}
    for split, folders in named.items():
        plain = [folder for folder in folders if is_only_split(folder.name)] or folders
        shortest = [folder for folder in plain if folder.name.isalpha()] or plain
        if len(shortest) > 1:
            raise ArchError(
                f"in `{top.path}`, the {split} split may be {_names(shortest, 'or')}",
                f"keep one folder for it, with a folder for each class inside; {_IF_CLASSES}",
            )
        splits[split] = shortest[0]
    return splits


def _split_by_names(labels: Labels, texts: Sequence[str]) -> Parts:
    """The splits of lists that name images and no labels, as Food-101's `test.txt` does."""
    named = [(split, text) for text in texts if (split := split_of(Path(text).stem))]
    index = Index(list(labels) if named else [])
    lists = [(split, images) for split, text in named if (images := read_names(text, index))]
    members = dict(lists)
    held_out = {path for split, images in lists if split != "train" for path in images}
    if not held_out or len(members) < len(lists):  # Several for one split are folds.
        return {"train": labels}
    members["train"] = members.get("train", set(labels)) - held_out
    return {s: {p: name for p, name in labels.items() if p in members[s]} for s in members}


def _require_classes(top: Folder) -> None:
    """Refuses folders that may as well be splits."""
    doubtful = [
        folder
        for folder in top.filled
        if is_only_split(folder.name) and (split_of(folder.name) != "train" or folder.filled[1:])
    ]
    inside = {f: {child.name for child in f.filled} for f in top.filled if f.filled[1:]}
    if doubtful or any(len(a & b) > 1 for a, b in combinations(inside.values(), 2)):
        shown = sorted(top.filled, key=lambda f: (f not in doubtful, f not in inside))
        raise ArchError(
            f"in `{top.path}`, it is unclear whether {_names(shown)} are splits or classes",
            f"name splits `train` and `test`, each with a folder for each class; {_IF_CLASSES}",
        )


def _has_classes(folder: Folder) -> bool:
    names = [child.name.lower() for child in folder.filled]
    return len(names) > 1 and not any(name in _NOT_CLASSES for name in names)


def _in_class_folders(labels: Labels) -> bool:
    return bool(labels) and all(f"{os.sep}{name}{os.sep}" in path for path, name in labels.items())


def _by_class(folder: Folder) -> Labels:
    if split_of(folder.name) in ("train", None):
        for child in folder.children:
            if child.name.lower() not in _LIST_WORDS:
                require_images(child)
    return {path: child.name for child in folder.children for path in child.all_images}


def _by_class_then_split(top: Folder) -> Parts:
    """The splits of `cat/train`, `cat/test`, `dog/train` and so on, or nothing."""
    parts: Parts = defaultdict(dict)
    for folder in top.filled:
        if folder.images or split_of(folder.name) or not top.filled[1:]:
            return {}
        for child in folder.filled:
            if not (split := split_of(child.name)) or not is_only_split(child.name):
                return {}
            parts[split] |= dict.fromkeys(child.all_images, folder.name)
    return dict(parts)


def _possible_lists(folder: Folder) -> list[str]:
    """The text files that are neither results nor notes on one image, as YOLO's are."""
    stems = {Path(path).stem for path in folder.images} if folder.texts else set()
    return [
        text
        for text in folder.texts
        if Path(text).stem not in stems and _RESULT_WORDS.isdisjoint(words(Path(text).stem))
    ]


def _has_list_name(path: str) -> bool:
    stem = Path(path).stem
    return bool(split_of(stem)) or not _LIST_WORDS.isdisjoint(words(stem))


def _from_lists(
    texts: Sequence[str],
    root: Folder,
    splits: dict[Split, Folder],
    labelled: Sequence[str] = (),
    notes: list[str] | None = None,
) -> Parts:
    """The labels in these files. For a split that is already `labelled`, a list may be stale."""
    if not texts:
        return {}
    everywhere = Index(root.all_images)
    indexes = {split: Index(folder.all_images) for split, folder in splits.items()}

    def split_at(path: str) -> Split | None:
        return next((s for s, f in splits.items() if path.startswith(f.path + os.sep)), None)

    found: dict[Split, dict[str, Row]] = defaultdict(dict)
    for text in texts:
        split = split_at(text) or split_of(Path(text).stem)
        strict = (split or "train") not in labelled
        try:
            rows = read_list(text, indexes[split], strict=strict) if split in indexes else None
            if rows is None:
                rows = read_list(text, everywhere, strict=strict)
        except ArchError as error:
            # A competition's test list has the other columns, and no labels.
            unlabelled = split == "test" and isinstance(error, UnclearColumns)
            if (strict and not unlabelled) or notes is None:
                raise
            notes.append(f"a list is passed over: {error.diagnostics[0].message}")
            continue
        if rows is None and strict and split_of(Path(text).stem) and split != "test":
            raise ArchError(f"`{text}` names none of the images in `{root.path}`")
        for row in rows or ():
            part = found[row.split or split or split_at(row.path) or "train"]
            if (other := part.setdefault(row.path, row)).label != row.label:
                raise ArchError(
                    f"`{row.path}` is `{other.label}` on {other.place}, "
                    f"and `{row.label}` on {row.place}",
                    "an image can have only one class",
                )
    _require_one_spelling(row for part in found.values() for row in part.values())
    return {s: {path: part[path].label for path in sorted(part)} for s, part in found.items()}


def _require_one_spelling(rows: Iterable[Row]) -> None:
    """`a` and `A` may be two letters, but `cat` and `Cat` are one class typed in two ways."""
    first: dict[str, Row] = {}
    for row in rows:
        other = first.setdefault(" ".join(row.label.casefold().split()), row)
        if other.label != row.label and len(row.label) > 1:
            raise ArchError(
                f"{other.place} has the label `{other.label}`, and {row.place} has `{row.label}`",
                "spell each class in one way",
            )


def _reconciled(in_folders: Parts, in_lists: Parts, texts: Sequence[str]) -> Parts:
    """Class folders name the classes. Lists must agree with them, and add the splits they lack."""
    folder_of = {path: name for part in in_folders.values() for path, name in part.items()}
    pairs = {
        (label, folder_of[path])
        for part in in_lists.values()
        for path, label in part.items()
        if path in folder_of
    }
    names = dict(pairs)
    if not len(pairs) == len(names) == len(set(names.values())):
        raise ArchError(
            f"the labels in {listed(f'`{text}`' for text in texts)} disagree with the folders "
            "that the images are in",
            f"for the list's labels, pass --data {texts[0]}; for the folders', move the list away",
        )
    added: Parts = {
        split: {path: names.get(label, label) for path, label in part.items()}
        for split, part in in_lists.items()
        if split not in in_folders
    }
    taken = {path for part in added.values() for path in part}
    kept = {s: {p: n for p, n in part.items() if p not in taken} for s, part in in_folders.items()}
    return kept | added


def _unlabelled(folder: Folder, splits: dict[Split, Folder], texts: Sequence[str]) -> ArchError:
    hint = (
        "put each class's images in a folder of its name, such as cat/ and dog/, "
        "or list each file and its label in labels.csv"
    )
    message = f"`{folder.path}` has no class folders"
    if texts:
        files = listed((f"`{os.path.basename(text)}`" for text in texts[:5]), "or")
        message += f", and no line of {files} names one of its images with a label"
    if len(splits) > 1:
        message += f"; {_names(list(splits.values()))} are taken for splits"
        hint += f"; {_IF_CLASSES}"
    return ArchError(message, hint)


def _unused(root: Folder, parts: Parts, test: Labels) -> list[str]:
    top = _wrappers(root)[-1].path
    labelled = {path for part in parts.values() for path in part}
    places = Counter(
        "".join(path.removeprefix(top).lstrip(os.sep).rpartition(os.sep)[:2]).partition(os.sep)[0]
        for path in root.all_images
        if path not in labelled
    )
    notes = [
        f"not used: {count:,} image{'s' * (count > 1)} with no label in `{Path(top, place)}`"
        for place, count in places.most_common(5)
    ]
    if "val" in parts and parts["val"] is not test:
        notes.append(f"not used: {len(parts['val']):,} validation images, as there is a test split")
    return notes


def _names(folders: Sequence[Folder], last: str = "and") -> str:
    more = [f"{len(folders) - 6} more"] * (len(folders) > 6)
    return listed([*(f"`{folder.name}`" for folder in folders[:6]), *more], last)
