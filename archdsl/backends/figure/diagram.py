"""What a figure says, before it has any geometry: boxes of rows, and the wires between them."""

from __future__ import annotations

from typing import Literal, NamedTuple

from archdsl.backends.figure.flow import Style


class Cell(NamedTuple):
    """A layer or a block. `kind` is a role of the theme, and `step` its place in the flow."""

    text: str
    kind: str
    step: int | None = None
    minor: bool = False


class Row(NamedTuple):
    """Cells side by side, and what is written and sketched beneath them.

    `tags` point to the panels that draw a block. `widths` are those of a widening stage, as
    shares of the network's widest.
    """

    cells: tuple[Cell, ...]
    times: int = 1
    tags: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    widths: tuple[float, ...] = ()
    dense: bool = False


class Box(NamedTuple):
    """A `card` has a heading, a `stack` is bare rows, a `joint` is ⊕ or ⊗, a `port` is an end.

    `tail` is written beside the wire that leaves, and `band` names the stretch that it is in.
    `fan` says that it merges branches of equal standing, to be spread about its axis.
    """

    form: Literal["card", "stack", "joint", "port"]
    rows: tuple[Row, ...] = ()
    title: str = ""
    aside: str = ""
    tail: str = ""
    band: str = ""
    fan: bool = False
    step: int = 0


class Wire(NamedTuple):
    """`row` is set for a wire that joins a card at one of its rows, from the side."""

    source: int
    target: int
    style: Style = ""
    row: int | None = None


class Diagram(NamedTuple):
    """Every wire runs from a box to a later one."""

    boxes: list[Box]
    wires: list[Wire]


class Panel(NamedTuple):
    """One wiring of a block. `usage` says where it occurs, if the block has others."""

    tag: str
    name: str
    usage: str
    diagram: Diagram


class Figure(NamedTuple):
    title: str
    subtitle: str
    backbone: Diagram
    panels: list[Panel]

    @property
    def diagrams(self) -> list[Diagram]:
        return [self.backbone, *(panel.diagram for panel in self.panels)]
