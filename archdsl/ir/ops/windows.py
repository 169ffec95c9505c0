"""The arithmetic of sliding windows and groups that several operations share."""

from math import gcd

from archdsl.diagnostics import Fault, listed
from archdsl.ir.options import Padding
from archdsl.ir.shapes import Shape, VanishedFault, show, show_pair

_MOST_DIVISORS_TRIED = 4096


def total_padding(
    padding: Padding, window: tuple[int, int], stride: tuple[int, int]
) -> tuple[int, int]:
    """Zeros added along rows and along columns, both ends together."""
    if padding == "valid":
        return (0, 0)
    if padding != "same":
        return (2 * padding[0], 2 * padding[1])
    if stride != (1, 1) and not (window[0] % 2 and window[1] % 2):
        raise Fault(
            f"`same` padding is not defined for a {show(window)} kernel "
            f"with stride {show_pair(stride)}",
            "write `padding = valid`, or a number",
        )
    return (window[0] - 1, window[1] - 1)


def slide(
    layer: str,
    shape: Shape,
    window: tuple[int, int],
    stride: tuple[int, int],
    padding: tuple[int, int],
    ceil: bool = False,
) -> tuple[int, int]:
    """The rows and columns of the output, as PyTorch counts them."""
    sides = []
    for size, reach, step, zeros in zip(shape[1:], window, stride, padding, strict=True):
        count = (size + zeros - reach + (step - 1 if ceil else 0)) // step + 1
        if ceil and (count - 1) * step >= size + zeros // 2:
            count -= 1  # The last window would start in the padding.
        if count < 1:
            raise VanishedFault(
                f"`{layer}` leaves nothing of a {show(shape)} map: its window is {show(window)}",
                "use a larger input, more padding or fewer strides",
            )
        sides.append(count)
    return (sides[0], sides[1])


def require_groups(layer: str, groups: int, option: str | None = "groups", **channels: int) -> None:
    """Each of the named channel counts must split into equal groups, as `option` sets them."""
    for side, count in channels.items():
        if count % groups == 0:
            continue
        below = count // groups * groups
        widths = listed([width for width in (below, below + groups) if width], "or")
        hint = f"the nearest {side} width that works is {widths}"
        if option:
            common = gcd(*channels.values())
            tried = range(1, min(common, _MOST_DIVISORS_TRIED) + 1)
            nearest = min((g for g in tried if common % g == 0), key=lambda g: abs(g - groups))
            hint += f"; or use `{option} = {nearest}`"
        raise Fault(
            f"`{layer}` cannot split its {count} {side} channels into {groups} groups", hint
        )
