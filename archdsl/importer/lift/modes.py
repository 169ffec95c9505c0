"""Holds a module to computing the same in training and in evaluation, but for what it drops."""

from __future__ import annotations

from typing import Any

from archdsl.capture import Call, Trace, Value, substituted
from archdsl.importer.lift.flow import is_draw, needed
from archdsl.importer.listing import Inexpressible, Listing, Step
from archdsl.ir.ops.activations import Dropout, DropPath, Times

_OFF = {"training": False, "dropout_p": 0}


def _fingerprint(trace: Trace, training: bool) -> list[object]:
    """Of each output. In training, of what it would be if nothing were dropped."""
    known: dict[Value, object] = {value: place for place, value in enumerate(trace.inputs)}
    drawn: set[Value] = set()
    for call in needed(trace, trace.outputs):
        kept = [value for value in call.inputs if value not in drawn]
        is_masked = len(kept) < len(call.inputs)
        is_dropout = call.name.startswith("dropout") and (
            training or call.kwargs.get("training") is False
        )
        if is_dropout or (training and is_masked and kept and "mul" in call.name):
            known |= dict.fromkeys(call.outputs, known.get(kept[0]))
        elif training and (is_masked or is_draw(call)):
            drawn.update(call.outputs)
        else:
            number = hash(_spelled(call, known, training))
            known |= {value: hash((number, port)) for port, value in enumerate(call.outputs)}
    return [known.get(value) for value in trace.outputs]


def _spelled(call: Call, known: dict[Value, object], training: bool) -> str:
    off = _OFF if training else {}
    kwargs = {k: off.get(k, v) or 0 for k, v in call.kwargs.items()}
    given = substituted(
        (call.args, kwargs), Value, lambda v: [known.get(v, v.name or id(v.tensor))]
    )
    return f"{call.name}{given}"


def calls_alike(training: Trace, evaluation: Trace, listing: Listing) -> bool:
    """A quick way to tell. If it is false, they may still compute the same."""
    if any(isinstance(step.op, DropPath) and not step.op.rescale for step in listing.steps):
        return False
    return _fingerprint(training, True) == _fingerprint(evaluation, False)


def _in_evaluation(listing: Listing) -> list[tuple[Step, Any]]:
    """Each step with what it computes there, from which tensors."""
    numbers = {tensor: place for place, tensor in enumerate(listing.inputs.values())}
    found: list[tuple[Step, Any]] = []
    for step in listing.steps:
        op = step.op
        if isinstance(op, DropPath) and not op.rescale and op.p:
            op = Times(factor=1 - op.p)
        if isinstance(op, Dropout | DropPath):
            numbers[step.outputs[0]] = numbers[step.inputs[0]]
            continue
        options = {
            k: round(v, 9) if type(v) is float else v
            for k, v in op.values.items()
            if k != "dropout"
        }
        inputs = [numbers[t] for port, t in enumerate(step.inputs) if port not in op.size_ports]
        keys = [stored.key for stored in step.weights.values()]
        found.append((step, hash((op.name, repr(options), *inputs, *keys))))
        numbers |= {tensor: hash((found[-1][1], port)) for port, tensor in enumerate(step.outputs)}
    return found


def require_alike(trained: Listing, served: Listing) -> None:
    first, second = _in_evaluation(trained), _in_evaluation(served)
    for own, other in (first, second), (second, first):
        known = {number for _, number in other}
        for step, number in own:
            if number not in known:
                raise Inexpressible(
                    step.scope, "computes something else in evaluation than in training"
                )
