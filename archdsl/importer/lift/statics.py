"""Parameters and constants as tensors of the spec, for where no layer takes them in."""

from __future__ import annotations

from dataclasses import replace

import torch

from archdsl.capture import Value
from archdsl.importer.lift.flow import reshaped_weight, shortest
from archdsl.importer.lift.lifter import Lifter
from archdsl.importer.lift.views import Group, Refusal, View, fresh, size_of
from archdsl.importer.listing import Stored
from archdsl.ir.ops.sources import ConstantTable, Indices, Parameter

LONGEST_TABLE = 1024


def start_of(value: Value) -> float | None:
    """The one number that all of a parameter holds, if its values are there."""
    if value.tensor is None or value.tensor.is_meta:
        return None
    first = value.tensor.detach().flatten()[:1].cpu()
    return shortest(first)[0] if bool((value.tensor == first.item()).all()) else None


def parameter_view(lifter: Lifter, value: Value) -> View:
    if not lifter.flow.is_parameter(value):
        raise Refusal("uses a parameter that it changes, or that the model does not own")
    axes = tuple(map(fresh, value.shape))
    layout = [group for group in axes if group] or [()]
    layout[3:] = [sum(layout[3:], ())] if layout[3:] else []
    shape = tuple(map(size_of, layout))
    start = start_of(value)
    init = "normal(0.02)" if start is None else start
    op = Parameter(shape=shape, init=init, kind="map" if shape[1:] else "auto")
    tensor = lifter.source(op, {"weight": reshaped_weight(Stored(value.name), shape)})
    return View(tensor, tuple(layout), axes)


def repeats_along(table: torch.Tensor, dim: int) -> bool:
    first = table.narrow(dim, 0, 1)
    return table.stride(dim) == 0 or bool((table == first).all())


def table_view(lifter: Lifter, table: torch.Tensor) -> View:
    """Axes along which it repeats are left out of the table."""
    axes: list[Group] = []
    real: Group = ()
    batch = lifter.batch.size
    for dim, size in enumerate(table.shape):
        axes.append(fresh(size))
        if size > 1 and repeats_along(table, dim):
            table = table.narrow(dim, 0, 1)
            continue
        may_hold_batch = dim == 0 and size > batch and not size % batch
        if may_hold_batch and repeats_along(table.unflatten(0, (batch, -1)), 0):
            table, axes[0] = table[: size // batch], fresh(batch) + fresh(size // batch)
        real += axes[-1][-1:]
    count = table.numel()
    if count > 2 and torch.equal(table.flatten().double(), torch.arange(count).double()):
        return View(lifter.source(Indices(count=count)), (real,), tuple(axes))
    if count > LONGEST_TABLE:
        raise Refusal(f"uses a fixed table of {count:,} numbers")
    if table.is_complex() or not bool(table.isfinite().all()):
        raise Refusal("uses a fixed table that is not all finite real numbers")
    tensor = lifter.source(ConstantTable(table=tuple(shortest(table))))
    return View(tensor, (real,), tuple(axes))


def number_view(lifter: Lifter, number: float) -> View:
    return replace(table_view(lifter, torch.tensor(number, dtype=torch.float64)), axes=())
