"""The tracer: runs a module once, and lists the torch calls that its `forward` really made.

    found = trace(model, (x,))
    for call in found.calls:  # In running order.
        print(call.scope.path, call.name, call.inputs, call.outputs)

The pass is real, on real or meta tensors, so `isinstance`, shapes, strides and autocast are what
they always are. It leaves the module's tensors and torch's random generators as they were.
"""

from archdsl.capture.record import Call, Scope, Trace, Value, leaves, substituted
from archdsl.capture.tracer import Observer, trace

__all__ = ["Call", "Observer", "Scope", "Trace", "Value", "leaves", "substituted", "trace"]
