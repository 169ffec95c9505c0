"""Whether a filled model computes what its source does, and if not, where it first differs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

import torch

from archdsl.capture import Value
from archdsl.diagnostics import ArchError
from archdsl.ir.shapes import show
from archdsl.runtime.weights.flow import Flow, Sample, Use
from archdsl.runtime.weights.layers import Layer, Pairs

_WHOLE_LAYER = re.compile(r"conv(_transpose)?\dd|linear|(batch|layer|group|instance|rms)_norm")
_TOLERANCE = 1e-4
_GROWTH, _MOST_GROWTH = 20, 100


class Comparison:
    """Rounding grows gradually with depth, so a difference counts if it is a jump.

    `pairs` holds the layers that ran in the source: none, if it is TorchScript.
    """

    def __init__(self, ours: Flow, theirs: Flow, pairs: Pairs, coarsest: torch.dtype) -> None:
        self._ours, self._theirs, self._pairs = ours, theirs, pairs
        self._floor = max(_TOLERANCE, 8 * torch.finfo(coarsest).eps)
        self._rounding = 0.0
        self._idle = [x for x in ours.uses if theirs.uses and not x.fresh and x not in pairs]
        self._unknown = ours.after([x for x in ours.uses if x.fresh] + self._idle)

    @property
    def _limit(self) -> float:
        ceiling = max(self._floor, _MOST_GROWTH * _TOLERANCE)
        return min(max(self._floor, _GROWTH * self._rounding), ceiling)

    def check(self, backbone: bool) -> float | None:
        """The outputs' largest relative difference, or None if all depend on fresh layers.

        What goes into a fresh layer counts as an output.
        """
        if not all(sample.norms.isfinite().all() for _, sample in self._theirs.outputs):
            raise ArchError(
                "the source's output on the example is not finite, so nothing can be compared"
            )
        suspect = self._check_layers()
        self._check_idle()
        differences = []
        for what, sample, candidates in self._results(backbone):
            differences.append(min((difference(sample, x) for x in candidates), default=math.inf))
            if differences[-1] > self._limit:
                raise suspect or ArchError(
                    f"every layer with weights agrees with the source's, but {what} "
                    + (
                        f"is {percent(differences[-1])} off"
                        if differences[-1] < math.inf
                        else f"({show(sample.shape)}) has no counterpart"
                    ),
                    "the two differ after those layers, in an activation, a pool or a connection",
                )
        return max(differences, default=None)

    def _check_idle(self) -> None:
        """A source may leave out its auxiliary classifiers in evaluation, but nothing else."""
        reached = self._ours.after(self._idle)
        others = sum(
            reached.isdisjoint(self._ours.sources.get(x, ())) for x, _ in self._ours.outputs
        )
        if self._idle and others < min(len(self._theirs.outputs), len(self._ours.outputs)):
            raise ArchError(
                f"the first layer that differs is `{self._idle[0].name}`: "
                "the source has weights for it, but does not run it"
            )

    def _results(self, backbone: bool) -> Iterable[tuple[str, Sample, Iterable[Sample]]]:
        ours, theirs = self._ours, self._theirs

        def is_known(value: Value) -> bool:
            return self._unknown.isdisjoint(ours.sources.get(value, ()))

        for number, (value, sample) in enumerate(ours.outputs, 1):
            what = "the output" if len(ours.outputs) == 1 else f"output {number}"
            if is_known(value) and backbone:
                yield what, ours.samples.get(value, sample), theirs.samples.values()
            elif is_known(value):
                yield what, sample, [output for _, output in theirs.outputs]
        for layer, (use, *_) in ours.uses.items():
            if layer.fresh and is_known(use.input) and any(use.sources):
                what = f"the input of `{layer.name}`"
                yield what, ours.samples[use.input], theirs.samples.values()

    def _check_layers(self) -> ArchError | None:
        """Raises at a layer that cannot be right, and returns the first that only may be wrong.

        Outputs alone would miss a branch whose scale is still zero. But the same network may apply
        a linear layer or a norm before or after it picks a token, or a shared layer in any order.
        """
        suspect = None
        for layer, (use, *again) in self._ours.uses.items():
            if layer in self._unknown or layer not in self._pairs:
                continue
            source = self._pairs[layer]
            other, *other_again = self._theirs.uses[source]
            if not all(x.alone and _WHOLE_LAYER.fullmatch(x.call.name) for x in (use, other)):
                continue
            a, b = (
                self._ours.samples[use.call.outputs[0]],
                self._theirs.samples[other.call.outputs[0]],
            )
            if (distance := difference(a, b)) <= self._limit:
                self._rounding = max(self._rounding, distance)
            elif not is_rearranged(a, b, self._floor):
                suspect = suspect or self._describe(layer, source, use, other, distance)
                same_work = distance < math.inf or _shrinkage(use) != _shrinkage(other)
                if same_work and not (again or other_again):
                    raise suspect
        return suspect

    def _describe(
        self, ours: Layer, theirs: Layer, use: Use, other: Use, distance: float
    ) -> ArchError:
        sizes = [show(x.call.outputs[0].shape[1:]) for x in (use, other)]
        message = f"the first layer that differs is `{ours.name}`: it " + (
            f"is {percent(distance)} off the source's `{theirs.name}`"
            if distance < math.inf
            else f"gives {sizes[0]}, and the source's `{theirs.name}` gives {sizes[1]}"
        )
        a, b = self._ours.samples.get(use.input), self._theirs.samples.get(other.input)
        if a and b and difference(a, b) > self._limit and not is_rearranged(a, b, self._floor):
            before = next(
                (f"`{x.name}`" for x in reversed(self._ours.uses) if x in use.sources), "the input"
            )
            return ArchError(
                message,
                f"its input differs already, so look between {before} and it: "
                "at an activation, a pool, a padding or a connection",
            )
        layers = [
            f"{type(m).__name__}({m.extra_repr()})"
            for m in (x.call.scope.module for x in (use, other))
        ]
        return ArchError(message, f"the model has {layers[0]}, and the source has {layers[1]}")


def _shrinkage(use: Use) -> float:
    return math.prod(use.input.shape) / max(1, math.prod(use.call.outputs[0].shape))


def relative(a: torch.Tensor, b: torch.Tensor) -> float:
    a, b = a.double(), b.double()
    distance = float((a - b).norm() / b.norm().clamp_min(torch.finfo(torch.float32).tiny))
    return distance if math.isfinite(distance) else 1.0


def difference(a: Sample, b: Sample) -> float:
    """Relative to the second, and infinite for another size."""
    if math.prod(a.shape) != math.prod(b.shape) or len(a.values) != len(b.values):
        return math.inf
    return relative(a.values, b.values)


def is_rearranged(a: Sample, b: Sample, tolerance: float) -> bool:
    """Whether they are the same values with the axes in another order."""
    return math.prod(a.shape) == math.prod(b.shape) and relative(a.norms, b.norms) <= tolerance / 10


def percent(fraction: float) -> str:
    return f"{float(f'{100 * fraction:.2g}'):g}%"
