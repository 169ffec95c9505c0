"""Finds the checkpoint's layer for each of the model's: by name if it can, or else by position."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from archdsl.diagnostics import ArchError
from archdsl.runtime.weights.agreement import same_names
from archdsl.runtime.weights.checkpoint import several_networks
from archdsl.runtime.weights.extras import networks, without_extras
from archdsl.runtime.weights.layers import Layer, Misfit, Pairs, Path, check_fit, common_path
from archdsl.runtime.weights.modules import jobs
from archdsl.runtime.weights.names import place
from archdsl.runtime.weights.order import Ambiguous, align

_MOST_INSERTIONS = 64
_HEAD_LAYERS = 2


def match(ours: list[Layer], theirs: list[Layer], backbone: bool) -> Pairs:
    """A layer for each of the model's that is not fresh."""
    if all(layer.fresh for layer in ours):
        return {}
    own = without_extras(theirs, ours)
    try:
        return _match_network(ours, own, backbone)
    except Misfit as first:
        error = first
        if len(own) < len(theirs) <= len(ours):  # What looked like an extra may be a layer.
            try:
                return _match_network(ours, theirs, backbone)
            except Misfit as other:
                error = other
        if len(found := networks(own, ours, _HEAD_LAYERS)) > 1:
            raise several_networks([".".join(module.path) for module in found]) from None
        raise error from None


def _match_network(ours: list[Layer], theirs: list[Layer], backbone: bool) -> Pairs:
    wanted = [layer for layer in ours if not layer.fresh]
    if pairs := same_names(wanted, theirs, strip_ours=False):
        try:
            return _by_name(pairs, ours, theirs, backbone)
        except Misfit as error:
            # An inserted layer shifts the numbers of those after it.
            if not any(x.fresh and x.path and place(x.path[-1]) for x in ours[:-1]):
                raise
            try:
                return _by_position(ours, theirs, backbone)
            except Misfit:
                raise error from None
    if not backbone and (pairs := same_names(wanted, theirs)):
        try:
            return _by_name(pairs, ours, theirs, backbone)
        except Misfit:
            pass
    found = networks(theirs, ours) if len(theirs) > len(ours) else []
    if len(found) > 1:
        raise several_networks([".".join(module.path) for module in found])
    for module in found:
        if pairs := same_names(wanted, module.layers(), strip_ours=False):
            return _by_name(pairs, ours, module.layers(), backbone)
    return _by_position(ours, theirs, backbone)


def _by_name(pairs: Pairs, ours: list[Layer], theirs: list[Layer], backbone: bool) -> Pairs:
    check_fit(pairs)
    first = next(iter(pairs))
    shift = len(pairs[first].path) - len(first.path)
    fresh = {layer.fresh for layer in ours} | {layer.name for layer in ours if layer.fresh}
    our_start = first.path[: max(-shift, 0)]

    def is_replaced(layer: Layer) -> bool:
        path = (*our_start, *layer.path[max(shift, 0) :])
        return any(".".join(path[: n + 1]) in fresh for n in range(len(path)))

    rest = [layer for layer in theirs if not is_replaced(layer)]
    check_rest(list(pairs.values()), rest, backbone, own_names=True)
    return pairs


def _by_position(ours: list[Layer], theirs: list[Layer], backbone: bool) -> Pairs:
    """Tries each way in which the checkpoint may have or lack the fresh layers."""
    found: list[Pairs] = []
    errors: list[ArchError] = []
    for layers in _without_inserted(ours, len(theirs), backbone):
        try:
            pairs = align(layers, theirs, backbone)
            check_rest(list(pairs.values()), theirs, backbone, own_names=False)
        except Misfit as error:
            errors.append(error)
        else:
            found.append({layer: source for layer, source in pairs.items() if not layer.fresh})
    if not found:
        raise errors[0]
    for other in found[1:]:
        if other != found[0]:
            raise Ambiguous.between(other, found[0].values(), other.values())
    return found[0]


def _without_inserted(ours: list[Layer], count: int, backbone: bool) -> Iterator[list[Layer]]:
    """The model without its last layers if they are fresh, then without other fresh modules."""
    first = ours
    while (backbone or len(first) > count) and first[-1].fresh:
        first = first[:-1]
    yield first
    ours = first if backbone else ours
    names = list(dict.fromkeys(layer.fresh for layer in ours if layer.fresh))
    counts = range(1, len(names) + 1) if 2 ** len(names) <= _MOST_INSERTIONS else [len(names)]
    for inserted in (chosen for n in counts for chosen in combinations(names, n)):
        layers = [layer for layer in ours if layer.fresh not in inserted]
        if layers != first and (backbone or len(layers) == count):
            yield layers


def check_rest(used: list[Layer], theirs: list[Layer], backbone: bool, own_names: bool) -> None:
    """Refuses layers that are left over, unless the model is the first part of their network."""
    modules = {layer.path[: n + 1] for layer in used for n in range(len(layer.path))}
    read = set(used)
    rest = [layer for layer in theirs if layer not in read]
    attending = jobs(rest)
    for layer in rest:
        if _lengthens_a_stage(layer, modules, own_names) or (
            layer in attending and _follows_a_block(layer, modules)
        ):
            raise ArchError(
                f"the checkpoint's {layer.main} is in a block that the model's stage lacks",
                "the checkpoint is of a deeper network",
            )
        if not backbone:
            raise Misfit.left_over(layer)


def _follows_a_block(layer: Layer, used: set[Path]) -> bool:
    """Whether the innermost numbered module around a layer comes after one that is used."""
    for depth in reversed(range(len(layer.path) - 1)):
        if numbered := place(layer.path[depth]):
            return (*layer.path[:depth], f"{numbered.series}{numbered.number - 1}") in used
    return False


def _lengthens_a_stage(layer: Layer, used: set[Path], own_names: bool) -> bool:
    """Whether an unused layer is in the next block of a stage that is used.

    In foreign names a stage is numbered too, as in `layer1.2`; `features.12` may be any layer.
    """
    depth = next((n for n in range(len(layer.path)) if layer.path[: n + 1] not in used), 0)
    if not 0 < depth < len(layer.path) - 1:
        return False
    stage, block = layer.path[depth - 1 : depth + 1]
    if own_names:
        return block.isdigit()
    numbered = place(block)
    if not numbered or not place(stage):
        return False
    return (*layer.path[:depth], f"{numbered.series}{numbered.number - 1}") in used


def new_modules(ours: list[Layer], theirs: list[Layer]) -> list[str]:
    """The modules that an earlier form of the model lacked, if the checkpoint is of one."""
    earlier = same_names(without_extras(theirs, ours), ours)
    if not earlier or 2 * len(earlier) < len(ours):
        return []
    had = {x.path[: n + 1] for x in earlier.values() for n in range(len(x.path))}
    start = len(common_path(ours))
    new = (
        next((x.path[:n] for n in range(start + 1, len(x.path)) if x.path[:n] not in had), x.path)
        for x in ours
        if x.path not in had and not x.fresh
    )
    return [".".join(path) for path in dict.fromkeys(new)]
