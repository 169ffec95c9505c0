"""Records a forward pass as a torch.fx graph, or raises Unsupported.

Unlike `torch.fx.symbolic_trace`, this patches nothing global, so other threads can keep running
their modules meanwhile. The forward pass runs on a shallow copy of the model, in which torch's
own layers record a call instead of computing.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import TreeSpec, tree_flatten

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_IDLE_IN_EVALUATION = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class Unsupported(Exception):
    """The rewritten program cannot stand in for the model, for the reason given."""


def _recorded(operation: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    def method(self: fx.Proxy, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operation, (self, other), {})

    return method


class _Proxy(fx.Proxy):
    # fx reads `a += b` as `a = a + b`, which would hide the write from other names for `a`.
    __iadd__ = _recorded(operator.iadd)
    __isub__ = _recorded(operator.isub)
    __imul__ = _recorded(operator.imul)
    __itruediv__ = _recorded(operator.itruediv)
    __ipow__ = _recorded(operator.ipow)


def _modes() -> tuple[Any, ...]:
    states = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")]
    return torch.is_grad_enabled(), *states


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self._modes = _modes()
        self.shadows: list[tuple[nn.Module, dict[str, Any]]] = []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if _modes() != self._modes:  # A graph has no place for a `with` block.
            raise Unsupported("it switches autocast or gradients")
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        return a if isinstance(a, Tensor) else super().create_arg(a)

    def shadow(self, module: nn.Module) -> nn.Module:
        """A module with the same weights and code, whose built-in layers only record calls."""
        twin = object.__new__(type(module))
        state = vars(twin)
        state.update(vars(module))
        if type(module).__module__.startswith("torch.nn.") and not isinstance(module, _CONTAINERS):
            if "forward" not in state:
                state["forward"] = partial(self._call, module)
        else:
            state["_modules"] = {
                name: None if child is None else self.shadow(child)
                for name, child in module._modules.items()
            }
            self.shadows.append((twin, dict(state)))
        return twin

    def _call(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        kind = type(layer)
        if kind is nn.Identity or (kind in _IDLE_IN_EVALUATION and not layer.training):
            return layer(*args, **kwargs)
        return self.create_proxy("call_function", layer, args, kwargs, name="layer")


def trace(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[fx.Graph, TreeSpec]:
    """The graph of `model(*args, **kwargs)`, and how its flat outputs nest.

    Tensor arguments become placeholders, in order; other arguments are fixed. A built-in layer
    appears as a `call_function` node whose target is the layer.
    """
    tracer = _Tracer()

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        node = tracer.graph.placeholder("x")
        node.meta["channels"] = value.shape[1] if value.dim() == 4 else None
        return tracer.proxy(node)

    random_state = torch.get_rng_state()
    try:
        result = tracer.shadow(model)(
            *map(stand_in, args), **{name: stand_in(value) for name, value in kwargs.items()}
        )
    except Exception as error:  # Any code may run here, and it may fail in any way on a proxy.
        raise Unsupported(f"its forward pass cannot be traced ({error})") from error
    if not torch.equal(random_state, torch.get_rng_state()):
        raise Unsupported("its forward pass draws random numbers")
    for twin, before in tracer.shadows:
        if any(before.get(name) is not value for name, value in vars(twin).items()):
            raise Unsupported(f"{type(twin).__name__} sets an attribute in its forward pass")
    outputs, nesting = tree_flatten(result)
    if not all(output is None or isinstance(output, fx.Proxy) for output in outputs):
        raise Unsupported("it returns something other than tensors computed from its input")
    tracer.graph.output(tracer.create_arg(tuple(outputs)))
    return tracer.graph, nesting
