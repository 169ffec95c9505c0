"""Random specs, each built twice with equal weights: as the default module and as the plain one."""

import random

import torch
from support.imitated_cuda import pretend_cuda
from torch import nn

import archdsl
from archdsl.engine.kernels import pieces
from archdsl.engine.kernels.cpu import native

BLOCKS = """
block post(width, stride = 1, shortcut = B) {
  residual(shortcut = shortcut) {
    conv(width, 1, bias = false) -> bn -> relu
    conv(width, 3, stride = stride, bias = false) -> bn
  }
  relu
}
block pyramid(width, stride = 1, shortcut = pool_pad) {
  residual(shortcut = shortcut) {
    bn -> conv(width, 3, stride = stride, bias = false)
    bn -> relu -> conv(width, 3, bias = false) -> bn
  }
}
block preact(width, stride = 1, shortcut = A) {
  residual(shortcut = shortcut) { bn -> relu -> conv(width, 3, stride = stride) }
}
block gated(width, stride = 1, shortcut = A) {
  residual(shortcut = shortcut) { conv(width, 3, stride = stride) -> bn -> squeeze_excite(2) }
  relu
}
block narrow(growth) {
  dense { bn -> relu -> conv(2 * growth, 1, bias = false) -> bn -> relu -> conv(growth, 3) }
}
block single(growth) { dense { bn(eps = 0.01, momentum = 0.3) -> relu -> conv(growth, 3) } }
block linear_entry(growth) { dense { bn -> conv(growth, 1) -> tanh -> dropout(0.25) } }
block conv_entry(growth) { concat(identity, conv(growth, 3) -> bn -> relu) }
block uneven(index) { dense { bn -> relu -> conv([3, 5, 2][index], 1) } }
block growing(index) { dense { bn -> relu -> conv([2, 3, 7][index], 1) } }
block reread(width) {
  first: conv(width, 3) -> bn
  add(first, relu -> conv(width, 1) -> bn -> relu)
}
"""

EVERY_PATTERN = (
    BLOCKS
    + """
network Mixed {
  input 3x12x12
  stem: conv(5, 3, bias = false) -> bn -> relu -> max_pool(3, stride = 1, padding = 1)
  stage wide: 1 x pyramid(7)
  stage grown: 3 x narrow(3)
  down: bn -> relu -> conv(6, 1) -> avg_pool(2)
  stage last: 1 x post(9, stride = 2)
  head: bn -> relu -> global_avg_pool -> flatten -> linear(4)
}
"""
)

PATHS = {
    "generated kernels": lambda patch: None,
    "as for huge maps": lambda patch: [
        patch.setattr(pieces, name, 2000) for name in ("MAPPED_BYTES", "PIECE_BYTES")
    ],
    "no llvmlite": lambda patch: patch.setattr(native, "machine", lambda: None),
    "as on CUDA": pretend_cuda,
}
"""What the engine is made to choose, for the CPU's tensors."""


def random_spec(seed):
    rng = random.Random(seed)
    width = "input.channels"

    def residual():
        shortcut = rng.choice(["A", "A_both", "B", "C", "D", "pool_pad"])
        block = rng.choice(["post", "pyramid", "preact", "gated"])
        return f"2 x wider({block}(shortcut = {shortcut}), stride = {rng.choice([1, 2])})"

    def dense():
        block = rng.choice(["narrow", "single", "linear_entry", "conv_entry"])
        return rng.choice([f"3 x {block}({rng.randint(2, 5)})"] * 3 + ["3 x uneven", "3 x growing"])

    def chain():
        layers = [
            f"conv({rng.randint(3, 9)}, {rng.choice([1, 3, 5, [1, 3]])})",
            f"conv({rng.randint(3, 9)}, 1) -> avg_pool(3, stride = 1, padding = 1)",
            "conv(6, 1, bias = false) -> avg_pool(2, stride = 1, padding = 1)",
            "conv(6, 1) -> bn -> conv(4, 3, groups = 2, dilation = 2)",
            "conv(33, 1, stride = [1, 2]) -> bn -> relu -> conv(4, 3)",
            "bn -> relu -> max_pool(2, stride = 1, padding = 1)",
            "bn -> avg_pool(2, stride = 1, padding = 1)",
            *("bn", "bn -> relu", "relu", "dropout(0.3)", "gelu", "reread(5)"),
        ]
        return " -> ".join(rng.choices(layers, k=3))

    parts = [f"stage a: {residual()}", f"stage b: {dense()}", f"c: {chain()}", chain()]
    rng.shuffle(parts)
    body = "\n  ".join(parts)
    head = rng.choice(["global_avg_pool -> flatten -> linear(3)", "bn -> relu\n  output head, b"])
    return f"""{BLOCKS}
block wider(unit, stride = 1) {{ unit(width = {width} + {rng.randint(0, 3)}, stride = stride) }}
network Random {{
  input 3x{rng.randint(7, 12)}x{rng.randint(7, 12)}
  stem: conv({rng.randint(3, 8)}, 3)
  {body}
  head: {head}
}}
"""


def build_pair(
    text, monkeypatch=None, path="generated kernels", dtype=torch.float64, random_norms=True
):
    """The default module, the plain one and a batch of three images."""
    network = archdsl.parse(text)
    torch.manual_seed(0)
    fast, plain = network.to_torch().to(dtype), network.to_torch(plain=True).to(dtype)
    with torch.no_grad():
        for module in plain.modules():
            if random_norms and isinstance(module, nn.BatchNorm2d):
                module.weight.normal_()[0] = 0
                module.bias.normal_()
                module.running_mean.normal_()
                module.running_var.uniform_(0.5, 2)
    fast.load_state_dict(plain.state_dict())
    PATHS[path](monkeypatch)
    return fast, plain, torch.randn(3, *network.ir.input_shapes[0], dtype=dtype)


def loss_of(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return sum((out.double() + 1).square().mean() for out in outputs)


def train_step(model, x):
    x = x.clone().requires_grad_()
    out = model(x)
    loss_of(out).backward()
    return out, x.grad


def assert_same(fast, plain, x, scenario=train_step, tolerance=1e-9):
    """`scenario(model, x)` must give equal results, and leave equal gradients and state."""
    results, before = [], x.clone()
    for model in fast, plain:
        torch.manual_seed(1)
        seen = scenario(model, x)
        grads = {name: parameter.grad for name, parameter in model.named_parameters()}
        results.append({"seen": seen, "grads": grads, "state": model.state_dict()})
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    assert torch.equal(x, before)
