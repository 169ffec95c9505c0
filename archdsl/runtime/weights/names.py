"""What the names of modules say. These are the only naming conventions that matching relies on."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

AVERAGED = frozenset(["ema", "swa", "avg", "average", "averaged"])
LOSSES = frozenset(["loss", "losses", "criterion", "criteria", "metric", "metrics"])
BOOKKEEPING = frozenset(["total_ops", "total_params", "n_averaged"])
"""What the thop profiler and torch's AveragedModel add."""
SHORTCUTS = frozenset(
    {"shortcut", "conv_shortcut", "nin_shortcut", "downsample", "identity_conv", "res_conv"}
    | {"proj", "skip", "skipbn", "skip_connection"}
)
LAYER_TYPES = frozenset(
    {"conv", "convolution", "cv", "transpose", "linear", "fc", "dense", "prelu"}
    | {"bn", "ln", "gn", "norm", "batchnorm", "normalization", "batch", "layer", "group"}
)
"""Words that say what a layer is, and nothing of which one."""
_COUNT_UPWARDS = LAYER_TYPES | frozenset(
    {"block", "b", "unit", "stage", "s", "res", "branch", "inception", "mixed"}
    | {"denselayer", "denseblock", "transition", "down", "enc", "encoder", "ls", "scale"}
)
PARTS = _COUNT_UPWARDS | frozenset(
    {"blocks", "layers", "stages", "features", "body", "stem", "head", "model", "net", "module"}
)
"""Words that two authors may draw around different layers."""
_DECODERS = frozenset(["up", "upsample", "de", "dec", "decode", "decoder", "transpose"])

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})([a-z]?)")


class Place(NamedTuple):
    """`inception4b` as its series, `inception`, and its place in that."""

    series: str
    number: int
    letter: str


@lru_cache(maxsize=4096)
def place(name: str) -> Place | None:
    match = _NUMBERED.fullmatch(name)
    return Place(match[1], int(match[2]), match[3]) if match else None


@lru_cache(maxsize=4096)
def words(name: str) -> frozenset[str]:
    """`fc_mu2` and `fcMu` both hold `fc` and `mu`."""
    return frozenset(word.lower() for word in _WORD.findall(name))


def counts_upwards(series: str, parent: str) -> bool:
    """Whether custom numbers such modules in running order. A decoder often counts down."""
    in_decoder = not place(parent) and not _DECODERS.isdisjoint(words(parent))
    said = words(series)
    return not (in_decoder or _COUNT_UPWARDS.isdisjoint(said) or said & _DECODERS)
