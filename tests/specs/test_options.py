"""The options of the families and of the library, and the networks that have no peer to copy."""

import pytest
import timm
import torch
import torch.nn.functional as F
from support.references import error, images, randomise
from torch import nn
from torchvision import models, ops

import archdsl


def options(net, op, option):
    return [
        layer["options"][option] for _, layer in net.graph.nodes(data=True) if layer["op"] == op
    ]


def operations(net, prefix):
    return " ".join(x["op"] for name, x in net.graph.nodes(data=True) if name.startswith(prefix))


def weighted(model):
    return [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)]


@pytest.mark.parametrize(
    ("placement", "branch", "params"),
    [
        ("a", "bn relu conv bn relu conv", 1_768_338),
        ("b", "bn conv bn relu conv", 1_768_338),
        ("c", "bn relu conv bn relu conv bn", 1_772_706),
        ("d", "bn conv bn relu conv bn", 1_772_706),
    ],
)
def test_pyramid_placements(placement, branch, params):
    net = archdsl.load("pyramidnet_a48", placement=placement)
    assert operations(net, "stage1.0.") == f"{branch} pad_channels add"
    assert net.params == params


@pytest.mark.parametrize(
    ("shortcut", "params"),
    [
        ("identity_projection", 1_858_706),
        ("projection_pad", 1_783_426),
        ("projection_only", 1_869_426),
    ],
)
def test_pyramid_shortcuts(shortcut, params):
    assert archdsl.load("pyramidnet_a48", shortcut=shortcut).params == params


def test_pyramid_widths_round_halves_up():
    assert archdsl.load("pyramidnet_a270", alpha=63).params == 2_566_539


@pytest.mark.parametrize(
    ("shortcut", "expected"),
    [
        ("A", lambda x: F.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, 4))),
        ("A_both", lambda x: F.pad(x[..., ::2, ::2], (0, 0, 0, 0, 2, 2))),
        ("pool_pad", lambda x: F.pad(F.avg_pool2d(x, 2, ceil_mode=True), (0, 0, 0, 0, 0, 4))),
        ("none", lambda x: torch.zeros(2, 8, 4, 4)),
    ],
)
def test_shortcuts_without_weights_on_an_odd_size(shortcut, expected):
    text = f"network N {{\ninput 4x7x7\nbasic(8, 2, {shortcut}, zero_init = true)\n}}"
    x = images(4, 7, 7)
    torch.testing.assert_close(archdsl.parse(text).to_torch()(x), expected(x).relu())


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("resnet50d", 240),
        ("pyramidnet_a270", 33),
        ("resnet20", 28),
        ("resnet34_a", 99),
        ("resnet34_c", 99),
    ],
)
def test_odd_sizes(name, size):
    assert archdsl.load(name, input=(3, size, size)).params == archdsl.load(name).params


@pytest.mark.parametrize(("name", "size"), [("densenet121", 29), ("alexnet", 63), ("vgg16", 32)])
def test_smallest_inputs(name, size):
    assert archdsl.load(name, input=(3, size, size)).output_shape == (1000,)
    with pytest.raises(archdsl.SpecError):
        archdsl.load(name, input=(3, size - 1, size - 1))


@pytest.mark.parametrize(
    ("name", "depth"),
    [
        ("resnet20", 21),
        ("preact_resnet164", 26),
        ("wrn16_8", 20),
        ("pyramidnet164_a270", 50),
        ("densenet40_k12", 41),
    ],
)
def test_a_depth_that_does_not_fit_is_refused(name, depth):
    with pytest.raises(archdsl.SpecError, match="depth must be"):
        archdsl.load(name, depth=depth)


@pytest.mark.parametrize(
    "name", ["resnet50", "pyramidnet200_a300", "densenet121", "vgg16", "convnext_tiny"]
)
def test_a_count_too_many_is_refused(name):
    with pytest.raises(archdsl.SpecError, match="blocks must"):
        archdsl.load(name, blocks=[2] * 6)


def test_zero_init_zeroes_the_scales_that_torchvision_zeroes():
    reference = models.ResNet(models.resnet.Bottleneck, [1, 2, 1, 1], zero_init_residual=True)
    model = archdsl.load("resnet50", blocks=[1, 2, 1, 1], zero_init=True).to_torch()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert ours.any() == theirs.any()
        if ours.numel() > 4000:
            assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.1)


def test_stochastic_depth_rates():
    def rates(model):
        return [m.p for m in model.modules() if isinstance(m, ops.StochasticDepth)]

    with torch.device("meta"):
        convnext = models.convnext_tiny()
        efficientnet = [b for stage in models.efficientnet_b0().features[1:-1] for b in stage]
        resnet = timm.create_model("resnet50", drop_path_rate=0.1)
    expected = {
        archdsl.load("convnext_tiny"): rates(convnext),
        archdsl.load("efficientnet_b0"): [rates(b)[0] for b in efficientnet if b.use_res_connect],
        archdsl.load("resnet50", drop=0.1): [
            m.drop_prob for m in resnet.modules() if isinstance(m, timm.layers.DropPath)
        ],
        archdsl.load("resnet110", drop=0.5): [0.5 * k / 54 for k in range(1, 55)],
    }
    for net, theirs in expected.items():
        assert options(net, "drop_path", "p") == pytest.approx(theirs)
    original = archdsl.load("resnet20", drop=0.5)
    assert not any(
        options(original, "drop_path", "per_sample") + options(original, "drop_path", "rescale")
    )


def test_dropout_goes_where_the_authors_put_it():
    dense = archdsl.load("densenet_bc100_k12", dropout=0.2)
    assert operations(dense, "block1.0.") == "bn relu conv dropout " * 2 + "concat"
    assert operations(dense, "down1.") == "bn relu conv dropout avg_pool"
    assert operations(dense, "stem") == "conv"
    wide = archdsl.load("wrn16_8", dropout=0.3)
    assert operations(wide, "layer1.1.") == "bn relu conv bn relu dropout conv add"


def test_a_unit_of_ones_own_needs_no_parameters_for_unused_options():
    text = """
    use resnet50
    block mine(width, stride = 1, shortcut = B) {
      residual(shortcut = shortcut) { conv(width, 3, stride = stride) -> bn }
    }
    network Mine = ResNet(unit = mine)
    """
    assert [f.name for f in archdsl.parse(text).features] == [
        "stem",
        *(f"layer{i}" for i in "1234"),
    ]


@pytest.mark.parametrize(
    "step",
    [
        "basic(8, 2)",
        "basic(8, 2, C)",
        "bottleneck(4, 2, D, gate = squeeze_excite(4))",
        "basic(8, 2, pool_pad)",
    ],
)
@pytest.mark.parametrize("bias", ["true", "false"])
def test_a_callers_defaults_do_not_reach_into_the_library(step, bias):
    def graph(*lines):
        net = archdsl.parse("\n".join(["network N {", "input 4x9x9", *lines, step, "}"]))
        return list(net.graph.nodes(data=True))

    convs = f"default conv(bias = {bias}, padding = 3, groups = 2, stride = 2)"
    assert graph(convs, "default avg_pool(padding = 1, stride = 1)") == graph()


@pytest.mark.parametrize("unit", ["basic", "bottleneck"])
def test_the_librarys_defaults_do_not_reach_into_a_gate(unit):
    text = "block mine { conv(input.channels, 1) }\n"
    text += f"network N {{\ninput 4x9x9\n{unit}(4, 1, A, mine)\n}}"
    assert options(archdsl.parse(text), "conv", "bias")[-2:] == [False, True]


@torch.no_grad()
def test_lenet5():
    model, x = archdsl.load("lenet5").to_torch(), images(1, 32, 32)
    c1, c3, c5, f6, out = weighted(model)
    y = F.avg_pool2d(c3(F.avg_pool2d(c1(x).tanh(), 2)).tanh(), 2)
    assert error(model(x), out(f6(c5(y).tanh().flatten(1)).tanh())) < 1e-5


@torch.no_grad()
def test_the_original_alexnet_normalises_by_the_papers_formula():
    model, x = (
        archdsl.load("alexnet_original").backbone("conv1", "conv2").to_torch(),
        images(3, 67, 67),
    )
    a = weighted(model)[0](300 * x).relu()
    sums = torch.stack([a[:, max(0, i - 2) : i + 3].square().sum(1) for i in range(96)], 1)
    assert error(model(300 * x)[0], F.max_pool2d(a / (2 + 1e-4 * sums) ** 0.75, 3, 2)) < 1e-5


@pytest.mark.parametrize(("padding", "size"), [("same", 32), ("valid", 188)])
@torch.no_grad()
def test_unet(padding, size):
    model = archdsl.load("unet", width=2, padding=padding, input=(3, size, size)).to_torch()
    x = y = images(3, size, size)
    layers = iter(weighted(randomise(model, x)))

    def double(y):
        y = next(layers)(y).relu()
        return next(layers)(y).relu()

    skips = []
    for _ in range(4):
        skips.append(double(y))
        y = F.max_pool2d(skips[-1], 2)
    y = double(y)
    for skip in reversed(skips):
        y = next(layers)(y)
        y = double(torch.cat([F.pad(skip, [(y.shape[-1] - skip.shape[-1]) // 2] * 4), y], 1))
    assert error(model(x), next(layers)(y)) < 1e-5


@pytest.mark.parametrize("stride", [32, 8])
@torch.no_grad()
def test_backbone_features_are_timms(stride):
    x = images(3, 64, 64)
    reference = timm.create_model(
        "resnet18", features_only=True, out_indices=(1, 2, 3, 4), output_stride=stride
    )
    net = archdsl.load("resnet18", output_stride=stride).backbone()
    stages = [feature for feature in net.features if feature.name != "stem"]
    assert [f.channels for f in stages] == reference.feature_info.channels()
    assert [f.stride for f in stages] == reference.feature_info.reduction()
    model = net.to_torch().eval()
    archdsl.import_weights(model, randomise(reference, x).state_dict())
    assert max(error(a, b) for a, b in zip(model(x), reference(x), strict=True)) < 1e-4


FPN = """
use resnet18

network Pyramid(width = 16) {
  input 3x100x100
  body: ResNet18
  top5: body.layer4 -> conv(width, 1)
  top4: add(resize(body.layer3), body.layer3 -> conv(width, 1))
  top3: add(resize(body.layer2), body.layer2 -> conv(width, 1))
  p3: top3 -> conv(width, 3)
  p4: top4 -> conv(width, 3)
  p5: top5 -> conv(width, 3)
  output p3, p4, p5
}
"""


@torch.no_grad()
def test_a_feature_pyramid_on_another_files_resnet_is_torchvisions():
    x = images(3, 100, 100)
    resnet, neck = randomise(models.resnet18(), x), ops.FeaturePyramidNetwork([128, 256, 512], 16)
    net = archdsl.parse(FPN)
    assert not net.warnings
    model = net.to_torch().eval()
    report = archdsl.import_weights(model.body, resnet.state_dict(), backbone=True)
    assert report.unused == ("fc.weight", "fc.bias")
    theirs = [*weighted(neck.inner_blocks)[::-1], *weighted(neck.layer_blocks)]
    for ours, layer in zip(weighted(model)[-6:], theirs, strict=True):
        ours.load_state_dict(layer.state_dict())
    stages = models._utils.IntermediateLayerGetter(resnet, {f"layer{i}": i for i in "234"})
    assert max(map(error, model(x), neck(stages(x)).values())) < 1e-4
