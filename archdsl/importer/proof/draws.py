"""Fixed stand-ins for dropout and stochastic depth, so that two modules can agree in training.

One seed would not do: the two may draw in another order, layout or manner.
"""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from archdsl.capture.tracer import name_of

_DROPOUT = re.compile(r"(feature_)?dropout(\dd)?_?")
_ATTENTION = inspect.signature(F.multi_head_attention_forward)


class FixedDraws(TorchFunctionMode):
    """Dropout bends each value by its rate. A draw for each sample drops the first and no other.

    `low_keeps` says whether the code keeps what draws a low uniform number, or a high one.
    """

    def __init__(self, low_keeps: bool = False) -> None:
        super().__init__()
        self._low_keeps = low_keeps
        self.drew_uniform = False

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if _DROPOUT.fullmatch(name):
            given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
            x, rate = given["input"], given["p"]
            if not (rate and given.get("train", given.get("training"))):
                return x
            y = _dropped(x, rate, whole_channels=name.rstrip("_") != "dropout")
            return x.copy_(y) if given.get("inplace") or name.endswith("_") else y
        if name == "randn_like":
            return torch.cos(3 * args[0])
        if name == "scaled_dot_product_attention":
            rate = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0)
            without = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            return func(*without, **{k: v for k, v in kwargs.items() if k != "dropout_p"}) * (
                1 + rate
            )
        if name == "multi_head_attention_forward":
            bound = _ATTENTION.bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            rate = given["dropout_p"] * given["training"]
            changes = {"dropout_p": 0.0, "out_proj_weight": given["out_proj_weight"] * (1 + rate)}
            return func(**given | changes)
        result = func(*args, **kwargs)
        if name in ("bernoulli", "bernoulli_", "rand", "rand_like", "uniform_"):
            if not result.dim() or result.numel() != len(result):
                return result
            is_uniform = not name.startswith("bernoulli")
            self.drew_uniform |= is_uniform
            kept, dropped = (1, 0) if not is_uniform else (1 - 2**-12, 2**-12)
            if is_uniform and self._low_keeps:
                kept, dropped = dropped, kept
            result.fill_(kept)[: int(len(result) > 1)] = dropped
        return result


def _dropped(x: Tensor, rate: float, whole_channels: bool) -> Tensor:
    """Attention's weights are only scaled, as that can also be done to a fused attention."""
    if x.min() >= 0 and bool(((x.sum(-1) - 1).abs() < 1e-3).all()):
        return x * (1 + rate)
    has_positions = x.dim() > 2 and x[0, 0].numel() > 1
    return x * (1 + rate * torch.cos(x + (whole_channels and has_positions)) / 2)
