"""The device that a command runs on."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from archdsl.diagnostics import ArchError, listed


def choose_device(name: str | None) -> torch.device:
    """The device of that name, or else a GPU if there is one and the launcher allows it."""
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    cpu_only = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
    if name in (None, "auto"):
        return torch.device(found.type if found and not cpu_only else "cpu")
    known = ["cpu"]
    if found:
        known += [
            found.type,
            *(f"{found.type}:{n}" for n in range(torch.accelerator.device_count())),
        ]
    if name not in known:
        raise ArchError(f"there is no device `{name}` here", f"choose {listed(known, 'or')}")
    if cpu_only and name != "cpu":
        raise ArchError(f"the launch is for CPUs only, and the device is `{name}`", "drop one")
    return torch.device(name)


@contextmanager
def memory_checked(hint: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ArchError("the GPU is out of memory", hint) from None
