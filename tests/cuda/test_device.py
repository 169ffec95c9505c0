"""What only a real GPU shows: random numbers, precision, streams, memory and distribution."""

import gc

import pytest
import torch
from support.gpu_pair import Pair, loss_of, train_step
from torch import nn
from torch.distributed.fsdp import fully_shard

from archdsl.engine.plan import Plan

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_sees_fresh_weights_and_scaled_losses(replays, dtype):
    def step(model, x):
        scaler = torch.amp.GradScaler(init_scale=16)
        with torch.autocast("cuda", dtype):
            y = model(x)
        scaler.scale(y.float().mean()).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))
        return y

    pair = Pair("cuda", dtype=torch.float32).warm(step, rtol=0.05, atol=0.05)
    pair.each(lambda model: model.head.weight.data.neg_())
    pair.check(step, rtol=0.05, atol=0.05)
    assert replays() == 6
    pair.check(lambda model, x: model(x), rtol=0.01, atol=0.01)
    assert replays() == 0


@pytest.mark.parametrize("kind", ["pyramid", "dense"])
def test_cudnn_may_autotune(replays, monkeypatch, kind):
    pair = Pair("cuda", kind).warm()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", not torch.backends.cudnn.benchmark)
    replays()
    pair.warm(shape=(5, 3, 12, 12))
    assert replays() == 4


def test_each_stream_has_its_own_recording(replays):
    pair = Pair("cuda").warm()
    torch.cuda.synchronize()
    replays()
    with torch.cuda.stream(torch.cuda.Stream()):
        pair.warm()
    assert replays() == 4


def test_the_module_can_be_captured_by_its_caller():
    pair = Pair("cuda")
    pair.each(nn.Module.eval)
    x = torch.randn(4, 3, 8, 8, device="cuda", dtype=torch.float64)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(stream):
        for _ in range(5):
            pair.fast(x)
        with torch.cuda.graph(graph, stream=stream):
            y = pair.fast(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, pair.plain(x))


def test_a_recording_may_be_freed_during_another_capture(replays, monkeypatch):
    doomed = [Pair("cuda").warm()]
    pair, begin = Pair("cuda"), torch.cuda.CUDAGraph.capture_begin

    def begin_then_collect(*args, **options):
        begin(*args, **options)
        doomed.clear()
        gc.collect()

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_then_collect)
    replays()
    pair.warm()
    assert replays() == 4


def test_running_out_of_memory_during_a_capture_is_harmless(replays, monkeypatch):
    pair, run = Pair("cuda", "dropout"), Plan.run

    def greedy(*args):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**42, device="cuda")
        return run(*args)

    monkeypatch.setattr(Plan, "run", greedy)
    pair.warm()
    assert replays() == 0


def reserved():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    "leave", [lambda pair: pair.each(nn.Module.cpu), lambda p: vars(p).clear()]
)
def test_memory_is_given_back(replays, leave):
    before = reserved()
    pair = Pair("cuda").warm(shape=(64, 3, 64, 64))
    assert replays() == 4
    assert reserved() > before + 2**26
    leave(pair)
    assert reserved() <= before + 2**22


def test_the_module_moves_to_the_cpu_and_back():
    pair = Pair("cuda").warm()
    for pair.device in ("cpu", "cuda"):
        pair.each(lambda model: model.to(pair.device))
        pair.warm()


@pytest.mark.parametrize("partial", [False, True])
def test_distributed_data_parallel(process_group, replays, partial):
    pair = Pair("cuda", "heads")
    pair.fast, pair.plain = (
        nn.parallel.DistributedDataParallel(model, find_unused_parameters=partial)
        for model in (pair.fast, pair.plain)
    )
    pair.warm(lambda model, x: loss_of(model(x)[partial:]).backward())
    assert replays() > 0


def test_synchronised_batch_norm_is_not_replayed(process_group, replays):
    pair = Pair("cuda").warm()
    pair.each(nn.SyncBatchNorm.convert_sync_batchnorm)
    replays()
    pair.check(times=8)
    assert replays() == 0


def test_fully_sharded_data_parallel(process_group):
    pair = Pair("cuda")
    sharded = fully_shard(pair.fast, reshard_after_forward=True)
    for _ in range(8):
        x = torch.randn(4, 3, 8, 8, device="cuda", dtype=torch.float64)
        torch.testing.assert_close(train_step(sharded, x), train_step(pair.plain, x))
    for ours, theirs in zip(sharded.parameters(), pair.plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


def test_data_parallel():
    Pair("cuda").warm(lambda model, x: train_step(nn.DataParallel(model, [0, 0]), x))


def test_compile_and_export_see_the_ordinary_module(replays):
    pair = Pair("cuda").warm()
    replays()
    pair.fast.compile(backend="aot_eager", fullgraph=True)
    pair.warm()
    pair.each(nn.Module.eval)
    x = torch.randn(4, 3, 8, 8, device="cuda", dtype=torch.float64)
    torch.testing.assert_close(torch.export.export(pair.fast, (x,)).module()(x), pair.plain(x))
    assert replays() == 0
