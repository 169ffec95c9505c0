"""A small network written twice, for the tests of `import_weights`."""

import copy

import pytest
import torch
from support.references import images
from torch import nn
from torchvision import models

import archdsl
from archdsl import ArchError, import_weights

X = images(3, 40, 40)
SMALL = """
network Small(classes = 5, last = 2) {
  input 3x40x40
  stem: conv(8, 3, bias = false) -> bn -> relu
  stage layer1: 11 x basic(8)
  stage layer2: last x bottleneck(2, stride = 2)
  head: global_avg_pool -> flatten -> linear(classes)
}
"""


class Reference(nn.Module):
    """Its shortcut has the shapes of its last branch layer, and `layer1.10` sorts before `.2`."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.layer1 = nn.Sequential(*[models.resnet.BasicBlock(8, 8) for _ in range(11)])
        down = nn.Sequential(nn.Conv2d(8, 8, 1, stride=2, bias=False), nn.BatchNorm2d(8))
        self.layer2 = nn.Sequential(
            models.resnet.Bottleneck(8, 2, 2, down), models.resnet.Bottleneck(8, 2)
        )
        self.fc = nn.Linear(8, 5)

    def features(self, x):
        return self.layer2(self.layer1(self.bn1(self.conv1(x)).relu()))

    def forward(self, x):
        return self.fc(self.features(x).mean((2, 3)))


def small(**arguments):
    return archdsl.parse(SMALL, **arguments).to_torch().eval()


def by_name(state):
    return dict(sorted(state.items()))


def prefixed(prefix):
    return lambda state: {prefix + key: value for key, value in state.items()}


def assert_refused(model, checkpoint, message, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ArchError, match=message):
        import_weights(model, checkpoint, **options)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def built(body, shape="4"):
    return archdsl.parse(f"network N {{\ninput {shape}\n{body}\n}}").to_torch().eval()
