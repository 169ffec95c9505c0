"""A figure as a Graphviz graph, for those who want to edit it or lay it out themselves.

Nodes have generated names, and users' text appears only escaped, inside table labels.
"""

from __future__ import annotations

from html import escape

import graphviz

from archdsl.backends.figure.diagram import Box, Diagram, Figure, Row
from archdsl.backends.figure.marks import FONTS, printable
from archdsl.backends.figure.themes import Theme

_TABLE = '<TABLE BORDER="0" CELLBORDER="0" CELLSPACING="1" CELLPADDING="3">{}</TABLE>'


def to_dot(figure: Figure, theme: Theme, sideways: bool) -> str:
    font = {"fontname": ",".join(FONTS), "fontcolor": theme["ink"], "fontsize": "12"}
    graph = graphviz.Digraph(
        graph_attr={
            **font,
            "label": f"<<B>{_text(figure.title)}</B><BR/>{_text(figure.subtitle)}>",
            "labelloc": "t",
            "rankdir": "LR" if sideways else "TB",
            "ranksep": "0.25",
            "bgcolor": theme["paper"],
        },
        node_attr={**font, "color": theme["outline"], "margin": "0.04", "height": "0.25"},
        edge_attr={**font, "color": theme["wire"], "fontsize": "11", "arrowsize": "0.6"},
    )
    _add(graph, figure.backbone, "n", theme)
    for panel in figure.panels:
        cluster = graphviz.Digraph(f"cluster_{panel.tag}")
        usage = f"<BR/>{_text(panel.usage)}" * bool(panel.usage)
        label = f"<<B>({panel.tag}) {_text(panel.name)}</B>{usage}>"
        cluster.attr(label=label, style="rounded", color=theme["edge"])
        _add(cluster, panel.diagram, f"{panel.tag}_", theme)
        graph.subgraph(cluster)
    return str(graph.source)


def _add(graph: graphviz.Digraph, diagram: Diagram, prefix: str, theme: Theme) -> None:
    for i, box in enumerate(diagram.boxes):
        if box.form == "joint":
            graph.node(f"{prefix}{i}", box.title, shape="circle", width="0.25", fixedsize="true")
        elif box.form == "stack":
            graph.node(f"{prefix}{i}", _label(box, theme), shape="plain")
        else:
            style = {"shape": "box", "style": "rounded,filled", "fillcolor": theme["card"]}
            graph.node(f"{prefix}{i}", _label(box, theme), **style)
    for source, target, kind, _ in diagram.wires:
        tail = diagram.boxes[source].tail
        graph.edge(
            f"{prefix}{source}",
            f"{prefix}{target}",
            f" {tail}" if tail else None,
            style="dashed" if kind == "reshaping" else None,
        )


def _text(text: str) -> str:
    # Graphviz reads a backslash as an escape even in a table.
    return escape(printable(text)).replace("\\", "\\\\")


def _label(box: Box, theme: Theme) -> str:
    title = box.title or box.band
    heading = f"<B>{_text(title)}</B>  " * bool(title) + _text(box.aside)
    lines = [f"<TD>{heading}</TD>"] * bool(heading)
    for row in box.rows:
        lines.append(f'<TD CELLPADDING="0">{_TABLE.format(_cells(row, theme))}</TD>')
        lines += [f"<TD>{_text(note)}</TD>" for note in row.notes]
    return f"<{_TABLE.format(''.join(f'<TR>{line}</TR>' for line in lines))}>"


def _cells(row: Row, theme: Theme) -> str:
    cells = ""
    for cell in row.cells:
        text = _text(cell.text) + f" ({', '.join(row.tags)})" * bool(row.tags)
        ink = theme["on_block" if cell.kind == "block" else "ink"]
        cells += f'<TD BGCOLOR="{theme[cell.kind]}"><FONT COLOR="{ink}">{text}</FONT></TD>'
    return f"<TR>{cells}{f'<TD><B>×{row.times}</B></TD>' * (row.times > 1)}</TR>"
