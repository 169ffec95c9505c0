"""The shipped transformers give their references' outputs and gradients, from any checkpoint."""

import copy

import diffusers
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
SWIN = {"width": 8, "blocks": [2, 3], "heads": [2, 4], "window": 4, "input": "3x64x64"}
MIXER = {"width": 16, "depth": 2, "patch": 8, "input": "3x32x32"}  # As many tokens as channels.
MOBILE = {"input": "3x64x64"}
GPT2 = {"width": 16, "depth": 11, "heads": 2, "words": 12, "context": 12}
LLAMA = {"width": 24, "depth": 11, "heads": 6, "key_heads": 2, "hidden": 40, "words": 50}
LLAMA |= {"input": "ids(9)"}


def of_timm(name, **options):
    return lambda: timm.create_model(name, **options)


def of_transformers(name, **options):
    kind = getattr(transformers, name)
    return lambda: kind(kind.config_class(**options))


def llama(width=576, depth=30, heads=9, key_heads=3, hidden=1536, words=49152, tied=True, **_):
    return of_transformers(
        "LlamaForCausalLM",
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        intermediate_size=hidden,
        vocab_size=words,
        tie_word_embeddings=tied,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100000},
    )


def diffusion(widths=(128, 256, 256, 256), n=2, attend=(1,), groups=32, **_):
    kinds = ["Attn" * (level in attend) for level in range(len(widths))]
    return lambda: diffusers.UNet2DModel(
        block_out_channels=widths,
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
        layers_per_block=n,
        attention_head_dim=None,
        norm_num_groups=groups,
        norm_eps=1e-6,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
    )


UNET = {"widths": [8, 16, 16, 16], "groups": 2, "input": "3x16x16"}
EVEN_UNET = {"widths": [8, 8], "n": 1, "attend": [0, 1], "groups": 2, "input": "3x8x8"}
SQUARE_LLAMA = LLAMA | {"depth": 2, "key_heads": 6, "hidden": 24, "tied": False}
SMALL = {
    "vit timm": (
        "vit_b_16",
        VIT,
        of_timm(
            "vit_base_patch16_224",
            img_size=32,
            embed_dim=24,
            depth=11,
            num_heads=3,
            patch_size=8,
            num_classes=5,
        ),
    ),
    "vit torchvision": (
        "vit_b_16",
        VIT,
        lambda: models.VisionTransformer(32, 8, 11, 3, 24, 96, num_classes=5),
    ),
    "vit transformers": (
        "vit_b_16",
        VIT | {"layer_norm": "layer_norm(eps = 0.000000000001)"},
        of_transformers(
            "ViTForImageClassification",
            hidden_size=24,
            intermediate_size=96,
            image_size=32,
            patch_size=8,
            num_hidden_layers=11,
            num_attention_heads=3,
            num_labels=5,
        ),
    ),
    "deit timm": (
        "deit_tiny",
        {"depth": 2, "input": "3x32x48"},
        of_timm("deit_tiny_patch16_224", depth=2, img_size=(32, 48)),
    ),
    "mixer timm": (
        "mixer_b_16",
        MIXER,
        lambda: timm.models.MlpMixer(img_size=32, patch_size=8, num_blocks=2, embed_dim=16),
    ),
    "swin timm": (
        "swin_t",
        SWIN,
        lambda: timm.models.SwinTransformer(
            64, embed_dim=8, depths=(2, 3), num_heads=(2, 4), window_size=4
        ),
    ),
    "swin torchvision": (
        "swin_t",
        SWIN,
        lambda: models.SwinTransformer([4, 4], 8, [2, 3], [2, 4], [4, 4]),
    ),
    "swin transformers": (
        "swin_t",
        SWIN,
        of_transformers(
            "SwinForImageClassification",
            image_size=64,
            embed_dim=8,
            depths=[2, 3],
            num_heads=[2, 4],
            window_size=4,
            num_labels=1000,
        ),
    ),
    "mobilevit timm": ("mobilevit_xxs", MOBILE, of_timm("mobilevit_xxs")),
    "mobilevit transformers": (
        "mobilevit_xxs",
        MOBILE,
        of_transformers(
            "MobileViTForImageClassification",
            hidden_sizes=[64, 80, 96],
            neck_hidden_sizes=[16, 16, 24, 48, 64, 80, 320],
            expand_ratio=2.0,
            num_labels=1000,
        ),
    ),
    "gpt2": (
        "gpt2",
        GPT2,
        of_transformers(
            "GPT2LMHeadModel",
            n_embd=16,
            n_layer=11,
            n_head=2,
            vocab_size=12,
            n_positions=12,
            bos_token_id=0,
            eos_token_id=0,
        ),
    ),
    "llama": ("smollm2_135m", LLAMA, llama(**LLAMA)),
    "llama, square and untied": ("smollm2_135m", SQUARE_LLAMA, llama(**SQUARE_LLAMA)),
    "diffusion": ("ddpm_unet", UNET, diffusion(**UNET)),
    "diffusion, of one width": ("ddpm_unet", EVEN_UNET, diffusion(**EVEN_UNET)),
}
FULL = {
    "vit_b_16": of_timm("vit_base_patch16_224"),
    "deit_tiny": of_timm("deit_tiny_patch16_224"),
    "mixer_b_16": of_timm("mixer_b16_224"),
    "swin_t": of_timm("swin_tiny_patch4_window7_224"),
    "mobilevit_xxs": of_timm("mobilevit_xxs"),
    "gpt2": of_transformers("GPT2LMHeadModel"),
    "smollm2_135m": llama(),
    "ddpm_unet": diffusion(),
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
