"""Builds blocks. Shapes are inferred as nodes are added, so an unchecked graph cannot exist."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from archdsl import limits
from archdsl.diagnostics import Fault, LimitFault, Span
from archdsl.ir.allocation import new
from archdsl.ir.derivation import Applied, Called, Derivation, Derived, Entered, Operand, Written
from archdsl.ir.graph import NO_PORTS, Block, BlockKind, Definition, Node, Role, Weights
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape, Stride, over, show, stride_on, times

UNKNOWN = Shape()
"""The shape of a tensor after an error. What reads it is skipped, so errors do not cascade."""


class Rule(NamedTuple):
    """What an operation does with inputs of certain shapes. An identity has no `shapes`."""

    op: Op
    shapes: tuple[Shape, ...]
    params: int
    macs: int
    step: Stride
    carrier: int


@lru_cache(maxsize=4096)
def rule_of(op: Op, inputs: tuple[Shape, ...]) -> Rule:
    op = op.fitted(*inputs)
    shapes = op.outputs(*inputs)
    for shape in shapes:
        if max(shape) > limits.SIZE:
            raise Fault(
                f"`{op.name}` gives {show(shape)}, past the limit of {limits.SIZE:,} a side"
            )
    if op.is_identity(*inputs):
        return Rule(op, (), 0, 0, (), 0)
    costs = op.params(*inputs), op.macs(*inputs) or 0
    return Rule(op, shapes, *costs, op.step(*inputs), op.carrier(*inputs))


class BlockBuilder:
    """A block under construction. Tensor 0 is the one that enters it.

    A finished block's outputs are its result and then every labelled tensor, so that any of
    them can be used from outside. `prune` later drops those that are not.

    A block that has arguments has a `derivation` of its own. A group or a stage adds to that of
    the block around it.

    Streams run as one number, a `bundle`, which no node reads or gives. A block that is entered
    by one has its members as inputs.
    """

    __slots__ = (
        *("parent", "derivation", "shapes", "strides", "marks", "nodes", "labels", "inputs"),
        *("borrows", "_names", "_counts", "_size", "ports", "bundles", "is_shared"),
    )

    def __init__(
        self,
        shape: Shape,
        parent: BlockBuilder | None = None,
        entry: int = 0,
        derivation: Derivation | None = None,
    ) -> None:
        self.parent = parent
        self.derivation: Derivation = derivation or (
            parent.derivation if parent else Derivation(shape)
        )
        if not (parent or derivation):
            self.derivation.axes = (None,) * len(shape)
        self.shapes = [shape]
        self.strides: list[Stride] = [(1,) * len(shape.sides)]
        self.marks: list[int] = [parent.marks[entry] if parent and not derivation else 0]
        """What the derivation calls each tensor."""
        self.nodes: list[Node] = []
        self.labels: dict[str, int] = {}
        self.inputs = {0: entry}
        """Each input, and the parent's tensor that feeds it."""
        self.borrows = False
        """Whether it reads a tensor from outside, and so is of no use anywhere else."""
        self._names: set[str] = set()
        self._counts: dict[str, int] = {}
        self._size = 0
        self.is_shared = False
        """If so, a label is an input of its own even where it is also the tensor that enters."""
        self.ports = NO_PORTS
        self.bundles: dict[int, tuple[int, ...]] = {}

    def child(self, entry: int, derivation: Derivation | None = None) -> BlockBuilder:
        inner = BlockBuilder(self.shapes[entry], self, entry, derivation)
        if members := self.bundles.get(entry):
            inner.inputs, base = {}, self.strides[entry]
            for t in members:
                stream = inner.tensor(self.shapes[t], over(self.strides[t], base), self.marks[t])
                inner.inputs[stream] = t
            inner.bundles[0] = tuple(inner.inputs)
            inner.ports = NO_PORTS._replace(takes=inner.bundles[0])
        return inner

    def bundle(self, members: Sequence[int]) -> int:
        """One number for these streams. It has the shape and the stride of the first."""
        first = members[0]
        number = self.tensor(self.shapes[first], self.strides[first], self.marks[first])
        self.bundles[number] = tuple(members)
        return number

    def members(self, x: int) -> tuple[int, ...]:
        return self.bundles.get(x) or (x,)

    def tensor(self, shape: Shape = UNKNOWN, stride: Stride = (), mark: int = 0) -> int:
        self.shapes.append(shape)
        self.strides.append(stride)
        self.marks.append(mark)
        return len(self.marks) - 1

    def set_entry(self, shape: Shape) -> None:
        """Gives tensor 0 of a network its shape, once that is known."""
        self.derivation.shape = self.shapes[0] = shape
        self.derivation.axes = (None,) * len(shape)
        self.strides[0] = stride_on(shape, ())

    def add_input(self, shape: Shape, axes: tuple[Operand, ...] = ()) -> int:
        stride = stride_on(shape, ())
        mark = self.derivation.enter(Entered(shape, axes or tuple(shape), stride))
        tensor = self.tensor(shape, stride, mark)
        self.inputs[tensor] = 0
        return tensor

    def borrow(self, owner: BlockBuilder, tensor: int, label: str = "") -> int:
        """Our number for a tensor of an enclosing block, which becomes one more input."""
        if owner is self:
            return tensor
        parent = self.parent
        assert parent is not None, "labels do not outlive their block"
        self.borrows = True
        self.derivation.borrows |= self.derivation is not parent.derivation
        outer = parent.borrow(owner, tensor, label)
        for inner, fed_by in self.inputs.items():
            if fed_by == outer and not (self.is_shared and inner in self.members(0)):
                return inner
        shape, mark = parent.shapes[outer], parent.marks[outer]
        entry = next(iter(self.inputs.values()))
        stride = over(parent.strides[outer], parent.strides[entry])
        if self.derivation is not parent.derivation:
            express = self.derivation.express
            axes = tuple([express(parent.axis(outer, axis)) for axis in range(len(shape))])
            steps = tuple(map(express, parent.stride(outer, entry)))
            name = self.derivation.tensor_names.get((parent.derivation.level, mark), "")
            mark = self.derivation.enter(Entered(shape, axes, steps, name))
        inner = self.tensor(shape, stride, mark)
        self.inputs[inner] = outer
        self.ports = self.ports._replace(names={**self.ports.names, inner: label})
        return inner

    def axis(self, tensor: int, axis: int) -> Derived:
        if axis == len(self.shapes[tensor]):
            raise Fault("token ids have no channels", "put `embedding(words, width)` before this")
        return self.derivation.axis(self.marks[tensor], self.shapes[tensor], axis)

    def stride(self, tensor: int, since: int, *, fold: bool = False) -> tuple[Derived, ...]:
        """Along each side; with `fold`, only one where they are equal."""
        stride, marks = over(self.strides[tensor], self.strides[since]), self.marks
        if fold and stride.count((stride or (1,))[0]) == len(stride):
            return (self.derivation.stride(marks[tensor], marks[since], -1, (stride or (1,))[0]),)
        self.derivation.unrecorded |= fold  # Sides that became equal would fold.
        derive = self.derivation.stride
        return tuple([derive(marks[tensor], marks[since], *side) for side in enumerate(stride)])

    def encloses(self, other: BlockBuilder) -> bool:
        return other.parent is not None and (other.parent is self or self.encloses(other.parent))

    def add_layer(
        self,
        op: Op,
        inputs: tuple[int, ...],
        span: Span,
        weights: Weights | None = None,
        options: tuple[tuple[str, Written], ...] = (),
    ) -> tuple[int, ...]:
        """Returns the layer's outputs. After an error, one tensor stands for them all.

        `options` has the expressions of those that are not constants.
        """
        known, strides, marks = self.shapes, self.strides, self.marks
        shapes: tuple[Shape, ...]
        sources: tuple[int, ...]
        if len(inputs) == 1:
            shapes, sources = (known[inputs[0]],), (marks[inputs[0]],)
        else:
            shapes, sources = tuple([known[t] for t in inputs]), tuple([marks[t] for t in inputs])
        if not all(shapes):
            return (self.tensor(),)
        if self.bundles and (streams := next(filter(None, map(self.bundles.get, inputs)), None)):
            raise _takes_one(op, len(streams))
        op, results, params, macs, step, carrier = rule_of(op, shapes)
        entry = new(Applied, (op, options, sources, shapes, len(results)))
        mark = self.derivation.record(entry, len(results))
        if not results:
            return inputs[:1]
        stride = strides[inputs[carrier]]
        stride = times(stride, step) if step else stride
        outputs: tuple[int, ...] = ()
        for shape in results:
            marks.append(mark + len(outputs))
            outputs += (len(known),)
            known.append(shape)
            strides.append(
                stride if len(shape) == len(stride) + 1 > 2 else stride_on(shape, stride)
            )
        fields = (self._counted(op.name), op, inputs, outputs, params, macs, span)
        self._append(new(Node, (*fields, "", weights, None, mark)), 1)
        return outputs

    def settle_last(self, op: Op, inputs: tuple[int, ...]) -> None:
        """Puts an opaque layer in the place of the last, whose entry stays as its shape rule."""
        shapes = [self.shapes[tensor] for tensor in inputs]
        params, macs = op.params(*shapes), op.macs(*shapes) or 0
        self.nodes[-1] = self.nodes[-1]._replace(target=op, inputs=inputs, params=params, macs=macs)

    def add_stand_in(self, group: Block, x: int) -> int:
        """A tensor like the result of a group that ran on `x`, and that stays out of the graph."""
        self.derivation.stand_ins.append(group)
        result = group.outputs[0]
        stride = times(self.strides[x], group.strides[result])
        return self.tensor(group.shapes[result], stride, group.marks[result])

    def own(self, name: str) -> Weights:
        """New shared weights, of which each instance of this block has its own."""
        weights = Weights.new(self._claim(name))
        self.ports = self.ports._replace(owns=(*self.ports.owns, weights))
        return weights

    def add_block(
        self,
        block: Block,
        inputs: tuple[int, ...],
        span: Span,
        name: str = "",
        role: Role = "",
        weights: Weights | None = None,
        arguments: tuple[tuple[str, Operand], ...] = (),
    ) -> int:
        """Adds a block, named or not. A named group of one node becomes that node.

        `arguments` has the expression for each number that the block was given.
        """
        marks, mark = [block.marks[tensor] for tensor in block.outputs], -1
        if callee := block.derivation:
            if callee.captured:
                pass_on = self.derivation.pass_on
                arguments += tuple([(n, pass_on(v, n)) for v, n in callee.captured.items()])
            call = new(Called, (callee, arguments, self.marks[inputs[0]]))
            mark = self.derivation.record(call, len(marks))
            marks = list(range(mark, mark + len(marks)))
        elif block.kind == "stage" and not block.ports.takes:
            mark = marks[0]
        base, inner = self.strides[inputs[0]], dict[int, int]()
        for tensor, marked in zip(block.outputs, marks, strict=True):
            if tensor not in inner:
                stride = times(base, block.strides[tensor])
                inner[tensor] = self.tensor(block.shapes[tensor], stride, marked)
        outputs = tuple([inner[tensor] for tensor in block.outputs])
        name = self._claim(name) if name else self._counted(block.name)
        fields = (name, block, inputs, outputs, block.params, block.macs, span, role, weights)
        node = new(Node, (*fields, None, mark))
        if block.kind == "group" and len(block.nodes) == 1 and not (block.labels or block.owns):
            node = self._collapsed(node, block, inner)
        streams = outputs[: len(block.ports.gives)]
        if role == "label":
            named = {f"{name}[{place}]": tensor for place, tensor in enumerate(streams)}
            self.labels |= named or {name: outputs[0]}
            if isinstance(held := node.target, Block) and not node.weights:
                for label, tensor in zip(held.labels, node.outputs[held.results :], strict=True):
                    self.labels[f"{name}.{label}"] = tensor
        self._append(node, 1 + node.target.size if isinstance(node.target, Block) else 1)
        return self.bundle(streams) if streams else outputs[0]

    def _collapsed(self, node: Node, group: Block, tensors: dict[int, int]) -> Node:
        """The group's only node in its place. `tensors` has our numbers for the group's."""
        only = group.nodes[0]
        streams = len(only.target.ports.gives) if isinstance(only.target, Block) else 0
        if (
            only.outputs[: streams or 1] != group.outputs
            or streams != len(group.ports.gives)
            or not set(only.inputs) <= set(group.inputs)
            or (node.weights and only.weights)
        ):
            return node
        for port, tensor in enumerate(only.outputs):
            if tensor not in tensors:
                stride = times(self.strides[node.inputs[0]], group.strides[tensor])
                tensors[tensor] = self.tensor(group.shapes[tensor], stride, only.mark + port)
        tensors.update(zip(group.inputs, node.inputs, strict=True))
        inputs = tuple([tensors[tensor] for tensor in only.inputs])
        outputs = tuple([tensors[tensor] for tensor in only.outputs])
        span = node.span if node.weights else only.span
        fields = (node.name, only.target, inputs, outputs, only.params, only.macs, span, node.role)
        return new(Node, (*fields, node.weights or only.weights, *only[9:]))

    def repeat(self, name: str) -> int:
        """Adds the last node once more, on its own result. It must keep its input's shape."""
        node = self.nodes[-1]
        tensors = {
            t: self.tensor(self.shapes[t], self.strides[t], self.marks[t])
            for t in dict.fromkeys(node.outputs)
        }
        outputs = tuple([tensors[tensor] for tensor in node.outputs])
        node = new(Node, (self._claim(name), node.target, node.outputs[:1], outputs, *node[4:]))
        self._append(node, 1 + node.target.size if isinstance(node.target, Block) else 1)
        return outputs[0]

    def add_label(self, name: str, tensor: int) -> str:
        """Names a tensor that is already there."""
        name = self._claim(name)
        self.labels[name] = tensor
        return name

    def _claim(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._names:
            count = max(count + 1, len(self._names) if count > 50 else 0)
            name = f"{wanted}_{count}"
        self._names.add(name)
        return name

    def _counted(self, stem: str) -> str:
        """The next name for an unlabelled node, such as `conv2`."""
        count = self._counts[stem] = self._counts.get(stem, 0) + 1
        return f"{stem}_{count}" if stem[-1].isdigit() else f"{stem}{count}"

    def _append(self, node: Node, size: int) -> None:
        self._size += size
        if self._size > limits.LAYERS:
            raise too_many_layers(node.span)
        self.nodes.append(node)

    def _rename(self) -> None:
        """Counts the unlabelled nodes again, past the names that are taken."""
        self._counts.clear()
        for place, node in enumerate(self.nodes):
            if not node.role:
                stem = node.weights.name if node.weights else node.target.name
                while (name := self._counted(stem)) in self._names:
                    pass
                self._names.add(name)
                self.nodes[place] = node._replace(name=name)

    def finish(
        self,
        kind: BlockKind,
        name: str,
        result: int,
        arguments: Mapping[str, object] = {},
        definition: Definition | None = None,
    ) -> Block:
        # A label keeps its name wherever it stands.
        if self._counts and (self._names or len(self._counts) > 1):
            unlabelled = [node.name for node in self.nodes if not node.role]
            if len(self._names.union(unlabelled)) < len(self._names) + len(unlabelled):
                self._rename()
        if result in self.bundles:
            self.ports = self.ports._replace(gives=self.bundles[result])
        outputs = (*(self.ports.gives or (result,)), *self.labels.values())
        own = not self.parent or self.derivation is not self.parent.derivation
        shapes, strides = tuple(self.shapes), tuple(self.strides)
        parts = (tuple(self.nodes), tuple(self.inputs), outputs, shapes, strides, self.labels)
        origin = (self.derivation if own else None, self.marks, definition)
        return Block(kind, name, arguments, *parts, *origin, None, self.ports)


def _takes_one(op: Op, streams: int) -> Fault:
    return Fault(
        f"`{op.name}` takes one tensor, but gets {streams} stream{'s' * (streams > 1)}",
        "run it on every stream with `each { … }`, join them with `add` or `concat`, "
        "or label them and pick one, as in `name[-1]`",
    )


def too_many_layers(span: Span) -> LimitFault:
    return LimitFault(
        f"the network is past the limit of {limits.LAYERS:,} layers and blocks", span=span
    )
