"""The activations that can run in place or inside a convolution, and how each is written."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Activation:
    function: Callable[[Tensor], Tensor]
    in_place: Callable[[Tensor], Tensor]
    onednn: tuple[str, list[float], str]
    """oneDNN's name, scalars and algorithm for it."""
    keeps_zero: bool = True


def _switchable(
    function: Callable[..., Tensor], name: str, *scalars: float, keeps_zero: bool = True
) -> Activation:
    return Activation(function, partial(function, inplace=True), (name, [*scalars], ""), keeps_zero)


RELU = Activation(torch.relu, torch.relu_, ("relu", [], ""))
_SIGMOID = Activation(torch.sigmoid, torch.sigmoid_, ("sigmoid", [], ""), keeps_zero=False)
_TANH = Activation(torch.tanh, torch.tanh_, ("tanh", [], ""))
_RELU6 = _switchable(F.relu6, "hardtanh", 0.0, 6.0)
_SILU = _switchable(F.silu, "swish")
_HARDSWISH = _switchable(F.hardswish, "hardswish")
_HARDSIGMOID = _switchable(F.hardsigmoid, "hardsigmoid", keeps_zero=False)

# By layer class, function or method name.
_FIXED: dict[Any, Activation] = {
    spelling: activation
    for activation, spellings in [
        (RELU, (nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_")),
        (_SIGMOID, (nn.Sigmoid, torch.sigmoid, "sigmoid", "sigmoid_")),
        (_TANH, (nn.Tanh, torch.tanh, "tanh", "tanh_")),
        (_RELU6, (nn.ReLU6, F.relu6)),
        (_SILU, (nn.SiLU, F.silu)),
        (_HARDSWISH, (nn.Hardswish, F.hardswish)),
        (_HARDSIGMOID, (nn.Hardsigmoid, F.hardsigmoid)),
    ]
    for spelling in spellings
}


def activation_of(kind: Any, options: dict[str, Any]) -> Activation | None:
    """The activation that a layer class, function or method name means with these options."""
    if kind in (nn.LeakyReLU, F.leaky_relu):
        slope = options["negative_slope"]
        return _switchable(partial(F.leaky_relu, negative_slope=slope), "leaky_relu", slope)
    if kind in (nn.GELU, F.gelu):
        form = options.get("approximate", "none")
        gelu = partial(F.gelu, approximate=form)
        return Activation(gelu, gelu, ("gelu", [], form))
    return _FIXED.get(kind)
