"""A network's shapes and costs, row by row. The totals are the same at every level."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from archdsl.analysis.levels import at_level, describe
from archdsl.analysis.memory import Memory
from archdsl.analysis.paths import Depth, whole_depth
from archdsl.analysis.receptive import Field, Fields, has_places
from archdsl.analysis.units import UNKNOWN, Unknown
from archdsl.ir.allocation import collector_paused
from archdsl.ir.graph import Graph, is_uncounted
from archdsl.ir.shapes import Shape, Stride


class Row(NamedTuple):
    """`stride`, `receptive_field` and `depth` count from the input to this row's first output.

    The first two are None where that has no positions, or has been pooled over all of them.
    `gated` says that a gate or a norm also reads the whole input. `memory` is in bytes.
    Shared weights count in the first row that uses them.
    """

    name: str
    content: str
    outputs: tuple[Shape, ...]
    stride: Stride | Unknown | None
    receptive_field: tuple[int, ...] | Unknown | None
    gated: bool
    depth: int | Unknown | None
    params: int
    macs: int | Unknown
    memory: int | Unknown


class Totals(NamedTuple):
    """`receptive_field` is that of the last map before the outputs; the widest, with several."""

    params: int
    macs: int | Unknown
    depth: int | Unknown
    receptive_field: tuple[int, ...] | Unknown | None
    gated: bool
    memory: int | Unknown


class Summary(NamedTuple):
    graph: Graph
    level: str
    rows: list[Row]
    totals: Totals


@collector_paused()
def summarise(graph: Graph, level: str = "stage") -> Summary:
    view = at_level(graph.root, level)
    depths, fields = Depth().walk(view, view.inputs[0]), Fields().walk(view, view.inputs[0])
    charges, content = Memory().charges(view), cache(describe)
    rows, sides = [], graph.input_shapes[0].positions
    for node, memory in zip(view.nodes, charges, strict=True):
        result = node.outputs[0]
        field = fields.get(result)
        if field and (field.pooled or not has_places(view.shapes[result])):
            field = None
        rows.append(
            Row(
                node.name,
                f"shared {node.shared_name}: " * bool(node.shared_name) + content(node.target),
                tuple([view.shapes[tensor] for tensor in node.outputs]),
                field and (UNKNOWN if field.unknown else view.strides[result] or (1,) * len(sides)),
                field and _size(field, sides),
                bool(field and field.gated),
                whole_depth(depths[result]) if result in depths else None,
                node.params,
                UNKNOWN if is_uncounted(node, view.shapes) else node.macs,
                UNKNOWN if memory is None else memory,
            )
        )
    last = [fields[tensor] for tensor in view.outputs if tensor in fields and sides]
    widest = max(last, key=lambda field: (field.unknown, field.size(sides)), default=None)
    totals = Totals(
        graph.root.params,
        UNKNOWN if graph.root.uncounted else graph.root.macs,
        whole_depth(max(depths.get(tensor, 0) for tensor in view.outputs)),
        widest and _size(widest, sides),
        bool(widest and widest.gated),
        UNKNOWN if None in charges else sum(filter(None, charges)),
    )
    return Summary(graph, level, rows, totals)


def _size(field: Field, sides: tuple[int, ...]) -> tuple[int, ...] | Unknown:
    return UNKNOWN if field.unknown else field.size(sides)
