"""Takes one network's tensors out of all that a checkpoint holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import torch

from archdsl.diagnostics import ArchError, did_you_mean, listed
from archdsl.runtime.weights.errors import Remedy, WeightsError
from archdsl.runtime.weights.names import AVERAGED, words

Tensors: TypeAlias = dict[str, torch.Tensor]

_USUAL_NAMES = ("state_dict", "model_state_dict", "model")
_MOST_LEVELS = 3


class Chosen(NamedTuple):
    tensors: Tensors
    """The chosen network's tensors, in the saved order."""
    others: tuple[str, ...]
    """The keys of the other tensors in its state dict."""
    beside: tuple[str, ...]
    """The names of all else that is saved, averaged weights first."""


def choose(saved: object, prefix: str | None, wanted: Iterable[torch.Tensor]) -> Chosen:
    """The network under `prefix`, or else the only one with tensors of the wanted sizes."""
    if isinstance(saved, list | tuple):  # As in `torch.save([weights, optimizer, epoch], …)`.
        saved = {str(n): item for n, item in enumerate(saved) if not torch.is_tensor(item)}
    if not isinstance(saved, Mapping):
        raise ArchError(f"a state dict is needed, but the checkpoint is a {type(saved).__name__}")
    whole = dict(_state_dicts(saved, ""))
    if not whole:
        raise ArchError("the checkpoint holds no tensors")
    parts = _under(whole, prefix) if prefix else whole
    name = _the_network(parts, Counter(tensor.numel() for tensor in wanted))
    others = tuple(key for key in whole[name] if key not in parts[name])
    beside = sorted(_beside(saved, "", name), key=lambda key: AVERAGED.isdisjoint(words(key)))
    return Chosen(parts[name], others, tuple(beside))


def several_networks(names: list[str]) -> WeightsError:
    return WeightsError(
        f"the checkpoint holds several networks: {listed(f'`{name}`' for name in names[:8])}",
        Remedy("to choose one", "prefix", names[0]),
    )


def _join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _state_dicts(saved: Mapping[object, object], name: str) -> Iterator[tuple[str, Tensors]]:
    """Each dictionary of named tensors, under the dotted keys that lead to it."""
    named = {key: value for key, value in saved.items() if isinstance(key, str) and key}
    if tensors := {k: v for k, v in named.items() if isinstance(v, torch.Tensor)}:
        yield name, tensors
    for key, value in named.items():
        if isinstance(value, Mapping) and name.count(".") < _MOST_LEVELS - 1:
            yield from _state_dicts(value, _join(name, key))


def _beside(saved: Mapping[object, object], at: str, name: str) -> Iterator[str]:
    for key, value in saved.items():
        if isinstance(value, Mapping) and f"{name}.".startswith(f"{_join(at, key)}."):
            yield from _beside(value, _join(at, key), name)
        elif at != name or not isinstance(value, torch.Tensor):
            yield _join(at, key)


def _under(whole: dict[str, Tensors], prefix: str) -> dict[str, Tensors]:
    """What lies under the outermost place of that name, be it a dictionary or the start of keys."""
    sought = f".{prefix.strip('.')}."
    places: dict[tuple[str, str], Tensors] = {}
    for name, tensors in whole.items():
        for key, tensor in tensors.items():
            before, found, _ = f".{_join(name, key)}".partition(sought)
            if found:
                places.setdefault((name, before), {})[key] = tensor
    if not places:
        paths = [_join(name, key).split(".")[:-1] for name in whole for key in whole[name]]
        names = (part for depth in range(3) for path in paths for part in path[depth : depth + 1])
        known = dict.fromkeys(name for name in names if not name.isdigit())
        raise ArchError(
            f"the checkpoint has no tensors under `{prefix}`",
            did_you_mean(prefix, known)
            or (f"it has {listed(f'`{k}`' for k in list(known)[:8])}" if known else None),
        )
    depth = min(before.count(".") for _, before in places)
    outermost = [place for place in places if place[1].count(".") == depth]
    if len({name for name, _ in outermost}) < len(outermost):
        raise several_networks([(before + sought).strip(".") for _, before in outermost])
    return {place[0]: places[place] for place in outermost}


def _the_network(parts: dict[str, Tensors], sizes: Counter[int]) -> str:
    """Raw weights go before averaged ones, and a usual name before others."""
    held = {
        name: (Counter(tensor.numel() for tensor in tensors.values()) & sizes).total()
        for name, tensors in parts.items()
    }
    most = max(held.values())
    names = [name for name in parts if 2 * held[name] > most] or list(parts)
    names = [name for name in names if AVERAGED.isdisjoint(words(name))] or names
    names = [name for name in names if name in _USUAL_NAMES] or names
    if len(names) > 1 and most:
        raise several_networks([name for name in names if name] or names)
    return names[0]
