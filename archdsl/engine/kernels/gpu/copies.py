"""Many small tensors in one launch: each padded or cut, converted and rearranged."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
import triton.language as tl
from torch import Tensor

from archdsl.capture import Value
from archdsl.engine.kernels.gpu import MOST_COPIES
from archdsl.engine.kernels.gpu.launch import Block, ceiling, kernel, launch, wait

_STEP, _FIELDS = tl.constexpr(1024), tl.constexpr(16)


@kernel
def _copy(
    sources: "tuple[Block, ...]", targets: "tuple[Block, ...]", table: Block, EARLY: tl.constexpr
) -> None:
    wait(EARLY)
    starts = tl.load(table + tl.arange(0, len(sources)) * _FIELDS)
    which = tl.sum((starts <= tl.program_id(0)).to(tl.int32)) - 1
    source, target = sources[0], targets[0]
    for i in tl.static_range(1, len(sources)):
        source = tl.where(which == i, sources[i], source)
        target = tl.where(which == i, targets[i], target)
    entry = table + which * _FIELDS
    places = (tl.program_id(0) - tl.load(entry)) * _STEP + tl.arange(0, _STEP)
    rest, offsets, inside = places, tl.zeros((_STEP,), tl.int32), places < tl.load(entry + 1)
    exists = inside
    for axis in tl.static_range(4):
        size, index = tl.load(entry + 2 + 3 * axis).to(tl.uint32), rest
        if axis < 3:
            rest = (index.to(tl.uint32) // size).to(tl.int32)
            index -= rest * size.to(tl.int32)
        exists &= index < tl.load(entry + 3 + 3 * axis)
        offsets += index * tl.load(entry + 4 + 3 * axis)
    tl.store(target + places, tl.load(source + offsets, exists, 0.0), inside)


class Copier:
    """Fills dense tensors from others of up to four axes, with zeros where those are smaller."""

    def __init__(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        self._targets, self._programs, rows = targets, 0, []
        for source, target in zip(sources, targets, strict=True):
            limits, steps, shape = source.shape, source.strides, target.shape
            axes = sorted(range(len(shape)), key=target.strides.__getitem__)
            row = [n for axis in axes for n in (shape[axis], limits[axis], steps[axis])]
            rows.append([self._programs, prod(shape), *row, *[1, 1, 0] * (4 - len(shape)), 0, 0])
            self._programs += ceiling(prod(shape), _STEP.value)
        rows += [[self._programs] * _FIELDS.value] * (MOST_COPIES - len(rows))
        self._table = torch.tensor(rows, dtype=torch.int32, device=targets[0].device)

    def __call__(self, sources: Sequence[Tensor]) -> list[Tensor]:
        first = sources[0]
        targets = [
            first.new_empty_strided(v.shape, v.strides, dtype=v.dtype) for v in self._targets
        ]
        spare = MOST_COPIES - len(sources)
        tensors = (*sources, *[first] * spare), (*targets, *targets[:1] * spare)
        launch(_copy, first.device, self._programs, *tensors, self._table)
        return targets
