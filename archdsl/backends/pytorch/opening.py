"""Groups that get no `forward` of their own, because the class around them runs their steps."""

from __future__ import annotations

from collections.abc import Callable

from archdsl.backends.pytorch.names import MODULE_ATTRIBUTES, Names
from archdsl.ir.code import Call, Code, keyword
from archdsl.ir.graph import Block, Node


def opened(block: Block, opens: Callable[[Node, Block], bool]) -> Block:
    """The block with the nodes of some groups in their place, each `within` its group's node.

    Its own tensors keep their numbers.
    """
    if not any(isinstance(node.target, Block) and opens(node, node.target) for node in block.nodes):
        return block
    nodes, shapes = list[Node](), list(block.shapes)

    def visit(group: Block, within: Node | None, number: dict[int, int]) -> None:
        for node in group.nodes:
            inputs = tuple([number[tensor] for tensor in node.inputs])
            placed = node._replace(inputs=inputs, within=within)
            if isinstance(inner := node.target, Block) and opens(node, inner):
                inside = dict(zip(inner.inputs, inputs, strict=True))
                visit(inner, placed, inside)
                number.update(
                    zip(node.outputs, map(inside.__getitem__, inner.outputs), strict=True)
                )
                continue
            for tensor in node.outputs:
                number[tensor] = len(shapes) if within else tensor
                shapes.extend([group.shapes[tensor]] if within else [])
            nodes.append(placed._replace(outputs=tuple([number[t] for t in node.outputs])))

    number = {tensor: tensor for tensor in block.inputs}
    visit(block, None, number)
    outputs = tuple([number[tensor] for tensor in block.outputs])
    labels = {label: number[t] for label, t in block.labels.items() if t in number}
    gives = tuple([number[tensor] for tensor in block.ports.gives if tensor in number])
    parts = (tuple(nodes), block.inputs, outputs, tuple(shapes), (), labels, block.derivation)
    ports = block.ports._replace(gives=gives)
    return Block(block.kind, block.name, block.arguments, *parts, ports=ports)


def lineage(node: Node) -> list[Node]:
    """The opened groups around a node, outermost first, and then the node."""
    return [*lineage(node.within), node] if node.within else [node]


class Holder:
    """Names the submodules of a class or of an opened group, which keep their state dict keys."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._members: dict[str, tuple[str, Holder | Code]] = {}

    def add(self, node: Node, builder: Code) -> str:
        """Returns the path to the node's submodule."""
        return self._add(lineage(node), builder)

    def _add(self, nodes: list[Node], builder: Code) -> str:
        name = nodes[0].name
        if name not in self._members:
            member = Holder(Names(MODULE_ATTRIBUTES)) if nodes[1:] else builder
            self._members[name] = self._names.take(name), member
        attribute, member = self._members[name]
        if isinstance(member, Holder):
            return f"{attribute}.{member._add(nodes[1:], builder)}"
        return attribute

    def groups(self) -> dict[str, tuple[str, Code]]:
        """The attribute and the builder of each opened group, by the name of its node."""
        return {
            name: (attribute, member._builder())
            for name, (attribute, member) in self._members.items()
            if isinstance(member, Holder)
        }

    def _builder(self) -> Code:
        members = [
            keyword(attribute, member._builder() if isinstance(member, Holder) else member)
            for attribute, member in self._members.values()
        ]
        return Call("module_group", tuple(members))
