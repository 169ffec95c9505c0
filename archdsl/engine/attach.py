"""`speed_up`: hands a module's calls to the engine."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType, SimpleNamespace, new_class
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn
from torch.nn.utils import parametrize

from archdsl import private_torch
from archdsl.diagnostics import ArchError
from archdsl.engine.guards.inspection import INSPECTING, PASSES_ON
from archdsl.engine.runner import Forward, Runner

Model = TypeVar("Model", bound=nn.Module | type[nn.Module])
RUNNER = "_archdsl_runner"
"""The attribute that holds a module's Runner."""
_SUBCLASSES: WeakKeyDictionary[type, ref[type[nn.Module]]] = WeakKeyDictionary()


def speed_up(model: Model) -> Model:
    """Makes `model` run on the engine, and returns it. Given a class, all of its instances do.

    The parameters, the state dict and the results stay the same, up to rounding.
    """
    if isinstance(model, torch.jit.ScriptModule) or hasattr(model, private_torch.ORIGINAL):
        raise ArchError(
            "speed_up takes a module that runs as Python, not a scripted or compiled one",
            "pass the module that it was made from",
        )
    if isinstance(model, type) and issubclass(model, nn.Module):
        if not is_sped_up(model):
            _take_over(model, SimpleNamespace(forward=model.forward))
    elif isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        speed_up(model.module)
    elif not isinstance(model, nn.Module):
        raise ArchError(
            f"speed_up takes a torch module or its class, not {type(model).__name__}",
            "build one with to_torch(), which runs on the engine already",
        )
    elif type(model).forward is nn.Module.forward:  # A list or a dict of modules.
        for child in model.children():
            speed_up(child)
    elif isinstance(model, torch.fx.GraphModule) or parametrize.is_parametrized(model):
        speed_up(type(model))  # torch has made the class for this instance, and counts on it.
    elif not is_sped_up(type(model)):
        object.__setattr__(model, "__class__", _subclass(type(model)))
    return model


def is_sped_up(kind: type[nn.Module]) -> bool:
    return getattr(kind.forward, "__code__", None) in PASSES_ON


def runner_of(module: nn.Module) -> Runner | None:
    runner: Runner | None = vars(module).get(RUNNER)
    return runner if runner and runner.owner() is module else None  # A shallow copy shares it.


def _call(module: nn.Module, plain: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if private_torch.is_replica(module):
        return plain(module, *args, **kwargs)
    if (runner := runner_of(module)) is None:
        runner = vars(module)[RUNNER] = Runner(module)
    return runner.call(module, plain, args, kwargs)


def _take_over(kind: type[nn.Module], source: Any) -> None:
    """`source.forward` is looked up on each call, so that a later patch of it counts."""
    is_compiling, is_inspected, call = torch.compiler.is_compiling, INSPECTING.get, _call

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or is_inspected():
            return source.forward(self, *args, **kwargs)
        return call(self, source.forward, args, kwargs)

    convert = getattr(kind, private_torch.CONVERT)

    def converted(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = convert(self, *args, **kwargs)
        if runner := runner_of(self):
            runner.forget_moved()
        return result

    PASSES_ON.add(forward.__code__)
    # TorchScript reads the source of the wrapped function, but the globals of the wrapper.
    home = getattr(source.forward, "__globals__", globals())
    wrapper = FunctionType(forward.__code__, home, closure=forward.__closure__)
    kind.forward = update_wrapper(wrapper, source.forward)
    setattr(kind, private_torch.CONVERT, converted)


def _subclass(base: type[nn.Module]) -> type[nn.Module]:
    """A class like `base` whose instances run on the engine, so that other instances need not."""
    if base in _SUBCLASSES and (known := _SUBCLASSES[base]()):
        return known

    def reduce(self: nn.Module, protocol: int) -> Any:
        """As the base class is pickled or copied, and then sped up."""
        if type(self) is not kind:
            return base.__reduce_ex__(self, protocol)
        plain = object.__new__(base)
        object.__setattr__(plain, "__dict__", vars(self))
        own = copyreg.dispatch_table.get(base)
        reduced: Any = own(plain) if own else plain.__reduce_ex__(protocol)
        return restore, reduced[:2], *reduced[2:]

    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
    }
    kind: type[nn.Module] = new_class(
        base.__name__, (base,), exec_body=lambda body: body.update(members, __reduce_ex__=reduce)
    )
    _take_over(kind, base)
    _SUBCLASSES[base] = ref(kind)
    return kind


def restore(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """An instance for pickle to fill. Saved models name this function, so it stays."""
    model = make(*arguments)
    object.__setattr__(model, "__class__", _subclass(type(model)))
    return model
