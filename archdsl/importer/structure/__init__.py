"""From a listing to a spec that reads as if written by hand."""

from __future__ import annotations

from typing import NamedTuple

from archdsl import files
from archdsl.api import Network, parse
from archdsl.importer.listing import Listing, Step
from archdsl.importer.structure.externs import declare_externs
from archdsl.importer.structure.pairing import pair
from archdsl.importer.structure.tidy import tidy
from archdsl.importer.structure.vocabulary import Namer, spelled, spelled_input
from archdsl.ir.flat import Layer
from archdsl.syntax.format import format_source


class Structured(NamedTuple):
    """`layers` has the network's layer for each step, in the listing's order.

    Only steps that change nothing, and sums that joined a longer one, have none. The layer of an
    `Opaque` step is an `Extern`, whose `name` is the one to supply a class under.
    """

    text: str
    network: Network
    layers: dict[Step, Layer]

    def prefix(self, step: Step) -> str:
        """The path of the step's module in the built network, without a closing dot."""
        layer = self.layers[step]
        return layer.weights.name if layer.weights else layer.name


def structure(listing: Listing) -> Structured:
    """Raises Inexpressible for an opaque step or a sharing of weights that no spec can state."""
    net, names = tidy(listing), Namer()
    lines = [*declare_externs(net.nodes, names), f"network {names.take(listing.name)} {{"]
    labels, ties = {net.inputs[0]: "input"}, dict[object, str]()
    lines.append(f"input {spelled_input(net.inputs[0].shape)}")
    for wire in net.inputs[1:]:
        labels[wire] = names.take(wire.name)
        lines.append(f"input {labels[wire]}: {spelled_input(wire.shape)}")
    for node in net.nodes:
        others = {port: labels[wire] for port, wire in node.inputs.items()}
        start, callee = others.pop("", "input"), node.callee
        options = {name: spelled(value) for name, value in node.options.items()}
        given = [text if n.isdigit() else f"{n} = {text}" for n, text in (others | options).items()]
        text = callee.name + f"({', '.join(given)})" * bool(given)
        if callee.template:
            text = callee.template.format(*others.values(), *[f"({t})" for t in options.values()])
        elif callee.op and callee.op.category == "pool" and "over" in options:
            text = f"{callee.name}({options['over']})"
        if node.tie and node.tie not in ties:
            ties[node.tie] = names.take("tied")
            lines.append(f"shared {ties[node.tie]} = {text}")
        labels[node.output] = names.take("step")
        lines.append(f"{labels[node.output]}: {start} -> {ties.get(node.tie, text)}")
    results = [names.take(name) for name in net.outputs]
    lines += [f"{a}: {labels[w]}" for a, w in zip(results, net.outputs.values(), strict=True)]
    lines += [f"output {', '.join(results)}", "}"]
    text = format_source(files.text_source("\n".join(lines), "<text>"))
    network = parse(text)
    layers = pair(net, network.ir)
    return Structured(text, network, {s: layers[s] for s in listing.steps if s in layers})
