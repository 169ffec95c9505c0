"""What the caller says about the match: which layers to leave, to ignore, and to pair."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping

from archdsl.diagnostics import ArchError, did_you_mean
from archdsl.runtime.weights.extras import is_auxiliary
from archdsl.runtime.weights.layers import Layer, Pairs, check_fit, inside, module_names
from archdsl.runtime.weights.matching import match
from archdsl.runtime.weights.modules import jobs


def named(layers: list[Layer], name: str, whose: str, hint: str | None = None) -> list[Layer]:
    if found := inside(layers, name):
        return found
    known = module_names(layers) | {e.key for layer in layers for e in layer.entries.values()}
    raise ArchError(f"the {whose} has no weights under `{name}`", hint or did_you_mean(name, known))


def classifiers(ours: list[Layer]) -> list[Layer]:
    """The last layer, and each auxiliary classifier's last."""
    last = {layer.path[0] if is_auxiliary(layer) else None: layer for layer in ours}
    return [layer for layer in last.values() if layer.main.tensor.dim() > 1]


def mark_fresh(ours: list[Layer], names: Iterable[str], new_head: bool) -> None:
    for layer in classifiers(ours) * new_head:
        layer.fresh = layer.name or "."
    for name in names:
        for layer in named(ours, name, "model"):
            layer.fresh = name


def mapped(
    ours: list[Layer], theirs: list[Layer], keys: Mapping[str, str], aliases: Container[str]
) -> tuple[Pairs, list[Layer], list[Layer]]:
    """The pairs that `keys` asks for, and the layers of each side that it leaves.

    `aliases` are the model's keys that are filled through the ones that they are tied to.
    """
    if not isinstance(keys, Mapping) or not all(
        isinstance(x, str) for x in (*keys, *keys.values())
    ):
        raise ArchError("`keys` must be a dictionary from the model's names to the checkpoint's")
    keys = {name: source for name, source in keys.items() if name not in aliases}
    our_tensors = {e.key: (layer, role) for layer in ours for role, e in layer.entries.items()}
    their_tensors: dict[str, list[tuple[Layer, str]]] = {}
    for layer in theirs:
        for role, entry in layer.entries.items():
            their_tensors.setdefault(entry.key, []).append((layer, role))
    pairs: Pairs = {}
    taken: set[Layer] = set()
    tensors = [key for key in our_tensors if key in keys]
    our_jobs, turns = jobs(ours) if tensors else {}, Counter[str]()
    for key in tensors:
        if keys[key] not in their_tensors:
            raise ArchError(
                f"the checkpoint has no tensor `{keys[key]}`",
                did_you_mean(keys[key], their_tensors),
            )
        # A tensor such as `qkv` has several parts. They go by name, or else in the model's order.
        (layer, role), parts = our_tensors[key], their_tensors[keys[key]]
        named_so = [part for part in parts if part[0].path[-1:] == (our_jobs.get(layer),)]
        source, its_role = named_so[0] if named_so else parts[turns[keys[key]] % len(parts)]
        turns[keys[key]] += 1
        entries = pairs.setdefault(layer, Layer(source.path, {})).entries
        if role == its_role:  # A weight brings its bias along.
            entries.update(source.entries | entries)
        entries[role] = source.entries[its_role]
        taken.add(source)
    check_fit(pairs)

    for name in sorted(keys.keys() - tensors, key=lambda name: (-name.count("."), name)):
        backwards = name in their_tensors or (inside(theirs, name) and inside(ours, keys[name]))
        hint = "`keys` goes from the model's names to the checkpoint's" if backwards else None
        layers = [x for x in named(ours, name, "model", hint) if x not in pairs]
        sources = [x for x in named(theirs, keys[name], "checkpoint") if x not in taken]
        if layers and not sources:
            raise ArchError(f"`keys` gives the checkpoint's `{keys[name]}` to two modules")
        pairs |= match(layers, sources, backbone=False)
        taken.update(sources)
    done = {layer for name in keys.keys() - tensors for layer in inside(ours, name)} | set(pairs)
    return (
        {layer: source for layer, source in pairs.items() if not layer.fresh},
        [layer for layer in ours if layer not in done],
        [layer for layer in theirs if layer not in taken],
    )
