"""What the language cannot say becomes an `extern`, with its real shapes and count."""

import random

import pytest
import torch
from support.imported import count, externs
from torch import nn

import archdsl


class Switch(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.b = nn.Conv2d(4, width, 3, 2, 1), nn.Conv2d(4, width, 1, 2)

    def forward(self, x):
        return self.a(x) if x.mean() > 0 else self.b(x)


class Spectral(nn.Module):
    def forward(self, x):
        return torch.fft.fft2(x).abs()


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.detach().numpy() * 2)


class Scaled(nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Coin(nn.Module):
    """Stochastic depth as its paper's code has it, by a branch."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return x if self.training and torch.rand(()) < 0.01 else x + self.conv(x)


class PythonCoin(Coin):
    def forward(self, x):
        return x if self.training and random.random() < 0.01 else x + self.conv(x)


def imported(model, *example):
    with pytest.warns(UserWarning) as caught:
        net = archdsl.from_torch(model, example)
    assert net.params == count(model)
    assert "<svg" in net.draw().content and net.summary().render("text")
    assert archdsl.parse(net.spec).params == net.params
    return net, " ".join(str(warning.message) for warning in caught)


def around(inner, width=4):
    middle = nn.Sequential(nn.ReLU(), inner)
    return nn.Sequential(nn.Conv2d(3, 4, 3), middle, nn.Conv2d(width, 2, 1))


def test_a_branch_on_data_keeps_both_sides():
    switch = Switch(6)
    net, said = imported(around(switch, 6), torch.randn(1, 3, 10, 10))
    (layer,) = externs(net)
    assert (layer.input_shapes, layer.shape, layer.params) == (
        ((4, 8, 8),),
        (6, 4, 4),
        count(switch),
    )
    assert "`1.1`" in said and "Switch" in said and "`extern`" in said
    assert {f"{layer.name}.a.weight", f"{layer.name}.b.bias"} <= net.state_dict().keys()


@pytest.mark.parametrize("kind", [Spectral, ThroughNumpy, Scaled, Noisy, Coin, PythonCoin])
def test_it_is_the_smallest_module_that_holds_the_cause(kind):
    inner = kind()
    net, _ = imported(around(inner), torch.randn(2, 3, 8, 8))
    assert [(layer.shape, layer.params) for layer in externs(net)] == [((4, 6, 6), count(inner))]


def test_the_callers_class_completes_it():
    model, x = around(Switch(6), 6).eval(), torch.randn(2, 3, 10, 10)
    net, _ = imported(model, x)
    ours = net.to_torch(layers={externs(net)[0].op.name: lambda *_: Switch(6)}).eval()
    ours.load_state_dict(net.state_dict())
    torch.testing.assert_close(ours(x), model(x))


def test_a_scripted_part():
    inner = torch.jit.script(nn.Conv2d(4, 4, 1))
    net, _ = imported(around(inner), torch.randn(2, 3, 8, 8))
    assert [layer.params for layer in externs(net)] == [20]


class Recurrent(nn.Module):
    def __init__(self, both):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(20, 6), nn.LSTM(6, 8, batch_first=True)
        self.fc, self.both = nn.Linear(8, 2), both

    def forward(self, ids):
        steps, (last, _) = self.lstm(self.embed(ids))
        return self.fc(steps[:, -1] + last[0] if self.both else steps[:, -1])


def test_a_recurrent_layer():
    model = Recurrent(both=False)
    net, _ = imported(model, torch.randint(20, (2, 7)))
    assert [(layer.shape, layer.params) for layer in externs(net)] == [((7, 8), count(model.lstm))]
    net, _ = imported(Recurrent(both=True), torch.randint(20, (2, 7)))
    assert [layer.shape for layer in externs(net)] == [(7, 8), (1, 8)]


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 3), nn.Linear(2, 5)

    def forward(self, x, y):
        while x.norm() > 1:
            x = x / 2
        return {"a": self.a(x), "b": self.b(y), "total": x.sum()}


def test_a_model_that_is_all_one_branch():
    net, _ = imported(Whole(), torch.randn(2, 4), torch.randn(2, 2))
    assert net.output_shape[:2] == ((3,), (5,))
