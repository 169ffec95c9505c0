"""Which of archdsl's operations a torch call is. Each operation's class says how to tell."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from archdsl.capture.record import Call, Value
from archdsl.diagnostics import Fault
from archdsl.ir.op import Op
from archdsl.ir.ops import OPS
from archdsl.ir.shapes import Map, Vector

_CANDIDATES: dict[str, list[type[Op]]] = {}
for _kind in OPS.values():
    for _function in vars(_kind).get("torch_calls", "").split():
        _CANDIDATES.setdefault(_function, []).append(_kind)


class Use(NamedTuple):
    """An operation as one call uses it. `weights` go by the names of torch's parameters."""

    op: Op
    weights: Mapping[str, Value]
    training: bool


def recognise(call: Call) -> Use | None:
    """None if no operation is the call, with all of its arguments.

    Its first tensor is its input, and is taken for a batch of maps or, with two axes, of vectors.
    """
    name, shape = call.name.removesuffix("_"), call.inputs[0].shape[1:] if call.inputs else ()
    if not shape or (name.endswith(("1d", "2d", "3d")) and len(shape) != int(name[-2]) + 1):
        return None
    for kind in _CANDIDATES.get(name, ()):
        parameters = kind.torch_parameters.split()
        given = dict(zip(parameters, call.args, strict=False)) | call.kwargs
        if len(call.args) > len(parameters) or not given.keys() <= set(parameters):
            continue
        if given.get("input", call.inputs[0]) is not call.inputs[0]:
            continue
        given = {key: tuple(v) if isinstance(v, list | tuple) else v for key, v in given.items()}
        try:
            stated = {key: v for key, v in given.items() if v is not None}
            op = kind.from_torch(stated | {"function": name})
            op = op and op.fitted(Map(shape) if shape[1:] else Vector(shape))
        except Fault:  # It has an option that a spec could not give.
            continue
        if op:
            tensors = {key: v for key, v in given.items() if isinstance(v, Value)}
            weights = {key: v for key, v in tensors.items() if key not in ("input", "other")}
            return Use(op, weights, bool(given.get("training")))
    return None
