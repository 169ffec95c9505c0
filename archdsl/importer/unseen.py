"""What a model does that its calls do not show: keeping state, and changing its gradients."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import TypeAlias

import torch
from torch import Tensor, nn

from archdsl import private_torch
from archdsl.capture import Call, Observer, Trace, Value
from archdsl.capture.tracer import TORCH_FOLDER
from archdsl.importer.subject import Subject

Attributes: TypeAlias = dict[tuple[str, str], int | float | Tensor]
"""By a module's path and a name."""
_UNDER_NO_GRAD = torch.no_grad()(lambda: None).__code__


def attributes_of(model: nn.Module) -> Attributes:
    """Its plain numbers and tensors, and its buffers."""
    return {
        (path, name): value
        for path, module in model.named_modules()
        for table in (vars(module), private_torch.members(module)[2])
        for name, value in table.items()
        if isinstance(value, int | float | Tensor) and not isinstance(value, bool)
    }


def changed(before: Attributes, after: Attributes) -> set[tuple[str, str]]:
    return {
        key
        for key, new in after.items()
        if (old := before.get(key)) is not new
        and (isinstance(old, Tensor) or isinstance(new, Tensor) or old != new)
    }


def stateful(between: Attributes, after: Attributes, second: Trace) -> list[str]:
    """The modules with a number that a second pass changes, or a tensor that it reads and replaces.

    A cache is not replaced, and what is only kept to be looked at is not read.
    """
    read = {id(value.root.tensor) for call in second.calls for value in call.inputs}
    olds = {key: between.get(key) for key in sorted(changed(between, after))}
    return [path for (path, _), x in olds.items() if not isinstance(x, Tensor) or id(x) in read]


class Watcher(Observer):
    """Notes writes to parameters, and where gradients are not those of the calls.

    The pass has no gradients, so hooks and `no_grad` are found by their names in the running code.
    """

    def __init__(self, model: nn.Module) -> None:
        self.writers: dict[str, None] = {}
        """The modules that change a parameter."""
        self._model, self._remarks = model, dict[str, None]()
        self._aliases: set[Value] = set()
        kinds = torch.autograd.Function.__subclasses__()
        self._kinds = {getattr(kind.forward, "__code__", None): kind for kind in kinds}

    def _is_parameter(self, value: Value) -> bool:
        return isinstance(value.root.tensor, nn.Parameter) or value.root in self._aliases

    def before(self, call: Call) -> None:
        if any(map(self._is_parameter, call.written)):
            self.writers[call.scope.path] = None
        if call.kwargs.get("scale_grad_by_freq"):
            self._lost("an embedding's `scale_grad_by_freq`")
        trains = any(isinstance(v.tensor, nn.Parameter) and v.requires_grad for v in call.inputs)
        for code in _running_code():
            kind = self._kinds.get(code)
            if kind and not kind.__module__.startswith("torch."):
                self._remarks[
                    f"`{kind.__name__}` has a backward of its own, which is lost: "
                    "the spec has only its forward"
                ] = None
            if "register_hook" in code.co_names and not code.co_filename.startswith(TORCH_FOLDER):
                self._lost(f"`register_hook` in `{code.co_qualname}`")
            if trains and code is _UNDER_NO_GRAD:
                self._lost("a decorator such as `no_grad`")
            elif trains and "no_grad" in code.co_names:
                self._lost(f"`no_grad` in `{code.co_qualname}`")

    def after(self, call: Call, outputs: Sequence[Tensor]) -> None:
        if call.name in ("data", "detach") and self._is_parameter(call.inputs[0]):
            self._aliases.update(call.outputs)

    def _lost(self, what: str) -> None:
        self._remarks[f"the spec has the usual gradients, without the effect of {what}"] = None

    def remarks(self) -> list[str]:
        for path, module in self._model.named_modules():
            _, before, _, after = private_torch.hooks(module)
            if before or after:
                self._lost(f"the backward hook of `{path or type(module).__name__}`")
        parameters = dict(self._model.named_parameters())
        frozen = [key for key, p in parameters.items() if not p.requires_grad]
        if 0 < len(frozen) < len(parameters):
            self._lost(f"freezing parameters such as `{frozen[0]}`")
        return [*self._remarks]


def _running_code() -> Iterator[CodeType]:
    """The model's, innermost first."""
    frame = sys._getframe().f_back
    while frame and frame.f_code is not Subject.run.__code__:
        yield frame.f_code
        frame = frame.f_back
