"""The device, the precision and the other processes, as Accelerate finds them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list

from archdsl.diagnostics import ArchError

T = TypeVar("T")


@contextmanager
def launched() -> Iterator[None]:
    """Joins the processes that `torchrun` or `accelerate launch` started, if there are any."""
    state = PartialState(cpu=not torch.accelerator.is_available())
    # cuDNN's other algorithms sum in no fixed order, and a resumed run would drift.
    torch.backends.cudnn.deterministic = True
    try:
        yield
    except torch.OutOfMemoryError:
        raise ArchError("the GPU is out of memory", "use a smaller --batch-size") from None
    state.destroy_process_group()


def accelerator(precision: str) -> Any:
    device = PartialState().device
    if precision == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        precision = os.environ["ACCELERATE_MIXED_PRECISION"]
    elif precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if precision == "fp16" and device.type == "cpu":
        raise ArchError("fp16 needs a GPU", "on a CPU, use --precision bf16 or fp32")
    AcceleratorState._reset_state()  # Otherwise a process keeps the first precision that it chose.
    mixed = "no" if precision in ("auto", "fp32") else precision
    return Accelerator(mixed_precision=mixed, cpu=device.type == "cpu")


def count() -> int:
    return int(PartialState().num_processes)


def is_first() -> bool:
    return bool(PartialState().is_main_process)


def on_first(function: Callable[[], T]) -> T:
    """Calls `function` in the first process alone, and gives every process its result or error."""
    outcome: list[Any] = [None]
    if is_first():
        try:
            outcome[0] = function()
        except ArchError as error:
            outcome[0] = error
    result: T = broadcast_object_list(outcome)[0]
    if isinstance(result, ArchError):
        raise result
    return result


def say(message: str) -> None:
    if is_first():
        print(message, file=sys.stderr, flush=True)
