"""The operations that stand for whatever archdsl does not know."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from archdsl.ir.code import Code, Constant, Data, call
from archdsl.ir.op import Op
from archdsl.ir.options import Count, Kind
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


_SIZE: Kind = get_args(Count)[1]


class Extern(Opaque):
    """A layer whose class the caller supplies. It goes by the name that the spec gives it.

    Without a `shape` it is the rule in a derivation, and gives the shape of its last input.
    """

    states_params: bool
    names: tuple[str, ...]

    def __init__(
        self,
        name: str,
        arguments: Mapping[str, Data],
        shape: Shape | None = None,
        params: int | None = None,
        macs: int | None = None,
    ) -> None:
        super().__init__(name, [shape] if shape else [], params or 0, macs)
        vars(self).update({self.key(each): value for each, value in arguments.items()})
        # With the types, because Python takes `true`, 1 and 1.0 for equal.
        spelled = repr([*arguments.values()])
        vars(self).update(name=name, names=(*arguments,), spelled=spelled if shape else "")
        vars(self).update(states_params=params is not None)

    @staticmethod
    def key(argument: str) -> str:
        """The option that holds an argument."""
        return f"given {argument}"

    def kind_of(self, option: str) -> Kind:
        """Only sizes are ever formulas."""
        return _SIZE

    @property
    def arguments(self) -> dict[str, Data]:
        return {name: vars(self)[self.key(name)] for name in self.names}

    @property
    def values(self) -> dict[str, Any]:
        def whole(value: Data) -> bool:
            return type(value) is not tuple or all(type(item) is int for item in value)

        return {"extern": True} | {n: v if whole(v) else str(v) for n, v in self.arguments.items()}

    def outputs(self, *inputs: Shape) -> tuple[Shape, ...]:
        return self.shapes or inputs[-1:]

    def carrier(self, *inputs: Shape) -> int:
        return 0 if self.shapes else len(inputs) - 1

    def caption(self) -> str:
        shown = [str(value).lower() for value in self.arguments.values()]
        return f"{self.title}({', '.join(shown)})" if shown else self.title

    def module(self, *inputs: Shape) -> Code:
        given = [Constant(name, value) for name, value in self.arguments.items()]
        return call(self.title, Constant("in_channels", inputs[0].channels), *given)
