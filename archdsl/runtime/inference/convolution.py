"""The ways to run one fused convolution, and the choice between them for an input shape.

The choice comes from a cost model and never from a stopwatch, so that the same model, input and
thread count give the same bits on every run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from archdsl.runtime.inference import onednn, sparse
from archdsl.runtime.inference.activations import RELU, Activation
from archdsl.runtime.inference.costs import Method, cheapest
from archdsl.runtime.inference.trace import Unsupported

Kernel = Callable[[Tensor, Tensor | None], Tensor]
Prepared = TypeVar("Prepared")

_CHANNELS_LAST = torch.channels_last
_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")


@dataclass(frozen=True)
class Target:
    """Where and in what precision a program's convolutions run."""

    device: torch.device
    dtype: torch.dtype
    tuned_cpu: bool
    """Whether this is true float32 on a CPU for which the cost model holds."""
    threads: int
    """On such a CPU, methods and packed layouts are chosen for this many threads."""

    @property
    def alignment(self) -> int:
        return 16 if self.tuned_cpu and _capability() == "AVX512" else 8


@cache
def _capability() -> str:
    return torch.backends.cpu.get_cpu_capability()


def computed_in(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The type in which autocast, as it is set now, has such a tensor convolved."""
    cast = dtype is not torch.float64 and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if cast else dtype


def target_for(x: Tensor) -> Target:
    """The target that `x` and the present autocast and precision settings ask for."""
    device, dtype = x.device, computed_in(x.device, x.dtype)
    settings: Any = torch.backends.mkldnn
    tuned = (
        device.type == "cpu"
        and dtype is torch.float32
        and _capability() in ("AVX2", "AVX512")
        and settings.enabled
        # Winograd's transforms would magnify the error of products in reduced precision.
        and {settings.matmul.fp32_precision, settings.conv.fp32_precision} <= {"none", "ieee"}
        and onednn.available()
    )
    return Target(device, dtype, tuned, torch.get_num_threads() if tuned else 0)


@dataclass(eq=False)
class Convolution:
    """activation(conv(x) + bias + residual), where the last three are optional."""

    weight: Tensor
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    activation: Activation | None = None
    residual_start: int | None = None
    """The channel at which a narrower residual is added."""
    overwrites_residual: bool = False

    @property
    def is_plain(self) -> bool:
        return self.groups == 1 and self.stride == self.dilation == [1, 1]

    @property
    def is_pointwise(self) -> bool:
        return self.is_plain and self.weight.shape[2:] == (1, 1) and not any(self.padding)

    def finish(self, y: Tensor, residual: Tensor | None) -> Tensor:
        """Adds the residual and activates, in place where that gives the same."""
        if residual is not None:
            start = self.residual_start
            if start is not None:
                if residual.shape != (y.shape[0], residual.shape[1], *y.shape[2:]):
                    raise Unsupported("a padded shortcut differs in size from its block")
                y = y.to(torch.promote_types(y.dtype, residual.dtype))
                y.narrow(1, start, residual.shape[1]).add_(residual)
            elif residual.shape == y.shape and residual.dtype is y.dtype:
                y.add_(residual)
            else:
                y = y + residual
        return y if self.activation is None else self.activation.in_place(y)


class Kernels:
    """Builds a convolution's kernel for each input shape. They share their prepared weights."""

    def __init__(self, conv: Convolution, target: Target) -> None:
        self.conv, self.target = conv, target
        self._prepared: dict[Any, Any] = {}

    def choose(self, x: Tensor) -> Kernel:
        conv = self.conv
        width, taken, *window = conv.weight.shape
        if x.dim() != 4 or x.shape[1] != taken * conv.groups or not x.numel():
            raise Unsupported("a convolution got an input of another shape")
        sides = zip(x.shape[2:], window, conv.padding, conv.dilation, conv.stride, strict=True)
        rows, columns = ((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, p, d, s in sides)
        if min(rows, columns) < 1:
            raise Unsupported("a convolution got an input smaller than its kernel")
        out = torch.Size((len(x), width, rows, columns))
        if not self.target.tuned_cpu:
            return self._portable(x, out)
        if conv.is_pointwise or (conv.is_plain and window == [3, 3]):
            match cheapest(out, taken, window[0], wide=_capability() == "AVX512"):
                case Method("product"):
                    return self._product(out)
                case Method("taps"):
                    return self._taps(x.shape, out)
                case Method("winograd") as method:
                    return self._winograd(x.shape, out, method)
        return self._direct(x.shape, out)

    def _once(self, key: Any, prepare: Callable[[], Prepared]) -> Prepared:
        if key not in self._prepared:  # Never replaced or dropped: a CUDA graph may point to it.
            self._prepared.setdefault(key, prepare())
        prepared: Prepared = self._prepared[key]
        return prepared

    def _portable(self, x: Tensor, out: torch.Size) -> Kernel:
        """torch's own convolution, with cuDNN's fused forms where they apply."""
        conv, dtype = self.conv, self.target.dtype
        weight = self._once("cast", lambda: conv.weight.to(dtype, memory_format=_CHANNELS_LAST))
        bias = None if conv.bias is None else self._once("bias", partial(conv.bias.to, dtype))
        geometry = conv.stride, conv.padding, conv.dilation, conv.groups

        def separate(x: Tensor, residual: Tensor | None) -> Tensor:
            return conv.finish(F.conv2d(x, weight, bias, *geometry), residual)

        def fused(x: Tensor, residual: Tensor | None) -> Tensor:
            x = x.to(dtype).contiguous(memory_format=_CHANNELS_LAST)
            if residual is None:
                return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
            if residual.shape != out or residual.dtype is not dtype:
                return separate(x, residual)
            residual = residual.contiguous(memory_format=_CHANNELS_LAST)
            return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)

        fusable = conv.activation is RELU and conv.groups == 1 and dtype is not torch.float64
        # Not cudnn.is_acceptable, which leaves out bfloat16.
        if not (fusable and x.is_cuda and torch.backends.cudnn.enabled):
            return separate
        try:
            fused(x, fused(x, None))
        except RuntimeError:  # cuDNN has no fused kernel for some shapes and types.
            return separate
        return fused

    def _direct(self, shape: torch.Size, out: torch.Size) -> Kernel:
        """oneDNN, with the weights packed once and the rest of the step inside its kernel."""
        conv, bias = self.conv, self.conv.bias
        _, _, convolve, accumulate = onednn.operators()
        geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        packed = self._once("packed", lambda: onednn.Packed(lambda: conv.weight, geometry))
        weight = packed.for_input(shape)
        activation = conv.activation.onednn if conv.activation else _NO_ACTIVATION
        in_place = conv.overwrites_residual and conv.activation in (None, RELU)
        relu = "relu" if conv.activation else None

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            y: Tensor
            if residual is None:
                y = convolve(x, weight, bias, *geometry, *activation)
            elif (
                in_place
                and residual.shape == out
                and residual.dtype is x.dtype
                and residual.is_contiguous(memory_format=_CHANNELS_LAST)
            ):
                y = accumulate(residual, x, weight, bias, *geometry, "add", None, relu, [], None)
            else:
                y = conv.finish(convolve(x, weight, bias, *geometry, *_NO_ACTIVATION), residual)
            return y

        return run

    def _product(self, out: torch.Size) -> Kernel:
        """A 1x1 convolution as a matrix product, which starts much sooner than oneDNN."""
        conv, bias, strides = self.conv, self.conv.bias, _strides(out)
        weight = self._once("matrix", lambda: conv.weight.flatten(1).T.contiguous())

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            rows = _pixels(x)
            y = torch.mm(rows, weight) if bias is None else torch.addmm(bias, rows, weight)
            return conv.finish(y.as_strided(out, strides), residual)

        return run

    def _on_pixels(self, rows_to_rows: Callable[[Tensor], Tensor], out: torch.Size) -> Kernel:
        conv, bias, strides = self.conv, self.conv.bias, _strides(out)

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            y = rows_to_rows(_pixels(x))
            if bias is not None:
                y.add_(bias)
            return conv.finish(y.as_strided(out, strides), residual)

        return run

    def _taps(self, shape: torch.Size, out: torch.Size) -> Kernel:
        """Every pixel times all nine taps in one product, then the sums over each window."""
        conv, width = self.conv, out[1]
        weight = self._once("taps", lambda: conv.weight.permute(1, 2, 3, 0).flatten(1).contiguous())
        table = sparse.tap_table(out[0], shape[2:], out[2:], tuple(conv.padding))
        return self._on_pixels(lambda x: table.times(torch.mm(x, weight).view(-1, width)), out)

    def _winograd(self, shape: torch.Size, out: torch.Size, method: Method) -> Kernel:
        """Winograd's F(tile x tile, 3 x 3): one product for each position in a tile."""
        conv, (batch, width, rows, columns), taken = self.conv, out, shape[1]
        _, tile, packed, two_passes = method
        grid = -(-rows // tile), -(-columns // tile)
        tiles, positions = batch * grid[0] * grid[1], (tile + 2) ** 2
        into = sparse.winograd_input(batch, shape[2:], grid, (*conv.padding,), tile, two_passes)
        back = sparse.winograd_output(batch, grid, out[2:], tile, not packed, two_passes)
        if not packed:
            weight = self._once(
                ("winograd", tile),
                lambda: sparse.winograd_weights(conv.weight.transpose(0, 1), tile),
            )
            layout = (positions, tiles, taken), (taken, positions * taken, 1)

            def by_products(x: Tensor) -> Tensor:
                products = torch.bmm(sparse.through(into, x).as_strided(*layout), weight)
                return sparse.through(back, products.view(-1, width))

            return self._on_pixels(by_products, out)

        # The same products are a grouped 1x1 convolution, whose weights oneDNN can keep packed.
        convolve, geometry = onednn.operators().convolve, onednn.pointwise(positions)
        image = torch.Size((1, positions * taken, 1, tiles))
        strides = _strides(image)

        def grouped() -> Tensor:
            return sparse.winograd_weights(conv.weight, tile).view(-1, taken, 1, 1)

        weight = self._once(tile, lambda: onednn.Packed(grouped, geometry)).for_input(image)

        def by_groups(x: Tensor) -> Tensor:
            x = sparse.through(into, x).as_strided(image, strides)
            products = convolve(x, weight, None, *geometry, *_NO_ACTIVATION)
            return sparse.through(back, _pixels(products).view(-1, width))

        return self._on_pixels(by_groups, out)


def _strides(shape: torch.Size) -> tuple[int, int, int, int]:
    _, channels, rows, columns = shape
    return rows * columns * channels, 1, columns * channels, channels


def _pixels(x: Tensor) -> Tensor:
    """A feature map as a matrix with one row a pixel."""
    batch, channels, rows, columns = x.shape
    x = x.contiguous(memory_format=_CHANNELS_LAST)
    return x.as_strided((batch * rows * columns, channels), (channels, 1))
