"""One pass over the calls of a trace, with a rule for each."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import groupby

from archdsl.capture import Call, Scope, Trace, Value
from archdsl.diagnostics import Fault
from archdsl.importer.lift import (  # noqa: F401
    arithmetic,
    attention,
    capsules,
    chance,
    formulas,
    joins,
    moves,
    norms,
    patches,
    products,
    reductions,
    slices,
    sliding,
)
from archdsl.importer.lift.arranging import as_in_source
from archdsl.importer.lift.flow import Flow, Source, enclosing, name_of, operands, words
from archdsl.importer.lift.lifter import RULES, Lifter
from archdsl.importer.lift.statics import parameter_view, table_view
from archdsl.importer.lift.views import Atom, Refusal, View, flat, fresh
from archdsl.importer.listing import Inexpressible, Step, Tensor
from archdsl.ir.ops.opaque import Opaque
from archdsl.ir.shapes import Ids, Map, Shape, Tokens, Vector

_signature = cache(inspect.signature)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "tensor": "input", "mat2": "other"}
_ON_TOKENS = words("linear layer_norm rms_norm addmm multi_head_attention_forward")
_SHORT_TABLE = 32


class Walk:
    """`refused` has a stand-in step for each call that no rule lifts, so that the pass goes on."""

    def __init__(
        self,
        trace: Trace,
        outputs: Sequence[Value],
        larger: Trace | None,
        opaque: Collection[str],
        training: bool,
        windows_pad: bool = True,
    ) -> None:
        self._opaque, self._outputs = opaque, outputs
        self._has_gradients = any(value.requires_grad for value in outputs)
        self.flow = flow = Flow(trace, outputs, larger)
        size = trace.inputs[0].shape[0]
        batch = Atom(size, larger.inputs[0].shape[0] if larger else size, True)
        self.lifter = lifter = Lifter(flow, batch, self._static, training)
        lifter.refilled = set() if windows_pad else None
        self.refused: dict[Step, Inexpressible] = {}
        self.always: list[Inexpressible] = []
        """What is refused whether or not an output needs it."""
        self._constants: dict[tuple[Value, Scope], View] = {}
        for value in trace.inputs:
            view = lifter.natural(Tensor(self._shape_of(value)))
            lifter.inputs.append(view.tensor)
            lifter.keep(value, view)
        for scope, run in groupby(flow.calls, self._opaque_scope):
            calls = list(run)
            if scope:
                self._whole(scope, calls)
            for call in () if scope else calls:
                self._step(call)

    def _opaque_scope(self, call: Call) -> Scope | None:
        found = (
            [scope for scope in enclosing(call.scope) if scope.path in self._opaque]
            if self._opaque
            else []
        )
        return found[-1] if found else None

    def _shape_of(self, value: Value) -> Shape:
        """Three axes are tokens if the first layer with weights works on the last of them."""
        shape = value.shape[1:]
        if not 1 <= len(shape) <= 4 or value.shape[0] != self.lifter.batch.size:
            raise Refusal(
                f"has a tensor of {list(value.shape)}, which is no batch of vectors, maps or tokens"
            )
        if len(shape) == 1:
            return Vector(shape) if value.dtype.is_floating_point else Ids(shape)
        pending = [value]
        for each in pending:
            for call in self.flow.readers.get(each, ()):
                if call.name in _ON_TOKENS and call.inputs[0] is each:
                    return Tokens(shape) if each.shape[-1] == shape[-1] else Map(shape)
                if call.name.startswith(("conv", "batch_norm")) or len(pending) > 8:
                    return Map(shape)
                pending += call.outputs
        return Map(shape)

    def _lifted(self, call: Call) -> None:
        lifter = self.lifter
        lifter.call, out = call, call.outputs[0]
        is_cut = out.dtype.is_floating_point and not out.requires_grad and self._has_gradients
        if is_cut and any(value.requires_grad for value in operands(call)):
            raise Refusal("stops the gradient")
        rules = RULES.get(name_of(call), [])
        kwargs = {
            _NUMPY_NAMES.get(k, k) if call.name != "addmm" else k: v for k, v in call.kwargs.items()
        }
        for priority, each in rules:
            try:
                _signature(each).bind(lifter, *call.args, **kwargs)
            except TypeError:
                continue
            try:
                result = each(lifter, *call.args, **kwargs)
            except Fault as fault:
                raise Refusal(f"calls `{call.name}` in a way that a spec cannot: {fault}") from None
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                if priority:  # A guess at a pattern has failed.
                    continue
                raise Refusal(
                    f"calls `{call.name}` in a way that archdsl does not follow"
                ) from error
            if result is not None:
                views = [result] if isinstance(result, View) else result
                for value, view in zip(call.outputs, views, strict=False):
                    lifter.keep(value, view)
                return
        if not call.name:
            raise Refusal("calls a function that is not torch's")
        how = " with arguments that it has no layer for" if rules else ", which has no layer"
        raise Refusal(f"calls `{call.name}`{how}")

    def _static(self, lifter: Lifter, value: Value) -> View:
        """What depends on no input is lifted only once a rule asks for it."""
        flow, asking = self.flow, lifter.call
        if flow.source(value) == Source.CHANCE:
            raise Refusal(
                "draws random numbers in a way that is neither dropout nor stochastic depth"
            )
        call, table = flow.maker.get(value), flow.constant(value)
        if table is None and call is None:
            key = value, asking.scope
            return self._constants.get(key) or self._constants.setdefault(
                key, parameter_view(lifter, value)
            )
        if call and (table is None or (table.numel() > _SHORT_TABLE and call.inputs)):
            try:
                self._lifted(call)
                if value in lifter.views:
                    return lifter.views[value]
            except Refusal:
                if table is None:
                    raise
            finally:
                lifter.call = asking
        if table is None:
            raise Refusal("uses the indices that a reduction gives")
        key = value, asking.scope
        if key not in self._constants:
            self._constants[key] = view = table_view(lifter, table)
            others = list(flow.larger.get(value, value.shape))
            if view.axes and view.axes[0][1:]:
                others[0] = others[0] // lifter.batch.other * lifter.batch.size
            sizes = zip(view.axes, value.shape, others, strict=True)
            if any(n != other and {*group} & {*flat(view.layout)} for group, n, other in sizes):
                lifter.hold(view.tensor)
        return self._constants[key]

    def _step(self, call: Call) -> None:
        flow, lifter = self.flow, self.lifter
        sources = [flow.source(value) for value in call.outputs or operands(call)]
        if not call.outputs:
            if max(sources, default=Source.CONSTANT) != Source.CONSTANT:
                self.always.append(
                    Inexpressible(call.scope, "branches on its data, or reads numbers out of it")
                )
            return
        if Source.INPUT not in sources:
            return
        reason = f"uses a further result of `{call.name}`"
        try:
            self._lifted(call)
        except Refusal as refusal:
            reason = str(refusal)
        lifter.call = call
        for value in call.outputs:
            if value not in lifter.views:
                self._refuse(call, value, reason)

    def _refuse(self, call: Call, value: Value, reason: str) -> None:
        lifter = self.lifter
        known = [lifter.views[each] for each in call.inputs if each in lifter.views]
        batch, axes = lifter.batch, list(map(fresh, value.shape))
        dims = [dim for dim, size in enumerate(value.shape) if not size % batch.size and size]
        for dim in sorted(dims, key=lambda dim: dim > 0 and value.shape[dim] != batch.size)[:1]:
            axes[dim] = (batch, *fresh(value.shape[dim] // batch.size))
        layout = [tuple([atom for atom in group if atom is not batch]) for group in axes]
        layout = layout[1:] if layout[1:] and not layout[0] else layout or [()]
        layout[3:] = [flat(layout[3:])] if layout[3:] else []
        sizes = View(lifter.inputs[0], (), tuple(layout)).shape
        op = Opaque(call.name, [Map(sizes) if sizes[1:] else Vector(sizes)])
        step = lifter.stand_in(op, [view.tensor for view in known], call.scope)
        self.refused[step] = Inexpressible(call.scope, reason)
        lifter.keep(value, View(step.outputs[0], tuple(layout), tuple(axes)))

    def _whole(self, scope: Scope, calls: list[Call]) -> None:
        """One step for a module call. Its tensors lie as the source's."""
        flow, lifter, inside = self.flow, self.lifter, set(calls)
        taken = dict.fromkeys(
            [v for call in calls for v in operands(call) if flow.maker.get(v) not in inside]
        )
        given = [
            value
            for call in calls
            for value in call.outputs
            if value in self._outputs or not inside.issuperset(flow.readers.get(value, ()))
        ]
        if not given:
            return
        lifter.call = calls[0]
        try:
            views = [
                as_in_source(lifter, lifter.view(v))
                for v in taken
                if flow.source(v) == Source.INPUT
            ]
            shapes = list(map(self._shape_of, given))
            if not views:
                raise Refusal("does not depend on the input")
        except Refusal as refusal:
            raise Inexpressible(scope.parent or scope, str(refusal)) from None
        if views[0].kind is Tokens:
            shapes = [Tokens(s) if len(s) == len(views[0].layout) else s for s in shapes]
        count = sum(parameter.numel() for parameter in scope.module.parameters())
        op = Opaque(type(scope.module).__name__, shapes, count)
        step = lifter.stand_in(op, [view.tensor for view in views], scope)
        for value, tensor in zip(given, step.outputs, strict=True):
            lifter.keep(value, lifter.natural(tensor))

    def ends(self, outputs: Mapping[str, Value]) -> dict[str, Tensor]:
        lifter, found = self.lifter, {}
        for name, value in outputs.items():
            lifter.call = self.flow.maker.get(value, self.flow.calls[-1])
            *_, root = enclosing(lifter.call.scope)
            try:
                view = lifter.views[value] if value in lifter.views else lifter.view(value)
                self.flow.require_current(value, None)
                found[name] = as_in_source(lifter, view).tensor
            except (Refusal, Fault) as refusal:
                raise Inexpressible(root, f"gives an output that {refusal}") from None
        return found
