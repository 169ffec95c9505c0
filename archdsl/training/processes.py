"""The device, the precision and the other processes, as Accelerate finds them."""

from __future__ import annotations

import gc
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
from archdsl.training.devices import choose_device, memory_checked

T = TypeVar("T")
_SIZES = (
    *("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"),
    "SLURM_STEP_NUM_TASKS",
)
_RANKS = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK")
_USE_TORCHRUN = "launch with `torchrun --nproc-per-node N -m archdsl …`"


@contextmanager
def launched(
    device_name: str | None = None, to_save_memory: str = "pass --device cpu"
) -> Iterator[None]:
    """Joins the processes that `torchrun` or `accelerate launch` started, if there are any."""
    device = choose_device(device_name)
    wanted = _check_launch(device)
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        state = PartialState(cpu=device.type == "cpu")
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise ArchError(f"the processes cannot join: {reason}", _USE_TORCHRUN) from None
    if state.num_processes < wanted:
        raise _apart(wanted, f"they cannot join on `{device}`")
    if device.index is not None:
        torch.accelerator.set_device_index(device.index)
        state.device = device
    # cuDNN's other algorithms sum in no fixed order, and a resumed run would drift.
    torch.backends.cudnn.deterministic = True
    with memory_checked(to_save_memory):
        yield
    if state.num_processes > 1:
        # The group's threads must end before Python does, or freeing a tensor there aborts.
        state.wait_for_everyone()
        state.destroy_process_group()
        gc.collect()


def _check_launch(device: torch.device) -> int:
    """The number of processes that the launcher means there to be, if they can work together."""
    environment = os.environ
    wanted = next((int(environment[n]) for n in _SIZES if environment.get(n, "").isdecimal()), 0)
    for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        if environment.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
            raise ArchError(
                f"the launch asks for {name}, and a run keeps the whole model in every process",
                _USE_TORCHRUN,
            )
    # Accelerate's launcher for one process sets the address only if it was asked for more.
    if not wanted and "ACCELERATE_USE_CPU" in environment and "MASTER_ADDR" in environment:
        raise ArchError(
            "`accelerate launch` was asked for several processes, and has started only one",
            f"{_USE_TORCHRUN}; for one process, pass --num_processes 1 and unset MASTER_ADDR",
        )
    if wanted > 1:
        if not any(name in environment for name in _RANKS):
            raise _apart(wanted, "this one has no RANK")
        if device.index is not None:
            raise ArchError(
                f"{wanted} processes cannot share `{device}`", f"pass --device {device.type}"
            )
        here = int(environment.get("LOCAL_WORLD_SIZE", 1))
        if device.type != "cpu" and here > (gpus := torch.accelerator.device_count()):
            raise ArchError(
                f"{here} processes on this machine need a GPU each, and it has {gpus}",
                f"launch at most {gpus}, or pass --device cpu",
            )
    return wanted


def _apart(processes: int, reason: str) -> ArchError:
    return ArchError(
        f"the launch has {processes} processes, but {reason}, so each would work alone",
        f"{_USE_TORCHRUN}; if they are meant to be separate runs, set WORLD_SIZE=1",
    )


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


def rank() -> int:
    return int(PartialState().process_index)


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
