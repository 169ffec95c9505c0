"""Declares an `extern` for each class that stays opaque, with its real shapes and counts."""

from __future__ import annotations

from archdsl.importer.listing import Inexpressible
from archdsl.importer.structure.forms import Callee, Node, Value
from archdsl.importer.structure.vocabulary import Namer, spelled
from archdsl.ir.ops.opaque import Opaque
from archdsl.ir.shapes import Map, Shape, Tokens, Vector, folded, show


def stride_between(before: Shape, after: Shape) -> tuple[int, ...]:
    """The stride of a convolution that takes one map to the other, if there is one."""
    if not before.sides or len(before.sides) != len(after.sides):
        return ()
    sides = [(a, b, max(1, round(a / b))) for a, b in zip(before.sides, after.sides, strict=True)]
    return tuple([s for _, _, s in sides]) if all(-(-a // s) == b for a, b, s in sides) else ()


def _stand_in(node: Node) -> tuple[str, dict[str, Value]]:
    """A chain that gives the node's shape, with a field for each of these values."""
    before, after = node.inputs[""].shape, node.output.shape
    width: dict[str, Value] = {"width": after.channels}
    if stride := stride_between(before, after):
        return "conv({width}, 1, stride = {stride})", width | {"stride": folded(stride)}
    if type(before) is type(after) is Tokens and before.positions == after.positions:
        return "linear({width})", width
    if type(after) is Vector:
        return ("linear({width})" if type(before) is Vector else "parameter({width})"), width
    if type(after) in (Map, Tokens):
        kind = ', kind = "map"' * isinstance(before, Tokens)
        chain = f"parameter({{shape}}{kind})" + " -> grid" * (type(after) is Tokens)
        return chain, {"shape": (after.channels, *after.positions)}
    if before == after:
        return "identity", {}
    raise Inexpressible(node.scope, f"gives {after.noun} of {show(after)}, as no `extern` can")


def declare_externs(nodes: list[Node], names: Namer) -> list[str]:
    """Gives each opaque node its callee. What differs between them becomes arguments."""
    alike: dict[tuple[str, str, int, bool], list[Node]] = {}
    for node in nodes:
        if isinstance(node.op, Opaque):
            chain, node.options = _stand_in(node)
            macs = node.op.multiply_adds
            node.options["count"] = node.op.parameters
            node.options |= {} if macs is None else {"products": macs}
            alike.setdefault((node.op.title, chain, len(node.inputs), macs is None), []).append(
                node
            )
    lines = []
    for (title, chain, *_), members in alike.items():
        first = members[0]
        if all(node.inputs[""].shape == node.output.shape for node in members):
            chain = ""
        shown = {name: spelled(value) for name, value in first.options.items()}
        varied = [
            name
            for name in shown
            if (chain or name in ("count", "products"))
            and len({node.options[name] for node in members}) > 1
        ]
        shown = {"products": "none"} | shown | {name: name for name in varied}
        callee = Callee(
            names.take(title),
            tuple(varied),
            takes_labels=True,
            keywords=("count", "products", "stride"),
            is_heavy=True,
        )
        for node in members:
            node.callee, node.options = callee, {name: node.options[name] for name in varied}
        listed = ", ".join([*varied, *[*first.inputs][1:]])
        line = f"extern {callee.name}" + f"({listed})" * bool(listed)
        line += f" = {chain.format(**shown)}".replace(", stride = 1)", ")") * bool(chain)
        line += f", params = {shown['count']}" * bool(chain or shown["count"] != "0")
        lines.append(
            line + f", macs = {shown['products']}" * bool(chain or shown["products"] != "none")
        )
    return lines
