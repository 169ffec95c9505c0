"""Holds a written spec to the nodes that it came from, and finds each step's layer in it."""

from __future__ import annotations

from collections.abc import Hashable
from math import isclose

from archdsl.analysis.sameness import RATE_TOLERANCE
from archdsl.importer.listing import Step
from archdsl.importer.structure.forms import Node, Wire
from archdsl.importer.structure.tidy import Net
from archdsl.ir.flat import Layer, flatten
from archdsl.ir.graph import Graph
from archdsl.ir.ops.opaque import Opaque


class Mismatch(Exception):
    """The spec is not the listing's network."""


def pair(net: Net, graph: Graph) -> dict[Step, Layer]:
    """Walks both back from the outputs. Nodes and layers, and their weights, must pair off."""
    flat, idle, layers = flatten(graph), dict[str, str](), dict[str, Layer]()
    for layer in flat.layers:
        if layer.op.is_idle():
            idle[layer.name] = idle.get(layer.inputs[0], layer.inputs[0])
        else:
            layers[layer.name] = layer
    if [wire.shape for wire in net.inputs] != [*graph.input_shapes]:
        raise Mismatch("the inputs differ")
    if len(flat.outputs) != len(net.outputs):
        raise Mismatch("the outputs differ")
    makers = {node.output: node for node in net.nodes}
    names = dict(zip(net.inputs, graph.input_names, strict=True))
    taken, ties, found = set(names.values()), dict[Hashable, Hashable](), dict[Step, Layer]()
    waiting: list[tuple[Wire, str]] = [*zip(net.outputs.values(), flat.outputs, strict=True)]
    while waiting:
        wire, name = waiting.pop()
        name = idle.get(name, name)
        if wire in names or name in taken:
            if names.get(wire) != name:
                raise Mismatch(f"`{name}` has other readers")
            continue
        names[wire], node, layer = name, makers[wire], layers[name]
        taken.add(name)
        if not _is_alike(node, layer):
            raise Mismatch(f"`{name}` is {layer.op!r} in place of {node.op!r}")
        if node.tie or (layer.weights and node.step and node.step.weights):
            key, other = node.tie or node, layer.weights or name
            if ties.setdefault(key, other) != other or ties.setdefault(other, key) != key:
                raise Mismatch(f"`{name}` shares other weights")
        waiting += zip(node.inputs.values(), layer.inputs, strict=False)
        if node.step:
            found[node.step] = layer
    return found


def _is_alike(node: Node, layer: Layer) -> bool:
    ours, theirs = node.op, layer.op
    assert ours
    if layer.shapes != (node.output.shape,) or len(layer.inputs) != (len(node.inputs) or 1):
        return False
    if isinstance(ours, Opaque):
        return isinstance(theirs, Opaque) and (ours.params(), ours.macs()) == (
            theirs.params(),
            theirs.macs(),
        )
    if type(ours) is not type(theirs):
        return False
    a, b = ours.meaning(), theirs.meaning()
    if ours.name == "drop_path" and isclose(a["p"], b["p"], rel_tol=RATE_TOLERANCE):
        return a == b | {"p": a["p"]}
    return a == b
