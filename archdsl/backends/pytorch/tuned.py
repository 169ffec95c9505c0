"""The tuned path: graph patterns, and the helpers that compute them faster.

Only layers that follow one another, with no other reader of the tensors between them, go into one
call. The helpers look at the modules again when they run, since a user may have changed them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.shortcuts import padding_shortcut
from archdsl.backends.pytorch.steps import Step, attributes
from archdsl.ir.code import Code, Operand, Text, X, call
from archdsl.ir.graph import Block, Graph, Node, distinct_blocks
from archdsl.ir.op import Op

_POOLS = frozenset({"max_pool", "avg_pool"})
# Under these, channels of zeros stay zero and leave the others alone.
_KEEP_ZEROS = _POOLS | {
    *("conv", "bn", "relu", "add", "subsample", "flatten", "linear", "drop_path"),
    *("global_avg_pool", "adaptive_avg_pool"),
}
_ALIGNMENT = 8


def _kind(node: Node) -> str:
    return node.target.name if isinstance(node.target, Op) else ""


def _option(node: Node, name: str) -> object:
    return getattr(node.target, name)


def pays(graph: Graph) -> bool:
    """Whether the network has anything that the helpers speed up."""
    return any(
        _kind(node) == "bn" or (_kind(node) == "conv" and _option(node, "kernel") == (3, 3))
        for block in distinct_blocks(graph.root)
        for node in block.nodes
        if node.inputs and len(block.shapes[node.inputs[0]]) == 3
    )


def _uses(block: Block) -> Counter[int]:
    return Counter([*(tensor for node in block.nodes for tensor in node.inputs), *block.outputs])


def _dense_entry(block: Block) -> Sequence[Node]:
    """If the block appends to its input what it computes from it, starting with a convolution
    and any batch norm and ReLU before that: those first nodes."""
    if len(block.inputs) != 1 or len(block.nodes) < 2:
        return ()
    uses, last, tensors = _uses(block), block.nodes[-1], block.inputs
    if _kind(last) != "concat" or last.inputs[:-1] != tensors or last.outputs != block.outputs:
        return ()
    for pattern in ("bn", "relu", "conv"), ("bn", "conv"), ("conv",):
        entry = block.nodes[: len(pattern)]
        if tuple(map(_kind, entry)) == pattern and uses[tensors[0]] == 2:
            inputs = [tensors, *(node.outputs for node in entry[:-1])]
            straight = [node.inputs for node in entry] == inputs
            return entry if straight and all(uses[t] == 1 for (t,) in inputs[1:]) else ()
    return ()


def _has_dense_run(nodes: Sequence[Node]) -> bool:
    dense = False
    for node in nodes:
        before, dense = dense, isinstance(node.target, Block) and bool(_dense_entry(node.target))
        if before and dense:
            return True
    return False


def _units(run: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """Cuts a run where nothing is fused, so that each line holds about one convolution."""
    kinds = [*map(_kind, run), "", ""]
    start = position = 0
    while position < len(run):
        end = position + (kinds[position] == "bn")
        end += end > position and kinds[end] == "relu"
        opens = kinds[end] == "conv" or (end > position and kinds[end] in _POOLS)
        if opens and position > start:
            yield run[start:position]
            start = position
        position = end + 1 if opens else position + 1
    yield run[start:]


class _Rewriter:
    def __init__(self, block: Block, steps: list[Step], is_root: bool) -> None:
        self._block, self._is_root = block, is_root
        self._steps = {step.nodes[0].name: step for step in steps}
        self._uses, self._modules = _uses(block), attributes(block)

    def steps(self) -> Iterator[Step]:
        nodes, position = self._block.nodes, 0
        if entry := _dense_entry(self._block):
            yield self._call("read_features", entry)
            nodes, position = nodes[:-1], len(entry)
        while position < len(nodes):
            run = self._run(nodes, position)
            position += len(run)
            if not self._is_fusable(run[0]):
                yield self._steps[run[0].name]
                continue
            has_parts = self._is_root and not all(map(_kind, run))
            whole = has_parts or _has_dense_run(run)
            *units, last = [run] if whole else _units(run)
            for unit in units:
                yield from self._fused(unit)
            tail = (
                ()
                if _has_dense_run(last)
                else self._residual_tail(last, nodes[position : position + 3])
            )
            if tail and len(last) > 1 and _kind(last[-1]) == "bn":
                yield from self._fused(last[:-1])
                last = last[-1:]
            yield from [self._residual(last, tail)] if tail else self._fused(last)
            position += len(tail)
        if entry:
            concat = self._steps[self._block.nodes[-1].name]
            yield concat._replace(code=call("append_features", X, Operand(1)))

    def _is_fusable(self, node: Node) -> bool:
        """Whether the node is a module or a ReLU that takes one map and gives one tensor."""
        return (
            len(node.inputs) == len(node.outputs) == 1
            and (node.name in self._modules or _kind(node) == "relu")
            and node.role != "shortcut"
            and self._block.shapes[node.inputs[0]][1:] not in ((), (1, 1))
        )

    def _follows(self, node: Node, before: Node) -> bool:
        return node.inputs == before.outputs and self._uses[node.inputs[0]] == 1

    def _run(self, nodes: Sequence[Node], start: int) -> Sequence[Node]:
        end = start + 1
        while (
            end < len(nodes)
            and self._is_fusable(nodes[start])
            and self._is_fusable(nodes[end])
            and self._follows(nodes[end], nodes[end - 1])
        ):
            end += 1
        return nodes[start:end]

    def _names(self, nodes: Sequence[Node]) -> list[Code]:
        names = [self._modules.get(node.name) for node in nodes]
        return [Text(f"self.{name}" if name else "F.relu") for name in names]

    def _call(self, helper: str, nodes: Sequence[Node]) -> Step:
        code = call(helper, X, *self._names(nodes))
        return Step(code, nodes[0].inputs, nodes[-1].outputs, tuple(nodes))

    def _fused(self, nodes: Sequence[Node]) -> list[Step]:
        if _has_dense_run(nodes):
            return [self._call("fuse_dense", nodes)]
        # Users hook blocks and swap a network's own parts, and `fuse` minds the layout for them.
        if self._is_root or any(_kind(node) in ("", "conv", "bn", "dropout") for node in nodes):
            return [self._call("fuse", nodes)]
        return [self._steps[node.name] for node in nodes]

    def _residual_tail(self, unit: Sequence[Node], after: Sequence[Node]) -> Sequence[Node]:
        """Of the nodes `after` a unit: any shortcut, a sum of two, and any ReLU."""
        count = int(bool(after) and after[0].role == "shortcut")
        if len(after) <= count or _kind(add := after[count]) != "add" or len(add.inputs) != 2:
            return ()
        (body,) = unit[-1].outputs
        if body not in add.inputs or self._uses[body] != 1:
            return ()
        if count and not (
            after[0].name in self._modules
            and len(after[0].inputs) == 1
            and after[0].outputs == add.inputs[1:]
            and self._uses[add.inputs[1]] == 1
        ):
            return ()
        relu = [
            n
            for n in after[count + 1 : count + 2]
            if _kind(n) == "relu" and self._follows(n, add) and n.name not in self._modules
        ]
        return [*after[: count + 1], *relu]

    def _residual(self, unit: Sequence[Node], tail: Sequence[Node]) -> Step:
        (skip,) = [tensor for tensor in tail[0].inputs if tensor not in unit[-1].outputs]
        arguments = [X, *self._names(unit), printing.keyword("skip", Operand(1))]
        if tail[0].role == "shortcut":
            arguments.append(printing.keyword("shortcut", *self._names(tail[:1])))
        if _kind(tail[-1]) == "relu":
            arguments.append(Text("relu=True"))
        inputs = (*unit[0].inputs, skip)
        return Step(call("fuse_add", *arguments), inputs, tail[-1].outputs, (*unit, *tail))


def rewrite(block: Block, steps: list[Step], graph: Graph) -> list[Step]:
    """The steps of the `forward` of a block that becomes a class."""
    return list(_Rewriter(block, steps, block is graph.root).steps())


def returned(code: Code) -> Code:
    """An output of the network, as it is returned."""
    return call("contiguous", code)


def class_attributes(block: Block) -> list[str]:
    """Lines that open the block's class."""
    entry = _dense_entry(block)
    return [f'_reader = "{attributes(block)[entry[-1].name]}"'] if entry else []


def container(block: Block) -> str:
    """What builds a stage or a straight chain."""
    return "DenseSequential" if _has_dense_run(block.nodes) else "FusedSequential"


def _can_align(graph: Graph) -> bool:
    """Whether some width is awkward for a GPU, and all would work with zero channels appended."""
    awkward = False
    seen, waiting = {graph.root}, [graph.root]
    while waiting:
        block = waiting.pop()
        for node in block.nodes:
            if isinstance(inner := node.target, Op):
                if inner.name not in _KEEP_ZEROS:
                    return False
                if inner.name == "conv":
                    awkward |= block.shapes[node.outputs[0]][0] % _ALIGNMENT != 0
            elif node.role == "shortcut" and padding_shortcut(inner):
                if any(getattr(part.target, "before", 0) for part in inner.nodes):
                    return False
            elif inner not in seen:
                seen.add(inner)
                waiting.append(inner)
    return awkward and len(graph.input_names) == 1


def decorators(graph: Graph) -> list[str]:
    """Helpers that wrap the network's class."""
    return ["_replayed_aligned" if pays(graph) and _can_align(graph) else "_replayed"]
