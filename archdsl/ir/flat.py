"""The graph with its blocks opened: every layer once, under its full name."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from archdsl.diagnostics import Span
from archdsl.ir.graph import Block, Graph
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape

if TYPE_CHECKING:
    import networkx as nx


class Layer(NamedTuple):
    """`name` is dotted, like `layer1.0.conv1`. `inputs` name layers, or inputs of the network."""

    name: str
    op: Op
    inputs: tuple[str, ...]
    input_shapes: tuple[Shape, ...]
    shape: Shape
    params: int
    macs: int
    span: Span


class Flat(NamedTuple):
    """`layers` are in running order. `outputs` name the layers that the network returns."""

    layers: list[Layer]
    outputs: tuple[str, ...]


def flatten(graph: Graph) -> Flat:
    layers: list[Layer] = []

    def open_block(block: Block, prefix: str, inputs: tuple[str, ...]) -> tuple[str, ...]:
        made_by = dict(zip(block.inputs, inputs, strict=True))
        for node in block.nodes:
            name = prefix + node.name
            sources = tuple([made_by[tensor] for tensor in node.inputs])
            if isinstance(node.target, Block):
                results = open_block(node.target, f"{name}.", sources)
                made_by.update(zip(node.outputs, results, strict=True))
                continue
            made_by[node.outputs[0]] = name
            shapes, shape = block.shapes_of(node.inputs), block.shapes[node.outputs[0]]
            layers.append(
                Layer(name, node.target, sources, shapes, shape, node.params, node.macs, node.span)
            )
        return tuple([made_by[tensor] for tensor in block.outputs])

    return Flat(layers, open_block(graph.root, "", graph.input_names))


def to_networkx(graph: Graph) -> nx.DiGraph[str]:
    """Nodes have `op`, `options`, `inputs`, `shape`, `params` and `macs`; edges have `shape`."""
    import networkx as nx

    layers, outputs = flatten(graph)
    result: nx.DiGraph[str] = nx.DiGraph()
    result.graph.update(name=graph.name, inputs=graph.input_names, outputs=outputs)
    for name, shape in zip(graph.input_names, graph.input_shapes, strict=True):
        result.add_node(name, op="input", options={}, inputs=(), shape=shape, params=0, macs=0)
    for layer in layers:
        result.add_node(
            layer.name,
            op=layer.op.name,
            options=layer.op.values,
            inputs=layer.inputs,
            shape=layer.shape,
            params=layer.params,
            macs=layer.macs,
        )
        for source, shape in zip(layer.inputs, layer.input_shapes, strict=True):
            result.add_edge(source, layer.name, shape=shape)
    return result
