"""Lifts and structures a model, with an `extern` for each module that the language cannot say."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from archdsl.capture import Call, Scope, Trace, Value
from archdsl.diagnostics import listed
from archdsl.importer.lift import lift
from archdsl.importer.lift.flow import enclosing, needed, operands
from archdsl.importer.listing import Inexpressible, Listing, Step, Tensor
from archdsl.importer.sealing import Ends, sealed
from archdsl.importer.structure import Structured, structure
from archdsl.importer.subject import Subject, tensors_of
from archdsl.importer.tracing import Passes, Tracing
from archdsl.ir.ops.opaque import Opaque
from archdsl.ir.shapes import Ids, Shape, written
from archdsl.runtime.weights.formats import first_line

_NAMED = 3
_AXES = 4


class Port(NamedTuple):
    """Which of a module's results an `extern` layer gives."""

    module: nn.Module
    place: int
    ends: Ends


class Draft(NamedTuple):
    """A spec that is not proved yet. With `holds_size`, it has sizes of the example in it."""

    passes: Passes
    written: Structured
    ports: dict[Step, Port]
    holds_size: bool
    remarks: list[str]


def draft(tracing: Tracing, passes: Passes) -> Draft:
    """A module that is refused is sealed, or else the one around it, and all is traced again."""
    subject = tracing.subject
    reasons = {
        path: "is TorchScript"
        for path, module in subject.model.named_modules()
        if isinstance(module, torch.jit.ScriptModule)
    }
    reasons |= dict.fromkeys(tracing.drawing(), "draws random numbers outside torch")
    reasons |= dict.fromkeys(tracing.remembering(), "keeps a state from one call to the next")
    while True:
        reasons = {p: r for p, r in reasons.items() if not any(_holds(o, p) for o in reasons)}
        if reasons:
            passes = tracing.passes([*reasons])
        try:
            return _attempt(subject, passes, reasons)
        except Inexpressible as first:
            if "" in reasons:
                raise
            before = {*reasons}
            for refusal in (first, *first.others):
                scopes = [*enclosing(refusal.scope)]
                free = next(scope for scope in scopes if scope.path not in before)
                inner = [r for path, r in reasons.items() if _holds(free.path, path)]
                reasons.setdefault(free.path, [*inner, refusal.reason][0])


def _holds(outer: str, path: str) -> bool:
    return path != outer and (not outer or path.startswith(f"{outer}."))


def _attempt(subject: Subject, passes: Passes, reasons: dict[str, str]) -> Draft:
    trace = passes.training or passes.evaluation
    root, calls = Scope("", subject.model, None), needed(trace, trace.outputs)
    keys = {key for call in calls for key in _parameters_in(call)}
    try:
        if "" in reasons:
            listing = _whole(subject, trace, root)
        else:
            _check_hidden(subject, trace, calls, root)
            listing = lift(passes.evaluation, passes.training, passes.other, {*reasons})
            _check_held(listing, calls)
        listing.inputs = dict(zip(subject.input_names, listing.inputs.values(), strict=True))
        ports = _one_output_each(subject, listing, trace, calls)
        result = structure(listing)
    except Inexpressible:
        raise
    except Exception as error:  # Whatever went wrong, the figure and the table are still due.
        reason = first_line(error)
        raise Inexpressible(root, f"is more than archdsl can follow ({reason})") from error
    remarks = [*passes.remarks, *_about_externs(result, reasons)]
    remarks += _about_count(subject.model, keys, result.network.params)
    return Draft(passes, result, ports, bool(listing.held), remarks)


def _parameters_in(call: Call) -> list[str]:
    return [v.name for v in operands(call) if v.name and isinstance(v.tensor, nn.Parameter)]


def _check_hidden(subject: Subject, trace: Trace, calls: list[Call], root: Scope) -> None:
    """Refuses where the trace has a gap, as a compiled function or a sealed decision leaves."""
    own, before = set(map(id, tensors_of(subject.model))), root
    for call in [*trace.calls, None]:
        scope = call.scope if call else root
        for value in call.inputs if call else trace.outputs:
            if value.tensor is not None and value.tensor.is_meta and id(value.tensor) not in own:
                around = [*enclosing(before)]
                common = next((s for s in enclosing(scope) if s in around), root)
                raise Inexpressible(common, "runs code that is hidden from Python")
        before = scope
    for call in calls:
        if (function := sealed(call)) and (function.gives_decision or not call.outputs):
            raise Inexpressible(call.scope, "may branch on its data")


def _check_held(listing: Listing, calls: list[Call]) -> None:
    """Refuses where a parameter is in no step, as when only an `extern` is handed what it makes."""
    held = {stored.key for step in listing.steps for stored in step.weights.values()}
    held |= {v.name for c in calls if (f := sealed(c)) for v in c.inputs[len(f.ends.inputs) :]}
    lost: set[Value] = set()
    for call in calls:
        missing = [key for key in _parameters_in(call) if key not in held]
        if missing or not lost.isdisjoint(call.inputs):
            if sealed(call):
                raise Inexpressible(call.scope, "is handed a tensor that is made from weights")
            lost.update(call.outputs)


def _shape(value: Value, batch: int) -> Shape:
    sizes = (value.shape[1:] if value.shape[:1] == (batch,) else value.shape) or (1,)
    return written(sizes if len(sizes) <= _AXES else (math.prod(sizes),))


def _whole(subject: Subject, trace: Trace, root: Scope) -> Listing:
    """The last resort, which takes any inputs and outputs."""
    batch = trace.inputs[0].shape[0]
    inputs = [
        Tensor(_shape(x, batch) if x.dtype.is_floating_point or x.shape[2:] else Ids(x.shape[1:]))
        for x in trace.inputs
    ]
    outputs = {name: Tensor(_shape(y, batch)) for name, y in trace.result.items()}
    op = Opaque(subject.name, [y.shape for y in outputs.values()])
    step = Step(op, (*inputs,), (*outputs.values(),), root)
    return Listing(subject.name, {str(n): x for n, x in enumerate(inputs)}, [step], outputs)


def _one_output_each(
    subject: Subject, listing: Listing, trace: Trace, calls: list[Call]
) -> dict[Step, Port]:
    """Gives each opaque step its count, in which tied parameters are only once, and one result.

    Any further result gets a step of its own, without parameters.
    """
    read = {*trace.outputs, *[value for call in calls for value in call.inputs]}
    by_scope = {call.scope.path and call.scope: call for call in calls if sealed(call)}
    parameters = dict(subject.model.named_parameters())
    counted = {parameters.get(s.key) for step in listing.steps for s in step.weights.values()}
    counts: dict[nn.Module, int] = {}
    ports: dict[Step, Port] = {}
    steps: list[Step] = []
    for step in listing.steps:
        if not isinstance(step.op, Opaque):
            steps.append(step)
            continue
        call, module = by_scope[step.scope.path and step.scope], step.scope.module
        function = sealed(call)
        assert function
        if module not in counts:
            counts[module] = sum([p.numel() for p in {*module.parameters()} - counted])
            counted.update(module.parameters())
        places = [place for place, value in enumerate(call.outputs) if value in read]
        if not step.scope.path:
            places = [*range(len(step.outputs))]
        for n, (place, tensor) in enumerate(zip(places, step.outputs, strict=True)):
            title = f"{step.op.title}_result{n + 1}" if n else step.op.title
            scope = Scope(step.scope.path, nn.Identity(), step.scope.parent) if n else step.scope
            op = Opaque(title, [tensor.shape], 0 if n else counts[module])
            steps.append(part := Step(op, step.inputs, (tensor,), scope))
            ports[part] = Port(module, place, function.ends)
    listing.steps = steps
    return ports


def _some(names: Iterable[str]) -> str:
    shown = [f"`{name}`" for name in dict.fromkeys(names)]
    return listed([*shown[:_NAMED], f"{len(shown) - _NAMED} more"] if shown[_NAMED:] else shown)


def _about_externs(result: Structured, reasons: dict[str, str]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for step in result.layers:
        module, path = step.scope.module, step.scope.path
        if isinstance(step.op, Opaque) and step.op.title == type(module).__name__:
            groups.setdefault((step.op.title, reasons.get(path, "")), []).append(path)
    for (title, reason), paths in groups.items():
        where = f", at {_some(paths)}," if any(paths) else ""
        yield f"`{title}`{where} becomes an `extern`, because it {reason}"


def _about_count(model: nn.Module, used: set[str], counted: int) -> Iterator[str]:
    sizes = {key: p.numel() for key, p in model.named_parameters()}
    if unused := [key for key in sizes if key not in used and sizes[key]]:
        busy = Counter(key[:end] for key in used for end in range(len(key)) if key[end] == ".")
        homes = [
            next((key[:end] for end, c in enumerate(key) if c == "." and not busy[key[:end]]), key)
            for key in unused
        ]
        yield (
            f"{sum(map(sizes.__getitem__, unused)):,} parameters reach no output, "
            f"and are left out: those of {_some(homes)}"
        )
    if (expected := sum(sizes.get(key, 0) for key in used)) != counted:
        yield f"the spec has {counted:,} parameters where the model uses {expected:,}"
