"""Runs values on tensors: this is where layers and blocks enter the graph."""

from __future__ import annotations

from collections.abc import Hashable
from fractions import Fraction

from archdsl.diagnostics import Fault, Span, listed
from archdsl.elaborate.binding import check_replacement, replaceable
from archdsl.elaborate.built_in import IDENTITY, RESIDUAL
from archdsl.elaborate.context import Context
from archdsl.elaborate.describing import describe, not_a_step, whole_hint
from archdsl.elaborate.habits import refuse_written_input_channels
from archdsl.elaborate.interface import Interface
from archdsl.elaborate.reporting import Reporter, origins
from archdsl.elaborate.residual import residual
from archdsl.elaborate.statements import BodyRun
from archdsl.elaborate.values import (
    BRANCHES,
    Arguments,
    Body,
    Bound,
    Callee,
    Chain,
    Defaults,
    Primitive,
    Scope,
    Tensor,
    Value,
    Written,
    key_of,
)
from archdsl.ir.builder import BlockBuilder
from archdsl.ir.graph import Block
from archdsl.ir.op import Op, OptionFault
from archdsl.syntax import tree

_PLAIN_DATA = (bool, int, Fraction, float)


class Runner(Context):
    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter)
        self.replaced: set[Callee] = set()
        self._ops: dict[object, Op] = {}
        self._blocks: dict[Hashable, Block] = {}

    def apply(
        self, value: Value, into: BlockBuilder, x: int, defaults: Defaults, span: Span
    ) -> int:
        try:
            self.reporter.work()
            if type(value) is Bound:
                return self._bound(value, into, x, value.defaults or defaults, span)
            if type(value) is Chain:
                for step, place in value.steps:
                    x = self.apply(step, into, x, value.defaults, place)
                    self.record(place, into, x)
                return x
            if type(value) is Tensor:
                return into.borrow(value.owner, value.number)
            if type(value) is Body:
                run = BodyRun(self, into, x, Scope(value.scope), value.defaults)
                return run.statements(value.syntax)
            raise not_a_step(value)
        except Fault as fault:
            raise fault.at(span) from None

    def _bound(
        self, bound: Bound, into: BlockBuilder, x: int, defaults: Defaults, span: Span
    ) -> int:
        callee = bound.callee
        if callee is IDENTITY:
            return x
        if self.replacements:
            self.reporter.work(len(self.replacements) // 16)
            if any(callee is target for target, _, _ in self.replacements):
                return self._replacement(bound, into, x, defaults, span)
        arguments = complete(bound, defaults)
        if type(callee) is Primitive:
            return self._layer(callee, arguments, bound, into, x, defaults, span)
        if callee is RESIDUAL:
            return residual(self, arguments, bound, into, x, defaults, span)
        if type(callee) is Written and isinstance(callee.syntax, tree.Definition):
            return self._block(callee, arguments, bound, into, x, defaults, span)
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
        if given.get("init", 1) != 1 and "init" not in takes:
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
        kind, inputs = layer.op, [x]
        if kind.branches:
            chains, (least, most) = arguments.get(BRANCHES, ()), kind.branches
            if not least <= len(chains) <= (most or len(chains)):
                count = str(least) if most else f"at least {least}"
                raise Fault(
                    f"`{kind.name}` takes {count} branches, but gets {len(chains)}",
                    "`identity` is the branch that passes the input on",
                )
            inputs, arguments = [self.apply(c, into, x, defaults, span) for c in chains], {}
        for name in kind.operands:
            inputs.append(self.apply(arguments[name], into, x, defaults, span))
        if len(bound.sites) > 1 or kind.category == "norm":
            refuse_written_input_channels(bound, into.shapes[x])
        key = (kind, key_of(arguments))
        if (op := self._ops.get(key)) is None:
            try:
                op = self._ops[key] = kind.of(arguments)
            except OptionFault as fault:
                raise _bad_option(fault, arguments[fault.option], bound) from None
        return into.add_layer(op, tuple(inputs), span)[0]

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
        key = (callee, key_of(arguments), into.shapes[x], defaults, self.replacements)
        if (block := self._blocks.get(key)) is not None:
            self.reporter.work(len(block.outputs) // 4)
            return into.add_block(block, (x,), span)
        if callee.required == ("body",) and type(arguments["body"]) is int:
            hint = f"write `{callee.name} {{ … }}`; a fully connected layer is `linear`"
            raise Fault(f"`{callee.name}` takes a body, not a number", hint)
        self.reporter.enter("in the {} `{}`", (callee.noun, callee.name), span)
        if any(type(value) is Body for value in arguments.values()) and _is_wrapper(callee):
            # Like `residual`, it only wires a body, whose layers stay with the caller's.
            result = self.call(callee, arguments, bound, into, x, defaults).x
            self.reporter.trace.pop()
            return result
        inner = into.child(x)
        run = self.call(callee, arguments, bound, inner, 0, defaults)
        self.reporter.trace.pop()
        block = inner.finish("block", callee.name, run.result, plain_data(run.scope))
        if not inner.borrows:
            self._blocks[key] = block
        return into.add_block(block, tuple(inner.inputs.values()), span)

    def call(
        self,
        callee: Written,
        arguments: Arguments,
        bound: Bound,
        into: BlockBuilder,
        x: int,
        defaults: Defaults,
        is_root: bool = False,
    ) -> BodyRun:
        """Runs the body of a block or a network."""
        assert isinstance(callee.syntax, tree.Definition)
        parameters = self.evaluator.enter(callee, arguments, bound, defaults)
        parameters.names.setdefault("input", Tensor(into, x))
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
    return {
        name: value
        for name, value in (scope.parent or scope).names.items()
        if type(value) in _PLAIN_DATA
        or (type(value) is tuple and all(type(item) in _PLAIN_DATA for item in value))
    }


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
