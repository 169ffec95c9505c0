"""Each test here runs on a GPU, and most also on the CPU with CUDA graphs imitated."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class ImitatedGraph(TorchDispatchMode):
    """Like a CUDA graph: capturing has no effect, and a replay rewrites the very same memory."""

    def __init__(self):
        super().__init__()
        self.steps, self.before = [], {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            storage = tensor.untyped_storage()
            self.before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = func(*args, **kwargs)
        if not func.is_view:
            self.steps.append((func, *detached((args, kwargs, result))))
        return result

    def __enter__(self):
        # The fast paths step aside for a dispatch mode, but would not for a real capture.
        self.patch = pytest.MonkeyPatch()
        for module in list(sys.modules.values()):
            if "_COUNT_DISPATCH_MODES" in getattr(module, "__dict__", ()):
                self.patch.setattr(module, "_COUNT_DISPATCH_MODES", lambda: 0)
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.patch.undo()
        for storage, contents in self.before.values():
            storage.copy_(contents)

    def replay(self):
        with torch.no_grad():
            for func, args, kwargs, result in self.steps:
                fresh = func(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    if old is not None and new is not None and old is not new:
                        old.copy_(new)

    def pool(self):
        return None


def detached(tree):
    """The same memory under tensors whose versions autograd does not check."""

    def alias(x):
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, True):
            return x.data

    return torch.utils._pytree.tree_map_only(torch.Tensor, alias, tree)


def imitate_cuda(patch):
    stream = mock.Mock()
    for name, value in {
        "CUDAGraph": ImitatedGraph,
        "graph": lambda graph, *_, **__: graph,
        "Stream": lambda *_: stream,
        "current_stream": lambda *_: stream,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "is_current_stream_capturing": lambda: False,
        "memory_allocated": lambda: 0,
        "memory_reserved": lambda: 0,
        "mem_get_info": lambda: (2**34, 2**34),
        "empty_cache": lambda: None,
    }.items():
        patch.setattr(torch.cuda, name, value)
    fork_rng = torch.random.fork_rng
    patch.setattr(torch.random, "fork_rng", lambda *_, **__: fork_rng([]))
    patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
    patch.setattr(torch.Tensor, "is_cuda", property(lambda x: not x.is_meta), raising=False)
    patch.setattr(torch.Tensor, "is_cpu", property(lambda x: False), raising=False)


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
