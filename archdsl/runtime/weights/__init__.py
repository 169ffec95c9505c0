"""Loads another implementation's weights. The model gets all that was asked, or is unchanged."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from archdsl.diagnostics import ArchError, did_you_mean
from archdsl.runtime.weights.checkpoint import choose
from archdsl.runtime.weights.errors import Remedy, WeightsError, command_hints
from archdsl.runtime.weights.formats import read_file
from archdsl.runtime.weights.layers import (
    COUNTER,
    Entry,
    Layer,
    fit_channels,
    group_layers,
    misfit,
    other_channels,
)
from archdsl.runtime.weights.modules import series
from archdsl.runtime.weights.order import Misfit, align, left_over
from archdsl.runtime.weights.sources import Normalisation, locate

__all__ = ["Imported", "command_hints", "import_weights"]


@dataclass(frozen=True, repr=False)
class Imported:
    """What `import_weights` did."""

    loaded: dict[str, str]
    """The checkpoint's key for each of the model's keys that was filled."""
    fresh: tuple[str, ...]
    """The model's keys that were left as they were."""
    unused: tuple[str, ...]
    """The checkpoint's keys that were not read."""
    beside: tuple[str, ...] = ()
    """What is saved beside the state dict, such as `epoch` or `state_dict_ema`."""
    adapted: tuple[str, ...] = ()
    """The model's keys that were fitted to another number of input channels."""
    normalisation: Normalisation | None = None
    """The `(mean, std)` that the source states, by channel of its own input, for pixels in 0…1."""

    def __repr__(self) -> str:
        parts = [f"loaded {len(self.loaded)} tensors"]
        for words, keys in (
            ("adapted", self.adapted),
            ("left as they were", self.fresh),
            ("unused", self.unused),
            ("also in the checkpoint", self.beside),
        ):
            if keys:
                more = f" and {len(keys) - 6} more" * (len(keys) > 6)
                parts.append(f"{words}: {', '.join(keys[:6])}{more}")
        return "; ".join(parts)


def import_weights(
    model: nn.Module,
    checkpoint: str | os.PathLike[str] | Mapping[str, object] | nn.Module,
    *,
    new_head: bool = False,
    backbone: bool = False,
    fresh: str | Iterable[str] = (),
    adapt: bool = False,
    prefix: str | None = None,
) -> Imported:
    """Fills a compiled model with the weights of any model that has the same layers.

    `checkpoint` is a state dict, a module, or the path of a file, a sharded checkpoint, a run's
    folder or a folder as Hugging Face lays it out. A `str` such as `"timm/resnet18.a1_in1k"` that
    is no path is fetched from Hugging Face; a `Path` never is. One that does not fit raises
    ArchError, which names the first tensor at fault, and the model is unchanged.

    `new_head` leaves the classifier as it is, so the class counts may differ. `backbone` lets the
    checkpoint go on after the model's last layer. `fresh` names other submodules to leave as they
    are. `adapt` fits the first convolution to other input channels, if they differ.

    `prefix` chooses among several networks, by the start of their keys or by the name they are
    saved under. It can also end the checkpoint's name, which is how a command line gives it:
    `moco.pth#encoder_q`, or `last.pth#state_dict_ema` for averaged weights in place of raw ones.

    Hints name these arguments. A command has them name its own flags, and no others, with

        with command_hints("--new-head", "--fresh", "--adapt"):
            report = import_weights(model, args.weights)
    """
    if not isinstance(model, nn.Module):
        raise ArchError(
            f"weights go into a module, but this is a {type(model).__name__}",
            "make one with `to_torch()`",
        )
    state, normalisation = model.state_dict(), None
    saved: object = checkpoint.state_dict() if isinstance(checkpoint, nn.Module) else checkpoint
    if isinstance(saved, str | os.PathLike):
        file, named_prefix, normalisation = locate(saved)
        saved, prefix = read_file(file), prefix or named_prefix
    tensors, others, beside = choose(saved, prefix, state.values())
    ours, theirs = group_layers(state), group_layers(tensors)
    if not ours:
        raise ArchError("the model has no weights")
    kept = _named(ours, [fresh] if isinstance(fresh, str) else fresh)
    if new_head:
        kept |= _classifiers(ours)
    if adapt and 0 not in kept:
        ours[0] = ours[0]._replace(adapts=True)
    if len(theirs) > len(ours) and not any(map(_is_auxiliary, ours)):
        theirs = [layer for layer in theirs if not _is_auxiliary(layer)] or theirs
    try:
        sources = _sources(ours, theirs, kept, backbone)
    except Misfit as error:
        raise _explained(error, ours) from None

    filled = {
        entry.key: source.entries[role]
        for position, (layer, source) in enumerate(zip(ours, sources, strict=False))
        for role, entry in layer.entries.items()
        if position not in kept and role in source.entries
    }
    first = ours[0].main
    adapted = [first.key] * (
        ours[0].adapts and other_channels(first.tensor, filled[first.key].tensor)
    )
    for key in adapted:
        filled[key] = Entry(filled[key].key, fit_channels(filled[key].tensor, state[key].shape[1]))
    state.update({key: _converted(Entry(key, state[key]), given) for key, given in filled.items()})
    model.load_state_dict(state)
    read = {entry.key for entry in filled.values()}
    return Imported(
        {key: entry.key for key, entry in filled.items()},
        tuple(key for key in state if key not in filled and not key.endswith(COUNTER)),
        tuple(key for key in tensors if key not in read and not key.endswith(COUNTER)) + others,
        beside,
        tuple(adapted),
        normalisation,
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


def _explained(error: Misfit, ours: list[Layer]) -> WeightsError:
    remedies = []
    if error.ours is None:
        remedies = [Remedy("if the model is the first part of that network", "backbone")]
    elif any(error.ours is ours[position] for position in _classifiers(ours)):
        remedies = [Remedy("for another number of classes", "new_head")]
    elif (
        error.ours is ours[0]
        and error.theirs
        and other_channels(ours[0].main.tensor, error.theirs.main.tensor)
    ):
        remedies = [
            Remedy("to fit it to the model's input channels", "adapt"),
            Remedy("to leave it as it is", "fresh", error.ours.name),
        ]
    otherwise = "the spec and the checkpoint are different networks from this layer on"
    return WeightsError(error.diagnostics[0].message, *remedies, otherwise=otherwise)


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
