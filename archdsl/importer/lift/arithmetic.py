"""Calls that work value by value."""

from __future__ import annotations

from itertools import groupby
from math import isfinite

from archdsl.capture import Value
from archdsl.importer.lift.arranging import (
    MOST_AXES,
    arranged,
    in_windows,
    out_of_windows,
    settled,
)
from archdsl.importer.lift.factoring import matched
from archdsl.importer.lift.flow import Source, name_of
from archdsl.importer.lift.lifter import Lifter, rule
from archdsl.importer.lift.moves import expanded
from archdsl.importer.lift.statics import table_view
from archdsl.importer.lift.views import (
    Group,
    Groups,
    Refusal,
    View,
    flat,
    has_batch,
    size_of,
    unbatched,
)
from archdsl.ir.op import Op
from archdsl.ir.ops import OPS
from archdsl.ir.ops import activations as act
from archdsl.ir.ops import elementwise as ew
from archdsl.ir.ops.merges import Add, Mul
from archdsl.ir.shapes import Map, Vector, Windows

_PLAIN = "relu relu6 selu silu mish hardswish hardsigmoid tanh sigmoid abs sqrt exp log sin cos"
_BINARY: dict[str, type[Op]] = {
    "add": ew.Plus,
    "sub": ew.Minus,
    "mul": ew.Product,
    "div": ew.Quotient,
    "pow": ew.Power,
    "maximum": ew.Maximum,
    "minimum": ew.Minimum,
}
_SPELLINGS = {"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div"}
_SPELLINGS |= {"truediv": "div", "idiv": "div", "ipow": "pow", "max": "maximum", "min": "minimum"}
_NUMBER_LAST: dict[str, type[Op]] = {
    "add": ew.PlusNumber,
    "sub": ew.MinusNumber,
    "div": ew.OverNumber,
    "pow": ew.ToPower,
    "maximum": ew.AtLeast,
    "minimum": ew.AtMost,
}
_NUMBER_FIRST = {"sub": ew.NumberMinus, "div": ew.NumberOver, "pow": ew.NumberToPower}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}
POINTWISE = frozenset(
    [
        *_PLAIN.split(),
        *_BINARY,
        *_SPELLINGS,
        "erf",
        "neg",
        "rsub",
        "rdiv",
        "clamp",
        "softplus",
        "hardtanh",
    ]
)


def applied(lifter: Lifter, view: View, *ops: Op) -> View:
    view = settled(lifter, view)
    for op in ops:
        view = view.on(lifter.emit(op, view.tensor))
    return view


def with_number(
    lifter: Lifter, name: str, view: View, number: float, is_first: bool = False
) -> View:
    if is_first and name in _NUMBER_FIRST:
        return applied(lifter, view, _NUMBER_FIRST[name](number=number))
    if _NEUTRAL.get(name) == number or (name in ("maximum", "minimum") and not isfinite(number)):
        return view
    op = act.Times(factor=number) if name == "mul" else _NUMBER_LAST[name].of({"number": number})
    return applied(lifter, view, op)


def parted(layout: Groups, *sets: Group) -> Groups:
    """With each axis cut where the atoms change in which of the sets they are."""

    def key(atom: object) -> list[bool]:
        return [atom in each for each in sets]

    parts = [tuple(run) for group in layout for _, run in groupby(group, key)]
    if len(parts) <= MOST_AXES:
        return tuple(parts)
    return tuple([tuple(run) for _, run in groupby(sorted(flat(layout), key=key), key)])


def combined(lifter: Lifter, name: str, first: View, second: View) -> View:
    rank = max(len(first.axes), len(second.axes))
    views = matched(lifter, [first.of_rank(rank), second.of_rank(rank)], [range(rank)] * 2)
    axes = tuple(
        [
            max(pair, key=lambda g: (has_batch(g), len(g)))
            for pair in zip(*[v.axes for v in views], strict=True)
        ]
    )

    for place in 0, 1:
        view, atoms = views[1 - place], unbatched(flat(views[1 - place].axes))
        is_cut = view.kind is Windows and flat(view.layout) == atoms
        if is_cut and views[place].kind is not Windows and {*flat(views[place].layout)} == {*atoms}:
            half = len(view.layout) // 2
            parts = flat(view.layout[:half]), flat(view.layout[half:-1]), view.channels
            views[place] = in_windows(lifter, views[place], *parts)

    def weight(view: View) -> tuple[object, ...]:
        is_laid_out, age = view.axes[1:] == view.layout, -lifter.time_of(view.tensor)
        return size_of(flat(view.layout)), has_batch(flat(view.axes)), is_laid_out, age

    place = int(weight(views[1]) > weight(views[0]))
    chief = views[place] = settled(lifter, views[place])
    other = views[1 - place]
    own, theirs = flat(chief.layout), flat(other.layout)
    is_along_channels = theirs == chief.channels or (not theirs and other.kind is Vector)
    if chief.kind is Windows and not is_along_channels:
        shrunk = tuple([g if set(g) <= set(theirs) else () for g in chief.layout])
        if other.kind is not Windows or other.layout != shrunk:
            chief = views[place] = out_of_windows(lifter, chief)
    layout, extra = chief.layout, tuple([atom for atom in theirs if atom not in own])
    pairs = list(zip(layout, other.layout, strict=False))
    is_alike = (chief.kind, len(layout)) == (other.kind, len(other.layout))
    if extra and is_alike and all(a == b or not (a or {*b} & {*own}) or not b for a, b in pairs):
        layout = tuple([a or b for a, b in pairs])
    elif extra or any(0 < len(set(group) & set(theirs)) < len(group) for group in layout):
        if extra and () in layout and extra in other.layout:
            empty = layout.index(())
            layout, extra = (*layout[:empty], extra, *layout[empty + 1 :]), ()
        layout = parted((*layout, extra), own, theirs)
    kind = Map if chief.kind is Vector else chief.kind
    channels = layout[0 if kind is Map else -1]
    tensors = []
    for view in views:
        real = flat(view.layout)
        wanted = tuple([group if group and group[0] in real else () for group in layout])
        is_vector = view.kind is Vector or (kind is Windows and view.kind is not Windows)
        is_vector |= view.kind is Map and (view.layout != wanted or kind is not Map)
        if view is not chief and is_vector and real in (channels, ()):
            wanted = (real,)
        tensors.append(arranged(lifter, view, kind, wanted).tensor)
    op = _BINARY[name]()
    shapes = [tensor.shape for tensor in tensors]
    if name in ("add", "mul") and shapes[0] == shapes[1]:
        op = Add() if name == "add" else Mul()
    elif name == "mul" and {*theirs} <= {*own} and all(shape.sides for shape in shapes):
        op = Mul() if set(theirs) in (set(channels), set(own) - set(channels)) else op
    return View(lifter.emit(op, *tensors), layout, axes)


def binary_name(name: str) -> str:
    return _SPELLINGS.get(name, name)


def _uniform(lifter: Lifter, value: object) -> float | None:
    table = lifter.flow.constant(value)
    if table is not None and table.numel() > 1 and bool((table == table.flatten()[0]).all()):
        return float(table.flatten()[0])
    return lifter.flow.number(value)


@rule(" ".join([*_BINARY, *_SPELLINGS]) + " rsub rdiv rtruediv rpow radd rmul")
def binary(
    lifter: Lifter,
    input: object,
    other: object = None,
    *,
    exponent: object = None,
    alpha: float = 1,
    rounding_mode: str | None = None,
) -> View | None:
    name, other = name_of(lifter.call), exponent if other is None else other
    if name in ("max", "min") and not isinstance(other, Value):
        return None
    if name.startswith("r"):
        name, input, other = name[1:], other, input
    name, out = binary_name(name), lifter.call.outputs[0]
    if rounding_mode or (
        out.dtype.is_complex
        or (lifter.flow.source(out) == Source.INPUT and not out.dtype.is_floating_point)
    ):
        raise Refusal("computes with integers or complex numbers")
    for is_first, (tensor, given) in enumerate([(input, other), (other, input)]):
        number = _uniform(lifter, given)
        if number is not None and isinstance(tensor, Value) and (alpha == 1 or not is_first):
            view = with_number(lifter, name, lifter.view(tensor), number * alpha, bool(is_first))
            twins = [n for n in lifter.twin.args if isinstance(n, int | float)]
            if twins and number not in twins and view.tensor in lifter.maker:
                lifter.hold(view.tensor)
            return expanded(lifter, view, out.shape, lifter.others)
    second = with_number(lifter, "mul", lifter.view(other), alpha)
    return combined(lifter, name, lifter.view(input), second)


@rule("addcmul")
def addcmul(lifter: Lifter, input: Value, tensor1: Value, tensor2: Value, value: float = 1) -> View:
    product = combined(lifter, "mul", lifter.view(tensor1), lifter.view(tensor2))
    return combined(lifter, "add", lifter.view(input), with_number(lifter, "mul", product, value))


@rule(_PLAIN)
def plain(lifter: Lifter, input: Value, inplace: bool = False) -> View:
    return applied(lifter, lifter.view(input), OPS[name_of(lifter.call)]())


@rule("neg negative square rsqrt reciprocal")
def simple(lifter: Lifter, input: Value) -> View:
    powers = {"square": 2, "rsqrt": -0.5, "reciprocal": -1}
    power = powers.get(name_of(lifter.call))
    return applied(lifter, lifter.view(input), ew.ToPower(number=power) if power else ew.Negative())


@rule("leaky_relu")
def leaky_relu(
    lifter: Lifter, input: Value, negative_slope: float = 0.01, inplace: bool = False
) -> View:
    return applied(lifter, lifter.view(input), act.LeakyRelu(slope=negative_slope))


@rule("elu celu")
def elu(lifter: Lifter, input: Value, alpha: float = 1, inplace: bool = False) -> View | None:
    return applied(lifter, lifter.view(input), act.Elu()) if alpha == 1 else None


@rule("gelu")
def gelu(lifter: Lifter, input: Value, approximate: str = "none") -> View:
    return applied(lifter, lifter.view(input), act.Gelu(approximate=approximate == "tanh"))


@rule("softplus")
def softplus(lifter: Lifter, input: Value, beta: float = 1, threshold: float = 20) -> View | None:
    return (
        applied(lifter, lifter.view(input), act.Softplus())
        if (beta, threshold) == (1, 20)
        else None
    )


@rule("hardtanh")
def hardtanh(
    lifter: Lifter, input: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> View:
    return clamp(lifter, input, min_val, max_val)


@rule("clamp_max")
def clamp_max(lifter: Lifter, input: Value, max: object) -> View:
    return clamp(lifter, input, max=max)


@rule("clamp clip clamp_min")
def clamp(lifter: Lifter, input: Value, min: object = None, max: object = None) -> View:
    view = lifter.view(input)
    if (min, max) == (0, 6):
        return applied(lifter, view, act.Relu6())
    for name, bound in ("maximum", min), ("minimum", max):
        if (number := lifter.flow.number(bound)) is not None:
            view = with_number(lifter, name, view, number)
        elif bound is not None:
            view = combined(lifter, name, view, lifter.view(bound))
    return view


@rule("log_sigmoid logsigmoid")
def log_sigmoid(lifter: Lifter, input: Value) -> View:
    return applied(lifter, lifter.view(input), ew.Negative(), act.Softplus(), ew.Negative())


@rule("masked_fill")
def masked_fill(lifter: Lifter, input: Value, mask: Value, value: object) -> View | None:
    flags, number = lifter.flow.constant(mask), lifter.flow.number(value)
    if flags is None or number is None or not isfinite(number):
        return None
    view = combined(lifter, "mul", lifter.view(input), table_view(lifter, (~flags).float()))
    if number:
        view = combined(lifter, "add", view, table_view(lifter, flags.double() * number))
    if lifter.flow.larger.get(mask, mask.shape)[-2:] != mask.shape[-2:]:
        lifter.hold(view.tensor)
    return view
