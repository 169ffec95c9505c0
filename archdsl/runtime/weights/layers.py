"""State dicts as lists of layers, and whether one layer's tensors can fill another's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple, Protocol, TypeAlias

import torch

from archdsl.diagnostics import ArchError
from archdsl.ir.shapes import show

Path: TypeAlias = tuple[str, ...]
Size: TypeAlias = tuple[int, ...]

_MOST_LEVELS = 100
COUNTER = "num_batches_tracked"
"""Older checkpoints lack it, and a batch norm with a momentum never reads it."""
ROLES = ("weight", "bias", "running_mean", "running_var", COUNTER)
_RENAMES = (
    # What DataParallel and torch.compile add.
    (re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\."), ""),
    # Module names could once hold a dot: `norm.1` is today's `norm1`.
    (re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=\d)"), r"\1"),
    # Two lists that run in step: each norm belongs with the convolution of its number.
    (re.compile(r"\bbns\.(\d+)\."), r"convs.\1.bn."),
    # nn.MultiheadAttention holds these tensors itself.
    (re.compile(r"\b(in|[qkv])_proj_(weight|bias)$"), r"\1_proj.\2"),
)


class Entry(NamedTuple):
    key: str
    tensor: torch.Tensor
    stored: torch.Tensor | None = None
    """What the checkpoint holds under the key, if `tensor` is a view of that."""
    view: str = ""
    """Which view, in words."""

    @property
    def origin(self) -> torch.Tensor:
        return self.tensor if self.stored is None else self.stored

    @property
    def title(self) -> str:
        return f"`{self.key}`" + f" ({self.view})" * bool(self.view)

    def __str__(self) -> str:
        shape = show(tuple(self.tensor.shape)) or "one number"
        return f"`{self.key}` ({self.view}{', ' * bool(self.view)}{shape})"


class Adapter(Protocol):
    """Fits a tensor that was made for another input to one of the model's."""

    @property
    def purpose(self) -> str:
        """The start of a hint."""

    @property
    def keeps_outputs(self) -> bool:
        """Whether the source can be run to the same result."""

    def takes(self, given: torch.Tensor) -> bool:
        """Whether the tensor needs fitting, and can be fitted."""

    def fitted(self, given: torch.Tensor) -> torch.Tensor: ...


@dataclass(eq=False)
class Layer:
    """A module's tensors by role. One with no usual role is the `weight` of a layer of its own."""

    path: Path
    entries: dict[str, Entry]
    fresh: str | None = None
    """The name under which the caller asked for it to be left as it is."""
    adapter: Adapter | None = None
    scattered: bool = False
    """Whether another layer's tensors were saved among its own."""

    def adapts(self, theirs: Layer) -> bool:
        return self.adapter is not None and self.adapter.takes(theirs.main.tensor)

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def main(self) -> Entry:
        return self.entries.get("weight") or next(iter(self.entries.values()))

    @cached_property
    def size(self) -> Size:
        """Equal for layers that can fill one another."""
        counts = [e.tensor.numel() for role in ROLES[:-1] if (e := self.entries.get(role))]
        weight = self.main.tensor
        if weight.dim() > 1 and (len(counts) > 1 or not self.is_scale):
            counts.append(len(weight) if len(counts) > 1 else trimmed(weight)[0])
        return tuple(counts)

    @property
    def is_bare(self) -> bool:
        """Whether it is a tensor with a name of its own, such as `gamma` or `class_weights`."""
        name = self.main.key.rpartition(".")[2]
        return name not in ROLES and self.path[-1:] == (name,)

    @property
    def is_scale(self) -> bool:
        return list(self.entries) == ["weight"] and len(squeezed(self.main.tensor)) <= 1

    @property
    def kind(self) -> tuple[bool, bool]:
        """Whether it keeps statistics, and whether it mixes channels."""
        return "running_mean" in self.entries, self.main.tensor.dim() > 1


Pairs: TypeAlias = dict[Layer, Layer]
"""The checkpoint's layer for each of the model's."""


class Misfit(ArchError):
    """The first place where a checkpoint and a model part. Either side may have run out."""

    def __init__(self, message: str, ours: Layer | None, theirs: Layer | None) -> None:
        super().__init__(message)
        self.message, self.ours, self.theirs = message, ours, theirs

    @classmethod
    def left_over(cls, theirs: Layer) -> Misfit:
        return cls(f"the checkpoint's {theirs.main} has no place in the model", None, theirs)

    @classmethod
    def missing(cls, ours: Layer) -> Misfit:
        return cls(f"the checkpoint has nothing for the model's {ours.main}", ours, None)


def group_layers(tensors: Mapping[str, torch.Tensor]) -> list[Layer]:
    """The layers in the order of their first tensors, without the prefixes that wrappers add."""
    layers: dict[Path, Layer] = {}
    previous = None
    for key, tensor in tensors.items():
        name = key
        for pattern, replacement in _RENAMES:
            name = pattern.sub(replacement, name)
        path = tuple(name.split("."))
        if len(path) > _MOST_LEVELS or "" in path:
            raise ArchError(f"`{key[:200]}` in the checkpoint is not a tensor's name")
        path, role = (path[:-1], path[-1]) if path[-1] in ROLES else (path, "weight")
        layer = layers.setdefault(path, Layer(path, {}))
        entries = layer.entries
        layer.scattered |= bool(entries) and layer is not previous
        previous = layer
        if role in entries:
            raise ArchError(f"`{entries[role].key}` and `{key}` name the same tensor")
        entries[role] = Entry(key, tensor)
    return list(layers.values())


def common_path(layers: Iterable[Layer]) -> Path:
    """The innermost module that holds them all."""
    paths = [layer.path for layer in layers]
    pairs = zip(min(paths, default=()), max(paths, default=()), strict=False)
    return tuple(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def inside(layers: Iterable[Layer], name: str) -> list[Layer]:
    """The layers of the module of this name, written with or without a wrapper's prefix."""
    start = f"{name.strip('.')}."
    return [x for x in layers if f"{x.name}.".startswith(start) or x.main.key.startswith(start)]


def module_names(layers: Iterable[Layer]) -> set[str]:
    return {".".join(x.path[: n + 1]) for x in layers for n in range(len(x.path))}


def misfit(ours: Layer, theirs: Layer) -> str | None:
    """What keeps the checkpoint's layer from filling the model's, if anything."""
    a, b = ours.main.tensor, theirs.main.tensor
    if not (_same_values(a, b) or ours.adapts(theirs)):
        return f"the checkpoint's {theirs.main} does not fit the model's {ours.main}"
    for role in ROLES[:-1]:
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


def check_fit(pairs: Pairs) -> None:
    for ours, theirs in pairs.items():
        if problem := misfit(ours, theirs):
            raise Misfit(problem, ours, theirs)


def other_channels(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two convolutions' weights differ only in their input channels."""
    same = (a.shape[:1], a.shape[2:]) == (b.shape[:1], b.shape[2:])
    return a.dim() > 2 and same and a.shape != b.shape


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether a reshape keeps the meaning, as from a convolution over a whole map to a linear."""
    if a.shape == b.shape:
        return True
    if {a.dim(), b.dim()} == {2, 4} and len(a) == len(b) and a.numel() == b.numel():
        return True
    low, high = (a, b) if a.dim() < b.dim() else (b, a)
    if low.dim() == high.dim():  # A kernel of 1×7 is not one of 7×1.
        return low.dim() == 3 and len(trimmed(a)) == 1 and trimmed(a) == trimmed(b)
    if low.dim() == 1 and high.dim() != 3 and len(high) > 1:  # A layer on one input is no scale.
        return False
    return trimmed(a) == trimmed(b)


def squeezed(tensor: torch.Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def trimmed(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its shape without the axes of 1 at either end."""
    wide = [axis for axis, size in enumerate(tensor.shape) if size != 1]
    return tuple(tensor.shape[wide[0] : wide[-1] + 1]) if wide else (1,)
