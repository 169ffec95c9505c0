"""Arithmetic on tensors, and the layers that it takes a few lines to write."""

import math

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_timestep_embedding
from support.counting import shapes
from timm.layers.grn import GlobalResponseNorm
from torch import nn

import archdsl
from archdsl.ir.flat import flatten

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
AS_TOKENS = 'rearrange("b n c -> b n c", kind = "tokens")'


def network(shape, *lines, blocks=""):
    return archdsl.parse("\n".join([blocks, "network N {", f"input {list(shape)}", *lines, "}"]))


def built(net, reference=None):
    """In float64 and with random weights, which the reference gets too, in order."""
    model = net.to_torch(plain=True).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    if reference:
        pairs = zip(model.parameters(), reference.double().parameters(), strict=True)
        for ours, theirs in pairs:
            theirs.data = ours.detach().clone().view_as(theirs)
    assert net.params == sum(p.numel() for p in model.parameters())
    return model


def assert_same(model, reference, *shapes):
    """In values and in the gradients of the inputs, also when scripted and traced."""
    xs = [torch.randn(3, *shape, dtype=torch.double, requires_grad=True) for shape in shapes]
    expected = reference(*xs)
    for other in (torch.jit.script(model), torch.fx.symbolic_trace(model)):
        torch.testing.assert_close(other(*xs), expected)
    seed = torch.randn_like(expected)
    grads = [torch.autograd.grad(y, xs, seed) for y in (model(*xs), expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("1 - input * 2 + 3", lambda x: 1 - x * 2 + 3),
        ("input - (tanh - relu) - 0.5", lambda x: x - (x.tanh() - x.relu()) - 0.5),
        ("-input ** 2 / (2 / exp)", lambda x: -(x**2) / (2 / x.exp())),
        ("(-input) ** 3 + 2 ** input - -1", lambda x: (-x) ** 3 + 2**x + 1),
        ("(abs + 1) ** tanh", lambda x: (x.abs() + 1) ** x.tanh()),
        ("sqrt(abs(input)) * log(sigmoid)", lambda x: x.abs().sqrt() * x.sigmoid().log()),
        ("sin -> cos(identity * sqrt(4))", lambda x: (2 * x.sin()).cos()),
        ("min(1, max(input, -1, tanh))", lambda x: x.maximum(x.tanh()).clamp(-1, 1)),
        ("sum([input, relu, 2]) + sum([tanh])", lambda x: x + x.relu() + 2 + x.tanh()),
        ('input / sum(over = "columns")', lambda x: x / x.sum(3, keepdim=True)),
        ('max("rows") - min("channels")', lambda x: x.amax(2, True) - x.amin(1, True)),
        (
            '(input - mean("positions")) / sqrt(variance("rows, columns") + 0.00001)',
            F.instance_norm,
        ),
        ('input / l2_norm("channels")', F.normalize),
        ("input * indices(2)", lambda x: x * torch.arange(2).view(2, 1, 1)),
        (
            "constant([1, 2, 4]) -> reshape(1x3x1) -> identity - input",
            lambda x: torch.tensor([[1], [2], [4]]) - x,
        ),
    ],
)
def test_an_expression_computes_what_it_says(text, function):
    net = network((2, 3, 4), text)
    assert_same(built(net), function, (2, 3, 4))
    assert net.output_shape == (2, 3, 4)


@pytest.mark.parametrize("sides", [(5,), (4, 4), (2, 3, 4)])
def test_a_vector_lies_along_the_channels(sides):
    net = network((4, *sides), "input v: [4]", "v - input + v")
    ones = [1] * len(sides)
    assert_same(built(net), lambda x, v: 2 * v.view(3, 4, *ones) - x, (4, *sides), (4,))


def test_a_vector_lies_along_the_channels_of_tokens():
    net = network((4, 4), AS_TOKENS, "identity * global_avg_pool - global_max_pool")
    assert_same(built(net), lambda x: x * x.mean(1, True) - x.amax(1, True), (4, 4))


def test_equal_shapes_are_add_and_mul_which_never_broadcast():
    net = network((2, 8, 8), "conv(2, 3, 2) + max_pool(2)", "identity * relu")
    assert {"add", "mul"} <= {layer.op.name for layer in flatten(net.ir)[0]}
    with pytest.raises(ValueError, match="a sum gets"):
        net.to_torch(plain=True)(torch.randn(1, 2, 3, 3))


def test_a_broadcast_holds_on_a_larger_input_than_it_was_built_for():
    model = built(network((2, 1, 1), "input + global_avg_pool"))
    assert_same(model, lambda x: x + x.mean((2, 3), True), (2, 5, 5))


def test_global_response_norm():
    reference = GlobalResponseNorm(6, channels_last=False)
    assert_same(built(network((6, 4, 5), "grn"), reference), reference, (6, 4, 5))


@pytest.mark.parametrize("layer", ["rms_norm", "own"])
def test_rms_norm_built_in_and_written_out(layer):
    blocks = """block own(eps = 0.000001) {
      input / sqrt((input ** 2 -> mean("channels")) + eps) * parameter(input.channels, init = 1)
    }"""
    reference = nn.RMSNorm(6, 1e-6)
    assert_same(
        built(network((5, 6), AS_TOKENS, layer, blocks=blocks), reference), reference, (5, 6)
    )
    reference = timm.layers.RmsNorm2d(6, eps=1e-6)
    assert_same(built(network((6, 2, 3), layer, blocks=blocks), reference), reference, (6, 2, 3))


def test_gated_mlp():
    reference = timm.layers.SwiGLU(6, 10)
    net = network((5, 6), AS_TOKENS, "(linear(10) -> silu) * linear(10) -> linear(6)")
    assert_same(built(net, reference), reference, (5, 6))
    assert net.macs == 3 * 5 * 6 * 10


def test_film():
    blocks = """block film(condition) {
      let along = condition -> linear(input.channels)
      input * (1 + along) + along
    }"""
    scale, shift = both = nn.Sequential(nn.Linear(3, 4), nn.Linear(3, 4))
    model = built(network((4, 2, 5), "input c: [3]", "film(c)", blocks=blocks), both)

    def reference(x, c):
        return torch.addcmul(shift(c)[..., None, None], 1 + scale(c)[..., None, None], x)

    assert_same(model, reference, (4, 2, 5), (3,))


def test_layer_scale():
    reference = timm.layers.LayerScale(6, 0.25)
    net = network((5, 6), AS_TOKENS, "identity * parameter(6, init = 0.25)")
    assert torch.equal(*net.to_torch().parameters(), reference.gamma)
    assert_same(built(net, reference), reference, (5, 6))


@pytest.mark.parametrize(("cos_first", "shift"), [(False, 1), (True, 0)])
def test_sinusoid(cos_first, shift):
    layer = f"sinusoid(128, shift = {shift}, cos_first = {str(cos_first).lower()})"
    model, steps = network((1,), layer).to_torch(), torch.tensor([0, 1, 37, 999])
    expected = get_timestep_embedding(steps, 128, cos_first, shift)
    for given in (steps, steps.float()):
        torch.testing.assert_close(model(given[:, None]), expected)


def test_a_parameter_has_the_batch_and_a_constant_is_not_stored():
    model = network((2, 3), "concat(parameter(4), constant([0.5]))").to_torch(plain=True)
    assert model(torch.randn(5, 2, 3)).tolist() == [[0, 0, 0, 0, 0.5]] * 5
    assert list(model.state_dict()) == ["parameter1.weight"]


@pytest.mark.parametrize("layer", ["linear(300", "parameter(300x300"])
def test_a_truncated_normal_ends_at_two_deviations(layer):
    torch.manual_seed(0)
    weight = network((300,), f"it: {layer}, init = truncated_normal(0.02))").to_torch().it.weight
    density = math.exp(-2) / math.sqrt(2 * math.pi)
    deviation = 0.02 * math.sqrt(1 - 4 * density / math.erf(2**0.5))
    assert 0.0399 < weight.abs().max() <= 0.04
    assert weight.std().item() == pytest.approx(deviation, rel=0.01)


def test_a_number_in_an_expression_may_be_an_argument_of_the_class():
    text = "network N(k = 4, p = 2) {\ninput 3\n(input - p) ** p / sqrt(k) + constant([k, p, 1])\n}"
    model, x = type(archdsl.parse(text).to_torch(plain=True))(k=9, p=3), torch.randn(2, 3)
    torch.testing.assert_close(model(x), (x - 3) ** 3 / 3 + torch.tensor([9, 3, 1]))


@pytest.mark.parametrize(
    "name", ["mean", "exp", "sum", "rms_norm", "grn", "pad", "zeros", "normal"]
)
def test_a_new_name_can_still_be_a_label_or_a_block(name):
    net = network((2, 4, 4), f"{name}: conv(3, 1)", "conv(3, 1)", f"concat(identity, {name})")
    assert net.output_shape == (6, 4, 4)
    net = network((2, 4, 4), name, blocks=f"block {name} {{ conv(5, 1) }}")
    assert shapes(net.to_torch()(torch.randn(1, 2, 4, 4))) == (5, 4, 4)


def test_functions_can_be_passed_as_activations():
    model = network((2, 4, 4), "replace relu = sin", "relu -> squeeze_excite(1, activation = abs)")
    assert "torch.sin(" in model.source() and "torch.abs(" in model.source()


def test_a_body_and_a_shared_chain_are_operands():
    blocks = "block gated(body) {\ninput * body\n}"
    lines = "shared p = parameter(2)", "gated { tanh + p }", "identity - p"
    model = built(network((2, 3), *lines, blocks=blocks))
    (p,) = model.parameters()
    x = torch.randn(4, 2, 3, dtype=torch.double)
    torch.testing.assert_close(model(x), x * (x.tanh() + p[:, None]) - p[:, None])


def test_a_parameter_may_be_tokens():
    model = built(network((5, 6), AS_TOKENS, "identity + parameter([5, 6])"))
    assert_same(model, lambda x: x + model.parameter1.weight, (5, 6))
    assert network((2, 3), 'parameter(5x6, kind = "tokens") -> linear(4)').output_shape == (5, 4)


def test_layers_act_within_windows():
    steps = 'identity - mean("rows columns") -> rearrange("... h w c -> ... w h c")'
    model = built(network((2, 4, 4), f"over_positions {{ in_windows(2) {{ {steps} }} }}"))

    def reference(x):
        cells = x.unflatten(3, (2, 2)).unflatten(2, (2, 2))
        return (cells - cells.mean((3, 5), True)).transpose(3, 5).reshape(x.shape)

    assert_same(model, reference, (2, 4, 4))
