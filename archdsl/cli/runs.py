"""What the commands that train or use a run share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from importlib.util import find_spec

from archdsl.diagnostics import ArchError, Source


def add_data(parser: argparse.ArgumentParser, remark: str = "") -> None:
    parser.add_argument(
        "--data",
        help=f"cifar10, cifar100, mnist, fashion-mnist, a folder of images or a label list{remark}",
    )
    parser.add_argument("--data-dir", metavar="FOLDER", help="where a named data set's files are")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1, mps, … (default: a GPU, or else cpu)")


def require_extra(*modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ArchError(f"this command needs {module}", 'pip install "archdsl[train]"')


def as_sources(paths: Iterable[str | os.PathLike[str]]) -> list[Source]:
    """Files that are being read, in the form in which `emit` protects them."""
    return [Source(os.fspath(path), "", os.fspath(path)) for path in paths]
