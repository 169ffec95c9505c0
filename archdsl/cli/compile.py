"""`archdsl compile`."""

from __future__ import annotations

import argparse
from pathlib import Path

from archdsl.cli import common
from archdsl.diagnostics import Source

EXAMPLES = """\
archdsl compile pyramidnet_a270 --to torch -o net.py
archdsl compile resnet50 --set classes=10 --plain
archdsl compile resnet50 --to onnx --weights model.safetensors -o net.onnx
archdsl compile my.arch --to json
"""
_BY_SUFFIX = {".onnx": "onnx", ".json": "json"}


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_spec(parser)
    common.add_output(parser)
    parser.add_argument(
        "--to",
        choices=("torch", "onnx", "json"),
        help="what to write (default: by the output's suffix, or else torch)",
    )
    parser.add_argument("--plain", action="store_true", help="torch: the textbook form, untuned")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="onnx: a checkpoint to embed")


def run(args: argparse.Namespace) -> None:
    target = args.to or _BY_SUFFIX.get(Path(args.output or "").suffix.lower(), "torch")
    if args.weights and target != "onnx":
        raise common.UsageError("--weights goes with --to onnx")
    network = common.load(args.spec, args.settings)
    read = list(network.sources)
    content: str | bytes
    if target == "onnx":
        from archdsl.runtime.onnx_export import export_onnx

        content = export_onnx(network, args.weights)
        read += [Source("weights", "", str(args.weights))] if args.weights else []
    else:
        content = network.source(args.plain) if target == "torch" else network.to_json()
    common.emit(content, args.output, read)
