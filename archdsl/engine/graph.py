"""The graph that the passes rewrite: operations in running order, over a trace's Values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from archdsl.capture import Call, Trace, Value, leaves, substituted
from archdsl.capture.recognise import Use, recognise
from archdsl.engine.kernels.maps import CONTIGUOUS, strides_in


class Target(NamedTuple):
    """What the passes know of where a plan will run."""

    layout: torch.memory_format
    """The layout in which the device's kernels are quickest."""
    alignment: int
    """They are quickest with channels in multiples of this."""
    folds: bool
    """Whether they are quicker with a norm folded into frozen weights."""
    frozen: bool
    """Whether the module's tensors are constants, and no gradient is wanted."""
    fuses: bool = False
    """Whether it has kernels that do a norm and a layer at once, and pays for each launch."""


class Operation:
    """Takes a tensor or None for each of its node's inputs. Gives a tensor, or a tuple of them."""

    maps: tuple[int, ...] = ()
    """The inputs that it takes in the target's layout. It takes the others as plain has them."""
    label = ""
    """What `explain` calls it, if it is worth a mention."""
    __call__: Callable[..., Any]


class TorchCall(Operation):
    """A call as the model made it, on any tensors."""

    def __init__(self, call: Call) -> None:
        self.function, self.name, self.use = call.function, call.name, recognise(call)
        self.args, self.kwargs = call.args, call.kwargs
        leading = call.args[: len(call.inputs)]
        self._rest = call.args[len(leading) :] if leading == call.inputs else None
        self._is_simple = len(call.outputs) == 1

    def __call__(self, *tensors: Tensor) -> Any:
        if self._rest is not None:
            result = self.function(*tensors, *self._rest, **self.kwargs)
        else:
            remaining = iter(tensors)
            args, kwargs = substituted((self.args, self.kwargs), Value, lambda _: next(remaining))
            result = self.function(*args, **kwargs)
        if self._is_simple and type(result) is Tensor:
            return result
        found = tuple(leaves(result, Tensor)) or tensors[:1]
        return found[0] if len(found) == 1 else found


@dataclass(eq=False)
class Node:
    operation: Operation
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    rewritable: bool = False
    """Whether it lies in a region that is worth running in the target's layout."""

    @property
    def use(self) -> Use | None:
        """The layer of archdsl's that it is, for a call that no pass has replaced."""
        return self.operation.use if isinstance(self.operation, TorchCall) else None

    @property
    def layer(self) -> object:
        return self.use.op if self.use and self.rewritable else None

    @property
    def x(self) -> Value:
        first = self.inputs[0]
        assert first is not None
        return first

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def reading(self, changes: Mapping[Value, Value]) -> Node:
        """The same node on other inputs."""
        return replace(self, inputs=tuple([v and changes.get(v, v) for v in self.inputs]))


_Kind = TypeVar("_Kind", bound=Operation)


class Graph:
    """A pass gives a new graph, so what is looked up here never goes stale."""

    def __init__(
        self, inputs: Sequence[Value], nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> None:
        self.inputs, self.nodes, self.outputs = tuple(inputs), tuple(nodes), tuple(outputs)
        self.maker = {value: node for node in nodes for value in node.outputs}
        self._readers: dict[Value, list[Node]] = {}
        for node in nodes:
            for value in filter(None, node.inputs):
                self._readers.setdefault(value, []).append(node)

    @classmethod
    def of(cls, found: Trace) -> Self:
        nodes = [Node(TorchCall(call), call.inputs, call.outputs) for call in found.calls]
        return cls(found.inputs, nodes, found.outputs)

    def readers(self, value: Value) -> Sequence[Node]:
        """In running order, and a node as often as it reads the value."""
        return self._readers.get(value, ())

    def sole_reader(self, value: Value) -> Node | None:
        """The node that reads the value, if nothing else does, the caller included."""
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 and value not in self.outputs else None

    def each(self, kind: type[_Kind]) -> Iterator[tuple[Node, _Kind]]:
        return ((n, n.operation) for n in self.nodes if isinstance(n.operation, kind))

    def lifeline(self) -> set[Node]:
        """The nodes that every backward pass reaches: none, if several outputs can start one."""
        wanted = {value for value in self.outputs if value.requires_grad}
        found: set[Node] = set()
        for node in reversed(self.nodes if len(wanted) == 1 else ()):
            if not wanted.isdisjoint(node.outputs):
                found.add(node)
                wanted.update(value for value in node.inputs if value and value.requires_grad)
        return found

    def having(self, nodes: Sequence[Node], outputs: Sequence[Value] | None = None) -> Graph:
        return Graph(self.inputs, nodes, self.outputs if outputs is None else outputs)

    def replacing(self, changes: Mapping[Node, Sequence[Node]]) -> Graph:
        return self.having([new for node in self.nodes for new in changes.get(node, (node,))])


def like(value: Value, *shape: int) -> Value:
    """A new Value of the same type and device, and of the same shape unless one is given."""
    shape = shape or value.shape
    strides = value.strides if shape == value.shape else (1,)
    if len(shape) == 4 and shape != value.shape:
        strides = strides_in(CONTIGUOUS, shape)
    return Value(shape, strides, value.dtype, value.device, value.requires_grad)


def constant(x: Tensor) -> Value:
    return replace(Value.of(x), tensor=x)
