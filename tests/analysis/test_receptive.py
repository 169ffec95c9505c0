"""Receptive fields against the input rows on which a gradient is not zero."""

import random

import pytest
import torch
from torch import nn

import archdsl

pytestmark = pytest.mark.filterwarnings("ignore:Using padding=.same.")


def spread_out(model):
    """Makes every path count: positive weights, and no maximum or ReLU that could hide one."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.MaxPool2d):
                window = (layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode)
                setattr(parent, name, nn.AvgPool2d(*window))
            elif isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.constant_(layer.weight, 1 / layer.weight[0].numel())
    return model.double().eval()


def measured(model, shape, positions=1):
    """The most rows that one of a few neighbouring positions in the middle depends on."""
    x = torch.ones(1, *shape, dtype=torch.double, requires_grad=True)
    y = spread_out(model)(x)
    spans = []
    for row in range(y.shape[2] // 2, y.shape[2] // 2 + positions):
        (gradient,) = torch.autograd.grad(y[0, :, row].sum(), x, retain_graph=True)
        rows = gradient[0].abs().sum((0, 2)).nonzero()
        spans.append(int(rows.max() - rows.min()) + 1)
    return max(spans)


def on_strip(chain, columns=24):
    return archdsl.parse(f"network N {{\n input 4x240x{columns}\n first: conv(4, 1)\n {chain}\n}}")


@pytest.mark.parametrize(("name", "expected"), [("resnet50", 427), ("resnet50_v1", 483)])
def test_resnet50_against_other_implementations(name, expected):
    if name == "resnet50":
        import torchvision

        body = nn.Sequential(*list(torchvision.models.resnet50().children())[:-2])
    else:
        from pytorchcv.models.resnet import resnet50

        body = resnet50().features[:-1]
    assert measured(body, (3, 576, 1)) == expected
    assert archdsl.load(name).summary()["receptive_field"] == [expected, expected]


@pytest.mark.parametrize(
    "chain",
    [
        "conv(4, 3, dilation = 3) -> max_pool(3, stride = 2) -> conv(4, [5, 1])",
        "conv(4, 2) -> conv(4, 4) -> subsample(3) -> conv(4, 3, padding = valid)",
        "add(conv(4, 3, stride = 2), avg_pool(2))",
        "add(zero_pad([2, 0], 0) -> conv(4, [3, 1], padding = 0), conv(4, 3))",
        "avg_pool(4) -> upsample(4) -> conv(4, 3)",
        "avg_pool(4) -> upsample(4, mode = bilinear) -> conv(4, 3)",
        "avg_pool(3) -> upsample(3, mode = bilinear, align_corners = true)",
        "avg_pool(2) -> conv_transpose(4, 2, stride = 2) -> conv(4, 3)",
        "avg_pool(3) -> conv_transpose(4, 5, stride = 3, padding = 1)",
        "pixel_unshuffle(2) -> conv(4, 3) -> pixel_shuffle(2) -> conv(4, 3)",
        "avg_pool(8) -> concat(first, resize(first, mode = bilinear)) -> conv(4, 3)",
        "conv(4, 5, padding = valid) -> concat(identity, first -> crop(conv(4, 5, padding = 0)))",
        "adaptive_avg_pool([100, 4]) -> conv(4, 3)",
    ],
)
def test_layers(chain):
    net = on_strip(chain)
    expected = measured(net.to_torch(plain=True), net.input_shape, positions=12)
    assert net.summary()["receptive_field"][0] == expected


@pytest.mark.parametrize("seed", range(20))
def test_random_chains(seed):
    steps = [
        "conv(4, 3)",
        "conv(4, 2)",
        "conv(4, 3, stride = [2, 1])",
        "avg_pool([2, 1])",
        "upsample([2, 1])",
        "upsample([3, 1], mode = bilinear)",
        "conv_transpose(4, [3, 1], stride = [2, 1])",
        "add(identity, conv(4, 2) -> conv(4, 2))",
    ]
    # Only the rows change, which keeps the maps small.
    net = on_strip(" -> ".join(random.Random(seed).choices(steps, k=4)), columns=4)
    positions = min(net.output_shape[1] // 4, 18)
    expected = measured(net.to_torch(plain=True), net.input_shape, positions)
    assert net.summary()["receptive_field"][0] == expected


def test_rows_and_columns_differ():
    assert on_strip("conv(4, [7, 1]) -> conv(4, 3)").summary()["receptive_field"] == [9, 3]


@pytest.mark.parametrize("whole", ["mul(identity, global_avg_pool -> sigmoid)", "group_norm(2)"])
def test_a_path_through_the_whole_map_is_marked(whole):
    report = on_strip(f"conv(4, 3) -> {whole} -> conv(4, 3)").summary()
    assert (report["receptive_field"], report["gated"]) == ([5, 5], True)
    assert "5*" in str(report)


def test_vectors_have_none():
    report = archdsl.parse("network N {\n input 8\n linear(4)\n}").summary()
    assert report["receptive_field"] is report.rows[0]["receptive_field"] is None


def test_a_stride_past_any_input_is_left_out():
    report = on_strip("for i in range(300) { conv(4, 3, stride = 2) }").summary()
    assert report.rows[-1]["stride"] is None
    assert report["receptive_field"][0] < 2**33


@pytest.mark.parametrize(
    "chain",
    [
        "conv(4, 3) -> over_positions { layer_norm -> linear(4) } -> conv(4, 3)",
        "over_positions { window_attention(2, 4) }",
        "conv(4, 3) -> over_positions { window_attention(2, 4) -> window_attention(2, 4, 2) }",
        "over_positions { window_attention(1, 6, 3) -> merge_patches -> window_attention(1, 4) }",
        "conv(4, 3, stride = 4) -> over_positions { attention(2) }",
    ],
)
def test_tokens(chain):
    torch.manual_seed(0)
    net = on_strip(chain, 12)
    model, spans = net.to_torch(plain=True).double(), []
    x = torch.randn(1, *net.input_shape, dtype=torch.double, requires_grad=True)
    y = model(x)
    for row in range(y.shape[2] // 2, y.shape[2] // 2 + 12):
        (gradient,) = torch.autograd.grad(y[0, :, row].square().sum(), x, retain_graph=True)
        rows = gradient[0].abs().sum((0, 2)).nonzero()
        spans.append(int(rows.max() - rows.min()) + 1)
    is_whole = chain.endswith("{ attention(2) }")
    assert net.summary()["receptive_field"][0] == (240 if is_whole else max(spans))
    assert max(spans) > 230 or not is_whole
