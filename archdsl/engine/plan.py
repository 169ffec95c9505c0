"""A rewritten graph as a function of tensors. Running it matches nothing and decides nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from archdsl.capture import Trace, Value, substituted
from archdsl.engine.graph import Graph, TorchCall
from archdsl.engine.kernels.choice import compiling, target_for
from archdsl.engine.passes import rewrite


class _Instruction(NamedTuple):
    """Tensors are numbered. Number 0 is None."""

    run: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: int | slice
    last_uses: tuple[int, ...]


class Plan:
    def __init__(self, found: Trace, frozen: bool) -> None:
        graph = Graph.of(found)
        values = [*found.inputs, *(v for c in found.calls for v in (*c.inputs, *c.outputs))]
        self.devices = {value.device for value in values}
        # A scalar on the CPU may go with tensors anywhere.
        places = {value.device for value in values if value.shape}
        if len(places) == 1:
            frozen = frozen and not any(value.requires_grad for value in values)
            target = target_for(device := places.pop(), frozen)
            if target.fuses and any(value.requires_grad for value in found.outputs):
                with compiling(device):
                    rewrite(graph, target)
            graph = rewrite(graph, target)
        self.graph, self._result = graph, found.result
        self.is_rewritten = not all(isinstance(n.operation, TorchCall) for n in graph.nodes)
        owners = [value.root for value in found.outputs]
        made = {value for call in found.calls for value in call.outputs}
        self.gives_own_memory = len(set(owners)) == len(owners) and made.issuperset(owners)
        """Whether each output has memory that no input, weight or other output shares."""

        read = [*(v for node in graph.nodes for v in node.inputs), *graph.outputs]
        held = {v: v.tensor for v in read if v and v.tensor is not None}
        self.tensors = list(held.values())
        """The module's own tensors that it reads, and constants."""
        results = [value for node in graph.nodes for value in node.outputs]
        order: list[Value | None] = [None, *graph.inputs, *held, *results]
        number = {value: place for place, value in enumerate(order)}
        self._blank: list[Tensor | None] = [None] * len(results)
        self._outputs = [number[value] for value in graph.outputs]
        self._instructions = []
        for node in graph.nodes:
            first, count = number[node.output], len(node.outputs)
            spent = [
                number[value]
                for value in dict.fromkeys(filter(None, (*node.inputs, *node.outputs)))
                if (node, *graph.readers(value))[-1] is node and value not in graph.outputs
            ]
            outputs = first if count == 1 else slice(first, first + count)
            inputs = tuple([number[value] for value in node.inputs])
            self._instructions.append(
                _Instruction(node.operation.__call__, inputs, outputs, (*spent,))
            )

    def run(self, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The outputs in order. `tensors` are `self.tensors`, or stand-ins for them."""
        known: list[Any] = [None, *inputs, *tensors, *self._blank]
        read = known.__getitem__
        for run, operands, outputs, last_uses in self._instructions:
            known[outputs] = run(*map(read, operands))
            for place in last_uses:
                known[place] = None
        return tuple(map(read, self._outputs))

    def nested(self, outputs: Sequence[Tensor]) -> Any:
        """The outputs as the module returns them."""
        if type(self._result) is Value:
            return outputs[0]
        remaining = iter(outputs)
        return substituted(self._result, Value, lambda _: next(remaining))
