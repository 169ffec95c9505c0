"""Against float64, a fused layer is off by at most 2e-5, or by twice what plain is off by."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import archdsl


def picture(batch, channels, side):
    """Like a scan: mostly one value, which is what rounds worst in a long sum."""
    x = torch.zeros(batch, channels, side, side)
    x[..., side // 4 : side // 2, side // 4 : side // 2].uniform_()
    return x + 0.01 * torch.randn_like(x)


def error(got, exact):
    return float((got.detach().double() - exact).norm() / exact.norm())


def results(model, x, seed):
    x = x.clone().requires_grad_()
    y = model(x)
    grads = torch.autograd.grad(y, [x, *model.parameters()], seed.to(y.dtype))
    return [y.detach(), *grads, *[b for b in model.buffers() if b.is_floating_point()]]


class Gate(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True)


LAYERS = {
    "bn": lambda: [nn.BatchNorm2d(5)],
    "bn relu": lambda: [nn.BatchNorm2d(5), nn.ReLU()],
    "bn conv": lambda: [nn.BatchNorm2d(5), nn.Conv2d(5, 3, 3)],
    "conv bn": lambda: [nn.Conv2d(5, 8, 3, bias=False), nn.BatchNorm2d(8)],
    "convs": lambda: [nn.Conv2d(5, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 2, 1)],
    "bn gate": lambda: [nn.BatchNorm2d(5), Gate()],
    "bn mean": lambda: [nn.BatchNorm2d(5), nn.ReLU(), nn.AdaptiveAvgPool2d(1)],
    "group norm": lambda: [nn.BatchNorm2d(5), nn.Conv2d(5, 8, 1), nn.GroupNorm(2, 8)],
}
SIZES = [(1, 9), (4, 256), pytest.param(16, 512, marks=pytest.mark.slow)]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1020, 30000)], ids=["unit", "16-bit"])
@pytest.mark.parametrize(("batch", "side"), SIZES)
@pytest.mark.parametrize("name", LAYERS)
def test_at_any_size_and_offset(name, batch, side, scale, offset):
    torch.manual_seed(0)
    plain, x = nn.Sequential(*LAYERS[name]()), picture(batch, 5, side) * scale + offset
    for layer in plain:
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.bias, 0.1, 0.5)
    exact, fast = copy.deepcopy(plain).double(), archdsl.speed_up(copy.deepcopy(plain))
    y = copy.deepcopy(exact)(x.double())
    # No gradient goes through a ReLU that rounding could flip.
    seed = (torch.randn_like(y) + 1) * (y > 1e-2 if name == "bn relu" else 1)
    for training in True, False:
        wanted = results(exact.train(training), x.double(), seed)
        usual, got = (results(model.train(training), x, seed) for model in (plain, fast))
        for place, (ours, theirs, right) in enumerate(zip(got, usual, wanted, strict=True)):
            if name != "bn mean" or place == 0:
                assert error(ours, right) <= max(2e-5, 2 * error(theirs, right)), (training, place)
        for model in fast, exact:
            model.load_state_dict(plain.state_dict())
    assert "runs on the engine" in archdsl.explain(fast)
    right = exact(x.double()).detach()
    assert error(archdsl.optimize(plain)(x), right) <= max(2e-5, 2 * error(plain(x), right))


def test_instance_norm_at_batch_1_agrees_with_finite_differences():
    net = archdsl.parse("""network G {
      input 2x5x5
      conv(4, 3) -> bn -> conv(4, 3) -> instance_norm -> relu -> conv(2, 3) -> bn -> tanh
    }""")
    torch.manual_seed(0)
    model, x = net.to_torch().double(), torch.randn(1, 2, 5, 5).double().requires_grad_()
    assert torch.autograd.gradcheck(model, x)
    assert "runs on the engine" in archdsl.explain(model)


BFLOAT16 = """
import torch, archdsl
net = archdsl.parse('''network N {{
  input {shape}
  conv({width}, 3) -> bn -> relu -> conv(21, 3, {option})
}}''')
grads = []
for plain in True, False:
    torch.manual_seed(0)
    model = net.to_torch(plain=plain)
    with torch.autocast("cpu"):
        model(torch.randn(16, *net.input_shape)).float().square().mean().backward()
    grads.append(model.conv2.weight.grad)
assert (grads[0] - grads[1]).norm() < 0.05 * grads[0].norm()
"""


@pytest.mark.parametrize(
    ("shape", "width", "option"), [("3x32x32", 21, "dilation = 2"), ("3x9x1", 2, "stride = 2")]
)
def test_a_convolution_in_bfloat16_on_a_dirty_heap(shape, width, option):
    code = BFLOAT16.format(shape=shape, width=width, option=option)
    code += "assert 'is faulty' in archdsl.explain(model)"
    subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "MALLOC_PERTURB_": "1"}, check=True
    )


NARROW = """
import torch, archdsl
model = archdsl.parse('''network N {
  input 3x112x112
  conv(16, 1, stride = 2, bias = false) -> bn -> relu -> conv(16, 3)
}''').to_torch()
for _ in range(3):
    model(torch.randn(4, 3, 112, 112)).square().mean().backward()
assert "is faulty" in archdsl.explain(model)
"""


def test_a_strided_1x1_on_few_channels_leaves_the_heap_whole():
    heap = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    subprocess.run([sys.executable, "-c", NARROW], env=os.environ | heap, check=True)
