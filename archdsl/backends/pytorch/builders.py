"""The expression that builds each node as a submodule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Protocol

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.forward import Statement
from archdsl.backends.pytorch.names import MODULE_ATTRIBUTES, Names
from archdsl.diagnostics import ArchError
from archdsl.ir.code import Call, Code, Operand, Symbolic, Text, call, keyword
from archdsl.ir.formulas.functions import substituted
from archdsl.ir.formulas.parts import CallPart, LayerPart, Parts, StagePart
from archdsl.ir.graph import Block, Node
from archdsl.ir.op import Op
from archdsl.ir.terms import Sum, Term, subtract, variable

IDENTITY = call("nn.Identity")


class Classes(Protocol):
    def instance(self, part: CallPart, block: Block, conditions: dict[Term, str]) -> Code:
        """Builds a called block. It may add to the conditions of the class around it."""

    def container(self, block: Block, statements: list[Statement]) -> Code:
        """Builds a group whose wiring needs a class."""


def is_submodule(node: Node, has_module: bool, has_function: bool) -> bool:
    """A layer that can be both is a submodule only if it has a name of its own."""
    return has_module and (bool(node.role) or not has_function)


def is_sequence(block: Block, has_module: Callable[[Node], bool]) -> bool:
    """Whether a stage or a group is a straight line of modules, and so an nn.Sequential."""
    tensors = block.inputs
    for node in block.nodes:
        if node.inputs != tensors or len(tensors) > 1 or node.role == "label":
            return False
        if node.role != "unit" and isinstance(node.target, Op) and not has_module(node):
            return False
        tensors = node.outputs
    return tensors == block.outputs and len(tensors) == 1 and block.derivation is None


class Builders:
    """For the nodes of one class. `reached` collects the marks of the tensors that it computes."""

    def __init__(self, classes: Classes, conditions: dict[Term, str]) -> None:
        self._classes, self._conditions = classes, conditions
        self.reached: set[int] = set()

    def statements(self, nodes: Sequence[Node], parts: Callable[[int], Parts]) -> list[Statement]:
        """`parts` gives those for the node at each place."""
        names, result = Names(MODULE_ATTRIBUTES), []
        for place, node in enumerate(nodes):
            if isinstance(node.target, Op):
                layer = _layer(node, parts(place))
                if not is_submodule(node, bool(layer.module), bool(layer.function)):
                    self.reached.add(node.mark)
                    result.append(Statement(node, _function(layer)))
                    continue
            name, operands = names.take(node.name), tuple(map(Operand, range(len(node.inputs))))
            result.append(
                Statement(
                    node, Call(f"self.{name}", operands), name, self._builder(node, parts(place))
                )
            )
        return result

    def _builder(self, node: Node, parts: Parts) -> Code:
        block, part = node.target, parts.get(node.mark)
        self.reached.add(node.mark)
        if isinstance(block, Op):
            return _layer(node, parts).module or self._alone(node, parts)
        if block.derivation:
            assert isinstance(part, CallPart)
            return self._classes.instance(part, block, self._conditions)
        if not block.nodes and len(block.inputs) == len(block.outputs) == 1:
            return IDENTITY
        stage = part if block.kind == "stage" and isinstance(part, StagePart) else None
        parts_at = stage.unit if stage else lambda _: parts
        if not is_sequence(block, lambda inner: bool(_layer(inner, parts).module)):
            places = {
                place: int(inner.name) if stage else 0 for place, inner in enumerate(block.nodes)
            }
            return self._classes.container(
                block, self.statements(block.nodes, lambda p: parts_at(places[p]))
            )
        if block.kind != "stage":
            names = Names(MODULE_ATTRIBUTES)
            named = [keyword(names.take(n.name), self._builder(n, parts)) for n in block.nodes]
            return Call("chain", tuple(named))
        if stage and stage.repeats is not None:
            return Call("nn.Sequential", self._looped(block, stage, stage.repeats))
        built: dict[tuple[int, object], Code] = {}
        units = []
        for place, unit in enumerate(block.nodes):
            own = parts_at(int(unit.name) if stage else place)
            if not stage or (id(own), unit.target) not in built:
                built[id(own), unit.target] = self._builder(unit, own)
            units.append(built[id(own), unit.target])
        runs = [(unit, len(list(run))) for unit, run in groupby(units)]
        return Call(
            "nn.Sequential", tuple([_loop(unit, "", 0, n) if n > 1 else unit for unit, n in runs])
        )

    def _alone(self, node: Node, parts: Parts) -> Code:
        """A module for a stage's unit that is only a function."""
        ends = node.inputs, node.outputs
        block = Block("group", node.target.name, {}, (node,), *ends, (), (), {}, None)
        return self._classes.container(block, [Statement(node, _function(_layer(node, parts)))])

    def _looped(self, block: Block, stage: StagePart, repeats: Term) -> tuple[Code, ...]:
        def at(code: Code, index: int) -> Code:
            def leaf(part: Symbolic | Operand) -> Code:
                assert isinstance(part, Symbolic)
                return part._replace(term=substituted(part.term, {stage.variable: index}))

            return printing.replaced(code, leaf)

        first = self._builder(block.nodes[0], stage.units[0])
        later = self._builder(block.nodes[min(1, len(block.nodes) - 1)], stage.units[1])
        if at(later, 0) == first:
            return (_loop(later, stage.variable, 0, repeats),)
        return (first, at(later, 1) if repeats == 2 else _loop(later, stage.variable, 1, repeats))


def _layer(node: Node, parts: Parts) -> LayerPart:
    part = parts[node.mark]
    assert isinstance(part, LayerPart)
    return part


def _function(layer: LayerPart) -> Code:
    if layer.function is None:
        raise ArchError(f"`{layer.op.caption()}` has no PyTorch form")
    return layer.function


def _loop(unit: Code, index: str, start: int, stop: Term) -> Code:
    """The unit for each index from `start` up to `stop`."""
    if not any(
        isinstance(leaf.term, Sum) and index in leaf.term.free for leaf in printing.leaves(unit)
    ):
        clause = Text("for _ in range({})", (Symbolic("", subtract(stop, start), int),))
    else:
        bounds = (Symbolic("", variable(index, 0), int), Symbolic("", stop, int))
        clause = Text(f"for {{}} in range({'1, ' * start}{{}})", bounds)
    return Text(printing.UNPACKED_LIST, (unit, clause))
