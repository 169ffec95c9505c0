"""Tells a network's layers from the rest of a state dict: other networks, a loss, an average."""

from __future__ import annotations

from collections import Counter

from archdsl.runtime.weights.conventions import COMPUTED
from archdsl.runtime.weights.layers import Layer, Size, common_path
from archdsl.runtime.weights.modules import Module, module_tree
from archdsl.runtime.weights.names import AVERAGED, BOOKKEEPING, LOSSES, words


def is_auxiliary(layer: Layer) -> bool:
    return bool(layer.path) and layer.path[0].lower().startswith("aux")


def _is_mask(layer: Layer) -> bool:
    """Whether it is a causal mask, which GPT-2 and its copies store as a module's `bias`."""
    x = layer.main.tensor
    if len(layer.entries) > 1 or ("weight" in layer.entries and not layer.is_bare):
        return False
    if x.dim() < 2 or x.is_meta or not 1 < x.shape[-1] ** 2 == x.numel() or x.shape[-2] == 1:
        return False
    ends = x.reshape(x.shape[-1], -1)[[0, -1]]
    return bool(ends[0, 0] == 1 and not ends[0, 1:].any() and (ends[1] == 1).all())


def without_extras(theirs: list[Layer], ours: list[Layer]) -> list[Layer]:
    """Leaves out what is no part of the model, by names that the model does not use itself."""
    used = {word for layer in ours for name in layer.path for word in words(name)}
    has_indices = not all(layer.main.tensor.is_floating_point() for layer in ours)

    unwanted = BOOKKEEPING | COMPUTED - {name for layer in ours for name in layer.path[-1:]}

    def is_table(layer: Layer) -> bool:
        indices = not (has_indices or layer.main.tensor.is_floating_point())
        if layer.is_bare and (indices or layer.path[-1] in unwanted):
            return True
        return _is_mask(layer) and layer.size not in {x.size for x in ours}

    def without(layers: list[Layer], names: frozenset[str]) -> list[Layer]:
        depth = len(common_path(layers))
        return [x for x in layers if not names & words("".join(x.path[depth : depth + 1]))]

    layers = [layer for layer in theirs if not is_table(layer)]
    layers = without(layers, LOSSES - used) or layers
    if 0 < len(raw := without(layers, AVERAGED - used)) <= 0.75 * len(layers):
        layers = raw
    wrapper = common_path(layer for layer in layers if not layer.is_bare)
    layers = [layer for layer in layers if layer.path[: len(wrapper)] == wrapper]
    if not any(word.startswith("aux") for word in used):
        depth = len(wrapper)
        main = [x for x in layers if not "".join(x.path[depth:]).lower().startswith("aux")]
        layers = main or layers
    return layers or theirs


def networks(theirs: list[Layer], ours: list[Layer], lacking: int = 0) -> list[Module]:
    """The innermost modules with layers of all the model's sizes, or all but `lacking` of them."""
    wanted: Counter[Size] = Counter(x.size for x in ours if not (x.fresh or x.adapter))
    least = max(wanted.total() - lacking, wanted.total() // 2 + 1)

    def search(module: Module) -> list[Module]:
        if (Counter(layer.size for layer in module.layers()) & wanted).total() < least:
            return []
        parts = [] if module.is_list else [c for c in module.children.values() if not c.layer]
        return [found for part in parts for found in search(part)] or [module]

    return search(module_tree(theirs))
