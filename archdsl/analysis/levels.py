"""The levels at which tables show a network, and a few words for each of its parts."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from archdsl.diagnostics import ArchError, listed
from archdsl.ir.graph import Block, Node, distinct_blocks
from archdsl.ir.op import Op
from archdsl.ir.unfold import Unfolded, open_all, unfold

LEVELS = ("stage", "block", "layer")
_LONGEST_CHAIN = 28


def at_level(root: Block, level: str) -> Unfolded:
    """By `stage`, only what holds stages is opened; by `block`, the stages too; by `layer`, all."""
    if level not in LEVELS:
        raise ArchError(f"there is no level `{level}`", f"the levels are {listed(LEVELS)}")
    if level == "layer":
        return unfold(root, open_all)
    staged: set[Op | Block] = set()
    for block in distinct_blocks(root):
        if block.kind == "stage" or any(
            isinstance(node.target, Block) and node.target in staged for node in block.nodes
        ):
            staged.add(block)
    return unfold(root, lambda _, b: b in staged and (level == "block" or b.kind != "stage"))


def describe(target: Op | Block) -> str:
    """A few words: `3×3 conv, 64`, `4 × bottleneck`, `basic(width 64)`, `bn → relu`."""
    if isinstance(target, Op):
        return target.caption()
    if target.kind in ("stage", "group"):
        return describe_run(target.nodes)
    # A block's first argument is its size, by custom; the many switches after it would be noise.
    given = [
        f"{name} {spell(value)}"
        for place, (name, value) in enumerate(target.arguments.items())
        if (value != 1 if name == "stride" else place == 0 or name == "width")
    ]
    return f"{target.name}({', '.join(given)})" if given else target.name


def describe_run(nodes: Sequence[Node]) -> str:
    """Nodes in running order, as a count of one kind or as a chain that is cut to length."""
    names = [_kind_of(node.target) for node in nodes if _has_layers(node)]
    if len(set(names)) == 1 and (len(names) > 1 or nodes[0].role == "unit"):
        return f"{len(names)} × " + (f"({names[0]})" if " " in names[0] else names[0])
    if len(names) <= 2 or len(" → ".join(names)) <= _LONGEST_CHAIN:
        return " → ".join(names) or "identity"
    return f"{names[0]} → … → {names[-1]}"


def _has_layers(node: Node) -> bool:
    return isinstance(node.target, Op) or node.target.layers > 0


def _kind_of(target: Op | Block) -> str:
    if isinstance(target, Block) and target.kind in ("stage", "group"):
        return describe_run(target.nodes)
    return target.name


def spell(value: object) -> str:
    """An argument or option, much as a spec writes it."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, float) or (isinstance(value, Fraction) and abs(value) < 1e300):
        return f"{float(value):g}"
    return str(value).lower()
