"""Two lines of work side by side, so that each fills the multiprocessors that the other leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def branching(device: torch.device) -> Iterator[Callable[[], AbstractContextManager[object]]]:
    """Gives a context for work that may run beside the rest of this block.

    What that work reads must be ready before the block, and stay alive until it ends. Only a CUDA
    graph gets the branch: elsewhere the host would spend more on it than the card gains.
    """
    if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        yield nullcontext
        return
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        yield lambda: torch.cuda.stream(side)
    finally:
        main.wait_stream(side)
