"""One pass of a module, as a graph of its layers and a sample of every tensor that it made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from archdsl import private_torch
from archdsl.capture import Call, Observer, Value, leaves, trace
from archdsl.diagnostics import ArchError
from archdsl.runtime.weights.formats import first_line
from archdsl.runtime.weights.layers import Layer

_SAMPLED = 4096
_PRIME = 2_654_435_761
_JOINS = frozenset(["cat", "concat", "concatenate", "stack"])
_ORDERED = frozenset(["sub", "div", "matmul", "bmm", "einsum", "scaled_dot_product_attention"])
_PLUMBING = _JOINS | {"view", "reshape", "flatten", "permute", "transpose", "contiguous", "clone"}


class Sample(NamedTuple):
    """Enough of a tensor to tell whether another is the same."""

    shape: tuple[int, ...]
    values: Tensor
    """Spread over the whole tensor, at places that depend only on its size."""
    norms: Tensor
    """These do not depend on the order of its axes."""

    @classmethod
    def of(cls, x: Tensor, whole: bool = False) -> Sample:
        flat = x.detach().reshape(-1)
        flat = flat if flat.dtype is torch.float64 else flat.float()
        norms = torch.stack([flat.abs().sum(), flat.relu().sum(), flat.square().sum().sqrt()])
        if len(flat) > _SAMPLED and not whole:
            flat = flat[torch.arange(_SAMPLED, device=flat.device) * _PRIME % len(flat)]
        return cls(tuple(x.shape), flat.to("cpu", copy=True), norms.cpu())


class Route(NamedTuple):
    """How a layer's result gets to the next layer."""

    offset: int = 0
    """Where concatenations have put it."""
    operations: tuple[str, ...] = ()


Sources: TypeAlias = dict[Layer | None, Route]
"""The nearest layers that a tensor comes from. None stands for the module's input."""


class Use(NamedTuple):
    call: Call
    input: Value
    sources: Sources
    alone: bool
    """Whether the call reads no other layer."""

    @property
    def settings(self) -> str:
        """A convolution's stride, padding, dilation and groups."""
        return repr(self.call.args[3:]) if self.call.name.startswith("conv") else ""


@dataclass
class Flow:
    uses: dict[Layer, list[Use]] = field(default_factory=dict)
    """The layers in the order in which they first ran."""
    sources: dict[Value, Sources] = field(default_factory=dict)
    samples: dict[Value, Sample] = field(default_factory=dict)
    outputs: list[tuple[Value, Sample]] = field(default_factory=list)

    def parents(self, layer: Layer) -> set[Layer]:
        return {parent for parent in self.uses[layer][0].sources if parent}

    def after(self, layers: Sequence[Layer]) -> set[Layer]:
        """These layers, and all whose input depends on them."""
        reached, size = set(layers), 0
        while size < len(reached):
            size = len(reached)
            for layer, uses in self.uses.items():
                if any(not reached.isdisjoint(use.sources) for use in uses):
                    reached.add(layer)
        return reached


def run(model: nn.Module, inputs: Sequence[Any], layers: list[Layer], whose: str) -> Flow:
    """Runs it in evaluation mode, and leaves it as it was."""
    flow = Flow()
    sampler = Sampler(flow.samples)
    try:
        with _evaluating(model), torch.no_grad():
            found = trace(model, inputs, observer=sampler)
    except Exception as error:  # A forward may raise anything.
        raise ArchError(
            f"the {whose} cannot run on the example: {first_line(error)}",
            "an example is one tensor for each input, with a batch in front",
        ) from error
    for value, x in zip(found.inputs, leaves(tuple(inputs), Tensor), strict=True):
        flow.sources[value], flow.samples[value] = {None: Route()}, Sample.of(x)
    results = (Sample.of(x, whole=True) for x in leaves(sampler.result, Tensor))
    flow.outputs = list(zip(found.outputs, results, strict=True))
    _connect(flow, found.calls, layers)
    return flow


class Sampler(Observer):
    """Keeps a sample of every tensor of real numbers that a traced pass makes."""

    def __init__(self, samples: dict[Value, Sample]) -> None:
        self._samples = samples
        self.result: object = None

    def after(self, call: Call, outputs: Sequence[Tensor]) -> None:
        for value, x in zip(call.outputs, outputs, strict=True):
            if x.is_floating_point() and x.layout is torch.strided and not x.is_nested:
                self._samples[value] = Sample.of(x)

    def around(self, forward: Callable[[], Any]) -> Any:
        self.result = forward()
        return self.result


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Sets the flags themselves, since `train` would lose a frozen norm's, and may do more."""
    modes = {module: module.training for module in model.modules()}
    compiles = private_torch.has_compiler()  # Asking for a stance imports it, which is slow.
    try:
        for module in modes:
            module.training = False
        with torch.compiler.set_stance("force_eager") if compiles else nullcontext():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _connect(flow: Flow, calls: list[Call], layers: list[Layer]) -> None:
    """A layer is used where its tensors, or what was computed from them alone, meet the input."""
    owners: dict[int, dict[str, Layer]] = {}
    for layer in layers:
        for entry in layer.entries.values():
            owners.setdefault(id(entry.origin), {}).setdefault(entry.view, layer)
    turn = {layer: n for n, layer in enumerate(layers)}
    derived: dict[Value, list[Layer]] = {}

    def weights_in(value: Value) -> list[Layer]:
        parts = owners.get(id(value.tensor))
        return list(parts.values()) if parts else derived.get(value, [])

    for call in calls:
        inputs = call.inputs
        read = sorted(
            {layer for value in inputs for layer in weights_in(value)}, key=turn.__getitem__
        )
        flowing = [value for value in inputs if value in flow.sources]
        if not flowing:
            derived.update(dict.fromkeys(call.outputs, read))
            continue
        sources = _merged(call, flowing, flow.sources, bool(read))
        for _, group in groupby(read, lambda layer: id(layer.main.origin)):
            use, parts = Use(call, flowing[0], sources, len(read) == 1), list(group)
            for layer in parts:  # The parts of one tensor run side by side.
                flow.uses.setdefault(layer, []).append(use)
            sources = dict.fromkeys(parts, Route())
        flow.sources.update(dict.fromkeys(call.outputs, sources))


def _merged(call: Call, inputs: list[Value], known: dict[Value, Sources], own: bool) -> Sources:
    name = call.name.strip("_").removeprefix("true")
    if name == "getitem":
        name += str(list(leaves(call.args[1:], int)))
    offsets = [0] * len(inputs)
    if name in _JOINS:
        axis = call.kwargs.get("dim", call.args[1] if len(call.args) > 1 else 0)
        widths = [1 if name == "stack" or len(x.shape) < 2 else x.shape[axis] for x in inputs]
        offsets = list(accumulate(widths[:-1], initial=0))
    merged: Sources = {}
    for position, (value, offset) in enumerate(zip(inputs, offsets, strict=True)):
        step = {f"{name}{position}" if name in _ORDERED else name}
        step = set() if own or name in _PLUMBING else step
        for source, (before, operations) in known[value].items():
            if not step.issubset(operations):
                operations = tuple(sorted(step.union(operations)))
            route = Route(before + offset, operations)
            merged[source] = min(route, merged.get(source, route))
    return merged
