"""`archdsl summary`."""

from __future__ import annotations

import argparse

from archdsl.analysis.levels import LEVELS
from archdsl.cli import common, models, tables

EXAMPLES = """\
archdsl summary resnet50
archdsl summary pyramidnet_a270 --by block --set alpha=84
archdsl summary my.arch --by layer --format csv
archdsl summary densenet121 -o table.tex
archdsl summary timm:convnext_tiny
"""


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_source(parser)
    parser.add_argument(
        "--by", choices=LEVELS, default="stage", help="what a row is (default: stage)"
    )
    tables.add_format(parser)


def run(args: argparse.Namespace) -> None:
    network = common.check(models.programs([args.spec], args)[args.spec], args.settings)
    tables.emit(network.summary(args.by), args, network.sources)
