"""Runs a rewritten graph, freeing each value after its last use.

On a CPU, a stretch of steps that treats every sample alone runs on a few samples at a time, so
that its feature maps stay in the cache from one step to the next.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, fx

from archdsl.runtime.inference import ops
from archdsl.runtime.inference.recognise import channels

# How many values the widest feature map of a slice may hold, for each thread.
_SLICE_VALUES = 1 << 19
# With more threads' worth, a map would be too large for glibc to keep when it is freed.
_MOST_THREADS = 8

Values = dict[fx.Node, Any]
Step = tuple[fx.Node, Callable[..., Any], tuple[fx.Node, ...], list[fx.Node]]


def _step(node: fx.Node, spent: list[fx.Node]) -> Step:
    target: Any = node.target
    if isinstance(node.target, ops.Op):  # Its arguments are nodes and nothing else.
        return node, target.__call__, cast(tuple[fx.Node, ...], node.args), spent
    inputs = tuple(node.all_input_nodes)

    def call(*values: Any) -> Any:
        known = dict(zip(inputs, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
        if node.op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        return target(*args, **kwargs)

    return node, call, inputs, spent


@dataclass
class _Stretch:
    source: fx.Node | None
    """The one value that the steps read, if they may run on slices of it."""
    steps: list[Step] = field(default_factory=list)
    widest: float = 0.0
    """The most values that a step gives for each pixel of the source."""

    def run(self, values: Values) -> None:
        if self.source is not None and (count := self._slices(values[self.source])) > 1:
            last = self.steps[-1][0]
            slices = values.pop(self.source).tensor_split(count)
            values[last] = torch.cat([self._run({self.source: part})[last] for part in slices])
        else:
            self._run(values)

    def _slices(self, x: Tensor) -> int:
        batch, _, rows, columns = x.shape
        room = _SLICE_VALUES * min(torch.get_num_threads(), _MOST_THREADS)
        return -(-batch // max(1, int(room / max(1, rows * columns * self.widest))))

    def _run(self, values: Values) -> Values:
        read = values.__getitem__
        for node, function, inputs, spent in self.steps:
            values[node] = function(*map(read, inputs))
            for done in spent:
                del values[done]
        return values


def _pieces(graph: fx.Graph) -> Iterator[_Stretch]:
    """The graph's steps, cut wherever a single value is all that later steps need."""
    last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
    live: set[fx.Node] = set()
    piece = None
    for node in graph.nodes:
        if node.op == "output":
            break
        spent = [source for source in node.all_input_nodes if last_use[source] is node]
        if node.op != "placeholder":
            piece = piece or _Stretch(next(iter(live)) if len(live) == 1 else None)
            piece.steps.append(_step(node, spent))
            if not (isinstance(node.target, ops.Op) and channels(node) and channels(piece.source)):
                piece.source = None
        live.difference_update(spent)
        if node.users:
            live.add(node)
        if piece and live == {node}:
            yield piece
            piece = None
    if piece:
        piece.source = None
        yield piece


def _stretches(graph: fx.Graph, sliced: bool) -> Iterator[_Stretch]:
    """Joins the pieces, ending a stretch once downsampling has made its maps much smaller.

    Smaller maps want larger slices, since every slice reads all of the weights again.
    """
    stretch = _Stretch(None)
    pixels: dict[fx.Node, float] = {}
    shrunk, size = False, 0.0
    for piece in _pieces(graph):
        source = piece.source if sliced else None
        if shrunk or (source is None) != (stretch.source is None):
            yield stretch
            stretch, pixels, shrunk = _Stretch(source), {}, False
        stretch.steps += piece.steps
        if source is None:
            continue
        for node, _, inputs, _ in piece.steps:
            assert isinstance(node.target, ops.Op)
            pixels[node] = pixels.get(inputs[0], 1.0) / node.target.shrink
            size = pixels[node] * (channels(node) or 0)
            stretch.widest = max(stretch.widest, size)
        shrunk = pixels[node] < pixels.get(source, 1.0) and size <= 0.6 * stretch.widest
    yield stretch


def _keep_freed_memory() -> None:
    """Stops glibc handing every freed feature map back to the system, to be faulted in again.

    It keeps up to twice the largest block that was ever freed, if that is under 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class Program:
    """A function from the graph's input tensors to the tuple of its outputs."""

    def __init__(self, graph: fx.Graph, sliced: bool) -> None:
        if sliced:
            _keep_freed_memory()
        self.graph = graph
        self._inputs = graph.find_nodes(op="placeholder")
        self._outputs: Any = graph.output_node().args[0]
        self._stretches = [stretch for stretch in _stretches(graph, sliced) if stretch.steps]

    def __call__(self, *inputs: Tensor) -> tuple[Any, ...]:
        values: Values = {
            node: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
            for node, x in zip(self._inputs, inputs, strict=True)
        }
        with torch.inference_mode():
            for stretch in self._stretches:
                stretch.run(values)
        # Copies made out here are ordinary tensors, on which a head can be trained.
        return tuple(
            y.clone(memory_format=torch.contiguous_format) if isinstance(y, Tensor) else y
            for y in map(values.get, self._outputs)
        )
