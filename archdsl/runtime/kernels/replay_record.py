"""One forward and backward pass, recorded as CUDA graphs and replayed under autograd.

Recording changes nothing in the module and draws no random numbers. Every tensor handed
out is a copy, and a recording is busy for as long as a backward pass may still need its
activations.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from archdsl.runtime.kernels.guards import _is_plain_backward
from archdsl.runtime.kernels.replay_watch import (
    _is_intercepted,
    _ReplayWatch,
    _stand_in,
)

# Autograd saves a token for each replayed pass and drops it when it would drop the
# activations.
_REPLAY_LEASES: Any = WeakIdKeyDictionary()


class _CannotReplay(RuntimeError):
    """A replay would not repeat the pass exactly, or would not pay."""


class _DeviceOnly(torch.overrides.TorchFunctionMode):
    """Refuses to read a tensor's values on the host, which would wreck a capture."""

    READS = (
        *("item", "tolist", "numpy", "cpu", "nonzero", "equal", "allclose"),
        *("__array__", "__bool__", "__int__", "__float__", "__index__"),
        *("__repr__", "__format__"),
    )

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in self.READS:
            raise _CannotReplay(f"the pass calls {func.__name__}")
        return func(*args, **(kwargs or {}))


class _ReplayedPass(torch.autograd.Function):
    """Presents `results`, computed inside a recording from `sources`, as a function of
    `outer`.

    An ordinary backward pass is replayed. Any other (a second derivative, an unused
    output) runs eagerly over the autograd graph that the capture left, whose
    activations the replay refilled.
    """

    @staticmethod
    def forward(
        ctx: Any, recording: "_Recording", sources: Any, results: Any, *outer: Any
    ) -> Any:
        token = torch.empty(0)
        _REPLAY_LEASES[token] = (recording, sources, results)
        ctx.save_for_backward(token, *outer)
        ctx.set_materialize_grads(False)
        copies = tuple(None if result is None else result.clone() for result in results)
        pairs = zip(copies, results, strict=True)
        ctx.mark_non_differentiable(
            *(c for c, r in pairs if r is not None and not r.requires_grad)
        )
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        token, *outer = ctx.saved_tensors
        recording, sources, results = _REPLAY_LEASES[token]
        used = [i for i, grad in enumerate(grads) if grad is not None]
        results, grads = [results[i] for i in used], tuple(grads[i] for i in used)
        if (
            sources is recording.sources
            and len(grads) == len(recording.seeds)
            and all(map(_is_plain_backward, grads))
            and not _is_intercepted()
        ):
            return None, None, None, *recording.backward(grads)
        again = torch.is_grad_enabled()
        seeds = [grad.detach().requires_grad_() for grad in grads] if again else grads
        found = recording.differentiate(results, sources, seeds, again)
        if again:
            found = _ReplayedPass.apply(
                recording, [*sources, *seeds], found, *outer, *grads
            )
        return None, None, None, *found


class _Recording:
    """The graphs of one call. `run(module, inputs)` is the pass; it is only given
    stand-ins."""

    # Past this many bytes saved for backward per parameter tensor, the host keeps ahead
    # of the device by itself, and a recording would only hold memory.
    BUSY_BYTES = 32 * 2**20

    def __init__(
        self, root: nn.Module, watch: _ReplayWatch, run: Any, inputs: list[Any]
    ) -> None:
        self.watch = watch
        self.device = next(x.device for x in inputs if x is not None)
        self.stream = torch.cuda.Stream(self.device)
        self.training = torch.is_grad_enabled()
        self.elements = sum(x.numel() for x in inputs if x is not None)
        precision = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        with (
            torch.cuda.device(self.device),
            torch.inference_mode(False),
            torch.set_grad_enabled(self.training),
            # A cached cast would be left out of the graph, and go stale.
            torch.autocast("cuda", *precision, cache_enabled=False),
        ):
            with torch.random.fork_rng([self.device]):
                self.size = self.rehearse(root, run, inputs)
            busy = self.BUSY_BYTES * max(len(watch.parameters), 1)
            if self.training and self.size > busy:
                raise _CannotReplay("the device is the limit, not the host")
            # cuBLAS must take its scratch space from this recording's own memory.
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            self.check_room(self.size)
            before = torch.cuda.memory_reserved()
            try:
                self.capture(root, run, inputs)
            finally:
                torch._C._cuda_clearCublasWorkspaces()
            self.size = torch.cuda.memory_reserved() - before
            self.check_room(0)

    def check_room(self, needed: int) -> None:
        """A recording takes at most a quarter of the device, and leaves half of it
        free."""
        free, self.capacity = torch.cuda.mem_get_info()
        if self.size > self.capacity / 4 or free - needed < self.capacity / 2:
            raise _CannotReplay("too little memory would be left")

    def prepare(
        self, root: nn.Module, inputs: list[Any], own: list[Any]
    ) -> tuple[Any, Any, Any]:
        """A stand-in holding `own`, copies of the inputs, and the leaves among them.

        None of these is known to the caller's autograd graph, so its hooks and streams
        stay out.
        """
        copies: Any = [None if x is None else x.detach().clone() for x in inputs]
        pairs = zip((*copies, *own), (*inputs, *self.watch.tensors), strict=True)
        sources = [new.requires_grad_() for new, old in pairs if self.is_source(old)]
        twin = _stand_in(root, dict(zip(map(id, self.watch.tensors), own, strict=True)))
        return twin, copies, sources

    def is_source(self, tensor: Any) -> bool:
        return self.training and tensor is not None and tensor.requires_grad

    def rehearse(self, root: nn.Module, run: Any, inputs: list[Any]) -> int:
        """Run the pass to no effect, so that surprises show; return the bytes that it
        saves."""
        count = len(self.watch.parameters)
        own = [
            t.data if i < count else t.data.clone()
            for i, t in enumerate(self.watch.tensors)
        ]
        twin, copies, sources = self.prepare(root, inputs, own)
        watch, host_random = _ReplayWatch(twin), torch.get_rng_state()
        versions = [x._version for x in copies if x is not None]
        before = torch.cuda.memory_allocated()
        with _DeviceOnly():
            result = run(twin, copies)
        saved = torch.cuda.memory_allocated() - before
        self.single = type(result) is not tuple
        outputs = [result] if self.single else result
        if not (
            all(type(y) is torch.Tensor and y.is_cuda for y in outputs)
            and versions == [x._version for x in copies if x is not None]
            and watch.holds(twin)
            and torch.equal(host_random, torch.get_rng_state())
        ):
            raise _CannotReplay("the pass has effects that a replay would not repeat")
        ends = [y for y in outputs if y.requires_grad]
        for i, end in enumerate(ends):
            # This also lets cuDNN choose its backward kernels outside the capture.
            others = ends[:i] + ends[i + 1 :]
            found = self.gradients([end], others + sources, [torch.ones_like(end)])
            if any(grad is not None for grad in found[: len(others)]):
                raise _CannotReplay("one output is computed from another")
        return saved

    def capture(self, root: nn.Module, run: Any, inputs: list[Any]) -> None:
        own = [tensor.data for tensor in self.watch.tensors]
        twin, copies, self.sources = self.prepare(root, inputs, own)
        # Writing through `data` leaves alone the versions that the captured autograd
        # graph checks.
        self.slots = [None if x is None else x.data for x in copies]
        self.own_sources = list(filter(self.is_source, self.watch.tensors))
        # Relaxed, so that no loader's thread or garbage collection spoils the capture.
        options: Any = {"stream": self.stream, "capture_error_mode": "relaxed"}
        self.forward_graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.forward_graph, **options):
            result = run(twin, copies)
        self.outputs = [result] if self.single else list(result)
        ends = [y for y in self.outputs if y.requires_grad]
        self.seeds = [torch.empty_like(end) for end in ends]
        if ends:
            self.backward_graph = torch.cuda.CUDAGraph()
            options["pool"] = self.forward_graph.pool()
            with torch.cuda.graph(self.backward_graph, **options):
                found = self.gradients(ends, self.sources, self.seeds)
                self.grads = list(map(self.laid_out_like, found, self.sources))

    @staticmethod
    def gradients(results: Any, sources: Any, seeds: Any, again: bool = False) -> Any:
        # The graph is kept, so that backward never overwrites an activation and can be
        # repeated.
        with torch.autocast("cuda", enabled=False):
            return torch.autograd.grad(
                results, sources, seeds, True, again, allow_unused=True
            )

    @staticmethod
    def laid_out_like(grad: Any, source: torch.Tensor) -> Any:
        """`grad` with the strides of `source`, which autograd then adopts without a
        copy."""
        if grad is None or grad.stride() == source.stride():
            return grad
        if grad.is_contiguous() and source.is_contiguous():
            return grad.as_strided(source.shape, source.stride())
        return torch.empty_like(source).copy_(grad)

    def is_ready(self) -> bool:
        if any(lease[0] is self for lease in list(_REPLAY_LEASES.data.values())):
            return False
        # With an output left unused, a parameter's hook would be called without a
        # gradient.
        several = len(self.seeds) > 1
        return not (several and any(t._backward_hooks for t in self.own_sources))

    def forward(self, inputs: list[Any]) -> Any:
        for slot, x in zip(self.slots, inputs, strict=True):
            if slot is not None:
                slot.copy_(x.detach())
        self.forward_graph.replay()
        if self.seeds:
            outer = *filter(self.is_source, inputs), *self.own_sources
            outputs = _ReplayedPass.apply(self, self.sources, self.outputs, *outer)
        else:
            outputs = tuple(y.clone() for y in self.outputs)
        return outputs[0] if self.single else outputs

    def backward(self, grads: Any) -> list[Any]:
        for seed, grad in zip(self.seeds, grads, strict=True):
            seed.copy_(grad)
        self.backward_graph.replay()
        # Multiplying by one copies them all in a few launches.
        present = [grad for grad in self.grads if grad is not None]
        copies = iter(torch._foreach_mul(present, 1))
        return [None if grad is None else next(copies) for grad in self.grads]

    def differentiate(self, results: Any, sources: Any, seeds: Any, again: bool) -> Any:
        """An eager backward pass inside the recording, on the stream that its graph
        belongs to."""
        if not results:
            return [None] * len(sources)
        caller = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller)
        with torch.cuda.stream(self.stream):
            found = self.gradients(results, sources, seeds, again)
        caller.wait_stream(self.stream)
        return found
