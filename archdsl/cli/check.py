"""`archdsl check`."""

from __future__ import annotations

import argparse

from archdsl.cli import common
from archdsl.diagnostics import ArchError
from archdsl.ir.shapes import show

EXAMPLES = """\
archdsl check my.arch
archdsl check specs/*.arch
archdsl check densenet121 --set input=3x28x28
archdsl check my.arch --format json
"""


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_spec(parser, nargs="+")
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    results = []
    for spec in args.spec:
        try:
            network = common.load(spec, args.settings, warn=False)
            diagnostics = network.warnings
        except ArchError as error:
            network, diagnostics = None, error.diagnostics
        results.append(
            {
                "spec": spec,
                "ok": network is not None,
                "params": network and network.params,
                "macs": network and network.macs,
                "diagnostics": [diagnostic.as_json() for diagnostic in diagnostics],
            }
        )
        if args.format == "text":
            common.show(diagnostics)
        if args.format == "text" and network:
            outputs = ", ".join(map(show, network.ir.output_shapes))
            print(
                f"{spec}: ok, {show(network.input_shape)} -> {outputs}, "
                f"{network.params:,} parameters, {network.macs:,} MACs"
            )
    if args.format == "json":
        import json

        print(json.dumps(results, indent=2))
    return 0 if all(result["ok"] for result in results) else 1
