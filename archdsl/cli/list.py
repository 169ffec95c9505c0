"""`archdsl list`."""

from __future__ import annotations

import argparse

from archdsl import files

EXAMPLES = """\
archdsl list
archdsl list pyramid
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("word", nargs="?", default="", help="show only the lines that hold this")


def run(args: argparse.Namespace) -> None:
    names = files.shipped_names()
    width = max(map(len, names))
    for name in names:
        line = (
            f"{name:{width}}  {files.description(files.read_source(files.SPECS / f'{name}.arch'))}"
        )
        if args.word.lower() in line.lower():
            print(line)
