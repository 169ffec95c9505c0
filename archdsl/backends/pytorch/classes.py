"""One class for each kind of block: instances that are wired alike share it, through arguments."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from archdsl.backends.pytorch import helpers, loops, printing, steps
from archdsl.backends.pytorch.names import GLOBALS, MODULE_ATTRIBUTES, Names, camel_case
from archdsl.backends.pytorch.printing import INDENT
from archdsl.backends.pytorch.sharing import ties
from archdsl.backends.pytorch.shortcuts import padding_shortcut
from archdsl.backends.pytorch.signature import ABSENT, Column, Signature
from archdsl.diagnostics import ArchError
from archdsl.ir.code import Call, Code, Constant, Operand, Text, call
from archdsl.ir.graph import Block, Graph, Node
from archdsl.ir.op import Op
from archdsl.ir.wiring import Part, Wirings

_IDENTITY = call("nn.Identity")
_LOOP_VARIABLES = frozenset({"i", *(f"i{depth}" for depth in range(1, 101))})


class _Instance(NamedTuple):
    block: Block
    steps: list[steps.Statement]
    needs: list[Block]
    """The blocks inside it that are classes themselves."""


class ClassWriter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._globals = GLOBALS | helpers.names()
        self._class_names = Names(self._globals)
        self.network_name = self._class_names.take(graph.name)
        self._globals |= {self.network_name}
        self._instances: dict[Block, _Instance] = {}
        self._constructors: dict[Block, Code] = {}
        self._shortcuts: set[Block] = set()

    def write(self) -> list[str]:
        """The classes, each after those that it uses."""
        self._collect(self._graph.root)
        wirings = Wirings()
        kinds: dict[Hashable, list[_Instance]] = {}
        for instance in self._instances.values():
            block = instance.block
            slots = tuple(steps.attributes(block).values())
            parts = [Part(printing.skeleton(s.code), s.inputs, s.outputs) for s in instance.steps]
            key = (block.kind, block.name, slots, wirings.of(block.inputs, parts, block.outputs))
            kinds.setdefault(key, []).append(instance)
        waiting, texts = list(kinds.values()), []
        while waiting:
            group = next((g for g in waiting if all(map(self._is_ready, g))), None)
            if group is None:  # A block that holds its own kind: one class for each level.
                group = next(g for g in waiting if any(map(self._is_ready, g)))
                waiting.append([instance for instance in group if not self._is_ready(instance)])
            waiting = [other for other in waiting if other is not group]
            texts.append(self._class([instance for instance in group if self._is_ready(instance)]))
        return texts

    def _is_ready(self, instance: _Instance) -> bool:
        return all(block in self._constructors for block in instance.needs)

    def _collect(self, block: Block) -> None:
        if block not in self._instances:
            needs = list(dict.fromkeys(self._classes_inside(block)))
            for inner in needs:
                self._collect(inner)
            forward = steps.plain_steps(block)
            self._instances[block] = _Instance(block, forward, needs)

    def _classes_inside(self, block: Block) -> Iterator[Block]:
        for node in block.nodes:
            if isinstance(inner := node.target, Block) and not self._ready_made(node, inner):
                if node.role == "shortcut":
                    self._shortcuts.add(inner)
                yield from self._classes_inside(inner) if steps.is_sequence(inner) else [inner]

    def _ready_made(self, node: Node, block: Block) -> Code | None:
        if not block.layers and len(block.inputs) == len(block.outputs) == 1:
            return _IDENTITY
        return padding_shortcut(block) if node.role == "shortcut" else None

    def _constructor(self, holder: Block, node: Node) -> Code:
        block = node.target
        if isinstance(block, Op):
            module = block.module(*holder.shapes_of(node.inputs))
            if module is None:
                raise ArchError(f"`{block.caption()}` has no PyTorch form")
            return module
        if known := self._ready_made(node, block) or self._constructors.get(block):
            return known
        parts = [self._constructor(block, inner) for inner in block.nodes]
        if block.kind == "stage":
            builder, parts = "nn.Sequential", loops.looped(parts)
        else:
            names = Names(MODULE_ATTRIBUTES)
            named = zip(block.nodes, parts, strict=True)
            builder, parts = "chain", [printing.keyword(names.take(n.name), p) for n, p in named]
        return Call(builder, tuple(parts))

    def _class(self, group: list[_Instance]) -> str:
        blocks = [instance.block for instance in group]
        first, is_root = blocks[0], blocks[0] is self._graph.root
        name = self.network_name
        if not is_root:
            name = camel_case(first.name)
            is_letter = first in self._shortcuts and len(name) == 1
            name = self._class_names.take(f"Shortcut{name}" if is_letter else name)
            self._globals |= {name}
        local = Names(self._globals | _LOOP_VARIABLES)
        signature = Signature(blocks, local, fixed=is_root)
        slots = steps.attributes(first)
        body: list[str] = []
        nodes = [[n for n in b.nodes if steps.function_of(b, n) is None] for b in blocks]
        for slot, column in zip(slots.values(), zip(*nodes, strict=True), strict=True):
            built = [self._constructor(b, n) for b, n in zip(blocks, column, strict=True)]
            reads_input = column[0].inputs[0] == first.inputs[0]
            body += _assignment(slot, built, signature, local, reads_input)
        if is_root:
            body += [f"{INDENT * 2}{line}" for line in ties(first)]
        forward = _shared_steps(
            group, signature, Names({*MODULE_ATTRIBUTES, *slots.values()}), body
        )

        declared = [Text("self")]
        passed: list[list[Code]] = [[] for _ in blocks]
        for position, (parameter, values, has_default, default) in enumerate(
            signature.parameters()
        ):
            ending = f" = {printing.literal(default)}" if has_default else ""
            declared.append(
                Text(f"{parameter}: {_annotation((*values, *[default] * has_default))}{ending}")
            )
            for arguments, value in zip(passed, values, strict=True):
                arguments.append(Constant(parameter, value, has_default or position >= 2, default))
        for block, arguments in zip(blocks, passed, strict=True):
            self._constructors[block] = Call(name, tuple(arguments))

        text = [f"class {name}(nn.Module):"]
        if body:
            text += printing.lines(Call("__init__", tuple(declared)), 1, "def ", " -> None:")
            text += [f"{INDENT * 2}super().__init__()", *body, ""]
        return "\n".join(text + self._forward(first, forward, is_root))

    def _forward(self, block: Block, forward: list[steps.Statement], is_root: bool) -> list[str]:
        names = Names(self._globals)
        wanted = self._graph.input_names[1:] if is_root else ["other"] * (len(block.inputs) - 1)
        inputs = [names.take(name) for name in ("x", *wanted)]
        declared = [Text("self")]
        for name, label in zip(inputs, ("x", *wanted), strict=True):
            optional = is_root and len(declared) > 1 and label in self._graph.optional
            declared.append(Text(f"{name}: torch.Tensor{' | None = None' * optional}"))
        result = "torch.Tensor" if len(block.outputs) == 1 else "tuple[torch.Tensor, ...]"
        head = printing.lines(Call("forward", tuple(declared)), 1, "def ", f" -> {result}:")
        return head + steps.body_lines(block, forward, inputs, names)


def _annotation(column: Column) -> str:
    kinds = {type(value) for value in column}
    spelled = {
        bool: "bool",
        int: "int",
        float: "float",
        str: "str",
        tuple: "tuple",
        type(None): "None",
    }
    kinds -= {int} if float in kinds else set()
    return " | ".join(name for kind, name in spelled.items() if kind in kinds)


def _unified(codes: Sequence[Code | None], signature: Signature, reads_input: bool = False) -> Code:
    """One tree that stands for all of these, which have one skeleton. None is left out."""
    sample = next(code for code in codes if code is not None)
    samples = list(printing.values(sample))
    rows = [[v.value for v in printing.values(c)] if c else [ABSENT] * len(samples) for c in codes]
    parts = []
    for position, (value, column) in enumerate(zip(samples, zip(*rows, strict=True), strict=True)):
        parts.append(signature.expression(value, column, reads_input and position == 0))
    return printing.filled(sample, parts)


def _assignment(
    slot: str, built: list[Code], signature: Signature, local: Names, reads_input: bool
) -> list[str]:
    """The lines that set a submodule; an `if` where instances hold different kinds of module."""
    shapes = [printing.skeleton(code) for code in built]
    last = printing.skeleton(_IDENTITY)
    kinds = sorted(dict.fromkeys(shapes), key=lambda kind: kind == last)
    text: list[str] = []
    for position, kind in enumerate(kinds):
        if position < len(kinds) - 1:
            wanted = tuple([ABSENT if s in kinds[:position] else s == kind for s in shapes])
            word = "elif" if position else "if"
            text.append(f"{INDENT * 2}{word} {signature.condition(slot, wanted)}:")
        elif position:
            text.append(f"{INDENT * 2}else:")
        members = [
            code if shape == kind else None for code, shape in zip(built, shapes, strict=True)
        ]
        depth = 2 + (len(kinds) > 1)
        code = _with_tables_named(
            _unified(members, signature, reads_input), slot, local, depth, text
        )
        text += printing.lines(code, depth, f"self.{slot} = ")
    return text


def _with_tables_named(code: Code, slot: str, local: Names, depth: int, text: list[str]) -> Code:
    """Moves long tuples into variables, whose lines are added to `text`."""
    named: dict[str, str] = {}

    def name(leaf: Constant | Operand) -> Code:
        if not isinstance(leaf, Constant) or not isinstance(leaf.value, tuple):
            return leaf
        if len(leaf.value) < loops.SHORTEST_TABLE:
            return leaf
        key = repr(leaf.value)
        if key not in named:
            named[key] = local.take(f"{slot}_{leaf.name}")
            text.extend(printing.table_lines(named[key], leaf.value, depth))
        return printing.in_place_of(leaf, Text(named[key]))

    return printing.replaced(code, name)


def _shared_steps(
    group: list[_Instance], signature: Signature, attributes: Names, body: list[str]
) -> list[steps.Statement]:
    """One `forward` for all. Constants that differ become attributes, set in `body`."""
    stored: dict[str, str] = {}
    shared = []
    for column in zip(*[instance.steps for instance in group], strict=True):
        parts: list[Code] = []
        for values in zip(*[printing.values(step.code) for step in column], strict=True):
            sample, constants = values[0], tuple([value.value for value in values])
            if all(printing.same(constant, sample.value) for constant in constants):
                parts.append(sample)
                continue
            formula = printing.flat(signature.expression(sample._replace(keyword=False), constants))
            if formula not in stored:
                stored[formula] = f"self.{attributes.take(sample.name)}"
                body.append(f"{INDENT * 2}{stored[formula]} = {formula}")
            parts.append(printing.in_place_of(sample, Text(stored[formula])))
        shared.append(column[0]._replace(code=printing.filled(column[0].code, parts)))
    return shared
