"""The forms in which libraries store attention, tied weights and free parameters."""

import copy

import pytest
import timm
import torch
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


class TestAdapt:
    ARGUMENTS = {"width": 12, "depth": 1, "heads": 2, "patch": 4, "classes": 5}  # noqa: RUF012

    @staticmethod
    def source(side=16, **options):
        sizes = {"embed_dim": 12, "depth": 1, "num_heads": 2, "patch_size": 4, "num_classes": 5}
        return timm.models.VisionTransformer(side, **sizes, **options).eval()

    @forms
    @pytest.mark.parametrize("sides", [(24, 24), (8, 8), (16, 28), (28, 16), (12, 48)])
    @pytest.mark.parametrize("token", [True, False])
    def test_positions_are_resized_as_timm_can(self, token, sides, form):
        source = self.source(class_token=token, global_pool="token" if token else "avg")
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
        source = self.source(class_token=False, global_pool="avg")
        state = {k: v for k, v in source.state_dict().items() if "embed" in k}
        for side in (4, 6):
            body = "conv(12, 4, stride = 4, padding = valid) -> grid -> positions"
            import_weights(model := built(body, f"3x{4 * side}x{4 * side}"), state, adapt=True)
            expected = timm.layers.resample_abs_pos_embed(
                source.pos_embed, [side, side], None, 0, antialias=False
            )
            torch.testing.assert_close(model.positions1.weight.flatten(0, 1), expected[0])

    def test_with_other_channels_and_classes(self):
        source = randomise(self.source(), x := images(1, 16, 16))
        model = archdsl.load("vit_b_16", **self.ARGUMENTS, input="1x16x16").to_torch().eval()
        report = import_weights(model, source, example=x, adapt=True)
        assert report.adapted == ("stem.conv1.weight",)
        assert error(model(x), source(x.expand(-1, 3, -1, -1))) < 1e-5

        arguments = self.ARGUMENTS | {"classes": 2, "input": "1x24x24"}
        model = archdsl.load("vit_b_16", **arguments).to_torch()
        for checkpoint, example in [
            (by_name(source.state_dict()), None),
            (source, images(1, 24, 24)),
        ]:
            report = import_weights(model, checkpoint, example=example, adapt=True, new_head=True)
            assert report.adapted == ("stem.conv1.weight", "stem.positions1.weight")
            assert not report.compared

    def test_a_shorter_text_keeps_the_first_positions(self):
        source = nn.ModuleDict({"wte": nn.Embedding(20, 8), "wpe": nn.Embedding(16, 8)})
        model = built("embedding(20, 8) -> positions(9)", "ids(9)")
        assert_refused(model, source, "first positions")
        import_weights(model, source, adapt=True)
        assert torch.equal(model.positions1.weight, source.wpe.weight[:9])
        longer = built("embedding(20, 8) -> positions(25)", "ids(25)")
        assert_refused(longer, source, "does not fit", adapt=True)
