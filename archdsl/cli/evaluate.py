"""`archdsl evaluate`."""

from __future__ import annotations

import argparse
import json

from archdsl.cli import common, tables
from archdsl.cli.runs import add_data, add_device, as_sources, require_extra

EXAMPLES = """\
archdsl evaluate runs/resnet20
archdsl evaluate runs/mine --data more-photos/ --format json
archdsl evaluate runs/* -o results.tex
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="RUN", nargs="+", help="folders that `train` wrote")
    add_data(parser, " (default: each run's own test images)")
    common.add_layers(parser)
    add_device(parser)
    tables.add_format(parser)


def run(args: argparse.Namespace) -> None:
    require_extra("accelerate", "torchvision")
    from archdsl.training import Run

    runs = [Run(folder, args.layers) for folder in args.folders]

    from archdsl.training import evaluation, processes

    with processes.launched(args.device):
        scores, lists = evaluation.evaluate(runs, args.data, args.data_dir)
        if not processes.is_first():
            return
    score = scores[0]
    if len(runs) > 1 or args.output or args.format not in (None, "text", "json"):
        read = as_sources(
            [*(path for run in runs for path in run.files), *lists, *filter(None, [args.layers])]
        )
        tables.emit(evaluation.comparison(runs, scores), args, read)
    elif args.format == "json":
        print(json.dumps({"accuracy": score.accuracy, **score._asdict()}))
    else:
        print(
            f"{args.folders[0]}: test accuracy {score.accuracy:.2%} "
            f"({score.correct:,} of {score.images:,} images), loss {score.loss:.4f}"
        )
