"""Passes over the steps that make them read as a person writes them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod

from archdsl.capture import Scope
from archdsl.importer.lift.flow import enclosing, permuted_weight, reshaped_weight, rows
from archdsl.importer.lift.lifter import Sides
from archdsl.importer.listing import Listing, Step, Tensor
from archdsl.ir.ops.attention import Attend
from archdsl.ir.ops.axes import Slice
from archdsl.ir.ops.channels import ChannelSlice, Flatten, Reshape
from archdsl.ir.ops.merges import Add, Concat
from archdsl.ir.ops.patterned import Rearrange
from archdsl.ir.ops.pools import GlobalAvgPool
from archdsl.ir.ops.resizing import Crop, Resize
from archdsl.ir.ops.sources import ConstantTable, Indices, Parameter
from archdsl.ir.ops.tokens import ToGrid, ToMap, ToTokens
from archdsl.ir.ops.weighted import Conv, Linear
from archdsl.ir.patterns import names_in, resolved
from archdsl.ir.shapes import Map, Tokens, Vector

SOURCES = Parameter, ConstantTable, Indices
_KINDS: dict[type, str] = {Vector: "auto", Map: "map", Tokens: "tokens"}
_BY_POSITION = ("activation", "arithmetic", "dropout", "norm")
_ALSO_BY_POSITION = "linear add mul concat channel_slice plus minus product quotient channel_mean"


def readers_of(listing: Listing) -> dict[Tensor, list[Step | None]]:
    """None is the caller."""
    readers: dict[Tensor, list[Step | None]] = {t: [None] for t in listing.outputs.values()}
    for step in listing.steps:
        for tensor in step.inputs:
            readers.setdefault(tensor, []).append(step)
    return readers


def prune(listing: Listing) -> None:
    needed, kept = set(listing.outputs.values()), []
    for step in reversed(listing.steps):
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.update(step.inputs)
    listing.steps = kept[::-1]


def _redirect(listing: Listing, new: Mapping[Tensor, Tensor]) -> None:
    def final(tensor: Tensor) -> Tensor:
        return final(new[tensor]) if tensor in new else tensor

    for step in listing.steps:
        step.inputs = tuple(map(final, step.inputs))
    listing.outputs = {name: final(tensor) for name, tensor in listing.outputs.items()}
    prune(listing)


def _channels_taken(step: Step | None, width: int) -> list[int]:
    op = step and step.op
    if isinstance(op, ChannelSlice):
        return list(range(op.start, op.stop))
    if not isinstance(op, Slice) or op.along != "channels":
        return []
    size = width // op.groups
    own = range(size)[op.start : op.stop or None : op.stride]
    return [group * size + place for group in range(op.groups) for place in own]


def split_joint_layers(listing: Listing) -> None:
    """A layer that makes queries, keys and values at once becomes one for each."""
    readers, parts, same = readers_of(listing), dict[Step, list[Step]](), dict[Tensor, Tensor]()

    def attends(step: Step | None, depth: int) -> bool:
        if not step or isinstance(step.op, Attend):
            return bool(step)
        after = (
            readers.get(step.outputs[0], ())
            if depth and not isinstance(step.op, Conv | Linear)
            else ()
        )
        return any(attends(each, depth - 1) for each in after)

    gone = set()
    for step in listing.steps:
        op, tensor = step.op, step.outputs[0]
        if not isinstance(op, Linear | Conv | Concat) or op.values.get("groups", 1) > 1:
            continue
        slices = [each for each in readers[tensor] if each]
        taken = [_channels_taken(each, tensor.shape.channels) for each in readers[tensor]]
        if not all(taken) or not any(attends(each, 8) for each in slices):
            continue
        if sorted([place for own in taken for place in own]) != list(range(tensor.shape.channels)):
            continue
        pairs = sorted(zip(taken, slices, strict=True), key=lambda pair: pair[0])
        if isinstance(op, Concat):
            widths = [each.shape.channels for each in step.inputs]
            in_order = [place for own, _ in pairs for place in own] == list(range(sum(widths)))
            if in_order and [len(own) for own, _ in pairs] == widths:
                same |= {s.outputs[0]: t for (_, s), t in zip(pairs, step.inputs, strict=True)}
            continue
        gone.update(slices)
        parts[step] = [
            Step(
                op.with_values({"features" if isinstance(op, Linear) else "width": len(own)}),
                step.inputs,
                each.outputs,
                step.scope,
                {name: rows(stored, own) for name, stored in step.weights.items()},
            )
            for own, each in pairs
        ]
    listing.steps = [new for s in listing.steps if s not in gone for new in parts.get(s, [s])]
    _redirect(listing, same)


def _works_by_position(step: Step) -> bool:
    if "over" in step.op.values:
        return bool(step.op.values["over"] == "channels")
    return step.op.category in _BY_POSITION or step.op.name in _ALSO_BY_POSITION.split()


def keep_maps(listing: Listing) -> None:
    """Where the channels go last only for layers that work at each position, they stay first."""
    readers, same = readers_of(listing), dict[Tensor, Tensor]()
    maker = {tensor: step for step in listing.steps for tensor in step.outputs}
    seen: set[Tensor] = set()
    for entry in list(listing.steps):
        if not isinstance(entry.op, ToGrid | ToTokens) or entry.outputs[0] in seen:
            continue
        sides, tensors, steps = entry.inputs[0].shape.sides, [entry.outputs[0]], dict[Step, str]()
        seen.add(entry.outputs[0])
        for tensor in tensors:
            for step in [maker.get(tensor), *readers[tensor]]:
                role = _role(step, tensor, sides)
                steps[step or entry] = role if step and steps.get(step, role) else ""
                if step and role == "inside":
                    new = [
                        t
                        for t in step.inputs + step.outputs
                        if type(t.shape) is Tokens and t not in seen
                    ]
                    seen.update(new)
                    tensors += dict.fromkeys(new)
        if not sides or not all(steps.values()):
            continue
        for tensor in tensors:
            tensor.shape = Map.of(tensor.shape.channels, sides)
        for step, role in steps.items():
            if role == "border":
                same[step.outputs[0]] = step.inputs[0]
            elif role == "pool":
                pooled = Tensor(step.op.infer(step.inputs[0].shape))
                flatten = Step(Flatten(), (pooled,), step.outputs, step.scope)
                step.outputs = (pooled,)
                listing.steps.insert(listing.steps.index(step) + 1, flatten)
            elif isinstance(step.op, Linear):
                shape = step.inputs[0].shape
                step.op = Conv(width=step.op.features, kernel=(1,), bias=step.op.bias).fitted(shape)
                weight = reshaped_weight(step.weights["weight"], step.op.weights(shape)["weight"])
                step.weights = {**step.weights, "weight": weight}
    _redirect(listing, same)


def _role(step: Step | None, tensor: Tensor, sides: tuple[int, ...]) -> str:
    """What a step is to tokens that could be a map with these sides. Empty if it bars that."""
    if not step or prod(tensor.shape.positions) != prod(sides):
        return ""
    if isinstance(step.op, ToGrid | ToTokens | ToMap):
        if tensor not in (step.inputs[0], step.outputs[0]):
            return "indifferent"
        ends = [each.shape for each in (step.inputs[0], step.outputs[0]) if each is not tensor]
        return "border" if ends[0].sides == sides else ""
    if isinstance(step.op, Flatten) and prod(sides) == 1:
        return "indifferent"
    if isinstance(step.op, GlobalAvgPool):
        return "pool"
    return "inside" if _works_by_position(step) else ""


def shape_parameters(listing: Listing) -> None:
    """A parameter that is only used in another shape gets that shape."""
    readers = readers_of(listing)
    keys = [step.weights["weight"].key for step in listing.steps if isinstance(step.op, Parameter)]
    gone = set()
    for step in listing.steps:
        if not isinstance(step.op, Parameter) or keys.count(step.weights["weight"].key) > 1:
            continue
        while len(after := readers[step.outputs[0]]) == 1 and (move := after[0]):
            shape = move.outputs[0].shape
            if not isinstance(move.op, Rearrange | Reshape | Flatten) or type(shape) not in _KINDS:
                break
            stored = step.weights["weight"]
            if isinstance(move.op, Rearrange):
                (term,), result = resolved(move.op.pattern, [step.outputs[0].shape])
                given = dict(zip(move.op.names.split(), move.op.sizes, strict=False))
                sizes = [
                    given.get(name, size // prod([given.get(each, 1) for each in group]))
                    for group, size in zip(term, step.outputs[0].shape, strict=True)
                    for name in group
                ]
                order = [names_in(term).index(name) for name in names_in(result)]
                stored = permuted_weight(reshaped_weight(stored, tuple(sizes)), order)
            step.op, step.outputs = (
                step.op.with_values({"shape": shape[:], "kind": _KINDS[type(shape)]}),
                move.outputs,
            )
            step.weights = {"weight": reshaped_weight(stored, shape[:])}
            gone.add(move)
    listing.steps = [step for step in listing.steps if step not in gone]


def merge_sums(listing: Listing) -> None:
    """`a + b + c` is one sum."""
    readers = readers_of(listing)
    for before, step in zip(listing.steps, listing.steps[1:], strict=False):
        is_chain = type(before.op) is type(step.op) is Add and before.scope is step.scope
        if is_chain and before.outputs[0] is step.inputs[0] and len(readers[step.inputs[0]]) == 1:
            step.inputs = before.inputs + step.inputs[1:]
    prune(listing)


def _within(steps: Iterable[Step]) -> dict[Scope, dict[Tensor, int]]:
    """For each module call, the tensors that it touches, with the place of the last such step."""
    touched: dict[Scope, dict[Tensor, int]] = {}
    for place, step in enumerate(steps):
        own = [t for port, t in enumerate(step.inputs) if port not in step.op.size_ports]
        for scope in enclosing(step.scope):
            touched.setdefault(scope, {}).update(dict.fromkeys([*own, *step.outputs], place))
    return touched


def choose_likes(listing: Listing, sides: Mapping[Tensor, Sides]) -> None:
    """A step that reads only a size takes it from the nearest tensor that has it."""
    if not any(step.op.size_ports for step in listing.steps):
        return
    touched, made = _within(listing.steps), dict.fromkeys(listing.inputs.values(), -1)
    last, fixed = next(iter(made)), set[Tensor]()
    for place, step in enumerate(listing.steps):
        if isinstance(step.op, SOURCES):
            step.inputs = (last,)
        elif isinstance(step.op, ToMap | Resize | Crop) and step.inputs[1:]:
            wanted = sides.get(step.inputs[1])
            for scope in enclosing(step.scope):
                near = [
                    t
                    for t in touched[scope]
                    if t in made and t not in fixed and sides.get(t) == wanted
                ]
                near = [t for t in near if type(t.shape) is type(step.inputs[1].shape)]
                later = [t for t in near if touched[scope][t] > place]
                if wanted and near:
                    step.inputs = step.inputs[0], (later or near)[-1 if later else 0]
                    break
        made |= dict.fromkeys(step.outputs, place)
        if isinstance(step.op, SOURCES) or fixed.issuperset(step.inputs):
            fixed.update(step.outputs)
        else:
            last = step.outputs[0]
    prune(listing)
