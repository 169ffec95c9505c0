"""The model to import with its example, and running it so that nothing is left behind."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import random
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from archdsl import private_torch
from archdsl.capture import leaves, substituted
from archdsl.diagnostics import ArchError
from archdsl.importer.failures import running
from archdsl.ir.shapes import show

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


class Subject:
    """A module as a function from a flat list of tensors to named tensors.

    An example is a tensor, a tuple of arguments, or a dict of keyword arguments. A spec has no
    tensor with only the batch, so outside the module such a one is a column.
    """

    def __init__(self, model: nn.Module, example: object) -> None:
        self.model = _unwrapped(model)
        self.name = type(self.model).__name__
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        if isinstance(example, Mapping):
            self._kwargs = dict(example)
        else:
            self._args = tuple(example) if isinstance(example, tuple | list) else (example,)
        given = list(leaves((self._args, self._kwargs), Tensor))
        if not given:
            raise ArchError(
                f"the example must be a tensor, or a tuple or dict of them, "
                f"but is a {type(example).__name__}",
                "give one for each input, with a batch in front: `torch.randn(1, 3, 224, 224)`",
            )
        if not all(x.dim() and x.numel() and len(x) == len(given[0]) for x in given):
            raise ArchError(
                "the example's tensors must all start with the batch, but have the shapes "
                + ", ".join(str(list(x.shape)) for x in given)
            )
        real = (x for x in (*tensors_of(self.model), *given) if not x.is_meta)
        self.device = next(real, torch.empty(0, device="cpu")).device
        weight = next((p for p in self.model.parameters() if p.is_floating_point()), None)
        self.example = [
            (torch.zeros(x.shape, dtype=x.dtype, device="cpu") if x.is_meta else x.detach()).to(
                self.device, weight.dtype if weight is not None and x.is_floating_point() else None
            )
            for x in given
        ]
        self.example = [x if x.dim() > 1 else x[:, None] for x in self.example]
        if any(map(nn.parameter.is_lazy, tensors_of(self.model))):
            with self.failing("running", self.example), torch.no_grad(), _same_draws():
                lazy = filter(nn.parameter.is_lazy, self.model.buffers())  # They have no copy.
                memo = {id(x): nn.UninitializedBuffer().to(x.device, x.dtype) for x in lazy}
                self.model = copy.deepcopy(self.model, memo).eval()
                self.run(self.model, *self.example)

    @property
    def has_values(self) -> bool:
        return not any(x.is_meta for x in tensors_of(self.model))

    @property
    def input_names(self) -> list[str]:
        """As `forward` calls them."""
        parameters = inspect.signature(self.model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        arguments = dict(zip(names, self._args, strict=False))
        arguments["input"] = arguments.get("input", ()), self._args[len(names) :]
        in_order = {name: arguments[name] for name in (*names[: len(self._args)], "input")}
        return list(named_tensors(in_order | self._kwargs))

    def run(self, model: nn.Module, *inputs: Tensor) -> dict[str, Tensor]:
        rest = iter(inputs)
        args, kwargs = substituted(
            (self._args, self._kwargs),
            Tensor,
            lambda like: next(rest) if like.dim() > 1 else next(rest).view(-1),
        )
        result, batch = named_tensors(model(*args, **kwargs)), inputs[0].shape[:1]
        return {name: y.unsqueeze(1) if y.shape == batch else y for name, y in result.items()}

    def failing(self, doing: str, inputs: Sequence[Tensor]) -> AbstractContextManager[None]:
        shapes = " and ".join(show(x.shape[1:]) or "a number" for x in inputs)
        return running(f"{doing} `{self.name}` on {shapes}")


def _unwrapped(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        is_class = isinstance(model, type)
        kind = "class" if is_class else type(model).__name__
        raise ArchError(
            f"a model is an nn.Module, but this is a {kind}",
            "build it first, as in `Net()`" if is_class else None,
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise ArchError("TorchScript hides what a model calls", "give the model before `torch.jit`")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    inner = private_torch.members(model)[0].get(private_torch.ORIGINAL)
    return model if inner is None else _unwrapped(inner)


def named_tensors(result: object, name: str = "") -> dict[str, Tensor]:
    """The tensors in tuples, lists, dicts and dataclasses, each under the keys that lead to it."""
    if isinstance(result, Tensor):
        return {name or "output": result}
    items: Mapping[Any, object] = {}
    if isinstance(result, Mapping):
        items = result
    elif dataclasses.is_dataclass(result):
        items = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, torch.distributions.Distribution):
        items = {name: x for name, x in vars(result).items() if name in result.arg_constraints}
    elif isinstance(result, tuple | list):
        items = dict(zip(getattr(result, "_fields", range(1, len(result) + 1)), result))  # noqa: B905
    found: dict[str, Tensor] = {}
    for key, item in items.items():
        joined = (
            f"{name or 'output'}{key}" if isinstance(key, int) else f"{name}{name and '_'}{key}"
        )
        for inner, x in named_tensors(item, joined).items():
            while inner in found:
                inner += "_"
            found[inner] = x
    return found


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Its parameters, its buffers and the tensors among its plain attributes, each once."""
    plain = (v for m in model.modules() for v in vars(m).values() if isinstance(v, Tensor))
    return list({id(x): x for x in chain(model.parameters(), model.buffers(), plain)}.values())


@contextmanager
def _same_draws() -> Iterator[None]:
    """Every generator starts from one seed here, and is afterwards as it was."""
    states = random.getstate(), np.random.get_state()
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices, device_type="cuda"):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            for device in devices:
                torch.cuda.default_generators[device].manual_seed(0)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Puts back whatever is assigned here: attributes, members, hooks and each tensor's `data`.

    What is written into a tensor stays, unless that was given other `data` first.
    """
    attributes = [vars(module) for module in model.modules()]
    inner: list[Any] = [v for own in attributes for v in own.values() if type(v) in _CONTAINERS]
    containers = [(each, each.copy() if each else ()) for each in (*attributes, *inner)]
    tensors = [(x, x.data, x.requires_grad) for x in tensors_of(model) if x.is_leaf]
    modes = [(m, m.training) for m in model.modules() if isinstance(m, torch.jit.ScriptModule)]
    is_frozen = any(x.is_inference() for x, _, _ in tensors)
    compiles = private_torch.has_compiler()  # Asking for a stance imports it, which is slow.
    try:
        with (
            _same_draws(),
            torch.inference_mode() if is_frozen else torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.compiler.set_stance("force_eager") if compiles else nullcontext(),
        ):
            yield
    finally:
        for container, before in containers:
            if (before or container) and _contents(before) != _contents(container):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)
        for module, training in modes:  # TorchScript keeps it apart from its attributes.
            module.training = training
        for x, data, learns in tensors:
            if not x.is_meta:
                x.data = data
            if x.requires_grad != learns:
                x.requires_grad = learns


def _contents(container: Collection[object]) -> list[int]:
    return [
        *map(id, container),
        *map(id, container.values() if isinstance(container, dict) else ()),
    ]
