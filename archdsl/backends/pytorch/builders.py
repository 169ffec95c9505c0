"""The expression that builds each node as a submodule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import NamedTuple, Protocol

from archdsl.backends.pytorch import printing, streams
from archdsl.backends.pytorch.forward import IDENTITY, Statement
from archdsl.backends.pytorch.names import MODULE_ATTRIBUTES, Names
from archdsl.backends.pytorch.opening import Holder, lineage, opened
from archdsl.diagnostics import ArchError
from archdsl.ir.code import Call, Code, Constant, Operand, Symbolic, Text, call, keyword
from archdsl.ir.formulas.functions import substituted
from archdsl.ir.formulas.parts import CallPart, LayerPart, Parts, StagePart
from archdsl.ir.graph import Block, Node, Weights
from archdsl.ir.op import Op
from archdsl.ir.ops.merges import Add
from archdsl.ir.ops.opaque import Extern
from archdsl.ir.terms import Sum, Term, atoms_in, subtract, variable


class Instance(NamedTuple):
    """The code that builds a called block, and that for each of the shared weights it uses."""

    code: Code
    shared: Mapping[Weights, Code]


class Steps(NamedTuple):
    """The statements of a `forward`. Their tensors are those of `block`.

    `attributes` names the shared weights that the class holds.
    """

    block: Block
    statements: list[Statement]
    attributes: dict[Weights, str]


class Classes(Protocol):
    def instance(
        self,
        part: CallPart,
        block: Block,
        conditions: dict[Term, str],
        passed: Callable[[Weights], Code],
    ) -> Instance:
        """Builds a called block. It may add to the conditions of the class around it."""

    def container(self, steps: Steps) -> Code:
        """Builds a group whose wiring needs a class."""

    def supplied(self, layer: str) -> str:
        """The name of the caller's class for an `extern`."""

    def variable(self, wanted: str) -> str:
        """A name that is free everywhere in the file."""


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
        if isinstance(inner := node.target, Block) and streams.is_list(inner):
            return False
        tensors = node.outputs
    return tensors == block.outputs and len(tensors) == 1 and block.kind in ("group", "stage")


class Builders:
    """For the nodes of one class. `reached` collects the marks of the tensors that it computes.

    `shared` has the code that builds each of the shared weights, as their first use gives it.
    Those in `passed` are also handed to a submodule.
    """

    def __init__(self, classes: Classes, conditions: dict[Term, str]) -> None:
        self._classes, self._conditions = classes, conditions
        self.reached: set[int] = set()
        self.shared: dict[Weights, Code] = {}
        self.passed: set[Weights] = set()
        self._references: dict[Weights, str] = {}
        """What the constructor calls each of the shared weights."""

    def of_class(self, block: Block, parts: Parts) -> Steps:
        attributes = _attributes(block, [*block.owns, *block.shared])
        self._references |= {weights: f"self.{name}" for weights, name in attributes.items()}
        return self._steps(block, attributes, lambda _: parts)

    def _container(self, block: Block, parts: Callable[[Node], Parts]) -> Code:
        """The constructor around it builds its submodules, and passes them in."""
        attributes = _attributes(block, [*block.owns, *block.shared])
        steps = self._steps(block, attributes, parts)
        called = {streams.shared_by(node) for node in steps.block.nodes}
        given = [(attributes[w], self._reference(w)) for w in block.shared if w in called]
        for weights in block.owns:
            self.shared.pop(weights, None)
        if given:
            first = steps.statements[0]
            steps.statements[0] = first._replace(before=(*given, *first.before))
        return self._classes.container(steps)

    def _reference(self, weights: Weights) -> Code:
        self.passed.add(weights)
        if weights not in self._references:  # A container owns them, and has no `self` yet.
            self._references[weights] = self._classes.variable(weights.name)
        return Text(self._references[weights])

    def _steps(
        self, block: Block, attributes: dict[Weights, str], parts: Callable[[Node], Parts]
    ) -> Steps:
        """`parts` gives those for each of the block's nodes."""
        view, result = opened(block, _opens), list[Statement]()
        holder = Holder(Names(MODULE_ATTRIBUTES | {*attributes.values()}))
        starts: dict[str, int] = {}
        lists = {view.inputs[: streams.listed_inputs(view)]}
        waiting = [w for w in attributes if w in block.owns or block.kind == "network"]
        homes: list[tuple[int, Weights]] = []
        for node in view.nodes:
            top = lineage(node)[0]
            place = starts.setdefault(top.name, len(result))
            result.append(
                step := self._statement(node, parts(top), attributes, node.inputs in lists)
            )
            lists.add(node.outputs[: step.listed])
            if step.builder:
                holder.add(lineage(node), step.builder)
            homes += [(place, weights) for weights in self.shared if weights in waiting]
            waiting = [weights for weights in waiting if weights not in self.shared]
        result = [_placed(step, holder) if step.builder else step for step in result]
        extras: list[tuple[int, str, Code]] = []
        for place, weights in homes:
            code, local = self.shared[weights], self._references.get(weights, "self.")
            if not local.startswith("self."):
                code = Text(f"({local} := {{}})", (code,))
            extras.append((place, attributes[weights], code))
        extras += [(starts[name], *group) for name, group in holder.groups().items()]
        for place, name, code in extras:
            result[place] = result[place]._replace(before=(*result[place].before, (name, code)))
        return Steps(view, result, attributes)

    def _statement(
        self, node: Node, parts: Parts, attributes: dict[Weights, str], is_list: bool
    ) -> Statement:
        """With `is_list`, its inputs are one list. The call of a submodule has no name yet."""
        operands = streams.operands(node)
        layer = _layer(node, parts) if isinstance(node.target, Op) else None
        self.reached.add(node.mark)
        if node.weights:
            self._note_shared(node, parts)
            return Statement(node, Call(f"self.{attributes[node.weights]}", operands))
        if isinstance(node.target, Block) and (weights := streams.one_for_all(node.target)):
            for item in node.target.nodes:
                self._note_shared(item, parts)
            use = call(f"self.{attributes[weights]}", Text("x"))
            return Statement(node, Text(printing.LIST, (use, Text("for x in {}", operands))))
        if type(node.target) is Add and is_list:  # The same for any number.
            return Statement(node, call("add_alike", Call("[", operands)))
        if layer and not is_submodule(node, bool(layer.module), bool(layer.function)):
            return Statement(node, _function(layer))
        return Statement(node, Call("", operands), builder=self._builder(node, parts))

    def _note_shared(self, node: Node, parts: Parts) -> None:
        assert node.weights
        if node.weights not in self.shared:
            self.shared[node.weights] = self._builder(node._replace(weights=None), parts)
        elif isinstance(block := node.target, Block):
            groups = [block] * (block.derivation is None)
            for group in groups:
                self.reached.update([inner.mark for inner in group.nodes])
                inside = [inner.target for inner in group.nodes]
                groups += [b for b in inside if isinstance(b, Block) and b.derivation is None]

    def _builder(self, node: Node, parts: Parts) -> Code:
        block, part = node.target, parts.get(node.mark)
        self.reached.add(node.mark)
        if node.weights:
            self._note_shared(node, parts)
            return self._reference(node.weights)
        if isinstance(block, Extern) and isinstance(code := _layer(node, parts).module, Call):
            return Call(self._classes.supplied(block.name), tuple(map(_spelled, code.arguments)))
        if isinstance(block, Op):
            return _layer(node, parts).module or self._alone(node, parts)
        if block.derivation:
            assert isinstance(part, CallPart)
            code, shared = self._classes.instance(part, block, self._conditions, self._reference)
            self.shared |= {w: built for w, built in shared.items() if w not in self.shared}
            return code
        if not block.nodes and len(block.inputs) == len(block.outputs) == 1:
            return IDENTITY
        stage = part if block.kind == "stage" and isinstance(part, StagePart) else None
        parts_at = stage.unit if stage else lambda _: parts
        if container := streams.container(block):
            return Call(container, _runs([self._builder(unit, parts) for unit in block.nodes]))
        if block.owns or not is_sequence(block, lambda inner: bool(_layer(inner, parts).module)):
            return self._container(block, lambda inner: parts_at(int(inner.name) if stage else 0))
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
        return Call("nn.Sequential", _runs(units))

    def _alone(self, node: Node, parts: Parts) -> Code:
        """A module for a stage's unit that is only a function."""
        ends = node.inputs, node.outputs
        block = Block("group", node.target.name, {}, (node,), *ends, (), (), {}, None)
        return self._container(block, lambda _: parts)

    def _looped(self, block: Block, stage: StagePart, repeats: Term) -> tuple[Code, ...]:
        def at(code: Code, index: int) -> Code:
            def leaf(part: Symbolic | Operand) -> Code:
                assert isinstance(part, Symbolic)
                return part._replace(term=substituted(part.term, {stage.variable: index}))

            return printing.replaced(code, leaf)

        first = self._builder(block.nodes[0], stage.units[0])
        later = self._builder(block.nodes[min(1, len(block.nodes) - 1)], stage.units[1])
        terms = [leaf.term for leaf in printing.leaves(later) if isinstance(leaf, Symbolic)]
        if at(later, 0) == first and not _reads_before_table(terms, stage.variable):
            return (_loop(later, stage.variable, 0, repeats),)
        return (first, at(later, 1) if repeats == 2 else _loop(later, stage.variable, 1, repeats))


def _reads_before_table(terms: Iterable[Term], variable: str) -> bool:
    """A rule may hold before its first value too, but there a list would give its last."""
    return any(
        (atom.kind == "item" and substituted(atom.operands[1], {variable: 0}) == -1)
        or _reads_before_table(atom.operands, variable)
        for term in terms
        for atom in atoms_in(term)
    )


def _opens(node: Node, block: Block) -> bool:
    """Whether the `forward` around a group runs its steps, because no module would read well.

    That is so if it calls shared weights, only joins tensors, or has streams that fit no container.
    """
    if node.weights or block.owns or block.derivation or streams.one_for_all(block):
        return False
    if not block.layers and (node.within or len(block.inputs) + len(block.outputs) > 2):
        return not block.shared
    if streams.has_units(block) and (block.kind == "group" or block.ports.takes):
        return not streams.container(block) or (block.kind == "group" and _calls_shared(block))
    return block.kind == "group" and (_calls_shared(block) or _only_joins(block))


def _only_joins(block: Block) -> bool:
    """Whether it computes with several tensors, and has no submodule."""
    return len(block.inputs) > 1 and all(
        isinstance(op := node.target, Op) and not op.module(*block.shapes_of(node.inputs))
        for node in block.nodes
    )


def _calls_shared(block: Block) -> bool:
    """Itself or in a group, and not through a block that is handed the weights."""
    return bool(block.shared) and any(
        node.weights
        or (
            isinstance(inner := node.target, Block)
            and inner.kind == "group"
            and _calls_shared(inner)
        )
        for node in block.nodes
    )


def _placed(step: Statement, holder: Holder) -> Statement:
    """The call of a submodule, with its name. One in an opened group is built with the group."""
    assert isinstance(step.code, Call)
    path = holder.path(lineage(step.node))
    step = step._replace(code=Call(f"self{path}", step.code.arguments))
    return step._replace(builder=None) if step.node.within else step._replace(attribute=path[1:])


def _attributes(block: Block, shared: Iterable[Weights]) -> dict[Weights, str]:
    """The names of the block's own nodes come first, because they are state dict keys."""
    names = Names(MODULE_ATTRIBUTES | {node.name for node in block.nodes if not node.weights})
    definition = (block.draft or block).definition
    given = definition.shared() if definition else {}
    return {weights: names.take(given.get(weights, weights.name)) for weights in shared}


def _layer(node: Node, parts: Parts) -> LayerPart:
    part = parts[node.mark]
    assert isinstance(part, LayerPart)
    return part


def _spelled(argument: Code) -> Code:
    """Equal code is written once, and as constants `True`, 1 and 1.0 would be equal."""
    return Text(printing.flat(argument)) if isinstance(argument, Constant) else argument


def _function(layer: LayerPart) -> Code:
    if layer.function is None:
        raise ArchError(f"`{layer.op.caption()}` has no PyTorch form")
    return layer.function


def _runs(units: list[Code]) -> tuple[Code, ...]:
    """The units, with a loop for each run of equal ones."""
    runs = [(unit, len(list(run))) for unit, run in groupby(units)]
    return tuple([_loop(unit, "", 0, count) if count > 1 else unit for unit, count in runs])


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
