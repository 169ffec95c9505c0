"""Folds the network's rows into a `for` where only their numbers differ, and that is shorter."""

from __future__ import annotations

from collections.abc import Hashable

from archdsl.importer.structure.forms import LOOP, RULE, STAGE, Body, Form, Value, Wire, Word, walk
from archdsl.importer.structure.vocabulary import Namer, spelled

_LONGEST_PASS = 6
_MOST_LISTS = 3
_LEAST_SAVED = 2
"""Lines. A table's rows read better than a loop that saves fewer."""
_LEAST_ROWS = 6
_MOST_PASSES = 12
_NAMES = {"count": "depth", "features": "width", "p": "rate"}


def with_loops(body: Body, names: Namer, labelled: set[Wire | None]) -> Body:
    """`labelled` has the tensors that something reads by their labels."""
    keys = [_key(form) if _may_loop(form, labelled) else object() for form in body]
    folded, place = list[Form](), 0
    while place < len(body):
        options = [_passes(body, keys, place, size) for size in range(1, _LONGEST_PASS + 1)]
        passes = max(options, key=_saved)
        if _saved(passes) >= _LEAST_SAVED:
            folded.append(_loop(passes, names))
            place += len(passes) * len(passes[0])
            continue
        if (form := body[place]).callee is RULE:
            form.parts["body"] = with_loops(form.parts["body"], names, labelled)
        folded.append(form)
        place += 1
    return folded


def _may_loop(form: Form, labelled: set[Wire | None]) -> bool:
    is_row = form.callee is STAGE or not form.parts
    return is_row and not any(f.target or f.gives in labelled for f in walk([form]))


def _key(form: Form) -> Hashable:
    """Equal for forms that differ only in whole numbers."""
    fixed = [(name, type(v) is int or v) for name, v in sorted(form.options.items())]
    return form.callee, *fixed, *[tuple(map(_key, part)) for part in form.parts.values()]


def _passes(body: Body, keys: list[Hashable], start: int, size: int) -> list[Body]:
    starts = range(start, min(len(body) - size + 1, start + _MOST_PASSES * size), size)
    passes: list[Body] = []
    for at in starts:
        if keys[at : at + size] != keys[start : start + size]:
            break
        passes.append(body[at : at + size])
    return passes


def _lists(passes: list[Body]) -> dict[tuple[Value, ...], list[tuple[Form, str]]]:
    """The values that vary from pass to pass, with the options of the first pass that take them."""
    found: dict[tuple[Value, ...], list[tuple[Form, str]]] = {}
    for forms in zip(*map(walk, passes), strict=True):
        for name in forms[0].options:
            if len(set(values := tuple([form.options[name] for form in forms]))) > 1:
                found.setdefault(values, []).append((forms[0], name))
    return found


def _saved(passes: list[Body]) -> int:
    if len(passes) < 3 or not any(f.callee is STAGE or f.callee.is_unit for f in passes[0]):
        return 0
    lists, rows = len(_lists(passes)), sum(form.is_heavy for form in passes[0])
    return (
        0
        if lists > _MOST_LISTS or rows * len(passes) < _LEAST_ROWS
        else rows * (len(passes) - 1) - 2 - lists * (lists > 1)
    )


def _loop(passes: list[Body], names: Namer) -> Form:
    lists, lines = _lists(passes), []
    index = names.take("i") if len(lists) != 1 else ""
    opening = f"for {index} in range({len(passes)})"
    for values, users in lists.items():
        stem, listed = _NAMES.get(users[0][1], users[0][1]), f"[{', '.join(map(spelled, values))}]"
        if index:
            name = names.take(stem.removesuffix("s") + "s")
            lines.append(f"let {name} = {listed}")
        else:
            name = names.take(stem)
            opening = f"for {name} in {listed}"
        for form, option in users:
            form.options[option] = Word(f"{name}[{index}]" if index else name)
    options: dict[str, Value] = {"opening": Word("\n  ".join([*lines, opening]))}
    return Form(LOOP, passes[-1][-1].gives, options, {"body": passes[0]})
