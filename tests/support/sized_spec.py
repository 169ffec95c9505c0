"""Seeded random specs whose every size is an expression, and random arguments for them."""

from support.any_spec import PRELUDE, Draws

BLOCKS = """
let halved(width, least = 2) = max(least, round(width / 2))
let steps(top, k, n) = top if k > n / 2 else top / 2
let jumps(start, k, n) = start + [0, 3][k % 2]

block inverted(width, expansion = 2, stride = 1, drop = 0) {
  let hidden = round(expansion * input.channels)
  residual(shortcut = identity if stride == 1 and width == input.channels else none) {
    if expansion != 1 { conv(hidden, 1) -> relu }
    conv(hidden, 3, stride = stride, groups = hidden) -> conv(width, 1) -> drop_path(drop)
  }
}
block shrink(share, extra = 0) {
  require share <= 1, "a share is at most 1"
  conv(max(1, floor(share * input.channels)) + extra, 1) -> bn(init = share)
}
block padded(width) {
  tail: conv(2, 1) -> pad_channels(width)
}
block look(kernel, dilation = 1) {
  add(identity, conv(input.channels, kernel, dilation = dilation))
}
block table(widths, index = 0) {
  conv(widths[index % len(widths)], 1)
}
block mixer(hidden) {
  flatten -> linear(hidden) -> linear(input.channels * input.rows * input.columns)
  reshape(input.shape)
}
block gate(ratio) {
  let mean = avg_pool([input.rows, input.columns])
  mul(mean -> conv(halved(ratio), 1) -> conv(input.channels, 1), relu)
}
block skip(other) {
  add(conv(other.channels, 1) -> resize(other), other)
}
block picky(body, least) {
  if input.channels >= least { body } else { tanh -> body }
}
block relay(body, least) {
  picky(body, least)
}
block closing(width, index = 0) {
  default conv(init = width / 10)
  relay(conv(width + index % 2, 1), 5) -> unit(input.channels, shortcut = D)
}
block preact(width, stride = 1, rate = 0) {
  let reshapes = stride != 1 or input.channels != width
  if reshapes { bn -> relu }
  residual(shortcut = conv(width, 1, stride = stride) if reshapes else identity) {
    if not reshapes { bn -> relu }
    conv(width, 3, stride = stride)
    if rate != 0 { dropout(rate) }
  }
}
block scaled(width, start) {
  conv(width, 1) * parameter(width, start) + max(mean("channels"), start)
}
block stepped(width) {
  let step = mean("channels positions") -> flatten
  input + (step -> sinusoid(2 * width + 2) -> linear(input.channels))
}
block projected(width) {
  einsum(input, parameter([width, input.channels], normal(0.1)), "b c ..., d c -> b d ...")
}
block outer(width, inner = unit) {
  default conv(bias = width > 4)
  inner(width) -> inner(width + 1, shortcut = A)
}
"""
ARGUMENTS = {
    "w": [2, 3, 4, 6, 8],
    "n": [1, 2, 3, 4],
    "k": [1, 2, 3, 5],
    "s": [1, 1, 2],
    "f": [0.25, 0.5, 0.7, 1, 1.5],
    "p": [0, 0.1, 0.3],
    "alpha": [0, 1, 2.5, 9],
    "counts": [(1, 1), (2, 1), (3, 2)],
    "classes": [1, 5],
}
_WIDTHS = [
    *("w", "w", "2 * w", "w + 3", "4", "halved(w)", "halved(3 * w, k)", "ceil(f * w)", "counts[0]"),
    *("round(f * 10)", "floor(0.7 * 10 * w) // 7", "max(w, k)", "w if f < 1 else 5", "2 ** s"),
    *("round(w * 2 ** f)", "divisible(f * 8, 2)", "abs(w - 5) + 1", "w * k % 5 + 1", "mid"),
    *("sum(counts)", "[2, 4, 6][s]", "input.channels + 1", "ceil(log(w + 1))", "w * w / 2"),
]
_COUNTS = ["n", "n", "counts[0]", "counts[1] + 1", "ceil(f * 2)", "1", "2", "3"]
_CONDITIONS = ["w > 3", "p != 0", "s == 1 or w == 4", "not (f < 1 and n > 1)", "k % 2 == 1"]


def _tensor_statement(rng, name, w, n):
    same, mode = rng.choice(["same", "same_tf"]), rng.choice(["zeros", "reflect", "circular"])
    step = rng.choice(
        [
            f"conv({w}, k, stride = s, padding = {same}, padding_mode = {mode})",
            f"{rng.choice(['max', 'avg'])}_pool(k, s, {same})",
            f"pad(s, k - 1, {mode})",
            f"(tanh - p) ** s / sqrt({w}) + f",
            f"conv({w}, 1) {rng.choice('+-*')} conv({rng.choice([w, 1, 's'])}, 1)",
            f"identity {rng.choice('+*')} {rng.choice(['global_avg_pool', 'avg_pool(k, 1)'])}",
            f"scaled({w}, f)",
            f"stepped({w}) -> grn -> rms_norm",
            "conv(3, 1) * constant([f, p, 1])",
            f'conv(k * ({w}), 1) -> rearrange("b (g c) ... -> b (c g) ...", g = k)',
            f"projected({w})",
        ]
    )
    repeats = "stride" not in step and "_pool(k, s" not in step and rng.random() < 0.4
    return f"stage {name}: {n} x {step}" if repeats else f"{name}: {step}"


def _statement(rng, name, labels):
    w, other, n = rng.choice(_WIDTHS), rng.choice(_WIDTHS), f"({rng.choice(_COUNTS)})"
    stride, shortcut = rng.choice(["1", "s", "2"]), rng.choice(["B", "C", "D", "none"])
    padding = rng.choice(["A", "A_both", "pool_pad", "B"])
    widening = rng.choice(["additive(alpha)", "multiplicative(1 + f)", "jumps"])
    if rng.has_tensors and rng.random() < 0.6:
        return _tensor_statement(rng, name, w, n)
    kernel, strides = (f"[{', '.join(sizes[: rng.sides])}]" for sizes in ("k11", "1s1"))
    cell = " * ".join("s" * rng.sides)
    choices = [
        f"conv({w}, k) -> bn -> leaky_relu(p)",
        f"{name}: conv({w}, {kernel}, stride = {strides}, padding = s - 1)",
        f"{name}: max_pool(s, ceil = true) -> dropout(p)",
        f"{name}: conv({w}, 1) -> pad_channels(max({w}, {other}))",
        f"{name}: subsample(s) -> times(f) -> upsample(s)",
        f"conv_transpose({w}, s, stride = s) -> avg_pool(s)",
        f"conv({cell} * ({w}), 1) -> pixel_shuffle(s) -> pixel_unshuffle(s) -> channel_shuffle(s)",
        f"stage {name}: {n} x unit({w}, {stride}, {shortcut}, {rng.choice(_CONDITIONS)})",
        f"stage {name}: {n} x inverted({w}, {rng.choice(['1', 's', 'f * 2'])}, {stride})",
        f"stage {name}: {n} x preact({w}, {stride}, {rng.choice(['0', 'p', 'p / 2'])})",
        f"stage {name}: {n} x grow({w}, k)",
        f"stage {name}: {n} x conv({w}, k, stride = 1) -> relu",
        f"stage {name}: {n} x dense {{ conv({w}, 1) }}",
        f"stage {name}: {n} x shrink(min(f, 1), {rng.choice(['0', 'k'])})",
        f"stage {name}: {n} x {rng.choice(['zero_pad(1)', 'times(f)', 'table([w, 3, k])'])}",
        f"widen {widening} {{\nstage {name}: {n} x unit(stride = {stride}, shortcut = {padding})\n"
        f"stage {name}b: {rng.choice(_COUNTS)} x unit(shortcut = {padding})\n}}",
        f"schedule drop = {rng.choice(['ramp', 'steps'])}(p) {{\n"
        f"stage {name}: {n} x {rng.choice(['unit', 'inverted'])}({w})\n}}",
        f"if {rng.choice(_CONDITIONS)} {{ conv({w}, 1) }} else {{ shrink(f) }}",
        f"for i in range({n}) {{ loop_{name}: conv(i + ({w}), 1) }}",
        f"{name}: residual(shortcut = {shortcut}) {{ conv({w}, 3, stride = {stride}) }}",
        f"{name}: concat(identity, conv({w}, 1)) -> channel_slice(s - 1, s + 1)",
        f"{name}: {rng.choice(['look(k, s)', 'mixer(k)', f'gate({w})', f'padded({w})'])}",
        f"{name}: {rng.choice([f'outer({w})', f'levels({n}, {w})', f'fractal(s, {w})'])}",
        f"wrap({w}) {{ conv({other}, 1) -> wrap(conv({w}, 1) -> relu, k) }}",
        f"{name}: levels(1, {w})\n{name}.inner -> conv({name}.channels, 1)",
        f"stage {name}: {n} x closing({w})",
        f"{name}: closing({w}) -> closing({other}) -> levels(2, {w}) -> levels(n + 1, {other})",
        f"default conv(init = f)\nsqueeze_excite(ratio = {w})",
    ]
    if labels:
        label, side = rng.choice(labels), "input.rows" if rng.sides > 1 else "input.length"
        choices += [f"join({label}, {w})", f"skip({label})", f"stage {name}: {n} x skip({label})"]
        choices += [f"{label} -> conv({label}.channels + ceil({side} / 4), 1)"]
    return rng.choice(choices)


def sized_spec(seed, tensors=False):
    """The text of a spec, which is valid for many arguments but not for all."""
    rng = Draws(seed, tensors)
    lines, labels = (
        [f"input {['3x12', '3x8x10', '3x4x6x5'][rng.sides - 1]}", "let mid = (w + k) * s"],
        [],
    )
    for i in range(rng.randint(1, 4)):
        lines.append(_statement(rng, f"s{i}", labels))
        labels += [f"s{i}"] * (f"s{i}:" in lines[-1] and "loop" not in lines[-1])
    lines.append(f"head: {rng.choice(['global_avg_pool -> ', ''])}flatten -> linear(classes)")
    body = "\n".join(lines)
    return f"{PRELUDE}{BLOCKS}network Sized({', '.join(ARGUMENTS)}) {{\n{body}\n}}\n"


def any_arguments(rng):
    return {name: rng.choice(values) for name, values in ARGUMENTS.items()}
