"""One forward and backward pass, recorded as CUDA graphs and replayed under autograd.

Recording changes nothing in the module and draws no random numbers. Every tensor handed out is a
copy, and a recording is busy for as long as a backward pass may still need its activations.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from archdsl import private_torch
from archdsl.engine.operations.backward import is_ordinary
from archdsl.engine.plan import Plan

# Autograd saves a token for each replayed pass and drops it when it would drop the activations.
_LEASES = WeakIdKeyDictionary()
# Past this many bytes saved for backward per parameter tensor, the host keeps ahead of the device
# by itself, and a recording would only hold memory.
_BUSY_BYTES = 32 * 2**20

Grads = Sequence[Tensor | None]


class CannotReplay(Exception):
    """A replay would not repeat the pass exactly, or would not pay."""


def is_intercepted() -> bool:
    """Whether something wants to see each operation or saved tensor, which a replay would hide."""
    return bool(
        torch.cuda.is_current_stream_capturing()
        or torch.is_anomaly_enabled()
        or private_torch.saving_hooks()
    )


class _ReplayedPass(torch.autograd.Function):
    """Presents `results`, computed inside a recording from `sources`, as a function of `outer`.

    An ordinary backward pass is replayed. Any other (a second derivative, an unused output, a
    parameter that has moved) runs eagerly over the autograd graph that the capture left, whose
    activations the replay refilled.
    """

    @staticmethod
    def forward(
        ctx: Any, recording: Recording, sources: list[Tensor], results: Grads, *outer: Tensor
    ) -> Any:
        token = torch.empty(0)
        _LEASES[token] = (recording, sources, results)
        # Autograd checks what is saved for changes in place, so it gets what the plan saves.
        ctx.save_for_backward(token, *recording.saved)
        ctx.outer = outer
        ctx.set_materialize_grads(False)
        copies = tuple(None if result is None else result.clone() for result in results)
        pairs = zip(copies, results, strict=True)
        ctx.mark_non_differentiable(*(c for c, r in pairs if r is not None and not r.requires_grad))
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        token, outer = ctx.saved_tensors[0], ctx.outer
        recording, sources, results = _LEASES[token]
        used = [i for i, grad in enumerate(grads) if grad is not None]
        results, grads = [results[i] for i in used], tuple(grads[i] for i in used)
        if (
            sources is recording.sources
            and len(grads) == len(recording.seeds)
            and all(map(is_ordinary, grads))
            and not is_intercepted()
            # FSDP frees the parameters after forward, and gathers them into new memory.
            and recording.is_in_place()
        ):
            return None, None, None, *recording.backward(grads)
        again = torch.is_grad_enabled()
        seeds = [grad.detach().requires_grad_() for grad in grads] if again else grads
        found = recording.differentiate(results, sources, seeds, again)
        if again:
            found = _ReplayedPass.apply(recording, [*sources, *seeds], found, *outer, *grads)
        return None, None, None, *found


class Recording:
    """The graphs of one plan. The plan is only given stand-ins for the caller's tensors."""

    def __init__(self, plan: Plan, inputs: Sequence[Tensor]) -> None:
        self._plan = plan
        # These keep the memory that the graphs read from going to another tensor.
        self._aliases = [tensor.data for tensor in plan.tensors]
        self._addresses = list(map(Tensor.data_ptr, self._aliases))
        self.device = inputs[0].device
        self.stream = torch.cuda.Stream(self.device)
        self.training = torch.is_grad_enabled()
        self.elements = sum(x.numel() for x in inputs)
        precision = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        with (
            torch.cuda.device(self.device),
            torch.inference_mode(False),
            torch.set_grad_enabled(self.training),
            # A cached cast would be left out of the graph, and go stale.
            torch.autocast("cuda", *precision, cache_enabled=False),
        ):
            with torch.random.fork_rng([self.device]):
                self.size = self._rehearse(inputs)
            parameters = sum(isinstance(tensor, nn.Parameter) for tensor in plan.tensors)
            if self.training and self.size > _BUSY_BYTES * max(parameters, 1):
                raise CannotReplay("the device is the limit, not the host")
            # cuBLAS must take its scratch space from this recording's own memory.
            private_torch.clear_cublas_workspaces()
            torch.cuda.empty_cache()
            self._check_room(self.size)
            before = torch.cuda.memory_reserved()
            try:
                self._capture(inputs)
            finally:
                private_torch.clear_cublas_workspaces()
            self.size = torch.cuda.memory_reserved() - before
            self._check_room(0)

    def is_in_place(self) -> bool:
        """Whether each of the module's tensors is still at the address that the graphs read."""
        return list(map(Tensor.data_ptr, self._plan.tensors)) == self._addresses

    def _check_room(self, needed: int) -> None:
        """A recording takes at most a quarter of the device, and leaves half of it free."""
        free, self.capacity = torch.cuda.mem_get_info()
        if self.size > self.capacity / 4 or free - needed < self.capacity / 2:
            raise CannotReplay("too little memory would be left")

    def _prepare(self, inputs: Sequence[Tensor], own: list[Tensor]) -> list[Tensor]:
        """Copies of the inputs, followed by `own`. Each needs a gradient if its original does.

        None of these is known to the caller's autograd graph, so its hooks and streams stay out.
        """
        pairs = zip(
            (*[x.detach().clone() for x in inputs], *own),
            (*inputs, *self._plan.tensors),
            strict=True,
        )
        return [new.requires_grad_(self.training and old.requires_grad) for new, old in pairs]

    def _rehearse(self, inputs: Sequence[Tensor]) -> int:
        """Runs the pass to no effect, so that surprises show. Returns the bytes that it saves."""
        # A plan writes only to a norm's statistics and counter.
        own = [t.data.clone() if t.dim() < 2 else t.data for t in self._plan.tensors]
        leaves, addresses = self._prepare(inputs, own), set()

        def note(x: Tensor) -> Tensor:
            addresses.add(x.data_ptr())
            return x.detach()

        before = torch.cuda.memory_allocated()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            outputs = self._plan.run(leaves[: len(inputs)], own)
        size = torch.cuda.memory_allocated() - before
        if any(x.clone().stride() != x.stride() for x in (*inputs, *outputs)):
            raise CannotReplay("an input or an output is a slice of a larger tensor")
        pairs = zip(own, self._plan.tensors, strict=True)
        self.saved = [tensor for alias, tensor in pairs if alias.data_ptr() in addresses]
        ends, self._learns = [y for y in outputs if y.requires_grad], [False] * len(leaves)
        if len(ends) > 1 and not set.intersection(*map(_saving_steps, ends)):
            raise CannotReplay("its outputs can each have a backward pass of their own")
        wanted = [i for i, leaf in enumerate(leaves) if leaf.requires_grad]
        for i, end in enumerate(ends):
            # This also lets cuDNN choose its backward kernels outside the capture.
            others = ends[:i] + ends[i + 1 :]
            found = _gradients([end], others + [leaves[i] for i in wanted], [torch.ones_like(end)])
            if any(grad is not None for grad in found[: len(others)]):
                raise CannotReplay("one output is computed from another")
            for place, grad in zip(wanted, found[len(others) :], strict=True):
                self._learns[place] |= grad is not None
        return size

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
        # Relaxed, so that no loader's thread or garbage collection spoils the capture.
        options: Any = {"stream": self.stream, "capture_error_mode": "relaxed"}
        stream, state = (
            torch.cuda.current_stream(self.device),
            torch.cuda.get_rng_state(self.device),
        )
        try:
            with torch.cuda.graph(graph, pool, **options):
                yield
        except BaseException:
            # torch leaves the capture's stream current, and the generator waiting for its end.
            # A capture that succeeds is what tells the generator that none is under way.
            with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), **options):
                torch.zeros(1, device=self.device)
            torch.cuda.set_stream(stream)
            torch.cuda.set_rng_state(state, self.device)
            raise

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        own = [tensor.data for tensor in self._plan.tensors]
        leaves = self._prepare(inputs, own)
        copies, self.sources = leaves[: len(inputs)], list(compress(leaves, self._learns))
        # Writing through `data` leaves alone the versions that the captured autograd graph checks.
        self._slots = [x.data for x in copies]
        self._own_sources = list(compress(self._plan.tensors, self._learns[len(inputs) :]))
        self._forward_graph = torch.cuda.CUDAGraph()
        with self._capturing(self._forward_graph):
            self._outputs = self._plan.run(copies, own)
        ends = [y for y in self._outputs if y.requires_grad]
        self.seeds = [torch.empty_like(end) for end in ends]
        if ends:
            self._backward_graph = torch.cuda.CUDAGraph()
            with self._capturing(self._backward_graph, self._forward_graph.pool()):
                found = _gradients(ends, self.sources, self.seeds)
                self._grads = list(map(_laid_out_like, found, self.sources))

    def is_ready(self) -> bool:
        if any(lease[0] is self for lease in list(_LEASES.data.values())):
            return False
        # With an output left unused, a parameter's hook would be called without a gradient.
        several = len(self.seeds) > 1
        return not (several and any(map(private_torch.has_hooks, self._own_sources)))

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        for slot, x in zip(self._slots, inputs, strict=True):
            slot.copy_(x.detach())
        self._forward_graph.replay()
        if not self.seeds:
            return [y.clone() for y in self._outputs]
        # Copies, since the caller may go on to change an input in place.
        outer = *map(torch.clone, compress(inputs, self._learns)), *self._own_sources
        outputs: Sequence[Tensor] = _ReplayedPass.apply(self, self.sources, self._outputs, *outer)
        return outputs

    def backward(self, grads: Sequence[Tensor]) -> Grads:
        for seed, grad in zip(self.seeds, grads, strict=True):
            seed.copy_(grad)
        self._backward_graph.replay()
        # Multiplying by one copies them all in a few launches.
        present = [grad for grad in self._grads if grad is not None]
        copies = iter(private_torch.multiply_each(present, 1))
        return [None if grad is None else next(copies) for grad in self._grads]

    def differentiate(
        self, results: list[Tensor], sources: list[Tensor], seeds: Sequence[Tensor], again: bool
    ) -> Grads:
        """An eager backward pass inside the recording, on the stream that its graph belongs to."""
        if not results:
            return [None] * len(sources)
        caller = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller)
        with torch.cuda.stream(self.stream):
            found = _gradients(results, sources, seeds, again)
        caller.wait_stream(self.stream)
        return found


def _saving_steps(end: Tensor) -> set[object]:
    """The steps of the backward pass from `end` that free saved tensors, and so run once."""
    seen: set[Any] = set()
    waiting = [end.grad_fn]
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return set(filter(private_torch.saves_tensors, seen))


def _gradients(
    results: list[Tensor], sources: list[Tensor], seeds: Sequence[Tensor], again: bool = False
) -> Grads:
    # The graph is kept, so that backward never overwrites an activation and can be repeated.
    with torch.autocast("cuda", enabled=False):
        return torch.autograd.grad(results, sources, seeds, True, again, allow_unused=True)


def _laid_out_like(grad: Tensor | None, source: Tensor) -> Tensor | None:
    """`grad` with the strides of `source`, which autograd then adopts without a copy."""
    if grad is None or grad.stride() == source.stride():
        return grad
    if grad.is_contiguous() and source.is_contiguous():
        return grad.as_strided(source.shape, source.stride())
    return torch.empty_like(source).copy_(grad)
