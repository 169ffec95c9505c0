"""Tensors that a model has under several keys, and a checkpoint may have under one."""

from __future__ import annotations

from collections import Counter, defaultdict

from archdsl.runtime.weights.checkpoint import Tensors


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
