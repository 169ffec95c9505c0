"""A traced module as a flat list of operations: what `lift` gives and `structure` reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from archdsl.capture import Scope
from archdsl.diagnostics import ArchError
from archdsl.ir.op import Op
from archdsl.ir.shapes import Shape


@dataclass(eq=False)
class Tensor:
    """A tensor as the spec has it, whose axes may lie otherwise than the source's."""

    shape: Shape


class Stored(NamedTuple):
    """One of a layer's tensors: `convert` makes it from the source's tensor under `key`.

    `part` tells apart what several layers take from one tensor, as from a joint q, k and v.
    """

    key: str
    convert: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
    part: int = 0


@dataclass(eq=False)
class Step:
    """A fitted operation, in the innermost module call that it ran in.

    `weights` go by their names in the operation's module, running statistics included. Steps with
    the same keys and parts share their weights. An `Opaque` step stands for the whole of `scope`.
    """

    op: Op
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scope: Scope
    weights: Mapping[str, Stored] = field(default_factory=dict)


@dataclass(eq=False)
class Listing:
    """`steps` are in running order, and each reaches an output. The ends lie as the source's."""

    name: str
    inputs: dict[str, Tensor]
    steps: list[Step]
    outputs: dict[str, Tensor]
    held: list[Scope] = field(default_factory=list)
    """Where a step holds a size of the example, although the source takes it from its input."""


class Inexpressible(ArchError):
    """The language cannot say what this module call computes.

    `others` are the further calls that the same pass refused.
    """

    others: tuple[Inexpressible, ...] = ()

    def __init__(self, scope: Scope, reason: str) -> None:
        super().__init__(f"`{scope.path or type(scope.module).__name__}` {reason}")
        self.scope, self.reason = scope, reason
