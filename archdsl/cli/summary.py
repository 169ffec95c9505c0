"""`archdsl summary`."""

from __future__ import annotations

import argparse

from archdsl.analysis.levels import LEVELS
from archdsl.cli import common, tables

EXAMPLES = """\
archdsl summary resnet50
archdsl summary pyramidnet_a270 --by block --set alpha=84
archdsl summary my.arch --by layer --format csv
archdsl summary densenet121 -o table.tex
"""


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_spec(parser)
    parser.add_argument(
        "--by", choices=LEVELS, default="stage", help="what a row is (default: stage)"
    )
    tables.add_format(parser)


def run(args: argparse.Namespace) -> None:
    network = common.load(args.spec, args.settings)
    tables.emit(network.summary(args.by), args, network.sources)
