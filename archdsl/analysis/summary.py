"""A network's shapes and costs, row by row. The totals are the same at every level."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from archdsl.analysis.memory import Memory
from archdsl.analysis.outline import describe, outline
from archdsl.analysis.paths import Depth
from archdsl.analysis.receptive import Fields
from archdsl.ir.graph import Graph
from archdsl.ir.shapes import Shape, Stride


class Row(NamedTuple):
    """`stride`, `receptive_field` and `depth` count from the input to this row's first output.

    The first two are None where that is no map, or one that has been pooled over all positions.
    `gated` says that a gate or a norm also reads the whole input. `memory` is in bytes.
    """

    name: str
    content: str
    outputs: tuple[Shape, ...]
    stride: Stride | None
    receptive_field: tuple[int, int] | None
    gated: bool
    depth: int | None
    params: int
    macs: int
    memory: int


class Totals(NamedTuple):
    """`receptive_field` is that of the last map before the outputs; the widest, with several."""

    params: int
    macs: int
    depth: int
    receptive_field: tuple[int, int] | None
    gated: bool
    memory: int


class Summary(NamedTuple):
    graph: Graph
    level: str
    rows: list[Row]
    totals: Totals


def summarise(graph: Graph, level: str = "stage") -> Summary:
    view = outline(graph.root, level)
    depths, fields = Depth().walk(view, view.inputs[0]), Fields().walk(view, view.inputs[0])
    charges, content = Memory().charges(view), cache(describe)
    rows = []
    for node, memory in zip(view.nodes, charges, strict=True):
        result = node.outputs[0]
        field = fields.get(result)
        if field and (field.pooled or len(view.shapes[result]) != 3):
            field = None
        rows.append(
            Row(
                node.name,
                content(node.target),
                tuple([view.shapes[tensor] for tensor in node.outputs]),
                view.strides[result] if field else None,
                field.size if field else None,
                bool(field and field.gated),
                depths.get(result),
                node.params,
                node.macs,
                memory,
            )
        )
    last = [fields[t] for t in view.outputs if t in fields and len(graph.input_shapes[0]) == 3]
    widest = max(last, key=lambda field: field.size, default=None)
    totals = Totals(
        graph.root.params,
        graph.root.macs,
        max(depths.get(tensor, 0) for tensor in view.outputs),
        widest.size if widest else None,
        bool(widest and widest.gated),
        sum(charges),
    )
    return Summary(graph, level, rows, totals)
