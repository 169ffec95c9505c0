"""Rewrites a trace so that a write through a slice is an assignment to the whole tensor."""

from __future__ import annotations

from dataclasses import replace

import torch

from archdsl.capture import Call, Trace, Value, substituted


def with_assignments(trace: Trace) -> Trace:
    """`x[i].relu_()` becomes `x[i] = x[i].relu_()`, which gives `x` a new value."""
    sliced = {
        call.outputs[0]: call for call in trace.calls if call.name == "__getitem__" and call.outputs
    }
    if not any(value in sliced for call in trace.calls for value in call.written):
        return trace
    last_read = {value: place for place, call in enumerate(trace.calls) for value in call.inputs}
    last_read |= dict.fromkeys(trace.outputs, len(trace.calls))
    newest: dict[Value, Value] = {}
    calls: list[Call] = []

    def current(value: Value) -> Value:
        return current(newest[value]) if value in newest else value

    for place, (call, after) in enumerate(zip(trace.calls, [*trace.calls[1:], None], strict=True)):
        args, kwargs = substituted((call.args, call.kwargs), Value, current)
        calls.append(
            replace(call, args=args, kwargs=kwargs, written=tuple(map(current, call.written)))
        )
        taken = sliced.get(call.written[0]) if call.written and call.outputs else None
        if not taken or taken.inputs[0].root is not call.written[0].root:
            continue
        sliced[call.outputs[0]] = taken
        if after and after.name == "__setitem__" and after.args[2] is call.outputs[0]:
            continue
        if last_read[taken.inputs[0]] <= place:
            continue
        whole = current(taken.inputs[0])
        newest[whole] = replace(whole, tensor=None, name="", base=whole.root)
        given = (whole, taken.args[1], call.outputs[0])
        function = torch.Tensor.__setitem__
        calls.append(
            Call(function, "__setitem__", given, {}, call.scope, (whole,), (newest[whole],))
        )
    return Trace(trace.inputs, calls, substituted(trace.result, Value, current))
