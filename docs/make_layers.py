"""Writes docs/layers.md from the operations and the library: `python docs/make_layers.py`."""

import inspect
from pathlib import Path

from archdsl import files
from archdsl.ir.ops import OPS
from archdsl.syntax import tree
from archdsl.syntax.parser import parse_file

SECTIONS = {
    "Convolutions and linear layers": ("conv", "linear"),
    "Norms": ("norm",),
    "Activations": ("activation",),
    "Pooling": ("pool",),
    "Resizing": ("resize",),
    "Merges": ("merge",),
    "Arithmetic and free tensors": ("arithmetic",),
    "Rearranging": ("shape",),
    "Dropout": ("dropout",),
    "Attention and embeddings": ("attention", "embedding"),
    "Capsules": ("capsule",),
}
INTRODUCTION = """\
# Layers and library

`python docs/make_layers.py` writes this page from the code.

Shapes leave out the batch: a map is its channels and then one to three sides, and capsules are
count × size. A kernel, stride, padding, dilation, scale or size takes one number, or a list with
one for each side. [The language](language.md) describes `residual`, `identity` and `none`, and
[Tensors](tensors.md) the operators.
"""


def table(title: str, rows: list[tuple[str, str]]) -> str:
    lines = [f"| `{form}` | {' '.join(meaning.split())} |" for form, meaning in rows]
    return "\n".join([f"## {title}", "", "| Form | Meaning |", "|---|---|", *lines, ""])


def library_rows(path: Path) -> list[tuple[str, str]]:
    rows = []
    for item in parse_file(files.read_source(path)).items:
        text, start = item.span.source.text, item.name.span.start
        end = item.body.span.start if isinstance(item, tree.Definition) else item.value.span.start
        form = " ".join(text[start:end].split()).rstrip(" =").replace("( ", "(").replace(", )", ")")
        comment = text[: item.span.start].rpartition("\n\n")[2]
        rows.append((form, comment.replace("#", "")))
    return rows


def page() -> str:
    parts = [INTRODUCTION]
    for title, categories in SECTIONS.items():
        ops = [op for op in OPS.values() if op.category in categories]
        parts.append(table(title, [(op.signature(), inspect.getdoc(op) or "") for op in ops]))
    for path in sorted(files.LIBRARY.glob("*.arch")):
        parts.append(table(f"Library: {path.stem}", library_rows(path)))
    return "\n".join(parts)


if __name__ == "__main__":
    files.write_whole(Path(__file__).with_name("layers.md"), page())
