"""The one key for "wired alike"."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias


class Part(NamedTuple):
    """A step on numbered tensors. `kind` holds whatever must be equal for steps to be alike."""

    kind: Hashable
    inputs: Sequence[int]
    outputs: Sequence[int]
    commutes: bool = False


Wiring: TypeAlias = int


class Wirings:
    """Gives equal numbers to equal wirings. Numbers from two instances cannot be compared."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of(
        self,
        inputs: Iterable[int],
        parts: Iterable[Part],
        outputs: Iterable[int],
        ordered: bool = True,
    ) -> Wiring:
        """Unless `ordered`, independent parts may swap places, as may inputs that commute."""
        # A tensor is known by its place in the order, or else by what made it and from what.
        made = {tensor: -1 - port for port, tensor in enumerate(inputs)}
        steps = []
        for kind, reads, makes, commutes in parts:
            sources = [made[tensor] for tensor in reads]
            if commutes and not ordered:
                sources.sort()
            steps.append(step := self.number((kind, len(makes), *sources)))
            for port, tensor in enumerate(makes):
                made[tensor] = len(made) if ordered else self.number((step, port, None))
        # Listing every step tells one layer that is read twice from two equal layers.
        results = tuple([made[tensor] for tensor in outputs])
        return self.number((results, tuple(steps if ordered else sorted(steps))))
