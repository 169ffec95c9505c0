"""`archdsl sweep`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from decimal import Decimal

from archdsl.cli import common, tables

EXAMPLES = """\
archdsl sweep pyramidnet_a270 --over alpha=48,84,270 --over depth=20:110:18
archdsl sweep densenet_bc100_k12 --over compression=0.3:0.7:0.1 -o grid.csv
archdsl sweep resnet50 --over "blocks=[2,2,2,2],[3,4,6,3]" --over shortcut=A,B,C
"""
_RANGE = re.compile(r"\s*-?\d{1,12}(\.\d{1,12})?\s*(:\s*-?\d{1,12}(\.\d{1,12})?\s*){1,2}")


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_spec(parser)
    parser.add_argument(
        "--over",
        type=common.setting,
        action="append",
        required=True,
        metavar="NAME=VALUES",
        help="values between commas, or FIRST:LAST[:STEP] with both ends; may be repeated",
    )
    tables.add_format(parser)


def _values(name: str, text: str) -> Iterator[str]:
    from archdsl.elaborate.settings import parse_settings
    from archdsl.syntax import tree

    if _RANGE.fullmatch(text):
        first, last, step, *_ = map(Decimal, [*text.split(":"), "1"])
        if not step or (last - first) / step < 0:
            raise common.UsageError(f"steps of {step} do not lead from {first} to {last}")
        for k in range(int((last - first) / step) + 1):
            yield f"{(first + k * step).normalize():f}"
        return
    items = parse_settings({name: f"[{text}]"})[name]
    if not isinstance(items, tree.Items):
        raise common.UsageError(f"`{name}` needs values between commas, or FIRST:LAST[:STEP]")
    # An item's span leaves out its round brackets, so the text is cut at the commas instead.
    whole, start = items.span.source.text, 1
    for item in items.items[:-1]:
        stop = whole.index(",", item.span.end)
        yield whole[start:stop].strip()
        start = stop + 1
    yield whole[start:-1].strip().removesuffix(",")


def run(args: argparse.Namespace) -> None:
    from archdsl.analysis.sweep import make_grid, sweep
    from archdsl.backends.table.report import with_settings
    from archdsl.backends.table.sweep import sweep_report
    from archdsl.elaborate.program import link

    names = [name for name, _ in args.over]
    settings = dict(args.settings)
    for name in names:
        if names.count(name) > 1 or name in settings:
            raise common.UsageError(f"`{name}` is given twice")
    grid = make_grid({name: _values(name, text) for name, text in args.over})
    program = link(common.read_spec(args.spec))
    points = sweep(program, settings, grid)
    report = sweep_report(points, with_settings(program.source.name, settings))
    tables.emit(report, args, program.sources)
