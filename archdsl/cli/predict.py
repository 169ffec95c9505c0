"""`archdsl predict`."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from archdsl.backends.table import formats
from archdsl.cli import common
from archdsl.cli.runs import add_device, as_sources, require_extra
from archdsl.diagnostics import cells, printable

EXAMPLES = """\
archdsl predict runs/mine photo.jpg
archdsl predict runs/mine new-photos/ -o predictions.csv
"""
_KEYS = ("file", "class", "probability")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a folder that `archdsl train` wrote")
    parser.add_argument(
        "images", metavar="IMAGE_OR_FOLDER", nargs="+", help="folders are searched to any depth"
    )
    common.add_layers(parser)
    add_device(parser)
    common.add_output(parser)
    parser.add_argument(
        "--format",
        choices=("text", "json", "csv"),
        help="default: by the output's suffix, or else text",
    )


def run(args: argparse.Namespace) -> None:
    require_extra("torchvision")
    from archdsl.training import Run
    from archdsl.training.tree import find_images

    stored = Run(args.folder, args.layers)
    paths, notes = find_images(args.images)
    for note in notes:
        print(printable(note), file=sys.stderr)
    found = stored.predict(paths, args.device)
    rows = [dict(zip(_KEYS, (*row[:2], round(row.probability, 6)), strict=True)) for row in found]
    chosen = args.format or Path(args.output or "").suffix.lower()[1:]
    if chosen == "json":
        text = "[\n  " + ",\n  ".join(map(json.dumps, rows)) + "\n]\n"
    elif chosen == "csv":
        text = formats.csv(rows, _KEYS)
    else:
        columns = _padded([row.file for row in found]), _padded([row.label for row in found])
        lines = zip(*columns, found, strict=True)
        text = "".join(f"{file}  {label}  {row.probability:.4f}\n" for file, label, row in lines)
    common.emit(
        text, args.output, as_sources([*stored.files, *paths, *filter(None, [args.layers])])
    )


def _padded(texts: list[str]) -> list[str]:
    shown = [(text, cells(text)) for text in map(printable, texts)]
    widest = max(width for _, width in shown)
    return [text + " " * (widest - width) for text, width in shown]
