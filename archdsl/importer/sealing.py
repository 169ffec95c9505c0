"""Makes a module's call one call of the trace, so that not even a branch in it is seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import handle_torch_function

from archdsl import private_torch
from archdsl.capture import Call, Scope, Trace, leaves, substituted
from archdsl.importer.subject import named_tensors


def intercept(module: nn.Module, around: Callable[..., Any]) -> None:
    """Its calls become `around(call, *args, **kwargs)`, until the model is no longer borrowed."""
    call = partial(getattr(type(module), private_torch.MODULE_CALL.co_name), module)
    vars(module)[private_torch.COMPILED_CALL] = partial(around, call)


class Ends(NamedTuple):
    """For each tensor that a module takes and gives, the axis that is its batch."""

    inputs: list[int]
    outputs: list[int]


class Sealed:
    """The function of such a call. It takes the module's tensors and then its parameters.

    The trace has those tensors with the batch first, as a spec does.
    """

    def __init__(self, path: str, module: nn.Module, run: Callable[..., list[Tensor]]) -> None:
        self.path, self.module, self._run = path, module, run
        self.ends = Ends([], [])
        self.gives_decision = False
        """Whether it returns more than tensors and sizes, on which its caller may branch."""

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        return self._run(*tensors)


def sealed(call: Call) -> Sealed | None:
    return call.function if isinstance(call.function, Sealed) else None


def seal(model: nn.Module, paths: Sequence[str], batch: int) -> None:
    for path in paths:
        intercept(module := model.get_submodule(path), partial(_sealed_call, path, module, batch))


def place_sealed(trace: Trace) -> None:
    """The tracer took each such call for its caller's."""
    for call in trace.calls:
        if (function := sealed(call)) and function.path:
            call.scope = Scope(function.path, function.module, call.scope)


def _batch_axis(x: Tensor, batch: int) -> int:
    return x.shape.index(batch) if batch in x.shape and len(x) % batch else 0


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    return x.movedim(source, target) if source != target else x


def _sealed_call(
    path: str, module: nn.Module, batch: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    given, results, made = list(leaves((args, kwargs), Tensor)), list[Any](), list[Tensor]()

    def run(*tensors: Tensor) -> list[Tensor]:
        if not results:  # On copies, so that what it gives back as it is still counts as its own.
            copies = iter([x.clone() for x in given])
            positional, named = substituted((args, kwargs), Tensor, lambda _: next(copies))
            results.append(call(*positional, **named))
            made.extend(named_tensors(results[0]).values())
            whole.ends.outputs.extend([_batch_axis(y, batch) for y in made])
            whole.gives_decision = bool([*leaves(results, bool), *leaves(results, float)])
        return [_moved(y, axis, 0) for y, axis in zip(made, whole.ends.outputs, strict=True)]

    whole: Sealed = Sealed(path, module, run)
    whole.ends.inputs.extend([_batch_axis(x, batch) for x in given])
    inputs = [_moved(x, axis, 0) for x, axis in zip(given, whole.ends.inputs, strict=True)]
    outputs = handle_torch_function(whole, (), *inputs, *module.parameters())
    ends = zip(made, outputs, whole.ends.outputs, strict=True)
    back = {id(y): _moved(output, 0, axis) for y, output, axis in ends if axis}
    return substituted(results[0], Tensor, lambda y: back.get(id(y), y)) if back else results[0]
