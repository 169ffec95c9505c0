"""Whether two graphs are one network, layer by layer, however their specs group and spell it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from math import isclose

from archdsl.ir.flat import Layer, flatten
from archdsl.ir.graph import Graph
from archdsl.ir.wiring import Wirings

START = "init"
"""The option that says how weights start, and so nothing of the network."""
RATE_TOLERANCE = 1e-6
"""Rates of stochastic depth often come from a float32 table, and are equal to that precision."""
_FAMILIES = {"plus": "add", "product": "mul"}
_ASSOCIATIVE = ("add", "concat")


def same_layers(first: Graph, second: Graph) -> list[tuple[Layer, Layer]] | None:
    """The layers that stand for each other, or None if the networks differ.

    Neither how weights start counts, nor dropout at rate 0, nor how sums and concatenations nest.
    """
    if (first.input_shapes, first.root.params) != (second.input_shapes, second.root.params):
        return None
    wirings = Wirings()
    (a, ours), (b, theirs) = _numbered(first, wirings), _numbered(second, wirings)
    if a != b:
        return None
    partners = {y.name: x for x, y in zip(ours, theirs, strict=True)}
    pairs = [(partners[y.name], y) for y in flatten(second).layers if y.name in partners]
    rates = [(x.op.values["p"], y.op.values["p"]) for x, y in pairs if x.op.name == "drop_path"]
    return pairs if all(isclose(p, q, rel_tol=RATE_TOLERANCE) for p, q in rates) else None


def _name(layer: Layer) -> str:
    return _FAMILIES.get(layer.op.name, layer.op.name)


def _kind(layer: Layer) -> Hashable:
    left_out = (START, "p") if layer.op.name == "drop_path" else (START,)
    options = [value for name, value in layer.op.meaning().items() if name not in left_out]
    return _name(layer), layer.shapes, *options


def _essential(graph: Graph) -> tuple[dict[str, Layer], list[str]]:
    """The layers that do something, by name, and the outputs."""
    flat, layers, passed = flatten(graph), dict[str, Layer](), dict[str, str]()
    for layer in flat.layers:
        inputs = tuple([passed.get(name, name) for name in layer.inputs])
        if layer.op.is_idle():
            passed[layer.name] = inputs[0]
        else:
            layers[layer.name] = layer._replace(inputs=() if layer.op.is_free else inputs)
    outputs = [passed.get(name, name) for name in flat.outputs]
    reads = Counter([*outputs, *[name for layer in layers.values() for name in layer.inputs]])
    for layer in [*layers.values()]:
        if _name(layer) in _ASSOCIATIVE:
            terms: list[str] = []
            for name in layer.inputs:
                joins = reads[name] == 1 and name in layers and _name(layers[name]) == _name(layer)
                terms += layers.pop(name).inputs if joins else [name]
            layers[layer.name] = layer._replace(inputs=tuple(terms))
    return layers, outputs


def _numbered(graph: Graph, wirings: Wirings) -> tuple[Hashable, list[Layer]]:
    """A key for the whole, and the layers in an order that depends only on their wiring."""
    layers, outputs = _essential(graph)
    made = {name: -1 - port for port, name in enumerate(graph.input_names)}
    for layer in layers.values():
        sources = [made[name] for name in layer.inputs]
        step = wirings.number((_kind(layer), *(sorted(sources) if layer.op.commutes else sources)))
        for port in range(len(layer.shapes)):
            made[f"{layer.name}:{port}" if port else layer.name] = wirings.number((step, port))
    # Equal layers on equal tensors differ by what reads them.
    readers: dict[str, list[tuple[int, int]]] = {name: [] for name in made}
    for port, name in enumerate(outputs):
        readers[name].append((-1, port))
    numbers, sharers = dict[str, int](), dict[Hashable, list[int]]()
    for layer in reversed(layers.values()):
        number = wirings.number((None, made[layer.name], *sorted(readers[layer.name])))
        numbers[layer.name] = number
        for port, name in enumerate(layer.inputs):
            readers[name].append((number, 0 if layer.op.commutes else port))
        has_weights = layer.weights and layer.op.params(*layer.input_shapes)
        sharers.setdefault(layer.weights if has_weights else layer.name, []).append(number)
    key = *[made[name] for name in outputs], *sorted(tuple(sorted(s)) for s in sharers.values())
    return key, sorted(layers.values(), key=lambda layer: numbers[layer.name])
