"""What follows the dot after a label: a size, the stride, or a label inside it."""

from __future__ import annotations

from itertools import count, takewhile

from archdsl.diagnostics import Fault, did_you_mean, listed
from archdsl.elaborate.describing import describe
from archdsl.elaborate.values import Tensor, Value
from archdsl.ir.shapes import Capsules, Ids, Map, Shape, Tokens, Vector, show
from archdsl.syntax import tree

_BEFORE_LABELS = ("channels", "rows", "columns", "shape", "stride")
ATTRIBUTES = (*_BEFORE_LABELS, "length", "kind")
"""The last two give way to an inner label of their name."""
_KINDS = {Vector: "vector", Map: "map", Tokens: "tokens", Ids: "ids", Capsules: "capsules"}


def inner_label(outer: Tensor | tuple[Tensor, ...], name: str) -> Value:
    """The tensor, or the streams, of a label inside another; None if there is no such label."""
    if name in _BEFORE_LABELS:
        return None
    tensor = outer if isinstance(outer, Tensor) else outer[0]
    start = tensor.label if tensor is outer else tensor.label.rpartition("[")[0]
    labels, label = tensor.owner.labels, f"{start}.{name}"
    if label in labels:
        return Tensor(tensor.owner, labels[label], label)
    streams = takewhile(labels.__contains__, (f"{label}[{place}]" for place in count()))
    return tuple([Tensor(tensor.owner, labels[each], each) for each in streams]) or None


def size(tensor: Tensor, name: tree.Name) -> Value:
    owner, number = tensor.owner, tensor.number
    shape = owner.shapes[number]
    match name.text:
        case "channels" if not isinstance(shape, Ids):
            return owner.axis(number, shape.channel_dim - 1)
        case "shape":
            return tuple([owner.axis(number, axis) for axis in range(len(shape))])
        case "kind":
            return next(word for kind, word in _KINDS.items() if isinstance(shape, kind))
        case "rows" | "columns" if len(shape.sides) == 1:
            return owner.axis(number, 1)
        case "rows" | "columns" | "length" if name.text in _sizes(shape):
            return owner.axis(number, shape.axis_names().index(f".{name.text}"))
    prefix = f"{tensor.label}."
    members = [label.removeprefix(prefix) for label in owner.labels if label.startswith(prefix)]
    known = [*_sizes(shape), "shape", "stride", *[each for each in members if "." not in each]]
    hint = {"width": "write `.channels`, or `.columns`", "height": "write `.rows`"}.get(name.text)
    raise Fault(
        f"{describe(tensor)} ({show(shape)}) has no `{name.text}`",
        hint or did_you_mean(name.text, known) or f"it has {listed(known)}",
        name.span,
    )


def _sizes(shape: Shape) -> list[str]:
    names = ("channels", "rows", "columns", "length")
    return [name for name in names if f".{name}" in shape.axis_names()]


def stride(tensor: Tensor, since: Tensor) -> Value:
    """One number where it is the same along all sides."""
    inner = tensor.owner if since.owner.encloses(tensor.owner) else since.owner
    sides = inner.stride(*[inner.borrow(t.owner, t.number) for t in (tensor, since)], fold=True)
    return sides[0] if len(sides) == 1 else sides
