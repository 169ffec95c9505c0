"""The estimate against what autograd really keeps."""

import pytest
import torch
from support.any_spec import any_spec
from support.counting import kept_bytes

import archdsl
from archdsl import files
from archdsl.ir.ops import OPS

pytestmark = pytest.mark.filterwarnings("ignore:Using padding=.same.")

# Each chain runs on a map of 8×6×6, before a layer that keeps its input and one that does not.
CHAINS = {
    "conv": "conv(4, 3) -> conv(4, 2)",
    "conv_transpose": "conv_transpose(4, 2, stride = 2)",
    "linear": "flatten -> linear(5)",
    "max_pool": "max_pool(2)",
    "avg_pool": "avg_pool(2)",
    "adaptive_avg_pool": "adaptive_avg_pool(4)",
    "adaptive_max_pool": "adaptive_max_pool(4)",
    "subsample": "subsample(2) -> gelu",
    "upsample": "upsample(2) -> upsample(2, mode = bilinear)",
    "resize": "max_pool(2) -> resize(first)",
    "crop": "crop(avg_pool(2)) -> gelu",
    "resize_to": "resize_to(4, bicubic) -> resize_to([5, 3], bilinear, antialias = true)",
    "standardised_conv": "standardised_conv(4, 3) -> standardised_conv(4, 2, stride = 2)",
    "slice": 'slice("rows", 1, -1) -> gelu -> slice("channels", 1, 3, groups = 2) -> gelu',
    "join": 'join(relu, "rows")',
    "roll": 'roll("columns", 2)',
    "take": 'take("channels", [2, 1, 1])',
    "by_offset": "reshape(8x36) -> by_offset([6, 6], unsigned = true)",
    "zero_pad": "zero_pad(1)",
    "pixel_shuffle": "pixel_shuffle(2)",
    "pixel_unshuffle": "pixel_unshuffle(2)",
    "add": "add(identity, relu)",
    "concat": "concat(identity, relu)",
    "mul": "mul(identity, global_avg_pool -> sigmoid)",
    "times": "times(2)",
    "dropout": "dropout(0.5) -> dropout(0.5, channels = true) -> dropout(0)",
    "drop_path": "drop_path(0.5) -> drop_path(0)",
    "group_norm": "group_norm(2)",
    "reshape": "relu -> reshape(2x12x12) -> gelu",
    "pad_channels": "pad_channels(12)",
    "channel_slice": "channel_slice(2, 4) -> gelu",
    "channel_shuffle": "relu -> channel_shuffle(2)",
    "pad": "pad(1) -> pad(1, mode = reflect) -> pad(1, mode = circular)",
    **{name: f'{name}("rows")' for name in ("mean", "sum", "max", "min", "variance", "l2_norm")},
    "rearrange": 'rearrange("b c (h p) w -> b (c p) h w", p = 2)',
    "einsum": 'einsum(identity, tanh, "b c h w, b d h w -> b c d")',
    "parameter": "identity * parameter(8)",
    "constant": "identity * constant([1, 2, 3, 4, 5, 6, 7, 8])",
    "indices": "identity + indices(8)",
    **{name: f"tokens -> {name}" for name in ("to_map", "transpose", "skip_tokens")},
    **{name: f"tokens -> {name}" for name in ("class_token", "positions", "sine_positions")},
    "token": "tokens -> token(2)",
    "concat_tokens": "tokens -> concat_tokens(identity, tanh)",
    "embedding": "tokens -> embedding(5, 8)",
    "rotary": "tokens -> rotary(2)",
    "merge_patches": "grid -> merge_patches",
    "windows": "grid -> windows(3)",
    "join_windows": "grid -> in_windows(3, 1) { linear(4) }",
    "attend": "tokens -> attention(2) -> attention(4, key_heads = 2, dropout = 0.5)",
    "relative_bias": "grid -> window_attention(2, 3, 1)",
    "capsules": "capsules(4)",
    "squash": "capsules(4) -> squash",
    "routing": "capsules(4) -> routing(5, 6) -> routing(3, 4, iterations = 1)",
    "capsule_lengths": "capsules(4) -> capsule_lengths",
    "capsule_mask": "capsules(4) -> capsule_mask(flatten -> linear(72) -> one_hot_max)",
    "one_hot_max": "flatten -> add(identity, one_hot_max)",
}


def measured(model, shape):
    """What one more sample adds, which leaves out weights and per-batch statistics."""
    return kept_bytes(model.train(), torch.randn(3, *shape)) - kept_bytes(
        model, torch.randn(2, *shape)
    )


@pytest.mark.parametrize("tail", ["flatten -> linear(2)", "times(2)"])
@pytest.mark.parametrize("name", OPS)
def test_each_layer(name, tail):
    net = archdsl.parse(
        f"network N {{\n input 3x6x6\n first: conv(8, 1)\n {CHAINS.get(name, name)} -> {tail}\n}}"
    )
    expected = measured(net.to_torch(plain=True), net.input_shape)
    assert net.summary()["activation_bytes"] == pytest.approx(expected, abs=4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnet20", {}),
        ("pyramidnet_a48", {"depth": 20}),
        ("densenet_bc100_k12", {"depth": 22}),
        ("mobilenet_v3_large", {"input": (3, 64, 64)}),
        ("googlenet", {"input": (3, 64, 64)}),
        ("capsnet_decoder", {}),
    ],
)
def test_whole_networks(name, arguments):
    net = archdsl.load(name, **arguments)
    expected = measured(net.to_torch(plain=True), net.input_shape)
    assert net.summary()["activation_bytes"] == pytest.approx(expected, rel=0.001)


def test_resnet50_against_torchvision():
    import torchvision

    expected = measured(torchvision.models.resnet50(), (3, 64, 64))
    assert archdsl.load("resnet50", input=(3, 64, 64)).summary()["activation_bytes"] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", files.shipped_names())
def test_every_shipped_spec(name):
    net = archdsl.load(name)
    expected = measured(net.to_torch(plain=True), net.input_shape)
    assert net.summary()["activation_bytes"] == pytest.approx(expected, rel=0.001)


@pytest.mark.parametrize("seed", range(8))
def test_random_specs(seed):
    net = archdsl.parse(any_spec(seed))
    expected = measured(net.to_torch(plain=True), net.input_shape)
    assert net.summary()["activation_bytes"] == pytest.approx(expected, rel=0.01)
