"""The forms in which libraries store attention, tied weights and free parameters."""

import copy

import pytest
import timm
import torch
import torchvision
import transformers
from support.references import error, images, randomise
from support.weights import assert_refused, built, by_name
from torch import nn

import archdsl
from archdsl import import_weights

forms = pytest.mark.parametrize("form", [dict, by_name])
T = images(5, 8)
TOKENS = "tokens(5, 8)"


def attention():
    return randomise(nn.MultiheadAttention(8, 2, batch_first=True), T)


def stored(source, names, order=range(4), transposed=False):
    """Its weights under these names: two if q, k and v are together, and four if apart."""
    count = len(names) - 1
    weights = [*source.in_proj_weight.chunk(count), source.out_proj.weight]
    biases = [*source.in_proj_bias.chunk(count), source.out_proj.bias]
    state = {}
    for n in (n for n in order if n <= count):
        state[f"attn.{names[n]}.weight"] = weights[n].T if transposed else weights[n]
        state[f"attn.{names[n]}.bias"] = biases[n]
    return state


THREE = "x: identity\n" + "{}: x -> linear(8)\n" * 3
MODELS = [
    "attention(2)",
    THREE.format(*"kvq") + "q -> attend(k, v, 2) -> linear(8)",
    THREE.format(*"abd") + "a -> attend(b, d, 2) -> linear(8)",
]


@forms
@pytest.mark.parametrize("body", MODELS, ids=["library", "keys first", "unnamed"])
@pytest.mark.parametrize(
    ("names", "options"),
    [
        ("qkv proj", {}),
        ("to_qkv to_out.0", {}),
        ("c_attn c_proj", {}),  # nanoGPT's are ordinary linear layers.
        ("c_attn c_proj", {"transposed": True}),
        ("q k v o", {}),
        ("to_q to_k to_v to_out.0", {}),
        ("query key value proj_attn", {}),
        ("q_proj k_proj v_proj out_proj", {"order": [1, 2, 0, 3]}),  # As CLIP and BART list them.
        ("self.query self.key self.value output.dense", {}),
    ],
)
def test_attention_as_it_is_stored(names, options, body, form):
    source, model = attention(), built(body, TOKENS)
    state = form(stored(source, names.split(), **options))
    report = import_weights(model, state)
    assert error(model(T), source(T, T, T)[0]) < 1e-5
    assert set(report.loaded.values()) == set(state) and not report.unused

    import_weights(again := built(body, TOKENS), state, keys=report.loaded)
    assert torch.equal(again(T), model(T))


@forms
def test_cross_attention_from_tokens_of_another_width(form):
    source = randomise(nn.MultiheadAttention(8, 2, kdim=6, vdim=6, batch_first=True), T)
    model = built(
        "x: identity\ninput other: tokens(3, 6)\nx -> attention(2, source = other)", TOKENS
    )
    import_weights(model, form(source.state_dict()))
    other = images(3, 6)
    assert error(model(T, other), source(T, other, other)[0]) < 1e-5


def test_fewer_key_heads_stored_together():
    source, model = (built("attention(4, key_heads = 2, bias = false)", TOKENS) for _ in range(2))
    *qkv, out = source.parameters()
    import_weights(model, {"o_proj.weight": out, "qkv_proj.weight": torch.cat(qkv)})
    assert torch.equal(model(T), source(T))


def test_a_model_with_them_together_keeps_them_so():
    source, model = (nn.TransformerEncoderLayer(8, 2, 24) for _ in range(2))
    import_weights(model, by_name(source.state_dict()))
    assert all(map(torch.equal, model.parameters(), source.parameters()))
    model = built("linear(24) -> relu -> linear(2)", TOKENS)
    source = nn.ModuleDict({"qkv": nn.Linear(8, 24), "out": nn.Linear(24, 2)})
    assert import_weights(model, source).loaded["linear1.weight"] == "qkv.weight"


@forms
def test_a_checkpoint_of_ones_own_is_read_as_it_is(form):
    body = """attention(2)\nqkv: linear(24)\ngrn: channel_scale(bias = true)
    channel_scale -> channel_scale"""
    source, model = randomise(built(body, TOKENS), T), built(body, TOKENS)
    import_weights(model, form(source.state_dict()))
    assert torch.equal(model(T), source(T))


@forms
def test_what_the_table_does_not_know_is_refused(form):
    model, source = built("attention(2)", TOKENS), attention()
    assert_refused(model, form(stored(source, ["query_key_value", "dense"])), "attention1.query")
    assert_refused(model, by_name(stored(source, list("wxyz"))), "could be")
    narrow = built("attention(2, width = 4)", TOKENS)
    assert_refused(narrow, form(stored(source, ["qkv", "proj"])), r"qkv.weight` \(its query, 8×8\)")


@forms
def test_pytorchs_encoder_with_its_norms_before_or_after(form):
    for first, body in [
        (True, "residual { layer_norm -> attention(2) } -> residual { layer_norm -> MLP }"),
        (False, "residual { attention(2) } -> layer_norm -> residual { MLP } -> layer_norm"),
    ]:
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=first)
        source = randomise(nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), False), T)
        body = body.replace("MLP", "linear(16) -> relu -> linear(8)")
        model = built(f"stage blocks: 2 x ({body})\nlayer_norm", TOKENS)
        import_weights(model, form(source.state_dict()))
        assert error(model(T), source(T)) < 1e-5
        assert import_weights(model, source, example=T).difference < 1e-5


@forms
def test_a_gated_mlp_must_say_which_factor_is_the_gate(form):
    sizes = {"gate_proj": (8, 6), "up_proj": (8, 6), "down_proj": (6, 8)}
    source = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
    expected = source.down_proj(nn.functional.silu(source.gate_proj(T)) * source.up_proj(T))
    body = "x: identity\nb: x -> linear(6)\nA: x -> linear(6) -> silu\nmul(A, b) -> linear(8)"
    model = built(body.replace("A", "gate"), TOKENS)
    import_weights(model, form(source.state_dict()))
    assert error(model(T), expected) < 1e-5
    model = built(body.replace("A", "a"), TOKENS)
    assert_refused(model, form(source.state_dict()), "could be .*`gate_proj.weight` or `up_proj")


@forms
@pytest.mark.parametrize("copied", [False, True])
def test_shared_weights_stored_twice(copied, form):
    tower = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Flatten())
    x, y = images(2, 8, 8).chunk(2, 1)
    twin = copy.deepcopy(randomise(tower, x)) if copied else randomise(tower, x)
    source = nn.ModuleDict({"left": tower, "right": twin, "score": nn.Linear(512, 1)})
    text = """shared tower = conv(4, 3) -> bn -> flatten
    a: tower\ninput other: 1x8x8\nb: other -> tower\nconcat(a, b) -> linear(1)"""
    report = import_weights(model := built(text, "1x8x8"), form(source.state_dict()))
    assert not report.unused
    assert error(model(x, y), source.score(torch.cat([tower(x), tower(y)], 1))) < 1e-5

    source["right"] = copy.deepcopy(tower)
    source.right[0].weight.data[0] += 1
    assert_refused(model, form(source.state_dict()), "left|right")


VIT = {"width": 12, "depth": 3, "heads": 2, "patch": 4, "classes": 5, "input": "3x16x16"}


def vit(**options):
    sizes = {"embed_dim": 12, "depth": 3, "num_heads": 2, "patch_size": 4, "num_classes": 5}
    return timm.models.VisionTransformer(16, **sizes, **options).eval()


@forms
def test_a_transformer_as_a_backbone(form):
    source = randomise(vit(), x := images(3, 16, 16))
    model = archdsl.load("vit_b_16", **VIT).backbone("blocks").to_torch().eval()
    import_weights(model, form(source.state_dict()), backbone=True)
    assert error(source.norm(model(x)), source.forward_features(x)) < 1e-5
    # The third block's first norm would fit the head's.
    shorter = archdsl.load("vit_b_16", **VIT | {"depth": 2}).to_torch()
    assert_refused(shorter, form(source.state_dict()), "deeper", backbone=True, new_head=True)


@forms
def test_layer_scales(form):
    source = randomise(vit(init_values=1.0), x := images(3, 16, 16))
    body = """conv(12, 4, stride = 4, padding = valid) -> tokens -> class_token -> positions
    default layer_norm(eps = 0.000001)
    stage blocks: 3 x (residual { layer_norm -> attention(2) -> channel_scale }
      -> residual { layer_norm -> linear(48) -> gelu -> linear(12) -> channel_scale })
    layer_norm -> token(0) -> linear(5)"""
    import_weights(model := built(body, "3x16x16"), form(source.state_dict()))
    assert error(model(x), source(x)) < 1e-5


@forms
@pytest.mark.parametrize("roles", [("weight", "bias"), ("gamma", "beta")])
@pytest.mark.parametrize("shape", [(8,), (1, 1, 8), (1, 1, 1, 8)])
@pytest.mark.parametrize(
    "body", ["channel_scale(bias = true)", "input * parameter([8]) + parameter([8])"]
)
def test_a_scale_and_a_shift_in_any_shape(body, shape, roles, form):
    scale, shift = images(8)
    state = {f"grn.{role}": x.view(shape) for role, x in zip(roles, (scale, shift), strict=True)}
    import_weights(model := built(body, TOKENS), form(state))
    assert error(model(T), T * scale + shift) < 1e-6


def test_a_kernel_is_not_turned_to_fit():
    source = nn.Conv2d(4, 4, (1, 3))
    assert_refused(built("conv(4, 3x1)", "4x8x8"), source, "does not fit")
    assert_refused(built("layer_norm", "4"), nn.Linear(1, 4), "does not fit")


@forms
def test_what_a_language_model_stores_beside_its_weights(form):
    config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=20, n_positions=6)
    source = transformers.GPT2LMHeadModel(config).eval()
    model = archdsl.load("gpt2", width=8, depth=2, heads=2, words=20, context=6).to_torch().eval()
    extras = {"bias": torch.ones(1, 1, 6, 6).tril(), "masked_bias": torch.tensor(-1e4)}
    extras = {f"transformer.h.{n}.attn.{k}": v for n in range(2) for k, v in extras.items()}
    state = source.state_dict() | extras
    assert set(import_weights(model, form(state)).unused) == set(extras)
    ids = torch.arange(6)[None]
    assert error(model(ids), source(ids).logits) < 1e-5
    state["lm_head.weight"] = state["lm_head.weight"] + 1
    assert_refused(model, form(state), "lm_head.weight(?s:.*)not tied")


def test_an_example_finds_other_heads_even_if_it_is_all_zeros():
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "vocab_size": 20}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    source = randomise(transformers.LlamaForCausalLM(config), ids := torch.zeros(1, 6).long())
    sizes = {"width": 8, "hidden": 6, "depth": 1, "words": 20, "base": 10000, "tied": False}
    sizes["rms_norm"] = "rms_norm(eps = 0.000001)"
    model = archdsl.load("smollm2_135m", heads=2, key_heads=2, **sizes).to_torch()
    assert import_weights(model, source, example=ids).difference < 1e-5
    model = archdsl.load("smollm2_135m", heads=4, key_heads=4, **sizes).to_torch()
    assert_refused(model, source, "differs is `blocks.0.attention1.output`", example=ids)


@forms
def test_a_list_that_runs_backwards_if_only_that_fits(form):
    def source(*widths):
        return nn.ModuleDict(
            {"lateral": nn.ModuleList(nn.Linear(*w) for w in widths), "out": nn.Linear(6, 2)}
        )

    state = form(source((5, 6), (4, 5)).state_dict())
    report = import_weights(built("linear(5) -> linear(6) -> linear(2)"), state)
    assert report.loaded["linear1.weight"] == "lateral.1.weight"
    # As in torchvision's pyramid: if the first list runs backwards, the second may.
    state = form(torchvision.ops.FeaturePyramidNetwork([4, 5], 4).state_dict())
    body = """fine: identity\ninput coarse: 5x4x4\ntop: coarse -> conv(4, 1)
    low: add(top -> upsample(2), fine -> conv(4, 1))
    a: top -> conv(4, 3)\nb: low -> conv(4, 3)\noutput b, a"""
    assert_refused(built(body, "4x8x8"), state, "could be")


class TestAdapt:
    @forms
    @pytest.mark.parametrize("sides", [(24, 24), (8, 8), (16, 28), (28, 16), (12, 48)])
    @pytest.mark.parametrize("token", [True, False])
    def test_positions_are_resized_as_timm_can(self, token, sides, form):
        source = vit(class_token=token, global_pool="token" if token else "avg")
        stem = "conv(12, 4, stride = 4, padding = valid) -> tokens"
        body = f"stem: {stem}{' -> class_token' * token} -> positions"
        model = built(body, "3x{}x{}".format(*sides))
        state = form({k: v for k, v in source.state_dict().items() if "embed" in k or "cls" in k})
        assert_refused(model, state, "pos_embed(?s:.*)resize it to the model's input.*adapt=True")
        assert import_weights(model, state, adapt=True).adapted == ("stem.positions1.weight",)
        expected = timm.layers.resample_abs_pos_embed(
            source.pos_embed, [side // 4 for side in sides], None, int(token), antialias=False
        )
        torch.testing.assert_close(model.stem.positions1.weight, expected[0])

    def test_positions_on_a_grid(self):
        source = vit(class_token=False, global_pool="avg")
        state = {k: v for k, v in source.state_dict().items() if "embed" in k}
        for side in (4, 6):
            body = "conv(12, 4, stride = 4, padding = valid) -> grid -> positions"
            import_weights(model := built(body, f"3x{4 * side}x{4 * side}"), state, adapt=True)
            expected = timm.layers.resample_abs_pos_embed(
                source.pos_embed, [side, side], None, 0, antialias=False
            )
            torch.testing.assert_close(model.positions1.weight.flatten(0, 1), expected[0])

    def test_with_other_channels_and_classes(self):
        source = randomise(vit(), x := images(1, 16, 16))
        model = archdsl.load("vit_b_16", **VIT | {"input": "1x16x16"}).to_torch().eval()
        report = import_weights(model, source, example=x, adapt=True)
        assert report.adapted == ("stem.conv1.weight",)
        assert error(model(x), source(x.expand(-1, 3, -1, -1))) < 1e-5

        arguments = VIT | {"classes": 2, "input": "1x24x24"}
        model = archdsl.load("vit_b_16", **arguments).to_torch()
        for checkpoint, example in [
            (by_name(source.state_dict()), None),
            (source, images(1, 24, 24)),
        ]:
            report = import_weights(model, checkpoint, example=example, adapt=True, new_head=True)
            assert report.adapted == ("stem.conv1.weight", "stem.positions1.weight")
            assert not report.compared

    @forms
    def test_without_it_the_error_names_the_positions(self, form):
        source, model = vit(), archdsl.load("vit_b_16", **VIT | {"input": "3x24x24"}).to_torch()
        message = r"`pos_embed` \(1×17×12\)(?s:.*)adapt=True.*fresh='stem.positions1'"
        assert_refused(model, form(source.state_dict()), message)
        assert_refused(model, source, message, example=images(3, 24, 24))
        report = import_weights(model, form(source.state_dict()), fresh="stem.positions1")
        assert report.unused == ("pos_embed",)

    def test_a_shorter_text_keeps_the_first_positions(self):
        source = nn.ModuleDict({"wte": nn.Embedding(20, 8), "wpe": nn.Embedding(16, 8)})
        model = built("embedding(20, 8) -> positions(9)", "ids(9)")
        assert_refused(model, source, "first positions")
        import_weights(model, source, adapt=True)
        assert torch.equal(model.positions1.weight, source.wpe.weight[:9])
        longer = built("embedding(20, 8) -> positions(25)", "ids(25)")
        assert_refused(longer, source, "does not fit", adapt=True)
