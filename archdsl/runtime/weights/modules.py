"""A state dict's module names as a tree."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import combinations, pairwise

from archdsl.runtime.weights.conventions import PARALLEL, rows_among
from archdsl.runtime.weights.layers import COUNTER, ROLES, Layer, Path, Size
from archdsl.runtime.weights.names import Place, place


class Module:
    """A layer is the child named "" of the module that holds its tensors."""

    def __init__(self, name: str, path: Path, layer: Layer | None = None) -> None:
        self.name, self.path, self.layer = name, path, layer
        self.children: dict[str, Module] = {}

    def walk(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def layers(self) -> list[Layer]:
        return [module.layer for module in self.walk() if module.layer]

    @property
    def leaf(self) -> Layer | None:
        """Its layer, if it holds nothing else."""
        return self.children[""].layer if list(self.children) == [""] else self.layer

    @property
    def is_list(self) -> bool:
        return len(self.children) > 1 and all(map(str.isdecimal, self.children))

    def pattern(self) -> tuple[str, frozenset[str]]:
        """What the repeats of one block have in common."""
        return re.sub(r"\d+", "#", ".".join(self.path)), frozenset(self.children)

    def series(self) -> dict[str, list[Module]]:
        """The numbered children of each series, as saved. A list's are in the series ""."""
        found: dict[str, list[Module]] = {}
        for child in self.children.values():
            if numbered := place(child.name):
                found.setdefault(numbered.series, []).append(child)
        return found


def module_tree(layers: list[Layer]) -> Module:
    root = Module("", ())
    for layer in layers:
        module = root
        for name in layer.path:
            if name not in module.children:
                module.children[name] = Module(name, (*module.path, name))
            module = module.children[name]
        module.children[""] = Module("", layer.path, layer)
    return root


def parallel_layers(layers: list[Layer]) -> Iterator[dict[Layer, str]]:
    """Each group of layers that is named as a row of `PARALLEL`, in its order, with their jobs."""
    for module in module_tree(layers).walk():
        for row in PARALLEL if len(module.children) > 1 else ():
            for names in rows_among(module.children, (row,)):
                firsts = (module.children[name].layers()[0] for name in names)
                yield {layer: job for layer, (job, *_) in zip(firsts, row, strict=True)}


def jobs(layers: list[Layer]) -> dict[Layer, str]:
    return {layer: job for group in parallel_layers(layers) for layer, job in group.items()}


def by_number(members: list[Module]) -> list[Module]:
    return sorted(members, key=lambda module: place(module.name) or Place("", 0, ""))


def sizes(members: list[Module]) -> tuple[Size, ...]:
    return tuple(sorted(layer.size for member in members for layer in member.layers()))


def twin_lists(root: Module) -> Iterator[tuple[Module, Module]]:
    """Lists of one length side by side, unless they are numbered as `layer1` and `layer2` are."""
    for module in root.walk():
        lists = [
            child
            for child in module.children.values()
            if child.is_list and all(str(i) in child.children for i in range(len(child.children)))
        ]
        for a, b in combinations([] if module.is_list else lists, 2):
            x, y = place(a.name), place(b.name)
            if len(a.children) == len(b.children) and not (x and y and x.series == y.series):
                yield a, b


def kept_its_order(layers: list[Layer]) -> bool:
    """Whether the layers can be as a module listed them, rather than sorted or rearranged."""
    root = module_tree(layers)
    if root.layers() != layers or any(layer.scattered for layer in layers):
        return False
    keys = [e.key for layer in layers for role, e in layer.entries.items() if role != COUNTER]
    for spelling in (keys, [key.lower() for key in keys], [_padded(key) for key in keys]):
        # A few names, such as `encoder` and `decoder`, often run backwards by chance.
        if sorted(spelling) == spelling or (len(layers) > 3 and sorted(spelling)[::-1] == spelling):
            return False
    for layer in layers:
        roles = [role for role in layer.entries if role != COUNTER]
        if any(ROLES.index(a) > ROLES.index(b) for a, b in pairwise(roles)):
            return False
    indexed = (module.series().get("", []) for module in root.walk())
    return all(members == by_number(members) for members in indexed)


def _padded(key: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), key)
