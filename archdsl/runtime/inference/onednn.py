"""torch's private operators for oneDNN convolutions with packed weights, behind one check."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

Geometry = tuple[list[int], list[int], list[int], int]
"""Padding, stride, dilation and groups."""

_SHAPES_KEPT = 1024


class Operators(NamedTuple):
    pack: Any
    layout: Any
    convolve: Any
    accumulate: Any


def pointwise(groups: int) -> Geometry:
    return [0, 0], [1, 1], [1, 1], groups


@cache
def operators() -> Operators:
    private = torch.ops.mkldnn
    return Operators(
        private._reorder_convolution_weight,
        private._get_mkldnn_serialized_md,
        private._convolution_pointwise.default,
        private._convolution_pointwise_.binary,
    )


@cache
def available() -> bool:
    """Whether this torch has the operators, and they mean what is expected of them."""
    one, geometry = torch.ones(1, 1, 1, 1, dtype=torch.float32, device="cpu"), pointwise(1)
    try:
        weight = Packed(lambda: one * 2, geometry).for_input(one.shape)
        y = operators().convolve(one, weight, None, *geometry, "relu", [], "")
        operators().accumulate(y, one, weight, None, *geometry, "add", None, "relu", [], None)
    except (AttributeError, RuntimeError):
        return False
    return bool(y == 4)


class Packed:
    """A convolution's weights in the layouts that oneDNN has asked for, each held once.

    The layout depends on the input's shape and the thread count in ways that only packing
    reveals. Given another layout, oneDNN converts it on every call, which can take seconds.
    """

    def __init__(self, weights: Callable[[], Tensor], geometry: Geometry) -> None:
        self._weights, self._geometry = weights, geometry
        self._by_layout: dict[tuple[int, ...], Tensor] = {}
        self._by_shape: dict[torch.Size, Tensor] = {}

    def for_input(self, shape: torch.Size) -> Tensor:
        packed = self._by_shape.get(shape)
        if packed is None:
            if len(self._by_shape) >= _SHAPES_KEPT:
                self._by_shape.clear()
            new = operators().pack(self._weights(), *self._geometry, list(shape))
            layout = tuple(operators().layout(new).tolist())
            packed = self._by_shape[shape] = self._by_layout.setdefault(layout, new)
        return packed
