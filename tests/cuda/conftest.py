"""Each test here runs on a GPU, and most also on the CPU with CUDA graphs imitated."""

import os

import pytest
import torch
import torch.distributed as dist
from support.imitated_cuda import ImitatedGraph, imitate_cuda


@pytest.fixture(params=["imitated", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "imitated":
        imitate_cuda(monkeypatch)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def replays(monkeypatch):
    """Call it for the number of graph launches since the last call."""
    launches = []
    for kind in {torch.cuda.CUDAGraph, ImitatedGraph}:

        def counted(self, replay=kind.replay):
            launches.append(None)
            replay(self)

        monkeypatch.setattr(kind, "replay", counted)

    def count():
        number = len(launches)
        launches.clear()
        return number

    return count


@pytest.fixture
def process_group(tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def autotuning(monkeypatch):
    """CUDNN_BENCHMARK=1 runs the tests with cuDNN's autotuner."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", os.environ.get("CUDNN_BENCHMARK") == "1")
