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
    """`target` is None for an input or output. `owner` is the label that it goes by, if any."""

    path: str
    owner: str
    target: Op | Block | Repeat | None
    inputs: tuple[Link, ...]
    entry: Shape
    shape: Shape
    params: int = 0
    macs: int = 0
    span: Span | None = None

    def renumbered(self, moved: Mapping[int, int]) -> Step:
        return self._replace(inputs=tuple([Link(moved[i], style) for i, style in self.inputs]))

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


def unfold(
    block: Block,
    opening: Opener,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
) -> Flow:
    """Shortcuts and blocks without layers are always opened."""
    flow = [
        port(input_names[i] if i < len(input_names) else "", block.shapes[tensor])
        for i, tensor in enumerate(block.inputs)
    ]

    def visit(
        block: Block, prefix: str, owner: str, links: Sequence[Link], style: Style
    ) -> list[Link]:
        made = dict(zip(block.inputs, links, strict=True))
        for node in block.nodes:
            target, path, inner = node.target, prefix + node.name, style
            entry = block.shapes[node.inputs[0]] if node.inputs else ()
            shape = block.shapes[node.outputs[0]]
            sources = [made[tensor] for tensor in node.inputs]
            if node.role == "shortcut":
                inner = "shortcut" if entry == shape else "reshaping"
                sources = [Link(link.step, inner) for link in sources]
            named = owner or (path if node.role == "label" else "")
            if isinstance(target, Block):
                bare = node.role == "shortcut" or not target.layers
                how = "open" if bare else opening(node, target)
                if how != "closed":
                    kept = "" if how == "dissolved" else named or ("" if bare else path)
                    results = visit(target, f"{path}.", kept, sources, inner)
                    made.update(zip(node.outputs, results, strict=True))
                    continue
            elif target.operands == ("like",):  # Only its size is read, so no data flows.
                del sources[1:]
            made.update(dict.fromkeys(node.outputs, Link(len(flow), inner)))
            costs = node.params, node.macs, node.span
            flow.append(Step(path, named, target, tuple(sources), entry, shape, *costs))
        return [made[tensor] for tensor in block.outputs]

    results = visit(block, "", "", [Link(i) for i in range(len(flow))], "")
    for i, (link, tensor) in enumerate(zip(results, block.outputs, strict=True)):
        name = output_names[i] if i < len(output_names) else ""
        flow.append(port(name, block.shapes[tensor], link))
    return flow


def open_all(node: Node, block: Block) -> Opening:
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
