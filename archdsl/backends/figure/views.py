"""The two views of a network: folded to one page, or with every layer."""

from __future__ import annotations

from collections import Counter

from archdsl.analysis.paths import Depth, whole_depth
from archdsl.analysis.units import UNKNOWN, short
from archdsl.backends.figure.branches import fold_branches
from archdsl.backends.figure.catalog import Catalog
from archdsl.backends.figure.diagram import Figure
from archdsl.backends.figure.flow import Flow, Opening, Step, every_layer, flow_of
from archdsl.backends.figure.gather import gather, layer_row
from archdsl.backends.figure.marks import clipped
from archdsl.backends.figure.repeats import fold_repeats
from archdsl.backends.figure.units import Units
from archdsl.diagnostics import ArchError, did_you_mean, listed
from archdsl.ir.graph import Block, Graph, Node, distinct_blocks

MOST_STEPS = 10_000
"""Layers and closed blocks in one figure."""
_MOST_WRITTEN_OUT = 3
_MOST_JOINED = 8
"""The layers of a recurring block with several inputs that is still written out."""


def folded(graph: Graph) -> Figure:
    units = Units(graph.root)
    flow = fold_repeats(fold_branches(backbone(graph, units)))
    require_drawable(graph.name, len(flow), "even with its repeats folded")
    catalog = Catalog(flow, units)
    diagram = gather(flow, lambda i: catalog.rows([flow[i]]), cards=True)
    figure = Figure(title(graph), totals(graph.root), diagram, catalog.panels())
    boxes = sum(len(diagram.boxes) for diagram in figure.diagrams)
    require_drawable(graph.name, boxes, "even with its repeats folded")
    return figure


def backbone(graph: Graph, units: Units) -> Flow:
    """Stages, and blocks that branch or recur, stay closed. What holds stages or skips opens."""
    repeated: set[str] = set()
    staged: set[Block] = set()
    uses: Counter[str] = Counter()
    for block in distinct_blocks(graph.root):
        inner = [node.target for node in block.nodes if isinstance(node.target, Block)]
        uses.update(unit.name for unit in inner if unit.kind == "block")
        if block.kind == "stage":
            repeated.update(unit.name for unit in inner)
        if block.kind == "stage" or not staged.isdisjoint(inner):
            staged.add(block)

    def opening(node: Node, block: Block) -> Opening:
        if block.kind == "stage":
            return "closed"
        if (block in staged and uses[block.name] <= 1) or len(block.outputs) > 1:
            return "dissolved"
        if len(block.inputs) > 1:
            return "closed" if uses[block.name] > 1 and block.layers > _MOST_JOINED else "open"
        if block.kind == "group" and _is_series(block):
            return "open"
        mains = units.main_layers(block)
        most = 1 if block.name in repeated else _MOST_WRITTEN_OUT
        return "closed" if mains is None or mains > most else "open"

    return flow_of(graph.root, opening, graph.input_names, _output_names(graph))


def _is_series(block: Block) -> bool:
    return all(len(node.inputs) == 1 for node in block.nodes)


def _output_names(graph: Graph) -> tuple[str, ...]:
    return graph.output_names if len(graph.root.outputs) > 1 else ("output",)


def expanded(graph: Graph, stage: str | None) -> Figure:
    """Every layer of the network, or of the stage or block at that dotted path."""
    block = graph.root if stage is None else find_stage(graph, stage)
    require_drawable(stage or graph.name, block.layers, "in full")
    if stage is None:
        flow = flow_of(block, every_layer, graph.input_names, _output_names(graph))
    else:
        flow = flow_of(block, every_layer, ("input",), ("output",))
    diagram = gather(flow, lambda i: [layer_row([flow[i]])], band=lambda s: _band(s, stage, block))
    return Figure(title(graph, stage), totals(block), diagram, [])


def title(graph: Graph, stage: str | None = None) -> str:
    return clipped(graph.name) + (f" · {clipped(stage)}" if stage else "")


def _band(step: Step, stage: str | None, block: Block) -> str:
    """The unit of a stage that a layer is in, or else its label."""
    if step.target is None:
        return ""
    parts = step.path.split(".")
    for i, part in enumerate(parts):
        if part.isascii() and part.isdigit():
            own = [stage.rpartition(".")[2]] if stage and block.kind == "stage" else []
            return clipped(".".join(own + parts[: i + 1]))
    return clipped(step.owner)


def find_stage(graph: Graph, path: str) -> Block:
    block, walked = graph.root, ""
    for name in path.split("."):
        nodes = {node.name: node.target for node in block.nodes}
        inner = nodes.get(name)
        if not isinstance(inner, Block):
            known = [walked + n for n, target in nodes.items() if isinstance(target, Block)]
            hint = did_you_mean(walked + name, known) if inner is None else None
            shown = listed([*known[:12], *["more"] * (len(known) > 12)] or ["nothing"])
            problem = f"`{graph.name}` has no stage `{path}`"
            if inner is not None:
                problem = f"`{walked}{name}` is a single layer, with nothing inside to draw"
            raise ArchError(problem, hint or f"here you can open {shown}")
        block, walked = inner, f"{walked}{name}."
    return block


def require_drawable(name: str, count: int, how: str) -> None:
    if count > MOST_STEPS:
        raise ArchError(
            f"`{name}` has {count:,} layers and blocks {how}, past a figure's limit of "
            f"{MOST_STEPS:,}",
            "draw one part of it with `--stage NAME`",
        )


def totals(block: Block) -> str:
    depths = Depth().walk(block, block.inputs[0])
    depth = whole_depth(max(depths.get(tensor, 0) for tensor in block.outputs))
    macs = short(UNKNOWN if block.uncounted else block.macs)
    return f"depth {depth} · {short(block.params)} parameters · {macs} MACs"
