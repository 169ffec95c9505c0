"""Graphs made with the builder, for what no spec can say."""

from archdsl.diagnostics import Source, Span
from archdsl.ir.builder import BlockBuilder
from archdsl.ir.graph import Graph
from archdsl.ir.prune import prune

SPAN = Span(Source("built", "built"), 0, 5)


def run(builder, x, *ops, weights=None):
    for op in ops:
        (x,) = builder.add_layer(op, (x,), SPAN, weights)
    return x


def nest(builder, x, name, fill, kind="block", role="label", weights=None):
    inner = builder.child(x)
    block = inner.finish(kind, name, fill(inner))
    return builder.add_block(block, tuple(inner.inputs.values()), SPAN, name, role, weights)


def finished(builder, *outputs):
    root = prune(builder.finish("network", "Built", outputs[0]), outputs)
    inputs = tuple(f"input{i or ''}" for i in range(len(root.inputs)))
    return Graph("Built", root, inputs, tuple(f"output{i}" for i in range(len(outputs))))


def straight(shape, *ops):
    builder = BlockBuilder(shape)
    return finished(builder, run(builder, 0, *ops))
