"""The whole text of a spec: externs, blocks, and the network."""

from __future__ import annotations

from enum import IntEnum

from torch import nn

from archdsl.capture import Scope
from archdsl.importer.structure.blocks import Blocks
from archdsl.importer.structure.bodies import write_body
from archdsl.importer.structure.externs import declare_externs
from archdsl.importer.structure.forms import IDENTITY, OUTPUT, Node, Wire, lineage, walk
from archdsl.importer.structure.idioms import with_library_blocks
from archdsl.importer.structure.loops import with_loops
from archdsl.importer.structure.nesting import nest
from archdsl.importer.structure.shortcuts import use_library_shortcuts
from archdsl.importer.structure.stages import fold
from archdsl.importer.structure.statements import statements
from archdsl.importer.structure.templates import Choice, Column, overlay, slots
from archdsl.importer.structure.tidy import Net, mark_classes
from archdsl.importer.structure.vocabulary import Namer, settle_defaults, spelled, spelled_input
from archdsl.ir.shapes import Shape


class Style(IntEnum):
    """Each uses less of the language than the one before."""

    FULL = 0
    BLOCKS = 1
    """No stages, residuals, choices or library blocks."""
    FLAT = 2
    """No blocks either."""


def write_spec(name: str, net: Net, style: Style) -> str:
    """It may swap the inputs of a node where their order makes no difference."""
    names, plain = Namer(), style > Style.FULL
    title, results = names.take(name), [*net.outputs.values()]
    externs, defaults = declare_externs(net.nodes, names), settle_defaults(net.nodes)
    classes = mark_classes(net)
    nodes = net.nodes if plain else with_library_blocks(net.nodes, results)
    root = lineage(nodes[0].scope)[0] if nodes else Scope("", nn.Module(), None)
    blocks = Blocks(names, {node.output: place for place, node in enumerate(nodes)}, plain)
    nodes = blocks.nodes_of(nest(nodes, results, root, style is Style.FLAT))
    if len(results) > 1:
        nodes += _outputs(net, nodes, root)
        results = [nodes[-1].output]
    body = write_body(nodes, net.inputs[0], results[0], plain)
    if not plain:
        use_library_shortcuts([body], together=False)
        body = fold(body, rules=True)
        body = with_loops(body, names, {form.target for form in walk(body)})
    items = overlay({0: body}, {0: net.inputs})
    assert items is not None
    columns = [column for slot in slots(items) for row in slot.columns.values() for column in row]
    texts: dict[Column | Choice, str] = {column: spelled(column.values[0]) for column in columns}
    labels = [names.take(wire.name) for wire in net.inputs[1:]]
    heads = ["", *[f"{label}: " for label in labels]]
    inputs = [f"input {a}{spelled_input(b.shape)}" for a, b in zip(heads, net.inputs, strict=True)]
    opening = f"network {title}" + f"(classes = {classes})" * bool(classes) + " {"
    lines = statements(items, texts, ["input", *labels], names, is_network=True)
    network = [opening, *inputs, *defaults, *[""] * bool(defaults), *lines, "}"]
    return "\n\n".join("\n".join(part) for part in (externs, *blocks.definitions, network) if part)


def _outputs(net: Net, nodes: list[Node], root: Scope) -> list[Node]:
    """The `output` statement, after a step for each result that can have no label of its own."""
    own = {node.output for node in nodes if "place" not in node.options or node.callee.op}
    added, labels = list[Node](), dict[str, Wire]()
    for name, wire in net.outputs.items():
        if wire not in own:
            added.append(Node(IDENTITY, {"": wire}, wire := Wire(wire.shape, wire.stride), root))
        own.discard(wire)
        wire.name, labels[str(len(labels))] = name, wire
    return [*added, Node(OUTPUT, labels, Wire(Shape()), root)]
