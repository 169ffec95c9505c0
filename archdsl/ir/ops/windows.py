"""The arithmetic of sliding windows and groups that several operations share."""

from collections.abc import Sequence
from math import gcd
from typing import Any, ClassVar

from archdsl.diagnostics import Fault, listed
from archdsl.ir.op import Op
from archdsl.ir.options import Padding
from archdsl.ir.reach import Reads, sliding
from archdsl.ir.shapes import Map, Shape, Stride, VanishedFault, is_unit, show, show_folded
from archdsl.ir.sizes import now

_MOST_DIVISORS_TRIED = 4096
Sides = tuple[int, ...]


class Sliding(Op):
    """A window that slides over a padded map. A subclass declares the options."""

    takes: ClassVar[tuple[type[Shape], ...]] = (Map,)

    def window(self) -> Sides:
        """The positions that one output spans, along each side."""
        raise NotImplementedError

    def moves(self) -> tuple[Sides, Padding]:
        """The stride and the padding."""
        raise NotImplementedError

    def zeros(self) -> Sides:
        """The padding along each side, both ends together."""
        window, (stride, padding) = self.window(), self.moves()
        if padding == "valid":
            return (0,) * len(window)
        if padding != "same":
            return tuple([2 * zeros for zeros in padding])
        if any((side - 1) % 2 for side in window) and not is_unit(stride):
            raise Fault(
                f"`same` padding is not defined for a {show(window)} kernel "
                f"with stride {show_folded(stride)}",
                "write `padding = valid`, or a number",
            )
        return tuple([side - 1 for side in window])

    def slide(self, shape: Shape, ceil: bool = False) -> list[int]:
        """The sides of the output, as PyTorch counts them."""
        sides, window = [], self.window()
        for size, reach, step, zeros in zip(
            shape.sides, window, self.moves()[0], self.zeros(), strict=True
        ):
            spare = zeros - reach
            if ceil:  # A last, partial window counts, unless it would start in the padding.
                spare = min(spare + step - 1, zeros // 2 - 1)
            sides.append((size + spare) // step + 1)
            if sides[-1] < 1:
                raise VanishedFault(
                    f"`{self.name}` leaves nothing of a {show(shape)} map: "
                    f"its window is {show(window)}",
                    "use a larger input, more padding or fewer strides",
                )
        return sides

    def step(self, *inputs: Shape) -> Stride:
        return self.moves()[0]

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        sides = zip(self.zeros(), self.window(), self.moves()[0], strict=True)
        return tuple([sliding(-(zeros // 2), window, step) for zeros, window, step in sides])

    def meaning(self) -> dict[str, Any]:
        if not isinstance(self.moves()[1], str):
            return self.values
        return self.values | {"padding": tuple([z / 2 if z % 2 else z // 2 for z in self.zeros()])}


def leave_groups_to_torch(layer: str, groups: int, **channels: int) -> None:
    """As `require_groups`, for a module that refuses any other sizes itself."""
    require_groups(
        layer, now(groups), "groups", **{side: now(count) for side, count in channels.items()}
    )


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
