"""Small copies of published models, and the modules of the shipped specs."""

from collections import Counter

import pytest
from support.listings import difference, lifted, names, parameter_count, shake

import archdsl
from archdsl.ir.flat import flatten
from archdsl.ir.shapes import Ids

IMAGE, LARGER = (3, 64, 64), (3, 96, 128)


def checked(model, shape, other=None):
    listing = lifted(shake(model), shape, other=other and [other])
    assert parameter_count(listing) == sum(p.numel() for p in model.parameters())
    for each in [shape] if listing.held or not other else [shape, other]:
        assert difference(listing, model, [each]) < 1e-4
    return Counter(names(listing).split())


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("convnext_atto", {"depths": (1, 1, 1, 1)}, {"linear": 1, "grid": 0, "channel_scale": 4}),
        ("tf_mobilenetv3_small_075", {}, {"zero_pad": 0}),
        ("test_nfnet", {}, {"mean": 0}),
        ("resnetblur18", {}, {"avg_pool": 8}),
        ("pvt_v2_b0", {"depths": (1, 1, 1, 1)}, {"attend": 4, "rearrange": 0}),
        ("efficientvit_b0", {}, {"einsum": 8}),
    ],
)
def test_timm_at_two_sizes(name, options, counts):
    found = checked(pytest.importorskip("timm").create_model(name, **options), IMAGE, LARGER)
    assert {op: found[op] for op in counts} == counts


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("deit_tiny_distilled_patch16_224", {"depth": 1}, {"class_token": 2, "positions": 1}),
        ("beit_base_patch16_224", {"depth": 1, "embed_dim": 24}, {"by_offset": 1, "concat": 0}),
        (
            "swin_tiny_patch4_window7_224",
            {"depths": (2, 1), "num_heads": (1, 2), "embed_dim": 8, "window_size": 4},
            {"windows": 3, "relative_bias": 3, "merge_patches": 1, "roll": 0, "rearrange": 0},
        ),
    ],
)
def test_timm_transformers(name, options, counts):
    found = checked(pytest.importorskip("timm").create_model(name, img_size=64, **options), IMAGE)
    assert {op: found[op] for op in counts} == counts


@pytest.mark.parametrize("version", [1, 2])
def test_torchvisions_swin(version):
    """The second zeroes part of a bias in place."""
    swin = pytest.importorskip("torchvision.models.swin_transformer")
    block = swin.SwinTransformerBlockV2 if version == 2 else swin.SwinTransformerBlock
    model = swin.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4], block=block, num_classes=3)
    assert checked(model, IMAGE)["attend"] == 4


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM"])
def test_language_models(kind, attention):
    build = getattr(pytest.importorskip("transformers"), kind)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    more = {"intermediate_size": 8, "num_key_value_heads": 2, "vocab_size": 20}
    model = build(build.config_class(**sizes, **more, attn_implementation=attention))
    found = checked(model, 9, 12)
    assert (found["attend"], found["einsum"], found["tanh"], found["mean"]) == (1, 0, 0, 0)
    assert found["rotary"] == 2 * kind.startswith("Llama")


def meanings(ops):
    kept = [op for op in ops if op.values.get("p") != 0]
    rounded = [
        {k: round(v, 9) if type(v) is float else v for k, v in op.meaning().items()} for op in kept
    ]
    return Counter(
        f"{op.name} {each | {'init': 0}}" for op, each in zip(kept, rounded, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "arguments", "other"),
    [
        ("capsnet", {}, None),
        ("convnextv2_tiny", {"blocks": [1] * 4, "width": 8, "input": IMAGE}, LARGER),
        ("deit_tiny", {"depth": 1, "input": IMAGE}, None),
        ("mixer_b_16", {"width": 8, "depth": 2, "input": IMAGE}, None),
        ("mobilevit_xxs", {"input": IMAGE}, (3, 160, 128)),
        ("swin_t", {"width": 24, "blocks": [2] * 4, "window": 2, "input": IMAGE}, (3, 160, 128)),
        ("smollm2_135m", {"depth": 1, "words": 20, "input": "ids(8)"}, 11),
    ],
)
def test_a_spec_comes_back_with_its_own_operations(name, arguments, other):
    net = archdsl.load(name, **arguments)
    (shape,) = net.ir.input_shapes
    shape = int(shape[0]) if isinstance(shape, Ids) else shape
    listing = lifted(net.to_torch(plain=True), shape, other=other and [other])
    layers = flatten(net.ir).layers
    assert meanings(step.op for step in listing.steps) == meanings(layer.op for layer in layers)
