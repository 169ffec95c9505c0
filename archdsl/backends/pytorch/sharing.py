"""Makes the uses of shared weights one module, or one parameter where their layers differ."""

from __future__ import annotations

from archdsl.backends.pytorch.steps import attributes, is_sequence
from archdsl.ir.graph import Block, Node, Weights
from archdsl.ir.op import Op


def ties(root: Block) -> list[str]:
    """The assignments that end the network's `__init__`."""
    firsts: dict[Weights, tuple[str, Node]] = {}
    lines: list[str] = []

    def visit(block: Block, path: str) -> None:
        names = attributes(block)
        numbered = block.kind == "stage" and is_sequence(block)
        for index, node in enumerate(block.nodes):
            if node.name not in names:
                continue
            place = f"{path}[{index}]" if numbered else f"{path}.{names[node.name]}"
            target = node.target
            if node.weights not in firsts:
                if node.weights:
                    firsts[node.weights] = place, node
                if isinstance(target, Block) and target.shared:
                    visit(target, place)
                continue
            home, first = firsts[node.weights]
            if isinstance(target, Op) and target != first.target:
                weights = target.weights(*block.shapes_of(node.inputs))
                lines.extend(f"{place}.{name} = {home}.{name}" for name in weights)
            else:
                lines.append(f"{place} = {home}")

    if root.shared:
        visit(root, "self")
    return lines
