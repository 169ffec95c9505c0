"""Groups that get no `forward` of their own, because the class around them runs their steps."""

from __future__ import annotations

from collections.abc import Callable

from archdsl.backends.pytorch.names import MODULE_ATTRIBUTES, Names
from archdsl.backends.pytorch.printing import ENTRY
from archdsl.backends.pytorch.streams import has_units, listed_outputs
from archdsl.ir.code import Call, Code, Constant, Text, call, keyword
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
    gives = outputs[: listed_outputs(block)]
    parts = (tuple(nodes), block.inputs, outputs, tuple(shapes), (), labels, block.derivation)
    ports = block.ports._replace(gives=gives)
    return Block(
        block.kind, block.name, block.arguments, *parts, (), None, block.draft or block, ports
    )


def lineage(node: Node) -> list[Node]:
    """The opened groups around a node, outermost first, and then the node."""
    return [*lineage(node.within), node] if node.within else [node]


class Holder:
    """Names the submodules of a class or of an opened group, which keep their state dict keys."""

    def __init__(self, names: Names | None) -> None:
        """Without `names`, it holds the units of a list or a stage, under their numbers."""
        self._names = names
        self._members: dict[str, tuple[str, Holder | Code]] = {}

    def add(self, nodes: list[Node], builder: Code) -> None:
        """`nodes` is the `lineage` of the one that the code builds."""
        node, *inner = nodes
        if node.name not in self._members:
            member: Holder | Code = builder
            if inner and isinstance(node.target, Block):
                member = Holder(None if has_units(node.target) else Names(MODULE_ATTRIBUTES))
            attribute = self._names.take(node.name) if self._names else node.name
            self._members[node.name] = attribute, member
        if isinstance(member := self._members[node.name][1], Holder):
            member.add(inner, builder)

    def path(self, nodes: list[Node]) -> str:
        """What follows the holder to reach a node's submodule, once all have been added."""
        attribute, member = self._members[nodes[0].name]
        step = f"[{attribute}]" if self._is_list else f'["{attribute}"]'
        step = f".{attribute}" if self._names else step
        return step + (member.path(nodes[1:]) if isinstance(member, Holder) else "")

    @property
    def _is_list(self) -> bool:
        return all(name == str(place) for place, name in enumerate(self._members))

    def groups(self) -> dict[str, tuple[str, Code]]:
        """The attribute and the builder of each opened group, by the name of its node."""
        return {
            name: (attribute, member._builder())
            for name, (attribute, member) in self._members.items()
            if isinstance(member, Holder)
        }

    def _builder(self) -> Code:
        built = {
            attribute: member._builder() if isinstance(member, Holder) else member
            for attribute, member in self._members.values()
        }
        if self._names:
            return Call("module_group", tuple([keyword(*pair) for pair in built.items()]))
        if self._is_list:
            return call("nn.ModuleList", Call("[", tuple(built.values())))
        entries = [Text(ENTRY, (Constant("", name), code)) for name, code in built.items()]
        return call("nn.ModuleDict", Call("{", tuple(entries)))
