"""What a tuned forward calls: `fuse(x, a, b, c)` is `c(b(a(x)))`, computed faster.

Steps are fused only when they are stock modules that nothing watches. Any other step is
called as it stands, and only a tensor made here is ever changed in place.
"""

from typing import Any

import torch
from torch import Tensor, nn

from archdsl.runtime.kernels.functions import _AddInto, _NormAdd, _RunUnit, _Unit
from archdsl.runtime.kernels.guards import (
    _computes_in_type_of,
    _is_cpu_float,
    _is_eager,
    _is_small_inference,
    _is_stock,
)
from archdsl.runtime.kernels.layers import PaddedShortcut
from archdsl.runtime.kernels.memory import _channels_last, _workspace
from archdsl.runtime.kernels.methods import (
    _AveragePool,
    _convolution_method,
    _Direct,
    _MaxPool,
    _Method,
)
from archdsl.runtime.kernels.normalization import _is_training_norm, _per_channel
from archdsl.runtime.kernels.rebuild import _forget_input, _saves_as_usual


def _is_relu(step: object) -> bool:
    return step is nn.functional.relu or _is_stock(step, nn.ReLU)


def _is_convolution(conv: Any, x: Tensor) -> bool:
    """Whether `conv` is an ordinary convolution that takes `x` as it is."""
    return (
        _is_stock(conv, nn.Conv2d)
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
        and _computes_in_type_of(x, conv.weight)
        and conv.weight.shape[1] * conv.groups == x.shape[1]
        and (conv.bias is None or _computes_in_type_of(x, conv.bias))
    )


def _recomputes(x: Tensor) -> bool:
    """Whether to compute a batch norm and its ReLU again in backward, instead of
    saving them."""
    return _is_cpu_float(x) or torch.is_grad_enabled()


def _operator(layer: Any, x: Tensor) -> tuple[type[_Method], Any] | None:
    """The method and the settings for a convolution or a pooling that can be fused."""
    if _is_convolution(layer, x):
        geometry = layer.stride, layer.padding, layer.dilation
        return _convolution_method(layer, x), (*geometry, False, (0, 0), layer.groups)
    if _is_stock(layer, nn.MaxPool2d) and not layer.return_indices:
        window = layer.kernel_size, layer.stride, layer.padding
        return _MaxPool, (*window, layer.dilation, layer.ceil_mode)
    if _is_stock(layer, nn.AvgPool2d):
        window = layer.kernel_size, layer.stride, layer.padding
        divisor = layer.count_include_pad, layer.divisor_override
        return _AveragePool, (*window, layer.ceil_mode, *divisor)
    return None


def _apply_unit(
    function: Any, maps: tuple[Tensor, ...], bn: Any, layer: Any, unit: _Unit
) -> Any:
    """Calls an autograd function on `maps` and the parameters of a unit's modules."""
    weight = getattr(layer, "weight", None)
    if maps[0].is_cpu:
        _workspace(keeper=layer)
    if weight is not None and not _is_cpu_float(maps[0]):
        weight = weight.to(maps[0].dtype, memory_format=torch.channels_last)
    affine = (None, None) if bn is None else (bn.weight, bn.bias)
    return function.apply(*maps, weight, *affine, bn, unit)


def _add_bias(out: Tensor, layer: Any) -> Tensor:
    bias = getattr(layer, "bias", None)
    return out if bias is None else out.add_(_per_channel(bias))


def _pools_first(conv: Any, pool: Any, x: Tensor) -> bool:
    """Whether `conv` is pointwise and `pool` a mean, so that the pooling can come
    first."""
    return (
        _is_stock(pool, nn.AvgPool2d)
        and _is_convolution(conv, x)
        and conv.weight.shape[2:] == conv.stride == (1, 1)
        and conv.padding == (0, 0)
        and (conv.bias is None or (pool.padding == 0 and pool.divisor_override is None))
    )


def _call(step: Any, x: Tensor) -> Any:
    """Calls a step that is not fused. Hooks and code from elsewhere get the usual
    layout."""
    origin = str(getattr(step, "__module__", ""))
    is_ours = origin == _Unit.__module__
    if isinstance(step, nn.Module) and not _is_stock(step, type(step)):
        if not (is_ours and step._forward_hooks):
            return step(x.contiguous())
        with step.register_forward_hook(_hand_over, prepend=True):
            return step(x.contiguous())
    if is_ours:
        is_sequence = getattr(type(step), "forward", None) is FusedSequential.forward
        return step._run_layers(x) if is_sequence else step(x)
    is_layer = origin.startswith("torch.") and not getattr(step, "_modules", None)
    # Dropout draws its random numbers in the order of memory.
    drops = isinstance(step, nn.Dropout) and step.training
    return step(x if is_layer and not drops else x.contiguous())


def _hand_over(module: nn.Module, inputs: Any, out: Tensor) -> Tensor:
    return contiguous(out)


def _advance(x: Tensor, steps: list[Any], owned: bool) -> tuple[Tensor, bool]:
    """Removes and runs the first steps. Returns the result, and whether it may be
    overwritten."""
    if len(steps) > 1 and _pools_first(steps[0], steps[1], x):
        steps[:2] = steps[1], steps[0]
    step = steps.pop(0)
    if _is_relu(step):
        return x.relu_() if owned else step(x), False
    if _is_training_norm(step, x):
        x = _channels_last(x)
        relu = bool(steps) and _is_relu(steps[0])
        if len(steps) > relu + 1 and _pools_first(steps[relu], steps[relu + 1], x):
            steps[relu : relu + 2] = steps[relu + 1], steps[relu]
        operator = (
            _operator(steps[relu], x) if len(steps) > relu and _recomputes(x) else None
        )
        if operator is not None:
            layer = steps[relu]
            del steps[: relu + 1]
            out = _apply_unit(_RunUnit, (x,), step, layer, _Unit(step, relu, *operator))
            if x.is_cpu:
                _forget_input(out, x)
            return _add_bias(out, layer), True
        # Alone and on whole vectors of channels, torch's own batch norm is quicker.
        if _is_cpu_float(x) and (relu or x.shape[1] % 8):
            del steps[:relu]
            return _norm_add(x, None, step, 0, relu), not relu
    elif _is_stock(step, nn.Conv2d):
        x = _channels_last(x)
        operator = _operator(step, x) if _is_cpu_float(x) else None
        if operator is not None and (
            operator[0] is not _Direct or (torch.is_grad_enabled() and step.groups == 1)
        ):
            out = _apply_unit(_RunUnit, (x,), None, step, _Unit(None, False, *operator))
            return _add_bias(out, step), True
    fresh = _is_stock(step, nn.Conv2d) or _is_stock(step, nn.BatchNorm2d)
    return _call(step, x), fresh


def _norm_add(
    x: Tensor, skip: Tensor | None, bn: Any, start: int, relu: bool
) -> Tensor:
    _workspace(keeper=bn)
    inputs = _channels_last(x), bn.weight, bn.bias, skip
    droppable = skip is not None and not relu and _saves_as_usual()
    out: Tensor = _NormAdd.apply(*inputs, bn, start, relu, droppable)
    return out


def _run(x: Tensor, steps: list[Any]) -> tuple[Tensor, bool]:
    owned = False
    while steps:
        x, owned = (
            _advance(x, steps, owned) if _is_eager(x) else (steps.pop(0)(x), False)
        )
    return x, owned


def fuse(x: Tensor, *steps: Any) -> Tensor:
    """Applies `steps` to `x` one after another."""
    if _is_small_inference(x):
        for step in steps:
            x = step(x)
        return x
    return _run(x, list(steps))[0]


def _summand(shortcut: Any, skip: Tensor, out: Tensor) -> tuple[Tensor, int | None]:
    """What the shortcut gives, without any zeros, and from which channel of `out` it
    can be added in place, if it can."""
    if not (_is_eager(skip) and _is_eager(out)):
        return skip if shortcut is None else shortcut(skip), None
    if _is_stock(shortcut, PaddedShortcut):
        shrunk = shortcut.shrink(skip)
        if _fits(shrunk, out) and shortcut.before + shrunk.shape[1] <= out.shape[1]:
            return shrunk, shortcut.before
    if shortcut is not None and not _is_stock(shortcut, nn.Identity):
        skip = _call(shortcut, skip)
    return skip, 0 if _fits(skip, out) and skip.shape == out.shape else None


def _fits(x: Tensor, other: Tensor) -> bool:
    """Whether `x` is like the map `other`, but for its number of channels."""
    return (
        type(x) is Tensor
        and (x.dtype, x.device) == (other.dtype, other.device)
        and (x.shape[:1], x.shape[2:]) == (other.shape[:1], other.shape[2:])
    )


def fuse_add(
    x: Tensor, *steps: Any, skip: Tensor, shortcut: Any = None, relu: bool = False
) -> Tensor:
    """`fuse(x, *steps) + shortcut(skip)`, then a ReLU if asked."""
    if _is_small_inference(x):
        x = fuse(x, *steps) + (skip if shortcut is None else shortcut(skip))
        return x.relu_() if relu else x
    bn, owned = None, False
    if _is_eager(x) and _is_cpu_float(x) and isinstance(steps[-1], nn.BatchNorm2d):
        x, steps = fuse(x, *steps[:-1]), steps[-1:]
        if _is_eager(x) and _is_cpu_float(x) and _is_training_norm(steps[0], x):
            bn = steps[0]
    if bn is None:
        x, owned = _run(x, list(steps))
    skip, start = _summand(shortcut, skip, x)
    if bn is not None:
        if start is not None:
            return _norm_add(x, skip, bn, start, relu)
        x = bn(x)
    if start is not None and skip.shape != x.shape:
        x = _AddInto.apply(x if owned else x.clone(), skip, start)
    else:
        x = x.add_(skip) if start is not None and owned else x + skip
    if relu:
        return nn.functional.relu(x) if start is None else x.relu_()
    return x


def contiguous(x: Tensor) -> Tensor:
    """A result in the usual layout, whichever the layers worked in."""
    return x.contiguous() if _is_eager(x) else x


class FusedSequential(nn.Sequential):
    """A sequence of layers, in order or by name, that are fused where they can be."""

    def __init__(self, /, *layers: Any, **named: nn.Module) -> None:
        super().__init__(*layers)
        for name, layer in named.items():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        """What other code calls. Within the network, `_call` keeps the layout
        instead."""
        return contiguous(self._run_layers(x))

    def _run_layers(self, x: Tensor) -> Tensor:
        return fuse(x, *self)
