"""A block as a flat list of steps, with as much of its hierarchy opened as a view wants.

Steps are in running order: the block's inputs, its layers and closed blocks, then its outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from archdsl.diagnostics import Span
from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape
from archdsl.ir.structure import dense_connections, residuals
from archdsl.ir.unfold import open_all, unfold

Style: TypeAlias = Literal["", "shortcut", "reshaping"]
"""How a tensor travels: on the main path, or on a shortcut that keeps or changes its shape."""
Opening: TypeAlias = Literal["closed", "open", "dissolved"]
"""The steps of an open block belong to it. Those of a dissolved one go by their own labels."""
Opener: TypeAlias = Callable[[Node, Block], Opening]


class Link(NamedTuple):
    step: int
    style: Style = ""


class Repeat(NamedTuple):
    """Steps that recur without being a stage, one flow for each time."""

    flows: tuple[Flow, ...]


class Step(NamedTuple):
    """`target` is None for an input or output. `owner` is the label that it goes by, if any.

    A `dense` step appends channels to the tensor that they were computed from.
    """

    path: str
    owner: str
    target: Op | Block | Repeat | None
    inputs: tuple[Link, ...]
    entry: Shape
    shape: Shape
    params: int = 0
    macs: int = 0
    span: Span | None = None
    dense: bool = False
    node: Node | None = None

    def renumbered(self, moved: Mapping[int, int]) -> Step:
        return self._replace(inputs=tuple([Link(moved[i], style) for i, style in self.inputs]))

    @property
    def shared_names(self) -> list[str]:
        """Those of the `shared` chains that it uses."""
        if isinstance(self.target, Repeat):
            return [n for flow in self.target.flows for step in flow for n in step.shared_names]
        return [self.node.shared_name] if self.node and self.node.shared_name else []

    @property
    def is_merge(self) -> bool:
        return isinstance(self.target, Op) and len(self.inputs) > 1

    @property
    def is_minor(self) -> bool:
        """Whether it is a layer that figures attach to a neighbour."""
        minor = ("norm", "activation", "dropout")
        return isinstance(self.target, Op) and self.target.category in minor


Flow: TypeAlias = list[Step]


def port(name: str, shape: Shape, *inputs: Link) -> Step:
    return Step(name, "", None, inputs, shape, shape)


class _Inside(NamedTuple):
    """What holds within a node. Tensors below `start` come from outside its shortcut."""

    owner: str = ""
    style: Style = ""
    start: int = 0


def flow_of(
    block: Block,
    opening: Opener,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
) -> Flow:
    """Shortcuts and blocks without layers are always opened."""
    opened: dict[str, _Inside] = {}

    def inside(node: Node, entry: Shape, shape: Shape) -> _Inside:
        around = opened[node.within.name] if node.within else _Inside()
        if node.role == "shortcut":
            style: Style = "shortcut" if entry == shape else "reshaping"
            return _Inside(around.owner, style, node.outputs[0])
        if node.role == "label" and not around.owner:
            return _Inside(node.name, around.style, around.start)
        return around

    def opens(node: Node, inner: Block) -> bool:
        owner, style, start = inside(node, *inner.shapes_of((inner.inputs[0], inner.outputs[0])))
        if node.role != "shortcut":
            if (how := opening(node, inner)) == "closed":
                return False
            owner = "" if how == "dissolved" else owner or node.name
        opened[node.name] = _Inside(owner, style, start)
        return True

    view = unfold(block, opens, keep_empty=True)
    shapes = view.shapes
    flow = [
        port(input_names[i] if i < len(input_names) else "", shapes[tensor])
        for i, tensor in enumerate(view.inputs)
    ]
    made = {tensor: Link(i) for i, tensor in enumerate(view.inputs)}
    skips = {found.sum.name: found.port for found in residuals(view) if not found.shortcut}
    dense = {found.concat.name for found in dense_connections(view)}
    for node in view.nodes:
        target, entry, shape = node.target, shapes[node.inputs[0]], shapes[node.outputs[0]]
        owner, style, start = inside(node, entry, shape)
        links = [Link(made[t].step, style) if t < start else made[t] for t in node.inputs]
        if node.name in skips:
            links[skips[node.name]] = Link(links[skips[node.name]].step, "shortcut")
        if isinstance(target, Block) and not target.layers:
            passed = dict(zip(target.inputs, links, strict=True))
            results = unfold(target, open_all).outputs if target.nodes else target.outputs
            made.update(zip(node.outputs, [passed[tensor] for tensor in results], strict=True))
            continue
        if isinstance(target, Op) and target.size_ports:  # No data flows from those.
            links = [link for i, link in enumerate(links) if i not in target.size_ports]
        made.update(dict.fromkeys(node.outputs, Link(len(flow), style)))
        facts = node.params, node.macs, node.span, node.name in dense, node
        flow.append(Step(node.name, owner, target, tuple(links), entry, shape, *facts))
    for i, tensor in enumerate(view.outputs):
        name = output_names[i] if i < len(output_names) else ""
        flow.append(port(name, shapes[tensor], made[tensor]))
    return flow


def every_layer(node: Node, block: Block) -> Opening:
    return "open"


def inner_steps(flow: Flow) -> list[Step]:
    return [step for step in flow if step.target is not None]


def is_straight(flow: Flow) -> bool:
    """Whether each step feeds the next and no other."""
    return all([link.step for link in step.inputs] == [i] for i, step in enumerate(flow[1:]))


def last_readers(flow: Flow) -> list[int]:
    last = list(range(len(flow)))
    for i, step in enumerate(flow):
        for link in step.inputs:
            last[link.step] = i
    return last
