"""What one pass on one example does not show: other sizes, kept state and changed gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import archdsl

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Model(nn.Module):
    def __init__(self, code, layer=None, **attributes):
        super().__init__()
        self.code, self.layer = code, layer or nn.Linear(4, 4)
        vars(self).update(attributes)

    def forward(self, x):
        return self.code(self, x)


def clipped(self, x):
    self.layer.weight.data.clamp_(-0.05, 0.05)
    return self.layer(x)


def recurrent(self, x):
    y = self.layer(x) + self.state
    self.state = y.detach().mean(0)
    return y


def warming(self, x):
    self.state += 1
    return self.layer(x) * min(1, self.state / 100)


def shown(self, x):
    self.state = self.layer(x)
    return self.state.relu()


def cached(self, x):
    self.state = self.state if torch.is_tensor(self.state) else torch.arange(4.0)
    return self.layer(x) * self.state


@pytest.mark.parametrize("code", [clipped, recurrent, warming])
def test_a_module_that_keeps_a_state_is_an_extern(code):
    with pytest.warns(UserWarning, match="keeps a state"):
        net = archdsl.from_torch(nn.Sequential(Model(code, state=0), nn.ReLU()), torch.randn(2, 4))
    assert "extern" in net.spec and "relu" in net.spec


@pytest.mark.parametrize("code", [shown, cached])
def test_a_cache_or_a_kept_result_is_no_state(code):
    assert archdsl.from_torch(Model(code, state=0), torch.randn(2, 4)).remarks == ()


def stopped(self, x):
    with torch.no_grad():
        return self.layer(x)


def reversed_gradient(self, x):
    y = self.layer(x)
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Model(stopped), "`no_grad` in `stopped`"),
        (lambda: Model(torch.no_grad()(lambda self, x: self.layer(x))), "a decorator"),
        (lambda: Model(reversed_gradient), "register_hook"),
        (lambda: nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.PReLU()), "freezing"),
    ],
)
def test_a_changed_gradient_is_warned_of(make, said):
    with pytest.warns(UserWarning, match=said):
        archdsl.from_torch(make(), torch.randn(2, 4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None)),
        lambda: nn.Sequential(torch.jit.script(nn.BatchNorm1d(4)), nn.Linear(4, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*extern")
def test_counters_and_modes_are_left_as_they_were(make):
    model = make()
    before = copy.deepcopy(model.state_dict())
    archdsl.from_torch(model, torch.randn(2, 4))
    torch.testing.assert_close(model.state_dict(), before)
    assert all(module.training for module in model.modules())


def test_a_padding_row_does_not_train():
    net = archdsl.from_torch(nn.Embedding(9, 4, padding_idx=2), torch.randint(9, (2, 5)))
    (table,) = (model := net.to_torch()).parameters()
    model(torch.arange(9)[None]).sum().backward()
    assert table.grad.sum(1).tolist() == [4, 4, 0, 4, 4, 4, 4, 4, 4]
    assert not table[2].any() and net.remarks == ()


def test_a_variational_autoencoder_draws_its_own_noise():
    def sample(self, x):
        mean, deviation = self.layer(x).chunk(2, 1)
        first, second = torch.randn_like(mean), torch.randn_like(mean)
        return mean + deviation.exp() * first, first - second

    net = archdsl.from_torch(Model(sample), torch.randn(2, 4))
    assert net.remarks == ()
    _, difference = net.to_torch().eval()(torch.zeros(20_000, 4))
    assert difference.var().item() == pytest.approx(2, abs=0.1)


def padded_skip(self, x):
    y = F.interpolate(self.layer(F.max_pool2d(x, 2)), scale_factor=2)
    return torch.cat([x, F.pad(y, [0, x.shape[3] - y.shape[3], 0, x.shape[2] - y.shape[2]])], 1)


def test_sizes_at_which_python_acts_otherwise_are_found():
    with pytest.warns(UserWarning, match="refuses some sizes.*3×17×17"):
        archdsl.from_torch(Model(padded_skip, nn.Conv2d(3, 3, 1)), torch.randn(2, 3, 16, 16))
    window = Model(lambda self, x: self.layer(x[:, -24:]), nn.Embedding(9, 4))
    with pytest.warns(UserWarning, match="takes only 10"):
        assert "require" in archdsl.from_torch(window, torch.randint(9, (2, 10))).spec


def test_a_branch_on_the_batch_gives_no_spec():
    model = Model(lambda self, x: self.layer(x).tanh() if len(x) > 1 else self.layer(x))
    with pytest.raises(archdsl.ArchError, match="first layer that differs"):
        archdsl.from_torch(model, torch.randn(1, 4))


@pytest.mark.filterwarnings("ignore:.*extern")
def test_lazy_norms_and_distributions():
    body = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    model = Model(lambda self, x: torch.distributions.Normal(self.layer(x), 1, False).loc, body)
    assert archdsl.from_torch(model, torch.randn(2, 4)).params == 21
    policy = Model(lambda self, x: torch.distributions.Bernoulli(None, self.layer(x), False))
    assert archdsl.from_torch(policy, torch.randn(2, 4)).output_shape == (4,)
