"""What can be known of the running order of a module's children.

A reading splits the children into runs. The order within each run is known; how the runs
interleave is not. Readings come in tiers, and a later tier departs further from what the file says.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from archdsl.runtime.weights.agreement import Agreement
from archdsl.runtime.weights.conventions import RUNNING_ORDER, rows_among
from archdsl.runtime.weights.layers import Size
from archdsl.runtime.weights.modules import Module, by_number
from archdsl.runtime.weights.names import SHORTCUTS, place

_NORM = re.compile(r"^(bn|norm)(?=\d+$)")


class Run(NamedTuple):
    members: tuple[Module, ...]
    reversible: bool = False


Reading: TypeAlias = tuple[Run, ...]


class _Pair(Module):
    """A convolution and the norm of its number, in the place of the convolution."""


@dataclass(frozen=True)
class Rules:
    agreement: Agreement
    in_order: bool
    """Whether the file lists its layers as their module did."""
    paired: bool = False
    """Whether `bn1` must be next to `conv1`."""
    whole_blocks: bool = False
    """Whether a numbered module with attention must not straddle one of the model's."""
    fixed: Mapping[object, tuple[str, ...]] = field(default_factory=dict)
    """The order of the children, for modules of these patterns."""

    def tiers(self, module: Module) -> list[list[Reading]]:
        if len(module.children) == 1:
            return [[(Run(tuple(module.children.values())),)]]
        module = _in_running_order(module)
        saved = (Run(tuple(module.children.values())),)
        if self.fixed and (names := self.fixed.get(module.pattern())):
            return [[(Run(tuple(module.children[name] for name in names)),)]]
        if not self.in_order:
            module = _in_pairs(module, adjacent=False) if self.paired else module
            return [[reading] for reading in self._without_the_file(module)]
        if isinstance(module, _Pair) or _is_layer_and_norm(module):
            return [[saved]]
        pairs = _in_pairs(module, adjacent=True)
        tiers = [_tokens_free(module), _side_parts_free(module), *self._without_the_file(pairs)]
        if self._numbers_contradict(module):
            return [tiers[:3], tiers[3:]]
        return [[reading] for reading in tiers]

    def _without_the_file(self, module: Module) -> list[Reading]:
        """In the last, lists may run backwards and the libraries' order does not hold."""
        return [
            self._by_series(module),
            self._with_lists_opened(module),
            self._with_lists_opened(module, free=True),
        ]

    def _numbers_contradict(self, module: Module) -> bool:
        """Whether the file and the numbers give two orders, with reason to believe either."""
        for name, members in module.series().items():
            rising = by_number(members)
            if members != rising and (
                members != rising[::-1] or self.agreement.rises(name, members, module)
            ):
                return True
        return False

    def _by_series(self, module: Module, free: bool = False) -> Reading:
        """`conv1` comes before `conv2`, but `up1` may come before or after `up2`."""
        numbered = [
            Run(tuple(by_number(members)), not self.agreement.rises(name, members, module))
            for name, members in module.series().items()
        ]
        rows = [] if free else rows_among(module.children, RUNNING_ORDER)
        listed = {name for row in rows for name in row}
        rows += [[name] for name in module.children if not place(name) and name not in listed]
        return (*numbered, *(Run(tuple(module.children[name] for name in row)) for row in rows))

    def _with_lists_opened(self, module: Module, free: bool = False) -> Reading:
        """Lists may run in step, as when one holds each level's boxes and another its classes."""
        lists = {name: child for name, child in module.children.items() if child.is_list}
        if module.is_list or not lists:
            return self._by_series(module, free)
        rest = Module(module.name, module.path)
        rest.children = {name: c for name, c in module.children.items() if name not in lists}
        opened = [Run(tuple(by_number(list(c.children.values()))), free) for c in lists.values()]
        return (*self._by_series(rest, free), *opened)


def _in_running_order(module: Module) -> Module:
    """The module with `k_proj`, `v_proj` and `q_proj` or the like put in order, in their places."""
    rows = rows_among(module.children, RUNNING_ORDER)
    if not rows:
        return module
    names = list(module.children)
    for row in rows:
        for position, name in zip(sorted(map(names.index, row)), row, strict=True):
            names[position] = name
    ordered = Module(module.name, module.path)
    ordered.children = {name: module.children[name] for name in names}
    return ordered


def _tokens_free(module: Module) -> Reading:
    """As saved, but a module lists a class token or positions first, wherever they run."""
    runs: dict[object, list[Module]] = {None: []}
    for child in module.children.values():
        runs.setdefault(_token_size(child), []).append(child)
    return tuple(Run(tuple(members)) for members in runs.values())


def _token_size(module: Module) -> Size | None:
    layer = module.leaf
    if layer and layer.is_bare and layer.main.tensor.dim() > 2 and len(layer.main.tensor) == 1:
        return layer.size
    return None


def _side_parts_free(module: Module) -> Reading:
    """A block may list its shortcut or its scales anywhere. Scales of one size stay in order."""
    main: list[Module] = []
    side: dict[object, list[Module]] = {}
    for child in module.children.values():
        if child.name in SHORTCUTS:
            side[child] = [child]
        elif child.leaf and (child.leaf.is_scale or _token_size(child)):
            side.setdefault(child.leaf.size, []).append(child)
        else:
            main.append(child)
    return tuple(Run(tuple(members)) for members in (main, *side.values()))


def _is_layer_and_norm(module: Module) -> bool:
    """Such a module is in running order: the other order is another network.

    That is unless the norm cannot follow the layer, as in Swin's patch merging.
    """
    leaves = [child.leaf for child in module.children.values()]
    layers = [leaf for leaf in leaves if leaf and not leaf.is_scale]
    if not len(leaves) == len({layer.kind[1] for layer in layers}) == 2:
        return False
    first, second = (layer.main.tensor for layer in layers)
    return first.dim() != 2 or len(first) == second.numel()


def _in_pairs(module: Module, adjacent: bool) -> Module:
    """The module with `bn1` joined to `conv1`; with `adjacent`, only where they were saved so."""
    if len(module.children) <= 2:
        return module
    index = {name: i for i, name in enumerate(module.children)}
    paired = Module(module.name, module.path)
    paired.children = dict(module.children)
    for name in module.children:
        partner = _NORM.sub("conv", name)
        if partner == name or partner not in index or isinstance(paired.children[partner], _Pair):
            continue
        if not adjacent or abs(index[name] - index[partner]) == 1:
            pair = _Pair(partner, module.path)
            pair.children = {
                n: module.children[n] for n in sorted((name, partner), key=index.__getitem__)
            }
            paired.children[partner] = pair
            del paired.children[name]
    return paired
