"""Calls a generated kernel on tensors, generating it first if these types are new."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable
from typing import TypeAlias

import torch
from torch import Tensor

from archdsl.engine.kernels.cpu import native
from archdsl.engine.kernels.cpu.builder import HEADER, Array, Builder, Element

Argument: TypeAlias = Tensor | int | float | None
ELEMENTS: dict[torch.dtype, Element] = {
    torch.bfloat16: "i16",
    torch.float32: "float",
    torch.float64: "double",
}
_VALUES_FOR_A_THREAD = 1 << 15
_KERNELS: dict[Hashable, tuple[Callable[..., bytes], Callable[[bytes], int]]] = {}


def launch(write: Callable[..., None], options: Hashable, x: Tensor, *others: Argument) -> None:
    """Runs the kernel that `write(builder, options, x, *others)` describes.

    There a tensor is an Array, and a number is the name of its argument. A 4-D tensor must be
    channels-last, or some channels of one that is, and a 1-D tensor contiguous.
    """
    size, channels = x.numel(), x.shape[x.dim() > 1]
    # All or one: OpenMP ends and restarts its threads when a team changes size.
    threads = torch.get_num_threads() if size > _VALUES_FOR_A_THREAD else 1
    packed: list[float] = [size // channels, channels, threads]
    key: list[object] = [write, options]
    for argument in (x, *others):
        if isinstance(argument, Tensor):
            address, strides = argument.data_ptr(), argument.stride()
            if not address or (len(strides) == 1 and argument.numel() != channels):
                raise RuntimeError("a parameter was freed or resized while it was in use")
            assert strides[len(strides) > 1] == 1, "the channels lie side by side"
            packed += address, strides[-1]
            key.append(argument.dtype)
        else:
            key.append(type(argument))
            if argument is not None:
                packed.append(argument)
    signature = tuple(key)
    if (kernel := _KERNELS.get(signature)) is None:
        kernel = _KERNELS[signature] = _generate(write, options, (x, *others))
    if kernel[1](kernel[0](*packed)):
        raise MemoryError


def _generate(
    write: Callable[..., None], options: Hashable, arguments: tuple[Argument, ...]
) -> tuple[Callable[..., bytes], Callable[[bytes], int]]:
    host, kinds = native.machine(), list[str]()
    assert host
    builder = Builder(host.lanes, kinds)

    def declared(kind: str) -> str:
        kinds.append(kind)
        return f"%a{len(kinds) - 1}"

    def parameter(argument: Argument) -> Array | str | None:
        if isinstance(argument, Tensor):
            return Array(builder, ELEMENTS[argument.dtype], declared("ptr"), declared("i64"))
        return None if argument is None else declared("i64" if type(argument) is int else "double")

    write(builder, options, *map(parameter, arguments))
    layout = "q" * len(HEADER) + "".join("d" if kind == "double" else "q" for kind in kinds)
    return struct.Struct(layout).pack, native.compiled(builder.text())
