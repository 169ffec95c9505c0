"""HRNet and RetinaNet give their references' outputs and gradients, from a bare state dict."""

import re

import pytest
import timm
from support.references import error, images, randomise
from torch import nn
from torchvision.models import detection

import archdsl
from archdsl import files


class RawRetinaNet(nn.Module):
    """Torchvision's detector without its anchors and its suppression."""

    def __init__(self, detector):
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x):
        found = self.head(list(self.backbone(x).values()))
        return found["cls_logits"], found["bbox_regression"]


def hrnet():
    return timm.create_model("hrnet_w18")


def retinanet():
    return RawRetinaNet(detection.retinanet_resnet50_fpn(weights=None, weights_backbone=None))


def outputs_and_gradients(model, x):
    x = x.clone().requires_grad_()
    outputs = model(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sum(y.sin().sum() for y in outputs).backward()
    return [*outputs, x.grad]


@pytest.mark.parametrize(
    ("name", "build", "sides"),
    [("hrnet_w18", hrnet, (64, 32)), ("retinanet_resnet50", retinanet, (72, 40))],
)
def test_outputs_and_gradients_are_the_references(name, build, sides):
    x = images(3, *sides)
    reference = randomise(build(), x).double()
    model = archdsl.load(name).to_torch(plain=True).double().eval()
    report = archdsl.import_weights(model, reference.state_dict())
    assert not report.fresh and not report.unused
    ours, theirs = (outputs_and_gradients(each, x.double()) for each in (model, reference))
    assert max(map(error, ours, theirs)) < 1e-8
    gradients = {float(p.detach().sum()): p.grad for p in reference.parameters()}
    for parameter in model.parameters():
        assert error(parameter.grad, gradients[float(parameter.detach().sum())]) < 1e-8


def test_hrnet_is_short_and_its_classes_are_those_of_the_spec():
    family = (files.SPECS / "families" / "hrnet.arch").read_text("utf-8")
    assert len((family + (files.SPECS / "hrnet_w18.arch").read_text("utf-8")).splitlines()) <= 60
    source = archdsl.load("hrnet_w18").source()
    assert not re.findall(r"other\d|class \w+\d\(", source)
    assert "def forward(self, xs: list[torch.Tensor]) -> list[torch.Tensor]:" in source
