"""State dicts as lists of layers, and whether one layer's tensors can fill another's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

from archdsl.diagnostics import ArchError
from archdsl.ir.shapes import show

COUNTER = "num_batches_tracked"
"""Older checkpoints lack it, and a batch norm with a momentum never reads it."""
_ROLES = ("weight", "bias", "running_mean", "running_var", COUNTER)
_RENAMES = (
    # What DataParallel and torch.compile add.
    (re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\."), ""),
    # Module names could once hold a dot: `norm.1` is today's `norm1`.
    (re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=\d)"), r"\1"),
    # Two lists that run in step: each norm belongs with the convolution of its number.
    (re.compile(r"\bbns\.(\d+)\."), r"convs.\1.bn."),
)


class Entry(NamedTuple):
    key: str
    tensor: torch.Tensor

    def __str__(self) -> str:
        return f"`{self.key}` ({show(tuple(self.tensor.shape)) or 'one number'})"


class Layer(NamedTuple):
    """A module's tensors by role. One with no usual role is the `weight` of a layer of its own."""

    path: tuple[str, ...]
    entries: dict[str, Entry]
    adapts: bool = False
    """Whether it takes a convolution's weight for other input channels."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def main(self) -> Entry:
        return self.entries.get("weight") or next(iter(self.entries.values()))

    @property
    def is_scale(self) -> bool:
        return list(self.entries) == ["weight"] and len(_squeezed(self.main.tensor)) <= 1

    @property
    def kind(self) -> tuple[bool, bool]:
        """Whether it keeps statistics, and whether it mixes channels."""
        return "running_mean" in self.entries, self.main.tensor.dim() > 1


def group_layers(tensors: Mapping[str, torch.Tensor]) -> list[Layer]:
    """The layers in the order of their first tensors, without the prefixes that wrappers add."""
    layers: dict[tuple[str, ...], Layer] = {}
    for key, tensor in tensors.items():
        name = key
        for pattern, replacement in _RENAMES:
            name = pattern.sub(replacement, name)
        path = tuple(name.split("."))
        path, role = (path[:-1], path[-1]) if path[-1] in _ROLES else (path, "weight")
        entries = layers.setdefault(path, Layer(path, {})).entries
        if role in entries:
            raise ArchError(f"`{entries[role].key}` and `{key}` name the same tensor")
        entries[role] = Entry(key, tensor)
    return list(layers.values())


def misfit(ours: Layer, theirs: Layer) -> str | None:
    """What keeps the checkpoint's layer from filling the model's, if anything."""
    a, b = ours.main.tensor, theirs.main.tensor
    if not (_same_values(a, b) or (ours.adapts and other_channels(a, b))):
        return f"the checkpoint's {theirs.main} does not fit the model's {ours.main}"
    for role in _ROLES[:-1]:
        wanted, given = ours.entries.get(role), theirs.entries.get(role)
        if wanted and not given:
            return f"the checkpoint's `{theirs.name}` has no `{role}` for the model's {wanted}"
        if given and not wanted:
            return f"the checkpoint's {given} has no place in the model's `{ours.name}`"
        if (
            wanted
            and given
            and wanted is not ours.main
            and not _same_values(wanted.tensor, given.tensor)
        ):
            return f"the checkpoint's {given} does not fit the model's {wanted}"
    return None


def other_channels(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two convolutions' weights differ only in their input channels."""
    same = (a.shape[:1], a.shape[2:]) == (b.shape[:1], b.shape[2:])
    return a.dim() > 2 and same and a.shape != b.shape


def fit_channels(weight: torch.Tensor, channels: int) -> torch.Tensor:
    """A convolution's weight that gives the same result on an image with repeated channels.

    For fewer channels the filters are summed. For more, each is divided among its copies.
    """
    had = weight.shape[1]
    weight = weight.detach().double()
    if channels < had:
        return torch.stack([weight[:, i::channels].sum(1) for i in range(channels)], 1)
    shares = [weight[:, i] / len(range(i, channels, had)) for i in range(had)]
    return torch.stack([shares[i % had] for i in range(channels)], 1)


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether a reshape keeps the meaning, as from a convolution over a whole map to a linear."""
    if a.shape == b.shape:
        return True
    if {a.dim(), b.dim()} == {2, 4}:
        return len(a) == len(b) and a.numel() == b.numel()
    return {a.dim(), b.dim()} == {1, 3} and _squeezed(a) == _squeezed(b)


def _squeezed(tensor: torch.Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]
