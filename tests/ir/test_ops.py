"""Every operation against torch, for its shape, parameters and MACs."""

import random

import pytest
import torch
from support.counting import measure, shapes
from support.token_specs import without_token_ops
from torch import nn

import archdsl
from archdsl.ir.ops import OPS

INPUTS = {"linear": ["7"], "one_hot_max": ["7"], "reshape": ["4x3x2"]}
INPUTS |= dict.fromkeys(["squash", "routing", "capsule_lengths", "capsule_mask"], ("6x4",))
ANY_RANK = ["bn", "group_norm", "layer_norm", "channel_scale", "prelu", "flatten", "concat", "add"]
OPERANDS = {
    "like": ["max_pool(2)", "upsample(2)", "identity"],
    "keep": ["capsule_lengths -> one_hot_max"],
}
TEXTS = {
    "kind": ["map", "tokens"],
    "over": ["channels", "positions", "columns", "channels columns"],
}
PATTERNED = ["rearrange", "einsum"]  # test_patterns.py draws those.
CANDIDATES = [
    *(1, 2, 2, 3, 4, 8, 0, 0.25, True, False, (1, 2), (3, 2), (2, 12), (24,)),
    *("same", "valid", "nearest", "bilinear", "he", "he_fan_in", "pytorch"),
    *("same_tf", "zeros", "reflect", "replicate", "circular"),
    *("normal(0.5)", "truncated_normal(0.5)"),
]


def spelled(value):
    return str(list(value)) if isinstance(value, tuple) else str(value).lower()


def random_call(op, rng):
    arguments = [rng.choice(OPERANDS[name]) for name in op.operands]
    if op.branches:
        arguments = rng.choices(["identity", "tanh", "relu"], k=op.branches[1] or rng.randint(2, 5))
    for name, option in op.options.items():
        if (option.default is None and not option.follows) or rng.random() < 0.4:
            suitable = [c for c in CANDIDATES if option.kind.convert(c) is not None]
            value = f'"{rng.choice(TEXTS[name])}"' if name in TEXTS else rng.choice(suitable)
            arguments.append(f"{name} = {spelled(value)}")
    return f"{op.name}({', '.join(arguments)})"


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [n for n in without_token_ops(OPS) if n not in PATTERNED])
def test_operation_agrees_with_torch(name):
    op, rng, built = OPS[name], random.Random(name), 0
    while built < (25 if len(op.options) > 3 else 3):
        maps = [f"{rng.choice([4, 8])}x{rng.randint(1, 8)}x{rng.randint(1, 8)}"]
        shape = rng.choice(INPUTS.get(name, maps + ["8"] * (name in ANY_RANK)))
        # With a label an operation is a submodule; without one it may be a function.
        text = f"network N {{\ninput {shape}\n{'it: ' * (built % 2)}{random_call(op, rng)}\n}}"
        try:
            net = archdsl.parse(text)
        except archdsl.SpecError:
            continue
        built += 1
        output, params, macs = measure(net.to_torch(plain=True), torch.randn(2, *net.input_shape))
        assert (shapes(output), params) == (net.output_shape, net.params), text
        assert macs == net.macs or name == "routing", text


def test_routing_counts_only_its_votes():
    net = archdsl.parse("network N {\ninput 6x4\nrouting(3, 5, iterations = 2)\n}")
    macs = measure(net.to_torch(plain=True), torch.randn(2, 6, 4))[2]
    assert net.macs == 6 * 4 * 3 * 5 == macs - 3 * (6 * 3 * 5)


@pytest.mark.parametrize("ceil", [False, True])
def test_a_pool_is_refused_exactly_where_torch_refuses_it(ceil):
    text = "network N(k, s, p, c) {\ninput 1x1x1\nmax_pool(k, s, p, c)\n}"
    rng = random.Random(0)
    for _ in range(150):
        size, k, s, p = rng.randint(1, 5), rng.randint(1, 4), rng.randint(1, 3), rng.randint(0, 2)
        try:
            expected = shapes(nn.MaxPool2d(k, s, p, ceil_mode=ceil)(torch.ones(1, 1, size, size)))
        except RuntimeError:
            with pytest.raises(archdsl.SpecError):
                archdsl.parse(text, input=(1, size, size), k=k, s=s, p=p, c=ceil)
        else:
            net = archdsl.parse(text, input=(1, size, size), k=k, s=s, p=p, c=ceil)
            assert net.output_shape == expected


@pytest.mark.parametrize(
    ("layer", "deviation"),
    [
        ("conv(256, 3)", (2 / (256 * 9)) ** 0.5),
        ("conv(256, 3, init = he_fan_in)", (2 / (64 * 9)) ** 0.5),
        ("conv_transpose(256, 3)", (2 / (256 * 9)) ** 0.5),
        ("conv(256, 3, init = 0.3)", 0.3),
        ("conv(256, 3, init = pytorch)", (1 / (3 * 64 * 9)) ** 0.5),
        ("bn(init = 0)", 0),
    ],
)
def test_weights_start_as_asked(layer, deviation):
    torch.manual_seed(0)
    model = archdsl.parse(f"network N {{\ninput 64x4x4\nit: {layer}\n}}").to_torch()
    assert model.it.weight.square().mean().sqrt().item() == pytest.approx(deviation, rel=0.02)
    assert bool(model.it.bias.any()) == ("pytorch" in layer)


def test_drop_path_draws_as_torchvision_does():
    from torchvision.ops import stochastic_depth

    x = torch.randn(16, 2, 3, 3)
    for per_sample, mode in (("true", "row"), ("false", "batch")):
        text = f"network N {{\ninput 2x3x3\ndrop_path(0.4, per_sample = {per_sample})\n}}"
        model = archdsl.parse(text).to_torch()
        for seed in range(4):
            torch.manual_seed(seed)
            expected = stochastic_depth(x, 0.4, mode)
            torch.manual_seed(seed)
            torch.testing.assert_close(model(x), expected)
