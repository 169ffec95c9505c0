"""Runs values on tensors: this is where layers and blocks enter the graph."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

from archdsl.diagnostics import Fault, Source, Span, listed
from archdsl.elaborate.binding import check_replacement, replaceable
from archdsl.elaborate.built_in import IDENTITY, IDS, NONE, RESIDUAL
from archdsl.elaborate.calls import BlockCall, Calls
from archdsl.elaborate.context import Context
from archdsl.elaborate.deriving import is_argument, items, pinned
from archdsl.elaborate.describing import describe, not_a_step, whole_hint
from archdsl.elaborate.externs import add_extern
from archdsl.elaborate.habits import refuse_written_input_channels, suspect_arguments
from archdsl.elaborate.interface import Interface
from archdsl.elaborate.reporting import Reporter, origins
from archdsl.elaborate.residual import residual
from archdsl.elaborate.sharing import use_shared
from archdsl.elaborate.statements import BodyRun
from archdsl.elaborate.streams import run_list
from archdsl.elaborate.tensors import as_layer
from archdsl.elaborate.values import (
    BRANCHES,
    Arguments,
    Body,
    Bound,
    Callee,
    Chain,
    Defaults,
    Native,
    Poisoned,
    Primitive,
    Scope,
    Shared,
    Tensor,
    Value,
    Written,
    is_step,
    key_of,
    labelled,
    plain,
)
from archdsl.ir.builder import BlockBuilder
from archdsl.ir.derivation import Derivation, Derived, Operand
from archdsl.ir.graph import Block
from archdsl.ir.op import Op, OptionFault
from archdsl.syntax import tree

_PLAIN_DATA = (bool, int, Fraction, float)
_STEPS_FOR_A_TRIAL = 1000


class Runner(Context):
    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter)
        self.replaced: set[Callee] = set()
        self._calls, self._trial = Calls(reporter), partial(_trial, reporter.entry)

    def apply(
        self, value: Value, into: BlockBuilder, x: int, defaults: Defaults, span: Span
    ) -> int:
        try:
            self.reporter.steps_left -= 1
            if self.reporter.steps_left < 0:
                self.reporter.work(0)
            if type(value) is Bound:
                return self._bound(value, into, x, value.defaults or defaults, span)
            if type(value) is Chain:
                before = None
                for step, place in value.steps:
                    if before is not None and type(step) is not Bound:
                        self.check_kept(before, step, into, x, place)
                    before = before if step is IDENTITY.bare else place
                    x = self.apply(step, into, x, value.defaults, place)
                    self.record(place, into, x)
                return x
            if type(value) is Tensor:
                return into.borrow(value.owner, value.number, value.label)
            if type(value) is Body:
                run = BodyRun(self, into, x, Scope(value.scope), value.defaults)
                return run.statements(value.syntax)
            if type(value) is Shared:
                return use_shared(self, value, into, x, span)
            if type(value) is tuple and is_step(value):
                return run_list(self, value, into, x, defaults, span)
            raise not_a_step(value)
        except Fault as fault:
            raise fault.at(span) from None

    def _bound(
        self, bound: Bound, into: BlockBuilder, x: int, defaults: Defaults, span: Span
    ) -> int:
        callee = bound.callee
        if callee is IDENTITY:
            return x
        if type(callee) is Native and (layer := as_layer(callee)):
            return self._bound(layer.bare, into, x, defaults, span)
        if self.replacements:
            self.reporter.work(len(self.replacements) // 16)
            if any(callee is target for target, _, _ in self.replacements):
                return self._replacement(bound, into, x, defaults, span)
        arguments = bound.arguments
        if callee.required or callee in defaults.table:
            arguments = complete(bound, defaults)
        if type(callee) is Primitive:
            return self._layer(callee, arguments, bound, into, x, defaults, span)
        if callee is RESIDUAL:
            return residual(self, arguments, bound, into, x, defaults, span)
        if type(callee) is Written and isinstance(callee.syntax, tree.Definition):
            return self._block(callee, arguments, bound, into, x, defaults, span)
        if callee is IDS:
            raise Fault("`ids` is a kind of input, and no layer", "write `input ids(1024)`")
        if type(callee) is Written and isinstance(callee.syntax, tree.Extern):
            return add_extern(self, callee, arguments, bound, into, x, span)
        if callee.noun == "function":
            raise Fault(f"`{callee.name}` is a function, and gives a value rather than a layer")
        raise Fault(
            "`none` means something only as a shortcut or a rule", "`identity` passes a tensor on"
        )

    def _replacement(
        self, bound: Bound, into: BlockBuilder, x: int, defaults: Defaults, span: Span
    ) -> int:
        before = self.replacements
        target, value, earlier = next(row for row in reversed(before) if row[0] is bound.callee)
        self.replaced.add(target)
        given = {**defaults.table.get(target, {}), **bound.arguments}
        takes = value.callee.parameters if type(value) is Bound else ()
        if "init" not in takes and pinned(into.derivation, given.get("init", 1)) != 1:
            raise Fault(
                f"this `{target.name}` sets `init`, which its replacement cannot take",
                "leave `init` out, or use a norm that has it",
            )
        if type(value) is Bound:  # Options that both understand carry over.
            shared = {name: v for name, v in given.items() if name in takes}
            value = value.rebound({**shared, **value.arguments}, defaults)
        self.replacements = before[:earlier]
        try:
            return self.apply(value, into, x, defaults, span)
        finally:
            self.replacements = before

    def _layer(
        self,
        layer: Primitive,
        arguments: Arguments,
        bound: Bound,
        into: BlockBuilder,
        x: int,
        defaults: Defaults,
        span: Span,
    ) -> int:
        kind = layer.op
        inputs = [into.members(x)[0] if kind.is_free else x]  # Any stream has the batch's size.
        if kind.branches:
            chains, (least, most) = arguments.get(BRANCHES, ()), kind.branches
            inputs = [self.apply(chain, into, x, defaults, span) for chain in chains]
            if not chains and (x in into.bundles or not into.shapes[x]):
                inputs = [*into.members(x)]  # Streams are its branches.
                if len(inputs) == 1 and not (most and into.shapes[x]):
                    return inputs[0]
            elif into.bundles and not most:
                inputs = [stream for tensor in inputs for stream in into.members(tensor)]
            if not least <= len(inputs) <= (most or len(inputs)):
                count = str(least) if most else f"at least {least}"
                raise Fault(
                    f"`{kind.name}` takes {count} branches, but gets {len(inputs)}",
                    "`identity` is the branch that passes the input on",
                )
            arguments = {name: v for name, v in arguments.items() if name != BRANCHES}
        for name in kind.operands:
            inputs.append(self.apply(arguments[name], into, x, defaults, span))
        if kind.optional_operand in arguments:
            arguments = dict(arguments)
            if (operand := arguments.pop(kind.optional_operand)) is not NONE.bare:
                inputs.append(self.apply(operand, into, x, defaults, span))
        if not arguments:
            return into.add_layer(_op(layer, ()), tuple(inputs), span)[0]
        options: list[tuple[str, Operand | tuple[Operand, ...]]] = []
        given, express = dict(arguments), into.derivation.express
        for name, value in arguments.items():
            if type(value) is Derived:
                options.append((name, into.derivation.pass_on(value, name)))
                given[name] = value.value
            elif type(value) is tuple and Derived in map(type, value):
                options.append((name, tuple(map(express, value))))
                given[name] = plain(value)
        for name, followed in layer.followers:
            options += [(name, e) for n, e in options if n == followed and name not in given]
        if unnamed := suspect_arguments(bound, given):
            into.derivation.unrecorded = True
            refuse_written_input_channels(kind.name, unnamed, given, into.shapes[x])
        for name in kind.operands:
            del given[name]
        try:
            op = _op(layer, key_of(given))
        except OptionFault as fault:
            raise _bad_option(fault, given[fault.option], bound) from None
        return into.add_layer(op, tuple(inputs), span, None, tuple(options))[0]

    def _block(
        self,
        callee: Written,
        arguments: Arguments,
        bound: Bound,
        into: BlockBuilder,
        x: int,
        defaults: Defaults,
        span: Span,
    ) -> int:
        if callee.required == ("body",) and type(plain(arguments["body"])) is int:
            hint = f"write `{callee.name} {{ … }}`; a fully connected layer is `linear`"
            raise Fault(f"`{callee.name}` takes a body, not a number", hint)
        on_streams = x in into.bundles
        has_body = Body in map(type, arguments.values()) or (on_streams and "body" in arguments)
        if has_body and _is_wrapper(callee):
            # Like `residual`, it only wires a body, whose layers stay with the caller's.
            self.reporter.enter("in the {} `{}`", (callee.noun, callee.name), span)
            result = self.call(callee, arguments, bound, into, x, defaults, None).x
            self.reporter.trace.pop()
            return result
        if on_streams:
            # Its layers follow from how many there are, so it adds to its caller's derivation.
            self.reporter.enter("in the {} `{}`", (callee.noun, callee.name), span)
            inner = into.child(x)
            run = self.call(callee, arguments, bound, inner, 0, defaults, None)
            self.reporter.trace.pop()
            made = inner.finish("block", callee.name, run.result, plain_data(run.scope))
            self.reporter.work(3 + len(made.outputs) // 4)
            return into.add_block(made, tuple(inner.inputs.values()), span)
        express, numbers, given = into.derivation.express, [], dict(arguments)
        for name, value in arguments.items():
            if type(value) is Derived and type(value.value) is int and name in callee.parameters:
                given[name] = value.value
                numbers.append((name, express(value)))
            elif is_argument(value) and name in callee.parameters:
                given[name] = plain(value)
                numbers += [(item, express(number)) for item, number in items(name, value)]
        shape, level = into.shapes[x], into.derivation.level + 1
        call = BlockCall(callee, given, defaults, self.replacements, shape, level, self._trial)
        if block := self._calls.block(call):
            return into.add_block(block, (x,), span, arguments=tuple(numbers))
        self.reporter.enter("in the {} `{}`", (callee.noun, callee.name), span)
        inner = into.child(x, Derivation(shape, level))
        block = self.build(call, bound, inner)
        self.reporter.trace.pop()
        if not inner.borrows:
            self._calls.keep(
                call, block, self.line_shapes is None and not self.reporter.diagnostics
            )
        return into.add_block(block, tuple(inner.inputs.values()), span, arguments=tuple(numbers))

    def build(self, call: BlockCall, bound: Bound, into: BlockBuilder) -> Block:
        """Runs a block's body in a builder of its own."""
        for name, value in call.arguments.items():
            if name in call.callee.parameters and is_argument(value):
                into.derivation.given += tuple([item for item, _ in items(name, value)])
                continue
            for item, tensor in items(name, value):
                if type(tensor) is Tensor:
                    place = (tensor.owner.derivation.level, tensor.owner.marks[tensor.number])
                    into.derivation.tensor_names[place] = item.replace("[", "").replace("]", "")
        around, self.evaluator.derivation = self.evaluator.derivation, into.derivation
        try:
            run = self.call(call.callee, call.arguments, bound, into, 0, call.in_force, is_argument)
        finally:
            self.evaluator.derivation = around
        return into.finish("block", call.callee.name, run.result, plain_data(run.scope), call)

    def call(
        self,
        callee: Written,
        arguments: Arguments,
        bound: Bound,
        into: BlockBuilder,
        x: int,
        defaults: Defaults,
        follows: Callable[[Value], bool] | None,
        is_root: bool = False,
    ) -> BodyRun:
        """Runs the body of a block or a network. `follows` picks the arguments that may vary."""
        assert isinstance(callee.syntax, tree.Definition)
        parameters = self.evaluator.enter(callee, arguments, bound, defaults, follows)
        parameters.names.setdefault("input", labelled(into, x))
        run = BodyRun(self, into, x, Scope(parameters), defaults)
        before = self.replacements
        if callee.noun == "network":
            run.interface = Interface(is_root, arguments, bound.sites)
            self.replacements += tuple(
                [(*pair, len(before)) for pair in network_replacements(callee, arguments)]
            )
        run.statements(callee.syntax.body)
        self.replacements = before
        return run


def _trial(source: Source, call: BlockCall) -> Block | None:
    """The block for a call that the spec does not make, if it checks and is small."""
    runner = Runner(Reporter(source, _STEPS_FOR_A_TRIAL))
    runner.replacements = call.replacements
    into = BlockBuilder(call.shape, derivation=Derivation(call.shape, call.level))
    try:
        block = runner.build(call, call.callee.bare, into)
    except (Fault, Poisoned, RecursionError):
        return None
    return None if runner.reporter.diagnostics else block


@lru_cache(maxsize=4096)
def _op(layer: Primitive, key: tuple[Any, ...]) -> Op:
    """`key` is that of its arguments, whose first half is their items."""
    return layer.op.of(dict(key[: len(key) // 2]))


def network_replacements(network: Callee, arguments: Arguments) -> list[tuple[Callee, Value]]:
    """The activations and norms that arguments such as `relu = gelu` swap."""
    named = [
        (replaceable(name), v) for name, v in arguments.items() if name not in network.parameters
    ]
    return [(layer, check_replacement(layer, value)) for layer, value in named if layer]


def complete(bound: Bound, defaults: Defaults) -> Arguments:
    """The arguments with the defaults in force filled in. All that are required must be there."""
    callee, arguments = bound.callee, bound.arguments
    if callee in defaults.table:
        arguments = {**defaults.table[callee], **arguments}
    for name in callee.required:
        if name not in arguments:
            missing = [f"`{name}`" for name in callee.required if name not in arguments]
            form = f"{callee.name}({', '.join(callee.required)})"
            hint = f"write `{callee.name} {{ … }}`" if name == "body" else f"write `{form}`"
            if callee.noun == "network":
                hint = f"give it a default, or a value with `--set {name}=…`"
            raise Fault(f"`{callee.name}` needs {listed(missing)}", hint)
    return arguments


def plain_data(scope: Scope) -> dict[str, object]:
    """The numbers, flags and lists of them among the parameters that enclose a body's scope."""
    data: dict[str, object] = {}
    for name, value in (scope.parent or scope).names.items():
        if type(value) is Derived:
            data[name] = value.value
        elif type(value) in _PLAIN_DATA:
            data[name] = value
        elif type(value) is tuple and all(type(item) in _PLAIN_DATA for item in plain(value)):
            data[name] = plain(value)
    return data


def _bad_option(fault: OptionFault, value: Value, bound: Bound) -> Fault:
    message = f"`{fault.option}` of `{bound.callee.name}` must be {fault.message}"
    site = bound.sites.get(fault.option)
    return Fault(
        f"{message}, but is {describe(value)}",
        whole_hint(value) if "whole" in fault.message else None,
        site[0].span if site else None,
        origins(site) if site else (),
    )


def _is_wrapper(callee: Written) -> bool:
    assert isinstance(callee.syntax, tree.Definition)
    return callee.noun == "block" and all(
        isinstance(statement, tree.Default | tree.Let | tree.Require)
        or (isinstance(statement, tree.Line) and statement.label is None)
        for statement in callee.syntax.body.statements
    )
