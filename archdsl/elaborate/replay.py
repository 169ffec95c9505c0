"""Makes a block from the derivation of an earlier one, in place of running its text again.

The blocks of a widening or dense stage differ only in their numbers. If a new one would take the
same decisions, its expressions and the operations' rules give all the rest. Whatever is unusual,
and every error, is left to the text.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache

from archdsl import limits
from archdsl.diagnostics import Fault
from archdsl.elaborate import arithmetic
from archdsl.elaborate.values import Value
from archdsl.ir.allocation import new
from archdsl.ir.builder import rule_of
from archdsl.ir.derivation import Applied, Called, Decided, Derivation, Entry, Expression, Scalar
from archdsl.ir.graph import Block, Definition, Node
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape, Stride, folded, over, stride_on, times

_FUNCTIONS = {native.name: native.function for native in arithmetic.FUNCTIONS}
Instantiate = Callable[[Block, Mapping[str, Scalar], Shape], Block | None]
"""Gives a block like this one for other numbers and another input, if that takes no text."""


class _Differs(Exception):
    """The new block would not be like the earlier one."""


class Pattern:
    """A block that others can be made from. `cost` is the work of making one, in steps."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.callees: dict[int, Block] = {}
        groups = [block]
        for group in groups:
            for node in group.nodes:
                if isinstance(inner := node.target, Block) and inner.derivation:
                    self.callees[node.mark] = inner
                elif isinstance(inner, Block):
                    groups.append(inner)
        assert block.derivation
        self.cost = sum(map(_cost, block.derivation.entries))
        self.given = block.derivation.given
        self.is_usable = (
            all(type(entry) in (Applied, Called, Decided) for entry in block.derivation.entries)
            and all(group.shapes[0].sides for group in groups[1:])
            and block.arguments == block.derivation.values
            and not (block.derivation.captured or block.derivation.frozen or block.shared)
            and not any(group.owns for group in groups)
            and not block.derivation.unrecorded
        )


def _cost(entry: Entry) -> int:
    parts: list[Value]
    if type(entry) is Applied or type(entry) is Called:
        parts = [part for _, part in entry[1]]
        parts += [item for part in parts if type(part) is tuple for item in part]
    else:
        parts = [entry[0]]
    return 2 + sum([part.size for part in parts if type(part) is Expression]) // 8


class Replay:
    def __init__(self, pattern: Pattern, values: Mapping[str, Scalar], shape: Shape) -> None:
        earlier = pattern.block.derivation
        assert earlier
        self._pattern, self._earlier = pattern, earlier
        self._derivation = Derivation(shape, earlier.level)
        self._derivation.given, self._derivation.like = earlier.given, earlier
        self._values = self._derivation.values = {**earlier.values, **values}
        self._shapes, self._strides = [shape], list[Stride]([(1,) * len(shape.sides)])
        self._made: dict[int, tuple[Op | Block, int, int]] = {}

    def block(self, definition: Definition, instantiate: Instantiate) -> Block | None:
        entries = self._derivation.entries
        try:
            for entry in self._earlier.entries:
                if type(entry) is Applied:
                    entry = self._layer(entry)
                elif type(entry) is Called:
                    entry = self._call(entry, instantiate)
                elif type(entry) is Decided and self._value(entry.condition) is not entry.outcome:
                    return None
                entries.append(entry)
            block = self._rebuilt(self._pattern.block, definition)
        except (Fault, _Differs):
            return None
        return block if block.size <= limits.LAYERS else None

    def _value(self, expression: Value) -> Value:
        if type(expression) is not Expression:
            return expression
        operator, operands, _ = expression
        first: Value = operands[0]
        if operator == "argument":
            return self._values[first]
        if operator in ("let", "parameter", "call"):
            return self._value(operands[1])
        if operator == "if":
            return self._value(operands[1 if self._value(first) else 2])
        if operator in arithmetic.OPERATORS:
            return arithmetic.binary(operator, self._value(first), self._value(operands[1]))
        return self._other(operator, first, *operands[1:])

    def _other(self, operator: str, first: Value, *others: Value) -> Value:
        match operator:
            case "axis":
                return self._shapes[first][others[0]]
            case "stride":
                stride = folded(over(self._strides[first], self._strides[others[0]]))
                if type(stride) is tuple:
                    raise _Differs
                return stride
            case "and":
                return self._value(first) and self._value(others[0])
            case "or":
                return self._value(first) or self._value(others[0])
            case "approximately":
                return float(first)
        return arithmetic.calculate(_FUNCTIONS[operator], *map(self._value, (first, *others)))

    def _layer(self, entry: Applied) -> Applied:
        op, options, inputs, _, count = entry
        if options:
            numbers = [
                tuple(map(self._value, written)) if type(written) is tuple else self._value(written)
                for _, written in options
            ]
            op = _varied(
                op, repr(numbers), *zip([name for name, _ in options], numbers, strict=True)
            )
        shapes = tuple([self._shapes[mark] for mark in inputs])
        op, results, params, macs, step, carrier = rule_of(op, shapes)
        if len(results) != count:
            raise _Differs
        if results:
            self._made[len(self._shapes)] = op, params, macs
            stride = self._strides[inputs[carrier]]
            stride = times(stride, step) if step else stride
            for shape in results:
                self._shapes.append(shape)
                self._strides.append(stride_on(shape, stride))
        return new(Applied, (op, options, inputs, shapes, count))

    def _call(self, entry: Called, instantiate: Instantiate) -> Called:
        like = self._pattern.callees[len(self._shapes)]
        values = {name: self._value(operand) for name, operand in entry.arguments}
        block = instantiate(like, values, self._shapes[entry.input])
        if not block or not block.derivation or block.derivation.captured:
            raise _Differs
        several = len(block.outputs) + len(like.outputs) > 2
        if several and (block.labels, block.outputs) != (like.labels, like.outputs):
            raise _Differs
        if len(block.ports.gives) != len(like.ports.gives):
            raise _Differs
        self._made[len(self._shapes)], base = (
            (block, block.params, block.macs),
            self._strides[entry.input],
        )
        for tensor in block.outputs:
            self._shapes.append(block.shapes[tensor])
            self._strides.append(times(base, block.strides[tensor]))
        return new(Called, (block.derivation, entry.arguments, entry.input))

    def _rebuilt(self, block: Block, definition: Definition | None = None) -> Block:
        nodes = []
        for name, target, inputs, outputs, _, _, *rest in block.nodes:
            if isinstance(target, Block) and target.derivation is None:
                target = self._rebuilt(target)
                params, macs = target.params, target.macs
            else:
                target, params, macs = self._made[rest[-1]]  # type: ignore[index]
            nodes.append(new(Node, (name, target, inputs, outputs, params, macs, *rest)))
        shapes = tuple([self._shapes[mark] for mark in block.marks])
        strides = [self._strides[mark] for mark in block.marks]
        strides = strides if definition else [over(stride, strides[0]) for stride in strides]
        arguments, derivation = (self._values, self._derivation) if definition else ({}, None)
        parts = (tuple(nodes), block.inputs, block.outputs, shapes, tuple(strides), block.labels)
        origin = (derivation, block.marks, definition)
        return Block(block.kind, block.name, arguments, *parts, *origin, None, block.ports)


@lru_cache(maxsize=4096)
def _varied(op: Op, spelled: str, *options: tuple[str, Value]) -> Op:
    """`spelled` keeps apart numbers that Python takes for equal, such as 1 and 1.0."""
    values = {name: op.options[name].kind.convert(value) for name, value in options}
    if None in values.values():
        raise _Differs
    return op.with_values(values)
