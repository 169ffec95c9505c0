"""The definitions from `library`, and the imports, that a generated file needs.

The helpers are read as text, because importing them would import torch. They are formatted
code, so a definition is simply what runs from one unindented line to the next.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

_FOLDER = Path(__file__).parent / "library"
_STRINGS_AND_COMMENTS = re.compile(r'"""[\s\S]*?"""|"(?:[^"\\\n]|\\.)*"|#.*')
_GLOBAL_NAME = re.compile(r"(?<![.\w])[^\W\d]\w*\b(?!=[^=])")
_DEFINITION = re.compile(r"^(?:@.*\n)?(?:def|class) (\w+).*\n(?:\n*[ )].*\n)*", re.MULTILINE)
_IMPORTS = (
    {
        "math": "import math",
        "OrderedDict": "from collections import OrderedDict",
        "Fraction": "from fractions import Fraction",
        "Any": "from typing import Any",
    },
    {"torch": "import torch", "F": "import torch.nn.functional as F", "nn": "from torch import nn"},
)


class Needed(NamedTuple):
    imports: str
    definitions: list[str]


@cache
def _definitions() -> dict[str, str]:
    texts = [path.read_text("utf-8") for path in sorted(_FOLDER.glob("[a-z]*.py"))]
    matches = [match for text in texts for match in _DEFINITION.finditer(text)]
    return {match[1]: match[0].rstrip() for match in matches}


@cache
def names() -> frozenset[str]:
    """Every global that a generated file might hold besides its classes."""
    return frozenset(_definitions()).union(*_IMPORTS)


@cache
def _needs(name: str) -> frozenset[str]:
    return frozenset(_GLOBAL_NAME.findall(_STRINGS_AND_COMMENTS.sub('""', _definitions()[name])))


def reached_from(functions: Iterable[str]) -> set[str]:
    """The globals that it takes to call these, which may be dotted."""
    definitions, used = _definitions(), set[str]()
    pending = {function.partition(".")[0] for function in functions}
    while pending:
        used.add(name := pending.pop())
        if name in definitions:
            pending |= _needs(name) - used
    return used


def needed_by(functions: Iterable[str]) -> Needed:
    """What a file must hold to call these."""
    definitions, used = _definitions(), reached_from(functions)
    groups = [
        "\n".join([line for name, line in group.items() if name in used]) for group in _IMPORTS
    ]
    return Needed(
        "\n\n".join(filter(None, groups)), [definitions[n] for n in definitions if n in used]
    )
