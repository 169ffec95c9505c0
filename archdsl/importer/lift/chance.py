"""Dropout, stochastic depth and noise."""

from __future__ import annotations

from math import isclose
from typing import NamedTuple

from archdsl.capture import Value
from archdsl.importer.lift.arithmetic import applied, binary_name
from archdsl.importer.lift.arranging import as_in_source
from archdsl.importer.lift.flow import KEEPS_VALUES, RESHAPES, Flow, Source, name_of
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.views import Refusal, View, flat, unbatched
from archdsl.ir.ops.activations import Dropout, DropPath, Noise
from archdsl.ir.ops.elementwise import OverNumber
from archdsl.ir.shapes import Map


class Draw(NamedTuple):
    """`scale` with probability `chance`, or else 0. With no chance, `scale` + a uniform draw."""

    chance: float | None
    scale: float


def _draw(flow: Flow, value: Value) -> Draw | None:
    call = flow.maker[value]
    name, args = binary_name(name_of(call)), [*call.args, *call.kwargs.values()]
    if name in ("rand", "rand_like") or (name == "uniform" and args[1:] in ([], [0, 1])):
        return Draw(None, 0)
    if call.name == "bernoulli_":
        return Draw(flow.number(args[1]) if args[1:] else 0.5, 1)
    if name == "bernoulli" and (table := flow.constant(args[0])) is not None:
        chances = table.unique()
        return (
            Draw(flow.number(args[1]) if args[1:] else round(float(chances[0]), 7), 1)
            if len(chances) == 1 or args[1:]
            else None
        )
    drawn = [each for each in call.inputs if flow.source(each) == Source.CHANCE]
    draw = _draw(flow, drawn[0]) if len(drawn) == 1 else None
    if not draw or name in KEEPS_VALUES | RESHAPES:
        return draw
    if draw.chance is None and name == "floor" and 0 <= draw.scale <= 1:
        return Draw(draw.scale, 1)
    number = flow.number(args[args[0] is drawn[0]]) if len(args) == 2 else None
    if number is None or (args[0] is not drawn[0] and name not in ("add", "mul")):
        return None
    if draw.chance is not None:
        return {
            "mul": Draw(draw.chance, draw.scale * number),
            "div": Draw(draw.chance, draw.scale / (number or 1)),
        }.get(name)
    below = number - draw.scale
    rules = {"add": Draw(None, draw.scale + number), "lt": Draw(below, 1), "le": Draw(below, 1)}
    return (rules | {"gt": Draw(1 - below, 1), "ge": Draw(1 - below, 1)}).get(name)


@rule("mul", priority=1)
def masked(lifter: Lifter, input: object, other: object) -> View | None:
    flow = lifter.flow
    pairs = [
        (a, b)
        for a, b in [(input, other), (other, input)]
        if isinstance(b, Value) and isinstance(a, Value)
    ]
    pairs = [(a, b) for a, b in pairs if flow.source(b) == Source.CHANCE]
    if not pairs:
        return None
    if not lifter.training:
        raise Refusal("draws random numbers in evaluation")
    tensor, mask = pairs[0]
    draw, view = _draw(flow, mask), lifter.view(tensor)
    if not draw or not draw.chance or not 0 < draw.chance <= 1 or len(flow.readers[mask]) > 1:
        raise Refusal("draws random numbers in a way that is neither dropout nor stochastic depth")
    if (step := lifter.made_by(view, OverNumber)) and step.scope is lifter.call.scope:
        view, draw = (
            view.on(step.inputs[0]),
            Draw(draw.chance, draw.scale / step.op.values["number"]),
        )
    assert draw.chance
    p, rescales = round(1 - draw.chance, 15), isclose(draw.scale * draw.chance, 1, rel_tol=1e-6)
    shape = (1,) * (len(view.axes) - len(mask.shape)) + mask.shape
    atoms = flat([group for group, size in zip(view.axes, shape, strict=True) if size > 1])
    if not unbatched(atoms) and (rescales or draw.scale == 1):
        return applied(lifter, view, DropPath(p=p, per_sample=bool(atoms), rescale=rescales))
    if shape == view.shape and rescales and not view.repeated:
        return applied(lifter, view, Dropout(p=p))
    raise Refusal("drops parts of a tensor in a way that is neither dropout nor stochastic depth")


@rule("randn_like")
def noise(lifter: Lifter, input: Value) -> View | None:
    view = lifter.view(input)
    return None if view.repeated else applied(lifter, view, Noise())


@rule("dropout dropout1d dropout2d dropout3d")
def dropout(
    lifter: Lifter,
    input: Value,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> View | None:
    view, name = lifter.view(input), name_of(lifter.call)
    if not (p and training and train):
        return view
    if not lifter.training:
        raise Refusal("keeps its dropout on in evaluation")
    if view.repeated or lifter.flow.source(input) != Source.INPUT:
        raise Refusal("has dropout on a tensor that all samples share")
    if name == "dropout" or (name == "dropout2d" and len(view.axes) == 2):
        return applied(lifter, view, Dropout(p=p))
    if len(view.axes) != int(name[-2]) + 2 and (name, len(view.axes)) != ("dropout2d", 3):
        return None
    view = as_in_source(lifter, view, Map)
    return view.on(lifter.emit(Dropout(p=p, channels=True), view.tensor))
