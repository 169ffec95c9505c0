"""Launching a kernel, and handing it maps.

Triton compiles a kernel again for each pattern of ones and multiples of 16 among its integers.
Here none of that is left to chance, so a whole network needs only a few variants.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from math import gcd
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archdsl.engine.kernels.maps import as_rows

Block: TypeAlias = tl.tensor
"""A block of values, or of pointers, inside a kernel."""
_VECTOR_BYTES = 16
_AMPERE, HOPPER = 8, 9
_MOST_THREADS = 16
_WANTED: ContextVar[set[Any] | None] = ContextVar("kernels to compile", default=None)


def kernel(function: Callable[..., None]) -> Any:
    """Its `int` arguments may have any value. Its last one is `EARLY`, for `wait`."""
    sizes = [name for name, kind in function.__annotations__.items() if kind == "int"]
    return triton.jit(function, do_not_specialize=sizes)


def inline(function: Callable[..., Any]) -> Any:
    """A function for kernels to call."""
    return triton.jit(function)


class Card(NamedTuple):
    generation: int
    processors: int


@cache
def card(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    return Card(found.major, found.multi_processor_count)


@inline
def wait(EARLY: tl.constexpr) -> None:
    """Comes first in each kernel, which may thus be set up while the one before it still runs."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


def launch(
    function: Any,
    device: torch.device,
    programs: int,
    *args: object,
    warps: int = 4,
    stages: int = 1,
) -> None:
    """Raises RuntimeError if the kernel cannot be compiled, or does not fit the card."""
    early = card(device).generation >= HOPPER
    options = {"num_warps": warps, "num_stages": stages, "launch_pdl": early}
    if stages > 1 and card(device).generation < HOPPER:
        options["maxnreg"] = 255  # Or the assembler spills a few, to fit in one more program.
    try:
        with _on(device):
            if (wanted := _WANTED.get()) is None:
                function[(programs,)](*args, early, **options)
            else:
                wanted.add(function.warmup(*args, early, grid=(programs,), **options))
    except RuntimeError:
        raise
    except Exception as error:
        raise RuntimeError(f"Triton could not run {function.fn.__name__}: {error}") from error


def _on(device: torch.device) -> AbstractContextManager[object]:
    is_current = device.index is None or device.index == torch.cuda.current_device()
    return nullcontext() if is_current else torch.cuda.device(device)


@contextmanager
def compiling(device: torch.device) -> Iterator[None]:
    """In this thread, a launch runs nothing. The kernels are compiled, side by side, and loaded."""

    def load(kernel: Any) -> None:
        with _on(device):
            kernel[(1, 1, 1)]

    wanted: set[Any] = set()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        before = _WANTED.set(wanted)
        try:
            with (
                triton.AsyncCompileMode(pool, ignore_errors=True),
                torch.autograd.set_multithreading_enabled(False),
            ):
                yield
        finally:
            _WANTED.reset(before)
        for kernel in wanted:  # One that fails here fails again in its check.
            if isinstance(kernel, triton.FutureKernel):
                pool.submit(load, kernel.result(ignore_errors=True))


@kernel
def _one(out: Block, EARLY: tl.constexpr) -> None:
    wait(EARLY)
    tl.store(out, 1.0)


def try_out(device: torch.device) -> bool:
    if torch.version.hip or card(device).generation < _AMPERE:
        return False
    out = torch.zeros(1, dtype=torch.float32, device=device)
    launch(_one, device, 1, out)
    return bool(out == 1)


class Map(NamedTuple):
    """A map as a kernel takes it. Its sizes count sixteenths of a vector of `V` elements."""

    base: Block
    """Aligned to 16 bytes."""
    offset: int
    pitch: int
    width: int
    V: tl.constexpr


def matrix(x: Tensor, rounded: bool = False, start: int = 0) -> Map:
    """`x` in the widest vectors that it allows, and that divide `start`.

    If `rounded`, the last vector of a row may reach into channels that follow `x` in its buffer.
    """
    x = as_rows(x)
    full, pitch, width = _VECTOR_BYTES // x.itemsize, x.stride(3), x.shape[1]
    offset = x.data_ptr() % _VECTOR_BYTES // x.itemsize
    vector = gcd(full, offset, pitch, start)
    if rounded and width % vector:
        end = int(x.storage_offset()) + (pixels_of(x) - 1) * pitch + width + -width % vector
        width += -width % vector * (end * x.itemsize <= x.untyped_storage().nbytes())
    vector = gcd(vector, width)
    if offset > x.storage_offset():  # Its memory is not torch's own.
        offset, vector = 0, 1
    base = x.as_strided((1,), (1,), x.storage_offset() - offset) if offset else x
    scale = 16 // vector
    return Map(base, offset * scale, pitch * scale, width * scale, tl.constexpr(vector))


def pixels_of(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def ceiling(size: int, step: int) -> int:
    return -(-size // step)


@inline
def _places(x: Map, rows: Block, columns: Block, top: "Block | None") -> Block:
    """Rows that are counted from a nearby `top` leave 64-bit arithmetic to one scalar."""
    base, pitch = x.base + x.offset // 16 * x.V, x.pitch // 16 * x.V
    if top is None:
        places = base + rows.to(tl.int64) * pitch + columns
    else:
        places = base + tl.cast(top, tl.int64) * pitch + (rows * pitch + columns)
    return places


@inline
def load(x: Map, rows: Block, columns: Block, inside: Block, top: "Block | None" = None) -> Block:
    """Zeros past the map's last channel, and wherever `inside` is false."""
    return tl.load(_places(x, rows, columns, top), inside & (columns < x.width // 16 * x.V), 0)


@inline
def store(
    x: Map, rows: Block, columns: Block, inside: Block, values: Block, top: "Block | None" = None
) -> None:
    values = values.to(x.base.dtype.element_ty)
    tl.store(_places(x, rows, columns, top), values, inside & (columns < x.width // 16 * x.V))
