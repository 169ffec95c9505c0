"""Matches the arguments of a call to the parameters of its callee."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from archdsl.diagnostics import Fault, Span, listed
from archdsl.elaborate.built_in import BUILT_IN, NONE
from archdsl.elaborate.describing import describe
from archdsl.elaborate.habits import argument_hint
from archdsl.elaborate.reporting import Reporter
from archdsl.elaborate.values import (
    BRANCHES,
    RUNNABLE,
    Body,
    Bound,
    Callee,
    Chain,
    Defaults,
    Native,
    Primitive,
    Scope,
    Site,
    Value,
)
from archdsl.syntax import tree


class Evaluates(Protocol):
    """What binding needs of an evaluator."""

    reporter: Reporter

    def value(self, node: tree.Expression, scope: Scope, defaults: Defaults) -> Value: ...

    def step(self, node: tree.Expression, scope: Scope, defaults: Defaults) -> Value: ...


def name_arguments(
    evaluator: Evaluates,
    base: Bound,
    written: Sequence[tree.Argument],
    scope: Scope,
    defaults: Defaults,
    body: Body | None = None,
) -> tuple[dict[str, Value], dict[str, Site]]:
    """Names each argument: the body first, then positionals for what is unbound."""
    callee = base.callee
    merges = type(callee) is Primitive and callee.op.branches is not None
    if merges or (type(callee) is Native and not callee.parameters):
        return {BRANCHES: _branches(evaluator, base, written, scope, defaults, body)}, {}
    free = callee.parameters
    if base.arguments:
        free = tuple([name for name in free if name not in base.arguments])
    values: dict[str, Value] = {}
    sites: dict[str, Site] = {}
    if body is not None:
        if not free or (type(callee) is Primitive and free[0] not in callee.op.operands):
            raise Fault(f"`{callee.name}` takes no body in braces")
        values[free[0]] = body
    position = len(values)
    for keyword, node in written:
        if keyword:
            name = keyword.text
            if name not in callee.parameters:
                check_argument(callee, name, keyword.span)
        elif position < len(free):
            name, position = free[position], position + 1
        else:
            takes = f"it takes {listed(free)}" if free else "it takes none"
            raise Fault(f"`{callee.name}` has no place for this argument", takes, node.span)
        if name in values:
            hint = f"in order, its arguments are {listed(free)}"
            hint += "; input channels are never written" * (type(callee) is Primitive)
            raise Fault(f"`{callee.name}` is given `{name}` twice", hint, node.span)
        values[name], sites[name] = evaluator.value(node, scope, defaults), (node, scope)
    return values, sites


def _branches(
    evaluator: Evaluates,
    base: Bound,
    written: Sequence[tree.Argument],
    scope: Scope,
    defaults: Defaults,
    body: Body | None,
) -> tuple[Value, ...]:
    values = [*([body] if body else []), *base.arguments.get(BRANCHES, ())]
    for keyword, node in written:
        if keyword:
            raise Fault(f"`{base.callee.name}` takes no named arguments", span=keyword.span)
        if base.callee.noun == "function":
            values.append(evaluator.value(node, scope, defaults))
        elif type(branch := evaluator.step(node, scope, defaults)) is tuple:
            values += [Chain(((item, node.span),), defaults) for item in branch]
        else:
            values.append(Chain(((branch, node.span),), defaults))
    evaluator.reporter.work(len(values))
    return tuple(values)


def check_argument(callee: Callee, name: str, span: Span) -> None:
    """Refuses a name that is no argument of the callee."""
    if isinstance(callee, Primitive) and callee.op.open_arguments:
        return
    known = [*callee.parameters, *callee.inputs]
    if name not in known and not (callee.noun == "network" and replaceable(name)):
        takes = f"it takes {listed(known)}" if known else "it takes no arguments"
        hint = argument_hint(name, known) or takes
        raise Fault(f"`{callee.name}` has no argument `{name}`", hint, span)


def replaceable(name: str) -> Primitive | None:
    """The activation or norm of this name. Every network takes it as an argument."""
    callee = getattr(BUILT_IN.names.get(name), "callee", None)
    is_swappable = isinstance(callee, Primitive) and callee.op.category in ("activation", "norm")
    return callee if is_swappable else None


def check_replacement(target: Callee, value: Value) -> Value:
    if type(value) not in RUNNABLE or value is NONE.bare:
        raise Fault(
            f"`{target.name}` can be replaced by a layer or chain, not by {describe(value)}",
            "`identity` leaves it out",
        )
    return value
