"""The source's module calls as a tree of groups, with the shared weights declared in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from archdsl.capture import Scope
from archdsl.importer.structure.forms import USE, Node, Wire, lineage, read_counts
from archdsl.ir.shapes import Shape

_LAYOUTS = ("rearrange", "tokens", "grid", "to_map")


@dataclass(eq=False)
class Group:
    """An unbroken stretch of one module call. One that `declares` weights is their one chain."""

    scope: Scope
    items: list[Node | Group] = field(default_factory=list)
    inputs: list[Wire] = field(default_factory=list)
    outputs: list[Wire] = field(default_factory=list)
    declares: Wire | None = None

    def groups(self) -> Iterator[Group]:
        """Itself and all inside it, each after those that it holds."""
        for item in self.items:
            if isinstance(item, Group):
                yield from item.groups()
        yield self

    def nodes(self) -> list[Node]:
        return [
            n for item in self.items for n in ([item] if isinstance(item, Node) else item.nodes())
        ]


def is_weights(wire: Wire) -> bool:
    return not wire.shape


def nest(nodes: list[Node], results: Iterable[Wire], root: Scope, flat: bool) -> Group:
    """With `flat`, the only groups besides the root are those of shared weights."""
    stack = [tree := Group(root)]
    for node in nodes:
        scopes, depth = [] if flat else lineage(node.scope)[1:], 0
        while depth < min(len(scopes), len(stack) - 1) and stack[depth + 1].scope is scopes[depth]:
            depth += 1
        del stack[depth + 1 :]
        for scope in scopes[depth:]:
            stack[-1].items.append(group := Group(scope))
            stack.append(group)
        stack[-1].items.append(node)
    reads = read_counts(nodes, results)
    _find_ports(tree, reads)
    _move_strays(tree, reads)
    while _move_layout_steps(tree):
        _find_ports(tree, reads)
    if any(node.tie for node in nodes):
        _Sharing(tree, reads).declare(tree)
        _find_ports(tree, reads)
    return tree


def _find_ports(group: Group, total: Counter[Wire]) -> tuple[Counter[Wire], Counter[Wire]]:
    """How often it reads each of its inputs, and each of its outputs."""
    reads, made = Counter[Wire](), []
    for item in group.items:
        if isinstance(item, Node):
            reads.update(item.inputs.values())
            made.append(item.output)
        elif item.declares:
            made.append(item.declares)
        else:
            for counts in _find_ports(item, total):
                reads.update(counts)
            made += item.outputs
    group.outputs = [wire for wire in made if reads[wire] < total[wire]]
    inner = Counter({wire: reads[wire] for wire in group.outputs})
    for wire in made:
        reads.pop(wire, None)
    group.inputs = [*reads]
    return reads, inner


def _move_strays(parent: Group, total: Counter[Wire]) -> None:
    """Moves out of each module the steps without weights that would give it further outputs.

    A step that is needed twice is listed only once, in the module that needed it first.
    """
    items: list[Node | Group] = []
    for group in parent.items:
        if isinstance(group, Node):
            items.append(group)
            continue
        _move_strays(group, total)
        before, after = _strays(group) if len(group.outputs) > 1 else ([], [])
        if before or after:
            moved = {*before, *after}
            group.items = [item for item in group.items if item not in moved]
            _find_ports(group, total)
        items += [*before, group, *after]
    parent.items = items


def _strays(group: Group) -> tuple[list[Node], list[Node]]:
    """The steps that read only its inputs and can go before it, and those that can go after."""
    light = [n for n in group.items if isinstance(n, Node) and n.step and not n.step.weights]
    light = [node for node in light if node.op and node.op.category not in ("dropout", "opaque")]
    known, wanted, early = set(group.inputs), set(group.outputs), list[Node]()
    for node in light:
        if known.issuperset(node.inputs.values()):
            known.add(node.output)
    for node in reversed(light) if wanted - known else ():
        if node.output in known and node.output in wanted:
            wanted.update(node.inputs.values())
            early.insert(0, node)
    read = {wire for item in group.items for wire in _read_by(item)}
    given = set(group.outputs) - known
    ends = [node for node in light if node.inputs and node.output in given - read]
    return early, [node for node in ends if given.issuperset(node.inputs.values())]


def _layout_step(group: Group, end: int) -> Node | None:
    """Its first or last step, if that only rearranges what all the rest work on, or give."""
    node, others = group.items[end], group.items[1:] if end == 0 else group.items[:-1]
    if not (others and isinstance(node, Node) and node.op and node.op.name in _LAYOUTS):
        return None
    read = {wire for item in others for wire in _read_by(item)}
    fits = (
        node.output not in group.outputs
        if end == 0
        else (group.outputs, len(node.inputs)) == ([node.output], 1)
    )
    return node if fits and node.inputs[""] not in read else None


def _move_layout_steps(tree: Group) -> bool:
    """A change of layout at one end of only some instances of a class is their caller's."""
    groups = [*tree.groups()]
    found = {(group, end): _layout_step(group, end) for group in groups[:-1] for end in (0, -1)}
    without = {(type(group.scope.module), end) for (group, end), node in found.items() if not node}
    moved = {
        key: n for key, n in found.items() if n and (type(key[0].scope.module), key[1]) in without
    }
    for parent in groups if moved else ():
        items: list[Node | Group] = []
        for item in parent.items:
            if isinstance(item, Group) and (node := moved.get((item, 0))):
                item.items.remove(node)
                items += [node, item]
            elif isinstance(item, Group) and (node := moved.get((item, -1))):
                item.items.remove(node)
                items += [item, node]
            else:
                items.append(item)
        parent.items = items
    return bool(moved)


def _read_by(item: Node | Group) -> Iterable[Wire]:
    return item.inputs if isinstance(item, Group) else item.inputs.values()


class _Sharing:
    """Weights are shared as the largest module whose every call is the same and uses them all."""

    def __init__(self, tree: Group, reads: Counter[Wire]) -> None:
        self._reads, nodes = reads, tree.nodes()
        uses = Counter([node.tie for node in nodes if node.tie])
        self._keys: dict[Node | Group, Hashable] = {node: node.tie for node in nodes if node.tie}
        alike: dict[Hashable, list[Group]] = {}
        for group in tree.groups():
            if len(group.inputs) <= 1 == len(group.outputs) and (key := _whole(group)):
                alike.setdefault(key, []).append(group)
        for key, groups in alike.items():
            if all(uses[node.tie] == len(groups) for node in groups[0].nodes() if node.tie):
                self._keys |= dict.fromkeys(groups, key)
        self._total = Counter[Hashable]()
        self._count(tree)
        self._declared: dict[Hashable, Group] = {}

    def _count(self, group: Group) -> None:
        for item in group.items:
            if item in self._keys:
                self._total[self._keys[item]] += 1
            elif isinstance(item, Group):
                self._count(item)

    def declare(self, group: Group) -> Counter[Hashable]:
        """Declares the weights that only this group uses. Returns its uses of the others."""
        used = Counter[Hashable]()
        for place, item in enumerate(group.items):
            if item in self._keys:
                group.items[place] = self._use(item, self._keys[item])
                used[self._keys[item]] += 1
            elif isinstance(item, Group):
                used += self.declare(item)
        own = [key for key, count in used.items() if count == self._total[key]]
        group.items[:0] = [self._declared[key] for key in own]
        return Counter({key: count for key, count in used.items() if count < self._total[key]})

    def _use(self, item: Node | Group, key: Hashable) -> Node:
        if isinstance(item, Node):
            item = Group(item.scope, [item], [*item.inputs.values()], [item.output])
        if key not in self._declared:
            item.declares = Wire(Shape(), name=item.scope.path)
            self._declared[key] = item
        weights = self._declared[key].declares
        assert weights
        self._reads[weights] += 1
        inputs = dict(zip([""], item.inputs, strict=False)) | {"weights": weights}
        return Node(USE, inputs, item.outputs[0], item.scope)


def _whole(group: Group) -> Hashable:
    """Equal for calls of one module that are wired alike. None if one has weights of its own."""
    nodes = group.nodes()
    if not any(node.tie for node in nodes):
        return None
    if any(not node.tie and (not node.step or node.step.weights) for node in nodes):
        return None
    places = {node.output: place for place, node in enumerate(nodes)}
    steps = [
        (n.callee, n.tie, *n.options.values(), *[places.get(wire) for wire in n.inputs.values()])
        for n in nodes
    ]
    return type(group.scope.module), *steps
