"""Puts a border wherever a tensor passes between plain's layout and the engine's.

So every call that was left as it was, and the caller, get the very strides that plain gives them,
and gradients in plain's layout.
"""

from __future__ import annotations

from dataclasses import replace

from archdsl.capture import Value
from archdsl.engine.graph import Graph, Node, Target, TorchCall, like
from archdsl.engine.kernels import choice
from archdsl.engine.kernels.maps import strides_in
from archdsl.engine.operations.borders import Rearrange, layout_of
from archdsl.engine.passes.regions import is_map

_READ_ONLY_THE_TYPE = ("new_empty", "new_full", "new_ones", "new_zeros")


def insert_borders(graph: Graph, target: Target) -> Graph:
    nodes: list[Node] = []
    made_inside: set[Value] = set()
    entered: dict[Value, Value] = {}
    left: dict[Value, Value] = {}

    def border(value: Value, operation: Rearrange) -> Value:
        nodes.append(Node(operation, (value,), (like(value),)))
        return nodes[-1].output

    def plain(value: Value) -> Value:
        if value in made_inside and value not in left:
            left[value] = border(value, Rearrange(value.strides, target.layout))
        return left.get(value, value)

    def inside(value: Value) -> Value:
        if value not in made_inside and value not in entered:
            back = layout_of(value.strides, value.shape)
            strides = strides_in(target.layout, value.shape)
            entered[value] = border(plain(value), Rearrange(strides, back))
        return entered.get(value, value)

    for node in graph.nodes:
        operation, maps = node.operation, node.operation.maps
        if isinstance(operation, TorchCall):
            if operation.name in _READ_ONLY_THE_TYPE and node.x in made_inside:
                nodes.append(node)
                continue
            if node.rewritable and not made_inside.isdisjoint(node.inputs):
                proved = choice.works_in_layout(node, target)
                maps = tuple([i for i, v in enumerate(node.inputs) if proved and v and is_map(v)])
        inputs = [v and (inside if i in maps else plain)(v) for i, v in enumerate(node.inputs)]
        nodes.append(replace(node, inputs=tuple(inputs), rewritable=bool(maps)))
        for value in node.outputs:
            if maps and (isinstance(operation, TorchCall) or is_map(value)):
                made_inside.add(value)
            if value in graph.outputs:
                # From here on it is the caller's tensor that is read, so gradients reach that.
                plain(value)
                made_inside.discard(value)
    return graph.having(nodes, list(map(plain, graph.outputs)))
