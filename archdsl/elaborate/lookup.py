"""What a name stands for where it is written."""

from __future__ import annotations

from abc import ABC, abstractmethod

from archdsl.diagnostics import Fault, listed
from archdsl.elaborate.describing import describe
from archdsl.elaborate.habits import unknown_name
from archdsl.elaborate.reporting import Reporter
from archdsl.elaborate.values import (
    POISON,
    RUNNABLE,
    Bound,
    Clash,
    Defaults,
    Pending,
    Poisoned,
    Scope,
    Tensor,
    Value,
    is_label,
)
from archdsl.syntax import tree

_EVALUATING = object()
_NO_LABELS = frozenset(
    """bn group_norm layer_norm instance_norm lrn channel_scale relu relu6 leaky_relu prelu elu selu
    gelu silu mish softplus hardswish hardsigmoid tanh sigmoid softmax log_softmax global_avg_pool
    global_max_pool channel_mean channel_max flatten squash capsule_lengths one_hot_max identity
    none squeeze_excite""".split()  # noqa: SIM905
)
"""The built-in steps that a label may not hide. No name joins them, as that would break specs."""


class Lookup(ABC):
    """A top-level constant is evaluated when its name is first found."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.no_defaults = Defaults({})
        self._constants: dict[int, Value] = {}
        self._trying = 0
        """How many evaluations are under way whose errors nobody sees."""

    @abstractmethod
    def value(self, node: tree.Expression, scope: Scope, defaults: Defaults) -> Value: ...

    def find(self, name: tree.Name, scope: Scope | None, types: tuple[type, ...] = ()) -> Value:
        """The nearest value of this name; one of these types, if there is one."""
        text, start, passed = name.text, scope, None
        while scope is not None:
            if text in scope.names:
                value = scope.names[text]
                if type(value) is Pending:
                    value = self._constant(value)
                elif type(value) is Clash:
                    both = listed(source.name for source in value.sources)
                    hint = "define it in this file, or rename one of them"
                    raise Fault(f"`{text}` is defined in {both}", hint, name.span)
                if value is POISON:
                    raise Poisoned
                if not types or type(value) in types or (Tensor in types and is_label(value)):
                    return value
                passed = value if passed is None else passed
            scope = scope.parent
        if passed is None and start and (passed := start.listed(text)) is not None:
            self.reporter.work(len(passed) // 8)
        if passed is None:
            raise unknown_name(name, start.visible() if start else set())
        return passed

    def _constant(self, pending: Pending) -> Value:
        name, key = pending.syntax.name, id(pending)
        if key not in self._constants:
            self._constants[key] = _EVALUATING
            value = POISON
            try:
                self.reporter.enter("in `{}`", (name.text,), name.span)
                value = self._evaluate_pending(pending)
                self.reporter.trace.pop()
            finally:
                self._constants[key] = value
                if value is POISON and self._trying:  # Nobody has seen that error.
                    del self._constants[key]
        elif self._constants[key] is _EVALUATING:
            raise Fault(f"`{name.text}` is defined in terms of itself", span=name.span)
        return self._constants[key]

    def _evaluate_pending(self, pending: Pending) -> Value:
        syntax, scope = pending
        if isinstance(syntax, tree.Let):
            return self.value(syntax.value, scope, self.no_defaults)
        # A variant may keep the name of the network that it varies.
        others = {name: v for name, v in scope.names.items() if name != syntax.name.text}
        base = self.value(syntax.base, Scope(scope.parent, others), self.no_defaults)
        if not isinstance(base, Bound) or base.callee.noun != "network":
            raise Fault(
                f"a variant is made from a network, but this is {describe(base)}",
                "write `network Name { input 3x32x32 … }` around a block",
                syntax.base.span,
            )
        return base

    def _unambiguous(self, node: tree.Name, scope: Scope, value: Value) -> Value:
        """Refuses a label that hides a block which could also be meant here."""
        if value.label != node.text or node.text == "input":
            return value
        other = self.find(node, scope, RUNNABLE)
        if type(other) in RUNNABLE:
            callee = other.callee if type(other) is Bound else None
            shared = [s for s in scope.outwards() if node.text in s.names][-1] in _last_two(scope)
            if callee and (callee.noun == "function" or (shared and node.text not in _NO_LABELS)):
                return value
            raise Fault(
                f"`{node.text}` is both a label and {describe(other)}",
                "give the label another name",
                node.span,
            )
        return value

    def _loop_labels(self, node: tree.Expression, scope: Scope) -> tuple[Value, ...] | None:
        """Where only a list will do, a loop's labels come before whatever else has their name."""
        if type(node) is not tree.Name or (labels := scope.listed(node.text)) is None:
            return None
        self.reporter.work(len(labels) // 8)
        return None if type(self.find(node, scope)) is tuple else labels


def _last_two(scope: Scope) -> list[Scope]:
    """The library and the built-ins."""
    return list(scope.outwards())[-2:]
