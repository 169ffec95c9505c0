"""Modules as people write them, lifted to the operations that a person would name."""

import pytest
import torch
import torch.nn.functional as F
from support.listings import difference, lifted, names, parameter_count, shake
from torch import nn

from archdsl.importer.listing import Inexpressible


class Module(nn.Module):
    """`function` gets the module and its inputs."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def of(function):
    return Module(lambda _, *inputs: function(*inputs))


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def residual(m, x):
    out = m.conv(F.relu(m.conv(x)))
    out += x
    return out.relu_()


def squeeze_excite(m, x):
    gate = m.fc(F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1)).sigmoid()
    return x * gate.view(x.size(0), -1, 1, 1).expand_as(x)


def shuffle(x):
    b, c, h, w = x.shape
    return x.view(b, 2, c // 2, h, w).transpose(1, 2).contiguous().view(b, -1, h, w)


def over_tokens(m, x):
    b, c, h, w = x.shape
    tokens = x.flatten(2).transpose(1, 2)
    return m.attention(tokens, tokens, tokens)[0].transpose(1, 2).reshape(b, c, h, w)


def by_hand(m, x, causal=False):
    b, n, c = x.shape
    q, k, v = m.qkv(x).view(b, n, 2, 3, c // 2).permute(3, 0, 2, 1, 4)
    scores = q @ k.transpose(-1, -2) / (c // 2) ** 0.5
    if causal:
        scores = scores.masked_fill(torch.ones(n, n).tril() == 0, float("-inf"))
    return (scores.softmax(-1) @ v).transpose(1, 2).reshape(b, n, c)


def with_einsum(m, x):
    q, k, v = (t.unflatten(-1, (2, -1)).transpose(1, 2) for t in m.qkv(x).chunk(3, -1))
    weights = torch.einsum("bhid,bhjd->bhij", q * 0.5, k).softmax(dim=-1)
    return torch.einsum("bhij,bhjd->bhid", weights, v).transpose(1, 2).flatten(2)


def own_layer_norm(m, x):
    mean = x.mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
    return m.scale[:, None, None] * x + m.shift[:, None, None]


def overwritten(x):
    x = x.clone()
    x[:, 1:3].tanh_()
    return x


def floored_mask(m, x):
    if not m.training:
        return x.relu()
    return x.relu().div(0.8) * (0.8 + torch.rand(len(x), 1, 1, 1)).floor_()


def with_sines(m, x):
    """The table as PyTorch's tutorial makes it."""
    angles = torch.arange(50)[:, None] * torch.exp(torch.arange(0, 8, 2) * -9.2103404 / 8)
    table = torch.zeros(50, 8)
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    return m.fc(x + table[: x.shape[1]])


MAP, TOKENS = ((4, 6, 8), (4, 10, 12)), ((5, 8), (7, 8))
QKV = "linear linear linear attend"
CASES = {
    "a layer used twice": (
        Module(residual, conv=nn.Conv2d(4, 4, 3, padding=1), unused=nn.ReLU()),
        MAP,
        "conv relu conv add relu",
    ),
    "a gate": (
        Module(squeeze_excite, fc=nn.Linear(4, 4)),
        MAP,
        "global_avg_pool flatten linear sigmoid product",
    ),
    "channels last and back": (
        Module(
            lambda m, x: (m.fc(m.norm(x.permute(0, 2, 3, 1))) * m.gain).permute(0, 3, 1, 2),
            norm=nn.LayerNorm(4),
            fc=nn.Linear(4, 6),
            gain=weight(6),
        ),
        MAP,
        "layer_norm conv channel_scale",
    ),
    "a shuffle": (of(shuffle), MAP, "channel_shuffle"),
    "pixels": (nn.Sequential(nn.PixelShuffle(2), nn.ReLU()), MAP, "pixel_shuffle relu"),
    "a pool as large as its map": (
        of(lambda x: F.avg_pool2d(x, x.shape[2:]).flatten(1)),
        MAP,
        "global_avg_pool flatten",
    ),
    "a mean": (of(lambda x: x.mean((2, 3))), MAP, "global_avg_pool flatten"),
    "a shortcut of zeros": (
        of(lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 1, 1))),
        MAP,
        "subsample pad_channels",
    ),
    "a resize": (
        of(lambda x: x + F.interpolate(F.max_pool2d(x, 3), x.shape[2:], mode="bilinear")),
        MAP,
        "max_pool resize add",
    ),
    "a margin": (of(lambda x: x[..., 1:-1].roll(2, 2)), MAP, "slice roll"),
    "an assignment": (
        of(overwritten),
        MAP,
        "channel_slice tanh channel_slice channel_slice concat",
    ),
    "a sum into a slice": (
        of(lambda x: x.tanh()[:, :2].add_(1).relu()),
        MAP,
        "tanh channel_slice plus_number relu",
    ),
    "swish": (of(lambda x: x * torch.sigmoid(x)), MAP, "silu"),
    "hard swish": (of(lambda x: x * F.relu6(x + 3) / 6), MAP, "hardswish"),
    "nearly swish": (of(lambda x: x * torch.sigmoid(1.01 * x)), MAP, "times sigmoid mul"),
    "a layer norm by hand": (
        Module(own_layer_norm, scale=weight(4), shift=weight(4)),
        MAP,
        "layer_norm",
    ),
    "an RMS norm by hand": (
        Module(
            lambda m, x: m.w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)),
            w=weight(8),
        ),
        ((8,), (8,)),
        "rms_norm",
    ),
    "a Gram matrix": (of(lambda x: x.flatten(2) @ x.flatten(2).mT), MAP, "einsum"),
    "attention on a map": (
        Module(over_tokens, attention=nn.MultiheadAttention(4, 2, batch_first=True)),
        MAP,
        f"tokens {QKV} linear to_map",
    ),
    "fixed positions": (Module(with_sines, fc=nn.Linear(8, 2)), TOKENS, "sine_positions linear"),
    "attention by hand": (Module(by_hand, qkv=nn.Linear(8, 24)), TOKENS, QKV),
    "causal attention": (
        Module(lambda m, x: by_hand(m, x, True), qkv=nn.Linear(8, 24)),
        TOKENS,
        QKV,
    ),
    "attention by einsum": (Module(with_einsum, qkv=nn.Linear(8, 24)), TOKENS, QKV),
    "an encoder layer": (
        nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True),
        TOKENS,
        f"{QKV} linear add layer_norm linear relu linear add layer_norm",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_operations_and_their_values_at_two_sizes(name):
    model, (shape, other), expected = CASES[name]
    listing = lifted(shake(model), shape, other=[other])
    assert names(listing) == expected
    assert parameter_count(listing) == sum(p.numel() for p in model.parameters())
    assert not listing.held
    for each in shape, other:
        assert difference(listing, model, [each]) < 1e-5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.fold(
            F.unfold(x, 3, padding=1, stride=2).tanh(), (6, 8), 3, padding=1, stride=2
        ),
        lambda x: F.fold(F.unfold(x, (2, 3), (2, 1)).tanh(), (6, 8), (2, 3), (2, 1)),
        lambda x: F.unfold(x, 2, stride=2),
        lambda x: x.unfold(2, 3, 3).unfold(3, 4, 2).flatten(4),
        lambda x: F.glu(x, 1) + F.logsigmoid(x[:, :2]),
        lambda x: (
            F.cosine_similarity(x, x.tanh()) + F.pairwise_distance(x, x.cos()).sum(1)[..., None]
        ),
        lambda x: x.masked_fill(torch.eye(6, 8) > 0, 3),
        lambda x: torch.baddbmm(x[:, 0, :, :6], x[:, 1], x[:, 2].mT, beta=2, alpha=3),
        lambda x: (
            x.std((2, 3)) + x.max(2)[0].var(2, unbiased=False) + F.normalize(x).norm(dim=(2, 3))
        ),
        lambda x: F.group_norm(x, 2) + F.layer_norm(x, (6, 8)) + F.instance_norm(x),
        lambda x: F.pad(x, (1, -2, 0, 1), value=1) + F.pad(x, (0, 0, 1, 0), "reflect")[..., 1:],
        lambda x: F.interpolate(x, (5, 5), mode="bicubic") + F.adaptive_max_pool2d(x, 5),
        lambda x: x[:, [3, 1]],
    ],
)
def test_calls_that_take_several_operations(function):
    assert difference(lifted(of(function), MAP[0]), of(function), MAP[:1]) < 1e-5


def test_training_draws_and_normalises_as_the_source_does():
    timm, ops = pytest.importorskip("timm.layers"), pytest.importorskip("torchvision.ops")
    drops = [
        nn.Dropout(0.3),
        nn.Dropout2d(0.1),
        timm.DropPath(0.2),
        ops.StochasticDepth(0.1, "row"),
    ]
    model = nn.Sequential(nn.BatchNorm2d(4), *drops, ops.StochasticDepth(0.01, "batch"))
    listing = lifted(shake(model), MAP[0])
    assert [step.op.p for step in listing.steps[1:]] == [0.3, 0.1, 0.2, 0.1, 0.01]
    for training in True, False:
        assert difference(listing, model, MAP[:1], training) < 1e-5


def test_stochastic_depth_from_a_uniform_draw():
    _, step = lifted(Module(floored_mask), MAP[0]).steps
    assert step.op.values == {"p": 0.2, "per_sample": True, "rescale": True}


def test_several_inputs_and_outputs():
    model = of(lambda x, y: {"sum": x + y[:, :, None, None], "both": torch.cat([y, y.exp()], 1)})
    listing = lifted(model, MAP[0], (4,))
    assert names(listing) == "plus exp concat"
    assert difference(listing, model, [MAP[1], (4,)]) == 0


def test_a_channel_gate_times_a_spatial_one():
    model = of(lambda x: x.mean((2, 3), keepdim=True) * x.amax(1, keepdim=True))
    listing = lifted(model, MAP[0], other=MAP[1:])
    assert names(listing) == "global_avg_pool max product"
    assert difference(listing, model, MAP[1:]) < 1e-6


def test_a_size_that_a_step_must_hold_is_reported():
    model = of(lambda x: x.relu() / x.shape[2])
    assert lifted(model, MAP[0], other=MAP[1:]).held


def through_a_view(x):
    x = x.clone()
    x.flatten(1).relu_()
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: x.cumsum(1), "calls `cumsum`"),
        (lambda _, x: x.relu() if x.sum() > 0 else x.tanh(), "branches on its data"),
        (lambda _, x: x - x.mean(0), "across the samples"),
        (lambda _, x: F.dropout(x, 0.5), "dropout on in evaluation"),
        (lambda _, x: x + torch.rand_like(x), "draws random numbers"),
        (lambda m, x: x.relu() if m.training else x.tanh(), "something else in evaluation"),
        (lambda _, x: through_a_view(x), "through a view"),
        (lambda _, x: x.to(torch.half).float(), "turns torch.float32 into"),
        (lambda _, x: x.detach() * x, "stops the gradient"),
        (lambda _, x: torch.no_grad()(torch.tanh)(x) * x, "stops the gradient"),
    ],
)
def test_a_refusal_names_the_smallest_module_and_the_cause(function, reason):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Sequential(Module(function), nn.ReLU()))
    with pytest.raises(Inexpressible, match=reason) as caught:
        lifted(model, MAP[0])
    if reason != "through a view":
        assert caught.value.scope.path == "1.0"


def test_one_pass_finds_every_refusal():
    model = nn.Sequential(*[of(lambda x: x.cumsum(1)) for _ in range(3)])
    with pytest.raises(Inexpressible) as caught:
        lifted(model, MAP[0])
    assert [each.scope.path for each in (caught.value, *caught.value.others)] == ["0", "1", "2"]
    assert names(lifted(model, MAP[0], opaque={"0", "1", "2"})) == "opaque opaque opaque"
