"""`archdsl plot`."""

from __future__ import annotations

import argparse
from pathlib import Path

from archdsl.cli import common
from archdsl.cli.runs import require_extra

EXAMPLES = """\
archdsl plot runs/resnet20 -o curves.png
archdsl plot runs/plain20 runs/plain56 -o depth.pdf
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="RUN", nargs="+", help="folders of runs to overlay")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help=".svg, .png or .pdf (default: SVG on standard output)",
    )


def run(args: argparse.Namespace) -> None:
    file_format = "svg" if args.output in (None, "-") else Path(args.output).suffix[1:].lower()
    if file_format not in ("svg", "png", "pdf"):
        raise common.UsageError(f"the output must end in .svg, .png or .pdf: `{args.output}`")
    require_extra("matplotlib")
    from archdsl.training import Run

    runs = [Run(folder) for folder in args.folders]

    from archdsl.training.curves import draw

    common.emit(draw(runs, file_format), args.output)
