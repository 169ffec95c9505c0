"""Every family computes what torchvision, timm or pytorchcv computes, given the same weights."""

from functools import partial

import pytest
import timm
import torch
from pytorchcv.model_provider import get_model
from pytorchcv.models.densenet_cifar import get_densenet_cifar
from pytorchcv.models.pyramidnet import get_pyramidnet
from pytorchcv.models.pyramidnet_cifar import get_pyramidnet_cifar
from pytorchcv.models.wrn_cifar import get_wrn_cifar
from support.references import assert_same_network, error, images, randomise
from torch import nn
from torchvision import models

import archdsl

slow = partial(pytest.param, marks=pytest.mark.slow)


def any_size(model):
    model.features.final_pool = nn.AdaptiveAvgPool2d(1)
    return model


def tv(name, **options):
    return lambda: models.get_model(name, **options)


def tm(name, **options):
    return lambda: timm.create_model(name, **options)


def cv(name):
    return lambda: any_size(get_model(name))


def pyramid(depth, alpha, bottleneck=False):
    return lambda: any_size(get_pyramidnet_cifar(10, depth, alpha, bottleneck))


def googlenet(aux):
    return models.googlenet(aux_logits=aux, init_weights=False)


def original_googlenet():
    """torchvision's, with each of its departures from the paper undone."""
    model = googlenet(False)
    for name, unit in list(model.named_modules()):
        if hasattr(unit, "bn"):
            old = unit.conv
            size = 5 if name.endswith("branch3.1") else old.kernel_size[0]
            unit.conv = nn.Conv2d(old.in_channels, old.out_channels, size, old.stride, size // 2)
            unit.bn = nn.Identity()
    model.maxpool1 = nn.Sequential(model.maxpool1, nn.LocalResponseNorm(5))
    model.maxpool2 = nn.Sequential(nn.LocalResponseNorm(5), model.maxpool2)
    model.maxpool4 = nn.MaxPool2d(3, 2, ceil_mode=True)
    return model


def dilated(*stages):
    return tv("resnet50", replace_stride_with_dilation=stages)


CASES = [
    ("alexnet", {}, tv("alexnet"), 63),
    ("googlenet", {}, lambda: googlenet(False), 70),
    ("googlenet_original", {}, original_googlenet, 70),
    ("resnet18", {}, tv("resnet18"), 65),
    ("resnet18", {"output_stride": 8}, tm("resnet18", output_stride=8), 48),
    ("resnet50", {"output_stride": 16}, dilated(False, False, True), 64),
    ("resnet50_v1", {}, cv("resnet50"), 64),
    ("resnet50d", {}, tm("resnet50d"), 72),
    ("resnext50_32x4d", {}, tv("resnext50_32x4d"), 64),
    ("seresnet50", {}, tm("seresnet50"), 64),
    ("resnet20", {"shortcut": "B"}, cv("resnet20_cifar10"), 28),
    ("preact_resnet164", {"v1": False}, cv("preresnet164bn_cifar10"), 16),
    ("preact_resnet164", {"depth": 20, "bottleneck": False}, cv("preresnet20_cifar10"), 16),
    ("wrn16_8", {"k": 2}, lambda: get_wrn_cifar(10, blocks=16, width_factor=2), 32),
    ("pyramidnet_a48", {}, pyramid(110, 48), 33),
    ("pyramidnet164_a270", {"depth": 29, "alpha": 45}, pyramid(29, 45, True), 32),
    (
        "pyramidnet200_a300",
        {"blocks": [3, 4, 6, 3], "alpha": 48},
        lambda: any_size(get_pyramidnet(50, 48)),
        70,
    ),
    ("densenet_bc100_k12", {}, cv("densenet100_k12_bc_cifar10"), 16),
    # pytorchcv halves the channels even without bottlenecks.
    (
        "densenet40_k12",
        {"growth": 8, "compression": 0.5},
        lambda: get_densenet_cifar(10, 40, 8, False),
        32,
    ),
    ("mobilenet_v2", {}, tv("mobilenet_v2"), 64),
    ("mobilenet_v2", {"width": 0.35}, tv("mobilenet_v2", width_mult=0.35), 64),
    ("mobilenet_v3_large", {}, tv("mobilenet_v3_large"), 64),
    ("efficientnet_b0", {}, tv("efficientnet_b0"), 64),
    ("efficientnet_b0", {"width": 1.1, "depth": 1.2}, tm("efficientnet_b2"), 64),
    ("regnet_y_800mf", {}, tv("regnet_y_800mf"), 64),
    (
        "regnet_y_800mf",
        {"depth": 22, "w0": 24, "wa": 24.48, "wm": 2.54, "se_ratio": 0},
        tv("regnet_x_400mf"),
        64,
    ),
    ("convnext_tiny", {}, tv("convnext_tiny"), 64),
    ("convnext_tiny", {"blocks": [2, 2, 6, 2], "width": 40}, tm("convnext_atto"), 64),
    slow("vgg11", {}, tv("vgg11"), 32),
    slow("vgg13", {}, tv("vgg13"), 32),
    slow("vgg16", {}, tm("vgg16"), 224),
    slow("vgg16_bn", {}, tv("vgg16_bn"), 64),
    slow("vgg19", {}, tv("vgg19"), 32),
    slow("resnet34", {}, tm("resnet34"), 64),
    slow("resnet50", {"output_stride": 8}, dilated(False, True, True), 64),
    slow("resnet50", {"unit": "bottleneck(base_width = 128)"}, tv("wide_resnet50_2"), 64),
    slow("resnet50", {}, cv("resnet50b"), 64),
    slow("resnet101", {}, tv("resnet101"), 64),
    slow("resnet152", {}, tv("resnet152"), 64),
    slow("resnet50d", {}, tm("resnet50d"), 240),
    slow("seresnet50", {"v1": True}, cv("seresnet50"), 64),
    slow("resnet110", {"shortcut": "B"}, cv("resnet110_cifar10"), 32),
    slow("preact_resnet1001", {"v1": False}, cv("preresnet1001_cifar10"), 16),
    slow("wrn28_10", {}, cv("wrn28_10_cifar10"), 16),
    slow("pyramidnet_a84", {}, cv("pyramidnet110_a84_cifar10"), 32),
    slow("pyramidnet272_a200", {}, cv("pyramidnet272_a200_bn_cifar10"), 16),
    slow("densenet121", {}, cv("densenet121"), 64),
    slow("densenet161", {}, tv("densenet161"), 64),
    slow("densenet169", {}, tm("densenet169"), 64),
    slow("densenet201", {}, tv("densenet201"), 64),
    slow("mobilenet_v2", {}, tm("mobilenetv2_100"), 64),
    slow(
        "mobilenet_v3_large",
        {"bn": "bn(eps = 0.00001, momentum = 0.1)"},
        tm("mobilenetv3_large_100"),
        64,
    ),
    slow("efficientnet_b0", {}, tm("efficientnet_b0"), 64),
    slow("convnext_tiny", {}, tm("convnext_tiny"), 64),
]


@pytest.mark.parametrize(("name", "arguments", "reference", "size"), CASES)
def test_outputs_agree(name, arguments, reference, size):
    assert_same_network(archdsl.load(name, **arguments), reference(), size)


@torch.no_grad()
def test_vgg_features_agree():
    """The classifier's 124M weights are left to the slow cases."""
    x = images(3, 32, 32)
    features = randomise(models.vgg.make_layers(models.vgg.cfgs["D"], batch_norm=True), x)
    model = archdsl.load("vgg16_bn").backbone("block5", "block1").to_torch().eval()
    archdsl.import_weights(model, features.state_dict())
    assert error(model(x)[0], features[:-1](x)) < 1e-4


@torch.no_grad()
def test_googlenet_gives_main_logits_then_each_auxiliary():
    x = images(3, 96, 96)
    reference = randomise(googlenet(True), x)
    reference.training = True  # It returns its auxiliaries only in training; no layer is switched.
    main, aux2, aux1 = reference(x)
    model = archdsl.load("googlenet", aux=True).to_torch().eval()
    archdsl.import_weights(model, reference.state_dict())
    assert max(map(error, model(x), (main, aux1, aux2))) < 1e-4

    without = archdsl.load("googlenet").to_torch().eval()
    unused = archdsl.import_weights(without, reference.state_dict()).unused
    assert {key.split(".")[0] for key in unused} == {"aux1", "aux2"}
    assert error(without(x), main) < 1e-4


def backward(model, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = model(x)
    nn.functional.cross_entropy(y, torch.arange(len(x))).backward()
    return y, x.grad


@pytest.mark.parametrize(
    ("name", "make", "size"),
    [
        ("resnet50", tv("resnet50"), 64),
        ("densenet121", tv("densenet121"), 64),
        ("pyramidnet_a270", pyramid(110, 270), 8),
        slow("pyramidnet_a270", partial(get_model, "pyramidnet110_a270_cifar10"), 32),
    ],
)
def test_outputs_gradients_and_statistics_agree_in_both_modes(name, make, size):
    """In doubles, because in floats a ReLU that flips hides errors of a percent in a gradient."""
    x = images(3, size, size)
    reference = randomise(make(), x).double()
    model = archdsl.load(name).to_torch().double()
    keys = archdsl.import_weights(model, reference.state_dict()).loaded
    theirs = dict(reference.named_parameters())
    for training in (False, True):
        actual = backward(model.train(training), x.double())
        expected = backward(reference.train(training), x.double())
        assert max(map(error, actual, expected)) < 1e-9
        for key, parameter in model.named_parameters():
            torch.testing.assert_close(parameter.grad, theirs[keys[key]].grad, rtol=1e-6, atol=1e-9)
        state = reference.state_dict()
        for key, buffer in model.named_buffers():
            torch.testing.assert_close(buffer, state[keys[key]])
