"""Fills a model from a running module, and keeps the result only if the two then agree."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from archdsl.capture import leaves, substituted
from archdsl.diagnostics import ArchError
from archdsl.runtime.weights.by_graph import match_graphs
from archdsl.runtime.weights.comparison import Comparison
from archdsl.runtime.weights.extras import without_extras
from archdsl.runtime.weights.filling import fill
from archdsl.runtime.weights.flow import Flow, run
from archdsl.runtime.weights.layers import Layer, Misfit, Pairs, other_channels
from archdsl.runtime.weights.matching import check_rest


def fill_from_module(
    model: nn.Module,
    source: nn.Module,
    example: object,
    ours: list[Layer],
    theirs: list[Layer],
    given: Pairs,
    by_state_dict: Callable[[], Pairs],
    backbone: bool,
) -> tuple[Pairs, float | None]:
    """The pairs that were filled, and how far the outputs differ.

    The graph decides. Where it cannot, as when a layer does not run, the state dict does.
    """
    arguments = _arguments(example)
    if _is_resized(ours, theirs):  # The source computes something else, if it runs at all.
        fill(model, pairs := by_state_dict())
        return pairs, None
    arguments = _with_varied_ids(arguments, model)
    our_inputs, our_flow = _run_somehow(model, arguments, ours, "model")
    try:
        their_inputs = _with_channels_of(arguments, ours, theirs)
        _, their_flow = _run_somehow(source, their_inputs, theirs, "source")
    except ArchError:
        by_state_dict()  # Weights that do not fit, such as positions, are the likelier cause.
        raise
    # A layer that `keys` put together is in the graph under the tensor that leads it.
    owners = {id(e.tensor): layer for layer in reversed(theirs) for e in layer.entries.values()}

    def in_graph(pairs: Pairs) -> Pairs:
        found = {layer: owners.get(id(other.main.tensor), other) for layer, other in pairs.items()}
        return {layer: other for layer, other in found.items() if other in their_flow.uses}

    def by_graph() -> Pairs:
        pairs = match_graphs(our_flow, their_flow, in_graph(given)) | given
        _check_rest(ours, their_flow, list(in_graph(pairs).values()), backbone)
        return pairs

    errors: list[ArchError] = []
    tried: list[Pairs] = []
    reached = our_flow.uses.keys() - our_flow.after([layer for layer in ours if layer.fresh])
    whole = all(layer.fresh or layer in reached or layer in given for layer in ours)
    for way in [by_graph, by_state_dict] if whole and their_flow.uses else [by_state_dict]:
        try:
            if (pairs := way()) in tried:
                break
            tried.append(pairs)
            with _undone_on_failure(model):
                fill(model, pairs)
                filled = run(model, our_inputs, ours, "model")
                comparison = Comparison(
                    filled, their_flow, in_graph(pairs), _coarsest(model, source)
                )
                return pairs, comparison.check(backbone)
        except ArchError as error:
            errors.append(error)
    raise errors[0]


def _is_resized(ours: list[Layer], theirs: list[Layer]) -> bool:
    sizes = {layer.size for layer in theirs}
    resizing = (x for x in ours if x.adapter and not x.adapter.keeps_outputs)
    return any(x.size not in sizes and any(map(x.adapts, theirs)) for x in resizing)


def _run_somehow(
    module: nn.Module, arguments: Sequence[Any], layers: list[Layer], whose: str
) -> tuple[Sequence[Any], Flow]:
    """A number for each sample, such as a diffusion step, may have to be a row or a column."""
    inputs = _for_module(module, arguments)

    def other_way(x: Tensor) -> Tensor:
        return x[:, None].float() if x.dim() == 1 else x[:, 0] if x.shape[1:] == (1,) else x

    try:
        return inputs, run(module, inputs, layers, whose)
    except ArchError as error:
        if all(other_way(x) is x for x in leaves(inputs, Tensor)):
            raise
        inputs = _for_module(module, substituted(tuple(arguments), Tensor, other_way))
        try:
            return inputs, run(module, inputs, layers, whose)
        except ArchError:
            raise error from error.__cause__


def _with_varied_ids(arguments: Sequence[Any], model: nn.Module) -> Sequence[Any]:
    """With one id throughout, all values are alike, and attention gives them whatever it scores."""
    words = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    x = arguments[0]
    if not (words and isinstance(x, Tensor) and x.dim() > 1 and x.numel()):
        return arguments
    if x.is_floating_point() or not (x.is_meta or x.min() == x.max()):
        return arguments
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(min(words), x.shape, generator=generator), *arguments[1:])


def _check_rest(ours: list[Layer], theirs: Flow, used: list[Layer], backbone: bool) -> None:
    ran = without_extras(list(theirs.uses), ours)
    check_rest(used, ran, backbone=True, own_names=False)
    rest = [layer for layer in ran if layer not in used]
    if not backbone and len(rest) > sum(bool(layer.fresh) for layer in ours):
        raise Misfit.left_over(rest[0])


def _arguments(example: object) -> Sequence[Any]:
    """A tensor of one value, such as zeros, would hide most differences, so noise stands in."""
    arguments = example if isinstance(example, tuple | list) else (example,)
    if not any(True for _ in leaves(arguments, Tensor)):
        raise ArchError(
            f"the example must be a tensor or a tuple of them, but is a {type(example).__name__}"
        )
    generator = torch.Generator().manual_seed(0)

    def telling(x: Tensor) -> Tensor:
        if (
            x.is_floating_point()
            and x.dim() > 1
            and x.numel()
            and (x.is_meta or x.min() == x.max())
        ):
            return torch.randn(x.shape, generator=generator)
        return x

    return tuple(substituted(arguments, Tensor, telling))


def _for_module(module: nn.Module, arguments: Sequence[Any]) -> Sequence[Any]:
    """Copies, on its device and of its type."""
    weight = next(module.parameters(), torch.empty(0))
    if weight.is_meta:
        raise ArchError("a module on the meta device has no values, so it cannot be compared")

    def moved(x: Tensor) -> Tensor:
        real = x.is_floating_point() and weight.is_floating_point()
        return x.detach().to(weight.device, weight.dtype if real else x.dtype, copy=True)

    return tuple(substituted(tuple(arguments), Tensor, moved))


def _with_channels_of(
    arguments: Sequence[Any], ours: list[Layer], theirs: list[Layer]
) -> Sequence[Any]:
    """The image on which the source gives what the model with its fitted first layer does."""
    first = next((x for x in ours if not x.is_bare and x.main.tensor.dim() > 2), None)
    their_first = next((x for x in theirs if not x.is_bare and x.main.tensor.dim() > 2), None)
    x = arguments[0]
    if not (first and their_first and isinstance(x, Tensor)):
        return arguments
    a, b = first.main.tensor, their_first.main.tensor
    if not other_channels(a, b) or x.shape[1:2] != a.shape[1:2]:
        return arguments
    has, had = a.shape[1], b.shape[1]
    channels = [x[:, i % has :: had if has > had else has].float().mean(1) for i in range(had)]
    return (torch.stack(channels, 1), *arguments[1:])


def _coarsest(*modules: nn.Module) -> torch.dtype:
    """A GPU's float32 convolutions round as float16 does."""
    weights = [x for module in modules for x in module.parameters() if x.is_floating_point()]
    types = {x.dtype for x in weights} | {torch.float16 for x in weights if x.is_cuda}
    return max(types, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


@contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    before = copy.deepcopy(model.state_dict())
    try:
        yield
    except BaseException:
        model.load_state_dict(before)
        raise
