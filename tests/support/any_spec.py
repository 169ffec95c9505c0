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


def _layer(rng):
    w, k = rng.randint(1, 9), rng.choice([1, 2, 3, 5, [1, 3]])
    return rng.choice(
        [
            f"conv({w}, {k})",
            f"conv({w}, 3, stride = {rng.choice([1, 2, [2, 1]])}, dilation = {rng.randint(1, 2)})",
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


def any_spec(seed):
    """The text of a valid spec."""
    rng = random.Random(seed)
    lines, labels = [f"input {rng.randint(1, 4)}x{rng.randint(6, 8)}x{rng.randint(6, 14)}"], []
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
