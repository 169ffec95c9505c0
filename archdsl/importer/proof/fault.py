"""Where a module first leaves the path of another that should compute the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from archdsl.capture import Call, Trace, Value, trace
from archdsl.runtime.weights.comparison import difference, is_rearranged
from archdsl.runtime.weights.flow import Sample, Sampler

_TOLERANCE = 2e-5
_TELLING = 4
"""A tensor with no more values than this could match another by chance."""


class Sampled(NamedTuple):
    trace: Trace
    samples: dict[Value, Sample]


def sampled(model: nn.Module, inputs: Sequence[Tensor], run: Callable[..., object]) -> Sampled:
    samples: dict[Value, Sample] = {}
    return Sampled(trace(model, inputs, forward=run, observer=Sampler(samples)), samples)


def first_fault(ours: Sampled, theirs: Sampled) -> Call | None:
    """The first call whose result the source never has, and that leads to nothing that it has.

    A result in between may well be missing, as the source may do two calls' work in one.
    """
    by_size: dict[int, list[Sample]] = {}
    for sample in theirs.samples.values():
        by_size.setdefault(math.prod(sample.shape), []).append(sample)

    def is_found(value: Value) -> bool:
        size, sample = math.prod(value.shape), ours.samples.get(value)
        return sample is not None and any(
            difference(sample, other) <= _TOLERANCE
            or (size > _TELLING and is_rearranged(sample, other, _TOLERANCE))
            for other in by_size.get(size, ())
        )

    flowing, calls = set(ours.trace.inputs), []
    for call in ours.trace.calls:
        if not flowing.isdisjoint(call.inputs) and not call.name.startswith("new_"):
            flowing.update(call.outputs)
            calls.append(call)
    sound: set[Value] = set()
    first = None
    for call in reversed(calls):
        if any(value in sound or is_found(value) for value in call.outputs):
            sound.update(call.inputs)
        elif call.outputs:
            first = call
    return first
