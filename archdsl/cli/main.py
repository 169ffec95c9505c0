"""The `archdsl` command: exit status 0 if all is well, 1 for a fault, 2 for a wrong call.

A command is the module of its name, with `configure(parser)`, `run(args)` and `EXAMPLES`.
Only the one that was asked for is imported.
"""

from __future__ import annotations

import argparse
import gc
import io
import keyword
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from archdsl import __version__
from archdsl.cli.common import UsageError, show
from archdsl.diagnostics import ArchError, did_you_mean

COMMANDS = {
    "check": "check specs, and report every error and warning",
    "summary": "tabulate a network's shapes and costs",
    "compile": "write a network as PyTorch source, ONNX or JSON",
    "draw": "draw a network",
    "import": "write the spec of a PyTorch model",
    "list": "list the shipped specs",
    "diff": "show what differs between two networks",
    "sweep": "count a network over a grid of arguments",
    "fit": "find the argument that best meets a budget",
    "fmt": "format specs",
    "lsp": "serve an editor through the Language Server Protocol",
    "train": "train a network on images",
    "evaluate": "test trained runs again, and compare them",
    "predict": "classify images with a trained run",
    "plot": "plot the curves of training runs",
}
EXAMPLES = """\
archdsl summary resnet50
archdsl check my.arch --set input=1x28x28
archdsl compile pyramidnet_a270 --to torch -o net.py
archdsl draw my.arch -o net.svg
archdsl import my_model.py:Net --input 3x224x224 -o net.arch
"""


def _parser(command: str | None) -> argparse.ArgumentParser:
    def epilog(examples: str) -> str:
        return "examples:\n" + "".join(f"  {line}\n" for line in examples.splitlines())

    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="archdsl",
        description="Compile neural network architectures from .arch specs.",
        epilog=epilog(EXAMPLES),
        formatter_class=layout,
    )
    parser.add_argument("--version", action="version", version=f"archdsl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", title="commands")
    if command and command not in COMMANDS and not command.startswith("-"):
        hint = did_you_mean(command, COMMANDS) or "see `archdsl --help`"
        parser.error(f"there is no command `{command}`; {hint}")
    for name, purpose in COMMANDS.items():
        description = f"{purpose[0].upper()}{purpose[1:]}."
        sub = commands.add_parser(
            name, help=purpose, description=description, formatter_class=layout
        )
        if name == command:
            module = import_module(f"archdsl.cli.{name}{'_' * keyword.iskeyword(name)}")
            module.configure(sub)
            sub.epilog = epilog(module.EXAMPLES)
            sub.set_defaults(run=module.run, parser=sub)
    return parser


def main(argv: Sequence[str]) -> int:
    try:
        args = _parser(argv[0] if argv else None).parse_args(argv)
        try:
            return int(args.run(args) or 0)
        except UsageError as error:
            args.parser.error(str(error))
    except SystemExit as stop:
        return int(stop.code or 0)
    except ArchError as error:
        show(error.diagnostics)
    except KeyboardInterrupt:
        return 130
    return 1


def run() -> None:
    """The entry point of the process."""
    gc.set_threshold(200_000)  # Start-up makes many objects and little garbage.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except OSError as error:
        # Python flushes again on exit, and would report the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0 if isinstance(error, BrokenPipeError) else 1
        if status:
            place = f": {error.filename}" if error.filename else ""
            show(ArchError(f"{error.strerror or error}{place}").diagnostics)
    gc.freeze()  # Otherwise Python scans every object once more on its way out.
    sys.exit(status)
