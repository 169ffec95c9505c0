"""Seeded random networks with every operation, each run on the engine and as plain PyTorch.

`python tests/support/engine_cases.py 0 5000` runs those seeds, four cases to a seed.
"""

import copy
import random
import sys
import warnings
from collections import Counter

import torch
from torch import nn

import archdsl

ACTIVATIONS = """relu relu relu relu6 leaky_relu(0.2) prelu prelu(true) elu selu gelu silu mish
softplus hardswish hardsigmoid tanh sigmoid softmax log_softmax""".split()  # noqa: SIM905
BLOCKS = """
block unit(body, extra, stride, shortcut) {
  residual(shortcut = shortcut) { body -> conv(input.channels + extra, 3, stride = stride) -> bn }
}
block grow(body) { dense { body } }
block sequence(body) { tokens -> body -> to_map(input) }
block twice(body) {
  shared both = conv(input.channels, 3) -> bn -> relu
  both -> body -> conv(input.channels, 1) -> both
}
block like(body, crops) {
  entry: conv(2, 1)
  small: body
  concat(entry -> (crop(small) if crops else resize(small, bilinear)), small)
}
"""


def _conv(rng):
    width, kernel = rng.choice([1, 2, 3, 5, 8, 17, 21]), rng.choice([1, 1, 2, 3, 3, 5, [1, 3]])
    stride = rng.choice([1, 1, 2, [1, 2]]) if kernel != 2 else 1
    dilation, bias = rng.choice([1, 1, 2, 3]), rng.choice(["true", "false"])
    return f"conv({width}, {kernel}, stride = {stride}, dilation = {dilation}, bias = {bias})"


def _layer(rng):
    w, mode = rng.randint(1, 9), rng.choice(["nearest", "bilinear"])
    return rng.choice(
        [
            *[_conv(rng), "bn", f"bn -> {rng.choice(['relu', 'relu6'])}"] * 4,
            *[rng.choice(ACTIVATIONS)] * 4,
            f"conv({2 * w}, 1) -> conv({2 * w}, 3, groups = {rng.choice([2, 2 * w])})",
            "conv(6, 1) -> channel_shuffle(2) -> group_norm(3)",
            f"conv_transpose({w}, {rng.choice([2, 3])}, stride = 2) -> subsample(2)",
            f"conv({w}, 1) -> avg_pool(2, ceil = true)",
            "max_pool(3, stride = 2, padding = 1)",
            f"avg_pool(3, 1, 1, count_padding = {rng.choice(['true', 'false'])})",
            f"adaptive_{rng.choice(['avg', 'max'])}_pool([{rng.randint(2, 5)}, 3])",
            f"upsample(2, {mode}) -> pixel_unshuffle(2) -> conv(4, 1)",
            "conv(8, 1) -> pixel_shuffle(2) -> max_pool(2)",
            rng.choice(["layer_norm", "lrn(3)", "channel_scale(0.5)", "times(-2)"]),
            "zero_pad(1, [0, 2]) -> instance_norm",
            rng.choice(["dropout(0.3)", "dropout(0.3, true)", "drop_path(0.3)"]),
            f"conv({w}, 1) -> pad_channels({w + 3}, {rng.randint(0, 3)})",
            f"conv({w + 1}, 1) -> channel_slice(1, {w + 1})",
            "mul(identity, concat(channel_mean, channel_max) -> conv(1, 3) -> sigmoid)",
            f"mul(identity, global_{rng.choice(['avg', 'max'])}_pool -> tanh)",
            "squeeze_excite(2)",
            "add(identity, bn -> relu, bn)",
        ]
    )


def _other_kinds(rng):
    """Layers that the engine does not fuse, between those that it does."""
    axes, mode = rng.choice(["positions", "channels"]), rng.choice(["reflect", "replicate"])
    names = rng.choice([["mean", "sum", "max"], ["min", "variance", "l2_norm"]])
    reductions = " + ".join(f'{name}("{axes}")' for name in names)
    attention = f"attention(2, causal = {rng.choice(['true', 'false'])}, rotary = true)"
    return rng.choice(
        [
            f"conv(3, 3) -> pad(1, mode = replicate) -> identity + {reductions}",
            f"zero_pad(1) -> conv(3, 3, stride = 2, padding = same_tf, padding_mode = {mode})",
            "conv(2, 1) -> identity * parameter(2, init = 1) - constant([1, 2]) / (indices(2) + 1)",
            "tanh -> add(exp, sin, cos, abs) -> identity + 4 -> add(log, sqrt) -> rms_norm",
            'rearrange("b c h w -> b c w h") -> bn -> rearrange("b c h w -> b c w h")',
            'conv(3, 1) -> einsum(identity, parameter(2x3, normal(1)), "b c h w, d c -> b d h w")',
            f"conv(4, 1) -> sequence {{ class_token -> positions -> {attention} -> skip_tokens }}",
            "conv(4, 1) -> sequence { sine_positions(halves = true) }",
            "sequence { transpose -> layer_norm -> transpose -> linear(4) -> embedding(3, 4) }",
            "sequence { concat_tokens(token(0) -> tokens, identity) -> skip_tokens }",
            "conv(4, 1) -> over_positions { window_attention(2, 2, 1) -> merge_patches }",
            "twice(relu)",
            "bn -> identity + noise",
            'join(roll("rows", 1), "rows") -> slice("rows", 1) -> resize_to(4)',
            'standardised_conv(3, 3) -> take("channels", [2, 0]) -> resize_to(5, bicubic)',
            "adaptive_avg_pool(3) -> conv(2, 1) -> reshape(2x9) -> by_offset([2, 2])",
        ]
    )


def _statement(rng, name):
    def chain(most=3):
        makers = rng.choices([_layer, _other_kinds], [5, 1], k=rng.randint(1, most))
        return " -> ".join(make(rng) for make in makers)

    opening = rng.choice(["bn", "bn -> relu", "identity", "relu"])
    shortcut = rng.choice(["A", "A_both", "B", "C", "D", "pool_pad"])
    unit = f"unit({opening}, {rng.randint(0, 3)}, {rng.randint(1, 2)}, {shortcut})"
    ending = rng.choice(["identity", "bn -> relu -> conv(3, 3)", "dropout(0.2)", "bn -> relu"])
    layer = f"grow({opening} -> conv({rng.randint(1, 6)}, {rng.choice([1, 3])}) -> {ending})"
    return rng.choice(
        [
            *[f"{name}: {chain(4)}"] * 3,
            f"stage {name}: {rng.randint(1, 4)} x {unit}",
            f"{name}: {unit} -> relu -> {chain()}",
            f"stage {name}: {rng.randint(2, 3)} x {layer}",
            f"{name}: like(bn -> max_pool(3, 2, 1), {rng.choice(['true', 'false'])})",
        ]
    )


HEADS = [
    "global_avg_pool -> flatten -> linear(4)",
    "bn -> relu",
    "identity",
    "adaptive_avg_pool(2) -> conv(3, 1) -> flatten -> linear(12) -> reshape(3x2x2) -> conv(2, 1)",
    "adaptive_avg_pool(2) -> conv(8, 1) -> capsules(4) -> squash -> routing(3, 4, init = 0.5)"
    " -> capsule_mask(capsule_lengths -> one_hot_max)",
]


def spec(seed):
    rng = random.Random(seed)
    side = rng.choice([5, 8, 13, 33])
    lines = [f"input {rng.randint(1, 4)}x{rng.randint(3, 12)}x{side}", f"stem: {_conv(rng)} -> bn"]
    lines += [_statement(rng, f"s{i}") for i in range(rng.randint(1, 3))]
    lines += [f"head: {rng.choice(HEADS)}", rng.choice(["", "", "output head, s0"])]
    return BLOCKS + "network Random {\n" + "\n".join(lines) + "\n}\n"


def _values(net, rng, dtype, offset, spoiled):
    """A plain module with weights far from their starting values, and an input."""
    torch.manual_seed(rng.getrandbits(32))
    plain = net.to_torch(plain=True)
    x = torch.randn(rng.choice([1, 1, 2, 3]), *net.input_shape)
    x = (1000 * x + 30000 if offset else x).to(dtype)
    with torch.no_grad():
        norms = [layer for layer in plain.modules() if isinstance(layer, nn.BatchNorm2d)]
        for norm in norms:
            norm.weight.uniform_(0.5, 1.5).mul_(torch.randn_like(norm.weight).sign())
            norm.bias.normal_(0, 0.5)
            norm.momentum = 1.0
        for layer in plain.modules():
            if isinstance(layer, nn.InstanceNorm2d | nn.GroupNorm) and layer.bias is not None:
                layer.bias.normal_(0, 0.5)  # Or a map's mean would lie on a ReLU's knee.
        plain(torch.cat([x, x + x.std() * torch.randn_like(x)]).float())
        for norm in norms:
            norm.momentum = 0.1
    if spoiled:
        x[0, 0, 1, 1] = torch.nan
    return plain.to(dtype), x


def _run(model, x, training, autocast):
    """The outputs, then the gradients as one vector, then the running statistics as one."""
    torch.manual_seed(0)
    x = x.clone().requires_grad_(training)
    with torch.autocast("cpu", enabled=autocast), torch.set_grad_enabled(training):
        outputs = model(x)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if not training:
        return outputs
    seeds = [torch.arange(y.numel()).cos().view(y.shape).to(y.dtype) for y in outputs]
    grads = torch.autograd.grad(outputs, [x, *model.parameters()], seeds, materialize_grads=True)
    statistics = [b.view(-1) for b in model.buffers() if b.is_floating_point()]
    weights = torch.cat([grad.reshape(-1) for grad in grads[1:]])
    return [
        *[y.detach() for y in outputs],
        grads[0] * x.detach().nan_to_num().std(),
        weights,
        torch.cat(statistics),
    ]


def _error(got, exact):
    """Relative, but for a gradient that is zero in truth, as that of a norm's mean is."""
    known = ~exact.isnan()
    return float((got.double() - exact)[known].norm() / exact[known].norm().clamp_min(1e-2))


def _compare(net, rng, training, precision, offset, spoiled):
    """None if the engine gives what plain gives, and otherwise what differs."""
    dtype, autocast = (
        (torch.float64 if precision == "float64" else torch.float32),
        precision == "bf16",
    )
    plain, x = _values(net, rng, dtype, offset, spoiled)
    plain.train(training)
    fast = net.to_torch().to(dtype)
    fast.load_state_dict(plain.state_dict())
    fast = fast if training else archdsl.optimize(fast)
    exact = copy.deepcopy(plain).double()
    try:
        usual = _run(plain, x, training, autocast)
    except ValueError:  # A batch norm has one value to train on.
        return "refused"
    got = _run(fast, x, training, autocast)
    assert "runs on the engine" in archdsl.explain(fast).splitlines()[0], archdsl.explain(fast)
    assert "failed its check" not in archdsl.explain(fast), archdsl.explain(fast)
    wanted = usual if precision == "float64" else _run(exact, x.double(), training, False)
    floor = {"float64": 1e-7, "float32": 2e-5, "bf16": 2e-2}[precision]
    outputs = len(net.ir.output_names)
    for place, (ours, theirs, right) in enumerate(zip(got, usual, wanted, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.is_contiguous() or not theirs.is_contiguous()
        if spoiled and place >= outputs:
            # Which of a gradient's values a NaN reaches differs among torch's own kernels: some
            # multiply it by the padding's zeros, and ReLU6 stops it in vector code only.
            assert ours.isnan().any() or not theirs.isnan().any()
            continue
        assert ours.isnan()[theirs.isnan()].all()
        if spoiled and autocast:
            # oneDNN's bfloat16 kernels, in either layout, multiply a neighbouring pixel by zero.
            assert training or not ours[1:].isnan().any()
            right = right.masked_fill(ours.isnan(), torch.nan)
        if not _error(ours, right) <= max(floor, 2 * _error(theirs, right)):
            return (
                f"result {place}: {_error(ours, right):.1e}, and plain {_error(theirs, right):.1e}"
            )
    return None


def check(seed):
    """Runs four cases. Counts those that agree, and those that do only on other values.

    Rounding can flip a ReLU or a maximum, or be magnified by a norm of a few equal values, in
    plain as on the engine. That depends on the values, and a fault would not.
    """
    rng, net, counts = random.Random(seed), archdsl.parse(spec(seed)), Counter()
    for training, precision in (
        *[(True, precision) for precision in ("float64", "float32", "bf16")],
        (False, rng.choice(["float64", "float32", "float32", "bf16"])),
    ):
        options = training, precision, rng.random() < 0.25, rng.random() < 0.15
        differences = []
        while (difference := _compare(net, rng, *options)) not in (None, "refused"):
            differences.append(difference)
            assert len(differences) < 6, (seed, options, differences)
        counts[precision, difference or ("on other values" if differences else "agrees")] += 1
    return counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    total = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            total += check(seed)
        except Exception as error:
            print(f"seed {seed}: {error!r:.200}", flush=True)
    print(*sorted(total.items()), sep="\n")
