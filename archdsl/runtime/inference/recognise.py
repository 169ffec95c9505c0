"""Replaces the nodes of a traced graph that it knows with operations from `ops`.

Afterwards no node writes to its input, so the rewrites may reason about values alone. A node's
`channels` is set where it is known to be a batch of feature maps. Other nodes run as they are.
"""

import operator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from archdsl.runtime.inference import ops
from archdsl.runtime.inference.activations import activation_of
from archdsl.runtime.inference.trace import Unsupported

_PURE_FORM: dict[Any, Any] = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
    operator.ipow: operator.pow,
    "add_": "add",
    "mul_": "mul",
}
_NEVER_A_VIEW = {
    *_PURE_FORM.values(),
    *(nn.Linear, nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm),
    *(nn.LayerNorm, nn.InstanceNorm2d, F.batch_norm, F.layer_norm, F.conv2d, F.linear, torch.cat),
}
_SEES_LAYOUT = {"as_strided", "stride", "is_contiguous", "storage_offset", "data_ptr"}
_POOL_OPTIONS = {
    F.max_pool2d: ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"),
    F.avg_pool2d: (
        *("kernel_size", "stride", "padding"),
        *("ceil_mode", "count_include_pad", "divisor_override"),
    ),
    F.adaptive_avg_pool2d: ("output_size",),
}
_POOL_LAYERS: dict[Any, Any] = {
    nn.MaxPool2d: F.max_pool2d,
    nn.AvgPool2d: F.avg_pool2d,
    nn.AdaptiveAvgPool2d: F.adaptive_avg_pool2d,
}

Recognised = tuple[ops.Op, tuple[Any, ...], int | None]


def channels(value: Any) -> int | None:
    return value.meta.get("channels") if isinstance(value, fx.Node) else None


def is_fresh(node: fx.Node) -> bool:
    """Whether the node's result shares no memory with any other value."""
    if isinstance(node.target, ops.Op):
        return node.target.fresh
    return node.op != "placeholder" and _kind(node) in _NEVER_A_VIEW


def become(node: fx.Node, target: Any, *args: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, {}


def recognise(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.op in ("placeholder", "output"):
            continue
        name = _name(node)
        if name in _SEES_LAYOUT:
            raise Unsupported(f"it depends on memory layout through {name}")
        if node.target in ("view", "view_as"):  # Feature maps are channels-last from here on.
            node.target = name.replace("view", "reshape")
        if _is_idle_dropout(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
            continue
        writes = _writes(node)
        if writes:
            _take_over_later_reads(node)
        if node.target in _PURE_FORM:
            node.target, writes = _PURE_FORM[node.target], False
        if found := _match(node):
            op, args, node.meta["channels"] = found
            become(node, op, *args)
        elif writes:
            _write_to_a_copy(node)


def _kind(node: fx.Node) -> Any:
    return type(node.target) if isinstance(node.target, nn.Module) else node.target


def _name(node: fx.Node) -> str:
    return str(getattr(_kind(node), "__name__", node.target))


def _options(node: fx.Node) -> dict[str, Any]:
    return vars(node.target) if isinstance(node.target, nn.Module) else dict(node.kwargs)


def _is_idle_dropout(node: fx.Node) -> bool:
    return node.target in (F.dropout, F.dropout2d) and node.kwargs["training"] is False


def _writes(node: fx.Node) -> bool:
    if "out" in node.kwargs:
        raise Unsupported(f"it calls {_name(node)} with out=")
    in_place_name = _name(node).endswith("_") and not _name(node).endswith("__")
    return in_place_name or node.target in _PURE_FORM or bool(_options(node).get("inplace"))


def _take_over_later_reads(node: fx.Node) -> None:
    """Makes what reads a tensor after `node` wrote to it read `node` instead."""
    written = node.args[0] if node.args else None
    if not isinstance(written, fx.Node) or not all(
        is_fresh(other) for other in (written, *written.users) if other < node
    ):
        raise Unsupported(f"{_name(node)} writes in place to a tensor that may be shared")
    written.replace_all_uses_with(node, lambda user: user > node)


def _write_to_a_copy(node: fx.Node) -> None:
    with node.graph.inserting_before(node):
        node.update_arg(0, node.graph.call_function(torch.clone, node.args[:1]))


def _match(node: fx.Node) -> Recognised | None:
    kind, args = _kind(node), node.args
    if kind in (torch.cat, torch.concat):
        return _concat(*args, **node.kwargs)
    if not args or not isinstance(args[0], fx.Node):
        return None
    if kind in (operator.add, torch.add, "add", operator.mul, torch.mul, "mul"):
        if len(args) == 2 and not node.kwargs and channels(args[0]) == (channels(args[1]) or 0):
            return (ops.Add() if _name(node) == "add" else ops.Multiply()), args, channels(args[0])
        return None
    if len(node.all_input_nodes) > 1:
        return None
    x, width = args[:1], channels(args[0])
    if isinstance(node.target, nn.Module) and (layer := _layer(node.target)):
        return layer[0], x, layer[1]
    if activation := activation_of(kind, _options(node)):
        return ops.Activate(activation), x, width
    if width is None:
        return None
    if kind is F.pad:
        pad = _channel_pad(*args[1:], **_options(node))
        return (pad, x, width + pad.before + pad.after) if pad else None
    resample = _subsample(args[1]) if kind is operator.getitem else _pool(node)
    return (resample, x, width) if resample else None


def _exact(tensor: Tensor) -> Tensor:
    """The tensor in a type wide enough to fold constants in."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _layer(layer: nn.Module) -> tuple[ops.Op, int] | None:
    if any(type(weight) is not nn.Parameter for weight in layer.parameters(recurse=False)):
        return None
    if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
        reach = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
        if layer.padding == "same" and any(side % 2 for side in reach):
            return None
        named = {"same": [side // 2 for side in reach], "valid": [0, 0]}
        padding = named[layer.padding] if isinstance(layer.padding, str) else [*layer.padding]
        bias = None if layer.bias is None else _exact(layer.bias)
        weight, stride, dilation = _exact(layer.weight), [*layer.stride], [*layer.dilation]
        return ops.Conv(weight, bias, stride, padding, dilation, layer.groups), len(weight)
    if type(layer) is nn.BatchNorm2d and not layer.training:
        if layer.running_mean is None or layer.running_var is None:
            return None
        scale = torch.rsqrt(_exact(layer.running_var) + layer.eps)
        if layer.weight is not None:
            scale = scale * layer.weight
        shift = -scale * layer.running_mean
        return ops.Affine(scale, shift if layer.bias is None else shift + layer.bias), len(scale)
    return None


def _concat(tensors: Any, dim: Any = 0, **other: Any) -> Recognised | None:
    widths = [channels(part) or 0 for part in tensors] if isinstance(tensors, list | tuple) else [0]
    if other or dim != 1 or not all(widths):
        return None
    return ops.Concat(), tuple(tensors), sum(widths)


def _channel_pad(pad: Any, mode: Any = "constant", value: Any = None) -> ops.PadChannels | None:
    if mode == "constant" and not value and len(pad) == 6 and not any(pad[:4]) and min(pad) >= 0:
        return ops.PadChannels(*pad[4:])
    return None


def _subsample(index: Any) -> ops.Resample | None:
    match index:
        case tuple((batch, channel, slice() as rows, slice() as columns)):
            if isinstance(batch, slice) and batch == channel == slice(None):
                shrink = (rows.step or 1) * (columns.step or 1)
                return ops.Resample(operator.itemgetter(index), shrink, fresh=False)
    return None


def _pool(node: fx.Node) -> ops.Resample | None:
    function = _POOL_LAYERS.get(_kind(node), node.target)
    if function not in _POOL_OPTIONS:
        return None
    names = _POOL_OPTIONS[function]
    given = dict(zip(names, node.args[1:], strict=False)) | _options(node)
    options: dict[str, Any] = {name: given[name] for name in names if name in given}
    if options.get("return_indices"):
        return None
    pool = ops.Resample(partial(function, **options))
    if function is F.adaptive_avg_pool2d:
        pool.to_point = options["output_size"] in (1, (1, 1), [1, 1])
        return pool
    stride = options.get("stride") or options["kernel_size"]
    pool.shrink = stride**2 if isinstance(stride, int) else stride[0] * stride[-1]
    pool.averages = (
        function is F.avg_pool2d
        and options.get("padding", 0) in (0, (0, 0))
        and options.get("divisor_override") is None
    )
    return pool
