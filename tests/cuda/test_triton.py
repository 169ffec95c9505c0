"""The Triton kernels on a card."""

import pytest
import torch
from support import triton_cases as cases
from support import triton_kernels as kernels
from torch import nn
from torch.distributed.fsdp import fully_shard

import archdsl

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def with_triton(monkeypatch):
    monkeypatch.setenv("ARCHDSL_TRITON", "1")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", cases.SPECS)
def test_training_is_as_accurate_as_plain(replays, name, dtype):
    assert "fused in Triton" in cases.check(name, "cuda", dtype, batch=67, calls=5, floor=5e-3)
    assert replays() == 4


@pytest.mark.parametrize("seed", range(8))
def test_the_norm_equals_its_reference_form(seed):
    kernels.norm(seed, "cuda", torch.float32 if seed // 4 else torch.bfloat16, batch=1001)


@pytest.mark.parametrize("seed", range(14))
def test_a_fused_unit_equals_its_reference_form(seed):
    dtype, tolerance = (torch.float32, 4e-3) if seed // 7 else (torch.bfloat16, None)
    kernels.unit(seed, "cuda", dtype, 1001, tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_corrections_are_kept(dtype):
    kernels.small_corrections_are_kept("cuda", dtype)


def test_without_tf32_the_convolutions_keep_every_digit(monkeypatch):
    fast, _, state, x = cases.build("densenet", "cuda")
    cases.results(fast, state, x, cases.train_step, torch.float32)
    assert "conv, fused in Triton" in archdsl.explain(fast)
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    cases.results(fast, state, x, cases.train_step, torch.float32)
    assert "conv, fused in Triton" not in archdsl.explain(fast)
    cases.check("densenet", "cuda", torch.float32, floor=1e-4)


@pytest.mark.parametrize("step", cases.OTHER_STEPS)
def test_other_ways_to_train(step):
    cases.check("oddities", "cuda", torch.float16, step, batch=67, calls=5, floor=1e-2)


def test_a_nan_gets_through():
    cases.check_nan("oddities", "cuda", torch.float16)


@pytest.mark.parametrize("name", ["densenet", "resnet"])
def test_every_step_gives_the_same_bits(replays, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    fast, _, state, x = cases.build(name, "cuda", batch=1001)
    first, *later = (
        cases.results(fast, state, x, cases.train_step, torch.bfloat16) for _ in range(9)
    )
    assert replays() == 12
    assert all(all(map(torch.equal, first, again)) for again in later)


def test_offsets_past_32_bits():
    """The last of many equal samples, 2**31 elements in, must come out as the first does."""
    if torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB")
    layers = nn.BatchNorm2d(128), nn.ReLU(), nn.Conv2d(128, 16, 1), nn.BatchNorm2d(16)
    model = archdsl.speed_up(nn.Sequential(*layers).cuda())
    x = torch.randn(1, 64, 64, 128, device="cuda", dtype=torch.bfloat16).repeat(4100, 1, 1, 1)
    x = x.permute(0, 3, 1, 2).requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        y = model(x)
    y.backward(torch.randn_like(y[:1]).expand_as(y))
    assert "fused in Triton" in archdsl.explain(model)
    assert all(torch.equal(t[0], t[-1]) and t[-1].any() for t in (y, x.grad))
    del x, y
    torch.cuda.empty_cache()


def test_fully_sharded_data_parallel(process_group):
    fast, plain, state, x = cases.build("densenet", "cuda", batch=67)
    fast.load_state_dict(state)
    exact = cases.results(plain.double(), state, x.double(), cases.train_step, torch.float64)[1]
    usual = cases.results(plain.float(), state, x, cases.train_step, torch.bfloat16)[1]
    fully_shard(fast, reshard_after_forward=True)
    for _ in range(8):
        fast.zero_grad()
        cases.train_step(fast, torch.autocast("cuda", torch.bfloat16)(fast.__call__), x)
        ours = torch.cat([weight.grad.full_tensor().flatten() for weight in fast.parameters()])
        assert (ours - exact).norm() < 3 * (usual - exact).norm()
    assert "fused in Triton" in archdsl.explain(fast)
