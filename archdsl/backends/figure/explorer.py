"""The interactive page: one file, with no request to anything outside it.

Each distinct block is laid out and painted here, once. The page's script only makes room for the
blocks that are open, so the page's size follows the number of distinct blocks.
"""

from __future__ import annotations

import json
from functools import cache
from html import escape
from pathlib import Path
from string import Template

from archdsl.backends.figure import views
from archdsl.backends.figure.captions import caption
from archdsl.backends.figure.diagram import Diagram, Row
from archdsl.backends.figure.flow import Flow, Opener, Opening, Step, flow_of
from archdsl.backends.figure.gather import gather, layer_row
from archdsl.backends.figure.layout import lay_out
from archdsl.backends.figure.marks import printable
from archdsl.backends.figure.svg import FONT_FAMILY, elements
from archdsl.backends.figure.themes import Theme
from archdsl.backends.figure.units import Units
from archdsl.diagnostics import Span
from archdsl.ir.graph import Block, Graph, Node
from archdsl.ir.op import Op
from archdsl.ir.shapes import show

_FOLDER = Path(__file__).parent
_LONGEST_LINE = 240


def to_html(graph: Graph, theme: Theme, sideways: bool, expand: bool, stage: str | None) -> str:
    root = graph.root if stage is None else views.find_stage(graph, stage)
    if expand:
        views.require_drawable(stage or graph.name, root.layers, "in full")
    pages = _Pages(graph, theme, sideways)
    if stage is None:
        first = pages.add(views.backbone(graph, pages.units))
    else:
        first = pages.add(flow_of(root, pages.opening(root), ("input",), ("output",)))
    data = {
        "diagrams": pages.diagrams,
        "first": first,
        "prefix": f"{stage}." if stage else "",
        "sideways": sideways,
        "expand": expand,
        "expandable": root.layers <= views.MOST_STEPS,
    }
    return Template((_FOLDER / "explorer.html").read_text("utf-8")).substitute(
        title=escape(printable(views.title(graph, stage))),
        subtitle=escape(views.totals(root)),
        font=FONT_FAMILY,
        colours=" ".join(f"--{role}: {colour};" for role, colour in theme.items()),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=(_FOLDER / "explorer.js").read_text("utf-8"),
    )


class _Pages:
    def __init__(self, graph: Graph, theme: Theme, sideways: bool) -> None:
        self.units = Units(graph.root)
        self.diagrams: list[dict[str, object]] = []
        self._name, self._theme, self._sideways = graph.name, theme, sideways
        self._numbers: dict[Block, int] = {}
        self._steps = 0
        self._source = cache(_source)

    def opening(self, block: Block) -> Opener:
        def opening(node: Node, inner: Block) -> Opening:
            return "closed" if block.kind == "stage" else self.units.opening(node, inner)

        return opening

    def _inside(self, block: Block) -> int:
        if block not in self._numbers:
            self._numbers[block] = self.add(flow_of(block, self.opening(block)))
        return self._numbers[block]

    def add(self, flow: Flow) -> int:
        self._steps += len(flow)
        views.require_drawable(self._name, self._steps, "among its distinct blocks")
        flow = [_alone(step) if isinstance(step.target, Block) else step for step in flow]

        def rows(i: int) -> list[Row]:
            if isinstance(flow[i].target, Op):
                return [layer_row([flow[i]], i)]
            return [self.units.row(self.units.run(flow[i]), i)]

        diagram = _without_lone_ports(gather(flow, rows, cards=True))
        layout = lay_out(diagram, self._sideways)
        boxes = []
        for box, placed in zip(diagram.boxes, layout.boxes, strict=True):
            inner = flow[box.step].target
            boxes.append(
                {
                    **{name: getattr(placed, name) for name in placed._fields[1:]},
                    "svg": elements(placed.drawing, self._theme),
                    "title": box.title,
                    "tail": box.tail,
                    "step": box.step,
                    "inside": self._inside(inner) if isinstance(inner, Block) else None,
                }
            )
        wires = [
            {"source": source, "target": target, "dashed": style == "reshaping", "points": route}
            for (source, target, style, _), route in zip(diagram.wires, layout.routes, strict=True)
        ]
        self.diagrams.append(
            {
                "boxes": boxes,
                "wires": wires,
                "left": min(rank.left for rank in layout.ranks),
                "right": max(rank.right for rank in layout.ranks),
                "length": layout.ranks[-1].end,
                "steps": [self._facts(step) for step in flow],
            }
        )
        return len(self.diagrams) - 1

    def _facts(self, step: Step) -> dict[str, str]:
        target = step.target
        if target is None:
            return {"name": step.path, "shape": show(step.shape)}
        facts = {"name": step.path}
        if isinstance(target, Block):
            facts[target.kind] = f"{target.name}, {target.layers:,} layers"
        else:
            facts["layer"] = caption([step])
        facts |= {"input": show(step.entry), "output": show(step.shape)}
        facts |= {"parameters": f"{step.params:,}", "MACs": f"{step.macs:,}"}
        return facts | (self._source(step.span) if step.span else {})


def _alone(step: Step) -> Step:
    """A block that can be opened gets a card to itself."""
    return step._replace(owner=f"block {step.path}" if step.path.isdigit() else step.path)


def _source(span: Span) -> dict[str, str]:
    place = f"{printable(span.source.name)}:{span.line}"
    return {"source": place, "line": span.line_text.strip()[:_LONGEST_LINE]}


def _without_lone_ports(diagram: Diagram) -> Diagram:
    """Inside an open block, the wires around it already show what enters and leaves."""
    ports = [i for i, box in enumerate(diagram.boxes) if box.form == "port" and not box.title]
    for i in ports if len(ports) == 2 else ():
        diagram.boxes[i] = diagram.boxes[i]._replace(aside="")
    return diagram
