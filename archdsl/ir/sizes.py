"""Lets an operation's rules run on formulas as well as on numbers.

To state a block for any arguments, its operations get `Variable` sizes and options. Arithmetic on
them builds a formula, and a branch on one becomes a condition that the generated class checks.
So ordinary Python is right as it stands. The functions here avoid conditions that are not needed.

Conditions on a map's sides are left to torch, at run time. A shape rule may therefore branch on a
side only to refuse it.
"""

from __future__ import annotations


class Variable:
    """A number that would be another for other arguments, or on an input of another size."""

    __slots__ = ()

    def now(self) -> int:
        raise NotImplementedError

    def larger(self, other: int) -> int:
        raise NotImplementedError

    def smaller(self, other: int) -> int:
        raise NotImplementedError

    def may_differ(self, other: int) -> bool:
        raise NotImplementedError


def surely(condition: bool) -> bool:
    """Whether it holds for all arguments."""
    return condition is True


def now(size: int) -> int:
    """The size in this very network."""
    return size.now() if isinstance(size, Variable) else size


def larger(a: int, b: int) -> int:
    if isinstance(a, Variable):
        return a.larger(b)
    return b.larger(a) if isinstance(b, Variable) else max(a, b)


def smaller(a: int, b: int) -> int:
    if isinstance(a, Variable):
        return a.smaller(b)
    return b.smaller(a) if isinstance(b, Variable) else min(a, b)


def may_differ(a: int, b: int) -> bool:
    """Whether two sizes that must be equal can differ on an input of another size."""
    if isinstance(a, Variable):
        return a.may_differ(b)
    return isinstance(b, Variable) and b.may_differ(a)
