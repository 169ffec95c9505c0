"""A class for each kind of block, written from its forms and so right for any arguments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.builders import Builders, Instance, Steps
from archdsl.backends.pytorch.constructor import (
    Constructor,
    Parameter,
    flag,
)
from archdsl.backends.pytorch.definitions import Definitions
from archdsl.backends.pytorch.forward import IDENTITY
from archdsl.backends.pytorch.groups import class_name, injected
from archdsl.backends.pytorch.method import method
from archdsl.backends.pytorch.names import camel_case
from archdsl.backends.pytorch.variants import Merged, Variant, joined, merged
from archdsl.ir.code import Call, Code, Operand, Symbolic, Text, keyword
from archdsl.ir.formulas import functions as f
from archdsl.ir.formulas.forms import Forms
from archdsl.ir.formulas.parts import CallPart, Form, Interface
from archdsl.ir.graph import Block, Graph, Weights
from archdsl.ir.prune import prune
from archdsl.ir.terms import NAMED, Sum, Term, atom_of, free_in, holds

_MOST_CHOICES = 3


class _Class(NamedTuple):
    name: str
    parameters: list[Parameter]
    condition: Term
    modules: dict[Weights, str]


class _Kinds(NamedTuple):
    """The forms of a block. Where it `is_empty`, its callers build an nn.Identity instead."""

    classes: list[Merged]
    empty: list[Merged]
    is_empty: Term


class ClassWriter:
    def __init__(self, graph: Graph, file: Definitions) -> None:
        self._graph, self._forms, self._file = graph, Forms(graph.root), file
        self._known: dict[Hashable, _Kinds] = {}
        self._joints: dict[Hashable, _Kinds | None] = {}
        self._classes: dict[Merged, _Class] = {}
        assert graph.root.derivation
        self._network = self._forms.form(graph.root.derivation)
        groups = [node.target for node in graph.root.nodes if isinstance(node.target, Block)]
        names = Counter([class_name(group) for group in groups])
        self._unique = {
            g.draft or g for g in groups if names[class_name(g)] == 1 and not (g.shared or g.owns)
        }
        """The network's own groups of which no other has the name."""

    def write(self) -> str:
        """Adds the network's class to the file, with all that it needs. Returns its name."""
        graph, root, name = self._graph, self._graph.root, self._file.take(self._graph.name)
        network = Merged(self._variant(self._network, root))
        constructor = Constructor(network, self._file)
        lines, root = constructor.lines(), network.variants[0].block
        optional = [each in graph.optional for each in graph.input_names]
        steps, others = constructor.statements, graph.input_names[1:]
        calls = [function for step in steps for function in printing.functions(step.code)]
        lines += method(root, steps, self._file.forward_locals(others, calls), others, optional)
        return self._file.add_class("", lines, constructor.uses, name)

    def _variant(self, form: Form, block: Block) -> Variant:
        conditions = dict(form.facts.conditions)
        builders = Builders(self, conditions)
        view, statements, attributes = builders.of_class(block, form.parts)
        # What is left out checks nothing, so a size that comes from there holds only as it is.
        left_out = form.parts.keys() - builders.reached
        if left_out and any(
            max([m for m in form.parts if m <= mark], default=0) in left_out
            for mark in form.measured
        ):
            conditions |= dict.fromkeys(form.as_it_is(), "")
        given = block.shared if block.kind != "network" else {}
        shared = {w: (attributes[w], code) for w, code in builders.shared.items() if w in given}
        return Variant(form, view, statements, conditions, shared, bool(builders.passed - {*given}))

    def _kinds(self, interface: Interface, block: Block) -> _Kinds:
        """Of the forms of a block that is cut down like this one."""
        draft, key = block.draft or block, (interface, *_cut(block))
        ports = key[1]
        if key not in self._known:
            variants = []
            for form in interface.forms:
                wanted = tuple([form.block.outputs[port] for port in ports])
                cut = block if form.block is draft else prune(form.block, wanted, False)
                if cut.shared.keys() == block.shared.keys():
                    variants.append(self._variant(form, cut))
            every, passes = merged(variants), len(block.inputs) == len(block.outputs) == 1
            empty = [each for each in every if passes and not each.columns]
            is_empty = f.negated(f.every([f.negated(each.condition) for each in empty]))
            classes = [each for each in every if each not in empty]
            self._known[key] = _Kinds(classes, empty, is_empty)
        return self._known[key]

    def _joint(self, interface: Interface, block: Block) -> _Kinds | None:
        """One class for interfaces that have one each, and that take the same arguments."""
        key = (interface.alike[0], *_cut(block))
        if key not in self._joints:
            self._joints[key] = None
            is_simple = key[1] == (0,) and len((block.draft or block).inputs) == 1
            if is_simple and all(other.needs == interface.needs for other in interface.alike):
                every = [self._kinds(other, block) for other in interface.alike]
                are_single = all(len(kinds.classes) == 1 and not kinds.empty for kinds in every)
                if are_single and (whole := joined([kinds.classes[0] for kinds in every])):
                    self._joints[key] = _Kinds([whole], [], 0)
        return self._joints[key]

    def supplied(self, layer: str) -> str:
        return self._file.supplied(layer)

    def variable(self, wanted: str) -> str:
        return self._file.take(wanted)

    def instance(
        self,
        part: CallPart,
        block: Block,
        conditions: dict[Term, str],
        passed: Callable[[Weights], Code],
    ) -> Instance:
        kinds = called = self._kinds(part.interface, block)
        if len(part.interface.alike) > 1 and (joint := self._joint(part.interface, block)):
            # The caller's formulas still hold only for the outputs of its own case.
            needs = f.substituted(kinds.classes[0].condition, part.arguments)
            if needs != 0 and not any("#" in name for name in free_in(needs)):
                called = joint
                conditions.update({needs: ""} if free_in(needs) else {})
        modules = {weights: passed(weights) for weights in block.shared}
        code = self._instance(part, called, conditions, modules)
        if not block.shared:
            return Instance(code, {})
        assert block.derivation
        form = self._forms.form(block.derivation)
        own = next(v for each in kinds.classes for v in each.variants if v.form is form)

        def outside(leaf: Symbolic | Operand) -> Code:
            assert isinstance(leaf, Symbolic)
            return leaf._replace(term=f.substituted(leaf.term, part.arguments))

        # One shared chain may hold another, which the block knows under a name of its own.
        names = {f"self.{name}": modules[w] for w, (name, _) in own.shared.items()}
        built = {w: printing.replaced(b, outside) for w, (_, b) in own.shared.items()}
        return Instance(code, {w: printing.renamed(b, names) for w, b in built.items()})

    def _instance(
        self,
        part: CallPart,
        kinds: _Kinds,
        conditions: dict[Term, str],
        modules: dict[Weights, Code],
    ) -> Code:
        is_empty = f.substituted(kinds.is_empty, part.arguments)
        if is_empty == 1:
            return IDENTITY
        if not kinds.classes and not any("#" in name for name in free_in(is_empty)):
            conditions.update({is_empty: ""} if free_in(is_empty) else {})
            return IDENTITY
        *others, last = [self._class(each, kinds) for each in _candidates(kinds, part)]
        code = _call(last, part.arguments, modules)
        for other in others[::-1]:
            test = f.substituted(other.condition, part.arguments)
            code = _choice(_call(other, part.arguments, modules), test, code)
        if not kinds.classes:
            return code
        if others:
            return _choice(IDENTITY, is_empty, code)
        return _choice(code, f.negated(is_empty), IDENTITY)

    def _class(self, variants: Merged, kinds: _Kinds) -> _Class:
        """The first of a block's classes goes by the bare name."""
        if variants not in self._classes:
            form, block = variants.variants[0][:2]
            known = f.negated(kinds.is_empty) if kinds.classes else 1
            constructor = Constructor(variants, self._file, known)
            lines = constructor.lines()
            lines += method(block, constructor.statements, self._file.locals())
            words = [block.name, *self._forms.distinction(form)]
            if len(block.name.partition("_")[0]) == 1 and self._forms.is_shortcut(form):
                words.insert(0, "shortcut")
            number = (kinds.classes or kinds.empty).index(variants) + 1
            wanted = "".join(map(camel_case, words)) + str(number) * (number > 1)
            name = self._file.add_class(wanted, lines, constructor.uses)
            self._classes[variants] = _Class(
                name, constructor.parameters, constructor.condition, constructor.modules
            )
        return self._classes[variants]

    def container(self, group: Steps) -> Code:
        """A class for one group builds its own submodules. One for several is given them."""
        block, statements, _ = group
        if (block.draft or block) in self._unique and block.kind == "group":
            constructor = Constructor(
                Merged(Variant(self._network, block, statements, {}, {}, False)), self._file
            )
            lines = constructor.lines()
            lines += method(block, constructor.statements, self._file.locals())
            name = self._file.add_class(class_name(block), lines, constructor.uses)
            family = self._network.interface.family
            arguments = {v: family.variable(v) for p in constructor.parameters for v in p.variables}
            return _call(_Class(name, constructor.parameters, 1, {}), arguments, {})
        return injected(block, statements, self._file)


def _candidates(kinds: _Kinds, part: CallPart) -> list[Merged]:
    """The classes that a call builds in this network, after others that a short test can choose."""
    every = kinds.classes or kinds.empty
    seen = [each for each in every if any(v.form in part.forms for v in each.variants)] or every[:1]
    others = []
    for each in every if len(every) <= _MOST_CHOICES else ():
        if each not in seen:
            terms = [each.condition, *[part.arguments.get(n, 0) for n in free_in(each.condition)]]
            if not any(holds(term, NAMED) for term in terms):
                others += [each] * (f.substituted(each.condition, part.arguments) != 0)
    return [*others, *seen]


def _choice(then: Code, test: Term, otherwise: Code) -> Code:
    if isinstance(test, Sum):
        return Text(printing.CHOICE, (then, flag(test), otherwise))
    return then if test else otherwise


def _cut(block: Block) -> tuple[tuple[int, ...], frozenset[Weights]]:
    """What pruning has left of it: the places of its outputs, and the weights that it is given."""
    return tuple(map((block.draft or block).outputs.index, block.outputs)), frozenset(block.shared)


def _call(target: _Class, given: Mapping[str, Term], modules: dict[Weights, Code]) -> Code:
    arguments: list[Code] = []
    by_position = True
    for parameter in target.parameters:
        name, variables, kind, default = parameter
        terms = tuple([given.get(each, 1) for each in variables])
        by_position &= default is None or atom_of(terms[0]) == name  # Not `rate=rate`.
        if terms != default:
            items = [Symbolic(name, term, kind) for term in terms]
            value = printing.listed(items) if parameter.is_list else items[0]
            arguments.append(value if by_position else keyword(name, value))
    arguments += [keyword(name, modules[weights]) for weights, name in target.modules.items()]
    return Call(target.name, tuple(arguments))
