"""`archdsl evaluate`."""

from __future__ import annotations

import argparse
import json

from archdsl.cli.train import add_data, require_extra

EXAMPLES = """\
archdsl evaluate runs/resnet20
archdsl evaluate runs/mine --data more-photos/ --format json
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a folder that `archdsl train` wrote")
    add_data(parser, " (default: the run's own test images)")
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> None:
    require_extra("accelerate", "torchvision")
    from archdsl.training import Run

    stored = Run(args.folder)

    from archdsl.training import jobs, processes

    with processes.launched():
        score = jobs.evaluate(stored, args.data, args.data_dir)
        if not processes.is_first():
            return
    if args.format == "json":
        print(json.dumps({"accuracy": score.accuracy, **score._asdict()}))
    else:
        print(
            f"{args.folder}: test accuracy {score.accuracy:.2%} "
            f"({score.correct:,} of {score.images:,} images), loss {score.loss:.4f}"
        )
