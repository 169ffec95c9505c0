"""`archdsl draw`."""

from __future__ import annotations

import argparse
from pathlib import Path

from archdsl.backends import figure
from archdsl.backends.figure.themes import THEMES
from archdsl.cli import common, models
from archdsl.diagnostics import ArchError, listed

EXAMPLES = """\
archdsl draw resnet50 -o net.svg
archdsl draw my.arch --direction right --theme print -o net.pdf
archdsl draw resnet50 --stage layer2 -o layer2.png
archdsl draw my_model.py:Net --input 3x224x224 -o net.pdf
archdsl draw my.arch --watch -o net.html
archdsl draw --profile pyramidnet_a270 pyramidnet_mul_a27 resnet110 -o widths.svg
"""


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_source(parser, "+")
    common.add_output(parser)
    parser.add_argument(
        "--format", choices=figure.FORMATS, help="default: by the output's suffix, or else svg"
    )
    parser.add_argument("--expand", action="store_true", help="draw every layer")
    parser.add_argument(
        "--stage", metavar="NAME", help="draw the layers of one stage or block, such as layer2.0"
    )
    parser.add_argument(
        "--profile", action="store_true", help="plot channels against depth, for one or more specs"
    )
    parser.add_argument("--direction", choices=figure.DIRECTIONS, help="default: down")
    parser.add_argument("--theme", choices=list(THEMES), default="light", help="default: light")
    parser.add_argument(
        "--watch", action="store_true", help="draw again whenever a spec or a file it uses is saved"
    )


def run(args: argparse.Namespace) -> None:
    try:
        kind = figure.format_of(args.output, args.format)
    except ArchError as error:
        raise common.UsageError(str(error)) from None
    _check(args, kind)
    if not args.watch:
        _draw(args, kind)
        return
    from archdsl.cli.watch import watch

    watch(args.spec, lambda: _draw(args, kind), args.output)


def _check(args: argparse.Namespace, kind: str) -> None:
    if args.profile:
        if args.expand or args.stage is not None or args.direction:
            raise common.UsageError("--expand, --stage and --direction do not go with --profile")
        if kind not in figure.PROFILE_FORMATS:
            raise common.UsageError(f"a profile is {listed(figure.PROFILE_FORMATS, 'or')}")
    elif len(args.spec) > 1:
        raise common.UsageError("a figure shows one spec; --profile plots several together")
    if args.watch and (args.output in (None, "-") or "-" in args.spec):
        raise common.UsageError("--watch needs a file to read, and a file to write with -o")


def _draw(args: argparse.Namespace, kind: str) -> None:
    programs = models.programs(args.spec, args)
    networks = {spec: common.check(program, args.settings) for spec, program in programs.items()}
    if args.profile:
        stems = [Path(spec).name.removesuffix(".arch") for spec in networks]
        names = stems if len(set(stems)) == len(stems) else list(networks)
        graphs = {
            network.name if name == "-" else name: network.ir
            for name, network in zip(names, networks.values(), strict=True)
        }
        content = figure.draw_profile(graphs, kind, theme=args.theme)
    else:
        content = figure.draw(
            networks[args.spec[0]].ir,
            kind,
            expand=args.expand,
            stage=args.stage,
            direction=args.direction or "down",
            theme=args.theme,
        )
    sources = [source for net in networks.values() for source in net.sources]
    common.emit(content, args.output, sources)
