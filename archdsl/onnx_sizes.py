"""Finds which inputs of a module may have other sizes, and holds an ONNX file to it at those."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from archdsl.api import Network
from archdsl.capture import leaves
from archdsl.diagnostics import ArchError
from archdsl.ir.shapes import Shape, Vector, show

Axes: TypeAlias = dict[str, list[int]]
"""The free axes of some inputs, counted with the batch in front."""

_CHANGES = (1, -3, 2, -2, 4, -4, 8, -8, 16, -16, 32, -32, 64, -64, 128)
_NEAR_SIZES = 2


class Case(NamedTuple):
    inputs: dict[str, Tensor]
    outputs: tuple[Tensor, ...]


def other_sizes(
    net: Network, model: nn.Module, samples: Mapping[str, Tensor]
) -> tuple[Axes, list[Case]]:
    """The axes that can change, and a few other sizes that the module takes, with its results."""

    @torch.no_grad()
    def taken(axes: Axes, changes: Iterable[tuple[float, int]]) -> Iterator[Case]:
        for change in changes:
            inputs = {n: _resized(x[:1], axes.get(n, ()), *change) for n, x in samples.items()}
            if any(x.shape[1:] != samples[name].shape[1:] for name, x in inputs.items()):
                with suppress(RuntimeError, ValueError, IndexError, AssertionError):
                    yield Case(inputs, tuple(leaves(model(*inputs.values()), Tensor)))

    for axes in _choices(dict(zip(samples, net.ir.input_shapes, strict=False))):
        # A few pixels more may only be lost to a stride.
        if far := [*taken(axes, [(0.5, 0), (2, 0)])]:
            return axes, [*far, *islice(taken(axes, [(1, c) for c in _CHANGES]), _NEAR_SIZES)]
    raise ArchError(
        f"`{net.name}` takes no other size than {show(net.input_shape)}, as happens when a "
        "`linear` follows `flatten`, or there is a weight for each position",
        "leave out --dynamic-size, and choose the size with --set input=…",
    )


def _choices(shapes: Mapping[str, Shape]) -> Iterator[Axes]:
    """All inputs, and then each by itself: first with the vectors of their length, as masks are."""
    sized = [name for name, shape in shapes.items() if not isinstance(shape, Vector)]
    for names in [sized, *([name] for name in sized if len(sized) > 1)]:
        axes = {
            n: [axis for axis in range(1, len(shapes[n]) + 1) if axis != shapes[n].channel_dim]
            for n in names
        }
        lengths = [shapes[name].positions for name in names]
        if masks := {n: [1] for n in shapes if n not in sized and tuple(shapes[n]) in lengths}:
            yield axes | masks
        yield axes


def _resized(x: Tensor, axes: Sequence[int], factor: float, change: int) -> Tensor:
    """Its values over again, with each axis scaled, and grown by a multiple of `change`."""
    for times, axis in enumerate(axes, 1):
        if (length := int(factor * x.shape[axis]) + times * change) > 1:
            x = x.index_select(axis, torch.arange(length) % x.shape[axis])
    return x


def require_agreement(net: Network, content: bytes, cases: Sequence[Case]) -> None:
    """The exporter follows the branches that the sample's size takes, and does not say so."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    for inputs, outputs in cases:
        try:
            found = session.run(None, {name: x.numpy() for name, x in inputs.items()})
        except Exception:  # Its errors have no base of their own.
            found = []
        if not found or not all(map(_is_close, map(torch.from_numpy, found), outputs)):
            size = show(next(iter(inputs.values())).shape[1:])
            raise ArchError(
                f"`{net.name}` cannot be written with a free size: torch's exporter fixes a "
                f"size inside it, so at {size} the file would not give what the module gives",
                "leave out --dynamic-size, and write a file for each size with --set input=…",
            )


def _is_close(got: Tensor, wanted: Tensor) -> bool:
    return got.shape == wanted.shape and bool((got - wanted).norm() <= 1e-3 * wanted.norm() + 1e-12)
