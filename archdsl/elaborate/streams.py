"""A list as a step, which gives several tensors side by side."""

from __future__ import annotations

from functools import partial

from archdsl.diagnostics import Fault, Span
from archdsl.elaborate.context import Context
from archdsl.elaborate.values import Defaults, Tensor, Value
from archdsl.ir.builder import BlockBuilder


def run_list(
    runner: Context,
    items: tuple[Value, ...],
    into: BlockBuilder,
    x: int,
    defaults: Defaults,
    span: Span,
) -> int:
    """Runs each item on `x`. The streams that an item gives take its place among the others."""
    if not items:
        raise Fault("this list is empty, so it gives no stream", "`identity` passes a tensor on")

    def item(value: Value, inner: BlockBuilder) -> int:
        return runner.apply(value, inner, 0, defaults, span)

    def fill(group: BlockBuilder) -> int:
        results: list[int] = []
        for place, value in enumerate(items):
            runner.reporter.enter("in item {} of the list", (place,), span)
            y = runner.nest("group", str(place), "unit", group, 0, span, partial(item, value))
            runner.reporter.trace.pop()
            results += group.members(y)
            runner.reporter.work(len(results) // 8)
        return group.bundle(results)

    if all(type(value) is Tensor for value in items):
        runner.reporter.work(len(items) // 8)
        return into.bundle([item(value, into) for value in items])
    return runner.nest("group", "streams", "", into, x, span, fill)
