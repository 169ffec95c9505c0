"""Each private name of torch's is still there, means what it did, and is used in one file only."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import archdsl
from archdsl import private_torch


def test_the_names_on_modules():
    model = nn.Sequential(nn.BatchNorm1d(2))
    names = *private_torch.MODULE_PLUMBING, private_torch.COMPILED_CALL, private_torch.CONVERT
    assert all(hasattr(nn.Module, name) for name in names)
    assert "self" in private_torch.MODULE_CALL.co_varnames
    assert [len(table) for table in private_torch.members(model[0])] == [0, 2, 3]
    assert getattr(torch.compile(model, backend="eager"), private_torch.ORIGINAL) is model
    assert private_torch.has_compiler()
    assert private_torch.is_replica(model._replicate_for_data_parallel())
    assert not private_torch.is_replica(model)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(kind):
    model = nn.ReLU()
    assert not any(private_torch.hooks(model))
    assert not private_torch.has_global_hooks()
    getattr(model, f"register_{kind}_hook")(print)
    assert any(private_torch.hooks(model))
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert private_torch.has_global_hooks()


def test_the_names_on_tensors():
    x = torch.ones(2, requires_grad=True)
    assert isinstance(x, private_torch.TENSOR_BASE)
    assert not private_torch.has_hooks(x)
    x.register_hook(lambda grad: seen.append(private_torch.is_batched(grad)))
    assert private_torch.has_hooks(x)
    seen = []
    torch.autograd.grad(x * 2, x, torch.ones(2))
    torch.autograd.grad(x * 2, x, torch.ones(3, 2), is_grads_batched=True)
    assert seen == [False, True]
    assert [private_torch.saves_tensors(y.grad_fn) for y in (x + 1, x.exp())] == [False, True]
    assert private_torch.version(torch.ones(2).add_(1)) == 1


def test_modes():
    assert (private_torch.is_transformed(), private_torch.default_devices()) == (False, ())
    for mode in FlopCounterMode(display=False), forward_ad.dual_level():
        with mode:
            assert private_torch.is_transformed()
    assert torch.vmap(lambda x: x + private_torch.is_transformed())(torch.zeros(1)) == 1
    with torch.device("meta"):
        assert private_torch.default_devices() == (torch.device("meta"),)
    with TorchFunctionMode():
        found = private_torch.default_devices()
    assert found is None
    assert private_torch.saving_hooks() is None
    assert checkpoint(
        lambda _: private_torch.is_checkpointing(), torch.ones(1), use_reentrant=False
    )
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert private_torch.saving_hooks() == (abs, repr)


def test_operators():
    assert any(
        getattr(home, "conv2d", None) is torch.conv2d for home in private_torch.OPERATOR_HOMES
    )
    assert all(map(callable, private_torch.QUERIES))
    assert Path(private_torch.LIBRARY).is_file()
    assert private_torch.multiply_each([torch.ones(1)], 2)[0] == 2
    assert torch.version.cuda is None or callable(torch._C._cuda_clearCublasWorkspaces)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn():
    fast = archdsl.optimize(nn.Sequential(nn.Conv2d(4, 4, 3)))
    fast(torch.ones(1, 4, 5, 5))
    assert "with packed weights" in archdsl.explain(fast)


def test_no_other_file_has_a_private_name():
    private = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|(?<!self)\._(version|modules|parameters|buffers|\w+_hooks)\b"
    )
    for path in Path(archdsl.__file__).parent.rglob("*.py"):
        if path.name != "private_torch.py":
            assert not private.search(path.read_text("utf-8")), path
