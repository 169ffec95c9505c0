"""Traces a `forward`, reading each line of its Python just before that runs.

A function mode sees torch's calls and no Python. So the trace stops, before the line has any
effect, at the first one that could make the next call differ or that a plan would leave undone.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from operator import is_
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from archdsl import private_torch
from archdsl.capture import Call, Observer, Trace, Value, substituted, trace
from archdsl.capture.tracer import MODE_CODE, TORCH_FOLDER
from archdsl.engine.guards import allowed, bytecode
from archdsl.engine.guards.key import form
from archdsl.engine.guards.reach import Reach, Unwatchable
from archdsl.engine.guards.watch import Watch

INSPECTING = ContextVar("inspecting", default=False)
PASSES_ON: set[CodeType] = set()
"""The code of wrappers that, during an inspection, only call their `source.forward`."""

_BENEATH_FUSED = ("batch_norm", "relu", "relu_", "max_pool2d")
"""What torch.nn.functional calls for the functions that a plan may replace."""


class Refusal(BaseException):
    """The module cannot be planned as a whole. No `except Exception` in its code stops this."""


def inspect(
    module: nn.Module,
    forward: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    watch: Watch,
) -> Trace:
    """The calls that `forward(module, *args, **kwargs)` makes for as long as `watch` holds.

    Raises Refusal, with a reason that also holds for as long as `watch` does. Any other exception
    is the module's own.
    """
    inspector = _Inspector(module, watch)
    reach = inspector.reach
    try:
        reach.add((module, forward, Tensor, torch.compiler.is_compiling), "forward")
    except Unwatchable as error:
        raise Refusal(f"it {error}") from None
    for name in _BENEATH_FUSED:
        watch.entry(vars(torch), name)
        if id(vars(torch)[name]) not in allowed.native() or vars(torch)[name].__name__ != name:
            raise Refusal(f"`torch.{name}` is patched")
    for path, child in module.named_modules():
        if path and any(private_torch.hooks(child)):
            raise Refusal(f"`{path}` has a hook")

    own_args, own_kwargs = substituted((tuple(args), dict(kwargs)), Tensor, lambda x: x)
    given: list[Tensor] = []
    before = form((own_args, own_kwargs), given)
    try:
        found = trace(module, own_args, own_kwargs, forward=forward, observer=inspector)
    finally:
        inspector.undo_writes()
    if not watch.containers_hold():
        raise Refusal("a list, a set or a dict that it reads keeps changing")
    now: list[Tensor] = []
    if not is_plain_data(own := (own_args, own_kwargs)) or (
        form(own, now) != before or not all(map(is_, now, given))
    ):
        raise Refusal("its code changes a list or a dict that it is given")
    if not inspector.returned.isdisjoint(map(id, _containers(own))):
        raise Refusal("it returns a list or a dict that it is given")
    if any(reach.has(x) for x in given):
        raise Refusal("it is given one of its own tensors")
    if objection := inspector.objection(found.outputs):
        raise Refusal(f"its code {objection}")
    if any(value.overwritten for value in found.outputs):
        raise Refusal("it returns a tensor that was changed through another view of it")
    return found


def is_plain_data(tree: object) -> bool:
    """Whether `substituted` can rebuild it exactly: tensors and constants in builtin containers."""
    kind = type(tree)
    if kind in allowed.SCALARS or kind in (Tensor, nn.Parameter):
        return True
    if isinstance(tree, dict) and kind in allowed.CONTAINERS:
        return all(type(key) in (str, int) for key in tree) and all(
            map(is_plain_data, tree.values())
        )
    if kind in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return all(map(is_plain_data, tree))  # type: ignore[call-overload]
    return False


def _containers(tree: object) -> Iterator[object]:
    """The lists and dicts in plain data."""
    if isinstance(tree, tuple | list | dict):
        yield from () if isinstance(tree, tuple) else (tree,)
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _containers(item)


def _enters_the_mode(code: CodeType) -> bool:
    """Whether it is the tracer, or one of torch's functions that hands itself to the tracer."""
    return code is MODE_CODE or (
        code.co_filename.startswith(TORCH_FOLDER) and "handle_torch_function" in code.co_names
    )


class _Inspector(Observer):
    def __init__(self, module: nn.Module, watch: Watch) -> None:
        self.reach, self._watch = Reach(module, watch), watch
        self._made: set[Value] = set()
        self._nested: set[int] = set()
        """The ids of the code of functions that the code which has run defines."""
        self._entered: set[int] = set()
        self._lines: set[tuple[int, int, int | None]] = set()
        self.returned: set[int] = set()
        """The ids of the lists and dicts in the result."""
        self._writing: set[FrameType | None] = set()
        """The frames whose present line may change a container, and None if any line may."""
        self._suspended = False
        self._place: tuple[CodeType, int] | None = None

    def around(self, forward: Callable[[], Any]) -> Any:
        before, collects, token = sys.gettrace(), gc.isenabled(), INSPECTING.set(True)
        gc.disable()  # A finaliser's code would be taken for the module's.
        sys.settrace(self._on_call)
        try:
            result = forward()
        finally:
            watched = sys.gettrace() is not None
            sys.settrace(before)
            INSPECTING.reset(token)
            if collects:
                gc.enable()
        if not watched:
            raise Refusal("its code switches tracing off")
        if not is_plain_data(result):
            raise Refusal("it returns something other than tensors in tuples, lists and dicts")
        containers = list(_containers(result))
        self.returned = set(map(id, containers))
        if any(map(self.reach.has, containers)) or len(self.returned) < len(containers):
            raise Refusal("it returns a list or a dict that it keeps, or returns one twice")
        self._finish_line(None)
        return result

    def _refuse(self, what: str) -> Refusal:
        if self._place is None:
            return Refusal(f"its code {what}")
        code, line = self._place
        return Refusal(f"{code.co_qualname} ({os.path.basename(code.co_filename)}:{line}) {what}")

    def objection(self, values: Sequence[Value]) -> str | None:
        if any(value.tensor is not None and not self.reach.has(value.tensor) for value in values):
            return "makes a tensor in a way that the engine cannot see"
        return None

    def before(self, call: Call) -> None:
        objection = allowed.objection(call) or self.objection(call.inputs)
        for value in call.written:
            # A batch norm counts its batches in a buffer.
            is_counter = value.root.tensor is not None and value.dtype is torch.int64
            if value.root not in self._made and not (is_counter and call.name == "add_"):
                objection = objection or "changes its input, or a tensor of its own, in place"
        if objection:
            raise self._refuse(objection)

    def after(self, call: Call, outputs: Sequence[Tensor]) -> None:
        self._made.update(call.outputs)
        if any(x.layout is not torch.strided for x in outputs):
            raise self._refuse("makes a sparse tensor")

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if self._suspended:
            return None
        code = frame.f_code
        if _enters_the_mode(code) or self._is_handler(code):
            self._suspended, frame.f_trace_lines = True, False
            return self._resume
        if allowed.is_trusted(code) or (
            code.co_filename == private_torch.MODULE_CALL.co_filename
            and code.co_name in private_torch.MODULE_PLUMBING
        ):
            return None
        try:
            self._enter(code)
        except Unwatchable as error:
            raise self._refuse(str(error)) from None
        return None if code in PASSES_ON else self._on_line

    def _is_handler(self, code: CodeType) -> bool:
        """Whether a signal has interrupted the module's code."""
        if id(code) in self.reach.functions or id(code) in self._nested:
            return False
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        functions = [getattr(handler, "func", handler) for handler in handlers]
        calls = [type(function).__call__ for function in functions]
        return any(getattr(call, "__code__", None) is code for call in (*functions, *calls))

    def _resume(self, frame: FrameType, event: str, _: object) -> Any:
        self._suspended = event != "return"
        return self._resume

    def _enter(self, code: CodeType) -> None:
        functions = self.reach.functions.get(id(code), ())
        if not functions and id(code) not in self._nested:
            raise Unwatchable(f"runs `{code.co_qualname}`, which the engine cannot watch")
        if bytecode.read(code).handles_errors:
            raise Unwatchable(f"runs `{code.co_qualname}`, which has a `with` or a `try`")
        self._nested.update([id(inner) for inner in code.co_consts if type(inner) is CodeType])
        for function in list(functions):
            if id(function) not in self._entered:
                self._entered.add(id(function))
                if code in PASSES_ON:
                    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
                    self.reach.add(dict(cells)["source"].cell_contents, "forward")
                else:
                    self.reach.enter(function)

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        self._finish_line(frame)
        code = frame.f_code
        if event == "line" and (line := bytecode.read(code).lines.get(frame.f_lineno)):
            if not code.co_filename.startswith(TORCH_FOLDER):
                self._place = code, frame.f_lineno
            key = id(code), id(frame.f_globals), frame.f_lineno
            if key not in self._lines:
                self._lines.add(key)
                try:
                    self._check(frame, line)
                except Unwatchable as error:
                    raise self._refuse(str(error)) from None
            if line.writes or self.reach.any_name:
                self._start_writing(None if any(line.writes) or self.reach.any_name else frame)
        return self._on_line

    def _start_writing(self, frame: FrameType | None) -> None:
        """Which container a line changes is not known before it runs, so a change is undone.

        Only changes made during such a line are, as any other is another thread's.
        """
        if not self._writing and not self._watch.containers_hold():
            raise Refusal("a list, a set or a dict that it reads keeps changing")
        self._writing.add(frame)

    def _finish_line(self, frame: FrameType | None) -> None:
        if frame in self._writing:
            if not self._watch.containers_hold():
                raise self._refuse("changes a list, a set or a dict")
            self._writing.remove(frame)

    def undo_writes(self) -> None:
        if self._writing:
            self._watch.restore_containers()
            self._writing.clear()

    def _check(self, frame: FrameType, line: bytecode.Line) -> None:
        for effect in line.effects:
            raise Unwatchable(effect)
        for name in line.attributes:
            self.reach.take(name)
        for path in line.globals:
            first, *rest = path
            self._watch.entry(frame.f_globals, first)
            table, name, shown = frame.f_globals, first, first
            if first not in table:
                self._watch.entry(table := frame.f_builtins, first)
            while isinstance(table.get(name), ModuleType) and rest:
                table, name = vars(table[name]), rest.pop(0)
                shown += f".{name}"
                self._watch.entry(table, name)
            if name not in table:
                raise Unwatchable(f"uses `{shown}`, which the engine cannot watch")
            self.reach.add(table[name], shown)
            is_named = any(path is other for other in line.named)
            if (table[name] is getattr or table[name] is hasattr) and not is_named:
                self.reach.take_any(frame.f_code)
