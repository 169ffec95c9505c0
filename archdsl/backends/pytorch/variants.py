"""The forms of a block that one class can stand for, as its steps and their conditions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from itertools import combinations, groupby, product
from typing import NamedTuple

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.forward import Statement
from archdsl.ir.code import Code
from archdsl.ir.formulas import functions as f
from archdsl.ir.formulas.parts import Form
from archdsl.ir.graph import Block, Weights
from archdsl.ir.terms import Atom, Sum, Term

_MOST_TESTS = 12
_MOST_CLASSES_TRIED = 8


class Variant(NamedTuple):
    """One form of a block, cut down to the outputs that are used.

    `shared` builds each of the shared weights that the class is given, under its attribute's
    name and after those that it holds. With `hands_on`, submodules hold weights that it owns.
    """

    form: Form
    block: Block
    statements: list[Statement]
    conditions: dict[Term, str]
    shared: dict[Weights, tuple[str, Code]]
    hands_on: bool

    def meets(self, condition: Term) -> bool:
        return condition in self.conditions or self.form.facts.simplified(condition) == 1


class Cases:
    """Tells sets of variants apart. A set of cases has a bit for each way that tests can go."""

    def __init__(self, variants: Iterable[Iterable[Term]]) -> None:
        """Each variant is given by its conditions."""
        self._conditions = [list(conditions) for conditions in variants]
        tests = list(
            dict.fromkeys(t for flags in self._conditions for c in flags for t in _tests(c))
        )
        self.is_small = len(tests) <= _MOST_TESTS
        if self.is_small and len(self._conditions) > 1:
            self._all = (1 << (1 << len(tests))) - 1
            self._columns = {
                test: self._all // ((1 << (1 << place)) + 1) for place, test in enumerate(tests)
            }

    def where(self, flags: Iterable[Term]) -> int:
        cases = self._all
        for flag in flags:
            atom, positive = f.polarity(flag)
            if atom.kind == "or":
                found = self.where(atom.operands[:1]) | self.where(atom.operands[1:])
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
        inside = reduce(int.__or__, map(self.where, flags))
        outside = self.where(known) & ~inside
        if others is not None:
            outside &= reduce(int.__or__, [self.where(self._conditions[p]) for p in others], 0)
        result: Term = 0
        for needed in sorted(flags, key=len):
            if inside & self.where(needed):
                for flag in needed[::-1]:
                    fewer = [other for other in needed if other != flag]
                    needed = needed if outside & self.where(fewer) else fewer
                result = f.either(result, f.every(needed))
                inside &= ~self.where(needed)
        return result


def implies(known: Term, flag: Term) -> bool:
    """By the logic of their `and`s and `or`s alone."""
    if not isinstance(known, Sum) or not isinstance(flag, Sum):
        return flag == 1
    cases = Cases([[known], [flag]])
    return cases.is_small and not cases.where([known]) & ~cases.where([flag])


def _tests(flag: Term) -> list[Atom]:
    atom = f.polarity(flag)[0]
    return [t for part in atom.operands for t in _tests(part)] if atom.kind == "or" else [atom]


class Merged:
    """Variants that differ only in how submodules are built and fed, or in steps left out.

    The first has every step. `columns` has, for each step, every variant's own or None.
    """

    def __init__(self, first: Variant) -> None:
        self.variants = [first]
        self.columns: list[list[Statement | None]] = [[step] for step in first.statements]

    @cached_property
    def condition(self) -> Term:
        """For which arguments the spec gives one of them."""
        cases = Cases([v.form.facts.essential(v.conditions) for v in self.variants])
        return cases.test(range(len(self.variants)), None)

    def take(self, variant: Variant) -> bool:
        row = self._aligned(variant)
        if row is None or not Cases([v.conditions for v in (*self.variants, variant)]).is_small:
            return False
        columns = [[*column, step] for column, step in zip(self.columns, row, strict=True)]
        if not (_can_be_left_out(self.variants[0].block, columns) and _can_choose_inputs(columns)):
            return False
        self.variants.append(variant)
        self.columns = columns
        return True

    def _aligned(self, variant: Variant) -> list[Statement | None] | None:
        """Its steps under those of the first variant, and on that one's tensors."""
        first, own, waiting = self.variants[0], variant.block, variant.statements[::-1]
        if len(own.inputs) != len(first.block.inputs) or first.hands_on != variant.hands_on:
            return None
        ours = dict(zip(own.inputs, first.block.inputs, strict=True))
        passed: dict[int, int] = {}
        row: list[Statement | None] = []
        for step in first.statements:
            inputs = tuple([passed.get(tensor, tensor) for tensor in step.inputs])
            if waiting and _are_alike(step, waiting[-1]):
                like = waiting.pop()
                ours.update(zip(like.outputs, step.outputs, strict=True))
                reads = tuple([ours[tensor] for tensor in like.inputs])
                if reads != inputs and (step.node.within or step.node.weights):
                    return None
                step = step if reads == inputs else step.on(reads)
                row.append(step._replace(builder=like.builder))
            elif len(step.outputs) == 1 and not (step.before or step.node.within):
                row.append(step if _is_idle(step, variant) else None)
                passed[step.outputs[0]] = inputs[0]
            else:
                return None
        outputs = [passed.get(tensor, tensor) for tensor in first.block.outputs]
        return None if waiting or outputs != [ours[tensor] for tensor in own.outputs] else row


def _is_idle(step: Statement, variant: Variant) -> bool:
    """Whether a step that the variant lacks changes nothing there, and so can run all the same."""
    if step.builder is None:
        return step.code in variant.form.idle
    if step.category != "dropout":
        return False
    rates = [leaf.term for leaf in printing.leaves(step.builder) if leaf.kind is float]
    return bool(rates) and all(variant.form.facts.prove_equal(rate, 0) for rate in rates)


def _are_alike(a: Statement, b: Statement) -> bool:
    """One step of the spec, or two that are built and called alike."""
    if (a.code, len(a.inputs), len(a.outputs)) != (b.code, len(b.inputs), len(b.outputs)):
        return False
    if a.before != b.before:
        return False
    places = [(step.node.span.source.name, step.node.span.start) for step in (a, b)]
    same_module = a.builder is not None and a.builder == b.builder
    return same_module or places[0] == places[1] or a.node.role == "shortcut"


def _can_choose_inputs(columns: list[list[Statement | None]]) -> bool:
    """A submodule may read one of two tensors, in a class that leaves out no step."""
    is_complete = not any(None in column for column in columns)
    for column in columns:
        steps = [step for step in column if step]
        reads = [len(inputs) for inputs in {step.inputs for step in steps}]
        if len(reads) > 1 and not (is_complete and reads == [1, 1] and steps[0].attribute):
            return False
    return True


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


def joined(parts: Sequence[Merged]) -> Merged | None:
    """One class in the place of several, if their conditions tell apart all that differ."""
    variants = [variant for part in parts for variant in part.variants]
    cases = Cases([variant.conditions for variant in variants])
    if not cases.is_small:
        return None
    for one, other in combinations(parts, 2):
        for a, b in product(one.variants, other.variants):
            texts = [[step[1:] for step in variant.statements] for variant in (a, b)]
            if texts[0] != texts[1] and cases.where([*a.conditions, *b.conditions]):
                return None
    whole, *rest = merged(variants)
    return None if rest else whole


def merged(variants: Sequence[Variant]) -> list[Merged]:
    result: list[Merged] = []
    for variant in sorted(variants, key=lambda variant: -len(variant.statements)):
        like = [m for m in result if bool(m.columns) == bool(variant.statements)]
        if not any(each.take(variant) for each in like[-_MOST_CLASSES_TRIED:]):
            result.append(Merged(variant))
    return result
