"""The shipped specs as test cases: one of each family by default, and the rest as slow."""

import pytest

from archdsl import files

FAMILIES = (
    *("capsnet_decoder", "convnext_tiny", "densenet40_k12", "efficientnet_b0", "googlenet"),
    *("lenet5", "mobilenet_v3_large", "pyramidnet_a48", "regnet_y_800mf", "resnet20", "unet"),
    *("resnet50d", "wrn16_8"),
)


def each_shipped_name():
    return [
        name if name in FAMILIES else pytest.param(name, marks=pytest.mark.slow)
        for name in files.shipped_names()
    ]
