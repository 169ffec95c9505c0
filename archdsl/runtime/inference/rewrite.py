"""Folds and fuses a recognised graph. Every rewrite is exact but for rounding, at any size."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from archdsl.runtime.inference import ops
from archdsl.runtime.inference.activations import RELU
from archdsl.runtime.inference.convolution import Kernels, Target
from archdsl.runtime.inference.recognise import become, channels, is_fresh

Kind = TypeVar("Kind", bound=ops.Op)

# A batch norm that scales by less than this gives a constant, and dividing by it could overflow.
_NO_SCALE = 1e-25


def rewrite(graph: fx.Graph, target: Target) -> None:
    _fold_norms_backward(graph)
    _fold_norms_forward(graph, through_relu=target.dtype is not torch.float16)
    _pool_first(graph)
    _align_channels(graph, target.alignment)
    _fuse_residuals(graph)
    _fuse_activations(graph)
    _share_concatenations(graph)
    _reuse_memory(graph)
    for _, conv in _each(graph, ops.Conv):
        conv.kernels = Kernels(conv, target)


def _each(graph: fx.Graph, kind: type[Kind]) -> Iterator[tuple[fx.Node, Kind]]:
    for node in list(graph.nodes):
        if isinstance(node.target, kind):
            yield node, node.target


def _inputs(node: fx.Node) -> list[fx.Node]:
    return [argument for argument in node.args if isinstance(argument, fx.Node)]


def _private_source(node: fx.Node) -> Any:
    """The operation that feeds `node`, if it feeds nothing else."""
    source = _inputs(node)[0]
    return source.target if len(source.users) == 1 else None


def _bypass(node: fx.Node) -> None:
    node.replace_all_uses_with(_inputs(node)[0])
    node.graph.erase_node(node)


def _insert(before: fx.Node, op: Any, args: tuple[fx.Node, ...], width: int | None) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", op, args, name="step")
    node.meta["channels"] = width
    return node


def _fold_norms_backward(graph: fx.Graph) -> None:
    """conv -> bn becomes one convolution."""
    for node, norm in _each(graph, ops.Affine):
        conv = _private_source(node)
        if isinstance(conv, ops.Conv) and len(conv.weight) == len(norm.first):
            conv.weight = conv.weight * norm.first[:, None, None, None]
            conv.bias = norm.second if conv.bias is None else conv.bias * norm.first + norm.second
            _bypass(node)


def _fold_norms_forward(graph: fx.Graph, through_relu: bool) -> None:
    """bn -> conv becomes a convolution, and bn -> relu -> conv a clamp and a convolution.

    relu(a x + b) is a clamp(x) + b, with x held on one side of -b / a. Neither fold holds for a
    convolution that pads, whose border would see b in place of zero.
    """
    for node, conv in _each(graph, ops.Conv):
        if any(conv.padding) or conv.groups != 1:
            continue
        last = source = _inputs(node)[0]
        step = _private_source(node)
        if through_relu and isinstance(step, ops.Activate) and step.activation is RELU:
            source, step = _inputs(last)[0], _private_source(last)
        if not isinstance(step, ops.Affine) or len(step.first) != conv.weight.shape[1]:
            continue
        scale, shift = step.first, step.second
        if source is not last:
            flat = scale.abs() < _NO_SCALE
            scale, shift = scale.masked_fill(flat, 0), torch.where(flat, shift.relu(), shift)
            knee = (-shift / scale).masked_fill(flat, 0)
            low, high = (
                knee.masked_fill(scale < 0, -torch.inf),
                knee.masked_fill(scale > 0, torch.inf),
            )
            source.target = ops.Clamp(low, high)
        _bypass(last)
        carried = conv.weight.flatten(2).mul(shift[:, None]).sum((1, 2))
        conv.bias = carried if conv.bias is None else conv.bias + carried
        conv.weight = conv.weight * scale[:, None, None]


def _pool_first(graph: fx.Graph) -> None:
    """A 1x1 convolution and an average commute, and pooling first leaves it fewer pixels."""
    for node, pool in _each(graph, ops.Resample):
        conv, source = _private_source(node), _inputs(node)[0]
        if pool.averages and isinstance(conv, ops.Conv) and conv.is_pointwise:
            source.target, node.target = node.target, source.target
            source.meta["channels"] = conv.weight.shape[1]


def _align_channels(graph: fx.Graph, multiple: int) -> None:
    """Appends channels of zeros, up to a multiple, where only convolutions make and read them."""

    def aligned(width: int | None) -> int:
        assert width is not None
        return -(-width // multiple) * multiple

    def extended(tensor: Tensor, *sizes: int) -> Tensor:
        if tensor.shape[: len(sizes)] == sizes:
            return tensor
        extra = [size - now for size, now in zip(sizes, tensor.shape, strict=False)]
        extra += [0] * (tensor.dim() - len(sizes))
        return F.pad(tensor, [side for after in reversed(extra) for side in (0, after)])

    members = _alignable(graph)
    was = {node: channels(node) for node in members}
    for node in members:
        node.meta["channels"] = aligned(was[node])
    for node in list(graph.nodes):
        op, width = node.target, channels(node) or 0
        if isinstance(op, ops.Conv):
            source = _inputs(node)[0]
            taken = aligned(was[source]) if source in members else op.weight.shape[1]
            op.weight = extended(op.weight, width, taken)
            op.bias = None if op.bias is None else extended(op.bias, width)
        elif node not in members:
            continue
        elif isinstance(op, ops.PerChannel):
            op.first, op.second = extended(op.first, width), extended(op.second, width)
        elif isinstance(op, ops.PadChannels):
            op.after = width - aligned(channels(_inputs(node)[0]))
            if not op.after:
                _bypass(node)
        elif isinstance(op, ops.Resample) and op.to_point and (true_width := was[node]) != width:
            users = list(node.users)
            trimmed = _insert(node.next, ops.FirstChannels(true_width or 0), (node,), true_width)
            for user in users:
                user.replace_input_with(node, trimmed)


def _alignable(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose results may carry extra channels of zeros.

    Operations that pass such channels along tie their inputs and result into one region, which
    is aligned as a whole or not at all. It ends at convolutions and at global pooling.
    """

    def ends_region(node: fx.Node) -> bool:
        return isinstance(node.target, ops.Resample) and node.target.to_point

    def passes_zeros(node: fx.Node) -> bool:
        match node.target:
            case ops.Activate(activation):
                return activation.keeps_zero
            case ops.PadChannels(before):
                return before == 0
            case ops.PerChannel(first):
                return len(first) == channels(node.args[0])
        return isinstance(node.target, ops.Add | ops.Multiply | ops.Resample)

    def is_full_conv(node: fx.Node) -> bool:
        return isinstance(node.target, ops.Conv) and node.target.groups == 1

    def reads_zeros(user: fx.Node, node: fx.Node) -> bool:
        if isinstance(user.target, ops.Conv):
            return is_full_conv(user) and user.target.weight.shape[1] == channels(node)
        return passes_zeros(user)

    members: set[fx.Node] = set()
    barred: list[fx.Node] = []
    for node in graph.nodes:
        made = is_full_conv(node) or (
            passes_zeros(node) and not any(map(ends_region, node.all_input_nodes))
        )
        read = ends_region(node) or all(reads_zeros(user, node) for user in node.users)
        if made and read and channels(node):
            members.add(node)
        else:
            barred.append(node)
    while barred:
        node = barred.pop()
        tied = [user for user in node.users if passes_zeros(user)]
        if passes_zeros(node):
            tied += [source for source in node.all_input_nodes if not ends_region(source)]
        barred += [other for other in tied if other in members]
        members.difference_update(tied)
    return members


def _fuse_residuals(graph: fx.Graph) -> None:
    """conv + shortcut becomes one step, and a zero-padded shortcut is added to a channel slice."""
    for node, _ in _each(graph, ops.Add):
        a, b = _inputs(node)
        for body, shortcut in ((a, b), (b, a)):
            conv = body.target
            if not isinstance(conv, ops.Conv) or len(body.users) > 1 or len(body.args) > 1:
                continue
            if a is b:
                continue
            become(node, conv, body.args[0], shortcut)
            graph.erase_node(body)
            if isinstance(shortcut.target, ops.PadChannels) and len(shortcut.users) == 1:
                conv.residual_start = shortcut.target.before
                _bypass(shortcut)
            break


def _fuse_activations(graph: fx.Graph) -> None:
    for node, step in _each(graph, ops.Activate):
        conv = _private_source(node)
        if isinstance(conv, ops.Conv) and conv.activation is None:
            conv.activation = step.activation
            _bypass(node)


def _share_concatenations(graph: fx.Graph) -> None:
    """Concatenations that each extend the one before become views of a single buffer."""
    chains: list[list[tuple[fx.Node, list[fx.Node]]]] = []
    open_ends: dict[tuple[fx.Node, ...], int] = {}
    for node, _ in _each(graph, ops.Concat):
        parts = _inputs(node)
        if len(parts) == 1:
            _bypass(node)
            continue
        # The one before is named either by its result or by its parts.
        known = next((n for n in (1, len(parts) - 1) if tuple(parts[:n]) in open_ends), 0)
        if known:
            index = open_ends[tuple(parts[:known])]
            last = chains[index][-1][0]
            open_ends.pop((last,), None)
            open_ends.pop(tuple(_inputs(last)), None)
        else:
            index = len(chains)
            chains.append([])
        chains[index].append((node, parts[known:]))
        open_ends[(node,)] = open_ends[tuple(parts)] = index
    for chain in chains:
        if len(chain) == 1:
            continue
        (first, parts), total = chain[0], channels(chain[-1][0]) or 0
        room = _insert(first, ops.Reserve(total), tuple(parts[:2]), total)
        start = 0
        for node, parts in chain:
            become(node, ops.Append(start), room, *parts)
            start = channels(node) or 0


def _reuse_memory(graph: fx.Graph) -> None:
    """Lets a step overwrite an input that nothing else can still see."""

    def is_spent(value: fx.Node, node: fx.Node) -> bool:
        others = [user for user in value.users if user is not node]
        return is_fresh(value) and all(user < node and is_fresh(user) for user in others)

    for node in graph.nodes:
        if isinstance(node.target, ops.Activate):
            node.target.overwrites = is_spent(node.args[0], node)
        elif isinstance(node.target, ops.Conv) and len(node.args) == 2:
            x, residual = node.args
            node.target.overwrites_residual = x is not residual and is_spent(residual, node)
