"""CUDA graphs, streams and the generator's part in a capture, imitated on the CPU."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from archdsl import private_torch


class ImitatedGraph(TorchDispatchMode):
    """Like a CUDA graph: capturing has no effect, and a replay uses the addresses of the capture.

    Where a real graph would read freed memory, this one raises.
    """

    def __init__(self):
        super().__init__()
        self.steps, self.before, self.addresses = [], {}, []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
                self.addresses.append((storage, storage.data_ptr()))
        random_state = torch.get_rng_state()
        result = func(*args, **kwargs)
        torch.set_rng_state(random_state)
        if not func.is_view:
            self.steps.append((func, *detached((args, kwargs, result))))
        return result

    def __enter__(self):
        # The engine steps aside for a dispatch mode, but would not for a real capture.
        self.patch = mock.patch.object(private_torch, "is_transformed", lambda: False)
        self.patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.patch.stop()
        for storage, contents in self.before.values():
            storage.copy_(contents)
        self.before.clear()

    def replay(self):
        if any(storage.data_ptr() != address for storage, address in self.addresses):
            raise AssertionError("the graph reads memory that has been freed")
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

    return tree_map_only(torch.Tensor, alias, tree)


class Driver:
    """As in torch, a capture that fails leaves its stream current and the generator capturing."""

    def __init__(self):
        self.stream, self.capturing, self.generator_waits = mock.Mock(), False, False

    @contextlib.contextmanager
    def graph(self, graph, pool=None, stream=None, **_):
        before, self.stream = self.stream, stream
        self.capturing = self.generator_waits = True
        try:
            with graph:
                yield
        finally:
            self.capturing = False
        self.stream, self.generator_waits = before, False


def pretend_cuda(patch):
    """Makes the engine choose for the CPU what it would for CUDA. Nothing is recorded."""
    patch.setattr(torch.Tensor, "is_cuda", property(lambda x: not x.is_meta), raising=False)
    patch.setenv("ARCHDSL_TRITON", "0")
    fork_rng = torch.random.fork_rng
    patch.setattr(torch.random, "fork_rng", lambda *_, **__: fork_rng([]))
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


def imitate_cuda(patch):
    pretend_cuda(patch)
    driver = Driver()
    for name, value in {
        "CUDAGraph": ImitatedGraph,
        "graph": driver.graph,
        "Stream": lambda *_: mock.Mock(),
        "current_stream": lambda *_: driver.stream,
        "set_stream": lambda stream: setattr(driver, "stream", stream),
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "is_current_stream_capturing": lambda: driver.capturing,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "memory_allocated": lambda: 0,
        "memory_reserved": lambda: 0,
        "mem_get_info": lambda: (2**34, 2**34),
        "empty_cache": lambda: None,
    }.items():
        patch.setattr(torch.cuda, name, value)
    patch.setattr(private_torch, "clear_cublas_workspaces", lambda: None)
    rand = torch.rand

    def checked_rand(*args, **kwargs):
        assert not driver.generator_waits, "offset increment outside graph capture"
        return rand(*args, **kwargs)

    patch.setattr(torch, "rand", checked_rand)
