"""Runs a module under a torch function mode, which sees each call and lets it through."""

from __future__ import annotations

import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archdsl import private_torch
from archdsl.capture.record import Call, Scope, Trace, Value, leaves, substituted

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
FACTS = frozenset(
    """__len__ __hash__ device dim dtype element_size get_device is_complex is_contiguous is_cpu
    is_cuda is_floating_point is_meta is_mps is_nested is_quantized is_sparse itemsize layout ndim
    ndimension nelement numel requires_grad shape size stride""".split()  # noqa: SIM905
)
"""What follows from a tensor's shape, strides, type and device."""
_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__" for name in ("setitem", "iand", "ior", "ixor", "ipow", "idiv", "ifloordiv")
)
_DRAWS = re.compile(
    "dropout|rand|bernoulli|normal_?$|uniform|nomial|poisson|exponential|cauchy|geometric|gumbel"
    "|gamma|dirichlet|rrelu|attention|lstm|gru|rnn|fractional"
)
_KEEP_STATISTICS = frozenset({"batch_norm", "instance_norm"})


class Observer:
    """Told of each call as it happens. An exception from it ends the pass."""

    def before(self, call: Call) -> None:
        """The call is about to run, and has no outputs yet."""

    def after(self, call: Call, outputs: Sequence[Tensor]) -> None:
        """The call has run, and gave these tensors."""

    def around(self, forward: Callable[[], Any]) -> Any:
        """Runs the module's own code."""
        return forward()


def trace(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    forward: Callable[..., Any] | None = None,
    observer: Observer | None = None,
) -> Trace:
    """Traces `model(*args, **kwargs)`, or `forward(model, *args, **kwargs)` if that is given.

    The pass runs in the model's present mode, and under the caller's autocast and grad mode. It
    saves nothing for backward. Whatever the model raises comes through.
    """
    observer, kwargs = observer or Observer(), kwargs or {}
    tracer = _Tracer(model, observer)
    given = list(leaves((tuple(args), dict(kwargs)), Tensor))
    inputs = tuple([tracer.enter(x) for x in given])
    try:
        with _saving_nothing(), tracer:
            run = model if forward is None else partial(forward, model)
            result = observer.around(partial(run, *args, **kwargs))
        return Trace(inputs, tracer.calls, substituted(result, Tensor, tracer.value))
    finally:
        tracer.undo_writes()


@contextmanager
def _saving_nothing() -> Iterator[None]:
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _keeping_generators(name: str, kwargs: dict[str, Any]) -> AbstractContextManager[object]:
    """Only around a call that may draw: another thread's draws in that time are wound back too."""
    is_off = kwargs.get("training") is False or kwargs.get("p") == 0
    if name and (is_off or not _DRAWS.search(name)):
        return nullcontext()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return torch.random.fork_rng(list(devices), device_type="cuda")


def name_of(function: Any) -> str:
    """What `Call.name` is for a function."""
    if isinstance(function, FunctionType):
        if not function.__code__.co_filename.startswith(TORCH_FOLDER):
            return ""
    elif type(function).__module__ != "builtins":  # An operator from an extension.
        return ""
    name: str = function.__name__
    if name == "__get__":
        owner = function.__self__
        return str(getattr(owner, "fget", owner).__name__)
    return name


def _statistics(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors of a norm that it may update."""
    if not kwargs.get("training", kwargs.get("use_input_stats", True)):
        return []
    return [x for x in leaves((args[1:], kwargs), Tensor) if not x.requires_grad]


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.layout is b.layout is torch.strided and a.untyped_storage() is b.untyped_storage()


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, observer: Observer) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._observer = observer
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._keys = {id(t): key for key, t in (*model.named_parameters(), *model.named_buffers())}
        self._root = Scope("", model, None)
        self._outermost = sys._getframe(1)
        self._stack: list[tuple[FrameType, Scope]] = []
        # Weak, so that the pass frees its tensors as soon as it always does.
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._sharing: dict[Value, list[Value]] = {}
        self._outside: set[Value] = set()
        self._backups: list[tuple[Tensor, Tensor]] = []

    def _bind(self, x: Tensor, base: Value | None = None) -> Value:
        value = Value.of(x)
        value.base = base
        self._values[id(x)] = weakref.ref(x), value
        self._sharing.setdefault(value.root, []).append(value)
        return value

    def _known(self, x: Tensor) -> Value | None:
        reference, value = self._values.get(id(x), (None, None))
        return value if reference is not None and reference() is x else None

    def enter(self, x: Tensor) -> Value:
        """The Value of a tensor that the pass did not make."""
        value = self._known(x) or self._bind(x)
        self._outside.add(value)
        return value

    def value(self, x: Tensor) -> Value:
        if (value := self._known(x)) is None:
            value = self.enter(x)
            value.tensor, value.name = x, self._keys.get(id(x), "")
        return value

    def undo_writes(self) -> None:
        while self._backups:
            x, contents = self._backups.pop()
            with torch.inference_mode(x.is_inference()):
                x.data.copy_(contents)
        self._stack.clear()
        del self._outermost

    def _scope(self) -> Scope:
        """The innermost module call, read off Python's stack, so that no hook is needed."""
        frames, frame = [], sys._getframe().f_back
        while frame and frame is not self._outermost:
            if frame.f_code is private_torch.MODULE_CALL:
                frames.append(frame)
            frame = frame.f_back
        scope = self._root
        for depth, frame in enumerate(reversed(frames)):
            if depth == len(self._stack) or self._stack[depth][0] is not frame:
                module = frame.f_locals["self"]
                if module is not self._root.module:
                    scope = Scope(self._paths.get(id(module), scope.path), module, scope)
                self._stack[depth:] = [(frame, scope)]
            scope = self._stack[depth][1]
        del self._stack[len(frames) :]
        return scope

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in FACTS or (name == "type" and len(args) + len(kwargs) == 1):
            return func(*args, **kwargs)
        tensors = list(leaves((args, kwargs), Tensor))
        if name == "_assert" and not tensors:
            return func(*args, **kwargs)
        written = list(leaves(kwargs.get("out"), Tensor))
        if (
            kwargs.get("inplace")
            or name in _IN_PLACE_OPERATORS
            or (name.endswith("_") and not name.endswith("__"))
        ):
            written += tensors[:1]
        positional, named = substituted((args, kwargs), Tensor, self.value)
        call = Call(func, name, positional, named, self._scope())
        call.written = tuple(map(self.value, written))
        self._observer.before(call)

        changed = written + (_statistics(args, kwargs) if name in _KEEP_STATISTICS else [])
        outside = [x for x in changed if self.value(x).root in self._outside]
        self._backups += [(x, x.detach().clone()) for x in outside]
        with _keeping_generators(name, kwargs):
            result = func(*args, **kwargs)

        outputs = written if result is None else list(leaves(result, Tensor))
        for old in call.written:
            for value in self._sharing[old.root]:
                value.overwritten = True
        if written or not any(result is x for x in tensors):
            bases = [next((x for x in tensors if _shares_memory(x, y)), None) for y in outputs]
            roots = [None if x is None else self.value(x).root for x in bases]
            call.outputs = tuple(map(self._bind, outputs, roots))
            self.calls.append(call)
        self._observer.after(call, outputs if call.outputs else ())
        return result


MODE_CODE = _Tracer.__torch_function__.__code__
"""What runs beneath this code is the tracer's work or torch's, and not the module's."""
