"""The arithmetic of sliding windows and groups that several operations share."""

from collections.abc import Sequence
from math import gcd, prod
from typing import Any, ClassVar

from archdsl.diagnostics import Fault, listed
from archdsl.ir.op import Op
from archdsl.ir.options import Padding
from archdsl.ir.reach import Reads, sliding
from archdsl.ir.shapes import Map, Shape, Stride, VanishedFault, show
from archdsl.ir.sizes import now, surely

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
        """The padding along each side, both ends together. For `same_tf`, the most it may be."""
        window, padding = self.window(), self.moves()[1]
        if not isinstance(padding, str):
            return tuple([2 * zeros for zeros in padding])
        return tuple([0 if padding == "valid" else side - 1 for side in window])

    def follows_size(self) -> bool:
        """Whether the padding depends on the size of the map. At stride 1 it never does."""
        stride, padding = self.moves()
        return padding == "same_tf" and not all(surely(step == 1) for step in stride)

    def is_uneven(self) -> bool:
        """Whether it may pad the end of a side more than its start."""
        return self.follows_size() or any(zeros % 2 for zeros in self.zeros())

    def zeros_on(self, shape: Shape) -> Sides:
        """The padding that this very map gets."""
        if not self.follows_size():
            return self.zeros()
        sides = zip(shape.sides, self.zeros(), self.moves()[0], strict=True)
        return tuple(
            [max(now(zeros) - (now(size) - 1) % now(step), 0) for size, zeros, step in sides]
        )

    def padded_size(self, shape: Shape) -> int:
        return shape.channels * prod(map(sum, zip(shape.sides, self.zeros_on(shape), strict=True)))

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
        sides = zip(self.zeros_on(inputs[0]), self.window(), self.moves()[0], strict=True)
        return tuple([sliding(-(zeros // 2), window, step) for zeros, window, step in sides])

    def meaning(self) -> dict[str, Any]:
        if not isinstance(self.moves()[1], str) or self.follows_size():
            return self.values
        return self.values | {"padding": tuple([z / 2 if z % 2 else z // 2 for z in self.zeros()])}


def require_margins(layer: str, mode: str, shape: Shape, margins: Sequence[int]) -> None:
    """A map is mirrored or wrapped around at most once."""
    if mode not in ("reflect", "circular"):
        return
    for side, margin in zip(shape.sides, margins, strict=True):
        if now(side) < (least := now(margin) + (mode == "reflect")):
            raise VanishedFault(
                f"`{layer}` cannot pad a {show(shape)} map by {margin} with `{mode}`, "
                f"which needs a side of at least {least}",
                "use a larger input, less padding or `replicate`",
            )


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
