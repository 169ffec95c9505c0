"""Whether two graphs are one network, layer by layer, however their specs group and spell it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from math import isclose

from archdsl.analysis.layouts import View, channel_groups, moved, relative
from archdsl.ir.flat import Layer, flatten
from archdsl.ir.graph import Graph
from archdsl.ir.shapes import Shape, Vector
from archdsl.ir.wiring import Wirings

START = "init"
"""The option that says how weights start, and so nothing of the network."""
RATE_TOLERANCE = 1e-6
"""Rates of stochastic depth often come from a float32 table, and are equal to that precision."""
_FAMILIES = {"plus": "add", "product": "mul"}
_ASSOCIATIVE = ("add", "concat")


def same_layers(first: Graph, second: Graph) -> list[tuple[Layer, Layer]] | None:
    """The layers that stand for each other, or None if the networks differ.

    Neither how weights start counts, nor dropout at rate 0, nor how sums and concatenations nest,
    nor the route by which values are rearranged, nor which tensor a size is read from.
    """
    facts = [(g.input_shapes, g.output_shapes, g.root.params, g.root.macs) for g in (first, second)]
    if facts[0] != facts[1]:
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
    # The shapes tell the `kind`, and rates are compared apart.
    left_out: tuple[str, ...] = (START, "kind", "p" * (layer.op.name == "drop_path"))
    if layer.op.name == "positions" and layer.op.values["length"] in (0, layer.shape[0]):
        left_out += ("length",)  # Either way, the table has a row for each token.
    options = [value for name, value in layer.op.meaning().items() if name not in left_out]
    return _name(layer), layer.shapes, *options


def _is_plain(layer: Layer) -> bool:
    """Whether it is a merge that does not broadcast."""
    return layer.op.name == "concat" or len(set(layer.input_shapes)) == 1


def _essential(graph: Graph) -> tuple[dict[str, Layer], list[str]]:
    """The layers that do something, by name, and the outputs."""
    flat, layers, passed = flatten(graph), dict[str, Layer](), dict[str, str]()
    for layer in flat.layers:
        ports = [port for port in range(len(layer.inputs)) if port not in layer.op.size_ports]
        inputs = tuple([passed.get(layer.inputs[port], layer.inputs[port]) for port in ports])
        if layer.op.is_idle():
            passed[layer.name] = inputs[0]
        else:
            shapes = tuple([layer.input_shapes[port] for port in ports])
            layers[layer.name] = layer._replace(inputs=inputs, input_shapes=shapes)
    outputs = [passed.get(name, name) for name in flat.outputs]
    reads = Counter([*outputs, *[name for layer in layers.values() for name in layer.inputs]])
    for layer in [*layers.values()]:
        if _name(layer) in _ASSOCIATIVE and _is_plain(layer):
            terms: list[tuple[str, Shape]] = []
            for name, shape in zip(layer.inputs, layer.input_shapes, strict=True):
                inner = layers.get(name) if reads[name] == 1 else None
                if inner and _name(inner) == _name(layer) and _is_plain(inner):
                    terms += zip(layers.pop(name).inputs, inner.input_shapes, strict=True)
                else:
                    terms.append((name, shape))
            inputs, shapes = zip(*terms, strict=True)
            layers[layer.name] = layer._replace(inputs=inputs, input_shapes=shapes)
    return layers, outputs


def _result(layer: Layer, views: list[View], wirings: Wirings) -> View:
    """A softmax, and a sum or product of equal shapes, work on their values wherever these lie."""
    name, shape, kind, frame = _name(layer), layer.shape, _kind(layer), View(0)
    shapes = [*layer.input_shapes]
    if name == "softmax":
        kind, frame = (name, channel_groups(views[0], shape)), views[0]
        views, shapes = [View(frame.number)], [Shape()]
    elif name in ("add", "mul") and set(layer.input_shapes) == {shape}:
        kind, (frame, views) = name, relative(views, shape.size)
        shapes = [Shape()] * len(views)
    elif layer.op.commutes:  # One value for each channel is a gate, as a vector or as a map.
        shapes = [Vector((s.size,)) if s.size == s.channels else s for s in shapes]
    keys = [(*view.key, each.noun, *each) for view, each in zip(views, shapes, strict=True)]
    return View(
        wirings.number((kind, *(sorted(keys) if layer.op.commutes else keys))), frame.places
    )


def _numbered(graph: Graph, wirings: Wirings) -> tuple[Hashable, list[Layer]]:
    """A key for the whole, and the layers that compute, in an order that only their wiring sets."""
    layers, outputs = _essential(graph)
    views = {name: View(-1 - port) for port, name in enumerate(graph.input_names)}
    makers, steps = {name: name for name in views}, list[Layer]()
    for layer in layers.values():
        inputs = [views[name] for name in layer.inputs]
        if inputs and (view := moved(layer, inputs[0])):
            views[layer.name], makers[layer.name] = view, makers[layer.inputs[0]]
            continue
        steps.append(layer)
        views[layer.name], makers[layer.name] = _result(layer, inputs, wirings), layer.name
        for port in range(1, len(layer.shapes)):
            name = f"{layer.name}:{port}"
            views[name], makers[name] = (
                View(wirings.number((views[layer.name].number, port))),
                layer.name,
            )
    # Equal layers on equal tensors differ by what reads them.
    readers: dict[str, list[tuple[int, int]]] = {name: [] for name in views}
    for port, name in enumerate(outputs):
        readers[makers[name]].append((-1, port))
    numbers, sharers = dict[str, int](), dict[Hashable, list[int]]()
    for layer in reversed(steps):
        number = wirings.number((None, views[layer.name].number, *sorted(readers[layer.name])))
        numbers[layer.name] = number
        for port, name in enumerate(layer.inputs):
            readers[makers[name]].append((number, 0 if layer.op.commutes else port))
        has_weights = layer.weights and (not layer.inputs or layer.op.params(*layer.input_shapes))
        sharers.setdefault(layer.weights if has_weights else layer.name, []).append(number)
    ends = [views[name].key for name in outputs]
    key = *ends, *sorted(tuple(sorted(each)) for each in sharers.values())
    return key, sorted(steps, key=lambda layer: numbers[layer.name])
