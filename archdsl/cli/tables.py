"""What the commands that print tables share: the choice of format, and writing the result."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path

from archdsl.backends.table.report import FORMATS, Report
from archdsl.cli import common
from archdsl.diagnostics import Source

_BY_SUFFIX = {".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex"}


def add_format(parser: argparse.ArgumentParser) -> None:
    common.add_output(parser)
    parser.add_argument(
        "--format", choices=FORMATS, help="default: by the output's suffix, or else text"
    )


def emit(report: Report, args: argparse.Namespace, sources: Iterable[Source]) -> None:
    chosen = args.format or _BY_SUFFIX.get(Path(args.output or "").suffix.lower(), "text")
    common.emit(report.render(chosen), args.output, sources)
