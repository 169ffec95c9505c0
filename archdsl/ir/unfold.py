"""A block with some of the blocks inside it opened. Each layer is in exactly one of its nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from archdsl.ir.allocation import new
from archdsl.ir.graph import Block, Node, Weights, at_home, shared_in
from archdsl.ir.shapes import Shape, Stride, over, times


class Unfolded(NamedTuple):
    """Like a block, but its nodes have dotted names, and each knows the node it was `within`.

    Shared weights count in the first node that uses them, so
    the nodes' `params` add up to the block's.
    """

    nodes: list[Node]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    shapes: list[Shape]
    strides: list[Stride]


def unfold(
    root: Block | Unfolded, opens: Callable[[Node, Block], bool], keep_empty: bool = False
) -> Unfolded:
    """Opens the blocks for which `opens` holds; those without layers too, unless `keep_empty`."""
    nodes: list[Node] = []
    shapes, strides = list(root.shapes), list(root.strides)
    counted: set[Weights] = set()

    def visit(block: Block | Unfolded, outer: Node | None, inputs: tuple[int, ...]) -> list[int]:
        number = dict(zip(block.inputs, inputs, strict=True))
        base = over(strides[inputs[0]], block.strides[block.inputs[0]])
        for node in block.nodes:
            name, target, _, outputs, params, macs, span, role, weights, within, mark = node
            if outer:
                name, within = f"{outer.name}.{name}", outer
                if weights:
                    weights = at_home(weights, outer)
                elif outer.weights:
                    weights = outer.weights.part(node.name)
            sources = tuple([number[tensor] for tensor in node.inputs])
            results = tuple(range(len(shapes), len(shapes) + len(outputs)))
            fields = (
                name,
                target,
                sources,
                results,
                params,
                macs,
                span,
                role,
                weights,
                within,
                mark,
            )
            placed = new(Node, fields)
            shapes.extend([block.shapes[tensor] for tensor in outputs])
            strides.extend([times(base, block.strides[tensor]) for tensor in outputs])
            if isinstance(target, Block) and (
                opens(placed, target) if target.layers else not keep_empty
            ):
                number.update(zip(outputs, visit(target, placed, sources), strict=True))
                continue
            if weights or (isinstance(target, Block) and target.shared):
                shared = {at_home(w, within): n for w, n in shared_in(placed).items()}
                again = sum([count for used, count in shared.items() if used in counted])
                placed = placed._replace(params=max(params - again, 0))
                counted.update(shared)
            nodes.append(placed)
            number.update(zip(outputs, results, strict=True))
        return [number[tensor] for tensor in block.outputs]

    return Unfolded(nodes, root.inputs, tuple(visit(root, None, root.inputs)), shapes, strides)


def open_all(node: Node, block: Block) -> bool:
    return True


def open_none(node: Node, block: Block) -> bool:
    return False
