"""What the commands share that take a model in Python where a spec goes. Only that loads torch."""

from __future__ import annotations

import argparse
import ast
from collections.abc import Iterable
from typing import TYPE_CHECKING

from archdsl import files
from archdsl.cli import common
from archdsl.diagnostics import Diagnostic

if TYPE_CHECKING:
    from archdsl.elaborate.program import Program
    from archdsl.importer.pipeline import ImportedNetwork

MODEL_HELP = "file.py:Name, package.module:name, timm:NAME or torchvision:NAME"
SOURCE_HELP = f"{common.SPEC_HELP}; or a model, as {MODEL_HELP}"


def add_source(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    """As `common.add_spec`."""
    parser.add_argument("spec", metavar="SPEC", nargs=nargs, help=SOURCE_HELP)
    common.add_settings(parser)
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        dest="inputs",
        action="append",
        default=[],
        metavar="SHAPE",
        help="a model's input without the batch, as in 3x224x224 or 'ids(128)', or NAME=SHAPE for "
        "a keyword argument; once for each (default: a timm or torchvision model's own)",
    )
    parser.add_argument(
        "--arg",
        dest="arguments",
        type=_argument,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument for a model's constructor, as a Python literal or text; may be repeated",
    )


def _argument(text: str) -> tuple[str, object]:
    name, value = common.setting(text)
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return name, value


def import_model(name: str, args: argparse.Namespace, proved: bool) -> ImportedNetwork:
    if not args.inputs and not name.startswith(("timm:", "torchvision:")):
        raise common.UsageError(
            f"`{name}` needs the shape of its input: add `--input 3x224x224`, "
            "or `--input 'ids(128)'` for token ids, once for each input"
        )
    from archdsl.importer.pipeline import from_source
    from archdsl.importer.sources import ModelSource

    network = from_source(ModelSource(name, args.inputs, dict(args.arguments)), proved)
    common.show([Diagnostic(remark, severity="warning") for remark in network.remarks])
    return network


def programs(specs: Iterable[str], args: argparse.Namespace) -> dict[str, Program]:
    """Each spec once, or that of a model, for which its weights are never made."""
    from archdsl.elaborate.program import link

    is_model = {spec: files.is_model(spec) for spec in specs}
    found = {spec: link(common.read_spec(spec)) for spec in is_model if not is_model[spec]}
    if (args.inputs or args.arguments) and not any(is_model.values()):
        raise common.UsageError(
            "--input and --arg are for a model in Python; a spec takes `--set input=3x64x64`"
        )
    return {spec: found.get(spec) or import_model(spec, args, False).program for spec in is_model}
