"""Published networks that the language was not designed around need no change to the compiler."""

from pathlib import Path

import pytest
import timm
from support.references import assert_same_network
from torchvision import models

import archdsl

CASES = {
    "squeezenet": (models.squeezenet1_1, 64),
    "shufflenet_v2": (models.shufflenet_v2_x1_0, 64),
    "dpn": (lambda: timm.create_model("dpn68"), 64),
    "res2net": (lambda: timm.create_model("res2net50_26w_4s"), 64),
    "mnasnet": (lambda: timm.create_model("mnasnet_100"), 64),
    "inception_v3": (lambda: timm.create_model("inception_v3"), 107),
    "xception": (lambda: timm.create_model("legacy_xception"), 71),
}


@pytest.mark.parametrize("name", CASES)
def test_outputs_agree(name):
    reference, size = CASES[name]
    net = archdsl.load(Path(__file__).parent / "unlisted" / f"{name}.arch")
    assert not net.warnings
    # Once sorted, nothing says which of two equal 1×1s is `branch1x1` and which `branch_pool`.
    assert_same_network(net, reference(), size, also_sorted=name != "inception_v3")
