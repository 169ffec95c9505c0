"""`archdsl diff`."""

from __future__ import annotations

import argparse

from archdsl.cli import common, models, tables

EXAMPLES = """\
archdsl diff resnet50_v1 resnet50
archdsl diff old.arch new.arch --set input=3x64x64
archdsl diff resnet34 --set shortcut=C
archdsl diff resnet50 torchvision:resnet50
archdsl diff pyramidnet_a270 --set-a alpha=48 --set-b alpha=84
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help=models.SOURCE_HELP)
    parser.add_argument(
        "second",
        metavar="B",
        nargs="?",
        help="likewise (default: A again; with only --set, A as written against A as set)",
    )
    common.add_settings(parser)
    for side in "ab":
        parser.add_argument(
            f"--set-{side}",
            type=common.setting,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help=f"the same, for {side.upper()} alone",
        )
    models.add_options(parser)
    tables.add_format(parser)


def run(args: argparse.Namespace) -> None:
    from archdsl.api import Network

    shared, own = args.settings, (args.set_a, args.set_b)
    if args.second is None and not any(own):
        if not shared:
            raise common.UsageError("name a second spec, or change an argument with --set")
        shared, own = [], ([], shared)
    specs = (args.first, args.first if args.second is None else args.second)
    programs = models.programs(specs, args)
    a, b = (Network.of(programs[s], dict(shared + o)) for s, o in zip(specs, own, strict=True))
    common.show(list(dict.fromkeys(a.warnings + b.warnings)))
    tables.emit(a.diff(b), args, a.sources + b.sources)
