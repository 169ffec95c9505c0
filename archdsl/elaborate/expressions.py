"""Evaluates expressions. Nothing here adds a layer: a call only binds arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from archdsl.diagnostics import Fault, Span
from archdsl.elaborate import arithmetic, attributes, deriving, tensors
from archdsl.elaborate.binding import name_arguments
from archdsl.elaborate.describing import describe, expect, not_a_step
from archdsl.elaborate.lookup import Lookup
from archdsl.elaborate.reporting import Reporter, origins
from archdsl.elaborate.values import (
    BRANCHES,
    NUMBERS,
    RUNNABLE,
    STEPS,
    Arguments,
    Body,
    Bound,
    Chain,
    Defaults,
    Native,
    Poisoned,
    Scope,
    Shared,
    SharedScope,
    Tensor,
    Value,
    Written,
    is_step,
    plain,
)
from archdsl.ir.builder import UNKNOWN
from archdsl.ir.derivation import Derivation, Derived
from archdsl.syntax import tree


class Evaluator(Lookup):
    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter)
        self.derivation = Derivation(UNKNOWN)
        """That of the block being built, which takes note of every decision."""

    def value(self, node: tree.Expression, scope: Scope, defaults: Defaults) -> Value:
        if type(node) is tree.Literal:
            return node.value
        try:
            self.reporter.steps_left -= 1
            if self.reporter.steps_left < 0:
                self.reporter.work(0)
            if type(node) is tree.Name:
                value = self.find(node, scope)
                return self._unambiguous(node, scope, value) if type(value) is Tensor else value
            return _RULES[type(node)](self, node, scope, defaults)
        except Fault as fault:
            raise fault.at(node.span) from None

    def typed(
        self,
        kind: Literal["number", "whole", "flag", "list"],
        what: str,
        node: tree.Expression,
        scope: Scope,
        defaults: Defaults,
    ) -> Value:
        if kind == "list" and (labels := self._loop_labels(node, scope)) is not None:
            return labels
        value = self.value(node, scope, defaults)
        try:
            return expect(value, kind, what)
        except Fault as fault:
            fault.notes = tuple(origins((node, scope)))
            raise fault.at(node.span) from None

    def step(self, node: tree.Expression, scope: Scope, defaults: Defaults) -> Value:
        """A value in the place of a layer, where a name that holds a number is passed over."""
        if type(node) is tree.Name:
            value = self.find(node, scope, STEPS)
            return self._unambiguous(node, scope, value) if type(value) is Tensor else value
        return self.value(node, scope, defaults)

    def _items(self, node: tree.Items, scope: Scope, defaults: Defaults) -> Value:
        return self._list([self.value(item, scope, defaults) for item in node.items])

    def _list(self, items: list[Value]) -> Value:
        self.reporter.work(sum([len(item) if type(item) is tuple else 1 for item in items]) // 8)
        return arithmetic.sized(tuple(items))

    def _comprehension(self, node: tree.Comprehension, scope: Scope, defaults: Defaults) -> Value:
        items = []
        for value in self.typed("list", "what follows `in`", node.values, scope, defaults):
            self.reporter.work()
            inner = Scope(scope, {node.variable.text: value})
            kept = node.condition is None or self.flag(node.condition, inner, defaults)
            if deriving.pinned(self.derivation, kept):
                items.append(self.value(node.item, inner, defaults))
        return self._list(items)

    def holds(self, condition: tree.Expression, scope: Scope, defaults: Defaults) -> bool:
        return self.decide(self.flag(condition, scope, defaults))

    def flag(self, condition: tree.Expression, scope: Scope, defaults: Defaults) -> Value:
        return self.typed("flag", "a condition", condition, scope, defaults)

    def decide(self, flag: Value, message: str = "") -> bool:
        return self.derivation.decide(flag, message) if type(flag) is Derived else flag is True

    def _untaken(self, node: tree.Expression, scope: Scope, defaults: Defaults) -> Value:
        """What a part that these arguments skip would give, if that is simple to tell."""
        if type(node) is tree.Literal:
            return node.value
        if not tree.is_simple(node):
            return None
        depth, self._trying = len(self.reporter.trace), self._trying + 1
        try:
            return self.value(node, scope, defaults)
        except (Fault, Poisoned):
            del self.reporter.trace[depth:]
            return None
        finally:
            self._trying -= 1

    def _unary(self, node: tree.Unary, scope: Scope, defaults: Defaults) -> Value:
        if node.operator == "not":
            flag = self.flag(node.operand, scope, defaults)
            return deriving.binary(self.derivation, "==", flag, False)
        operand = self.value(node.operand, scope, defaults)
        if tensors.is_tensor(operand):
            is_minus = node.operator == "-"
            return tensors.negative(operand, defaults, node.span) if is_minus else operand
        return deriving.binary(self.derivation, node.operator, 0, operand)

    def _binary(self, node: tree.Binary, scope: Scope, defaults: Defaults) -> Value:
        if node.operator in ("and", "or"):
            return self._logical(node, scope, defaults)
        a, b = self.value(node.left, scope, defaults), self.value(node.right, scope, defaults)
        if type(a) is tuple:
            self.reporter.work(len(a) // 8)
        has_step = (type(a) in STEPS or type(b) in STEPS) and node.operator not in ("==", "!=")
        if has_step and (tensors.is_tensor(a) or tensors.is_tensor(b)):
            return tensors.binary(node.operator, a, b, defaults, node.span)
        return deriving.binary(self.derivation, node.operator, a, b)

    def _logical(self, node: tree.Binary, scope: Scope, defaults: Defaults) -> Value:
        left = self.flag(node.left, scope, defaults)
        settled = plain(left) == (node.operator == "or")
        if type(left) is not Derived:
            return left if settled else self.flag(node.right, scope, defaults)
        right = (self._untaken if settled else self.flag)(node.right, scope, defaults)
        if type(plain(right)) is not bool:
            return self.decide(left)
        return self.derivation.derive(plain(left if settled else right), node.operator, left, right)

    def _choice(self, node: tree.Choice, scope: Scope, defaults: Defaults) -> Value:
        flag = self.flag(node.condition, scope, defaults)
        arms = (node.then, node.otherwise) if plain(flag) else (node.otherwise, node.then)
        if type(flag) is not Derived or not tree.is_simple(arms[0]):
            self.decide(flag)
            return self.value(arms[0], scope, defaults)
        value = self.value(arms[0], scope, defaults)
        if type(plain(value)) in NUMBERS:
            other = self._untaken(arms[1], scope, defaults)
            if type(plain(other)) in NUMBERS:
                both = (value, other) if flag.value else (other, value)
                return self.derivation.derive(plain(value), "if", flag, *both)
        self.decide(flag)
        return value

    def _index(self, node: tree.Index, scope: Scope, defaults: Defaults) -> Value:
        items = self.typed("list", "what is indexed", node.values, scope, defaults)
        position = self.typed("whole", "an index", node.position, scope, defaults)
        if type(position) is Derived:
            position = self.derivation.pin(position)
        if not -len(items) <= position < len(items):
            raise Fault(
                f"there is no item {describe(position)} in {describe(items)}",
                f"lists count from 0, and this one has {len(items)} items",
                notes=origins((node, scope)),
            )
        return items[position]

    def _preferring(
        self, types: tuple[type, ...], node: tree.Expression, scope: Scope, defaults: Defaults
    ) -> Value:
        if isinstance(node, tree.Name):
            return self.find(node, scope, types)
        return self.value(node, scope, defaults)

    def tensors(self, node: tree.Expression, scope: Scope, defaults: Defaults) -> Value:
        """A tensor, or a list of them."""
        value = self._preferring((Tensor,), node, scope, defaults)
        if {*map(type, value if type(value) is tuple else [value])} != {Tensor}:
            raise Fault(
                f"a label is needed here, but this is {describe(value)}",
                "label a statement above, as in `features: conv(64, 3)`",
                node.span,
            )
        return value

    def _attribute(self, node: tree.Attribute, scope: Scope, defaults: Defaults) -> Value:
        tensor = self.tensors(node.owner, scope, defaults)
        if inner := attributes.inner_label(tensor, node.name.text):
            return inner
        if type(tensor) is tuple:
            raise Fault(
                f"a list of {len(tensor)} tensors has no `{node.name.text}`",
                f"pick one of them, as in `{node.owner.span.text[:40]}[0].{node.name.text}`",
            )
        if tensor.owner.shapes[tensor.number] is UNKNOWN:
            if self.reporter.diagnostics:
                raise Poisoned
            raise Fault(
                "the input's shape is not known yet", "move the `input` line above this one"
            )
        if node.name.text != "stride":
            return attributes.size(tensor, node.name)
        since = self.tensors(tree.Name(node.span, "input"), scope, defaults)
        return attributes.stride(tensor, since[0] if type(since) is tuple else since)

    def _chain(self, node: tree.Chain, scope: Scope, defaults: Defaults) -> Value:
        steps = [(self.step(step, scope, defaults), step.span) for step in node.steps]
        for value, span in steps:
            if type(value) not in STEPS and not is_step(value):
                raise not_a_step(value).at(span)
        return Chain(tuple(steps), defaults)

    def callee(self, node: tree.Expression, scope: Scope, defaults: Defaults) -> Bound:
        value = self._preferring(RUNNABLE, node, scope, defaults)
        if type(value) is not Bound:
            hint = "make it a `block` to give it parameters" if type(value) in RUNNABLE else None
            if type(value) is Shared:
                hint = f"it has them all from its declaration; write `x -> {node.span.text}`"
            raise Fault(f"this is {describe(value)}, which takes no arguments", hint, node.span)
        return value

    def _call(self, node: tree.Call, scope: Scope, defaults: Defaults) -> Value:
        base = self.callee(node.callee, scope, defaults)
        if tensors.has_own_arguments(base.callee):
            return tensors.own_arguments(self, base, node, scope, defaults)
        if (layer := tensors.as_layer(base.callee)) and layer.parameters:
            base = layer.bare if any(keyword for keyword, _ in node.arguments) else base
        if type(base.callee) is Native and base.callee.parameters == ("list",):
            found = [self._loop_labels(value, scope) for _, value in node.arguments]
            if len(found) == 1 and found[0] is not None:
                return self.settle(base.rebound({"list": found[0]}, defaults), node.span)
        body = node.body and Body(node.body, scope.frozen(), defaults)
        arguments, sites = name_arguments(self, base, node.arguments, scope, defaults, body)
        bound = base.rebound(arguments, defaults, sites)
        return self.settle(bound, node.span) if bound.callee.noun == "function" else bound

    def settle(self, bound: Bound, span: Span, inline: bool = False) -> Value:
        """A function's result once it has all that it needs; until then, itself."""
        callee, given = bound.callee, bound.arguments
        if any(name not in given for name in callee.required):
            return bound
        if isinstance(callee, Native):
            values = given.get(BRANCHES) or [given[p] for p in callee.parameters if p in given]
            if step := tensors.native(callee, values, bound.defaults or self.no_defaults, span):
                return step
            result = deriving.native(self.derivation, callee, values)
            self.reporter.work(sum([len(v) for v in (*values, result) if type(v) is tuple]) // 8)
            return result
        assert isinstance(callee, Written) and isinstance(callee.syntax, tree.Let)
        defaults, parameters = bound.defaults or self.no_defaults, []
        if type(callee.scope) is SharedScope and not inline:  # It can be a function in Python.
            given = {
                n: deriving.named(self.derivation, n, v, "parameter") for n, v in given.items()
            }
            parameters = [v for n in callee.parameters if type(v := given.get(n)) is Derived]
        self.reporter.enter("in the function `{}`", (callee.name,), span)
        scope = self.enter(callee, given, bound, defaults)
        result = self.value(callee.syntax.value, scope, defaults)
        self.reporter.trace.pop()
        if not parameters or type(result) is not Derived:
            return result
        return self.derivation.derive(result.value, "call", callee.name, result, *parameters)

    def enter(
        self,
        callee: Written,
        given: Arguments,
        bound: Bound,
        defaults: Defaults,
        follows: Callable[[Value], bool] | None = None,
    ) -> Scope:
        """The scope of a callee's parameters. A parameter's default may use those before it.

        Values for which `follows` holds become arguments of the present derivation.
        """
        scope = Scope(callee.scope)
        scope.sites.update(bound.sites)
        for (_, name), default in callee.syntax.parameters or ():
            if name in given:
                value, free = given[name], True
            elif default is not None:
                value = self.value(default, scope, defaults)
                scope.sites[name] = (default, scope)
                free = type(default) is tree.Literal or tree.is_constant(default)
            else:
                continue
            if follows and free and follows(value):
                value = deriving.as_argument(self.derivation, name, value)
            scope.names[name] = value
        return scope


_RULES: dict[type, Callable[[Evaluator, Any, Scope, Defaults], Value]] = {
    tree.Items: Evaluator._items,
    tree.Comprehension: Evaluator._comprehension,
    tree.Unary: Evaluator._unary,
    tree.Binary: Evaluator._binary,
    tree.Choice: Evaluator._choice,
    tree.Call: Evaluator._call,
    tree.Index: Evaluator._index,
    tree.Attribute: Evaluator._attribute,
    tree.Chain: Evaluator._chain,
}
