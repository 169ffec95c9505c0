"""`archdsl fit`."""

from __future__ import annotations

import argparse
import re
from fractions import Fraction

from archdsl.cli import common, tables

EXAMPLES = """\
archdsl fit pyramidnet_mul_a8 --vary alpha --params pyramidnet_a270
archdsl fit resnet20 --vary depth --params 1.7M --at-most
archdsl fit densenet121 --vary growth --macs 4G --step 8
archdsl fit resnet50 --vary input --macs 2G --within 64:224
"""
_NUMBER = re.compile(r"-?\d{1,12}(\.\d{1,12})?")


def _number(text: str) -> Fraction:
    if not _NUMBER.fullmatch(text.strip()):
        raise argparse.ArgumentTypeError(f"expected a number, but got `{text}`")
    return Fraction(text)


def _range(text: str) -> tuple[Fraction, Fraction]:
    if text.count(":") != 1:
        raise argparse.ArgumentTypeError(f"expected LOW:HIGH, as in 1:100, but got `{text}`")
    low, high = map(_number, text.split(":"))
    return low, high


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_spec(parser)
    parser.add_argument(
        "--vary", required=True, metavar="NAME", help="an argument that holds a number, or input"
    )
    budgets = parser.add_mutually_exclusive_group(required=True)
    budgets.add_argument(
        "--params", metavar="BUDGET", help="a count such as 28.5M, or a spec to match"
    )
    budgets.add_argument("--macs", metavar="BUDGET", help="likewise, in multiply-adds")
    parser.add_argument("--at-most", action="store_true", help="do not pass the budget")
    parser.add_argument("--within", type=_range, metavar="LOW:HIGH", help="search only here")
    parser.add_argument(
        "--step", type=_number, help="try only its multiples (default: up to three decimals)"
    )
    tables.add_format(parser)


def run(args: argparse.Namespace) -> None:
    from archdsl.analysis.fit import parse_budget

    network = common.load(args.spec, args.settings)
    measure, text = ("macs", args.macs) if args.params is None else ("params", args.params)
    budget, sources = parse_budget(text), network.sources
    if budget is None:
        if re.fullmatch(r"[-+]?[\d.,]+ ?[a-zA-Z]{0,2}", text):
            raise common.UsageError(f"--{measure} takes a count such as 28.5M, but got `{text}`")
        other = common.load(text)
        budget, sources = getattr(other, measure), sources + other.sources
    params, macs = (budget, None) if measure == "params" else (None, budget)
    report = network.fit(
        args.vary,
        params=params,
        macs=macs,
        at_most=args.at_most,
        within=args.within,
        step=args.step,
    )
    tables.emit(report, args, sources)
