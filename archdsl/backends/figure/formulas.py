"""A number that differs among the instances of a block, as the spec's own formula for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from archdsl.ir.formulas import functions as f
from archdsl.ir.formulas.facts import Formula
from archdsl.ir.formulas.forms import Forms
from archdsl.ir.formulas.parts import CallPart, LayerPart, Part, StagePart, exact, values_of
from archdsl.ir.graph import Block, Node
from archdsl.ir.terms import Atom, Sum, Term, alone, as_fraction, free_in

_LONGEST = 24
_FUNCTIONS = ("floor", "ceil", "round", "min", "max")


class Formulas:
    """Finds terms in the variables of a block. Nothing is worked out until one is needed."""

    def __init__(self, root: Block) -> None:
        self._root = root

    @cached_property
    def _forms(self) -> Forms:
        return Forms(self._root, complete=False)

    def _part(self, block: Block, node: Node) -> tuple[Part | None, Mapping[str, Term]]:
        """The part for a node of the unfolded block, and what its variables are in the block's."""
        assert block.derivation
        path = [node]
        while path[-1].within:
            path.append(path[-1].within)
        parts, outer = self._forms.form(block.derivation).parts, dict[str, Term]()
        for opened, inner in zip(path[:0:-1], path[-2::-1], strict=True):
            part, target = parts.get(opened.mark), opened.target
            if isinstance(part, CallPart) and isinstance(target, Block) and target.derivation:
                outer = {name: f.substituted(term, outer) for name, term in part.arguments.items()}
                parts = self._forms.form(target.derivation).parts
            elif isinstance(part, StagePart):
                index = int(inner.name.rpartition(".")[2])
                parts, outer = part.unit(index), {**outer, part.variable: index}
        return parts.get(node.mark), outer

    def option(self, block: Block, node: Node, name: str, side: int | None) -> Term | None:
        part, outer = self._part(block, node)
        if not isinstance(part, LayerPart):
            return None
        value = vars(part.op)[name] if side is None else vars(part.op)[name][side]
        return f.substituted(value.term, outer) if isinstance(value, Formula) else exact(value)

    def argument(self, block: Block, node: Node, name: str) -> Term | None:
        part, outer = self._part(block, node)
        if isinstance(part, StagePart):
            part = next(iter(part.units[0].values()), None)
        if not isinstance(part, CallPart) or name not in part.arguments:
            return None
        return f.substituted(part.arguments[name], outer)

    def channels(self, block: Block, port: int) -> Term:
        """Those of one of its outputs."""
        assert block.derivation
        place = (block.draft or block).outputs.index(block.outputs[port])
        tensor = self._forms.form(block.derivation).outputs[place]
        return tensor.axes[tensor.channel_axis]


class Instances:
    """The blocks that one panel stands for. `symbols` has the variables that it may name."""

    def __init__(
        self, formulas: Formulas, blocks: Sequence[Block | None], symbols: Mapping[str, str]
    ) -> None:
        self.formulas, self._symbols = formulas, symbols
        self._blocks = [block for block in blocks if block and block.derivation]
        self._columns: dict[Term, list[Term]] = {}
        self._known = len(self._blocks) == len(blocks)

    @cached_property
    def _values(self) -> list[dict[str, Term]]:
        every = [values_of(block.derivation) for block in self._blocks if block.derivation]
        return [{name: exact(value) for name, value in values.items()} for values in every]

    def text(
        self, term_in: Callable[[int, Block], Term | None], values: Sequence[object]
    ) -> str | None:
        """The formula of the first instance or of the last, if it gives every instance's value."""
        if not self._known:
            return None
        for place in (0, len(self._blocks) - 1):
            term = term_in(place, self._blocks[place])
            if isinstance(term, Sum) and (text := self._text(term, values)):
                return text
        return None

    def _text(self, written: Term, values: Sequence[object]) -> str | None:
        constants = {}
        for name in free_in(written):
            column = {instance.get(name) for instance in self._values}
            if None in column or (name not in self._symbols and len(column) > 1):
                return None
            if name not in self._symbols:
                constants[name] = self._values[0][name]
        term = f.substituted(f.expanded(written, False), constants)
        found = self._column(term)
        if not all(
            v in (x, float(x) if isinstance(v, float) else x)
            for v, x in zip(values, found, strict=True)
            if not isinstance(x, Sum)
        ):
            return None
        text = _written(self._simplified(term), self._symbols)
        return text if len(text) <= _LONGEST and "?" not in text else None

    def _column(self, term: Term) -> list[Term]:
        if term not in self._columns:
            self._columns[term] = [f.substituted(term, values) for values in self._values]
        return self._columns[term]

    def _simplified(self, term: Term) -> Term:
        """Without the roundings, limits and choices that change nothing in any instance."""

        def change(atom: Atom) -> Term | None:
            if atom.kind not in (*_FUNCTIONS, "call", "if"):
                return None
            wanted = self._column(alone(atom))
            for operand in atom.operands[atom.kind == "if" :]:
                if self._column(operand) == wanted:
                    return self._simplified(operand)
            return None

        return f.rebuilt(term, change) if isinstance(term, Sum) else term


def _written(term: Term, symbols: Mapping[str, str]) -> str:
    """`4·width`, `C/16`, `C + 32`. A question mark stands for what a figure cannot say."""
    above, below = as_fraction(term)
    if below != 1:
        texts = [_written(side, symbols) for side in (above, below)]
        return "/".join(
            [
                f"({text})" if " " in text or ("·" in text and text is texts[1]) else text
                for text in texts
            ]
        )
    if not isinstance(term, Sum):
        return str(term)
    text = ""
    for product, factor in sorted(term.parts.items(), key=lambda part: (part[1] < 0, not part[0])):
        ordered = sorted(product, key=lambda each: each[0] == ".channels")
        names = "·".join([_atom(atom, symbols) for atom, power in ordered for _ in range(power)])
        times = (
            "" if names and factor in (1, -1) else f"{max(factor, -factor)}{'·' * (len(names) > 1)}"
        )
        text += (f" {'+−'[factor < 0]} " if text else "−" * (factor < 0)) + times + names
    return text


def _atom(atom: Atom, symbols: Mapping[str, str]) -> str:
    inside = ", ".join([_written(operand, symbols) for operand in atom.operands])
    if atom.kind in (*_FUNCTIONS, "call", "brackets"):
        return (
            f"{atom.name if atom.kind == 'call' else atom.kind.removesuffix('brackets')}({inside})"
        )
    return symbols.get(atom, "?")
