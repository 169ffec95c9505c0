"""Leaves out whatever reaches no output. Names and tensor numbers stay as they were."""

from __future__ import annotations

from archdsl.ir.graph import Block, Node


def prune(root: Block, outputs: tuple[int, ...], keep_inputs: bool = True) -> Block:
    """The root with these tensors as its outputs."""
    return _Pruner().block(root, outputs, keep_inputs)


class _Pruner:
    def __init__(self) -> None:
        self._done: dict[tuple[Block, tuple[int, ...]], Block] = {}

    def block(self, block: Block, outputs: tuple[int, ...], keep_inputs: bool = False) -> Block:
        live = set(outputs)
        nodes = []
        changed = outputs != block.outputs
        for node in reversed(block.nodes):
            if live.isdisjoint(node.outputs):
                changed = True
                continue
            kept = self._node(node, node.target, live) if isinstance(node.target, Block) else node
            changed |= kept is not node
            live.update(kept.inputs)
            nodes.append(kept)
        inputs = tuple([tensor for tensor in block.inputs if keep_inputs or tensor in live])
        if not changed and inputs == block.inputs:
            return block
        labels = {label: tensor for label, tensor in block.labels.items() if tensor in live}
        return Block(
            block.kind,
            block.name,
            block.arguments,
            tuple(reversed(nodes)),
            inputs,
            outputs,
            block.shapes,
            block.strides,
            labels,
            block.derivation,
            draft=block.draft or block,
            ports=block.ports,
        )

    def _node(self, node: Node, draft: Block, live: set[int]) -> Node:
        ports = zip(draft.outputs, node.outputs, strict=True)
        wanted = {inner: outer for inner, outer in ports if outer in live}
        if node.weights:  # Every use of a shared block keeps the same layers.
            wanted = dict(zip(draft.outputs[: draft.results], node.outputs, strict=False))
        key = (draft, tuple(wanted))
        if key not in self._done:
            self._done[key] = self.block(*key)
        block = self._done[key]
        if block is draft:
            return node
        fed = dict(zip(draft.inputs, node.inputs, strict=True))
        inputs = tuple([fed[tensor] for tensor in block.inputs])
        outputs = tuple(wanted.values())
        return Node(node.name, block, inputs, outputs, block.params, block.macs, *node[6:])
