"""Operations along one axis, against torch's indexing and the tables of published models."""

import pytest
import torch
import torch.nn.functional as F
from support.counting import measure

import archdsl

CHAINS = {
    'slice("rows", 1, -1)': lambda x: x[:, :, 1:-1],
    'slice("columns", -4, stride = 3)': lambda x: x[..., -4::3],
    'slice("channels", 1, 2, groups = 2)': lambda x: x[:, [1, 3]],
    'grid -> slice("rows", 0, 2) -> to_map': lambda x: x[:, :, :2],
    'roll("columns", -2)': lambda x: x.roll(-2, 3),
    'take("channels", [3, 0, 0])': lambda x: x[:, [3, 0, 0]],
    'join(relu, "rows")': lambda x: torch.cat([x, x.relu()], 2),
    "resize_to([3, 9], bicubic)": lambda x: F.interpolate(x, (3, 9), mode="bicubic"),
}


def network(chain, shape="4x5x6"):
    return archdsl.parse(f"network N {{\n input {shape}\n {chain}\n}}")


@pytest.mark.parametrize("chain", CHAINS)
def test_it_is_torchs_own_at_any_size(chain):
    net = network(chain)
    model = net.to_torch(plain=True)
    assert model(torch.zeros(1, 4, 5, 6)).shape[1:] == net.output_shape
    for x in torch.randn(2, 4, 5, 6), torch.randn(3, 4, 8, 7):
        assert torch.equal(model(x), CHAINS[chain](x))
        assert torch.equal(torch.jit.script(model)(x), CHAINS[chain](x))


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        ('slice("depth", 1)', "finds no axis `depth`"),
        ('slice("rows", 3, 2)', "cannot take 3 to 2 of 5 rows"),
        ('slice("rows", groups = 2)', "cannot cut 5 into 2 groups"),
        ('take("rows", [5])', "no place 5 among 5"),
        ('take("rows", [0.5])', "no place 0.5"),
        ('join(max_pool(2), "rows")', "differ only in their rows"),
        ("by_offset([2, 2])", "needs heads × 9 offsets"),
        ("resize_to(3, antialias = true)", "need `mode = bilinear`"),
    ],
)
def test_a_mistake_is_named(chain, message):
    with pytest.raises(archdsl.SpecError, match=message):
        network(chain)


def test_offsets_are_laid_out_as_in_beit_and_levit():
    beit, levit = (pytest.importorskip(f"timm.models.{name}") for name in ("beit", "levit"))
    smaller = levit.AttentionDownsample(8, 8, 4, resolution=5)
    for chain, index in {
        "by_offset([3, 4], class_token = true)": beit.gen_relative_position_index((3, 4)),
        "by_offset([5, 5], unsigned = true, stride = 2)": smaller.attention_bias_idxs,
    }.items():
        table = torch.randn(1, 2, int(index.max()) + 1)
        net = network(chain, f"2x{table.shape[2]}")
        assert net.output_shape == (2, *index.shape)
        assert torch.equal(net.to_torch()(table), table[..., index])


def test_a_standardised_convolution_is_timms():
    layers = pytest.importorskip("timm.layers")
    net = network("standardised_conv(3, 3, stride = 2, padding = same_tf, bias = false)")
    model, theirs, x = net.to_torch(), layers.StdConv2dSame(4, 3, 3, 2), torch.randn(2, 4, 5, 6)
    theirs.weight = next(model.parameters())
    torch.testing.assert_close(model(x), theirs(x))
    assert measure(net.to_torch(plain=True), x)[1:] == (net.params, net.macs)
