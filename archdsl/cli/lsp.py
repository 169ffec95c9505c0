"""`archdsl lsp`. It speaks over standard input and output only, and opens no port."""

from __future__ import annotations

import argparse
import sys
from importlib.util import find_spec

from archdsl.diagnostics import ArchError

EXAMPLES = """\
archdsl lsp    (as the server command in an editor's settings)
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stdio", action="store_true", help="the only transport; some editors pass this flag"
    )


def run(args: argparse.Namespace) -> int:
    if find_spec("pygls") is None:
        raise ArchError(
            "the language server needs pygls, which is not installed",
            "pip install 'archdsl[lsp]'",
        )
    from archdsl.lsp.server import server

    # pygls closes its stream on exit, and standard output must stay open for the last flush.
    with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
        server.start_io(stdout=stream)
    return 0
