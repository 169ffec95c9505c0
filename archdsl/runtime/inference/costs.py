"""Estimates which way of running a 1x1 or 3x3 convolution is quickest on an x86 CPU.

Times are microseconds. The constants were fitted on an AMD Zen 3 with AVX2; for AVX-512 they are
scaled by the vector width, which favours the direct convolution.
"""

from typing import Literal, NamedTuple

import torch

# The time that one thread takes for...
_DIRECT = 23e-6  # a multiply-add in oneDNN's convolution,
_GROUPED = 23e-6  # the same in its grouped form,
_PRODUCT = 28e-6  # the same in a plain matrix product,
_PRODUCT_EDGE = 190e-6  # each value that a plain or grouped product reads or writes,
_PACKED_WEIGHT = 280e-6  # reading a packed weight,
_PLAIN_WEIGHT = 440e-6  # reading and packing any other,
_GATHERED = 41e-6  # each value read through a sparse table,
_ENTRY = 1.6e-3  # each entry of such a table,
_STORED = 160e-6  # each value that a pass writes,
_HANDED_OVER = 340e-6  # and this much more if another core may read it next.
# The time to call...
_ONEDNN_CALL = 95
_PRODUCT_CALL = 30
_GATHER_CALL = 13

# For one Winograd tile, the entries and rows of the tables into and out of it, pass by pass.
_PASSES = {
    (2, False): ([(64, 16)], [(36, 4)]),
    (4, False): ([(484, 36)], [(324, 16)]),
    (4, True): ([(88, 24), (132, 36)], [(108, 24), (72, 16)]),
}
# Past this many pixels the tables and the transformed tiles outgrow any cache.
_MOST_PIXELS = 1 << 16


class Method(NamedTuple):
    name: Literal["direct", "product", "taps", "winograd"]
    tile: int = 0
    packed: bool = False
    two_passes: bool = False


def estimates(out: torch.Size, taken: int, window: int, wide: bool) -> dict[Method, float]:
    """The time of each method that applies, for `taken` input channels and this output shape."""
    batch, width, rows, columns = out
    pixels, threads, lanes = batch * rows * columns, torch.get_num_threads(), 16 if wide else 8
    stored = _STORED + (_HANDED_OVER if threads > 1 else 0)

    def weights(matrices: int, outputs: int) -> int:
        return matrices * taken * -(-outputs // lanes) * lanes

    def multiply(count: int, matrices: int, outputs: int, packed: bool) -> float:
        each = count * (_GROUPED if packed else _PRODUCT) * 8 / lanes
        each += _PACKED_WEIGHT if packed else _PLAIN_WEIGHT
        edges = count * matrices * (taken + outputs) * _PRODUCT_EDGE
        call = _ONEDNN_CALL if packed else _PRODUCT_CALL
        return call + (weights(matrices, outputs) * each + edges) / threads

    def gather(count: int, passes: list[tuple[int, int]], values: int) -> float:
        each = sum(n * (values * _GATHERED + _ENTRY) + m * values * stored for n, m in passes)
        return len(passes) * _GATHER_CALL + count * each / threads

    direct = weights(window**2, width) * (pixels * _DIRECT * 8 / lanes + _PACKED_WEIGHT)
    times = {Method("direct"): _ONEDNN_CALL + direct / threads}
    finish = pixels * width * stored / threads
    if window == 1:
        times[Method("product")] = multiply(pixels, 1, width, packed=False) + finish
    elif pixels <= _MOST_PIXELS:
        if width <= taken:  # It writes nine times its output, so it only suits narrow ones.
            products = multiply(pixels, 1, 9 * width, packed=False) + _GATHER_CALL
            times[Method("taps")] = products + gather(pixels, [(9, 1)], width) + finish
        for (tile, two_passes), (into, back) in _PASSES.items():
            tiles = batch * -(-rows // tile) * -(-columns // tile)
            transforms = gather(tiles, into, taken) + gather(tiles, back, width) + finish
            for packed in (False, True):
                products = multiply(tiles, (tile + 2) ** 2, width, packed)
                times[Method("winograd", tile, packed, two_passes)] = transforms + products
    return times


def cheapest(out: torch.Size, taken: int, window: int, wide: bool) -> Method:
    times = estimates(out, taken, window, wide)
    return min(times, key=times.__getitem__)
