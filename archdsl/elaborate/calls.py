"""Calls of blocks, and the blocks that earlier calls gave."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from archdsl.elaborate.deriving import is_argument
from archdsl.elaborate.replay import Pattern, Replay
from archdsl.elaborate.reporting import Reporter
from archdsl.elaborate.values import (
    Arguments,
    Bound,
    Defaults,
    Replacements,
    Shared,
    Tensor,
    Value,
    Written,
    key_of,
)
from archdsl.ir.derivation import Scalar
from archdsl.ir.graph import Block, Weights
from archdsl.ir.shapes import Shape
from archdsl.syntax import tree

_MOST_PATTERNS = 4
_DEEPEST_REPLAY = 3


class BlockCall(NamedTuple):
    """What was called, on what, and with what in force. It is the `definition` of its block.

    `level` is how deep among blocks it is made, and `trial` builds a call outside any elaboration.
    """

    callee: Written
    arguments: Arguments
    in_force: Defaults
    replacements: Replacements
    shape: Shape
    level: int
    trial: Callable[[BlockCall], Block | None]

    def changed(self, numbers: Mapping[str, Scalar], shape: Shape) -> BlockCall:
        arguments = {**self.arguments, **numbers}
        return BlockCall(
            self.callee, arguments, self.in_force, self.replacements, shape, self.level, self.trial
        )

    def key(self) -> Hashable:
        return self.callee, key_of(self.arguments), self.shape, self.in_force, self.replacements

    def pattern(self) -> Hashable:
        """Equal for calls of one family that are given the same arguments."""
        kinds = [(type(value) is bool, type(value) is tuple) for value in self.arguments.values()]
        return self.family(), *self.arguments, *kinds

    def family(self) -> Hashable:
        return self._given(), self.in_force

    def kin(self) -> Hashable:
        table = self.in_force.table
        return self._given(), *[(c, key_of(table[c])) for c in table if c is not self.callee]

    def _given(self) -> Hashable:
        others: dict[str, Value] = {}
        for name, value in self.arguments.items():
            if type(value) is Tensor:
                shape = value.owner.shapes[value.number]
                others[name] = f"{type(shape).__name__} {len(shape)}"
            elif type(value) is not int and not is_argument(value):
                others[name] = value
        kind = (type(self.shape), len(self.shape))
        return self.callee, key_of(others), self.replacements, kind

    def traits(self) -> dict[str, str]:
        return {n: v.callee.name for n, v in self.arguments.items() if type(v) is Bound}

    def shared(self) -> dict[Weights, str]:
        return {v.weights: n for n, v in self.arguments.items() if type(v) is Shared}

    def defaults(self) -> dict[str, Scalar]:
        return {
            name.text: default.value
            for name, default in self.callee.syntax.parameters or ()
            if type(default) is tree.Literal and not isinstance(default.value, str | tuple)
        }

    def again(self, arguments: Mapping[str, Scalar], shape: Shape) -> Block | None:
        return self.trial(self.changed(arguments, shape))


class Calls:
    """Equal calls share one block, and calls that differ only in their numbers one pattern."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._blocks: dict[Hashable, Block] = {}
        self._patterns: dict[Hashable, list[Pattern]] = {}
        self._depth = 0

    def keep(self, call: BlockCall, block: Block, as_pattern: bool) -> None:
        self._blocks[call.key()] = block
        if (
            as_pattern
            and len(alike := self._patterns.setdefault(call.pattern(), [])) < _MOST_PATTERNS
        ):
            alike.append(Pattern(block))

    def block(self, call: BlockCall) -> Block | None:
        """The call's block, if its text need not run."""
        key = call.key()
        if block := self._blocks.get(key):
            self._reporter.work(len(block.outputs) // 4)
            return block
        if not call.shape or self._depth > _DEEPEST_REPLAY:
            return None
        for pattern in self._patterns.get(call.pattern(), ()):
            if pattern.is_usable:
                numbers = {name: call.arguments[name] for name in pattern.given}
                self._depth += 1
                block = Replay(pattern, numbers, call.shape).block(call, self._like)
                self._depth -= 1
                if block:
                    self._reporter.work(pattern.cost)
                    self._blocks[key] = block
                    return block
        return None

    def _like(self, block: Block, numbers: Mapping[str, Scalar], shape: Shape) -> Block | None:
        call = block.definition
        assert isinstance(call, BlockCall)
        if not numbers.keys() <= call.arguments.keys() or float in map(type, numbers.values()):
            return None
        return self.block(call.changed(numbers, shape))
