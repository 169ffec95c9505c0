"""Fits a first convolution to other input channels, and positions to another size of input."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archdsl.ir.flat import flatten
from archdsl.ir.ops.embeddings import Positions
from archdsl.ir.shapes import Tokens
from archdsl.runtime.module import graph_of
from archdsl.runtime.weights.layers import Adapter, Layer, other_channels, trimmed

_MODES = {1: "linear", 2: "bicubic", 3: "trilinear"}


def adapters(model: nn.Module, ours: list[Layer]) -> dict[Layer, Adapter]:
    """The layers that can be fitted to another input."""
    found: dict[Layer, Adapter] = {}
    is_first = True
    for layer in ours:
        weight = layer.main.tensor
        if layer.is_bare or weight.dim() < 2:
            continue
        module = model.get_submodule(layer.main.key.rpartition(".")[0])
        if type(module).__name__ == "SequencePositions":
            found[layer] = _FirstPositions(weight)
        elif type(module).__name__ == "Positions":
            found[layer] = _Positions(weight, _sides(module, weight))
        elif is_first and isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            found |= {layer: _Channels(weight)} if module.groups == 1 else {}
        is_first = False
    return found


def _sides(module: nn.Module, table: Tensor) -> tuple[int, ...]:
    """The grid that a table's tokens come from. Without the network's graph, it is a square."""
    if table.dim() > 2:
        return tuple(table.shape[:-1])
    graph = graph_of(module)
    layers = {layer.name: layer for layer in flatten(graph).layers} if graph else {}
    for layer in layers.values():
        if isinstance(layer.op, Positions) and layer.shape == table.shape:
            while isinstance(shape := layer.input_shapes[0], Tokens) and len(shape) == 2:
                if layer.inputs[0] not in layers:
                    break
                layer = layers[layer.inputs[0]]
            sides = shape.positions if isinstance(shape, Tokens) else shape[1:]
            return sides if sides and math.prod(sides) <= len(table) else (len(table),)
    return (math.isqrt(len(table)),) * 2


@dataclass(frozen=True)
class _Channels:
    """Gives the same result on an image with repeated channels.

    For fewer channels the filters are summed. For more, each is divided among its copies.
    """

    own: Tensor
    purpose = "to fit it to the model's input channels"
    keeps_outputs = True

    def takes(self, given: Tensor) -> bool:
        return other_channels(self.own, given)

    def fitted(self, given: Tensor) -> Tensor:
        channels, had = self.own.shape[1], given.shape[1]
        if channels < had:
            return torch.stack([given[:, i::channels].sum(1) for i in range(channels)], 1)
        shares = [given[:, i] / len(range(i, channels, had)) for i in range(had)]
        return torch.stack([shares[i % had] for i in range(channels)], 1)


@dataclass(frozen=True)
class _FirstPositions:
    """A shorter text has the first positions of a longer one."""

    own: Tensor
    purpose = "to keep its first positions"
    keeps_outputs = True

    def takes(self, given: Tensor) -> bool:
        shape = trimmed(given)
        return shape[1:] == self.own.shape[1:] and shape[0] > len(self.own)

    def fitted(self, given: Tensor) -> Tensor:
        return given.reshape(-1, self.own.shape[1])[: len(self.own)]


@dataclass(frozen=True)
class _Positions:
    """Resizes the positions of a grid as an image. Those of class tokens, before it, are kept."""

    own: Tensor
    sides: tuple[int, ...]
    purpose = "to resize it to the model's input"
    keeps_outputs = False

    @property
    def _kept(self) -> int:
        return math.prod(self.own.shape[:-1]) - math.prod(self.sides)

    def _sides_of(self, given: Tensor) -> tuple[int, ...] | None:
        """The grid of a flat table is square, or else of the model's proportions."""
        shape, rank = trimmed(given), len(self.sides)
        if len(shape) < 2 or shape[-1] != self.own.shape[-1]:
            return None
        if len(shape) > 2:
            return shape[:-1] if len(shape) == rank + 1 and not self._kept else None
        count = shape[0] - self._kept
        for model in ((1,) * rank, self.sides) if count > 0 else ():
            scale = (count / math.prod(model)) ** (1 / rank)
            if math.prod(sides := tuple(round(side * scale) for side in model)) == count:
                return sides
        return None

    def takes(self, given: Tensor) -> bool:
        return trimmed(given) != trimmed(self.own) and self._sides_of(given) is not None

    def fitted(self, given: Tensor) -> Tensor:
        rows = given.reshape(-1, self.own.shape[-1])
        image = rows[self._kept :].T.reshape(1, rows.shape[1], *self._sides_of(given) or ())
        image = F.interpolate(image, self.sides, mode=_MODES[len(self.sides)])
        return torch.cat([rows[: self._kept], image[0].flatten(1).T])
