"""Builds blocks. Shapes are inferred as nodes are added, so an unchecked graph cannot exist."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from archdsl import limits
from archdsl.diagnostics import Fault, LimitFault, Span
from archdsl.ir.graph import Block, BlockKind, Node, Role, Weights
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape, Stride, over, show, stride_on, times
from archdsl.ir.unfold import open_all, unfold

UNKNOWN = Shape()
"""The shape of a tensor after an error. What reads it is skipped, so errors do not cascade."""


class _Rule(NamedTuple):
    """What an operation does with inputs of certain shapes. An identity has no `shapes`."""

    op: Op
    shapes: tuple[Shape, ...]
    params: int
    macs: int
    step: Stride
    carrier: int


@lru_cache(maxsize=4096)
def _rule(op: Op, inputs: tuple[Shape, ...]) -> _Rule:
    op = op.fitted(*inputs)
    shapes = op.outputs(*inputs)
    for shape in shapes:
        if max(shape) > limits.SIZE:
            raise Fault(
                f"`{op.name}` gives {show(shape)}, past the limit of {limits.SIZE:,} a side"
            )
    if op.is_identity(*inputs):
        return _Rule(op, (), 0, 0, (), 0)
    costs = op.params(*inputs), op.macs(*inputs) or 0
    return _Rule(op, shapes, *costs, op.step(*inputs), op.carrier(*inputs))


class BlockBuilder:
    """A block under construction. Tensor 0 is the one that enters it.

    A finished block's outputs are its result and then every labelled tensor, so that any of
    them can be used from outside. `prune` later drops those that are not.
    """

    def __init__(self, shape: Shape, parent: BlockBuilder | None = None, entry: int = 0) -> None:
        self.parent = parent
        self.shapes = [shape]
        self.strides = [stride_on(shape, ())]
        self.nodes: list[Node] = []
        self.labels: dict[str, int] = {}
        self.inputs = {0: entry}
        """Each input, and the parent's tensor that feeds it."""
        self.borrows = False
        """Whether it reads a tensor from outside, and so is of no use anywhere else."""
        self._names: set[str] = set()
        self._size = 0
        self._layouts: dict[Weights, object] = parent._layouts if parent else {}

    def child(self, entry: int) -> BlockBuilder:
        return BlockBuilder(self.shapes[entry], self, entry)

    def tensor(self, shape: Shape = UNKNOWN, stride: Stride = ()) -> int:
        self.shapes.append(shape)
        self.strides.append(stride_on(shape, stride))
        return len(self.shapes) - 1

    def set_entry(self, shape: Shape) -> None:
        """Gives tensor 0 of a network its shape, once that is known."""
        self.shapes[0], self.strides[0] = shape, stride_on(shape, ())

    def add_input(self, shape: Shape) -> int:
        tensor = self.tensor(shape)
        self.inputs[tensor] = 0
        return tensor

    def borrow(self, owner: BlockBuilder, tensor: int) -> int:
        """Our number for a tensor of an enclosing block, which becomes one more input."""
        if owner is self:
            return tensor
        parent = self.parent
        assert parent is not None, "labels do not outlive their block"
        self.borrows = True
        outer = parent.borrow(owner, tensor)
        for inner, fed_by in self.inputs.items():
            if fed_by == outer:
                return inner
        stride = over(parent.strides[outer], parent.strides[self.inputs[0]])
        inner = self.tensor(parent.shapes[outer], stride)
        self.inputs[inner] = outer
        return inner

    def stride_to(self, start: int, owner: BlockBuilder, tensor: int) -> Stride:
        """The stride from one of our tensors to one of an enclosing or enclosed block."""
        stride = owner.strides[tensor]
        while owner is not self and owner.parent and self._encloses(owner):
            stride, owner = times(owner.parent.strides[owner.inputs[0]], stride), owner.parent
        if owner is not self:
            stride = self.strides[self.borrow(owner, tensor)]
        return over(stride, self.strides[start])

    def _encloses(self, other: BlockBuilder) -> bool:
        return other.parent is not None and (other.parent is self or self._encloses(other.parent))

    def add_layer(
        self, op: Op, inputs: tuple[int, ...], span: Span, weights: Weights | None = None
    ) -> tuple[int, ...]:
        """Returns the layer's outputs. After an error, one tensor stands for them all."""
        shapes = tuple([self.shapes[tensor] for tensor in inputs])
        if not all(shapes):
            return (self.tensor(),)
        op, results, params, macs, step, carrier = _rule(op, shapes)
        if not results:
            return inputs[:1]
        if weights:
            self._share(weights, (params, op.weights(*shapes)))
        stride = self.strides[inputs[carrier]]
        stride = times(stride, step) if step else stride
        outputs = tuple([self.tensor(shape, stride) for shape in results])
        self._append(Node("", op, inputs, outputs, params, macs, span, "", weights), 1)
        return outputs

    def _share(self, weights: Weights, layout: object) -> None:
        if self._layouts.setdefault(weights, layout) != layout:
            raise Fault(
                f"the shared weights of `{weights.name}` have other shapes here than at first",
                "every use needs the same channels",
            )

    def add_block(
        self,
        block: Block,
        inputs: tuple[int, ...],
        span: Span,
        name: str = "",
        role: Role = "",
        weights: Weights | None = None,
    ) -> int:
        """Adds a block, named or not. A named group of one node becomes that node."""
        if weights:
            self._share(weights, _layout(block))
        base = self.strides[inputs[0]]
        inner = {
            tensor: self.tensor(block.shapes[tensor], times(base, block.strides[tensor]))
            for tensor in dict.fromkeys(block.outputs)
        }
        outputs = tuple([inner[tensor] for tensor in block.outputs])
        name = name and self._claim(name)
        node = Node(name, block, inputs, outputs, block.params, block.macs, span, role, weights)
        labels = {} if weights else dict(zip(block.labels, outputs[1:], strict=True))
        if block.kind == "group" and len(block.nodes) == 1 and not (block.labels or weights):
            only = block.nodes[0]
            if only.outputs[0] == block.outputs[0] and set(only.inputs) <= set(block.inputs):
                for tensor in only.outputs:
                    if tensor not in inner:
                        stride = times(base, block.strides[tensor])
                        inner[tensor] = self.tensor(block.shapes[tensor], stride)
                inner.update(zip(block.inputs, inputs, strict=True))
                node = only._replace(
                    name=name,
                    role=role,
                    inputs=tuple([inner[tensor] for tensor in only.inputs]),
                    outputs=tuple([inner[tensor] for tensor in only.outputs]),
                )
                if isinstance(only.target, Block) and not only.weights:
                    labels = dict(zip(only.target.labels, node.outputs[1:], strict=True))
        if role == "label":
            self.labels[name] = outputs[0]
            self.labels.update({f"{name}.{label}": tensor for label, tensor in labels.items()})
        size = node.target.size if isinstance(node.target, Block) else 0
        self._append(node, 1 + size)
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

    def _append(self, node: Node, size: int) -> None:
        self._size += size
        if self._size > limits.LAYERS:
            raise too_many_layers(node.span)
        self.nodes.append(node)

    def finish(
        self, kind: BlockKind, name: str, result: int, arguments: Mapping[str, object] = {}
    ) -> Block:
        # Unlabelled nodes are named last, so that a label keeps its name wherever it stands.
        counts: dict[str, int] = {}
        nodes = []
        for node in self.nodes:
            given = node.name
            while not given:
                stem = node.target.name
                counts[stem] = counts.get(stem, 0) + 1
                given = f"{stem}{'_' * stem[-1].isdigit()}{counts[stem]}"
                if given in self._names:
                    given = ""
                else:
                    self._names.add(given)
                    node = Node(given, *node[1:])
            nodes.append(node)
        outputs = (result, *self.labels.values())
        shapes, strides = tuple(self.shapes), tuple(self.strides)
        inputs = tuple(self.inputs)
        return Block(
            kind, name, arguments, tuple(nodes), inputs, outputs, shapes, strides, self.labels
        )


def _layout(block: Block) -> object:
    """What two uses of a shared block must have in common, whatever the size of their input."""
    view = unfold(block, open_all)
    return [
        (node.name, op, node.inputs, op.weights(*[view.shapes[tensor] for tensor in node.inputs]))
        for node in view.nodes
        if isinstance(op := node.target, Op)
    ]


def too_many_layers(span: Span) -> LimitFault:
    return LimitFault(
        f"the network is past the limit of {limits.LAYERS:,} layers and blocks", span=span
    )
