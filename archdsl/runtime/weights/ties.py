"""Tensors that a model has under several keys, and a checkpoint under one, or the reverse."""

from __future__ import annotations

from collections import Counter, defaultdict

import torch

from archdsl.runtime.weights.checkpoint import Tensors
from archdsl.runtime.weights.conventions import TIED_OUTPUTS
from archdsl.runtime.weights.layers import Layer, Path, Size
from archdsl.runtime.weights.modules import module_tree


def absent_aliases(ours: Tensors, theirs: Tensors) -> dict[str, str]:
    """Each of the model's keys that the checkpoint leaves out, with the key that it is tied to.

    The names say which key was kept. If they differ, the tensor must be the only one of its shape.
    """
    keys_of: dict[int, list[str]] = defaultdict(list)
    for key, tensor in ours.items():
        keys_of[id(tensor)].append(key)
    wanted, held = (Counter(x.shape for x in side.values()) for side in (ours, theirs))
    absent: dict[str, str] = {}
    for keys in keys_of.values():
        shape = ours[keys[0]].shape
        if len(keys) > 1 and held[shape] < wanted[shape]:
            kept = [key for key in keys if any(f".{name}".endswith(f".{key}") for name in theirs)]
            if kept := kept or keys[:1] * (held[shape] == 1):
                absent |= {key: kept[0] for key in keys if key not in kept}
    return absent


def repeats(theirs: list[Layer], ours: list[Layer]) -> dict[Layer, Layer]:
    """The layers that the checkpoint stores again and the model shares, each with the one to read.

    Equal matrices show it. The modules around them are repeats as far as they are equal too.
    """
    wanted = Counter(layer.size for layer in ours)
    by_size: dict[Size, list[Layer]] = defaultdict(list)
    for layer in sorted(theirs, key=lambda layer: layer.name.endswith(TIED_OUTPUTS)):
        by_size[layer.size].append(layer)
    again: dict[Layer, Layer] = {}
    for size, layers in by_size.items():
        if len(layers) > wanted[size] > 0:
            firsts: dict[object, list[Layer]] = defaultdict(list)
            found = {}
            for layer in layers:
                alike = firsts[_fingerprint(layer)]
                if first := next((x for x in alike if _equal(x, layer)), None):
                    found[layer] = first
                else:
                    alike.append(layer)
            if len(layers) - len(found) >= wanted[size]:
                again |= found
    modules = {m.path: m for m in module_tree(theirs).walk() if not m.layer} if again else {}
    for layer, first in list(again.items()):
        a, b = layer.path[:-1], first.path[:-1]
        while (
            a and b and a != b and (pairs := _twins(modules[a].layers(), modules[b].layers(), a, b))
        ):
            again |= pairs
            a, b = a[:-1], b[:-1]
    return {layer: first for layer, first in again.items() if first not in again}


def _twins(a: list[Layer], b: list[Layer], at: Path, other: Path) -> dict[Layer, Layer]:
    """Each layer of one module with its namesake in the other, if the two hold the same values."""
    by_path = {(*at, *layer.path[len(other) :]): layer for layer in b}
    same = len(a) == len(b) and all(x.path in by_path and _equal(x, by_path[x.path]) for x in a)
    return {layer: by_path[layer.path] for layer in a} if same else {}


def _fingerprint(layer: Layer) -> object:
    """Untrained norms are equal by chance, so a vector must be in the same memory."""
    x = layer.main.tensor
    if x.is_meta or x.layout != torch.strided or not x.numel():
        return layer
    sample = x[(0,) * (x.dim() - 2)][-1, :4].tolist() if layer.kind[1] else []
    return tuple(sample) if any(sample) else x.data_ptr()


def _equal(a: Layer, b: Layer) -> bool:
    return a.entries.keys() == b.entries.keys() and all(
        not (x := entry.tensor).is_meta
        and (x.device, x.layout) == ((y := b.entries[role].tensor).device, torch.strided)
        and torch.equal(x, y)
        for role, entry in a.entries.items()
    )
