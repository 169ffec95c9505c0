"""Labels in a CSV or text file, with a line for each image.

Columns and separators are told by where the names of real images stand. A line that cannot be
matched to exactly one image and one label is an error, never a guess.
"""

from __future__ import annotations

import csv
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from archdsl.diagnostics import ArchError, listed
from archdsl.training.tree import EXTENSIONS, Split, composed, is_image, split_of, words

_FIRST_LINES = 30
"""How far into a file its first image is looked for."""
_FILE_WORDS = ("path", "filepath", "filename", "file", "fname", "image", "img", "id", "name")
_LABEL_WORDS = ("label", "labels", "class", "classname", "category", "target")
_SPLIT_TITLES = ("split", "set", "subset", "partition", "usage", "phase", "dataset")
_NAME_THEN_REST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, EXTENSIONS))})|\S+)\s+(.*)", re.I)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d\d?)?", re.I)
_MISSING = re.compile(r"nan|null|#?n/a|<na>|#[\w/]+[!?]", re.I)
"""What data frames, databases and spreadsheets write for a value that they lack."""
_HEADER_HINT = "start it with a header that names two of its columns `file` and `label`"


class Row(NamedTuple):
    """`place` names the file and the line. `split` is what a column says, if there is one."""

    path: str
    label: str
    split: Split | None
    place: str


class UnclearColumns(ArchError):
    """Several columns may be the label, or none of them."""


class Index:
    """Finds images by the ends of their paths, with or without the extension, in any case."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._by_end: dict[str, list[str]] = defaultdict(list)
        self._folders: set[str] = set()
        for path in paths:
            folder, name = _folded(path).split("/")[-2:]
            self._folders.add(folder)
            for end in (name, f"{folder}/{name}"):
                self._by_end[end].append(path)
                self._by_end[end.rpartition(".")[0]].append(path)

    def find(self, name: str) -> list[str]:
        """The images whose folders agree best with those in `name`.

        A folder that does not exist here, as in a path from another machine, is ignored.
        """
        *folders, base = _folded(name).split("/")

        def agreement(path: str) -> tuple[int, bool]:
            own = _folded(path).split("/")[-2::-1]
            pairs = enumerate(zip(own, reversed(folders), strict=False))
            shared = next((n for n, (a, b) in pairs if a != b), len(folders))
            return shared, os.path.basename(path) == name.replace("\\", "/").rpartition("/")[2]

        known = folders and folders[-1] in self._folders
        paths = self._by_end.get(f"{folders[-1]}/{base}" if known else base, [])
        if len(paths) < 2:
            return paths
        scores = [agreement(path) for path in paths]
        best = max(scores)
        return [path for path, score in zip(paths, scores, strict=True) if score == best]


class _Columns(NamedTuple):
    file: int
    label: int
    split: int | None


def read_list(path: str, index: Index, *, strict: bool = True) -> list[Row] | None:
    """A list's rows: none if it has no labels, and None if it names no image at all.

    An image is looked for beside the list, and then in the index. Without `strict`,
    lines whose image is missing are passed over.
    """

    def find(name: str) -> list[str]:
        beside = os.path.normpath(os.path.join(os.path.dirname(path), name))
        if is_image(name) and os.path.isfile(beside):
            return [beside]
        return index.find(name)

    lines = _lines(path)
    starts = [
        (n, -len(cells), separator)
        for separator in "\t;,| "
        for n, (_, cells) in enumerate(_cells(lines[:_FIRST_LINES], separator, path))
        if len(cells) > 1 and any(map(find, cells))
    ]
    if not starts:
        return [] if any(find(line.strip()) for _, line in lines[:_FIRST_LINES]) else None
    # A space parts the columns only where nothing else does: names and labels may hold one.
    separator = min(starts, key=lambda start: (start[2] == " ", *start[:2]))[2]
    table = [row for row in _cells(lines, separator, path) if any(row[1])]
    first = next(
        n for n, (_, cells) in enumerate(table) if len(cells) > 1 and any(map(find, cells))
    )
    sample = [cells for _, cells in table[first : first + _FIRST_LINES]]
    while first and _is_entry(table[first - 1][1], sample[0]):
        first -= 1
    header = table[first - 1][1] if first else []
    if len(header) < len(sample[0]) or not any(header[1:]):  # A title, which names no column.
        header = []
    named = [n for n in range(len(sample[0])) if find(sample[0][n])]
    columns = _columns(path, header, sample, named)
    rows = []
    for number, cells in table[first:]:
        if cells == header:  # Lists that were joined end to end.
            continue
        place, row = f"line {number} of `{path}`", dict(enumerate(cells))
        name = row.get(columns.file, "")
        if len(found := find(name)) == 1:
            split = None if columns.split is None else _split(row.get(columns.split, ""), place)
            if any(cells[max(len(header), len(sample[0])) :]):
                raise ArchError(
                    f"{place} has more columns than the first",
                    f"put quotes round a label that holds `{separator}`",
                )
            rows.append(Row(found[0], _label(row.get(columns.label, "")), split, place))
        elif found and strict:
            raise ArchError(
                f"{place} names `{name}`, which may be `{found[0]}` or `{found[1]}`",
                "give the image's folder too",
            )
        elif strict:
            raise ArchError(
                f"{place} names `{name}`, and there is no such image",
                "add the image, or remove the line",
            )
    return _labelled(rows)


def read_names(path: str, index: Index) -> set[str]:
    """The images in a file that has only a name on each line, or none if it is no such file."""
    try:
        found = [index.find(line.strip()) for _, line in _lines(path)]
    except ArchError:
        return set()
    return set() if any(paths[1:] for paths in found) else {paths[0] for paths in found if paths}


def _label(cell: str) -> str:
    """One spelling for what differs only in how it was saved, as `3.0` does from `3`."""
    if _NUMBER.fullmatch(cell):
        cell = unicodedata.normalize("NFKC", cell)
        whole = re.fullmatch(r"\d+[.,]0{1,2}|[\d.]+e\+\d+", cell, re.I)
        if whole and (number := Decimal(cell.replace(",", "."))) == int(number):
            return str(int(number))
    return "" if _MISSING.fullmatch(cell) else composed(cell)


def _labelled(rows: list[Row]) -> list[Row]:
    """A list, or one of its splits, may lack labels altogether, but not here and there."""
    splits = {row.split for row in rows if row.label}
    for row in rows:
        if not row.label and row.split in splits:
            raise ArchError(f"{row.place} has no label", "add one, or remove the line")
    return [row for row in rows if row.label]


def _folded(name: str) -> str:
    return composed(name).replace("\\", "/").casefold()


def _lines(path: str) -> list[tuple[int, str]]:
    """The lines that are neither blank nor comments, with their numbers."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise ArchError(f"cannot read `{path}`: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ArchError(f"`{path}` is not UTF-8 text", "save it with the UTF-8 encoding")
    lines = enumerate(text.split("\n"), 1)
    return [(number, line) for number, line in lines if line.strip() and line[:2] != "# "]


def _cells(
    lines: Sequence[tuple[int, str]], separator: str, path: str
) -> Iterator[tuple[int, list[str]]]:
    """Each record's cells, with the number of the line on which it ends."""
    if separator == " ":
        for number, line in lines:
            parts = _NAME_THEN_REST.fullmatch(line.strip())
            cells = list(parts.groups()) if parts else [line.strip()]
            if len(rest := cells[-1].split()) > 4 and all(map(_NUMBER.fullmatch, rest[-4:])):
                cells[-1] = " ".join(rest[:-4])  # A label and then a box.
            yield number, [" ".join(cell.split()).strip('"') for cell in cells]
        return
    reader = csv.reader((line for _, line in lines), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield lines[reader.line_num - 1][0], [cell.strip() for cell in cells]
    except csv.Error as error:
        raise ArchError(f"cannot read `{path}`: {error}") from None


def _is_entry(cells: list[str], entry: list[str]) -> bool:
    """Whether a line above the first known image is one whose image is missing, or a heading."""
    if any(map(is_image, entry)):
        return any(map(is_image, cells))
    heading = {*_FILE_WORDS, *_LABEL_WORDS} & set(words(" ".join(cells)))
    return not heading and sum(map(bool, cells)) == sum(map(bool, entry))


def _columns(path: str, header: list[str], sample: list[list[str]], named: list[int]) -> _Columns:
    """`named` are the columns in which the first row names an image, as a row's number may."""
    titles = [words(title) for title in header]

    def titled(wanted: Sequence[str], among: Sequence[int]) -> list[int]:
        """The columns with the first of these words that any has: alone, or else among others."""
        known = [n for n in among if n < len(titles)]
        exact = ([n for n in known if titles[n] == [word]] for word in wanted)
        loose = ([n for n in known if word in titles[n]] for word in wanted)
        return next(filter(None, (*exact, *loose)), [])

    def values(column: int) -> list[str]:
        return [cells[column] for cells in sample if column < len(cells) and cells[column]]

    with_extension = [n for n in named if is_image(sample[0][n])]
    file = (with_extension or titled(_FILE_WORDS, named) or named)[0]
    others = [n for n in range(max(len(header), len(sample[0]))) if n != file]
    splits = [n for n in others if any(map(split_of, values(n)))]
    if header:
        splits = [n for n in others if titles[n] == ["split"]] or titled(_SPLIT_TITLES, splits)
    else:
        splits = [n for n in splits if len(others) > 1 and all(map(split_of, values(n)))]
    others = [n for n in others if n not in splits]
    labels = titled(_LABEL_WORDS, others)
    if not labels:  # An empty title is a data frame's index.
        labels = [n for n in others if values(n) and (not header or header[n])]
    if len(labels) > 1 and (not header or titled(_LABEL_WORDS, labels)):
        labels = [n for n in labels if not all(map(_NUMBER.fullmatch, values(n)))] or labels
    if len(labels) > 1:
        shown = [f"`{(header or sample[0])[n]}`" for n in labels[:8]]
        raise UnclearColumns(f"in `{path}`, the label may be {listed(shown, 'or')}", _HEADER_HINT)
    return _Columns(file, labels[0] if labels else -1, splits[0] if splits else None)


def _split(cell: str, place: str) -> Split:
    if not (split := split_of(cell)):
        raise ArchError(f"{place} has `{cell}` for a split", "write train, val or test")
    return split
