"""The Triton kernels on a card."""

import pytest
import torch
from support import triton_cases as cases

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def with_triton(monkeypatch):
    monkeypatch.setenv("ARCHDSL_TRITON", "1")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", cases.SPECS)
def test_training_is_as_accurate_as_plain(replays, name, dtype):
    assert "fused in Triton" in cases.check(name, "cuda", dtype, batch=67, calls=5, floor=5e-3)
    assert replays() == 4
