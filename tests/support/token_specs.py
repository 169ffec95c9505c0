"""Seeded random specs on tokens, grids, windows and ids."""

import random

from archdsl.ir.ops import OPS, attention, axes, embeddings, token_windows, tokens

_MODULES = {module.__name__ for module in (attention, embeddings, token_windows, tokens)}
TOKEN_OPS = {name for name, op in OPS.items() if op.__module__ in _MODULES}
"""They need tokens, or give them, so the sweeps over maps leave them to these specs."""

_PRELUDE = """
block unit(heads, drop = 0, index = 0) {
  residual { layer_norm -> attention(heads, causal = index % 2 == 1) -> drop_path(drop) }
}
"""
_WIDTH = 12
"""Every statement keeps to it."""


def without_token_ops(names):
    """Nor those along a named axis, which test_axes.py holds to torch's own indexing."""
    kept = [name for name in names if OPS[name].__module__ != axes.__name__]
    return [name for name in kept if name not in TOKEN_OPS]


def _attention(rng, *extras):
    heads = rng.choice([1, 2, 3, 6])
    options = [
        "causal = true",
        "bias = false",
        "dropout = 0.25",
        f"width = {2 * heads}",
        f"key_heads = {rng.choice([n for n in (1, 2, 3) if heads % n == 0])}",
        *extras,
    ]
    return f"attention({', '.join([str(heads), *rng.sample(options, rng.randint(0, 3))])})"


def _sizes(rng, sides, low, high):
    return rng.choice([rng.randint(low, high), [rng.randint(low, high) for _ in range(sides)]])


def _on_any(rng, name, sides):
    size, shift = _sizes(rng, sides, 3, 4), _sizes(rng, sides, 0, 2)
    inside = _attention(rng, "relative = true")
    return [
        f"residual {{ {_attention(rng, 'relative = true')} -> dropout(0.1) }}",
        f"{name}: {rng.choice(['layer_norm', 'rms_norm'])} -> linear({_WIDTH}) -> gelu",
        f"stage {name}: {rng.randint(1, 3)} x unit(3, {rng.choice([0, 0.1])})",
        f"window_attention(2, {size}, {shift}, relative = {rng.choice(['true', 'false'])})",
        f"in_windows({size}, {shift}) {{ {inside}(shift = {shift}) }}",
        f"in_windows({_sizes(rng, sides, 1, 3)}, interleaved = true) {{ {inside} -> unit(2) }}",
        f"merge_patches({rng.randint(1, 3)}) -> linear({_WIDTH})",
        f"concat(identity, linear(2) -> softmax) -> channel_slice(1, {_WIDTH + 1})",
        f"to_map -> conv({_WIDTH}, 3) -> over_positions {{ {_attention(rng)} }} -> grid",
        f"{name}: positions(init = {rng.choice(['0.5', 'truncated_normal(0.5)'])})",
        f"{name}: relu\n{name}b: tokens -> linear(3)\n{name} -> attention(2, source = {name}b)",
        f"{name}: relu\ntokens -> class_token -> unit(2) -> skip_tokens -> to_map({name}) -> grid",
    ]


def _on_sequence(rng, name):
    bias = "linear(1) -> flatten" + rng.choice(["", f" -> reshape([1, 1, {name}.length])"])
    return [
        f"class_token({rng.randint(1, 2)})",
        "positions(1000)",
        "sine_positions(100)",
        f"attention({rng.choice([1, 2, 3])}, rotary = true, base = {rng.randint(2, 999)})",
        f"across_tokens {{ linear(3) -> gelu -> linear({rng.randint(1, 5)}) }}",
        "concat_tokens(identity, token(-1) -> tokens)",
        f"{name}: tanh\n{_attention(rng)}(score_bias = {bias})",
        f"attend(linear(4), linear(10), 6, key_heads = 2) -> linear({_WIDTH})",
    ]


def token_spec(seed):
    """The text of a valid spec."""
    rng = random.Random(seed)
    sides = rng.choice([1, 1, 2, 2, 3])
    shape = [2, *[rng.randint(1, 10 - 2 * sides) for _ in range(sides)]]
    starts = [f"input {shape}\nconv({_WIDTH}, 1) -> grid"]
    if sides == 1:
        starts += [f"input ids({shape[1]})\nembed", f"input tokens({shape[1]}, {_WIDTH})\nunit(2)"]
    lines = [f"shared embed = embedding(7, {_WIDTH})", rng.choice(starts)]
    for i in range(rng.randint(1, 4)):
        if sides > 1 and rng.random() < 0.15:
            lines.append("tokens")
            sides = 1
        is_flat = sides == 1 and rng.random() < 0.6
        lines.append(
            rng.choice(_on_sequence(rng, f"s{i}") if is_flat else _on_any(rng, f"s{i}", sides))
        )
    ends = ["embed", "global_avg_pool -> embed", "tokens -> token(0)", "to_map", "flatten"]
    lines.append(rng.choice(ends))
    return _PRELUDE + "network Random {\n" + "\n".join(lines) + "\n}\n"
