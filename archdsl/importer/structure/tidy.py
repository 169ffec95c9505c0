"""A listing's steps as nodes, in the form that an author would give the same arithmetic."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from archdsl.importer.listing import Inexpressible, Listing, Step, Tensor
from archdsl.importer.structure.externs import stride_between
from archdsl.importer.structure.forms import (
    CLASSES,
    IDENTITY,
    Node,
    Wire,
    common,
    lineage,
    read_counts,
)
from archdsl.importer.structure.vocabulary import Vocabulary, options_of, ports
from archdsl.ir.builder import rule_of
from archdsl.ir.op import Op
from archdsl.ir.ops.merges import Add, Concat
from archdsl.ir.ops.opaque import Opaque
from archdsl.ir.shapes import Tokens, stride_on, times


class Net(NamedTuple):
    inputs: list[Wire]
    nodes: list[Node]
    outputs: dict[str, Wire]


def tidy(listing: Listing) -> Net:
    vocabulary, nodes = Vocabulary(), []
    wires = {
        tensor: Wire(tensor.shape, stride_on(tensor.shape, ()), name=name)
        for name, tensor in listing.inputs.items()
    }
    inputs = [*wires.values()]
    for step in listing.steps:
        if len(step.outputs) != 1:
            raise Inexpressible(step.scope, "gives several tensors, as no `extern` can")
        if node := _node(step, wires, vocabulary):
            nodes.append(node)
        wires[step.outputs[0]] = node.output if node else wires[step.inputs[0]]
    outputs = {name: wires[tensor] for name, tensor in listing.outputs.items()}
    _tie(nodes)
    return Net(inputs, _joined_sums(_grown_concats(nodes), outputs), outputs)


def _node(step: Step, wires: dict[Tensor, Wire], vocabulary: Vocabulary) -> Node | None:
    """None for a step that changes nothing."""
    inputs, shape = [wires[tensor] for tensor in step.inputs], step.outputs[0].shape
    if isinstance(step.op, Opaque):
        if not inputs:
            raise Inexpressible(step.scope, "takes no tensor, but an `extern` must")
        stride = times(inputs[0].stride, stride_between(inputs[0].shape, shape))
        named = {f"other{k if len(inputs) > 2 else ''}" * bool(k): w for k, w in enumerate(inputs)}
        output = Wire(shape, stride_on(shape, stride))
        return Node(IDENTITY, named, output, step.scope, step=step, op=step.op)
    op, results, _, _, stride, carrier = rule_of(step.op, tuple([wire.shape for wire in inputs]))
    if not results or op.is_idle():
        return None
    if op.is_free and op.values.get("kind") == "auto" and len(shape) > 1:
        # It may come to run on another tensor, whose kind it must not follow.
        op = op.with_values({"kind": "tokens" if isinstance(shape, Tokens) else "map"})
    output = Wire(shape, stride_on(shape, times(inputs[carrier].stride, stride)))
    named = {} if op.is_free else dict(zip(ports(op), inputs, strict=False))
    return Node(vocabulary.callee(op), named, output, step.scope, options_of(op), {}, step, op)


def _tie(nodes: list[Node]) -> None:
    """Marks the nodes that share their weights."""
    users: dict[Hashable, list[Node]] = {}
    for node in nodes:
        assert node.step
        if isinstance(node.op, Opaque):
            if node.op.parameters or next(node.scope.module.buffers(), None) is not None:
                users.setdefault(id(node.scope.module), []).append(node)
        elif keys := frozenset([(each.key, each.part) for each in node.step.weights.values()]):
            users.setdefault(keys, []).append(node)
    stored: set[Hashable] = set()
    for key, (first, *others) in users.items():
        if isinstance(key, frozenset):
            if not stored.isdisjoint(key):
                raise Inexpressible(first.scope, "shares only some of its weights")
            stored |= key
        for node in others:
            if len(node.inputs) > 1 or not _one_module(first, node):
                scope = common([first.scope, node.scope])
                raise Inexpressible(scope, "uses one set of weights in two different layers")
            first.tie = node.tie = key


def _one_module(a: Node, b: Node) -> bool:
    if isinstance(a.op, Opaque):
        return a.op == b.op or all(n.inputs[""].shape == n.output.shape for n in (a, b))
    return type(a.op) is type(b.op) and a.options == b.options


def _is(node: Node | None, kind: type[Op]) -> bool:
    return node is not None and type(node.op) is kind


def _grown_concats(nodes: list[Node]) -> list[Node]:
    """Where each concatenation is the last and one more tensor, it becomes just that.

    It also moves into the module that made that tensor, which is then a `dense` block.
    """
    makers = {node.output: node for node in nodes}
    joined: dict[tuple[Wire, ...], Node] = {}
    growing: dict[Node, None] = {}
    for node in nodes:
        if _is(node, Concat):
            parts = tuple(node.inputs.values())
            if before := joined.get(parts[:-1]):
                node.inputs = {"0": before.output, "1": parts[-1]}
                growing |= {before: None, node: None}
            joined.setdefault(parts, node)
    places = {node: float(place) for place, node in enumerate(nodes)}
    for node in growing:
        *earlier, last = [makers.get(wire) for wire in node.inputs.values()]
        if last and all(places[other] < places[last] for other in earlier if other):
            depth = len(lineage(common([last.scope, node.scope])))
            node.scope, places[node] = lineage(last.scope)[: depth + 1][-1], places[last] + 0.5
    return sorted(nodes, key=places.__getitem__)


def _joined_sums(nodes: list[Node], outputs: dict[str, Wire]) -> list[Node]:
    """`a + b + c` within one module is one sum."""
    reads, makers, gone = read_counts(nodes, [*outputs.values()]), dict[Wire, Node](), set[Node]()
    for node in nodes:
        makers[node.output] = node
        if _is(node, Add):
            first, *rest = node.inputs.values()
            inner = makers.get(first)
            if inner and _is(inner, Add) and reads[first] == 1 and inner.scope is node.scope:
                terms = enumerate([*inner.inputs.values(), *rest])
                node.inputs = {str(place): wire for place, wire in terms}
                gone.add(inner)
    return [node for node in nodes if node not in gone]


def mark_classes(net: Net) -> int | None:
    """Turns the width of the layers that give the first output into `classes`, and returns it."""
    makers, result = {node.output: node for node in net.nodes}, next(iter(net.outputs.values()))
    reads, waiting, ends = read_counts(net.nodes, net.outputs.values()), [result], []
    for wire in waiting:
        node = makers.get(wire)
        if not (node and node.op and node.step) or node.tie or reads[wire] > 1:
            return None
        if wire.shape.channels != result.shape.channels:
            return None
        if node.op.name == "linear" or (node.op.name == "conv" and node.options["groups"] == 1):
            ends.append(node)
        elif (
            node.step.weights
            or not node.inputs
            or {"shape", "width"} & node.options.keys()
            or node.op.open_arguments
            or isinstance(node.op, Opaque | Concat)
        ):
            return None
        else:
            waiting += [wire for port, wire in node.inputs.items() if port != "like"]
    if result.shape == net.inputs[0].shape:  # It restores its input, and names nothing.
        return None
    for node in ends:
        node.options[node.callee.parameters[0]] = CLASSES
    return result.shape.channels
