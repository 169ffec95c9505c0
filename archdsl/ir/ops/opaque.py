"""The operation that stands for whatever archdsl does not know."""

from collections.abc import Sequence

from archdsl.ir.op import Op
from archdsl.ir.reach import Reads
from archdsl.ir.shapes import Shape


class Opaque(Op):
    """A layer of which only the output shapes and the counts that are stated are known.

    Its receptive field, depth and memory are unknown, and so are its MACs unless they are given.
    """

    hidden = True
    name = "opaque"
    category = "opaque"
    takes = (Shape,)
    keeps = "unknown"

    title: str
    shapes: tuple[Shape, ...]
    parameters: int
    multiply_adds: int | None

    def __init__(
        self, title: str, shapes: Sequence[Shape], params: int = 0, macs: int | None = None
    ) -> None:
        vars(self).update(title=title, shapes=tuple(shapes), parameters=params, multiply_adds=macs)

    def outputs(self, *inputs: Shape) -> tuple[Shape, ...]:
        return self.shapes

    def params(self, *inputs: Shape) -> int:
        return self.parameters

    def macs(self, *inputs: Shape) -> int | None:
        return self.multiply_adds

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return "unknown"

    def caption(self) -> str:
        return self.title
