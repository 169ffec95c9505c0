"""Ways to compute a convolution or a pooling and its gradients, and the choice between
them.

A method lives for one forward or one backward pass. It is fed the batch in pieces of
`step` images, so that what is computed on the way in and out stays in the cache, and it
sums the weight's gradient over the pieces. All maps are channels-last, and a result
goes to `out` if that is given.
"""

from typing import Any

import torch
from torch import Tensor, nn

from archdsl.runtime.kernels.guards import _is_cpu_float
from archdsl.runtime.kernels.memory import _channels_last, _images_per_piece, _new_map
from archdsl.runtime.kernels.winograd import _kernel_transform, _to_pixels, _to_points

# Winograd's method pays from this harmonic mean of the input and output widths. With
# AVX-512 the arithmetic that it saves is cheaper, and elsewhere `embedding_bag` has no
# generated kernel.
_WINOGRAD_WIDTH = {"AVX2": 32, "AVX512": 96}.get(
    torch.backends.cpu.get_cpu_capability(), 1 << 30
)
# With fewer pixels in the batch, transforming the kernel costs more than is saved.
_WINOGRAD_PIXELS = 384


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return _channels_last(result) if out is None else out.copy_(result)


class _Method:
    """An operator on feature maps, with the `settings` of its module."""

    total: Any = None

    def __init__(self, settings: Any, weight: Any, x: Tensor) -> None:
        self.settings, self.weight = settings, weight
        self.step = self.images_per_piece(x, x.shape[2] * x.shape[3])

    def images_per_piece(self, x: Tensor, pixels: int) -> int:
        return _images_per_piece(x, x.shape[1] * pixels)

    def textbook(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, out: Tensor | None) -> Tensor:
        return _deliver(self.textbook(x), out)

    def input_grad(self, x: Tensor, grad: Tensor, out: Tensor | None) -> Tensor:
        raise NotImplementedError

    def tally(self, x: Tensor, grad: Tensor) -> None:
        """Adds a piece to the weight's gradient. It comes before that piece's
        `input_grad`."""
        raise NotImplementedError

    def weight_grad(self) -> Tensor:
        raise NotImplementedError


class _AveragePool(_Method):
    def textbook(self, x: Tensor) -> Tensor:
        return nn.functional.avg_pool2d(x, *self.settings)

    def input_grad(self, x: Tensor, grad: Tensor, out: Tensor | None) -> Tensor:
        return _deliver(
            torch.ops.aten.avg_pool2d_backward.default(grad, x, *self.settings), out
        )


class _MaxPool(_Method):
    """Finds the maxima again in backward: their indices take twice the memory of the
    output."""

    def textbook(self, x: Tensor) -> Tensor:
        return torch.max_pool2d(x, *self.settings)

    def input_grad(self, x: Tensor, grad: Tensor, out: Tensor | None) -> Tensor:
        _, indices = torch.ops.aten.max_pool2d_with_indices.default(x, *self.settings)
        backward = torch.ops.aten.max_pool2d_with_indices_backward.default
        return _deliver(backward(grad, x, *self.settings, indices), out)


class _Direct(_Method):
    """Torch's own convolution."""

    def images_per_piece(self, x: Tensor, pixels: int) -> int:
        rows, columns = self.settings[0]
        widest = max(x.shape[1], self.weight.shape[0] // (rows * columns))
        # Large pieces, because every call reorders the weight and copies its result.
        return _images_per_piece(x, widest * pixels // 8)

    def textbook(self, x: Tensor) -> Tensor:
        return torch.convolution(self.arranged(x), self.weight, None, *self.settings)

    def arranged(self, x: Tensor) -> Tensor:
        """Torch copies the weight into the layout of the map, so the smaller of them
        gives way."""
        larger = x.is_cpu and self.weight.numel() > 2 * x.numel()
        return x.contiguous() if larger else x

    def one_grad(self, which: int, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        grads: tuple[Tensor, ...] = torch.ops.aten.convolution_backward.default(
            grad,
            self.arranged(x),
            weight,
            None,
            *self.settings,
            (which == 0, which == 1, False),
        )
        return grads[which]

    def input_grad(self, x: Tensor, grad: Tensor, out: Tensor | None) -> Tensor:
        return _deliver(self.one_grad(0, grad, x, self.weight), out)

    def tally(self, x: Tensor, grad: Tensor) -> None:
        part = self.one_grad(1, grad, x, self.weight)
        self.total = part if self.total is None else self.total.add_(part)

    def weight_grad(self) -> Tensor:
        total: Tensor = self.total
        return total.contiguous() if total.is_cpu else total


class _Narrowing(_Direct):
    """A 3×3 convolution to few channels. Its weight's gradient is quicker the other
    way round."""

    images_per_piece = _Method.images_per_piece

    def tally(self, x: Tensor, grad: Tensor) -> None:
        part = self.one_grad(1, x, grad, self.weight.transpose(0, 1))
        self.total = part if self.total is None else self.total.add_(part)

    def weight_grad(self) -> Tensor:
        total: Tensor = self.total
        return total.transpose(0, 1).flip(2, 3).contiguous()


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is not None:
        return total.baddbmm_(left, right)
    out = _new_map(left, left.shape[0], right.shape[2], left.shape[1], 1)
    return torch.bmm(left, right, out=out.squeeze(3).mT)


class _Pointwise(_Direct):
    """A 1×1 convolution as matrix products. A small matrix gets one product for each
    thread, and is transposed where the products are quicker so."""

    def __init__(self, settings: Any, weight: Any, x: Tensor) -> None:
        super().__init__(settings, weight, x)
        self.is_small = weight.numel() <= 1 << 17
        self.sums_transposed = self.is_small and weight.shape[0] % 8 == 0
        self.transposed: Tensor | None = None

    def images_per_piece(self, x: Tensor, pixels: int) -> int:
        # Every piece reads the whole matrix, so it should be several times as large.
        enough = int(4 * self.weight.shape[0] // pixels)
        return max(_images_per_piece(x, x.shape[1] * pixels), enough)

    def matrices(self, x: Tensor) -> Tensor:
        count = torch.get_num_threads()
        if x.numel() // x.shape[1] % count or not self.is_small:
            count = 1
        return x.permute(0, 2, 3, 1).view(count, -1, x.shape[1])

    def sample(self, x: Tensor) -> Tensor:
        rows, columns = self.settings[0]
        return x if rows == columns == 1 else x[:, :, ::rows, ::columns]

    def multiply(self, x: Tensor, matrix: Tensor, out: Tensor | None) -> Tensor:
        if out is None:
            out = _new_map(x, x.shape[0], matrix.shape[1], x.shape[2], x.shape[3])
        left = self.matrices(x)
        torch.bmm(left, matrix.expand(left.shape[0], -1, -1), out=self.matrices(out))
        return out

    def forward(self, x: Tensor, out: Tensor | None) -> Tensor:
        if self.transposed is None:
            matrix: Tensor = self.weight.flatten(1).T
            self.transposed = matrix.contiguous() if self.is_small else matrix
        return self.multiply(_channels_last(self.sample(x)), self.transposed, out)

    def input_grad(self, x: Tensor, grad: Tensor, out: Tensor | None) -> Tensor:
        if self.settings[0] == (1, 1):
            return self.multiply(grad, self.weight.flatten(1), out)
        out = (_new_map(x, *x.shape) if out is None else out).zero_()
        self.sample(out).copy_(self.multiply(grad, self.weight.flatten(1), None))
        return out

    def tally(self, x: Tensor, grad: Tensor) -> None:
        left, right = self.matrices(grad), self.matrices(_channels_last(self.sample(x)))
        if self.sums_transposed:
            left, right = right, left
        if self.total is not None and self.total.shape[0] != left.shape[0]:
            self.total[0] += _add_product(None, left.mT, right).sum(0)
        else:
            self.total = _add_product(self.total, left.mT, right)

    def weight_grad(self) -> Tensor:
        total: Tensor = self.total.sum(0) if len(self.total) > 1 else self.total[0]
        return (total.T.contiguous() if self.sums_transposed else total).view(
            self.weight.shape
        )


class _Winograd(_Direct):
    """A 3×3 convolution in Winograd's form. Both gradients share one transform of
    the output's."""

    kernel: Tensor | None = None
    grad_points: Tensor | None = None

    def images_per_piece(self, x: Tensor, pixels: int) -> int:
        narrow, wide = sorted(self.weight.shape[:2])
        # Every piece reads the whole transformed kernel, so it should be no smaller
        # than that.
        return max(_images_per_piece(x, wide * pixels), int(16 * narrow // pixels))

    def multiply(
        self, points: Tensor, like: Tensor, backward: bool, out: Tensor | None
    ) -> Tensor:
        if self.kernel is None:
            matrix = _kernel_transform(self.weight, flipped=backward)
            taps = self.weight.flatten(2).mT
            kernel = _add_product(
                None, matrix.expand(taps.shape[0], -1, -1), taps
            ).transpose(0, 1)
            self.kernel = kernel if backward else kernel.mT
        points = _add_product(None, points, self.kernel)
        # Detached, as autograd refuses to change a function's output in place if that
        # is a view.
        return _deliver(
            _to_pixels(points, like.shape[0], *like.shape[2:]).detach(), out
        )

    def forward(self, x: Tensor, out: Tensor | None) -> Tensor:
        return self.multiply(_to_points("windows", x), x, False, out)

    def input_grad(self, x: Tensor, grad: Tensor, out: Tensor | None) -> Tensor:
        points = (
            _to_points("windows", grad)
            if self.grad_points is None
            else self.grad_points
        )
        self.grad_points = None
        return self.multiply(points, x, True, out)

    def tally(self, x: Tensor, grad: Tensor) -> None:
        self.grad_points = _to_points("windows", grad)
        self.total = _add_product(
            self.total, self.grad_points.mT, _to_points("tiles", x)
        )

    def weight_grad(self) -> Tensor:
        matrix = _kernel_transform(self.weight, flipped=True).T.contiguous()
        points = self.total.transpose(0, 1)
        taps = _add_product(None, matrix.expand(points.shape[0], -1, -1), points)
        return taps.mT.contiguous().view(self.weight.shape)


def _convolution_method(conv: nn.Conv2d, x: Tensor) -> type[_Method]:
    """The quickest way to apply `conv` to `x`."""
    # Matrix products may have been set to round more coarsely than convolutions.
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    if not _is_cpu_float(x) or conv.groups != 1 or precision not in ("none", "ieee"):
        return _Direct
    outputs, inputs, *kernel = conv.weight.shape
    if kernel == [1, 1] and conv.padding == (0, 0):
        return _Pointwise
    if kernel != [3, 3] or not conv.stride == conv.padding == conv.dilation == (1, 1):
        return _Direct
    batch, _, rows, columns = x.shape
    # Torch's forward is closer to the machine's limit than its backward.
    width = _WINOGRAD_WIDTH * (1 if torch.is_grad_enabled() else 2)
    if (
        2 * inputs * outputs >= width * (inputs + outputs)
        and batch * rows * columns >= max(_WINOGRAD_PIXELS, 1.5 * min(inputs, outputs))
        and (rows + -rows % 4) * (columns + -columns % 4)
        < 2 * rows * columns
        <= 1 << 17
    ):
        return _Winograd
    return _Narrowing if outputs < 16 <= inputs // 2 else _Direct
