"""Each way to compute a convolution, against torch's own."""

import random

import pytest
import torch
from torch import nn

from archdsl.runtime.kernels import memory, methods
from archdsl.runtime.kernels.functions import _RunUnit, _Unit
from archdsl.runtime.kernels.fused import _operator, fuse


def results(function, conv, x):
    x = x.detach().requires_grad_()
    out = function(x)
    grad = torch.arange(out.numel(), dtype=out.dtype).sin().view(out.shape)
    return out, *torch.autograd.grad(out, (x, conv.weight), grad)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("method", ["_Direct", "_Narrowing", "_Pointwise", "_Winograd"])
def test_any_size_in_any_pieces(method, seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(memory, "_PIECE_SIZE", rng.choice([1, 200, 10**6]))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 3)
    kernel = 1 if method == "_Pointwise" else 3
    strides = [1, 2, (1, 3)] if method in ("_Direct", "_Pointwise") else [1]
    inputs, batch, rows, columns = (rng.choice([1, 2, 4, 5, 7, 10]) for _ in range(4))
    outputs = rng.choice([1, 3, 8, 8])
    conv = nn.Conv2d(inputs, outputs, kernel, rng.choice(strides), kernel // 2, bias=False).double()
    x = memory._channels_last(torch.randn(batch, inputs, rows, columns, dtype=torch.float64))
    unit = _Unit(None, False, getattr(methods, method), _operator(conv, x)[1])
    ours = results(lambda x: _RunUnit.apply(x, conv.weight, None, None, None, unit), conv, x)
    torch.testing.assert_close(ours, results(conv, conv, x), rtol=1e-11, atol=1e-11)


def test_winograd_in_float32_keeps_six_digits(monkeypatch):
    monkeypatch.setattr(methods, "_WINOGRAD_WIDTH", 32)
    torch.manual_seed(0)
    conv, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(4, 128, 14, 14).relu()
    assert methods._convolution_method(conv, x) is methods._Winograd
    ours = results(lambda x: fuse(x, conv), conv, x)
    for got, exact in zip(ours, results(conv.double(), conv, x.double()), strict=True):
        assert (got - exact).norm() < 2e-6 * exact.norm()


def test_coarse_matrix_products_are_not_used():
    conv, x = nn.Conv2d(8, 8, 1), torch.randn(2, 8, 4, 4)
    assert methods._convolution_method(conv, x) is methods._Pointwise
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert methods._convolution_method(conv, x) is methods._Direct
    finally:
        matmul.fp32_precision = before
