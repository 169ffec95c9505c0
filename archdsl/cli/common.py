"""What the commands share: reading a spec with its settings, and writing results and messages."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

from archdsl import files
from archdsl.diagnostics import Diagnostic, Source

if TYPE_CHECKING:
    from archdsl.api import Network
    from archdsl.elaborate.program import Program

SPEC_HELP = "a path, the name of a shipped spec, or - for standard input"


class UsageError(Exception):
    """The call itself is wrong. It ends the command with status 2."""


def setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip() or not value.strip():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, as in alpha=84, but got `{text}`")
    return name.strip(), value


def add_spec(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    """Adds SPEC as `args.spec`, and `--set` as `args.settings`."""
    parser.add_argument("spec", metavar="SPEC", nargs=nargs, help=SPEC_HELP)
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="settings",
        type=setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="give an argument of the network a value; may be repeated",
    )


def add_layers(parser: argparse.ArgumentParser) -> None:
    """Adds `--layers` as `args.layers`, for `Network.with_layers`."""
    parser.add_argument(
        "--layers",
        metavar="FILE",
        help="a Python file with the classes of the spec's extern layers",
    )


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")


def read_spec(spec: str) -> Source:
    if spec == "-":
        return files.read_stream(sys.stdin.buffer, "<stdin>")
    return files.read_source(files.find_spec(spec))


def load(spec: str, settings: Iterable[tuple[str, str]] = (), warn: bool = True) -> Network:
    from archdsl.elaborate.program import link

    return check(link(read_spec(spec)), settings, warn)


def check(program: Program, settings: Iterable[tuple[str, str]], warn: bool = True) -> Network:
    from archdsl.api import Network

    network = Network.of(program, dict(settings))
    if warn:
        show(network.warnings)
    return network


def emit(content: str | bytes, output: str | None, sources: Iterable[Source] = ()) -> None:
    """Writes a result to standard output, or whole to a file that is none of the sources."""
    if output is not None and output != "-":
        library = files.LIBRARY.glob("*.arch")
        files.write_whole(output, content, [*(s.path for s in sources if s.path), *library])
    elif isinstance(content, str):
        sys.stdout.write(content)
    elif sys.stdout.isatty():
        raise UsageError("this result is binary; name a file for it with -o")
    else:
        sys.stdout.buffer.write(content)


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(diagnostics: Sequence[Diagnostic]) -> None:
    if diagnostics:
        colour = wants_colour(sys.stderr)
        print("\n\n".join(d.render(colour) for d in diagnostics), file=sys.stderr)
