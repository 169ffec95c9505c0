"""Imported specs read as if written by hand, and are the shipped networks."""

import pytest
import timm
import torch
import torchvision
from pytorchcv.model_provider import get_model
from support.spec_listings import listing_of
from torch import nn

import archdsl
from archdsl import files
from archdsl.importer.hollow import hollow_parameters
from archdsl.importer.structure import Style, written
from archdsl.runtime.examples import example_inputs

pytestmark = pytest.mark.filterwarnings("ignore:the spec is not proved")


def imported(build, *shape):
    with hollow_parameters():
        model = build()
    return archdsl.from_torch(model, torch.zeros(1, *shape))


def rewritten(spec, **arguments):
    network = archdsl.parse(spec) if "{" in spec else archdsl.load(spec, **arguments)
    return written(listing_of(network), Style.FULL).text


@pytest.mark.parametrize(
    ("build", "shipped", "phrases"),
    [
        (
            torchvision.models.resnet50,
            "resnet50",
            [
                "block Bottleneck(width, stride = 1)",
                "residual(shortcut = B)",
                "conv(4 * width, 1)",
                "default conv(bias = false)",
                "stage layer3: 6 x Bottleneck(256, stride = 2)",
            ],
        ),
        (
            torchvision.models.densenet121,
            "densenet121",
            ["dense {", "conv(input.channels // 2, 1)", "16 x DenseLayer"],
        ),
        (
            lambda: timm.create_model("vit_base_patch16_224"),
            "vit_b_16",
            ["residual { layer_norm -> attention(12) }", "stage blocks: 12 x Block"],
        ),
    ],
)
def test_a_published_model_comes_back_as_the_shipped_spec(build, shipped, phrases):
    network = imported(build, 3, 224, 224)
    assert [phrase for phrase in phrases if phrase not in network.spec] == []
    assert len(network.spec.splitlines()) <= 40
    assert archdsl.load(shipped).diff(network)["changes"] == []
    assert network.set(classes=7).output_shape == (7,)
    assert not network.warnings


def test_widths_that_grow_evenly_become_a_rule():
    spec = imported(lambda: get_model("pyramidnet110_a48_cifar10"), 3, 32, 32).spec
    assert "widen additive(48)" in spec
    assert "residual(shortcut = pool_pad)" in spec
    assert spec.count("18 x PyrUnit") == 3


def test_variants_of_a_class_are_one_block_under_a_schedule():
    spec = imported(torchvision.models.efficientnet_b0, 3, 64, 64).spec
    assert spec.count("block MBConv") == 1
    for phrase in "schedule drop = ramp(0.1875)", "if ratio != 1", "else none", "squeeze_excite(":
        assert phrase in spec


_AVERAGED = """network N {
  input 4x8x8
  add(
    conv(8, 3, stride = 2) -> relu -> conv(8, 3),
    avg_pool(2, ceil = true) -> conv(8, 1, bias = false) -> bn,
  )
}"""
_QUICK = ("lenet5", "mixer_b_16", "resnest50d")
_SHALLOWER = {"mixer_b_16": {"depth": 2}, "resnest50d": {"blocks": [1, 1, 1, 1]}}


@pytest.mark.parametrize(
    "name",
    [
        name if name in _QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in files.shipped_names()
        if name != "capsnet_decoder"  # One example cannot show that an input is optional.
    ],
)
def test_a_shipped_spec_survives_compiling_and_importing(name):
    network = archdsl.load(name, **_SHALLOWER.get(name, {}))
    with hollow_parameters():
        model = network.to_torch(plain=True)
    again = archdsl.from_torch(model, tuple(example_inputs(network.ir, 1)))
    assert network.diff(again)["changes"] == []
    assert max(map(len, again.spec.splitlines())) <= 100


@pytest.mark.parametrize(
    ("spec", "phrase"),
    [
        ("pyramidnet_mul_a8", "widen multiplicative(8)"),
        ("resnet20", "residual(shortcut = A)"),
        (_AVERAGED, "residual(shortcut = D)"),
        ("swin_t", "window_attention(heads, 7, shift = 3 * (index % 2))"),
        ("mobilenet_v3_large", "squeeze_excite(hidden = divisible(hidden / 4)"),
        ("vgg16", "3 x conv(512, 3) -> relu"),
        ("smollm2_135m", "key_heads = 3"),
        ("gpt2", "= embedding(50257, 768)"),
    ],
)
def test_the_idioms_of_the_shipped_specs_come_back(spec, phrase):
    assert phrase in rewritten(spec)


def test_like_rows_become_a_loop():
    text = rewritten("""
block unit { residual { conv(input.channels, 3) -> relu -> conv(input.channels, 3) } }
network N {
  input 3x64x64
  for width in [8, 12, 20, 40] {
    down: conv(width, 3, stride = 2)
    stage level: 2 x unit
  }
  global_avg_pool -> flatten -> linear(10)
}""")
    assert "for width in [8, 12, 20, 40] {" in text


class Exchange(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, a, b):
        return torch.tanh(a + self.right(b)), torch.relu(b + self.left(a))


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 4))
        self.widen = nn.Linear(4, 6)
        self.layers = nn.ModuleList(Exchange() for _ in range(3))

    def forward(self, first, second):
        a, b = self.tower(first), self.widen(self.tower(second).tanh())
        for layer in self.layers:
            a, b = layer(a, b)
        return {"narrow": a, "wide": b}


def test_streams_shared_weights_and_several_ends():
    spec = archdsl.from_torch(Twins(), (torch.randn(2, 5), torch.randn(2, 5))).spec
    assert "shared tower = linear(4) -> relu -> linear(4)" in spec
    assert "input second: [5]" in spec
    assert "3 x Exchange" in spec
    assert "output narrow, wide" in spec


@pytest.mark.parametrize("name", ["conv", "if", "A", "9 lives", "a {\n}# b", "_", "宽"])
def test_any_class_or_attribute_name_stays_a_name(name):
    def layers():
        return nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.ReLU()

    unit, model = type(name, (nn.Sequential,), {}), nn.Sequential()
    model.add_module(name, unit(*layers()))
    model.add_module("output", unit(*layers()))
    network = archdsl.from_torch(model, torch.randn(2, 4))
    assert network.params == 80
    assert network.spec.count("block ") == 1
