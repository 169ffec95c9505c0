"""The generated norm equals its reference form, at every vector width, and stays in its tensors."""

import random
from math import inf

import pytest
import torch
from support.fences import fenced
from torch import nn

import archdsl
from archdsl.engine.kernels import choice, maps
from archdsl.engine.kernels.cpu import launch, native, norms
from archdsl.engine.kernels.maps import CHANNELS_LAST
from archdsl.engine.kernels.reference import Affine, Convolution, NormSettings
from archdsl.engine.operations.unit import REFERENCE_NORM

pytestmark = pytest.mark.skipif(native.machine() is None, reason="needs llvmlite and OpenMP")
GENERATED = norms.GeneratedNorm(CHANNELS_LAST)


@pytest.fixture(params=[16, 8, 4])
def lanes(request, monkeypatch):
    host = native.machine()._replace(lanes=request.param)
    monkeypatch.setattr(native, "machine", lambda: host)
    monkeypatch.setattr(launch, "_KERNELS", {})
    monkeypatch.setattr(launch, "_VALUES_FOR_A_THREAD", 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_random_cases_between_unreadable_pages(lanes, dtype, monkeypatch):
    rng, real = random.Random(0), torch.promote_types(dtype, torch.float32)
    tolerance = {torch.float32: 1e-4, torch.float64: 1e-10, torch.bfloat16: 3e-2}[dtype]
    torch.manual_seed(0)

    def new(*shape, dtype=dtype):
        return fenced(shape, dtype, rng.random() < 0.7).copy_(torch.randn(shape))

    monkeypatch.setattr(norms, "new_map", lambda like, shape: new(*shape))
    monkeypatch.setattr(torch, "get_num_threads", lambda: rng.randint(1, 5))
    kinds = [(True, True, inf, False), (True, False, 6.0, True), (False, True, None, False)]
    for training, adds, top, accumulates in kinds * 12:
        batch, width, rows, columns = (
            rng.randint(2, 3),
            rng.randint(1, 50),
            rng.randint(2, 9),
            rng.randint(2, 5),
        )
        x, grad, total = (
            new(batch, width + rng.choice([0, 3]), rows, columns)[:, -width:] for _ in range(3)
        )
        length = rng.randint(1, width) * adds
        norm = NormSettings(1e-3, training, rng.randint(0, width - length), length, top)
        skip = new(batch, length, rows, columns) if adds else None
        moments = REFERENCE_NORM.moments(x)
        torch.testing.assert_close(
            GENERATED.moments(x), moments, check_dtype=False, rtol=1e-4, atol=1e-5
        )
        affine = Affine(new(width, dtype=real).mul_(3), new(width, dtype=real), *moments)
        out = GENERATED.forward(norm, x, affine, skip, False)
        got, wanted = [out], [REFERENCE_NORM.forward(norm, x, affine, skip, False)]
        for form, found in (REFERENCE_NORM, wanted), (GENERATED, got):
            into = (total if found is got else total.clone()) if accumulates else None
            given = out if adds or found is wanted else None
            found += form.backward(norm, x, affine, given, grad, False, into)[: 3 + adds]
        for ours, theirs in zip(got, wanted, strict=True):
            assert (ours.double() - theirs).norm() <= tolerance * theirs.double().norm()


def test_bfloat16_is_rounded_as_torch_rounds_it():
    x = torch.tensor([1.0, -1.0, 3.0, inf, torch.nan, 0.0]).repeat(500).view(2, 3, 20, 25)
    x = maps.laid_out(x * torch.rand_like(x), CHANNELS_LAST).bfloat16()
    gamma, zeros = torch.tensor([1.5, 1.25, -1.0078125]), torch.zeros(3)
    got = GENERATED.forward(
        NormSettings(1.0, False), x, Affine(gamma, zeros, zeros, zeros), None, False
    )
    wanted = (x.float() * gamma.view(3, 1, 1)).bfloat16()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("faulty", ["norm", "convolution", "pooling"])
def test_a_kernel_that_fails_its_check_does_not_run(faulty, monkeypatch):
    monkeypatch.setattr(choice, "_PROVED", {})
    if faulty == "norm":
        backward = norms.GeneratedNorm.backward
        monkeypatch.setattr(
            norms.GeneratedNorm, "backward", lambda *a: (g := backward(*a))._replace(beta=-g.beta)
        )
    elif faulty == "convolution":
        forward = Convolution.forward
        monkeypatch.setattr(
            Convolution, "forward", lambda s, *a: forward(s, *a) + (s.layout is CHANNELS_LAST)
        )
    else:
        laid_out = choice.laid_out
        monkeypatch.setattr(choice, "laid_out", lambda x, layout: laid_out(x.flip(3), layout))
    results, said = [], ""
    for wrap in archdsl.speed_up, lambda model: model:
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.BatchNorm2d(4)).double())
        (y := model(torch.randn(3, 3, 9, 9).double())).sin().sum().backward()
        results.append((y, [weight.grad for weight in model.parameters()], torch.rand(1)))
        said += archdsl.explain(model)
    torch.testing.assert_close(*results)
    assert ("plain's layout: 1 × max_pool2d" if faulty == "pooling" else "failed its check") in said
