"""The shipped transformers give their references' outputs and gradients, from any checkpoint."""

import copy

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from support.references import error, images, randomise
from torchvision import models

import archdsl
from archdsl import import_weights
from archdsl.capture import leaves
from archdsl.runtime.examples import example_inputs

VIT = {"width": 24, "depth": 11, "heads": 3, "patch": 8, "classes": 5, "input": "3x32x32"}
TIMM_VIT = {"embed_dim": 24, "depth": 11, "num_heads": 3, "patch_size": 8, "num_classes": 5}


def hf_vit():
    sizes = {"hidden_size": 24, "intermediate_size": 96, "image_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(
        num_hidden_layers=11, num_attention_heads=3, num_labels=5, layer_norm_eps=1e-6, **sizes
    )
    return transformers.ViTForImageClassification(config)


SMALL = {
    "vit timm": (
        "vit_b_16",
        VIT,
        lambda: timm.create_model("vit_base_patch16_224", img_size=32, **TIMM_VIT),
    ),
    "vit torchvision": (
        "vit_b_16",
        VIT,
        lambda: models.VisionTransformer(32, 8, 11, 3, 24, 96, num_classes=5),
    ),
    "vit transformers": ("vit_b_16", VIT, hf_vit),
    "deit timm": (
        "deit_tiny",
        {"depth": 2, "input": "3x32x48"},
        lambda: timm.create_model("deit_tiny_patch16_224", depth=2, img_size=(32, 48)),
    ),
}
FULL = {
    "vit_b_16": lambda: timm.create_model("vit_base_patch16_224"),
    "deit_tiny": lambda: timm.create_model("deit_tiny_patch16_224"),
}
CASES = [pytest.param(*case, id=name) for name, case in SMALL.items()] + [
    pytest.param(name, {}, make, id=f"{name} in full", marks=pytest.mark.slow)
    for name, make in FULL.items()
]


def output(module, inputs):
    return next(leaves(module(*inputs), torch.Tensor))


def gradients(module, inputs):
    """The output, and the state dict with each parameter's gradient in its place."""
    y = output(module, inputs)
    y.backward(images(*y.shape[1:], batch=len(y), dtype=y.dtype))
    state = module.state_dict(keep_vars=True)
    return y, {key: x if x.grad is None else x.grad for key, x in state.items()}


@pytest.mark.parametrize(("name", "arguments", "make"), CASES)
def test_outputs_and_gradients(name, arguments, make, tmp_path):
    net = archdsl.load(name, **arguments)
    ours = theirs = example_inputs(net.ir, batch=2 if arguments else 1)
    if name == "ddpm_unet":
        steps = torch.tensor([3.0, 700.0])[: len(ours[0])]
        ours, theirs = (ours[0], steps[:, None]), (ours[0], steps)
    source, model = randomise(make(), theirs[0]), net.to_torch(plain=True).eval()
    blank = copy.deepcopy(model)

    report = import_weights(model, source.state_dict())
    assert not report.fresh and all("relative_position_index" in key for key in report.unused)
    (actual, got), (expected, wanted) = gradients(model, ours), gradients(source, theirs)
    assert error(actual, expected) < 1e-4
    import_weights(blank, wanted)
    wanted = dict(blank.named_parameters())
    largest = max(float(x.detach().norm()) for x in wanted.values())
    for key, x in wanted.items():  # Some are zero but for rounding, as a key's bias is.
        assert (got[key] - x).norm() < 2e-3 * x.norm() + 1e-6 * largest, key

    path = tmp_path / "sorted.safetensors"
    save_file({key: x.clone() for key, x in source.state_dict().items()}, path)
    for checkpoint, options in [(path, {}), (source, {"example": ours})]:
        for x in blank.parameters():
            x.detach().zero_()
        other = import_weights(blank, checkpoint, **options)
        assert other.loaded == report.loaded and other.compared == bool(options)
        assert all(map(torch.equal, blank.parameters(), model.parameters()))
