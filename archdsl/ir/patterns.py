"""Reads patterns in einops' notation. Only positions and letters of ours come out of one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

from archdsl.diagnostics import Fault
from archdsl.ir.shapes import Shape, show

Group: TypeAlias = tuple[str, ...]
"""The names in one axis of a tensor. An axis of size 1 may have none."""
Term: TypeAlias = tuple[Group, ...]
ELLIPSIS = "..."
_PIECE = re.compile(r"\.\.\.|…|\w+|\S")
_LONGEST = 400
_BATCH_NAMES = [((name,),) for name in ("b", "B", "batch")]
"""A term that starts with one of these is not taken to leave the batch out."""


@lru_cache(maxsize=256)
def parse(pattern: str) -> tuple[tuple[Term, ...], Term]:
    """The terms before the arrow, and the one after it."""
    if len(pattern) > _LONGEST:
        raise Fault(f"this pattern is past the limit of {_LONGEST} characters")
    if pattern.count("->") != 1:
        raise Fault("a pattern needs one `->`", 'as in "b c h w -> b (h w) c"')
    left, right = pattern.split("->")
    return tuple(map(_term, left.split(","))), _term(right)


def _term(text: str) -> Term:
    groups: list[Group] = []
    inside: list[str] | None = None
    for piece in _PIECE.findall(text):
        piece = ELLIPSIS if piece == "…" else piece
        if piece == "(" and inside is None:
            inside = []
        elif piece == ")" and inside is not None:
            groups.append(tuple(inside))
            inside = None
        elif piece not in ("1", ELLIPSIS) and not piece.isidentifier():
            hint = "a pattern has names, `1`, `...` and brackets, which do not nest"
            if piece.isdecimal():
                hint = f"name that axis, and give its size after the pattern: `p = {piece}`"
            raise Fault(f"`{piece}` has no place in this pattern", hint)
        elif inside is None:
            groups.append((piece,) * (piece != "1"))
        elif piece != "1":
            inside.append(piece)
    if inside is not None:
        raise Fault("a bracket in this pattern is never closed")
    return tuple(groups)


def names_in(term: Term) -> list[str]:
    return [name for group in term for name in group]


def spelled(term: Term) -> str:
    return " ".join([g[0] if len(g) == 1 else f"({' '.join(g)})" for g in term])


def resolved(pattern: str, shapes: Sequence[Shape]) -> tuple[list[Term], Term]:
    """The terms with one group for each axis of the shapes: no ellipsis, and no batch.

    A term may leave the batch out, unless it has an ellipsis.
    """
    terms, result = parse(pattern)
    if len(terms) != len(shapes):
        raise Fault(f"this pattern is for {len(terms)} tensors, but there are {len(shapes)}")
    hidden: Group = ()
    inputs = []
    for term, shape in zip(terms, shapes, strict=True):
        if ELLIPSIS in names_in(term):
            if names_in(term).count(ELLIPSIS) > 1 or (ELLIPSIS,) not in term:
                raise Fault("before the arrow, `...` stands once and outside brackets")
            own = tuple([f".{i}" for i in range(len(shape) + 2 - len(term))])
            if hidden and own != hidden:
                raise Fault("`...` stands for more axes in one tensor than in another")
            hidden, term = own, _expanded(term, own)
        named_batch = term[:1] in _BATCH_NAMES
        if len(term) != len(shape) + 1 and (named_batch or len(term) != len(shape)):
            axes = ("b c", "b c n", "b c h w", "b c d h w", "")[min(len(shape), 5) - 1]
            raise Fault(
                f"`{spelled(term)}` has {len(term)} axes, but {show(shape)} has {len(shape) + 1} "
                "with the batch",
                f"name each of them, as in `{axes}`" if axes and shape.channel_dim == 1 else None,
            )
        inputs.append(term)
    if ELLIPSIS in names_in(result) and not any(ELLIPSIS in names_in(term) for term in terms):
        raise Fault("`...` stands only after the arrow")
    return _without_batch(inputs, _expanded(result, hidden, pattern), shapes)


def _expanded(term: Term, hidden: Group, pattern: str = "") -> Term:
    """After the arrow of a `pattern`, an ellipsis in brackets is one axis."""
    groups: list[Group] = []
    joined = re.search(r"\(\s*(\.\.\.|…)\s*\)", pattern)
    for group in term:
        if group == (ELLIPSIS,) and not joined:
            groups += [(name,) for name in hidden]
        else:
            groups.append(tuple([n for g in group for n in (hidden if g == ELLIPSIS else [g])]))
    return tuple(groups)


def _without_batch(
    inputs: list[Term], result: Term, shapes: Sequence[Shape]
) -> tuple[list[Term], Term]:
    batches = {
        term[0] for term, shape in zip(inputs, shapes, strict=True) if len(term) > len(shape)
    }
    if not batches:
        return inputs, result
    inputs = [term[-len(shape) :] for term, shape in zip(inputs, shapes, strict=True)]
    batch, others = min(batches), [name for t in (*inputs, result[1:]) for name in names_in(t)]
    if len(batches) > 1 or len(batch) != 1 or result[:1] != (batch,) or batch[0] in others:
        raise Fault(
            "a pattern must keep the batch as it is",
            "it is the first axis of every term: give it one name, outside brackets",
        )
    return inputs, result[1:]


def letters(names: Sequence[str]) -> dict[str, str]:
    """A letter for each name: its initial where that is free. `b` is kept for the batch."""
    alphabet = [chr(c) for c in (*range(97, 123), *range(65, 91)) if chr(c) != "b"]
    if len(names := list(dict.fromkeys(names))) > len(alphabet):
        raise Fault(f"this pattern is past the limit of {len(alphabet)} names")
    chosen = {}
    for name in names:
        chosen[name] = alphabet.pop(alphabet.index(name[0]) if name[0] in alphabet else 0)
    return chosen
