"""Families that need padding, arithmetic or three sides give their references' gradients too."""

import pytest
import timm
import torch
from support.references import error, images, norm_constants
from torch import nn
from torchvision import models

import archdsl

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def cyclegan(width=64, blocks=9):
    """From the paper's appendix: c7s1-64, d128, d256, R256 nine times, u128, u64, c7s1-3."""

    def normed(layer):
        return [layer, nn.InstanceNorm2d(layer.out_channels), nn.ReLU()]

    def reflected(inputs, outputs, kernel):
        return [nn.ReflectionPad2d(kernel // 2), *normed(nn.Conv2d(inputs, outputs, kernel))]

    wide = 4 * width
    return nn.Sequential(
        *reflected(3, width, 7),
        *normed(nn.Conv2d(width, 2 * width, 3, 2, 1)),
        *normed(nn.Conv2d(2 * width, wide, 3, 2, 1)),
        *[
            Residual(*reflected(wide, wide, 3), *reflected(wide, wide, 3)[:-1])
            for _ in range(blocks)
        ],
        *normed(nn.ConvTranspose2d(wide, 2 * width, 3, 2, 1, 1)),
        *normed(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1)),
        *reflected(width, 3, 7)[:2],
        nn.Tanh(),
    )


def resnet18_with(sides, channels):
    """torchvision's, with each layer built again for another number of sides."""
    model = models.resnet18()
    for name, old in list(model.named_modules()):
        kind = getattr(nn, type(old).__name__.replace("2d", f"{sides}d"), None)
        if isinstance(old, nn.Conv2d):
            window = old.kernel_size[0], old.stride[0], old.padding[0]
            inputs = channels if name == "conv1" else old.in_channels
            model.set_submodule(name, kind(inputs, old.out_channels, *window, bias=False))
        elif isinstance(old, nn.BatchNorm2d):
            model.set_submodule(name, kind(old.num_features))
        elif isinstance(old, nn.MaxPool2d):
            model.set_submodule(name, kind(3, 2, 1))
        elif isinstance(old, nn.AdaptiveAvgPool2d):
            model.set_submodule(name, kind(1))
    return model


def tm(name):
    return lambda: timm.create_model(name)


def deeplab():
    return models.segmentation.deeplabv3_resnet50(weights_backbone=None, aux_loss=False)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


IMAGE = (3, 40, 48)
CASES = [
    ("convnextv2_tiny", {"blocks": [2, 2, 6, 2], "width": 40}, tm("convnextv2_atto"), (3, 64, 64)),
    ("efficientnet_v2_s", {}, models.efficientnet_v2_s, IMAGE),
    ("repvgg_a0", {}, tm("repvgg_a0"), IMAGE),
    ("resnest50d", {"blocks": [2, 2, 2, 2]}, tm("resnest26d"), IMAGE),
    ("deeplabv3_resnet50", {}, deeplab, (3, 24, 104)),
    ("r2plus1d_18", {}, models.video.r2plus1d_18, (3, 3, 20, 20)),
    ("cyclegan_generator", {"width": 8}, lambda: cyclegan(8), (3, 20, 24)),
    ("resnet18", {}, lambda: resnet18_with(1, 12), (12, 150)),
    slow("resnet18", {}, lambda: resnet18_with(3, 1), (1, 20, 33, 40)),
    slow("convnextv2_tiny", {}, tm("convnextv2_tiny"), (3, 64, 64)),
    slow("resnest50d", {}, tm("resnest50d"), IMAGE),
    slow("repvgg_a0", {"a": 1, "blocks": [4, 6, 16, 1]}, tm("repvgg_b0"), IMAGE),
    slow("cyclegan_generator", {}, cyclegan, (3, 20, 24)),
    slow(
        "efficientnet_v2_s",
        {"blocks": [3, 5, 5, 7, 14, 18, 5], "widths": [24, 48, 80, 160, 176, 304, 512]},
        models.efficientnet_v2_m,
        IMAGE,
    ),
]


@torch.no_grad()
def unsettle(model, x):
    """Gives each scale, shift and statistic a value of its own, and keeps the signal alive."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter.uniform_(*((-0.1, 0.1) if name.endswith("bias") else (0.5, 1)))
    norms = {m: m.momentum for m in model.eval().modules() if isinstance(m, BATCH_NORMS)}
    for norm in norms:
        norm.train().momentum = 1.0
    model(x)
    for norm, momentum in norms.items():
        norm.eval().momentum = momentum
        norm.running_var.add_(0.1 * norm.running_var.mean())


def outputs_and_gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    y = y["out"] if isinstance(y, dict) else y
    y.backward(images(*y.shape[1:], dtype=y.dtype))
    return y, x.grad


@pytest.mark.parametrize(("name", "arguments", "make", "shape"), CASES)
def test_outputs_and_gradients_agree(name, arguments, make, shape):
    torch.manual_seed(0)
    reference, x = make().double(), images(*shape, dtype=torch.double)
    unsettle(reference, x)
    model = archdsl.load(name, input=shape, **arguments).to_torch(plain=True).double().eval()
    report = archdsl.import_weights(model, reference.state_dict())
    assert not report.fresh and not report.unused
    assert norm_constants(model) == norm_constants(reference)

    ours, theirs = (outputs_and_gradients(each, x) for each in (model, reference))
    assert error(theirs[0][0], theirs[0][1]) > 1e-3, "the output should depend on the input"
    assert max(map(error, ours, theirs)) < 1e-9
    # No two tensors have the same values, so a weight's sum says which one it is.
    wanted = {round(p.sum().item(), 9): p.grad.flatten() for p in reference.parameters()}
    scale = max(grad.norm() for grad in wanted.values())
    for key, p in model.named_parameters():
        expected = wanted.pop(round(p.sum().item(), 9))
        assert (p.grad.flatten() - expected).norm() < 1e-9 * scale, key
    assert not wanted


@pytest.mark.parametrize(("radix", "groups"), [(4, 2), (1, 4)])
def test_split_attention_with_groups(radix, groups):
    reference = timm.layers.SplitAttn(
        8 * groups, radix=radix, groups=groups, norm_layer=nn.BatchNorm2d
    )
    unsettle(reference, x := images(8 * groups, 5, 6))
    body = f"input {8 * groups}x5x6\nsplit_attention(8, {radix}, {groups})"
    text = f"use resnest50d\nnetwork N {{\n{body}\n}}"
    model = archdsl.parse(text).to_torch().eval()
    archdsl.import_weights(model, reference.state_dict())
    torch.testing.assert_close(model(x), reference(x))


@pytest.mark.parametrize("name", ["deeplabv3_resnet50", "resnest50d"])
def test_batch_norm_after_a_global_pool_is_no_mistake(name):
    assert not archdsl.load(name).warnings
    assert any(
        "batch norm on a 1×1" in w.message for w in archdsl.load(name, input="3x8x8").warnings
    )
