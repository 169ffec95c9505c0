"""How timm, torchvision, transformers and diffusers name what shapes and order cannot tell."""

from __future__ import annotations

from collections.abc import Collection
from typing import TypeAlias

_Names: TypeAlias = tuple[str, ...]

_QUERY = ("query", "q", "q_proj", "to_q", "q_lin")
_KEY = ("key", "k", "k_proj", "to_k", "k_lin")
_VALUE = ("value", "v", "v_proj", "to_v", "v_lin")
_OUTPUT = ("output", "o", "o_proj", "to_out", "out_lin", "out", "out_proj")
_OUTPUT_TOO = ("proj", "c_proj", "proj_attn", "proj_out")
_GATED = (("gate", "gate_proj"), ("up", "up_proj"), ("down", "down_proj"))
AFFINE = ("gamma", "beta")

PARALLEL: tuple[tuple[_Names, ...], ...] = ((_QUERY, _KEY, _VALUE), _GATED)
"""Layers that may be listed in any order. Each has a job, which goes by its first name."""

RUNNING_ORDER: tuple[tuple[_Names, ...], ...] = (
    (_QUERY, _KEY, _VALUE, _OUTPUT + _OUTPUT_TOO),
    *PARALLEL,
    (("q_norm", "norm_q"), ("k_norm", "norm_k")),
    (("layernorm_before",), ("attention",), ("layernorm_after",), ("intermediate",), ("output",)),
    (("layernorm_before",), ("attention",), ("layernorm_after",)),
    (("input_layernorm",), ("self_attn",), ("post_attention_layernorm",)),
    (("attention",), ("intermediate",), ("output",)),
    (("attention", "self"), ("output",)),
    (("self_attn_layer_norm",), ("final_layer_norm",)),
    (("mlp_tokens",), ("mlp_channels",)),
    (("wte",), ("wpe",), ("h",), ("ln_f",)),
    (("model", "transformer"), ("lm_head",)),
    (("embed_tokens",), ("layers",), ("norm",)),
    (AFFINE[:1], AFFINE[1:]),
    (("layer_blocks",), ("extra_blocks",)),
)
"""Modules that run in this order, where one module holds a whole row."""

TOGETHER: dict[str, _Names] = {
    **dict.fromkeys(("qkv", "qkv_proj", "to_qkv", "in_proj", "c_attn"), ("query", "key", "value")),
    **dict.fromkeys(("kv", "kv_proj", "to_kv"), ("key", "value")),
    "gate_up_proj": ("gate", "up"),
}
"""Layers that are stored as one, each whole after the other. `query_key_value` goes by heads."""

WIDENING, TRANSPOSED = ("c_attn", "c_fc"), ("c_attn", "c_fc", "c_proj")
"""transformers stores these as inputs × outputs. Others use the names for ordinary layers."""
TIED_OUTPUTS = ("lm_head", "output")
"""Of a tensor's two names, the one that comes second."""
AFFINE_NORMS = ("grn",)
"""Layers whose `weight` and `bias` a spec has as two parameters."""
COMPUTED = frozenset(
    {"attn_mask", "causal_mask", "masked_bias", "inv_freq", "cos_cached", "sin_cached"}
    | {"relative_coords_table"}
)
"""Buffers that follow from the network's sizes."""


def rows_among(names: Collection[str], table: tuple[tuple[_Names, ...], ...]) -> list[list[str]]:
    """The table's rows that are complete among a module's children. A name is in one at most."""
    rows: list[list[str]] = []
    left = set(names)
    for row in table:
        if left.isdisjoint(row[0]):
            continue
        found = [[name for name in spellings if name in left] for spellings in row]
        if all(len(names) == 1 for names in found):
            rows.append([names[0] for names in found])
            left.difference_update(rows[-1])
    return rows
