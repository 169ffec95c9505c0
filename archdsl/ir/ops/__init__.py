"""Every operation. Importing this package fills `OPS`."""

from archdsl.ir.op import OPS
from archdsl.ir.ops import (  # noqa: F401
    activations,
    capsules,
    channels,
    elementwise,
    merges,
    norms,
    patterned,
    pools,
    reductions,
    resizing,
    sources,
    weighted,
)

__all__ = ["OPS"]
