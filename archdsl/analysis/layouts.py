"""Follows each value through the layers that only move values, to compare two routes."""

from __future__ import annotations

from collections.abc import Hashable
from hashlib import blake2b
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from archdsl.ir.flat import Layer
from archdsl.ir.ops.patterned import Rearrange
from archdsl.ir.patterns import names_in, resolved
from archdsl.ir.shapes import Shape, Tokens

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MOST_VALUES = 10_000_000
_IN_ORDER = ("flatten", "reshape")
_BY_CHANNELS = ("tokens", "grid", "to_map", "transpose")


class View(NamedTuple):
    """The values of tensor `number`, taken at `places` of its flat form, or else as they lie."""

    number: int
    places: NDArray[np.intp] | None = None

    @property
    def key(self) -> tuple[int, bytes]:
        places = self.places
        if places is None or (places[1:] > places[:-1]).all():
            return self.number, b""
        return self.number, blake2b(places.tobytes()).digest()

    def listed(self, size: int) -> NDArray[np.intp]:
        import numpy as np  # Most comparisons never come here, and start faster without it.

        return np.arange(size) if self.places is None else self.places


def moved(layer: Layer, view: View) -> View | None:
    """What a layer makes of its first input, if it only moves values."""
    op, before = layer.op, layer.input_shapes[0]
    if op.name in _IN_ORDER:
        return view
    if before.size > _MOST_VALUES or not (op.name in _BY_CHANNELS or isinstance(op, Rearrange)):
        return None
    sizes, order = _split(op, before) if isinstance(op, Rearrange) else _turned(layer)
    return View(view.number, view.listed(before.size).reshape(sizes).transpose(order).ravel())


def _split(op: Rearrange, shape: Shape) -> tuple[list[int], list[int]]:
    (term,), result = resolved(op.pattern, [shape])
    given, sizes = dict(zip(op.names.split(), op.sizes, strict=True)), []
    for group, size in zip(term, shape, strict=True):
        rest = size // prod([given.get(name, 1) for name in group])
        sizes += [given.get(name, rest) for name in group]
    return sizes, [names_in(term).index(name) for name in names_in(result)]


def _turned(layer: Layer) -> tuple[list[int], list[int]]:
    """Channels and positions change places between a map and tokens, and in a `transpose`."""
    before, after = layer.input_shapes[0], layer.shape
    sizes = [before.channels, before.size // before.channels]
    turns = layer.op.name == "transpose" or isinstance(before, Tokens) != isinstance(after, Tokens)
    return sizes[:: -1 if isinstance(before, Tokens) else 1], [1, 0] if turns else [0, 1]


def relative(views: list[View], size: int) -> tuple[View, list[View]]:
    """For a merge value by value: the view that its result has, and the inputs as seen from it."""
    frame = min(views, key=lambda view: view.number)
    if frame.places is None:
        return frame, views
    back = frame.places.argsort()
    return frame, [View(view.number, view.listed(size)[back]) for view in views]


def channel_groups(view: View, shape: Shape) -> Hashable:
    """Which of the viewed tensor's values are the channels of one position."""
    if shape.size > _MOST_VALUES:
        return shape
    places = view.listed(shape.size)
    if isinstance(shape, Tokens):
        rows = places.reshape(-1, shape.channels).copy()
    else:
        rows = places.reshape(shape.channels, -1).T.copy()
    rows.sort(axis=1)
    return shape.channels, blake2b(rows[rows[:, 0].argsort()].tobytes()).digest()
