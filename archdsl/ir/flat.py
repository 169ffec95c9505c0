"""The graph as a list of layers, each under its full name."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from archdsl.diagnostics import Span
from archdsl.ir.graph import Graph, Weights
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape
from archdsl.ir.unfold import open_all, unfold

if TYPE_CHECKING:
    import networkx as nx


class Layer(NamedTuple):
    """`name` is dotted, like `layer1.0.conv1`.

    `inputs` name tensors. A tensor goes by the name of the network's input or of the layer that
    gives it, with `:1`, `:2`, … for a layer's further outputs.
    """

    name: str
    op: Op
    inputs: tuple[str, ...]
    input_shapes: tuple[Shape, ...]
    shapes: tuple[Shape, ...]
    params: int
    macs: int
    span: Span
    weights: Weights | None

    @property
    def shape(self) -> Shape:
        """That of its first output."""
        return self.shapes[0]


class Flat(NamedTuple):
    """`layers` are in running order. `outputs` name the tensors that the network returns."""

    layers: list[Layer]
    outputs: tuple[str, ...]


def flatten(graph: Graph) -> Flat:
    view = unfold(graph.root, open_all)
    names, layers = dict(zip(view.inputs, graph.input_names, strict=True)), []
    for name, op, inputs, outputs, params, macs, span, _, weights, *_ in view.nodes:
        assert isinstance(op, Op)
        for port, tensor in enumerate(outputs):
            names[tensor] = f"{name}:{port}" if port else name
        sources = tuple([names[tensor] for tensor in inputs])
        before, after = (tuple([view.shapes[t] for t in side]) for side in (inputs, outputs))
        layers.append(Layer(name, op, sources, before, after, params, macs, span, weights))
    return Flat(layers, tuple([names[tensor] for tensor in view.outputs]))


def to_networkx(graph: Graph) -> nx.DiGraph[str]:
    """Nodes have `op`, `options`, `inputs`, `shape`, `params` and `macs`; edges have `shape`."""
    import networkx as nx

    layers, outputs = flatten(graph)
    result: nx.DiGraph[str] = nx.DiGraph()
    result.graph.update(name=graph.name, inputs=graph.input_names, outputs=outputs)
    for name, shape in zip(graph.input_names, graph.input_shapes, strict=True):
        result.add_node(
            name, op="input", options={}, inputs=(), shape=tuple(shape), params=0, macs=0
        )
    for layer in layers:
        result.add_node(
            layer.name,
            op=layer.op.name,
            options=layer.op.values,
            inputs=layer.inputs,
            shape=tuple(layer.shape),
            params=layer.params,
            macs=layer.macs,
        )
        for source, shape in zip(layer.inputs, layer.input_shapes, strict=True):
            result.add_edge(source.partition(":")[0], layer.name, shape=tuple(shape))
    return result
