"""Loads another implementation's weights. The model gets all that was asked, or is unchanged."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import nn

from archdsl.diagnostics import ArchError
from archdsl.runtime.weights.adapting import adapters
from archdsl.runtime.weights.checkpoint import choose
from archdsl.runtime.weights.errors import command_hints
from archdsl.runtime.weights.explicit import mapped, mark_fresh, named
from archdsl.runtime.weights.filling import adapted_keys, fill, sources_by_key
from archdsl.runtime.weights.formats import read_file
from archdsl.runtime.weights.hints import explain_ambiguity, explain_misfit
from archdsl.runtime.weights.layers import COUNTER, Misfit, Pairs, group_layers
from archdsl.runtime.weights.live import fill_from_module
from archdsl.runtime.weights.matching import match
from archdsl.runtime.weights.order import Ambiguous
from archdsl.runtime.weights.sources import Normalisation, locate, stated_normalisation
from archdsl.runtime.weights.storage import restated
from archdsl.runtime.weights.ties import absent_aliases, repeats

__all__ = ["Imported", "command_hints", "import_weights"]

Checkpoint: TypeAlias = str | os.PathLike[str] | Mapping[str, object] | nn.Module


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
    """The model's keys that were fitted to other input channels or another size of input."""
    normalisation: Normalisation | None = None
    """The `(mean, std)` that the source states, by channel of its own input, for pixels in 0…1."""
    difference: float | None = None
    """The outputs' relative difference on the example, if they were compared.

    Where an output depends on a fresh layer, it is that of the layer's input.
    """

    @property
    def compared(self) -> bool:
        return self.difference is not None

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
        if self.difference is None:
            parts.append("outputs not compared")
        else:
            until = " up to the layers that were left" * bool(self.fresh)
            parts.append(f"outputs compared{until}: they differ by {self.difference:.1g}")
        return "; ".join(parts)


def import_weights(
    model: nn.Module,
    checkpoint: Checkpoint,
    *,
    example: torch.Tensor | Sequence[object] | None = None,
    new_head: bool = False,
    backbone: bool = False,
    fresh: str | Iterable[str] = (),
    adapt: bool = False,
    prefix: str | None = None,
    keys: Mapping[str, str] | None = None,
    ignore: str | Iterable[str] = (),
) -> Imported:
    """Fills a compiled model with the weights of any model that has the same layers.

    `checkpoint` is a state dict, a module, or the path of a file, a sharded checkpoint, a run's
    folder or a folder as Hugging Face lays it out. A `str` such as `"timm/resnet18.a1_in1k"` that
    is no path is fetched from Hugging Face; a `Path` never is. One that does not fit raises
    ArchError, which names the first tensor at fault, and the model is unchanged.

    With a module and an `example` of the model's input, layers are matched by how they are
    connected, and both modules are run. If they differ, the error names the first layer that does.

    `new_head` leaves the classifier as it is, so the class counts may differ. `backbone` lets the
    checkpoint go on after the model's last layer. `fresh` names other submodules to leave as they
    are. `adapt` fits the first convolution to other input channels, and positions to another size
    of input, if they differ.

    `prefix` chooses among several networks, by the start of their keys or by the name they are
    saved under. It can also end the checkpoint's name, which is how a command line gives it:
    `moco.pth#encoder_q`, or `last.pth#state_dict_ema` for averaged weights in place of raw ones.

    `keys` gives the checkpoint's name for some or all of the model's modules or tensors, and the
    rest are matched as usual. `ignore` names modules or tensors of the checkpoint to pass over.

    Hints name these arguments. A command has them name its own flags, and no others, with

        with command_hints("--new-head", "--fresh", "--adapt"):
            report = import_weights(model, args.weights)
    """
    if not isinstance(model, nn.Module):
        raise ArchError(
            f"weights go into a module, but this is a {type(model).__name__}",
            "make one with `to_torch()`",
        )
    if example is not None and not isinstance(checkpoint, nn.Module):
        raise ArchError(
            "`example` is for a module, which can be run; a file or a state dict cannot",
            "pass the module itself, or leave `example` out",
        )
    state = {
        k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, torch.Tensor)
    }
    if not state:
        raise ArchError("the model has no weights")
    saved, named_prefix, normalisation = _read(checkpoint)
    tensors, others, beside = choose(saved, prefix or named_prefix, state.values())
    aliases = absent_aliases(state, tensors)
    ours = group_layers({key: value for key, value in state.items() if key not in aliases})
    mark_fresh(ours, _several(fresh), new_head)
    if adapt:
        for layer, adapter in adapters(model, ours).items():
            layer.adapter = adapter

    theirs = group_layers(tensors)
    ignored = {layer for name in _several(ignore) for layer in named(theirs, name, "checkpoint")}
    theirs = restated([layer for layer in theirs if layer not in ignored], ours)
    again = repeats(theirs, ours)
    difference = None
    try:
        given, our_rest, their_rest = mapped(ours, theirs, keys or {}, aliases)
        taken = {again.get(layer) for layer in set(theirs) - set(their_rest)}
        their_rest = [layer for layer in their_rest if layer not in again and layer not in taken]
        theirs = [layer for layer in theirs if layer not in again]

        def by_state_dict() -> Pairs:
            return given | match(our_rest, their_rest, backbone)

        if example is not None and isinstance(checkpoint, nn.Module):
            pairs, difference = fill_from_module(
                model, checkpoint, example, ours, theirs, given, by_state_dict, backbone
            )
        else:
            fill(model, pairs := by_state_dict())
    except Misfit as error:
        raise explain_misfit(error, ours, theirs, adapters(model, ours)) from None
    except Ambiguous as error:
        raise explain_ambiguity(error) from None

    filled = sources_by_key({layer: pairs[layer] for layer in ours if layer in pairs})
    filled |= {alias: filled[key] for alias, key in aliases.items() if key in filled}
    read = {entry.key for entry in filled.values()}
    read |= {
        e.key for x, first in again.items() if first.main.key in read for e in x.entries.values()
    }
    return Imported(
        loaded={key: entry.key for key, entry in filled.items()},
        fresh=_unlisted(state, filled),
        unused=_unlisted([*tensors, *others], read),
        beside=beside,
        adapted=tuple(adapted_keys(pairs)),
        normalisation=normalisation,
        difference=difference,
    )


def _read(checkpoint: Checkpoint) -> tuple[object, str | None, Normalisation | None]:
    """What it holds, the prefix that ends its name, and the normalisation that it states."""
    if isinstance(checkpoint, nn.Module):
        config = getattr(checkpoint, "pretrained_cfg", None)  # timm's models have one.
        config = config if isinstance(config, Mapping) else {}
        stated = stated_normalisation(config.get("mean"), config.get("std"))
        return checkpoint.state_dict(keep_vars=True), None, stated
    if isinstance(checkpoint, str | os.PathLike):
        file, prefix, stated = locate(checkpoint)
        return read_file(file), prefix, stated
    return checkpoint, None, None


def _several(names: str | Iterable[str]) -> Iterable[str]:
    return [names] if isinstance(names, str) else names


def _unlisted(keys: Iterable[str], listed: Container[str]) -> tuple[str, ...]:
    return tuple(key for key in keys if key not in listed and not key.endswith(COUNTER))
