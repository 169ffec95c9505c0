"""Every operation. Importing this package fills `OPS`."""

from archdsl.ir.op import OPS
from archdsl.ir.ops import activations, capsules, channels, merges, norms, pools, resizing, weighted

__all__ = [
    "OPS",
    "activations",
    "capsules",
    "channels",
    "merges",
    "norms",
    "pools",
    "resizing",
    "weighted",
]
