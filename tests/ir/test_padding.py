"""Padding against timm's TensorFlow layers, and against torch's with the padding written out."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.counting import shapes
from timm.layers import Conv2dSame
from timm.layers.pool2d_same import AvgPool2dSame, MaxPool2dSame

import archdsl

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding=.same."),
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
]
WINDOWS = list(itertools.product([1, 2, 3, 4], [1, 2, 3]))
SIZES = [(7, 12), (8, 9), (10, 11)]


def network(shape, layer):
    return archdsl.parse(f"network N {{\ninput {list(shape)}\nit: {layer}\n}}")


@pytest.mark.parametrize("dilation", [1, 2])
def test_same_tf_pads_as_timm_does_at_every_size(dilation):
    for kernel, stride in WINDOWS:
        layer = f"conv(3, {kernel}, stride = {stride}, padding = same_tf, dilation = {dilation})"
        model = network((2, 8, 8), layer).to_torch(plain=True)
        reference = Conv2dSame(2, 3, kernel, stride, dilation=dilation)
        reference.load_state_dict(model.it.state_dict())
        for size in SIZES:
            x = torch.randn(2, 2, *size)
            torch.testing.assert_close(model(x), reference(x))
            assert network((2, *size), layer).output_shape == shapes(reference(x))


@pytest.mark.parametrize(
    ("name", "kind"), [("max_pool", MaxPool2dSame), ("avg_pool", AvgPool2dSame)]
)
def test_a_pool_pads_as_timm_does(name, kind):
    for kernel, stride in WINDOWS:
        model = network((2, 8, 8), f"{name}({kernel}, {stride}, same_tf)").to_torch(plain=True)
        for size in SIZES:
            x = torch.randn(2, 2, *size) - 2
            torch.testing.assert_close(model(x), kind(kernel, stride)(x))


def test_an_average_may_leave_uneven_padding_out():
    model = network((1, 5), "avg_pool(2, 2, same_tf, count_padding = false)").to_torch()
    assert model(torch.tensor([[[1.0, 3, 5, 7, 9]]])).tolist() == [[[2, 6, 9]]]


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("sides", [(9,), (6, 7), (4, 5, 6)])
def test_same_puts_the_odd_one_last_in_any_mode_and_at_any_stride(mode, sides):
    x, convolve = torch.randn(2, 2, *sides), getattr(F, f"conv{len(sides)}d")
    for kernel, stride in itertools.product([3, 4], [1, 2]):
        net = network(x.shape[1:], f"conv(3, {kernel}, {stride}, padding_mode = {mode})")
        model, ends = net.to_torch(plain=True), [(kernel - 1) // 2, kernel // 2]
        padded = F.pad(x, ends * len(sides), mode.replace("zeros", "constant"))
        torch.testing.assert_close(model(x), convolve(padded, *model.parameters(), stride))
        assert net.output_shape == (3, *[-(-side // stride) for side in sides])
        assert list(model.state_dict()) == ["it.weight", "it.bias"]
    assert torch.equal(network(x.shape[1:], f"pad(1, 2, {mode})").to_torch()(x), padded)


@pytest.mark.parametrize(("mode", "most"), [("reflect", 3), ("circular", 4)])
def test_a_margin_is_refused_exactly_where_torch_refuses_it(mode, most):
    x = torch.randn(1, 2, 4)
    for layer in ("pad({}, mode = MODE)", "conv(2, 3, padding = {}, padding_mode = MODE)"):
        layer = layer.replace("MODE", mode)
        network((2, 4), layer.format(most)).to_torch()(x)
        with pytest.raises(archdsl.SpecError, match="needs a side of at least 5"):
            network((2, 4), layer.format(most + 1))
    with pytest.raises(RuntimeError):
        F.pad(x, [most + 1] * 2, mode)


def test_the_padded_layers_script_trace_and_export():
    layers = (
        "conv(3, 4, 2) -> conv(3, 3, 2, same_tf, padding_mode = reflect) -> max_pool(2, 1, same)"
    )
    net = network((2, 17, 20), f"{layers} -> avg_pool([3, 2], 2, same_tf, count_padding = false)")
    model, x = net.to_torch(plain=True), torch.randn(2, 2, 17, 20)
    exported = torch.export.export(model, (x,)).module()
    for other in (torch.jit.script(model), torch.fx.symbolic_trace(model), exported):
        torch.testing.assert_close(other(x), model(x))


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("avg_pool(2, ceil = true)", (2, 2, 0, True)),
        ("avg_pool(3, 2, 1)", (3, 2, 1)),
        ("avg_pool(3, 2, 1, ceil = true, count_padding = false)", (3, 2, 1, True, False)),
    ],
)
@pytest.mark.parametrize("short", [0, 1, 2])
def test_a_3d_average_takes_a_side_that_is_shorter_than_its_kernel(layer, options, short):
    """Each window then holds the one slice, and whatever padding counts."""
    flat = torch.randn(2, 3, 5, 6)
    x = flat.unsqueeze(2 + short)
    expected = F.avg_pool2d(flat, *options).unsqueeze(2 + short) / (3 if len(options) == 3 else 1)
    model = network(x.shape[1:], layer).to_torch(plain=True)
    for form in (model, torch.jit.script(model), torch.fx.symbolic_trace(model)):
        torch.testing.assert_close(form(x), expected)
    x = torch.randn(2, 3, 4, 5, 6)
    torch.testing.assert_close(model(x), F.avg_pool3d(x, *options))
