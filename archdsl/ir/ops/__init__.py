"""Every operation. Importing this package fills `OPS`."""

from archdsl.ir.op import OPS
from archdsl.ir.ops import (  # noqa: F401
    activations,
    attention,
    axes,
    capsules,
    channels,
    elementwise,
    embeddings,
    merges,
    norms,
    patterned,
    pools,
    reductions,
    resizing,
    sources,
    token_windows,
    tokens,
    weighted,
)

__all__ = ["OPS"]
