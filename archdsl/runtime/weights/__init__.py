"""Loads another implementation's weights. The model gets all that was asked, or is unchanged."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from archdsl.diagnostics import ArchError, did_you_mean
from archdsl.runtime.weights.checkpoint import Checkpoint, read_tensors
from archdsl.runtime.weights.layers import COUNTER, Entry, Layer, group_layers, misfit
from archdsl.runtime.weights.modules import series
from archdsl.runtime.weights.order import Misfit, align, left_over

__all__ = ["Imported", "import_weights"]


@dataclass(frozen=True, repr=False)
class Imported:
    """What `import_weights` did."""

    loaded: dict[str, str]
    """The checkpoint's key for each of the model's keys that was filled."""
    fresh: tuple[str, ...]
    """The model's keys that were left as they were."""
    unused: tuple[str, ...]
    """The checkpoint's keys that were not read."""

    def __repr__(self) -> str:
        parts = [f"loaded {len(self.loaded)} tensors"]
        for words, keys in (("left as they were", self.fresh), ("unused", self.unused)):
            if keys:
                more = f" and {len(keys) - 6} more" * (len(keys) > 6)
                parts.append(f"{words}: {', '.join(keys[:6])}{more}")
        return "; ".join(parts)


def import_weights(
    model: nn.Module,
    checkpoint: Checkpoint,
    *,
    new_head: bool = False,
    backbone: bool = False,
    fresh: str | Iterable[str] = (),
) -> Imported:
    """Fills a compiled model from a state dict, a `.pth` file or a `.safetensors` file.

    The checkpoint may come from archdsl, torchvision, timm, pytorchcv or any model with the same
    layers. One that does not fit raises ArchError, which names the first tensor at fault.

    `new_head` leaves the classifier as it is, so the class counts may differ. `backbone` lets the
    checkpoint go on after the model's last layer. `fresh` names other submodules to leave as they
    are. Auxiliary classifiers that the model lacks are passed over. The result lists all of these.
    """
    if not isinstance(model, nn.Module):
        raise ArchError(
            f"weights go into a module, but this is a {type(model).__name__}",
            "make one with `to_torch()`",
        )
    state, tensors = model.state_dict(), read_tensors(checkpoint)
    ours, theirs = group_layers(state), group_layers(tensors)
    if not ours:
        raise ArchError("the model has no weights")
    kept = _named(ours, [fresh] if isinstance(fresh, str) else fresh)
    if new_head:
        kept |= _classifiers(ours)
    if len(theirs) > len(ours) and not any(map(_is_auxiliary, ours)):
        theirs = [layer for layer in theirs if not _is_auxiliary(layer)] or theirs
    try:
        sources = _sources(ours, theirs, kept, backbone)
    except Misfit as error:
        raise ArchError(error.diagnostics[0].message, _hint(error, ours)) from None

    filled = {
        entry.key: source.entries[role]
        for position, (layer, source) in enumerate(zip(ours, sources, strict=False))
        for role, entry in layer.entries.items()
        if position not in kept and role in source.entries
    }
    state.update({key: _converted(Entry(key, state[key]), given) for key, given in filled.items()})
    model.load_state_dict(state)
    read = {entry.key for entry in filled.values()}
    return Imported(
        {key: entry.key for key, entry in filled.items()},
        tuple(key for key in state if key not in filled and not key.endswith(COUNTER)),
        tuple(key for key in tensors if key not in read and not key.endswith(COUNTER)),
    )


def _named(ours: list[Layer], names: Iterable[str]) -> set[int]:
    """The positions of the layers in these submodules."""
    inside: dict[str, set[int]] = {}
    for position, layer in enumerate(ours):
        for length in range(1, len(layer.path) + 1):
            inside.setdefault(".".join(layer.path[:length]), set()).add(position)
    positions: set[int] = set()
    for name in names:
        if name not in inside:
            raise ArchError(f"the model has no weights under `{name}`", did_you_mean(name, inside))
        positions |= inside[name]
    return positions


def _is_auxiliary(layer: Layer) -> bool:
    return bool(layer.path) and layer.path[0].lower().startswith("aux")


def _classifiers(ours: list[Layer]) -> set[int]:
    """The position of the last layer, and of each auxiliary classifier's last."""
    last = {layer.path[0] if _is_auxiliary(layer) else None: i for i, layer in enumerate(ours)}
    return {position for position in last.values() if ours[position].main.tensor.dim() > 1}


def _sources(
    ours: list[Layer], theirs: list[Layer], kept: Collection[int], backbone: bool
) -> Sequence[Layer]:
    """The checkpoint's layers in the model's order. It may lack the last, if those are kept."""
    while (backbone or len(ours) > len(theirs)) and len(ours) - 1 in kept:
        ours = ours[:-1]
    by_path = {layer.path: layer for layer in theirs}
    same_names = all(layer.path in by_path for layer in ours)
    if same_names:
        sources: Sequence[Layer] = [by_path[layer.path] for layer in ours]
        for position, (layer, source) in enumerate(zip(ours, sources, strict=True)):
            if position not in kept and (problem := misfit(layer, source)):
                raise Misfit(problem, layer, source)
    else:
        sources = align(ours, theirs, kept, backbone)

    modules = {layer.path[:n] for layer in sources for n in range(1, len(layer.path) + 1)}
    used = {layer.path for layer in sources}
    for layer in (layer for layer in theirs if layer.path not in used):
        if _lengthens_a_stage(layer, modules, same_names):
            raise ArchError(
                f"the checkpoint's {layer.main} is in a block that the model's stage lacks",
                "the checkpoint is of a deeper network",
            )
        if not backbone:
            raise left_over(layer)
    return sources


def _lengthens_a_stage(layer: Layer, used: set[tuple[str, ...]], same_names: bool) -> bool:
    """Whether an unused layer is in the next block of a stage that is used.

    In foreign names a stage is numbered too, as in `layer1.2`; `features.12` may be any layer.
    """
    depth = next((n for n in range(len(layer.path)) if layer.path[: n + 1] not in used), 0)
    if not 0 < depth < len(layer.path) - 1:
        return False
    stage, block = layer.path[depth - 1 : depth + 1]
    if same_names:
        return block.isdigit()
    place = series(block)
    if not place or not series(stage):
        return False
    return (*layer.path[:depth], f"{place[0]}{place[1] - 1}") in used


def _hint(error: Misfit, ours: list[Layer]) -> str:
    if error.ours is None:
        return "if the model is the first part of that network, pass `backbone=True`"
    if any(error.ours is ours[position] for position in _classifiers(ours)):
        return "for another number of classes, pass `new_head=True`"
    if error.ours is ours[0] and error.theirs:
        a, b = error.ours.main.tensor.shape, error.theirs.main.tensor.shape
        if (a[:1], a[2:]) == (b[:1], b[2:]) and a != b:
            return f"for other input channels, pass `fresh={error.ours.name!r}`"
    return "the spec and the checkpoint are different networks from this layer on"


def _converted(ours: Entry, theirs: Entry) -> torch.Tensor:
    """A copy that `load_state_dict` cannot fail on halfway."""
    target, tensor = ours.tensor, theirs.tensor
    if target.is_meta:
        raise ArchError(
            f"the model's `{ours.key}` is on the meta device, where it can hold no values",
            "call `to_empty(device=...)` first",
        )
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ArchError(f"the checkpoint's `{theirs.key}` is not an ordinary tensor with values")
    if target.is_floating_point() and not tensor.is_floating_point():
        raise ArchError(f"the checkpoint's `{theirs.key}` holds {tensor.dtype}, not real numbers")
    if tensor.numel() != target.numel():
        raise ArchError(f"the checkpoint's {theirs} does not fit the model's {ours}")
    return tensor.detach().to(target.dtype).reshape(target.shape)
