import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import torchvision
from pytorchcv.model_provider import get_model
from support.any_spec import any_spec
from support.inference import assert_same, steps, with_statistics
from torch import nn

import archdsl
from archdsl.runtime.inference import ops, program


class Tangle(nn.Module):
    """A random graph in which any tensor may feed any later step, or be returned."""

    def __init__(self, seed):
        super().__init__()
        self.draw, self.layers = random.Random(seed), nn.ModuleList()
        self.plan, self.kinds = [], [(3, 0)]  # Each tensor's channels and number of halvings.
        for _ in range(self.draw.randint(4, 22)):
            self.grow()
        last = len(self.kinds) - 1
        self.outputs = [last, *self.draw.sample(range(last), self.draw.choice([0, 0, 1]))]

    def emit(self, step, sources, width, halvings):
        if isinstance(step, nn.Module):
            self.layers.append(step)
            step = len(self.layers) - 1
        self.plan.append((step, sources))
        self.kinds.append((width, halvings))
        return len(self.kinds) - 1

    def conv(self, source, width, stride=1):
        draw, (taken, halvings) = self.draw, self.kinds[source]
        window = draw.choice([1, 3])
        groups = taken if taken == width and draw.random() < 0.2 else 1
        bias = draw.random() < 0.5
        conv = nn.Conv2d(taken, width, window, stride, window // 2, groups=groups, bias=bias)
        return self.emit(conv, [source], width, halvings + stride - 1)

    def grow(self):
        draw, last = self.draw, len(self.kinds) - 1
        source = last if draw.random() < 0.85 else draw.randint(0, last)
        width, halvings = kind = self.kinds[source]
        peers = [i for i, other in enumerate(self.kinds) if other[1] == halvings]
        match draw.choice("ccccbbrrrsaaapkkddhgm"):
            case "c":
                self.conv(source, draw.choice([width, 5, 8, 11]), draw.choice([1, 1, 1, 2]))
            case "b":
                self.emit(nn.BatchNorm2d(width, affine=draw.random() < 0.8), [source], *kind)
            case "r":
                self.emit(draw.choice([F.relu, nn.ReLU(), nn.SiLU()]), [source], *kind)
            case "s":
                self.emit(torch.sigmoid, [source], *kind)
            case "a":
                other = draw.choice([i for i in peers if self.kinds[i] == kind])
                self.emit(torch.add, draw.sample([source, other], 2), *kind)
            case "p":
                sides = (0, 0, 0, 0, draw.choice([0, 0, 2]), draw.randint(0, 6))
                body = self.conv(source, width + sum(sides))
                padded = self.emit(lambda x: F.pad(x, sides), [source], *self.kinds[body])
                self.emit(torch.add, [body, padded], *self.kinds[body])
            case "k":
                parts = [source, *draw.choices(peers, k=draw.randint(0, 2))]
                total = sum(self.kinds[part][0] for part in parts)
                self.emit(lambda *xs: torch.cat(xs, 1), parts, total, halvings)
            case "d":
                norm = self.emit(nn.BatchNorm2d(width), [source], *kind)
                new = self.conv(self.emit(F.relu, [norm], *kind), 3)
                self.emit(lambda *xs: torch.cat(xs, dim=1), [source, new], width + 3, halvings)
            case "h":
                halve = [nn.AvgPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 2, 1)]
                halve += [nn.MaxPool2d(3, 2, 1), lambda x: x[:, :, ::2, ::2]]
                self.emit(draw.choice(halve), [source], width, halvings + 1)
            case "g":
                gate = self.emit(nn.AdaptiveAvgPool2d(1), [source], width, 99)
                gate = self.conv(gate, width) if draw.random() < 0.7 else gate
                self.emit(draw.choice([torch.mul, torch.add]), [source, gate], *kind)
            case "m":
                self.emit(lambda x: x - x.mean(0, keepdim=True), [source], *kind)

    def forward(self, x):
        values = [x]
        for step, sources in self.plan:
            run = self.layers[step] if isinstance(step, int) else step
            values.append(run(*(values[source] for source in sources)))
        return tuple(values[i] for i in self.outputs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(2000), marks=pytest.mark.slow)])
def test_random_graphs_give_the_same_outputs(dtype, seeds, monkeypatch):
    monkeypatch.setattr(program, "_SLICE_VALUES", 2000)
    for seed in seeds:
        model = with_statistics(Tangle(seed)).to(dtype)
        fast = archdsl.optimize(model)
        for shape in [(5, 3, 9, 12), (1, 3, 4, 3)]:
            x = torch.randn(shape, dtype=dtype).to(memory_format=torch.channels_last)
            before = x.clone()
            try:
                for got, wanted in zip(fast(x), model(x), strict=True):
                    bound = (1e-12 if dtype is torch.float64 else 2e-5) * (1 + wanted.abs().max())
                    torch.testing.assert_close(got, wanted, rtol=0, atol=bound.item())
                assert torch.equal(x, before)
            except AssertionError as error:
                error.add_note(f"seed {seed}")
                raise


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(400), marks=pytest.mark.slow)])
def test_random_specs_equal_their_plain_form(seeds):
    for seed in seeds:
        net = archdsl.parse(any_spec(seed))
        plain, model = with_statistics(net.to_torch(plain=True)).double(), net.to_torch().double()
        model.load_state_dict(plain.state_dict())
        x = torch.randn(3, *net.input_shape, dtype=torch.float64)
        torch.testing.assert_close(
            archdsl.optimize(model)(x), plain(x), rtol=1e-9, atol=1e-10, msg=f"seed {seed}"
        )


SMALL = {"input": (3, 32, 32), "classes": 7}
SPECS = {
    "lenet5": {},
    "resnet20": {"shortcut": "A_both"},
    "resnet50d": {"blocks": [1, 2, 1, 1], **SMALL},
    "preact_resnet164": {"depth": 20},
    "pyramidnet_a48": {"depth": 20},
    "densenet_bc100_k12": {"depth": 22, "dropout": 0.2},
    "capsnet_decoder": {"input": (1, 20, 20)},
    "mobilenet_v3_large": SMALL,
    "convnext_tiny": {"blocks": [1, 1, 2, 1], "width": 8, **SMALL},
    "googlenet": {"input": (3, 64, 64)},
    "unet": {"width": 4, "input": (3, 32, 32)},
}


@pytest.mark.parametrize("name", SPECS)
def test_a_shipped_network_equals_its_plain_form(name):
    net = archdsl.load(name, **SPECS[name])
    plain, model = with_statistics(net.to_torch(plain=True)), net.to_torch()
    model.load_state_dict(plain.state_dict())
    fast, x = archdsl.optimize(model), torch.randn(3, *net.input_shape)
    with torch.no_grad():
        assert_same(fast(x), plain(x))
        assert_same(fast.double()(x.double()), plain.double()(x.double()))


@pytest.mark.parametrize(
    ("build", "side"),
    [
        (torchvision.models.resnet18, 45),
        (lambda: torchvision.models.DenseNet(12, (3, 2), 20), 37),
        (torchvision.models.efficientnet_b0, 33),
        (lambda: get_model("pyramidnet110_a48_cifar10"), 32),
    ],
)
def test_hand_written_models_are_rewritten_too(build, side):
    model, x = with_statistics(build()), torch.randn(2, 3, side, side)
    assert not any(isinstance(step, nn.Conv2d | nn.BatchNorm2d) for step in steps(model, x))
    with torch.no_grad():
        assert_same(archdsl.optimize(model)(x), model(x))


def counts(name, **arguments):
    net = archdsl.load(name, **arguments)
    found = steps(net.to_torch().eval(), torch.zeros(1, *net.input_shape))
    return found, Counter(type(step).__name__ for step in found)


def test_a_residual_network_becomes_convolutions_alone():
    _, count = counts("resnet20")
    assert count["Conv"] == 19
    assert not {"Affine", "Activate", "Add", "PadChannels"} & count.keys()


def test_a_pyramid_has_aligned_channels_and_builds_no_padded_shortcut():
    found, count = counts("pyramidnet_a48", depth=20, alpha=37)
    assert all(len(step.weight) % 8 == 0 for step in found if isinstance(step, ops.Conv))
    assert not {"Add", "PadChannels"} & count.keys()


def test_a_dense_block_shares_one_buffer_and_clamps_in_place_of_norm_and_relu():
    _, count = counts("densenet_bc100_k12", depth=22)
    assert (count["Reserve"], count["Concat"], count["Clamp"], count["Affine"]) == (3, 0, 11, 1)


def test_batch_norms_that_scale_by_nothing_or_nearly_so():
    model = with_statistics(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)))
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor([0, 0, 1e-42, -1e-42, 1e-20, -1e-20, 1e-8, -1e-8]))
        model[0].bias.copy_(torch.tensor([1, -1, -1, 1, -1, -1, -2, 2]))
    x = torch.randn(2, 8, 5, 5)
    assert_same(archdsl.optimize(model)(x), model(x), 2e-6)


def test_slices_of_a_batch_are_used_and_rejoined_in_order(monkeypatch):
    model, x = with_statistics(archdsl.load("resnet20").to_torch()), torch.randn(7, 3, 32, 32)
    batches, convolve = [], ops.Conv.__call__
    monkeypatch.setattr(program, "_SLICE_VALUES", 2 * 16 * 32 * 32 // torch.get_num_threads())
    monkeypatch.setattr(
        ops.Conv, "__call__", lambda op, x, *rest: batches.append(len(x)) or convolve(op, x, *rest)
    )
    assert_same(archdsl.optimize(model)(x), model(x))
    assert (batches[0], batches[-1]) == (2, 7)
