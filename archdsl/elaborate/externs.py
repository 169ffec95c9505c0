"""Layers whose classes the caller supplies. A spec states only their shapes and counts."""

from __future__ import annotations

from fractions import Fraction

from archdsl import limits
from archdsl.diagnostics import Fault, Span
from archdsl.elaborate.built_in import NONE
from archdsl.elaborate.context import Context
from archdsl.elaborate.deriving import pinned
from archdsl.elaborate.describing import describe
from archdsl.elaborate.values import Arguments, Bound, Scope, Tensor, Value, Written, plain
from archdsl.ir.builder import UNKNOWN, BlockBuilder
from archdsl.ir.code import Data
from archdsl.ir.derivation import Derived, Operand
from archdsl.ir.graph import Block
from archdsl.ir.ops.opaque import Extern
from archdsl.syntax import tree


def add_extern(
    runner: Context,
    callee: Written,
    arguments: Arguments,
    bound: Bound,
    into: BlockBuilder,
    x: int,
    span: Span,
) -> int:
    syntax, evaluator, derivation = callee.syntax, runner.evaluator, into.derivation
    assert isinstance(syntax, tree.Extern)
    if into.shapes[x] is UNKNOWN:
        return x
    if x in into.bundles:
        return into.add_layer(Extern(callee.name, {}), (x,), span)[0]
    runner.reporter.enter("in the layer `{}`", (callee.name,), span)
    scope = evaluator.enter(callee, arguments, bound, evaluator.no_defaults)
    inputs, given, options = [x], dict[str, Data](), list[tuple[str, Operand]]()
    for name, value in scope.names.items():
        if type(value) is Tensor:
            inputs.append(into.borrow(value.owner, value.number, value.label))
        elif type(value) is Derived and type(value.value) is int and 0 < value.value <= limits.SIZE:
            given[name] = value.value
            options.append((Extern.key(name), derivation.express(value)))
        else:
            given[name] = _data(pinned(derivation, value), name, callee.name, bound)
    scope.names.setdefault("input", Tensor(into, x))
    like, counts = x, dict[str, int | None](params=None, macs=None)
    if syntax.like:
        like, block = _stand_in(runner, syntax.like, scope, into, x)
        counts.update(params=block.params, macs=None if block.uncounted else block.macs)
    scope.names.setdefault("output", Tensor(into, like, "output"))
    for keyword, node in syntax.counts:
        assert keyword
        if (
            keyword.text == "macs"
            and evaluator.value(node, scope, evaluator.no_defaults) is NONE.bare
        ):
            counts["macs"] = None
            continue
        what = f"`{keyword.text}` of `{callee.name}`"
        count = counts[keyword.text] = plain(
            evaluator.typed("whole", what, node, scope, evaluator.no_defaults)
        )
        if count < 0:
            raise Fault(f"{what} must be at least 0, but is {describe(count)}", span=node.span)
    runner.reporter.trace.pop()
    derivation.unrecorded = True  # Its counts are no entries.
    # Rules are cached, and Python takes `true`, 1 and 1.0 for equal.
    varying = dict(options)
    fixed = [value for name, value in given.items() if Extern.key(name) not in varying]
    rule = Extern(callee.name, given).with_values({"spelled": repr(fixed)})
    (y,) = into.add_layer(rule, (*inputs, like), span, None, tuple(options))
    if into.shapes[y] is not UNKNOWN:
        op = Extern(callee.name, given, into.shapes[y], counts["params"], counts["macs"])
        into.settle_last(op, tuple(inputs))
    return y


def _stand_in(
    runner: Context, chain: tree.Expression, scope: Scope, into: BlockBuilder, x: int
) -> tuple[int, Block]:
    """The chain's result and its block, neither of which enters the graph.

    The class sees no `default` and no `replace`, and so neither does the chain.
    """
    defaults, inner = runner.evaluator.no_defaults, into.child(x)
    value = runner.evaluator.step(chain, scope, defaults)
    around, runner.replacements = runner.replacements, ()
    try:
        result = runner.apply(value, inner, 0, defaults, chain.span)
    finally:
        runner.replacements = around
    if result in inner.bundles:
        raise Fault("a layer of your own gives one tensor, and not streams", span=chain.span)
    block = inner.finish("group", "like", result)
    return into.add_stand_in(block, x), block


def _data(value: Value, name: str, layer: str, bound: Bound) -> Data:
    """The value as the class gets it."""
    items = value if type(value) is tuple else (value,)
    allowed = (int, Fraction, float) if items is value else (int, Fraction, float, bool, str)
    if any(type(item) not in allowed for item in items):
        site = bound.sites.get(name)
        raise Fault(
            f"`{name}` of `{layer}` is {describe(value)}, which a class cannot be given",
            "pass a number, a flag, a string, a list of numbers, or a label for a further input",
            site[0].span if site else None,
        )
    if any(type(item) is Fraction and not -1e300 < item < 1e300 for item in items):
        raise Fault(f"`{name}` of `{layer}` is too large for a float")
    converted: Value = tuple([float(item) if type(item) is Fraction else item for item in items])
    data: Data = converted if items is value else converted[0]
    return data
