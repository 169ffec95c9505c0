"""Warnings about a graph that is legal but almost surely not what was meant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator
from functools import cache
from itertools import chain, islice

from archdsl.analysis.levels import spell
from archdsl.analysis.pooled import Callers, is_pooled
from archdsl.diagnostics import Diagnostic, Note, Span
from archdsl.ir.flat import Layer, flatten
from archdsl.ir.graph import Block, Graph, Node, distinct_blocks
from archdsl.ir.op import Op
from archdsl.ir.ops.merges import Add
from archdsl.ir.ops.token_windows import ToWindows
from archdsl.ir.shapes import Windows


def graph_warnings(graph: Graph, draft: Block) -> Iterator[Diagnostic]:
    """`draft` is the root before what reaches no output was left out."""
    seen: set[Block] = set()
    doubled = _DoubledNorms()

    def visit(
        kept: Block, whole: Block, is_whole: bool, trace: tuple[Note, ...], callers: Callers
    ) -> Iterator[Diagnostic]:
        seen.add(kept)
        dead = _dead_ends(kept, whole) if is_whole and kept is not whole else ()
        for warning in (
            *dead,
            *_repeats(kept),
            *_self_sums(kept),
            *doubled.within(kept),
            *_of_layers(kept, callers),
        ):
            yield warning._replace(trace=trace)
        drafts = {node.name: node for node in whole.nodes}
        for node in kept.nodes:
            inner, before = node.target, drafts[node.name]
            if isinstance(inner, Block) and isinstance(before.target, Block) and inner not in seen:
                # Where only inner labels are used, the rest is left out on purpose.
                used = is_whole and before.outputs[0] in node.outputs
                place = (
                    f"in `{node.name}`" if node.role == "label" else f"in the block `{inner.name}`"
                )
                shown = node.role == "label" or inner.kind == "block"
                notes = (*trace, *[Note(place, node.span)] * shown)
                yield from visit(inner, before.target, used, notes, (*callers, (kept, node)))

    return chain(visit(graph.root, draft, True, (), ()), _unlike_windows(graph))


def _warning(message: str, span: Span, hint: str, *notes: Note) -> Diagnostic:
    return Diagnostic(message, span, hint, notes, severity="warning")


def _dead_ends(kept: Block, whole: Block) -> Iterator[Diagnostic]:
    """The results that were left out and that nothing reads."""
    alive = {node.name for node in kept.nodes}
    read = {tensor for node in whole.nodes for tensor in node.inputs}
    for node in whole.nodes:
        computes = not isinstance(node.target, Block) or node.target.layers
        if computes and node.name not in alive and read.isdisjoint(node.outputs):
            what = f"`{node.name}`" if node.role == "label" else "this result"
            hint = "it is left out of the module; use it, name it in `output`, or remove it"
            yield _warning(f"{what} reaches no output", node.span, hint)


def _edge_layer(node: Node, last: bool) -> Node | None:
    """The layer that ends a node, or that alone begins it."""
    while isinstance(block := node.target, Block):
        if last:
            edge = [inner for inner in block.nodes if inner.outputs == block.outputs]
        else:
            edge = [
                inner for inner in block.nodes if not set(inner.inputs).isdisjoint(block.inputs)
            ]
        if len(edge) != 1 or len(block.outputs) != 1:
            return None
        node = edge[0]
    return node


def _repeats(block: Block) -> Iterator[Diagnostic]:
    readers = Counter([*(t for node in block.nodes for t in node.inputs), *block.outputs])
    makers = {node.outputs[0]: node for node in block.nodes}
    for node in block.nodes:
        if len(node.inputs) != 1 or readers[node.inputs[0]] != 1 or node.inputs[0] not in makers:
            continue
        first, second = _edge_layer(makers[node.inputs[0]], True), _edge_layer(node, False)
        if not first or not second or not isinstance(op := second.target, Op):
            continue
        before = Note("the one before", first.span)
        if op.category == "linear" and type(first.target) is type(op):
            hint = "together they are one linear map; put an activation between them"
            yield _warning(
                "two `linear` layers have nothing between them", second.span, hint, before
            )
        elif op.category == "activation" and op == first.target:
            message = f"`{op.name}` comes twice with nothing between"
            yield _warning(message, second.span, "remove one, or add the missing layer", before)


def _self_sums(block: Block) -> Iterator[Diagnostic]:
    same: dict[int, int] = {}
    for node in block.nodes:
        inputs = [same.get(tensor, tensor) for tensor in node.inputs]
        if isinstance(inner := node.target, Block) and not inner.layers and len(inputs) == 1:
            same.update(dict.fromkeys(node.outputs, inputs[0]))
        elif isinstance(node.target, Add) and len(set(inputs)) < len(inputs):
            hint = "`identity` is the output of the line before; label the tensor that you mean"
            yield _warning("this adds a tensor to itself", node.span, hint)


class _DoubledNorms:
    """Finds a norm and an activation that come straight after the same two."""

    def __init__(self) -> None:
        self._makers = cache(lambda block: {t: node for node in block.nodes for t in node.outputs})
        self._pairs = cache(self._find_pairs)

    def within(self, block: Block) -> Iterator[Diagnostic]:
        for tensor, norm, activation in self._pairs(block):
            before = list(islice(self._upstream(block, tensor), 2))
            names = [layer.target.name for layer in (activation, norm)]
            if [layer.target.name for layer in before] == names:
                yield _warning(
                    f"`{names[1]} -> {names[0]}` comes twice with nothing between",
                    before[1].span,
                    "before a block that starts with these two, end with the convolution",
                    Note("the second", norm.span),
                )

    def _find_pairs(self, block: Block) -> list[tuple[int, Node, Node]]:
        """Each norm with its activation, if it reads a tensor of this block, and that tensor."""
        found = []
        for node in block.nodes:
            if isinstance(inner := node.target, Block):
                outer = dict(zip(inner.inputs, node.inputs, strict=True))
                found += [(outer[t], a, b) for t, a, b in self._pairs(inner) if t in outer]
            elif inner.category == "activation":
                norm = self._makers(block).get(node.inputs[0])
                if norm and isinstance(norm.target, Op) and norm.target.category == "norm":
                    found.append((norm.inputs[0], norm, node))
        return found

    def _upstream(self, block: Block, tensor: int) -> Generator[Node, None, int]:
        """The layers that lead to the tensor, last first. Returns the input that they start at."""
        while node := self._makers(block).get(tensor):
            if isinstance(inner := node.target, Op):
                yield node
                tensor = node.inputs[0]
            else:
                start = yield from self._upstream(inner, inner.outputs[node.outputs.index(tensor)])
                tensor = node.inputs[inner.inputs.index(start)]
        return tensor


def _unlike_windows(graph: Graph) -> Iterator[Diagnostic]:
    """Layers whose `shift` or `interleaved` is not that of the windows that they get."""
    blocks = distinct_blocks(graph.root)
    if not any(isinstance(node.target, ToWindows) for block in blocks for node in block.nodes):
        return
    cuts: dict[str, Layer] = {}
    for layer in flatten(graph).layers:
        cut = next((cuts[name] for name in layer.inputs if name in cuts), None)
        if isinstance(layer.op, ToWindows):
            cut = layer
        if cut is None:
            continue
        if isinstance(layer.shape, Windows):
            cuts[layer.name] = cut
        for name in ("shift", "interleaved"):
            own, wanted = layer.op.values.get(name), cut.op.values[name]
            if own not in (None, wanted):
                yield _warning(
                    f"`{name}` is {spell(own)} for `{layer.name}`, "
                    f"but {spell(wanted)} where its windows were cut",
                    layer.span,
                    "give both the same, as `window_attention` and `in_windows` do",
                    Note("they were cut here", cut.span),
                )


def _of_layers(block: Block, callers: Callers) -> Iterator[Diagnostic]:
    for node in block.nodes:
        op, tensor = node.target, node.inputs[0] if node.inputs else 0
        found = op.warning(block.shapes[tensor]) if isinstance(op, Op) else None
        if found and not is_pooled(callers, block, tensor):
            yield _warning(found[0], node.span, found[1])
