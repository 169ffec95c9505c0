"""Operators and built-in functions on tensors, which give layers in place of numbers.

An operand is a label or a chain, and each chain runs on the tensor before the whole expression.
"""

from __future__ import annotations

from collections.abc import Sequence

from archdsl.diagnostics import Fault, Span
from archdsl.elaborate.binding import Evaluates
from archdsl.elaborate.describing import describe
from archdsl.elaborate.values import (
    BRANCHES,
    NUMBERS,
    RUNNABLE,
    Body,
    Bound,
    Callee,
    Chain,
    Defaults,
    Native,
    Primitive,
    Scope,
    Shared,
    Site,
    Tensor,
    Value,
    plain,
)
from archdsl.ir.op import OPS, Op
from archdsl.ir.ops import elementwise as e
from archdsl.ir.ops.activations import Times
from archdsl.ir.ops.merges import Add
from archdsl.ir.ops.patterned import Einsum
from archdsl.syntax import tree

_OPERATORS: dict[str, tuple[type[Op], type[Op], type[Op]]] = {
    "+": (e.Plus, e.PlusNumber, e.PlusNumber),
    "-": (e.Minus, e.MinusNumber, e.NumberMinus),
    "*": (e.Product, Times, Times),
    "/": (e.Quotient, e.OverNumber, e.NumberOver),
    "**": (e.Power, e.ToPower, e.NumberToPower),
    "max": (e.Maximum, e.AtLeast, e.AtLeast),
    "min": (e.Minimum, e.AtMost, e.AtMost),
}
"""The operation between two tensors, with a number second, and with a number first."""
_PRIMITIVES: dict[type[Op], Primitive] = {}


def _primitive(op: type[Op]) -> Primitive:
    return _PRIMITIVES.get(op) or _PRIMITIVES.setdefault(op, Primitive(op))


def is_tensor(value: Value) -> bool:
    """Whether it gives a tensor where it is a step."""
    if type(value) is Bound:
        return value.callee.noun != "function" or as_layer(value.callee) is not None
    return type(value) is Tensor or type(value) in RUNNABLE


def as_layer(function: Callee) -> Primitive | None:
    """The layer that a built-in function such as `sqrt` or `sum` also is."""
    op = OPS.get(function.name) if type(function) is Native else None
    return _primitive(op) if op else None


def _then(operand: Value, op: type[Op], number: Value, defaults: Defaults, span: Span) -> Chain:
    layer = _primitive(op)
    arguments = dict.fromkeys(layer.parameters, number)
    return Chain(((operand, span), (Bound(layer, arguments, defaults), span)), defaults)


def _merge(op: type[Op], operands: Sequence[Value], defaults: Defaults, span: Span) -> Bound:
    branches = tuple([Chain(((operand, span),), defaults) for operand in operands])
    return Bound(_primitive(op), {BRANCHES: branches}, defaults)


def binary(symbol: str, a: Value, b: Value, defaults: Defaults, span: Span) -> Value:
    """For two operands, of which one at least `is_tensor`."""
    if symbol not in _OPERATORS:
        raise Fault(
            f"`{symbol}` needs two numbers, but gets {describe(a)} and {describe(b)}",
            "a tensor has `+ - * / **`; its sizes are numbers, as in `input.channels`",
        )
    both, number_second, number_first = _OPERATORS[symbol]
    if is_tensor(a) and is_tensor(b):
        return _merge(both, (a, b), defaults, span)
    if type(plain(b)) in NUMBERS:
        return _then(a, number_second, b, defaults, span)
    if type(plain(a)) not in NUMBERS:
        hint = "`constant([…])` makes a list a tensor" if tuple in (type(a), type(b)) else None
        message = f"`{symbol}` needs numbers or tensors, but gets {describe(a)} and {describe(b)}"
        raise Fault(message, hint)
    if symbol == "*" and type(plain(a)) is int and plain(a) > 1 and _may_repeat(b):
        raise Fault(
            f"`{plain(a)} *` before {describe(b)} could mean to repeat it or to scale it",
            f"write `stage name: {plain(a)} x …` to repeat it, or `… * {plain(a)}` to scale it",
        )
    if symbol == "**" and plain(a) <= 0:
        raise Fault(f"{describe(a)} has no power for every value of a tensor")
    return _then(b, number_first, a, defaults, span)


def _may_repeat(value: Value) -> bool:
    """Whether it is a block or a body, or has a convolution or a linear layer among its steps."""
    steps = [step for step, _ in value.steps] if type(value) is Chain else [value]
    callees = [step.callee for step in steps if type(step) is Bound]
    if type(value) in (Body, Shared):
        return True
    return type(steps[0]) is not Tensor and any(
        callee.op.category in ("conv", "linear")
        if type(callee) is Primitive
        else callee.noun in ("block", "network")
        for callee in callees
    )


def negative(operand: Value, defaults: Defaults, span: Span) -> Value:
    return _then(operand, e.Negative, None, defaults, span)


def native(function: Native, values: Sequence[Value], defaults: Defaults, span: Span) -> Value:
    """What a built-in function gives for tensors or axis names. None if it has only numbers."""
    if not (layer := as_layer(function)):
        return None
    if len(values) == 1 and type(values[0]) is str and layer.parameters:
        return Bound(layer, {layer.parameters[0]: values[0]}, defaults)
    if len(values) == 1 and type(values[0]) is tuple and layer.parameters:
        values = values[0]
        if len(values) == 1 and is_tensor(values[0]):
            return values[0]
    if not any(map(is_tensor, values)):
        return None
    if not layer.parameters:
        return _then(values[0], layer.op, None, defaults, span)
    if len(values) == 1:
        raise Fault(
            f"`{function.name}` of one tensor needs to know the axes",
            f'write it as a step: `-> {function.name}("channels")`',
        )
    if function.name == "sum" and all(map(is_tensor, values)):
        return _merge(Add, values, defaults, span)
    result, symbol = values[0], "+" if function.name == "sum" else function.name
    for value in sorted(values[1:], key=lambda value: not is_tensor(value)):
        result = binary(symbol, result, value, defaults, span)
    return result


def has_own_arguments(callee: Callee) -> bool:
    return type(callee) is Primitive and (callee.op.open_arguments or callee.op is Einsum)


def own_arguments(
    evaluator: Evaluates, base: Bound, node: tree.Call, scope: Scope, defaults: Defaults
) -> Bound:
    """A call of `rearrange`, whose keywords name axes, or of `einsum`, which has chains too."""
    callee, arguments, sites = base.callee, dict(base.arguments), dict[str, Site]()
    assert type(callee) is Primitive
    if node.body:
        raise Fault(f"`{callee.name}` takes no body in braces")
    sizes = dict(zip(arguments.get("names", "").split(), arguments.get("sizes", ()), strict=False))
    branches = list(arguments.get(BRANCHES, ()))
    for keyword, item in node.arguments:
        value = (evaluator.value if keyword else evaluator.step)(item, scope, defaults)
        name = keyword.text if keyword else "pattern"
        if not keyword and callee.op.branches and type(value) is not str:
            each = value if type(value) is tuple else (value,)
            branches += [Chain(((chain, item.span),), defaults) for chain in each]
        elif name in sites:
            raise Fault(f"`{callee.name}` is given `{name}` twice", span=item.span)
        elif name in ("pattern", "kind"):
            arguments[name], sites[name] = value, (item, scope)
        elif callee.op.branches:
            raise Fault(f"`{callee.name}` has no argument `{name}`", span=item.span)
        elif type(plain(value)) is int and plain(value) > 0:
            sizes[name], sites[name] = value, (item, scope)
        else:
            message = f"the size of `{name}` must be a whole number of at least 1"
            raise Fault(f"{message}, but is {describe(value)}", span=item.span)
    if sizes:
        arguments |= {"names": " ".join(sizes), "sizes": tuple(sizes.values())}
    if branches:
        arguments[BRANCHES] = tuple(branches)
    return base.rebound(arguments, defaults, sites)
