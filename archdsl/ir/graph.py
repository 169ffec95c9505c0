"""The checked graph: blocks of nodes, where a node is a layer or another block.

Within a block, tensors are numbered, and `shapes[t]` is the shape of tensor `t`. Nodes are in
running order. Equal instances of a block share one `Block` object, so whatever is worked out for
a block can be cached by identity, and a network of any depth has few of them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

from archdsl.diagnostics import Span
from archdsl.ir.derivation import Derivation, Scalar
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape, Stride

BlockKind: TypeAlias = Literal["network", "block", "stage", "group"]
"""A group is a labelled or shared chain, a shortcut that is not one block, a chain repeated by a
stage, or a list of chains. The nodes of a list are units, as those of a stage are."""
Role: TypeAlias = Literal["", "label", "shortcut", "unit"]


class Weights(NamedTuple):
    """The identity of a set of weights. Nodes with equal `Weights` use the very same ones.

    That holds within one instance of the block that `owns` them. `unfold` tells the instances
    apart, and makes `name` their path from the root.
    """

    name: str
    token: object

    @classmethod
    def new(cls, name: str) -> Weights:
        return cls(name, object())

    def part(self, name: str) -> Weights:
        """Those of one node inside a block that is shared."""
        return Weights(f"{self.name}.{name}", self.token)


class Node(NamedTuple):
    """`name` is unique in its block: the label, `shortcut`, a unit's index, or like `conv2`.

    A `residual` is its body's nodes, one node with the role `shortcut` (an empty block if it is
    the identity), and an Add of the two in that order. `inputs` and `outputs` of a block's node
    pair up with the block's own. `params` and `macs` include everything inside. A node
    without `weights` has its own, and `within` is set only by `unfold`. `mark` finds a layer, a
    stage or a call in the derivation of the block around it.
    """

    name: str
    target: Op | Block
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    params: int
    macs: int
    span: Span
    role: Role = ""
    weights: Weights | None = None
    within: Node | None = None
    mark: int = -1

    @property
    def in_shortcut(self) -> bool:
        return self.role == "shortcut" or (self.within is not None and self.within.in_shortcut)

    @property
    def shared_name(self) -> str:
        """That of the `shared` chain that it is, or lies in."""
        around = self.within.shared_name if self.within else ""
        return around or (self.weights.name.rpartition(".")[2] if self.weights else "")


def shared_in(node: Node) -> dict[Weights, int]:
    """The shared weights that a node uses, at any depth, each with its count of values."""
    inner = node.target.shared if isinstance(node.target, Block) else {}
    if node.weights is None:
        return inner
    return {**inner, node.weights: node.params - sum(inner.values())}


def at_home(weights: Weights, node: Node | None) -> Weights:
    """Weights that are used inside an unfolded node, as those of the instance that owns them."""
    while node:
        if isinstance(node.target, Block) and weights in node.target.owns:
            home = node.weights or Weights(node.name, weights.token)
            return home.part(weights.name)
        node = node.within
    return weights


def is_uncounted(node: Node, shapes: Sequence[Shape]) -> bool:
    """Whether a node's `macs` leave out an opaque layer whose MACs are unknown."""
    target = node.target
    if isinstance(target, Block):
        return target.uncounted
    return target.category == "opaque" and target.macs(*[shapes[t] for t in node.inputs]) is None


class Definition(Protocol):
    """The text that a block came from, with all that it was given besides numbers and flags."""

    def family(self) -> Hashable:
        """Equal for blocks that can differ only through their numbers, flags and input sizes."""

    def kin(self) -> Hashable:
        """As `family`, but whatever defaults of its own are in force. Those are its arguments."""

    def traits(self) -> Mapping[str, str]:
        """The names of the layers and blocks that it was given."""

    def shared(self) -> Mapping[Weights, str]:
        """The shared weights that it was given, each with its parameter's name."""

    def defaults(self) -> Mapping[str, Scalar]:
        """The numbers and flags that its parameters have unless they are given."""

    def again(self, arguments: Mapping[str, Scalar], shape: Shape) -> Block | None:
        """The block on this input, with some arguments changed, if that checks."""


class Ports(NamedTuple):
    """What a block holds and passes besides one tensor in and one out.

    It `owns` the shared weights that it declares. It `takes` and `gives` these tensors as
    streams, and they are the first of its inputs and outputs. `names` has the label through
    which it reads each of its further inputs.
    """

    owns: tuple[Weights, ...] = ()
    takes: tuple[int, ...] = ()
    gives: tuple[int, ...] = ()
    names: Mapping[int, str] = {}


NO_PORTS = Ports()


class Block:
    """An immutable piece of network. Only `BlockBuilder` and `prune` make one.

    `name` is the definition's name, or the label of a stage or group. `arguments` holds the
    numbers, booleans and lists that it was called with. `strides` are relative to the tensor
    that entered. `labels` maps labels to tensors, those of inner blocks as `outer.inner`.

    A network and a block that is called on one tensor have a `derivation`, and `marks` names
    tensors there. A pruned block leaves those, and its `definition`, to the `draft` that it was
    cut from. Labelled streams are `name[0]`, `name[1]` and so on.
    """

    __slots__ = (
        *("kind", "name", "arguments", "nodes", "inputs", "outputs", "shapes", "strides"),
        *("labels", "params", "macs", "size", "layers", "shared", "uncounted"),
        *("derivation", "marks", "definition", "draft", "ports"),
    )

    def __init__(
        self,
        kind: BlockKind,
        name: str,
        arguments: Mapping[str, object],
        nodes: tuple[Node, ...],
        inputs: tuple[int, ...],
        outputs: tuple[int, ...],
        shapes: tuple[Shape, ...],
        strides: tuple[Stride, ...],
        labels: Mapping[str, int],
        derivation: Derivation | None,
        marks: Sequence[int] = (),
        definition: Definition | None = None,
        draft: Block | None = None,
        ports: Ports = NO_PORTS,
    ) -> None:
        self.ports = ports
        self.derivation, self.marks, self.definition, self.draft = (
            derivation,
            marks,
            definition,
            draft,
        )
        self.kind, self.name, self.arguments, self.nodes = kind, name, arguments, nodes
        self.inputs, self.outputs, self.labels = inputs, outputs, labels
        self.shapes, self.strides = shapes, strides
        params = macs = 0
        size = layers = len(nodes)
        shared: dict[Weights, int] = {}
        uncounted = False
        for node in nodes:
            params += node.params
            macs += node.macs
            target = node.target
            if isinstance(target, Block):
                size += target.size
                layers += target.layers - 1
                uncounted |= target.uncounted
                if not (node.weights or target.shared):
                    continue
            elif target.category == "opaque":
                uncounted |= is_uncounted(node, shapes)
            elif not node.weights:
                continue
            for weights, count in shared_in(node).items():
                params -= shared.get(weights, 0)
                shared[weights] = count
        for weights in ports.owns:
            shared.pop(weights, None)
        self.params: int = params
        """Shared weights count once."""
        self.shared: dict[Weights, int] = shared
        """The shared weights that it uses and does not own, each with its count of values."""
        self.macs: int = macs
        """Shared weights count at each use."""
        self.uncounted: bool = uncounted
        """Whether `macs` leaves out an opaque layer whose MACs are unknown."""
        self.size: int = size
        """Layers and blocks inside, at any depth."""
        self.layers: int = layers
        """Layers inside, at any depth. A block with none passes its input on."""

    @property
    def owns(self) -> tuple[Weights, ...]:
        return self.ports.owns

    @property
    def results(self) -> int:
        """How many of its outputs are its result, before any is pruned. The rest are labels."""
        return len(self.ports.gives) or 1

    def shapes_of(self, tensors: tuple[int, ...]) -> tuple[Shape, ...]:
        return tuple([self.shapes[tensor] for tensor in tensors])

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}: {len(self.nodes)} nodes>"


class Graph(NamedTuple):
    """A whole network. The first input is named `input`; those in `optional` may be left out."""

    name: str
    root: Block
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    optional: frozenset[str] = frozenset()
    description: str = ""

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return self.root.shapes_of(self.root.inputs)

    @property
    def output_shapes(self) -> tuple[Shape, ...]:
        return self.root.shapes_of(self.root.outputs)


def distinct_blocks(root: Block) -> Iterator[Block]:
    """Each block once, the root included, and each after all that it holds."""
    seen: set[Block] = set()

    def visit(block: Block) -> Iterator[Block]:
        seen.add(block)
        for node in block.nodes:
            if isinstance(node.target, Block) and node.target not in seen:
                yield from visit(node.target)
        yield block

    return visit(root)
