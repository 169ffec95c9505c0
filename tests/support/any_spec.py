"""Seeded random specs that use the whole language, and random damage to a spec's text."""

import random
import re

PRELUDE = """
block wrap(body, width) {
  body -> conv(width, 1)
}
block unit(width, stride = 1, shortcut = B, gated = false, drop = 0, index = 0) {
  residual(shortcut = shortcut) {
    conv(width, 3, stride = stride, bias = index % 2 == 0) -> bn -> relu
    if gated {
      mul(identity, global_avg_pool -> conv(input.channels, 1) -> conv(width, 1) -> sigmoid)
    }
    if drop > 0 {
      drop_path(drop)
    }
  }
}
block grow(growth, kernel = 3) {
  dense { bn -> relu -> conv(growth, kernel) }
}
block fractal(depth, width) {
  if depth == 0 {
    conv(width, 1)
  } else {
    add(conv(width, 3), fractal(depth - 1, width) -> fractal(depth - 1, width))
  }
}
block join(other, width) {
  mine: conv(width, 1)
  concat(mine, other -> resize(mine))
}
block levels(n, width) {
  stage inner: n x unit(width)
  part: channel_slice(0, ceil(width / 2))
}
"""


def _tensor_layer(rng):
    """It takes any map and gives one with as many sides."""
    w, k, s = rng.randint(1, 9), rng.randint(1, 4), rng.randint(1, 2)
    same, axes = rng.choice(["same", "same_tf"]), rng.choice(["channels", "positions"])
    reduced = f'{rng.choice(["mean", "max", "min", "sum", "variance", "l2_norm"])}("{axes}")'
    operand = rng.choice(["tanh", "0.5", reduced, "global_avg_pool", "parameter(1, init = 2)"])
    mode = rng.choice(["reflect", "replicate", "circular"])
    return rng.choice(
        [
            f"conv({w}, {k}, stride = {s}, padding = {same})",
            f"pad(1, mode = replicate) -> conv({w}, {k}, padding_mode = {mode})",
            f"pad(1) -> pad(2, 0, mode = {mode}) -> max_pool(3, 1)",
            f"{rng.choice(['max', 'avg'])}_pool({k}, {s}, {same})",
            f"(identity {rng.choice('+-*')} {operand})",
            f"({operand} - identity) / (abs + 1)",
            f"{rng.choice(['min', 'max'])}(identity, {operand})",
            f"conv({w}, 1) * (global_max_pool -> flatten -> linear({w}))",
            f"conv({w}, 1) + parameter({w}, truncated_normal(0.1)) * indices({w})",
            "conv(2, 1) -> identity * constant([0.5, -2])",
            rng.choice(["sin", "cos(-identity)", "exp(tanh)", "log(sqrt(identity ** 2 + 1))"]),
            rng.choice(["rms_norm", "grn", "channel_scale(bias = true)", "dropout(0.1, true)"]),
            f'conv({2 * w}, 1) -> rearrange("b (g c) ... -> b (c g) ...", g = 2)',
            f'conv(3, 1) -> einsum(identity, parameter([{w}, 3], 1), "b c ..., d c -> b d ...")',
        ]
    )


def _layer(rng):
    if rng.has_tensors and rng.random() < 0.6:
        return _tensor_layer(rng)
    w, k = rng.randint(1, 9), rng.choice([1, 2, 3, 5, [1, 3, 2][: rng.sides]])
    strides = [1, 2, [2, 1, 1][: rng.sides]]
    return rng.choice(
        [
            f"conv({w}, {k})",
            f"conv({w}, 3, stride = {rng.choice(strides)}, dilation = {rng.randint(1, 2)})",
            f"conv({2 * w}, 1) -> conv(4, 3, groups = 2, bias = false) -> channel_shuffle(2)",
            f"conv_transpose({w}, 2, stride = 2) -> avg_pool(2)",
            "max_pool(3, stride = 2, padding = 1)",
            "avg_pool(2, ceil = true)",
            "upsample(2) -> subsample(2)",
            rng.choice(["bn", "layer_norm", "group_norm(1)", "channel_scale(0.5)", "lrn(3)"]),
            rng.choice(["relu", "gelu", "silu", "prelu", "leaky_relu(0.2)", "tanh", "identity"]),
        ]
    )


def _chain(rng):
    return " -> ".join(_layer(rng) for _ in range(rng.randint(1, 3)))


def _statement(rng, name, labels):
    w, n = rng.randint(2, 9), rng.randint(1, 7)
    shortcut = rng.choice(["B", "C", "none"])
    stride = rng.randint(1, 2)
    unit = f"unit(stride = {stride}, shortcut = {rng.choice(['A', 'pool_pad', 'B'])})"
    rule = rng.choice([f"additive({rng.randint(0, 20)})", f"multiplicative({rng.randint(1, 3)})"])
    choices = [
        _chain(rng),
        f"{name}: {_chain(rng)}",
        f"stage {name}: {n} x unit({w}, {stride}, {shortcut}, {rng.choice(['true', 'false'])})",
        f"stage {name}: {n} x grow({w}, {rng.choice([1, 3])})",
        f"stage {name}: {n} x conv({w}, 3) -> relu",
        f"widen {rule} {{\n  stage {name}: {n} x {unit}\n  stage {name}b: 2 x unit\n}}",
        f"schedule drop = ramp(0.3) {{\n  stage {name}: {n} x unit({w})\n}}",
        f"{name}: concat(conv({w}, 1), identity, conv(2, 3) -> relu, max_pool(3, 1, 1))",
        f"wrap({w}) {{\n  {_chain(rng)}\n}}",
        f"fractal({rng.randint(0, 2)}, {w})",
        f"for w in [{w}, {w + 1}] {{\n  loop_{name}: levels({n} + w % 2, w)\n}}",
        f"{name}: levels({n}, {w})\n{name}.inner",
    ]
    if labels:
        choices += [f"join({rng.choice(labels)}, {w})", f"{rng.choice(labels)} -> {_chain(rng)}"]
    return rng.choice(choices)


class Draws(random.Random):
    """With `tensors`, a spec has one to three sides, any padding, and arithmetic."""

    def __init__(self, seed, tensors):
        super().__init__(seed)
        self.has_tensors, self.sides = tensors, self.randint(1, 3) if tensors else 2


def any_spec(seed, tensors=False):
    """The text of a valid spec."""
    rng = Draws(seed, tensors)
    shape = [rng.randint(1, 4), rng.randint(6, 8), rng.randint(6, 14), 4][: 1 + rng.sides]
    lines, labels = [f"input {'x'.join(map(str, shape))}"], []
    for i in range(rng.randint(1, 6)):
        lines.append(_statement(rng, f"s{i}", labels))
        labels += [f"s{i}"] * bool(re.search(rf"\bs{i}:", lines[-1]))
    if rng.random() < 0.6:
        lines.append("head: global_avg_pool -> flatten -> linear(5)")
        labels.append("head")
    if labels and rng.random() < 0.4:
        lines.append(f"output {', '.join(rng.sample(labels, rng.randint(1, len(labels))))}")
    return PRELUDE + "network Random {\n" + "\n".join(lines) + "\n}\n"


_PIECES = re.compile(r"\w+|->|\*\*|[<>=!]=|\s+|.", re.DOTALL)
_ODD = """
    ( ) [ ] { } , : = . -> x ** / - % # if else for in not and let stage default replace
    input output none identity residual true 0 -1 0.5 1e99 99999 3x3 [] [1,[2]] same
    widen additive ramp round range len conv add mul dense 宽 ' input.stride input.shape
    \0 " "text" {} () [0] (1) (stride=2) {relu}
""".split(" ")  # noqa: SIM905


def damaged(text, seed):
    rng = random.Random(seed)
    pieces = _PIECES.findall(re.sub(r"#.*", "", text))
    words = [i for i, piece in enumerate(pieces) if piece[0].isalnum()]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        i, j = rng.choice(words), rng.choice(words)
        match rng.randrange(6):
            case 0:
                pieces[rng.randrange(len(pieces))] = ""
            case 1:
                pieces[rng.randrange(len(pieces))] += rng.choice(_ODD)
            case 2 | 3:
                pieces[i] = rng.choice(_ODD)
            case _:
                pieces[i] = pieces[j]
    return "".join(pieces)
