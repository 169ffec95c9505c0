"""`archdsl import`."""

from __future__ import annotations

import argparse
import os
import sys

from archdsl import files
from archdsl.cli import common, models

EXAMPLES = """\
archdsl import my_model.py:Net --input 3x224x224 -o net.arch
archdsl import my_model.py:Net --input 1x28x28 --arg num_classes=10 --arg widths=[32,64]
archdsl import my_package.models:bert --input 'ids(128)' --input 'token_type_ids=ids(128)'
archdsl import torchvision:resnet50
archdsl import timm:convnext_tiny --arg pretrained=True -o net.arch --save-weights net.safetensors
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=models.MODEL_HELP)
    models.add_options(parser)
    common.add_output(parser)
    parser.add_argument(
        "--save-weights",
        metavar="FILE",
        help="also write the model's weights under the spec's names: as safetensors, "
        "or with `torch.save` if the name ends in .pt or .pth",
    )


def run(args: argparse.Namespace) -> None:
    if not files.is_model(args.source):
        if args.source.endswith(".py"):
            raise files.python_fault(args.source)
        raise common.UsageError(f"`{args.source}` names no model: write {models.MODEL_HELP}")
    targets = [os.path.realpath(name) for name in (args.output, args.save_weights) if name]
    if len(set(targets)) < len(targets) or args.save_weights == "-":
        raise common.UsageError("the weights need a file of their own")
    network = models.import_model(args.source, args, proved=True)
    common.show(network.warnings)
    for name in (args.output, args.save_weights):
        if name not in (None, "-"):
            files.check_target(name, [source.path for source in network.sources if source.path])
    if args.save_weights:
        network.save_weights(args.save_weights)
    common.emit(network.spec, args.output, network.sources)
    if args.output not in (None, "-"):
        print(
            f"wrote {args.output}: {len(network.spec.splitlines())} lines, "
            f"{network.params:,} parameters; its outputs differ from the model's by "
            f"{network.difference:.1g}",
            file=sys.stderr,
        )
