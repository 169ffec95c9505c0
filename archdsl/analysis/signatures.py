"""Numbers that are equal for equal structures, whatever their names and input shapes.

The order of independent statements, and of the branches of a sum or product, does not count.
"""

from __future__ import annotations

from typing import NamedTuple

from archdsl.ir.graph import Block
from archdsl.ir.op import Op
from archdsl.ir.unfold import Unfolded, open_none, unfold
from archdsl.ir.wiring import Part, Wirings


class Signature(NamedTuple):
    """`exact` covers every option. `skeleton` covers only the kinds of layer and their wiring."""

    exact: int
    skeleton: int


def commutes(target: Op | Block) -> bool:
    return isinstance(target, Op) and target.commutes


class Signatures:
    """Signatures are comparable if they come from the same instance."""

    def __init__(self) -> None:
        self._wirings = Wirings()
        self._known: dict[Op | Block, Signature] = {}

    def of(self, target: Op | Block) -> Signature:
        if (known := self._known.get(target)) is None:
            if isinstance(target, Block):
                known = self.of_view(unfold(target, open_none))
            else:
                exact = self._wirings.number((target.name, *target.meaning().values()))
                known = Signature(exact, self._wirings.number(target.name))
            self._known[target] = known
        return known

    def of_view(self, view: Unfolded) -> Signature:
        signatures = [self.of(node.target) for node in view.nodes]
        return Signature(
            self._wired(view, [signature.exact for signature in signatures]),
            self._wired(view, [signature.skeleton for signature in signatures]),
        )

    def _wired(self, view: Unfolded, kinds: list[int]) -> int:
        parts = [
            Part((kind, node.weights is None), node.inputs, node.outputs, commutes(node.target))
            for node, kind in zip(view.nodes, kinds, strict=True)
        ]
        return self._wirings.of(view.inputs, parts, view.outputs, ordered=False)
