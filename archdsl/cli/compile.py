"""`archdsl compile`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from archdsl.cli import common
from archdsl.cli.runs import as_sources

if TYPE_CHECKING:
    from archdsl.training.run import Run

EXAMPLES = """\
archdsl compile pyramidnet_a270 --to torch -o net.py
archdsl compile resnet50 --set classes=10 --plain
archdsl compile resnet50 --to onnx --weights model.safetensors -o net.onnx
archdsl compile runs/mine -o mine.onnx
archdsl compile my.arch --layers my_layers.py -o net.py
archdsl compile my.arch --to json
"""
_BY_SUFFIX = {".onnx": "onnx", ".json": "json"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help=f"{common.SPEC_HELP}; or a run's folder")
    common.add_settings(parser)
    common.add_output(parser)
    common.add_layers(parser)
    parser.add_argument(
        "--to",
        choices=("torch", "onnx", "json"),
        help="what to write (default: by the output's suffix, or else torch)",
    )
    parser.add_argument("--plain", action="store_true", help="torch: the textbook form, untuned")
    parser.add_argument(
        "--weights", metavar="SOURCE", help="onnx: a checkpoint, run or Hugging Face name to embed"
    )
    parser.add_argument(
        "--dynamic-size", action="store_true", help="onnx: take any image size or count of tokens"
    )


def run(args: argparse.Namespace) -> None:
    target = args.to or _BY_SUFFIX.get(Path(args.output or "").suffix.lower(), "torch")
    if (args.weights or args.dynamic_size) and target != "onnx":
        option = "--weights" if args.weights else "--dynamic-size"
        raise common.UsageError(f"{option} goes with --to onnx")
    stored = _run_at(args.spec)
    if stored and (args.weights or args.settings):
        raise common.UsageError("a run has its own weights and arguments; name its spec instead")
    network = stored.network if stored else common.load(args.spec, args.settings)
    network = network.with_layers(args.layers if target != "json" else None)
    if stored:
        stored.network = network
    read = [*network.sources, *as_sources(stored.files if stored else ())]
    read += as_sources([args.layers] if args.layers else ())
    content: str | bytes
    if target != "onnx":
        content = network.source(args.plain) if target == "torch" else network.to_json()
    elif stored:
        from archdsl.training.export import run_to_onnx

        content = run_to_onnx(stored, args.dynamic_size)
    elif args.weights:
        from archdsl.training.export import spec_to_onnx

        content = spec_to_onnx(
            network, args.weights, lambda line: print(line, file=sys.stderr), args.dynamic_size
        )
        read += as_sources(_files_of(args.weights))
    else:
        from archdsl.onnx_export import export_onnx

        content = export_onnx(network, dynamic_size=args.dynamic_size)
    common.emit(content, args.output, read)


def _run_at(name: str) -> Run | None:
    if not os.path.isdir(name):
        return None
    from archdsl.training.run import Run, is_run

    return Run(name) if is_run(Path(name)) else None


def _files_of(weights: str) -> list[Path]:
    """The files that may hold these weights."""
    if stored := _run_at(weights):
        return stored.files
    places = [Path(weights), Path(weights.rpartition("#")[0] or weights)]
    inside = [path for place in places for path in place.glob("*") if path.suffix != ".onnx"]
    return [*places, *inside]
