"""Warnings about a graph that is legal but almost surely not what was meant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from archdsl.diagnostics import Diagnostic, Note, Span
from archdsl.ir.graph import Block, Graph, Node, distinct_blocks
from archdsl.ir.op import Op
from archdsl.ir.ops.norms import BatchNorm
from archdsl.ir.ops.weighted import Linear
from archdsl.ir.shapes import show


def graph_warnings(graph: Graph, draft: Block) -> list[Diagnostic]:
    """`draft` is the root before what reaches no output was left out. One warning to a place."""
    found = [*_dead_ends(graph.root, draft)]
    for block in distinct_blocks(graph.root):
        found += [*_repeats(block), *_pointless_norms(block)]
    return list({warning.span: warning for warning in reversed(found)}.values())[::-1]


def _warning(message: str, span: Span, hint: str, *notes: Note) -> Diagnostic:
    return Diagnostic(message, span, hint, notes, severity="warning")


def _dead_ends(root: Block, draft: Block) -> Iterator[Diagnostic]:
    """Results that nothing reads, in blocks that are used whole."""
    seen: set[Block] = set()
    pending = [(root, draft)]
    while pending:
        kept, whole = pending.pop()
        if kept is whole or kept in seen:
            continue
        seen.add(kept)
        alive = {node.name: node for node in kept.nodes}
        read = {tensor for node in whole.nodes for tensor in node.inputs}
        for node in whole.nodes:
            survivor = alive.get(node.name)
            if survivor is None and read.isdisjoint(node.outputs):
                is_layer = not isinstance(node.target, Block) or node.target.layers
                if is_layer:
                    what = f"`{node.name}`" if node.role == "label" else "this result"
                    hint = "it is left out of the module; use it, name it in `output`, or remove it"
                    yield _warning(f"{what} reaches no output", node.span, hint)
            elif survivor and isinstance(survivor.target, Block) and isinstance(node.target, Block):
                # Where only inner labels are used, the rest is left out on purpose.
                pending += [(survivor.target, node.target)] * (node.outputs[0] in survivor.outputs)


def _edge_layer(node: Node, last: bool) -> Node | None:
    """The layer that ends a node, or that alone begins it."""
    while isinstance(block := node.target, Block):
        if last:
            edge = [inner for inner in block.nodes if inner.outputs == block.outputs]
        else:
            edge = [
                inner for inner in block.nodes if not set(inner.inputs).isdisjoint(block.inputs)
            ]
        if len(edge) != 1 or len(block.outputs) != 1:
            return None
        node = edge[0]
    return node


def _repeats(block: Block) -> Iterator[Diagnostic]:
    readers = Counter([*(t for node in block.nodes for t in node.inputs), *block.outputs])
    makers = {node.outputs[0]: node for node in block.nodes}
    for node in block.nodes:
        if len(node.inputs) != 1 or readers[node.inputs[0]] != 1 or node.inputs[0] not in makers:
            continue
        first, second = _edge_layer(makers[node.inputs[0]], True), _edge_layer(node, False)
        if not first or not second or not isinstance(op := second.target, Op):
            continue
        before = Note("the one before", first.span)
        if isinstance(op, Linear) and isinstance(first.target, Linear):
            hint = "together they are one linear map; put an activation between them"
            yield _warning(
                "two `linear` layers have nothing between them", second.span, hint, before
            )
        elif op.category == "activation" and op == first.target:
            message = f"`{op.name}` comes twice with nothing between"
            yield _warning(message, second.span, "remove one, or add the missing layer", before)


def _pointless_norms(block: Block) -> Iterator[Diagnostic]:
    for node in block.nodes:
        if isinstance(node.target, BatchNorm) and block.shapes[node.inputs[0]][1:] == (1, 1):
            yield _warning(
                f"batch norm on a {show(block.shapes[node.inputs[0]])} map sees one value a sample",
                node.span,
                "it cannot train on a batch of one; use a larger input or fewer strides, "
                "or `flatten` first if you mean it",
            )
