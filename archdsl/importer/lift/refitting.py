"""Fits what was lifted on another input to the example.

A grid of one window, say, does not show that the module cuts windows and shifts them.
"""

from __future__ import annotations

from collections import Counter

from archdsl.capture import Trace
from archdsl.diagnostics import Fault
from archdsl.importer.lift.flow import RESHAPES, name_of, twins
from archdsl.importer.listing import Listing
from archdsl.ir.ops.attention import RelativeBias
from archdsl.ir.ops.axes import ByOffset
from archdsl.ir.ops.channels import Flatten, Reshape
from archdsl.ir.ops.patterned import Rearrange
from archdsl.ir.ops.sources import Parameter
from archdsl.ir.ops.tokens import ConcatTokens, Regrouping, SkipTokens, Token


def _work(listing: Listing) -> Counter[object]:
    """What it computes and picks, whatever the layouts."""
    found: Counter[object] = Counter()
    for step in listing.steps:
        op = step.op
        found.update([(stored.key, stored.part) for stored in step.weights.values()])
        moves = isinstance(op, Regrouping | Rearrange | Flatten | Reshape)
        picks = isinstance(op, ConcatTokens | SkipTokens | Token)
        if picks or not (moves or isinstance(op, Parameter | ByOffset | RelativeBias)):
            found[
                step.scope.path, op.category.replace("linear", "conv"), step.outputs[0].shape.size
            ] += 1
    return found


def refitted(other: Listing, example: Listing) -> Listing | None:
    """None unless it holds no size, and does the same work on the example's input."""
    if other.held:
        return None
    for tensor, own in zip(other.inputs.values(), example.inputs.values(), strict=True):
        tensor.shape = own.shape
    for step in other.steps:
        before = [tensor.shape for tensor in step.inputs]
        try:
            step.op = step.op.fitted(*before)
            for tensor, shape in zip(step.outputs, step.op.outputs(*before), strict=True):
                tensor.shape = shape
        except Fault:
            return None

    def counts(listing: Listing) -> int:
        return sum([step.op.params(*[t.shape for t in step.inputs]) for step in listing.steps])

    return other if _work(other) == _work(example) and counts(other) == counts(example) else None


def hides_axes(example: Trace, other: Trace) -> bool:
    """Whether a reshape makes an axis that has a size of 1 on the example only."""
    return any(
        name_of(call) in RESHAPES and size == 1 < longer and len(call.inputs[0].shape) < len(shape)
        for call, twin in twins(example, other).items()
        for shape in [value.shape for value in call.outputs[:1]]
        for size, longer in zip(shape, twin.outputs[0].shape, strict=True)
    )
