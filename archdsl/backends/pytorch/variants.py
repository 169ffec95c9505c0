"""The forms of a block that one class can stand for, as its steps and their conditions."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from itertools import groupby
from typing import NamedTuple

from archdsl.backends.pytorch.forward import Statement
from archdsl.ir.formulas import functions as f
from archdsl.ir.formulas.parts import Form
from archdsl.ir.graph import Block
from archdsl.ir.terms import Atom, Term
from archdsl.ir.wiring import Part, Wirings

_MOST_TESTS = 12
_MOST_CLASSES_TRIED = 8


class Variant(NamedTuple):
    """One form of a block, cut down to the outputs that are used."""

    form: Form
    block: Block
    statements: list[Statement]
    conditions: dict[Term, str]


class Cases:
    """Tells sets of variants apart. A set of cases has a bit for each way that tests can go."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._conditions = [list(variant.conditions) for variant in variants]
        tests = list(
            dict.fromkeys(t for flags in self._conditions for c in flags for t in _tests(c))
        )
        self.is_small = len(tests) <= _MOST_TESTS
        if self.is_small and len(variants) > 1:
            self._all = (1 << (1 << len(tests))) - 1
            self._columns = {
                test: self._all // ((1 << (1 << place)) + 1) for place, test in enumerate(tests)
            }

    def _cases(self, flags: Iterable[Term]) -> int:
        cases = self._all
        for flag in flags:
            atom, positive = f.polarity(flag)
            if atom.kind == "or":
                found = self._cases(atom.operands[:1]) | self._cases(atom.operands[1:])
            else:
                found = self._columns[atom]
            cases &= found if positive else ~found
        return cases

    def test(
        self, chosen: Iterable[int], others: Iterable[int] | None, known: Iterable[Term] = ()
    ) -> Term:
        """A flag that holds for the chosen variants, and not for `others`, by default all cases."""
        flags = [self._conditions[place] for place in chosen]
        if len(self._conditions) == 1:
            return f.every([flag for flag in flags[0] if flag not in known])
        inside = reduce(int.__or__, map(self._cases, flags))
        outside = self._cases(known) & ~inside
        if others is not None:
            outside &= reduce(int.__or__, [self._cases(self._conditions[p]) for p in others], 0)
        result: Term = 0
        for needed in sorted(flags, key=len):
            if inside & self._cases(needed):
                for flag in needed[::-1]:
                    fewer = [other for other in needed if other != flag]
                    needed = needed if outside & self._cases(fewer) else fewer
                result = f.either(result, f.every(needed))
                inside &= ~self._cases(needed)
        return result


def _tests(flag: Term) -> list[Atom]:
    atom = f.polarity(flag)[0]
    return [t for part in atom.operands for t in _tests(part)] if atom.kind == "or" else [atom]


class Merged:
    """Variants that differ only in how submodules are built, and in steps that some leave out.

    The first has every step. `columns` has, for each step, every variant's own or None.
    """

    def __init__(self, first: Variant) -> None:
        self.variants = [first]
        self.columns: list[list[Statement | None]] = [[step] for step in first.statements]

    def take(self, variant: Variant) -> bool:
        row = self._aligned(variant)
        if row is None or not Cases([*self.variants, variant]).is_small:
            return False
        columns = [[*column, step] for column, step in zip(self.columns, row, strict=True)]
        if not _can_be_left_out(self.variants[0].block, columns):
            return False
        self.variants.append(variant)
        self.columns = columns
        return True

    def _aligned(self, variant: Variant) -> list[Statement | None] | None:
        first, waiting = self.variants[0], variant.statements[::-1]
        row: list[Statement | None] = []
        passed: dict[int, int] = {}
        parts = []
        for step in first.statements:
            inputs = [passed.get(tensor, tensor) for tensor in step.inputs]
            if waiting and _identity(waiting[-1]) == _identity(step):
                row.append(waiting.pop())
                parts.append(Part(None, inputs, step.outputs))
            elif len(step.outputs) == 1:
                # A layer that is an identity here can run all the same.
                row.append(step if not step.attribute and step.code in variant.form.idle else None)
                passed[step.outputs[0]] = inputs[0]
            else:
                return None
        wirings, own = Wirings(), variant.block
        outputs = [passed.get(tensor, tensor) for tensor in first.block.outputs]
        steps = [Part(None, step.inputs, step.outputs) for step in variant.statements]
        alike = wirings.of(first.block.inputs, parts, outputs) == wirings.of(
            own.inputs, steps, own.outputs
        )
        return row if alike and not waiting else None


def _identity(step: Statement) -> Hashable:
    node = step.node
    return step.code, None if node.role == "shortcut" else (node.span.source.name, node.span.start)


def stretches(
    columns: Sequence[Sequence[Statement | None]],
) -> list[list[Sequence[Statement | None]]]:
    """Runs of steps that the same variants have."""
    return [list(run) for _, run in groupby(columns, lambda column: [s is None for s in column])]


def _can_be_left_out(block: Block, columns: list[list[Statement | None]]) -> bool:
    """Each optional stretch needs a submodule that shows it is there, and gives one tensor."""
    every = [step for column in columns if (step := column[0])]
    for stretch in stretches(columns):
        if None in stretch[0]:
            steps = [step for column in stretch if (step := column[0])]
            inner = {tensor for step in steps[:-1] for tensor in step.outputs}
            later = [t for step in every[every.index(steps[-1]) + 1 :] for t in step.inputs]
            if not any(s.attribute for s in steps) or not inner.isdisjoint(
                [*later, *block.outputs]
            ):
                return False
    return True


def merged(variants: Sequence[Variant]) -> list[Merged]:
    result: list[Merged] = []
    for variant in sorted(variants, key=lambda variant: -len(variant.statements)):
        like = [m for m in result if bool(m.columns) == bool(variant.statements)]
        if not any(each.take(variant) for each in like[-_MOST_CLASSES_TRIED:]):
            result.append(Merged(variant))
    return result
