"""Seeded random specs on tokens, grids, windows and ids."""

from archdsl.ir.ops import OPS, attention, embeddings, token_windows, tokens

_MODULES = {module.__name__ for module in (attention, embeddings, token_windows, tokens)}
TOKEN_OPS = {name for name, op in OPS.items() if op.__module__ in _MODULES}
"""They need tokens, or give them, so the sweeps over maps leave them to these specs."""


def without_token_ops(names):
    return [name for name in names if name not in TOKEN_OPS]
