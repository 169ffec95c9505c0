"""Running a network with zeros appended to its channels, up to what tensor cores want.

Every feature map becomes the true one followed by zero channels. That holds through
convolutions and batch norms whose tensors are padded with zeros, and through ReLU,
pooling, sums and shortcuts that append zeros; a linear layer reads only the true
values. Parameters keep their true shapes. It costs launches, so it is done only inside
a recording.
"""

from typing import Any

import torch
from torch import Tensor, nn

from archdsl.runtime.kernels.replay import _replayed
from archdsl.runtime.kernels.replay_record import _CannotReplay
from archdsl.runtime.kernels.replay_watch import _stand_in

_ALIGNMENT = 8


def _corner(tensor: Tensor, shape: Any) -> Tensor:
    return tensor[tuple(map(slice, shape))]


class _Widen(torch.autograd.Function):
    """Copies tensors into the corners of larger, zeroed ones, in as few launches as can
    be."""

    @staticmethod
    def forward(
        ctx: Any, widen: Any, dtype: torch.dtype | None, *tensors: Tensor
    ) -> Any:
        wide = []
        for tensor in tensors:
            shape = *map(widen, tensor.shape[:2]), *tensor.shape[2:]
            layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
            kind = (
                tensor.dtype
                if dtype is None or tensor.dtype == torch.float64
                else dtype
            )
            wide.append(
                torch.empty(
                    shape, dtype=kind, device=tensor.device, memory_format=layout
                )
            )
        ctx.forms = [(tensor.shape, tensor.dtype) for tensor in tensors]
        torch._foreach_zero_(wide)
        torch._foreach_copy_(
            list(map(_corner, wide, (t.shape for t in tensors))), tensors
        )
        ctx.set_materialize_grads(False)
        pairs = zip(wide, tensors, strict=True)
        ctx.mark_non_differentiable(
            *(w for w, tensor in pairs if not tensor.requires_grad)
        )
        return tuple(wide)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        layout = torch.contiguous_format
        narrow = [
            None
            if grad is None
            else _corner(grad, shape).to(dtype, memory_format=layout)
            for grad, (shape, dtype) in zip(grads, ctx.forms, strict=True)
        ]
        return None, None, *narrow


def _keeps_zeros(layer: nn.Module) -> bool:
    """Whether a layer of torch's gives the true channels, then zeros, when handed the
    same."""
    if isinstance(layer, nn.Conv2d):
        return layer.groups == 1
    if isinstance(layer, nn.BatchNorm2d):
        return layer.weight is not None and layer.eps > 0
    if isinstance(layer, nn.Flatten):
        return layer.start_dim == 1
    if isinstance(layer, nn.Dropout):  # A wider mask would be drawn differently.
        return not (layer.training and layer.p)
    pools = nn.AdaptiveAvgPool2d, nn.AvgPool2d, nn.MaxPool2d
    return isinstance(layer, (nn.Identity, nn.Linear, nn.ReLU, nn.Sequential, *pools))


def _aligned(forward: Any) -> Any:
    """`forward` on padded channels. It raises if a layer has been swapped for an unfit
    one."""

    def padded(root: nn.Module, x: Tensor) -> Any:
        layers: list[Any] = list(root.modules())
        if not all(
            _keeps_zeros(m)
            for m in layers
            if type(m).__module__.startswith("torch.nn.")
        ):
            raise _CannotReplay("a layer would mix the padding with the true channels")
        convs = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
        norms = [layer for layer in layers if isinstance(layer, nn.BatchNorm2d)]
        vectors = [t for m in norms for t in m.parameters()] + [m.bias for m in convs]
        statistics = [t for m in norms for t in (m.running_mean, m.running_var)]
        cast = (
            torch.get_autocast_dtype("cuda")
            if torch.is_autocast_enabled("cuda")
            else None
        )

        def widen(channels: int) -> int:
            return (
                channels
                if channels == x.shape[1]
                else channels + -channels % _ALIGNMENT
            )

        tensors = {id(t): t for t in (*root.parameters(), *root.buffers())}
        for dtype, group in (
            (cast, [m.weight for m in convs]),
            (None, vectors),
            (None, statistics),
        ):
            if group := [tensor for tensor in group if tensor is not None]:
                tensors.update(
                    zip(map(id, group), _Widen.apply(widen, dtype, *group), strict=True)
                )

        twin, exact = _stand_in(root, tensors), []

        def narrowing(weight: Tensor, bias: Tensor | None) -> Any:
            def linear(features: Tensor) -> Tensor:
                if features.dim() != 2:
                    raise _CannotReplay("a linear layer is applied to a map")
                exact.append(
                    nn.functional.linear(features[:, : weight.shape[1]], weight, bias)
                )
                return exact[-1]

            return linear

        for layer in twin.modules():
            if isinstance(layer, nn.Linear):
                vars(layer)["forward"] = narrowing(layer.weight, layer.bias)
        result = forward(twin, x)
        if not set(map(id, result if type(result) is tuple else [result])) <= set(
            map(id, exact)
        ):
            raise _CannotReplay("an output would show the padding")
        if moved := [t for m in norms if m.training for t in m.buffers() if t.dim()]:
            torch._foreach_copy_(
                moved, [_corner(tensors[id(t)], t.shape) for t in moved]
            )
        return result

    return padded


def _replayed_aligned(network: Any) -> Any:
    """As `_replayed`, where the file's own code only adds, pools, rectifies and appends
    zeros."""
    return _replayed(network, _aligned)
