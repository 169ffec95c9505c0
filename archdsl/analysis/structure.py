"""Numbers that are equal for equal structures, whatever their names and input shapes.

The order of independent statements, and of the branches of a sum or product, does not count.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from archdsl.analysis.outline import Outline, unfold
from archdsl.ir.graph import Block
from archdsl.ir.op import Op
from archdsl.ir.ops.merges import Add, Mul
from archdsl.ir.ops.windows import total_padding


class Signature(NamedTuple):
    """`exact` covers every option. `skeleton` covers only the kinds of layer and their wiring."""

    exact: int
    skeleton: int


def options(op: Op) -> dict[str, Any]:
    """With `same` and `valid` as the zeros on each side, so that two spellings are one value."""
    values = op.values
    if isinstance(values.get("padding"), str):
        window = op.window()
        assert window is not None
        zeros = total_padding(values["padding"], window, values["stride"])
        values["padding"] = tuple([z / 2 if z % 2 else z // 2 for z in zeros])
    return values


def commutes(target: Op | Block) -> bool:
    return isinstance(target, Add | Mul)


class Signatures:
    """Signatures are comparable if they come from the same instance."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Op | Block, Signature] = {}

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of(self, target: Op | Block) -> Signature:
        if (known := self._known.get(target)) is None:
            if isinstance(target, Block):
                known = self.of_outline(unfold(target, lambda block: False))
            else:
                exact = self._number((target.name, *options(target).values()))
                known = Signature(exact, self._number(target.name))
            self._known[target] = known
        return known

    def of_outline(self, view: Outline) -> Signature:
        signatures = [self.of(node.target) for node in view.nodes]
        return Signature(
            self._wired(view, [signature.exact for signature in signatures]),
            self._wired(view, [signature.skeleton for signature in signatures]),
        )

    def _wired(self, view: Outline, kinds: list[int]) -> int:
        """Each tensor is numbered by what made it, and from which tensors."""
        made = {tensor: -1 - port for port, tensor in enumerate(view.inputs)}
        for node, kind in zip(view.nodes, kinds, strict=True):
            sources = [made[tensor] for tensor in node.inputs]
            if commutes(node.target):
                sources.sort()
            for port, tensor in enumerate(node.outputs):
                made[tensor] = self._number((kind, port, *sources))
        # Listing every tensor tells one layer that is read twice from two equal layers.
        results = tuple([made[tensor] for tensor in view.outputs])
        return self._number((results, tuple(sorted(made.values()))))
