"""`archdsl fmt`. A file is rewritten whole, and only if it parses and is not formatted already."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from archdsl import files
from archdsl.cli import common
from archdsl.diagnostics import ArchError
from archdsl.syntax.format import format_source

EXAMPLES = """\
archdsl fmt my.arch
archdsl fmt --check specs/
archdsl fmt - < my.arch
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="+",
        help="a file, a folder to search for .arch files, or - for standard input and output",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="write nothing; list the files that would change, and exit with 1 if there are any",
    )


def run(args: argparse.Namespace) -> int:
    failed = False
    for argument in args.paths:
        paths = list(_specs_in(argument)) if os.path.isdir(argument) else [argument]
        if not paths:
            print(f"there is no .arch file in `{argument}`", file=sys.stderr)
        for path in paths:
            try:
                failed |= _format(path, args.check) and args.check
            except ArchError as error:
                common.show(error.diagnostics)
                failed = True
    return int(failed)


def _specs_in(folder: str) -> Iterator[str]:
    """Hidden folders and links are passed over: what they hold is seldom the project's own."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = [os.path.join(parent, name) for name in sorted(names) if name.endswith(".arch")]
        yield from (path for path in paths if os.path.isfile(path) and not os.path.islink(path))


def _format(path: str, check: bool) -> bool:
    """Returns whether the text differs from its formatted form."""
    source = common.read_spec(path) if path == "-" else files.read_source(Path(path), path)
    text = format_source(source)
    differs = text != source.text
    if check:
        if differs:
            print(f"{source.name}: would be reformatted")
    elif path == "-" or not os.path.isfile(path):
        common.emit(text, None)
    elif differs:
        if not os.access(path, os.W_OK):
            raise ArchError(f"`{path}` is read-only, so it is left as it is")
        line_end = "\r\n" if b"\r\n" in Path(path).read_bytes() else "\n"
        files.write_whole(path, text.replace("\n", line_end))
        print(f"{path}: reformatted")
    return differs
