import re
from fractions import Fraction

import pytest

import archdsl
from archdsl import files
from archdsl.analysis.units import short, short_bytes

TOTALS = ("params", "macs", "depth", "receptive_field", "gated", "activation_bytes")
# The number in these names is the depth that their papers give.
NAMED_BY_DEPTH = (
    r"(?:vgg|plain|resnet|preact_resnet|resnext|seresnet|pyramidnet|lenet|densenet(?:_bc)?)(\d+)"
)
DEPTHS = {
    "alexnet": 8,
    "googlenet": 22,
    "googlenet_original": 22,
    "capsnet": 3,
    "pyramidnet_a270": 110,
    "unet": 23,
    # The stem of three layers still goes by ResNet-50; the rule that gives 121 gives 265.
    "resnet50d": 52,
    "densenet264": 265,
    # Wide ResNets count two of their projections.
    "wrn16_8": 14,
    "wrn28_10": 26,
}


@pytest.mark.parametrize("name", files.shipped_names())
def test_shipped_specs_have_their_papers_depth_and_the_same_totals_at_every_level(name):
    net = archdsl.load(name)
    reports = [net.summary(by) for by in ("stage", "block", "layer")]
    assert (reports[0]["params"], reports[0]["macs"]) == (net.params, net.macs)
    for report in reports:
        assert [report[key] for key in TOTALS] == [reports[0][key] for key in TOTALS]
        for key in ("params", "macs", "activation_bytes"):
            assert sum(row[key] for row in report.rows) == report[key]
    if named := re.match(NAMED_BY_DEPTH, name) or name in DEPTHS:
        assert reports[0]["depth"] == (DEPTHS.get(name) or int(named[1]))


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_totals_and_stages_against_torchinfo_and_the_flop_counter(name):
    import torch
    import torchinfo
    import torchvision
    from torch.utils.flop_counter import FlopCounterMode

    model = torchvision.models.get_model(name).eval()
    report = archdsl.load(name, input=(3, 64, 64)).summary()
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 64, 64))
    assert 2 * report["macs"] == counter.get_total_flops()
    assert report["params"] == torchinfo.summary(model, verbose=0).total_params
    for row in report.rows[1:5] if name == "resnet18" else ():
        assert 2 * row["macs"] == sum(counter.get_flop_counts()[f"ResNet.{row['name']}"].values())


def test_rows_by_stage():
    rows = archdsl.load("resnet50").summary().rows
    assert [row["name"] for row in rows] == ["stem", "layer1", "layer2", "layer3", "layer4", "head"]
    assert (rows[2]["content"], rows[2]["outputs"]) == ("4 × bottleneck", [[512, 28, 28]])
    assert [row["stride"] and row["stride"][0] for row in rows] == [4, 4, 8, 16, 32, None]
    assert sum(row["macs_share"] for row in rows) == pytest.approx(1)


def test_layers_have_the_names_of_the_graph():
    net = archdsl.load("unet")
    assert [row["name"] for row in net.summary("layer").rows] == list(net.graph)[1:]


def test_a_network_inside_another_is_opened_to_its_stages():
    net = archdsl.parse("use resnet50\nnetwork N {\n input 3x64x64\n body: ResNet\n softmax\n}")
    assert [row["name"] for row in net.summary().rows][1::5] == ["body.layer1", "softmax1"]
    assert net.summary("block").rows[1]["name"] == "body.layer1.0"


def test_a_gate_adds_no_depth_even_on_one_pixel():
    assert archdsl.load("seresnet50", input=(3, 32, 32)).summary()["depth"] == 50


def test_upsampling_gives_a_fractional_stride():
    report = archdsl.parse("network N {\n input 3x8x8\n upsample(4)\n}").summary()
    assert report.rows[0]["stride"] == [0.25, 0.25]
    assert f" {Fraction(1, 4)} " in str(report)


@pytest.mark.parametrize("format", ["text", "json", "csv", "markdown", "latex"])
def test_a_network_without_layers(format):
    report = archdsl.parse("network N {\n input 3x8x8\n identity\n}").summary()
    assert report["params"] == report["depth"] == 0
    assert report.render(format)


def test_unknown_level_or_format():
    net = archdsl.load("lenet5")
    with pytest.raises(archdsl.ArchError, match="stage, block and layer"):
        net.summary("module")
    with pytest.raises(archdsl.ArchError, match="no format `html`"):
        net.summary().render("html")


def test_short_counts():
    counts = [0, 999, 1000, 269_722, 999_500, 25_557_032, 4_089_184_256, -1234]
    expected = ["0", "999", "1.00K", "270K", "1.00M", "25.6M", "4.09G", "-1.23K"]
    assert [short(n) for n in counts] == expected
    assert [short_bytes(n) for n in (12, 8192, 85_909_504)] == ["12 B", "8.19 kB", "85.9 MB"]
