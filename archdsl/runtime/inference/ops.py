"""The operations that the rewrites understand.

Each takes and gives batches of feature maps, treats every sample alone, and changes no input
unless its fields say so. The rewrites edit their fields; after that they are only called.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from archdsl.runtime.inference.activations import Activation
from archdsl.runtime.inference.convolution import Convolution, Kernel, Kernels
from archdsl.runtime.inference.trace import Unsupported

_SHAPES_KEPT = 32


class Op:
    fresh = True
    """Whether the result is memory of its own, rather than a view."""
    shrink = 1.0
    """About how many input pixels go to one output pixel."""


@dataclass(eq=False)
class Conv(Op, Convolution):
    kernels: Kernels | None = None
    _by_shape: dict[torch.Size, Kernel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.shrink = self.stride[0] * self.stride[1]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        kernel = self._by_shape.get(x.shape)
        if kernel is None:
            assert self.kernels is not None
            if len(self._by_shape) >= _SHAPES_KEPT:
                self._by_shape.clear()
            kernel = self._by_shape[x.shape] = self.kernels.choose(x)
        return kernel(x, residual)


@dataclass(eq=False)
class PerChannel(Op):
    """An operation with two constants for each channel."""

    first: Tensor
    second: Tensor
    _by_dtype: dict[torch.dtype, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def constants(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.dim() != 4 or x.shape[1] != self.first.shape[0]:
            raise Unsupported("a batch norm got an input of another shape")
        if x.dtype not in self._by_dtype:
            first, second = torch.stack([self.first, self.second]).to(x.dtype)[:, :, None, None]
            self._by_dtype.setdefault(x.dtype, (first, second))
        return self._by_dtype[x.dtype]


class Affine(PerChannel):
    """first * x + second: a batch norm in evaluation mode."""

    def __call__(self, x: Tensor) -> Tensor:
        scale, shift = self.constants(x)
        if x.dtype is torch.float16:  # The scale alone can be beyond its range.
            mean = torch.zeros_like(self.first)
            return F.batch_norm(x, mean, mean + 0.5, self.first, self.second, eps=0.5)
        return torch.addcmul(shift, x, scale)


class Clamp(PerChannel):
    """x, held between first and second."""

    def __call__(self, x: Tensor) -> Tensor:
        return torch.clamp(x, *self.constants(x))


@dataclass(eq=False)
class Activate(Op):
    activation: Activation
    overwrites: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return self.activation.in_place(x) if self.overwrites else self.activation.function(x)


@dataclass(eq=False)
class Resample(Op):
    """Pooling or subsampling: it treats each channel alone, and takes zeros to zeros."""

    function: Callable[[Tensor], Tensor]
    shrink: float = 1.0
    fresh: bool = True
    averages: bool = False
    """Whether every output is a mean of inputs, with no padding counted in."""
    to_point: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)


@dataclass(eq=False)
class PadChannels(Op):
    before: int
    after: int

    def __call__(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, self.before, self.after))


@dataclass(eq=False)
class FirstChannels(Op):
    count: int
    fresh = False

    def __call__(self, x: Tensor) -> Tensor:
        return x[:, : self.count]


class Add(Op):
    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b


class Multiply(Op):
    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b


class Concat(Op):
    def __call__(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)


@dataclass(eq=False)
class Reserve(Op):
    """Room for a growing concatenation, with the size and common type of its first parts."""

    channels: int
    fresh = False

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        batch, _, rows, columns = first.shape
        return torch.empty(
            (batch, self.channels, rows, columns),
            dtype=torch.promote_types(first.dtype, second.dtype),
            device=first.device,
            memory_format=torch.channels_last,
        )


@dataclass(eq=False)
class Append(Op):
    """Writes parts into reserved room from channel `start` on, and gives all that is filled."""

    start: int
    fresh = False

    def __call__(self, room: Tensor, *parts: Tensor) -> Tensor:
        batch, _, rows, columns = room.shape
        strides, end = room.stride(), self.start
        for part in parts:
            shape = part.shape
            if shape != (batch, shape[1], rows, columns):
                raise Unsupported("the parts of a concatenation differ in size")
            room.as_strided(shape, strides, end).copy_(part)
            end += shape[1]
        return room.as_strided((batch, end, rows, columns), strides)
