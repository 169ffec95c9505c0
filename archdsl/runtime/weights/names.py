"""What the names of modules say. These are the only naming conventions that matching relies on."""

from __future__ import annotations

import re
from functools import lru_cache

AVERAGED = frozenset(["ema", "swa", "avg", "average", "averaged"])

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@lru_cache(maxsize=4096)
def words(name: str) -> frozenset[str]:
    """`fc_mu2` and `fcMu` both hold `fc` and `mu`."""
    return frozenset(word.lower() for word in _WORD.findall(name))
