import random

import pytest
import torch
import torch.nn.functional as F
from support.inference import assert_same, with_statistics
from torch import nn

import archdsl
from archdsl.runtime.inference import convolution, onednn
from archdsl.runtime.inference.activations import RELU
from archdsl.runtime.inference.convolution import Convolution, Kernels, target_for
from archdsl.runtime.inference.costs import Method, cheapest, estimates

pytestmark = pytest.mark.skipif(
    not target_for(torch.zeros(1)).tuned_cpu, reason="needs an x86 CPU with AVX2"
)
METHODS = [
    (window, method)
    for window in (1, 3)
    for method in estimates(torch.Size((1, 8, 8, 8)), 8, window, wide=False)
]


@pytest.mark.parametrize(("window", "method"), METHODS, ids=str)
def test_every_method_matches_torch_in_float64(window, method, monkeypatch):
    monkeypatch.setattr(convolution, "cheapest", lambda *args, **kwargs: method)
    draw = random.Random(0)
    for _ in range(25):
        batch, taken, width = draw.choice([1, 2, 3]), draw.choice([1, 5, 16]), draw.randint(1, 19)
        padding = [draw.choice([0, 1, 1, 3]) * (window // 2) for _ in range(2)]
        size = [draw.randint(max(1, window - 2 * p), 11) for p in padding]
        weight, bias = torch.randn(width, taken, window, window), torch.randn(width)
        # A slice of a wider map, as a dense block's buffer gives.
        x = torch.randn(batch, taken + 2, *size).to(memory_format=torch.channels_last)[:, :taken]
        wanted = F.conv2d(x.double(), weight.double(), bias.double(), padding=padding)
        residual = draw.choice([None, torch.randn(wanted.shape)])
        if residual is not None:
            wanted = wanted + residual
            residual = residual.to(memory_format=torch.channels_last)
        activation = draw.choice([None, RELU])
        conv = Convolution(weight, bias, [1, 1], padding, [1, 1], 1, activation, None, True)
        got = Kernels(conv, target_for(x)).choose(x)(x, residual)
        scale = wanted.abs().max().item()
        wanted = wanted.relu() if activation else wanted
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=1e-5 * scale)


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.ReLU6(), nn.SiLU(), nn.Hardswish(), nn.Hardsigmoid(), nn.Sigmoid(), nn.Tanh()),
        *(nn.LeakyReLU(0.2), nn.GELU(), nn.GELU("tanh")),
    ],
    ids=str,
)
@pytest.mark.parametrize("stride", [1, 2])
def test_activations_inside_and_after_a_kernel(layer, stride):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 1, stride), layer), 8 * torch.randn(2, 3, 6, 6)
    assert_same(archdsl.optimize(model)(x), model(x), 2e-6)


def test_wide_layers_take_winograd_and_huge_images_do_not():
    assert cheapest(torch.Size((8, 256, 14, 14)), 256, 3, wide=False).name == "winograd"
    assert cheapest(torch.Size((1, 256, 1024, 1024)), 256, 3, wide=False) == Method("direct")


def test_no_shape_makes_onednn_convert_weights_on_every_call(capfd):
    model = nn.Sequential(nn.Conv2d(512, 512, 3, padding=1), nn.Conv2d(512, 256, 1, stride=2))
    fast, inputs = archdsl.optimize(model), [torch.randn(n, 512, 7, 7) for n in (4, 8, 1)]
    for x in inputs:
        fast(x)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for x in inputs:
            fast(x)
    log = capfd.readouterr().out
    assert ",convolution," in log
    assert ",reorder," not in log


def test_reduced_precision_products_switch_winograd_off():
    products = torch.backends.mkldnn.matmul
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        assert not target_for(torch.zeros(1)).tuned_cpu
    finally:
        products.fp32_precision = before


def test_without_the_private_operators_it_still_runs(monkeypatch):
    monkeypatch.setattr(onednn, "available", lambda: False)
    model, x = with_statistics(archdsl.load("resnet20").to_torch()), torch.randn(2, 3, 32, 32)
    assert not target_for(x).tuned_cpu
    assert_same(archdsl.optimize(model)(x), model(x))
