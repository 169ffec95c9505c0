"""Tokens, ids and attention: random specs against their modules, and attention against torch's."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from support.counting import measure, shapes
from support.token_specs import TOKEN_OPS, token_spec
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import archdsl
from archdsl.analysis.summary import summarise
from archdsl.ir.flat import flatten
from archdsl.ir.shapes import Ids, Tokens
from archdsl.onnx_export import export_onnx
from archdsl.runtime.examples import example_inputs

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
SEEDS = 80


def seeds(quick, all):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, all))]


def parsed(body, **arguments):
    return archdsl.parse(f"network N {{\n{body}\n}}", **arguments)


def built(body):
    torch.manual_seed(0)
    net = parsed(body)
    return net.to_torch(plain=True).double().eval(), doubles(net)


def doubles(net):
    return [x.double() if x.is_floating_point() else x for x in example_inputs(net.ir)]


@pytest.mark.parametrize("seed", seeds(SEEDS, 600))
def test_a_random_spec_runs_with_the_predicted_shapes_and_counts(seed):
    net = archdsl.parse(token_spec(seed))
    model, inputs = net.to_torch(plain=True).double(), doubles(net)
    with sdpa_kernel(SDPBackend.MATH):  # The counter does not see into the fused kernel.
        output, params, macs = measure(model, *inputs)
    assert (shapes(output), params, macs) == (net.output_shape, net.params, net.macs)
    torch.testing.assert_close(model(inputs[0][1:]), output[1:])
    model.train()(*inputs).square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_the_random_specs_use_every_operation():
    graphs = [archdsl.parse(token_spec(seed)).ir for seed in range(SEEDS)]
    assert {layer.op.name for graph in graphs for layer in flatten(graph)[0]} >= TOKEN_OPS


@pytest.mark.parametrize("seed", seeds(12, 200))
def test_a_random_spec_scripts_traces_and_runs_on_the_engine(seed):
    net = archdsl.parse(token_spec(seed))
    model, tuned = net.to_torch(plain=True).double().eval(), net.to_torch().double().eval()
    tuned.load_state_dict(model.state_dict())
    inputs = doubles(net)
    for form in (torch.jit.script(model), torch.fx.symbolic_trace(model), tuned):
        torch.testing.assert_close(form(*inputs), model(*inputs))


def like_torch(ours, heads, **options):
    theirs = nn.MultiheadAttention(12, heads, batch_first=True, **options).double()
    parts = ours.query, ours.key, ours.value
    state = {f"out_proj.{name}": value for name, value in ours.output.state_dict().items()}
    state["in_proj_bias"] = torch.cat([part.bias for part in parts])
    if options:
        state |= {f"{n}_proj_weight": part.weight for n, part in zip("qkv", parts, strict=True)}
    else:
        state["in_proj_weight"] = torch.cat([part.weight for part in parts])
    theirs.load_state_dict(state)
    return theirs


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("bias", ["none", "[7]", "3x5x7", "1x1x7", "3x1x7"])
def test_cross_attention_with_a_bias_is_torchs(bias, causal):
    model, (x, source, *given) = built(
        "input tokens(5, 12)\ninput source: tokens(7, 4)\n"
        + f"input scores: {bias}\n" * (bias != "none")
        + f"it: attention(3, source = source, causal = {str(causal).lower()}, "
        + f"score_bias = {'none' if bias == 'none' else 'scores'})"
    )
    mask = torch.zeros(2, 3, 5, 7, dtype=torch.double)
    for scores in given:
        mask += scores.view(2, 1, 1, 7) if scores.dim() == 2 else scores
    if causal:
        mask.masked_fill_(torch.ones(5, 7).triu(1).bool(), -torch.inf)
    theirs = like_torch(model.it, 3, kdim=4, vdim=4)
    expected = theirs(x, source, source, attn_mask=mask.flatten(0, 1))[0]
    torch.testing.assert_close(model(x, source, *given), expected)


@pytest.mark.parametrize("shape", ["12x5", "12x3x4", "12x2x3x4"])
def test_attention_over_a_maps_positions_is_torchs(shape):
    model, (x,) = built(f"input {shape}\nover_positions {{ it: attention(2) }}")
    flat = x.flatten(2).mT
    expected = like_torch(model.it, 2)(flat, flat, flat)[0].mT.reshape(x.shape)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("sides", "size", "shift"),
    [((8,), [4], [1]), ((6, 8), [3, 4], [1, 2]), ((4, 3, 6), [2, 4, 3], [1, 2, 2])],
)
def test_shifted_windows_are_attention_under_a_mask(sides, size, shift):
    """The shift moves the borders of the windows, and none of them wraps around."""
    model, (x,) = built(
        f"input {[12, *sides]}\nover_positions {{ it: window_attention(2, {size}, {shift}) }}"
    )
    ours = model.it.attention1
    nn.init.normal_(ours.relative_bias1.weight)
    places = torch.tensor(list(itertools.product(*map(range, sides))))
    window = torch.tensor(size).minimum(torch.tensor(sides))
    homes = (places - torch.tensor(shift) * (window < torch.tensor(sides))) // window
    offsets = (places[:, None] - places).clamp(1 - window, window - 1) + window - 1
    bias = ours.relative_bias1.weight.view(*(2 * window - 1), 2)[offsets.unbind(-1)]
    mask = bias.movedim(-1, 0).masked_fill((homes[:, None] != homes).any(-1), -torch.inf)
    flat = x.flatten(2).mT
    expected = like_torch(ours, 2)(flat, flat, flat, attn_mask=mask.repeat(2, 1, 1))[0]
    torch.testing.assert_close(model(x), expected.mT.reshape(x.shape))


@pytest.mark.parametrize("options", ["3, 1", "[2, 9], [1, 4]", "2, interleaved = true"])
def test_windows_join_again_at_any_size(options):
    model, _ = built(f"input 2x6x6\nover_positions {{ in_windows({options}) {{ relu }} }}")
    for sides in [(6, 6), (7, 11), (1, 2)]:
        x = torch.randn(2, 2, *sides)
        assert torch.equal(model(x), x.relu())


@pytest.mark.parametrize("free", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_shifted_windows_export_to_onnx(free):
    import onnxruntime

    net = parsed("input 4x6x6\ngrid -> window_attention(2, 3, 1) -> merge_patches")
    model = net.to_torch(plain=True)
    session = onnxruntime.InferenceSession(export_onnx(net, model, dynamic_size=free))
    for sides in [(6, 6), (2, 9), (13, 7)] if free else [(6, 6)]:
        x = torch.randn(3, 4, *sides)
        (found,) = session.run(None, {"input": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), model(x))


def test_rotary_scores_depend_only_on_the_distance():
    model, (x,) = built("input tokens(9, 8)\nrotary(2, base = 7)")
    turned = model(x[:, :1].expand(-1, 9, -1))
    scores = turned @ turned.mT
    torch.testing.assert_close(scores[:, 1:, 1:], scores[:, :-1, :-1], atol=1e-5, rtol=0)
    assert not torch.allclose(scores[:, 0, 1], scores[:, 0, 0])


def test_dropout_on_the_weights_acts_only_in_training():
    model, (x,) = built("input tokens(9, 8)\nattention(2, dropout = 0.5)")
    assert torch.equal(model(x), model(x))
    assert not torch.equal(model.train()(x), model(x))


def test_a_shared_embedding_is_the_output_layer():
    model, (ids,) = built("input ids(5)\nshared embed = embedding(9, 4)\nembed -> tanh -> embed")
    (table,) = model.state_dict().values()
    torch.testing.assert_close(model(ids), F.linear(table[ids].tanh(), table))


@pytest.mark.parametrize(
    ("layer", "fits", "refused"),
    [("positions", [4], [1, 3, 5]), ("positions(6)", [1, 6], [7]), ("positions(4)", [2], [5])],
)
def test_positions_never_stretch_to_another_count(layer, fits, refused):
    model, _ = built(f"input tokens(4, 3)\nit: {layer}")
    for count in fits:
        assert torch.equal(model(torch.zeros(1, count, 3))[0], model.it.weight[:count])
    for count in refused:
        with pytest.raises((RuntimeError, ValueError)):
            model(torch.zeros(1, count, 3))


def test_a_relative_bias_serves_smaller_windows_and_refuses_larger_ones():
    body = "over_positions { window_attention(2, 4, 2) }"
    model, _ = built(f"input 4x3x8\n{body}")
    small, (x,) = built(f"input 4x2x8\n{body}")
    state = model.state_dict()
    (key,) = [key for key in state if "relative" in key]
    small.load_state_dict({**state, key: state[key].view(5, 7, 2)[1:4].flatten(0, 1)})
    torch.testing.assert_close(model(x), small(x))
    with pytest.raises(ValueError, match="for 3 tokens a side gets 4"):
        model(torch.randn(1, 4, 8, 8).double())


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [
        ("ids(8)", 5, Ids((5,))),
        ("ids(8)", [5], Ids((5,))),
        ("tokens(8, 4)", (5, 6), Tokens((5, 6))),
        ("3x8x8", "tokens(5, 6)", Tokens((5, 6))),
        ("tokens(8, 4)", "ids(count = 3)", Ids((3,))),
    ],
)
def test_an_input_can_be_set(declared, given, expected):
    assert parsed(f"input {declared}\nidentity", input=given).ir.input_shapes == (expected,)


def test_example_ids_fit_each_embedding_and_leave_the_seed_alone():
    net = parsed(
        "input ids(50)\ninput part: ids(50)\nadd(embedding(90, 4), part -> embedding(2, 4))"
    )
    state = torch.get_rng_state()
    words, parts = example_inputs(net.ir, batch=3)
    assert 2 < words.max() < 90 and set(parts.flatten().tolist()) == {0, 1}
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", sorted({*TOKEN_OPS, "attention", "ids", "length", "kind"}))
def test_a_spec_may_use_the_new_names_for_its_own(name):
    labelled = parsed(f"input 3x4x4\n{name}: conv(2, 1)\nconv(5, 1)\nconcat(identity, {name})")
    assert labelled.output_shape == (7, 4, 4)
    text = (
        f"block {name} {{ {name}_: conv(2, 1) }}\nblock outer {{ {name}: conv(6, 1)\nconv(1, 1) }}"
    )
    net = archdsl.parse(f"{text}\nnetwork N {{\ninput 3x4x4\n{name}\nit: outer\nit.{name}\n}}")
    assert net.output_shape == (6, 4, 4)


def kept_for_a_sample(model, net):
    def kept(batch):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            model(*example_inputs(net.ir, batch))
        return sum(storage.nbytes() for storage in storages.values())

    return kept(3) - kept(2)


@pytest.mark.parametrize(
    "body",
    [
        "tokens -> class_token -> positions -> attention(2) -> token(0) -> linear(3)",
        "tokens -> attention(4, key_heads = 2, rotary = true, causal = true)",
        "tokens -> attention(4, key_heads = 2, dropout = 0.1)",
        "tokens -> attention(2, relative = true)",
        "tokens -> layer_norm -> across_tokens { linear(5) }",
        "over_positions { layer_norm -> attention(2) } -> conv(2, 1)",
        "grid -> window_attention(2, 3, 1) -> merge_patches -> linear(2)",
        "grid -> window_attention(2, 3, 1, relative = false)",
        "grid -> in_windows(2, interleaved = true) { attention(2) }",
    ],
)
def test_memory_is_what_torch_keeps(body):
    net = parsed(f"input 2x6x5\nconv(8, 1)\n{body}")
    assert summarise(net.ir).totals.memory == kept_for_a_sample(net.to_torch(plain=True), net)


@pytest.mark.parametrize("name", ["vit_b_16", "gpt2", "swin_t"])
def test_a_family_is_short_and_has_one_class_for_each_block(name):
    net = archdsl.load(name)
    (family,) = [source for source in net.sources if "families" in source.name]
    assert len(family.text.splitlines()) <= (60 if name == "swin_t" else 30)
    assert not re.search(r"^class (?!GPT2)\w+\d\(|\bother\d*\b", net.source(), re.MULTILINE)
