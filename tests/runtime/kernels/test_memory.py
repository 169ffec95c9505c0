"""What a training step keeps alive, and the blocks of memory that outlast it."""

import gc
import sys
import weakref

import pytest
import torch
from support.tuned_pair import EVERY_PATTERN, build_pair, train_step
from torch.profiler import ProfilerActivity, profile

import archdsl
from archdsl.runtime.kernels.memory import _Workspace


def held_for_backward(spec, plain=False, **arguments):
    """Bytes allocated by a forward pass and not yet freed, wherever they are kept."""
    model = archdsl.load(spec, **arguments).to_torch(plain=plain)
    x = torch.randn(4, 3, 32, 32)
    model(x)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        out = model(x)
    assert out.requires_grad
    return sum(event.self_cpu_memory_usage for event in trace.events())


def test_a_dense_network_is_linear_in_depth_and_under_a_third():
    small, medium, large = (held_for_backward("densenet_bc100_k12", depth=d) for d in (22, 40, 58))
    plain = held_for_backward("densenet_bc100_k12", plain=True, depth=58)
    assert large - medium == pytest.approx(medium - small, rel=0.02)
    assert 0 < large < plain / 3


def test_a_pyramid_network_keeps_about_half():
    tuned, plain = (held_for_backward("pyramidnet_a48", plain, depth=38) for plain in (False, True))
    assert 0.4 * plain < tuned < 0.55 * plain


def test_changing_a_term_of_a_dropped_sum_is_an_error():
    model = archdsl.load("pyramidnet_a48", depth=14).to_torch()
    x = model.stem(torch.randn(2, 3, 8, 8))
    out = model.stage1(x)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        torch.autograd.grad(out.sum(), model.stage1[1].conv1.weight)


def lend(workspace, size):
    return workspace.lend(torch.empty(0), (size,), (1,))


def test_a_block_is_lent_again_only_when_its_last_view_is_gone():
    workspace = _Workspace()
    first = lend(workspace, 100)
    address, view = first.data_ptr(), first[10:].numpy()
    del first
    second = lend(workspace, 100)
    assert second.data_ptr() != address
    del view
    assert lend(workspace, 100).data_ptr() == address


def test_changing_sizes_do_not_pile_up():
    workspace = _Workspace()
    for size in range(1000, 1100):
        lend(workspace, size)
    assert sum(block.nbytes() for block in workspace.blocks) <= 1.25 * 4 * 1100


def test_the_workspace_dies_with_the_model(monkeypatch):
    tuned, _, x = build_pair(EVERY_PATTERN.replace("Mixed", "Alone"), monkeypatch, "large")
    gc.collect()
    train_step(tuned, x)
    workspace = weakref.ref(sys.modules[type(tuned).__module__]._workspace())
    assert workspace().blocks
    del tuned
    gc.collect()
    assert workspace() is None
