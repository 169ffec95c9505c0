"""A checkpoint's module names as a tree, and what can be known of the order of each one's children.

A rule splits a module's children into sequences. The order within each is known; how they
interleave is not.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import TypeAlias

from archdsl.diagnostics import ArchError
from archdsl.runtime.weights.layers import COUNTER, Layer

SHORTCUTS = frozenset(["shortcut", "downsample", "identity_conv", "proj", "skip", "skipbn"])
_NUMBERED = re.compile(r"(.*?)(\d{1,9})([a-z]?)")
_NORM = re.compile(r"^(bn|norm)(?=\d+$)")
_MOST_LEVELS = 100


class Module:
    """A layer is the child named "" of the module that holds its tensors."""

    def __init__(self, name: str, path: tuple[str, ...], layer: Layer | None = None) -> None:
        self.name, self.path, self.layer = name, path, layer
        self.children: dict[str, Module] = {}

    def walk(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def pattern(self) -> tuple[str, frozenset[str]]:
        """What the repeats of one block have in common."""
        return re.sub(r"\d+", "#", ".".join(self.path)), frozenset(self.children)


Rule: TypeAlias = Callable[[Module], list[list[Module]]]


def module_tree(layers: list[Layer]) -> Module:
    root = Module("", ())
    for layer in layers:
        if len(layer.path) > _MOST_LEVELS or "" in layer.path:
            raise ArchError(f"`{layer.main.key[:200]}` in the checkpoint is not a tensor's name")
        module = root
        for name in layer.path:
            module = module.children.setdefault(name, Module(name, (*module.path, name)))
        module.children[""] = Module("", layer.path, layer)
    return root


def series(name: str) -> tuple[str, int, str] | None:
    """`inception4b` as its series, `inception`, and its place in that."""
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2]), match[3]) if match else None


def as_saved(module: Module) -> list[list[Module]]:
    return [list(module.children.values())]


def as_saved_but_side_parts(module: Module) -> list[list[Module]]:
    """A block may register its shortcut or its scale anywhere."""
    main: list[Module] = []
    sequences = [main]
    for child in module.children.values():
        own = child.children.get("", child).layer
        if child.name in SHORTCUTS or (own and own.is_scale):
            sequences.append([child])
        else:
            main.append(child)
    return sequences


def by_number(module: Module) -> list[list[Module]]:
    """`conv1` comes before `conv2`."""
    known: dict[object, list[Module]] = {}
    for child in sorted(module.children.values(), key=lambda c: series(c.name) or ("", 0, "")):
        place = series(child.name)
        known.setdefault(place[0] if place else child, []).append(child)
    return list(known.values())


def by_number_in_pairs(module: Module) -> list[list[Module]]:
    """As `by_number`, and `bn1` is next to `conv1`."""
    paired = Module(module.name, module.path)
    paired.children = dict(module.children)
    for name, norm in module.children.items():
        partner = _NORM.sub("conv", name)
        if partner != name and partner in paired.children and len(module.children) > 2:
            pair = Module(partner, module.path)
            pair.children = {partner: paired.children[partner], name: norm}
            paired.children[partner] = pair
            del paired.children[name]
    return by_number(paired)


def kept_its_order(root: Module, layers: list[Layer]) -> bool:
    """Whether the layers can be as a module listed them, rather than sorted or rearranged."""
    modules = list(root.walk())
    if [module.path for module in modules if module.layer] != [layer.path for layer in layers]:
        return False
    keys = [e.key for layer in layers for role, e in layer.entries.items() if role != COUNTER]
    roles = [[role for role in layer.entries if role in ("weight", "bias")] for layer in layers]
    if keys == sorted(keys) or ["bias", "weight"] in roles:
        return False
    for module in modules:
        place = {child: index for index, child in enumerate(module.children.values())}
        if any(known != sorted(known, key=place.__getitem__) for known in by_number(module)):
            return False
    return True
