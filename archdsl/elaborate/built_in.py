"""The names that every spec starts with."""

from __future__ import annotations

from archdsl.elaborate.arithmetic import FUNCTIONS
from archdsl.elaborate.values import Intrinsic, Primitive, SharedScope
from archdsl.ir.ops import OPS
from archdsl.ir.options import WORDS

RESIDUAL = Intrinsic("residual", ("body", "shortcut"), ("body",))
IDENTITY = Intrinsic("identity", (), ())
NONE = Intrinsic("none", (), ())
IDS = Intrinsic("ids", ("count",), ("count",))
BUILT_IN = SharedScope(
    None,
    {word: word for word in WORDS}
    | {
        callee.name: callee.bare
        for callee in (*map(Primitive, OPS.values()), RESIDUAL, IDENTITY, NONE, IDS, *FUNCTIONS)
    },
)
