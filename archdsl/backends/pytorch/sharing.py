"""Makes the uses of shared weights one module, or one parameter where their layers differ."""

from __future__ import annotations

from archdsl.backends.pytorch.builders import is_sequence, is_submodule
from archdsl.backends.pytorch.names import MODULE_ATTRIBUTES, Names
from archdsl.ir.graph import Block, Node, Weights
from archdsl.ir.op import Op


def ties(root: Block) -> list[str]:
    """The assignments that end the network's `__init__`."""
    firsts: dict[Weights, tuple[str, Node]] = {}
    lines: list[str] = []

    def visit(block: Block, path: str) -> None:
        def texts(node: Node) -> tuple[bool, bool]:
            if not isinstance(op := node.target, Op):
                return True, False
            shapes = block.shapes_of(node.inputs)
            return bool(op.module(*shapes)), bool(op.function(*shapes))

        names, in_line = Names(MODULE_ATTRIBUTES), is_sequence(block, lambda node: texts(node)[0])
        for index, node in enumerate(block.nodes):
            if not (in_line or is_submodule(node, *texts(node))):
                continue
            numbered = in_line and block.kind == "stage"
            place = f"{path}[{index}]" if numbered else f"{path}.{names.take(node.name)}"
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
