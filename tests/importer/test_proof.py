"""The proof catches a wrong spec and names the layer, and an import leaves its source alone."""

import copy
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from support.imported import assert_same_outputs, count
from support.student_models import SmallResNet, TinyViT, example
from torch import nn
from torchvision.ops import StochasticDepth

import archdsl
from archdsl.importer import pipeline
from archdsl.importer.hollow import hollow_parameters


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act, self.bn = nn.Conv2d(4, 4, 3, padding=1), nn.GELU(), nn.BatchNorm2d(4)
        self.drop, self.depth = nn.Dropout(0.1), StochasticDepth(0.1, "row")
        nn.init.zeros_(self.bn.weight)

    def forward(self, x):
        return x + self.depth(self.bn(self.drop(self.act(self.conv(x)))))


def fading():
    """Next to nothing of its first layers reaches the output, with the weights that it has."""
    tail = [layer for _ in range(25) for layer in (nn.Conv2d(4, 4, 1), nn.Tanh())]
    return nn.Sequential(nn.Conv2d(3, 4, 1), Unit(), *tail)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda unit: setattr(unit, "act", nn.SiLU()), "the model's `1.act`: in evaluation"),
        (lambda unit: setattr(unit.conv, "padding_mode", "reflect"), "the model's `1.conv`"),
        (lambda unit: setattr(unit.bn, "eps", 1e-2), "the model's `1.bn`"),
        (lambda unit: setattr(unit.bn, "momentum", 0.2), "in training, the updated `.*running_"),
        (lambda unit: setattr(unit.drop, "p", 0.2), "`1.drop`: in training"),
        (lambda unit: setattr(unit, "drop", nn.Dropout2d(0.1)), "`1.drop`: in training"),
        (lambda unit: setattr(unit.depth, "p", 0.15), "differs is .*in training"),
        (lambda unit: setattr(unit.depth, "mode", "batch"), "differs is .*in training"),
    ],
)
def test_a_spec_of_another_network_is_refused(change, said, monkeypatch):
    torch.manual_seed(0)
    model, prove = fading(), pipeline.prove
    assert archdsl.from_torch(model, torch.randn(1, 3, 8, 8)).difference < 1e-4

    def after_the_change(*arguments):
        change(model[1])
        return prove(*arguments)

    monkeypatch.setattr(pipeline, "prove", after_the_change)
    with pytest.raises(archdsl.ArchError, match=said):
        archdsl.from_torch(model, torch.randn(1, 3, 8, 8))


class Restless(SmallResNet):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.lock = 0, [], threading.Lock()

    def train(self, mode=True):
        self.calls += 1
        self.seen.append(mode)
        self.conv.weight.requires_grad = mode
        self.fc.bias.data += random.random() + np.random.rand()
        return super().train(mode)


def test_the_source_is_left_as_it_was():
    model = Restless()
    model.bn.eval()
    model.fc.register_forward_hook(lambda module, args, result: None)
    x = example(model)[0]

    def state():
        modules = [(m.training, [*vars(m)], [*m._forward_hooks]) for m in model.modules()]
        tensors = [
            (id(t), t.data_ptr(), t.requires_grad)
            for t in model.state_dict(keep_vars=True).values()
        ]
        draws = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return modules, tensors, draws, model.calls, model.seen[:], x.tolist()

    before, weights = state(), copy.deepcopy(model.state_dict())
    assert archdsl.from_torch(model, x).remarks == ()
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_source_of_another_type(dtype):
    model = SmallResNet().to(dtype)
    assert archdsl.from_torch(model, example(model)).difference < 1e-4
    assert model.conv.weight.dtype is dtype


def test_in_inference_mode():
    with torch.inference_mode():
        model = SmallResNet()
        assert archdsl.from_torch(model, example(model)).difference < 1e-4
    assert archdsl.from_torch(model, example(model)).difference < 1e-4


def test_a_wrapped_or_lazy_source():
    model = SmallResNet()
    spec = archdsl.from_torch(model, example(model)).spec
    for wrapped in nn.DataParallel(model), archdsl.speed_up(copy.deepcopy(model)):
        assert archdsl.from_torch(wrapped, example(model)).spec == spec
    lazy = nn.Sequential(nn.LazyConv2d(4, 3), nn.Flatten(), nn.LazyLinear(2))
    assert archdsl.from_torch(lazy, torch.randn(1, 3, 4, 4)).params == 112 + 34
    assert type(lazy[0]) is nn.LazyConv2d


def test_a_model_without_weights_is_counted_but_not_proved():
    with torch.device("meta"):
        model = nn.Sequential(*[nn.Linear(100_000, 100_000) for _ in range(20)])
        x = torch.empty(1, 100_000)
    with pytest.warns(UserWarning, match="not proved"):
        net = archdsl.from_torch(model, x)
    assert (net.params, net.difference) == (200_002_000_000, None)
    with pytest.raises(archdsl.ArchError, match="meta"):
        net.state_dict()


def test_hollow_parameters_stay_tied_beside_real_buffers():
    with hollow_parameters():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))
        model[0].weight = model[1].weight = nn.Parameter(torch.ones(3, 3))
    assert all(p.is_meta for p in model.parameters()) and count(model) == 21
    assert model[2].running_var.tolist() == [1, 1, 1]
    assert not nn.Linear(1, 1).weight.is_meta


def test_a_source_with_a_fixed_batch():
    class Fixed(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(7, 12))

    model = Fixed(12, 2)
    net = archdsl.from_torch(model, torch.randn(7, 3, 4))
    assert_same_outputs(net, model, torch.randn(7, 3, 4))


def test_an_exact_import_says_nothing():
    with warnings.catch_warnings(action="error"):
        archdsl.from_torch(model := TinyViT(), example(model))


@pytest.mark.parametrize(
    ("model", "given", "said"),
    [
        (nn.ReLU, torch.ones(1, 2), "this is a class.*build it first"),
        (nn.ReLU(), (3, 8, 8), "the example must be a tensor"),
        (nn.Bilinear(2, 2, 1), (torch.ones(1, 2), torch.ones(3, 2)), "all start with the batch"),
        (nn.Conv2d(3, 4, 3), torch.ones(1, 5, 8, 8), "running `Conv2d` on 5×8×8 raises .*channels"),
    ],
)
def test_wrong_calls(model, given, said):
    with pytest.raises(archdsl.ArchError, match=f"(?s){said}"):
        archdsl.from_torch(model, given)


def test_a_module_is_no_spec():
    with pytest.raises(archdsl.ArchError, match=r"archdsl\.from_torch\(model, example\)"):
        archdsl.load(nn.ReLU())


def test_a_spec_that_cannot_follow_other_sizes_refuses_them():
    class Uneven(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return y if x.shape[-1] == 8 else y.relu()

    with pytest.warns(UserWarning, match="takes only 3×8×8"):
        net = archdsl.from_torch(Uneven(3, 4, 3), torch.randn(1, 3, 8, 8))
    with pytest.raises(archdsl.SpecError, match="one size of input"):
        net.set(input=(3, 12, 12))


def test_a_backward_of_its_own_is_named():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    class Adversary(nn.Linear):
        def forward(self, x):
            return super().forward(Reverse.apply(x))

    with pytest.warns(UserWarning, match="`Reverse` has a backward of its own"):
        archdsl.from_torch(Adversary(3, 2), torch.randn(1, 3))
