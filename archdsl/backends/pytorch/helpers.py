"""Pastes helpers from `library` into generated files, each only where it is used.

The helpers are read as text, because importing them would import torch. They are formatted
code, so a definition is simply what runs from one unindented line to the next.
"""

from __future__ import annotations

import re
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

_FOLDER = Path(__file__).parent / "library"
_STRINGS_AND_COMMENTS = re.compile(r'"""[\s\S]*?"""|(?<!f)"(?:[^"\\\n]|\\.)*"|#.*')
_GLOBAL_NAME = re.compile(r"(?<![.\w])[^\W\d]\w*\b(?!=[^=])")
_DEFINITION = re.compile(
    r"^(?:#.*\n)*(?:@.*\n(?:[ )].*\n)*)*(?:(?:def|class) (\w+)|(\w+)(?=:| =)).*\n"
    r'(?:\n*[ )\]}].*\n)*(?:"""[\s\S]*?"""\n)?',
    re.MULTILINE,
)
_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)
_TORCH_IMPORTS = {
    "torch": ("", "torch"),
    "F": ("", "torch.nn.functional as F"),
    "nn": ("torch", "nn"),
}


class Pasted(NamedTuple):
    imports: str
    definitions: list[str]


class _Library(NamedTuple):
    definitions: dict[str, str]
    imports: dict[str, tuple[str, str]]
    """For each imported name, the module after `from` (if any) and the text after `import`."""


@cache
def _library() -> _Library:
    texts = {path.stem: path.read_text("utf-8") for path in sorted(_FOLDER.glob("[a-z]*.py"))}
    needs: dict[str, list[str]] = {stem: [] for stem in texts}
    imports = dict(_TORCH_IMPORTS)
    for stem, text in texts.items():
        texts[stem] = text = text.split('"""', 2)[2]
        for module, items in _IMPORT.findall(text):
            if module.startswith("archdsl."):
                needs[stem].append(module.rpartition(".")[2])
            elif module != "__future__":
                for item in filter(None, map(str.strip, items.strip("()").split(","))):
                    imports.setdefault(item.split()[-1], (module, item))
    imports.pop("Any", None)
    definitions = {"Any": "Any = object  # In annotations only; it saves importing typing."}
    for stem in TopologicalSorter(needs).static_order():
        for match in _DEFINITION.finditer(texts[stem]):
            definitions[match[1] or match[2]] = match[0].rstrip()
    return _Library(definitions, imports)


def names() -> frozenset[str]:
    """Every global that a generated file might hold besides its classes."""
    return frozenset({*_library().definitions, *_library().imports})


@cache
def _needs(name: str) -> frozenset[str]:
    return _mentioned(_library().definitions[name])


def _mentioned(text: str) -> frozenset[str]:
    return frozenset(_GLOBAL_NAME.findall(_STRINGS_AND_COMMENTS.sub('""', text)))


def needed_by(code: str) -> Pasted:
    definitions, imports = _library()
    used: set[str] = set()
    pending = set(_mentioned(code))
    while pending:
        used.add(name := pending.pop())
        if name in definitions:
            pending |= _needs(name) - used
    by_module: dict[str, list[str]] = {}
    for module, item in sorted(imports[name] for name in used & imports.keys()):
        by_module.setdefault(module, []).append(item)
    lines = [f"import {item}" for item in by_module.pop("", [])]
    lines += [f"from {module} import {', '.join(items)}" for module, items in by_module.items()]
    return Pasted("\n".join(lines), [definitions[name] for name in definitions if name in used])
