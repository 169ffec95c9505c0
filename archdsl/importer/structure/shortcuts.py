"""Makes the residuals of a class's instances alike, with the library's shortcuts where they fit."""

from __future__ import annotations

from archdsl.importer.structure.forms import (
    NONE,
    RESIDUAL,
    Body,
    Callee,
    Form,
    Value,
    is_call,
    walk,
)
from archdsl.ir.shapes import folded, over

LIBRARY = {name: Callee(name) for name in ("B", "D", "A", "A_both", "pool_pad")}
"""Each is the identity where the shape stays."""
_Layers = list[tuple[str, dict[str, Value]]]


def _layers(name: str, before: int, after: int, stride: int) -> _Layers:
    pool: _Layers = [("avg_pool", {"kernel": stride, "stride": stride, "ceil": True})]
    thin: _Layers = [("subsample", {"stride": stride})]
    step, front = stride if name == "B" else 1, (after - before) // 2 * (name == "A_both")
    conv: dict[str, Value] = {"width": after, "kernel": 1, "stride": step, "bias": False}
    project: _Layers = [("conv", conv), ("bn", {})]
    pad: _Layers = [("pad_channels", {"width": after, "before": front})]
    if name in ("B", "D"):
        return pool * (name == "D" and stride > 1) + project * (stride > 1 or before != after)
    return (pool if name == "pool_pad" else thin) * (stride > 1) + pad * (before != after)


def _fitting(residual: Form) -> list[str]:
    entry, end, chain = residual.entry, residual.parts["body"][-1].gives, residual.parts["shortcut"]
    if not (entry and entry.shape.sides and end.shape.sides):
        return []
    if type(stride := folded(over(end.stride, entry.stride))) is not int:
        return []
    wanted = {n: _layers(n, entry.shape.channels, end.shape.channels, stride) for n in LIBRARY}
    return [
        name
        for name, layers in wanted.items()
        if len(layers) == len(chain)
        and all(is_call(form, op, **given) for form, (op, given) in zip(chain, layers, strict=True))
    ]


def use_library_shortcuts(bodies: list[Body], together: bool) -> None:
    """If `together`, only where one serves for all, because the bodies are to become one block."""
    residuals = [form for body in bodies for form in walk(body) if form.callee is RESIDUAL]
    fits = {form: _fitting(form) for form in residuals if form.parts["shortcut"]}
    for_all = [name for name in LIBRARY if all(name in names for names in fits.values())]
    for form, names in fits.items():
        if chosen := for_all or names * (not together):
            form.parts["shortcut"] = [Form(LIBRARY[chosen[0]], form.parts["shortcut"][-1].gives)]


def wrap_plain_bodies(bodies: list[Body]) -> None:
    """Where some instances have one residual and others none, these get the shortcut `none`."""
    places = [[k for k, form in enumerate(body) if form.callee is RESIDUAL] for body in bodies]
    models = [(body, found[0]) for body, found in zip(bodies, places, strict=True) if found]
    if not models or any(len(found) > 1 for found in places):
        return
    model, place = models[0]
    for body, found in zip(bodies, places, strict=True):
        if found:
            continue
        start, stop = _shared_length(model[:place], body), len(body)
        stop -= _shared_length(model[:place:-1], body[::-1])
        inside = body[start:stop]
        used = {form.target for form in walk(body[stop:])}
        kinds = {form.callee for form in model[place].parts["body"]}
        if not inside or any(form.gives in used or form.target for form in inside):
            continue
        if 2 * sum(form.callee in kinds for form in inside) > len(inside):
            gives = inside[-1].gives
            parts = {"body": inside, "shortcut": [Form(NONE, gives)]}
            body[start:stop] = [Form(RESIDUAL, gives, {}, parts, inside[-1].path, inside[0].entry)]


def unwrap_plain_bodies(bodies: list[Body]) -> None:
    """Undoes that for the instances of a block of which none has a shortcut after all."""

    def is_wrapped(form: Form) -> bool:
        return any(step.callee is NONE for step in form.parts.get("shortcut", ()))

    if all(any(map(is_wrapped, body)) for body in bodies):
        for body in bodies:
            body[:] = [
                f for form in body for f in (form.parts["body"] if is_wrapped(form) else [form])
            ]


def _shared_length(first: Body, second: Body) -> int:
    alike = [a.callee is b.callee for a, b in zip(first, second, strict=False)]
    return [*alike, False].index(False)
