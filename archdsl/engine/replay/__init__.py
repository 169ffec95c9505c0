"""Replaying a plan as CUDA graphs, where launching kernels is what takes the time.

A replay runs the kernels that the plan would have launched. Any call that differs from the
recorded one, or that something is watching, runs the plan itself.
"""

from __future__ import annotations

import threading
from collections.abc import Container, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from archdsl.engine.graph import TorchCall
from archdsl.engine.kernels.choice import is_cuda
from archdsl.engine.plan import Plan
from archdsl.engine.replay.recording import CannotReplay, Recording, is_intercepted

_MOST_RECORDINGS = 4
_MOST_PATIENCE = 200


def can_replay(plan: Plan) -> bool:
    """Whether all of its work is on one CUDA device, and copies can stand for its outputs."""
    on_cuda = len(plan.devices) == 1 and is_cuda(*plan.devices)
    # A list of numbers is copied from the host, which a capture does not allow.
    from_host = any(
        call.name == "tensor" or (call.name.endswith("item__") and _has_list(call.args[1]))
        for _, call in plan.graph.each(TorchCall)
    )
    has_ends = plan.graph.inputs and plan.graph.outputs
    return bool(on_cuda and plan.gives_own_memory and has_ends and not from_host)


def _has_list(index: object) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return any(isinstance(item, list | tuple | range) for item in items)


class Replayer:
    """Decides when one module's plans are recorded, replayed and forgotten."""

    def __init__(self) -> None:
        self._recordings: dict[tuple[Plan, Hashable], Recording] = {}
        """The least recently used comes first."""
        self._recent: list[int] = []
        self._patience = 3
        self._obstacle = "it has not been called often enough"
        self.status = ""
        """For `explain`: whether the last call was replayed."""

    def keep(self, plans: Container[Plan | None]) -> None:
        """Frees the recordings of all other plans."""
        self._recordings = {key: held for key, held in self._recordings.items() if key[0] in plans}

    def call(self, plan: Plan, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        # One thread alone uses the recordings, so they need no lock.
        if threading.current_thread() is not threading.main_thread() or is_intercepted():
            why = "it ran in another thread, in a capture, or under hooks on saved tensors"
        elif (recording := self._find(plan, inputs)) is None:
            why = self._obstacle
        elif not recording.is_ready():
            why = "an earlier pass still needed the recording"
        else:
            self.status = "It was replayed as a CUDA graph."
            return recording.forward(inputs)
        self.status = f"It was not replayed as a CUDA graph, because {why}."
        return plan.run(inputs, plan.tensors)

    def _back_off(self, obstacle: str) -> None:
        """Waits longer before the next recording, so that few are wasted."""
        self._recent.clear()
        self._patience, self._obstacle = min(2 * self._patience, _MOST_PATIENCE), obstacle

    def _forget(self, key: tuple[Plan, Hashable], obstacle: str) -> None:
        self._recordings.pop(key, None)
        self._back_off(obstacle)

    def _find(self, plan: Plan, inputs: Sequence[Tensor]) -> Recording | None:
        """The call's recording, made now if such calls have become usual, or None."""
        key = plan, _settings(inputs[0].device)
        if recording := self._recordings.pop(key, None):
            if recording.is_in_place():
                self._recordings[key] = recording
                return recording
            self._back_off("its parameters have moved")
        # A much larger batch may need the memory that the recordings hold.
        elements = sum(x.numel() for x in inputs)
        for other, held in list(self._recordings.items()):
            if held.size * elements > held.elements * held.capacity / 2:
                self._forget(other, "a larger batch needed the memory")
        self._recent = [*self._recent[-4 * self._patience :], hash(key)]
        if self._recent.count(hash(key)) <= self._patience:
            return None
        if len(self._recordings) == _MOST_RECORDINGS:
            self._forget(next(iter(self._recordings)), "it has too many kinds of call")
        try:
            # A thread that waited for the whole device during a capture would get an error.
            if sum(not thread.daemon for thread in threading.enumerate()) > 1:
                raise CannotReplay("another thread could disturb a capture")
            self._recordings[key] = Recording(plan, inputs)
        except CannotReplay as reason:
            self._back_off(str(reason))
        except RuntimeError:  # A fault in the pass itself is raised again by the plan.
            self._back_off("the capture failed")
        return self._recordings.get(key)


def _settings(device: torch.device) -> Hashable:
    """What decides which kernels a plan launches, besides the key that it was made under."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    return (
        torch.cuda.current_stream(device),
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        cudnn.conv.fp32_precision,
        (matmul.fp32_precision, matmul.allow_fp16_accumulation),
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.mem_efficient_sdp_enabled(),
        torch.backends.cuda.cudnn_sdp_enabled(),
    )
