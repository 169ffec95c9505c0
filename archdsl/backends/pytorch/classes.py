"""A class for each kind of block, written from its forms and so right for any arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from archdsl.backends.pytorch import printing, streams
from archdsl.backends.pytorch.builders import IDENTITY, Builders, Instance, Steps
from archdsl.backends.pytorch.constructor import (
    Constructor,
    Parameter,
    flag,
    free_attributes,
    listed,
    with_attributes,
)
from archdsl.backends.pytorch.definitions import Definitions
from archdsl.backends.pytorch.forward import Body, Statement
from archdsl.backends.pytorch.names import Names, camel_case
from archdsl.backends.pytorch.printing import INDENT
from archdsl.backends.pytorch.variants import Merged, Variant, merged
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
        self._known: dict[tuple[Interface, tuple[int, ...], frozenset[Weights]], _Kinds] = {}
        self._classes: dict[Merged, _Class] = {}

    def write(self) -> str:
        """Adds the network's class to the file, with all that it needs. Returns its name."""
        graph, root, name = self._graph, self._graph.root, self._file.take(self._graph.name)
        assert root.derivation
        network = Merged(self._variant(self._forms.form(root.derivation), root))
        constructor = Constructor(network, self._file)
        lines, root = constructor.lines(), network.variants[0].block
        optional = [each in graph.optional for each in graph.input_names]
        lines += self._forward(root, constructor.statements, graph.input_names[1:], optional)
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
        shared = {weights: (attributes[weights], builders.shared[weights]) for weights in given}
        return Variant(form, view, statements, conditions, shared, bool(builders.passed - {*given}))

    def _kinds(self, interface: Interface, block: Block) -> _Kinds:
        """Of the forms of a block that is cut down like this one."""
        draft = block.draft or block
        ports = tuple(map(draft.outputs.index, block.outputs))
        key = interface, ports, frozenset(block.shared)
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
        kinds = self._kinds(part.interface, block)
        code = self._instance(part, kinds, conditions, {w: passed(w) for w in block.shared})
        if not block.shared:
            return Instance(code, {})
        assert block.derivation
        form = self._forms.form(block.derivation)
        own = next(v for each in kinds.classes for v in each.variants if v.form is form)

        def outside(leaf: Symbolic | Operand) -> Code:
            assert isinstance(leaf, Symbolic)
            return leaf._replace(term=f.substituted(leaf.term, part.arguments))

        return Instance(
            code, {w: printing.replaced(b, outside) for w, (_, b) in own.shared.items()}
        )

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
        code = _call(last, part, modules)
        for other in others[::-1]:
            test = f.substituted(other.condition, part.arguments)
            code = _choice(_call(other, part, modules), test, code)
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
            lines += self._forward(block, constructor.statements, _input_names(block))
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
        block, statements, _ = group
        attributes = free_attributes(statements)
        given: list[tuple[str, Code]] = []
        own: list[tuple[str, Code]] = []
        stored: dict[Term, str] = {}
        steps = []
        for step in statements:
            given += step.before
            steps.append(with_attributes(step, attributes, stored, given))
            if step.builder and _is_fixed(step):
                own.append((step.attribute, step.builder))
            elif step.builder:
                given.append((step.attribute, step.builder))
        names = Names({"self", "super", "nn"})
        arguments = [names.take(name) for name, _ in given]
        kinds = [
            code.kind.__name__ if isinstance(code, Symbolic) else "nn.Module" for _, code in given
        ]
        lines = []
        if given or own:
            declared = [
                Text("self"),
                *[Text(f"{a}: {k}") for a, k in zip(arguments, kinds, strict=True)],
            ]
            lines += printing.statement(Call("__init__", tuple(declared)), 1, "def ", ":")
            lines.append(f"{INDENT * 2}super().__init__()")
            values = dict(zip(dict(given), map(Text, arguments), strict=True)) | dict(own)
            for attribute, code in values.items():
                lines += printing.statement(code, 2, f"self.{attribute} = ")
            lines.append("")
        lines += self._forward(block, steps, _input_names(block))
        codes = [*[step.code for step in steps], *dict(own).values()]
        uses = {function for code in codes for function in printing.functions(code)}
        name = self._file.add_class(
            camel_case(block.name.rstrip("0123456789_") or "unit"), lines, uses
        )
        if len(given) == 1:
            return Call(name, (given[0][1],))
        return Call(
            name, tuple([keyword(a, code) for a, (_, code) in zip(arguments, given, strict=True)])
        )

    def _forward(
        self,
        block: Block,
        steps: list[Statement],
        others: Sequence[str],
        optional: Sequence[bool] = (),
    ) -> list[str]:
        names = self._file.locals()
        taken, given = streams.listed_inputs(block), streams.listed_outputs(block)
        inputs = [names.take(name) for name in ("xs" if taken else "x", *others)]
        declared = [Text("self")]
        for place, (name, kind) in enumerate(zip(inputs, _types(block.inputs, taken), strict=True)):
            ending = " | None = None" if optional and optional[place] else ""
            declared.append(Text(f"{name}: {kind}{ending}"))
        results = _types(block.outputs, given)
        result = f"tuple[{', '.join(results)}]" if len(results) > 1 else results[0]
        head = printing.statement(Call("forward", tuple(declared)), 1, "def ", f" -> {result}:")
        if len(head[-1]) > printing.WIDTH:
            items = [f"{INDENT * 2}{kind}," for kind in results]
            head[-1:] = [f"{INDENT}) -> tuple[", *items, f"{INDENT}]:"]
        return head + Body(block, steps, inputs, names).lines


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


def _types(tensors: tuple[int, ...], listed: int) -> list[str]:
    return ["list[torch.Tensor]"] * bool(listed) + ["torch.Tensor"] * (len(tensors) - listed)


def _is_fixed(step: Statement) -> bool:
    """Whether it is an activation that a container can build, so that it need not be passed."""
    is_constant = step.builder is not None and not any(printing.leaves(step.builder))
    return step.category == "activation" and not step.node.params and is_constant


def _input_names(block: Block) -> list[str]:
    """For those after the first: the parameter that brings or takes each, or else its label."""
    names = [_input_name(block, t) for t in block.inputs[streams.listed_inputs(block) or 1 :]]
    stems = [name.rstrip("0123456789_") or name for name in names]
    return stems if len(set(stems)) == len(stems) else names


def _input_name(block: Block, tensor: int) -> str:
    label = block.ports.names.get(tensor, "")
    if block.derivation:
        entered = block.derivation.entered[(block.draft or block).inputs.index(tensor) - 1]
        label = entered.name or label
    else:
        for node in block.nodes:
            if isinstance(inner := node.target, Block) and tensor in node.inputs[1:]:
                own = inner.inputs[node.inputs.index(tensor, 1)]
                label = _input_name(inner, own) if own not in inner.ports.takes else label
                break
    name = label.rpartition(".")[2].replace("[", "").replace("]", "")
    return name if name not in ("", "input") else "other"


def _call(target: _Class, part: CallPart, modules: dict[Weights, Code]) -> Code:
    arguments: list[Code] = []
    by_position = True
    for parameter in target.parameters:
        name, variables, kind, default = parameter
        terms = tuple([part.arguments.get(each, 1) for each in variables])
        by_position &= default is None or atom_of(terms[0]) == name  # Not `rate=rate`.
        if terms != default:
            items = [Symbolic(name, term, kind) for term in terms]
            value = listed(items) if parameter.is_list else items[0]
            arguments.append(value if by_position else keyword(name, value))
    arguments += [keyword(name, modules[weights]) for weights, name in target.modules.items()]
    return Call(target.name, tuple(arguments))
