"""Small networks with odd sizes that reach every Triton kernel, beside their plain forms."""

import copy
from unittest import mock

import torch
from torch import nn

import archdsl
from archdsl.engine.kernels import gpu

SPECS = {
    "densenet": """
        block layer(growth) {
          dense { bn -> relu -> conv(4 * growth, 1, bias = false) -> bn -> relu -> conv(growth, 3) }
        }
        network Net {
          input 3x9x7
          stem: conv(10, 3, bias = false)
          stage first: 3 x layer(6)
          transition: bn -> relu -> conv(14, 1, bias = false) -> avg_pool(2)
          stage second: 2 x layer(20)
          head: bn -> relu -> global_avg_pool -> flatten -> linear(4)
        }
    """,
    "pyramidnet": """
        block unit(width, stride = 1) {
          residual(shortcut = pool_pad) {
            bn -> conv(width, 3, stride = stride, bias = false)
            bn -> relu -> conv(width, 3, bias = false) -> bn
          }
        }
        network Net {
          input 3x6x10
          stem: conv(5, 3, bias = false) -> bn
          body: unit(11) -> unit(35, stride = 2) -> unit(70)
          head: bn -> relu -> global_avg_pool -> flatten -> linear(4)
        }
    """,
    "resnet": """
        block unit(width, stride = 1) {
          residual(shortcut = B) {
            conv(width, 1, bias = false) -> bn -> relu
            conv(width, 3, stride = stride, bias = false) -> bn -> relu
            conv(4 * width, 1, bias = false) -> bn
          }
          relu
        }
        network Net {
          input 3x13x11
          stem: conv(9, 3, bias = false) -> bn -> relu -> max_pool(3, stride = 2, padding = 1)
          body: unit(7) -> unit(34, stride = 2) -> unit(34)
          head: global_avg_pool -> flatten -> linear(4)
        }
    """,
    "oddities": """
        block single(kernel) { dense { bn -> relu6 -> conv(3, kernel) } }
        network Net {
          input 3x5x4
          stem: conv(5, 3)
          body: single(3) -> single(1) -> single(5) -> dense { conv(2, 1) } -> single(3)
          tail: conv(12, 1) -> residual { bn -> relu -> conv(12, 1) }
          head: bn -> relu6 -> conv(12, 3, groups = 12) -> bn -> max_pool(2) -> flatten -> linear(4)
        }
    """,
}


def train_step(model, call, x):
    y = call(x)
    y.float().sin().sum().backward()
    return y


def penalised_step(model, call, x):
    """A second derivative."""
    x = x.clone().requires_grad_()
    y = call(x)
    (slope,) = torch.autograd.grad(y.float().sin().sum(), x, create_graph=True)
    (slope.square().sum() + y.float().sum()).backward()
    return y


def frozen_norms_step(model, call, x):
    return train_step(model.eval(), call, x)


def only_norms_learn_step(model, call, x):
    for weight in model.parameters():
        weight.requires_grad_(weight.dim() == 1)
    return train_step(model, call, x)


OTHER_STEPS = [penalised_step, frozen_norms_step, only_norms_learn_step]


def results(model, state, x, step, dtype):
    """The output, the gradients as one vector, and the buffers as one."""
    model.load_state_dict(state)
    model.zero_grad()
    half = dtype if dtype.itemsize == 2 else None
    y = step(model, torch.autocast(x.device.type, half, enabled=bool(half))(model.__call__), x)
    grads = [weight.grad for weight in model.parameters() if weight.requires_grad]
    return [
        torch.cat([t.flatten().double() for t in ts])
        for ts in ([y.detach()], grads, model.buffers())
    ]


def build(name, device, batch=3):
    """The module on the engine, its plain form, their state, and a batch."""
    net = archdsl.parse(SPECS[name])
    torch.manual_seed(0)
    plain = net.to_torch(plain=True)
    with torch.no_grad():
        for weight in plain.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.3 * (weight.dim() == 1))
    x = torch.randn(batch, *net.input_shape).to(device)
    return net.to_torch().to(device), plain.to(device), copy.deepcopy(plain.state_dict()), x


def check(name, device, dtype, step=train_step, batch=3, calls=1, floor=2e-5):
    """Against float64, the engine must be about as close as plain is. Returns its explanation."""
    fast, plain, state, x = build(name, device, batch)
    # TF32 has the digits of float16, and cuDNN uses it for some shapes only.
    is_tf32 = device == "cuda" and dtype is torch.float32 and gpu.allows_tf32()
    usual = results(plain, state, x, step, torch.float16 if is_tf32 else dtype)
    exact = results(plain.double(), state, x.double(), step, torch.float64)
    for _ in range(calls):
        ours = results(fast, state, x, step, dtype)
        said = archdsl.explain(fast)
        for got, theirs, wanted in zip(ours, usual, exact, strict=True):
            error, allowed = (float((t - wanted).norm() / wanted.norm()) for t in (got, theirs))
            assert error <= 3 * allowed + floor, (error, allowed, said)
    assert "in Triton" in said and "failed its check" not in said, said
    return said


def check_nan(name, device, dtype):
    """One NaN in the input spoils whatever it spoils in plain."""
    fast, plain, state, x = build(name, device)
    x[0, 0, 1, 1] = torch.nan
    ours, theirs = (results(model, state, x, train_step, dtype) for model in (fast, plain))
    assert all(torch.equal(ours[i].isnan(), theirs[i].isnan()) for i in (0, 2))
    assert ours[1].isnan().any()


def check_with_a_fault(faulty):
    """The results are right even if the fused convolution's are not. Returns the explanation."""
    from archdsl.engine.kernels.gpu.layers import FusedConvolution

    backward = FusedConvolution.backward

    def wrong(*args):
        found = backward(*args)
        return found._replace(weight=-found.weight)

    layers = nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 5, 1)
    x, plain = torch.randn(2, 3, 4, 5), nn.Sequential(*layers)
    fast = archdsl.speed_up(copy.deepcopy(plain))
    with mock.patch.object(FusedConvolution, "backward", wrong if faulty else backward):
        found = [results(m, m.state_dict(), x, train_step, torch.float32) for m in (fast, plain)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    return archdsl.explain(fast)
