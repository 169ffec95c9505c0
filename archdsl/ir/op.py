"""The base of all operations. An operation is written once, as one frozen class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code
from archdsl.ir.options import Kind
from archdsl.ir.shapes import UNIT_STRIDE, Shape, Stride

Category = Literal[
    "conv", "linear", "norm", "activation", "pool", "resize", "shape", "merge", "dropout", "capsule"
]
OPS: dict[str, type[Op]] = {}
"""Every operation that a spec can name."""


class Option(NamedTuple):
    """`default` is None if the option is required or `follows` another."""

    kind: Kind
    default: Any
    follows: str | None = None


class Follows(NamedTuple):
    """As a default: the value of an earlier option."""

    option: str


def same_as(option: str) -> Any:
    return Follows(option)


class OptionFault(Fault):
    """An option has a value of the wrong kind. The caller knows how to show the value."""

    def __init__(self, option: str, meaning: str) -> None:
        super().__init__(meaning)
        self.option = option


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _Frozen:
    """Annotated fields become validated, read-only options."""

    options: ClassVar[dict[str, Option]] = {}

    def __init_subclass__(cls) -> None:
        # Modules of operations leave annotations unquoted, so each Kind is here to be read.
        cls.options = dict(cls.options)
        for name, annotation in cls.__annotations__.items():
            for kind in getattr(annotation, "__metadata__", ()):
                default = getattr(cls, name, None)
                follows = default.option if isinstance(default, Follows) else None
                cls.options[name] = Option(kind, None if follows else default, follows)

    def __init__(self, **given: object) -> None:
        for name, (kind, default, follows) in self.options.items():
            value = kind.convert(given.get(name, vars(self)[follows] if follows else default))
            if value is None:
                raise OptionFault(name, kind.meaning)
            vars(self)[name] = value

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        return cls(**given)

    @property
    def values(self) -> dict[str, Any]:
        """Every option, in the order of the signature."""
        return dict(vars(self))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


class Op(_Frozen):
    """Options, shape rule, cost, caption and PyTorch text. The docstring is the user's manual.

    Methods take the shapes of the operation's inputs: first the running tensor, unless the
    operation merges `branches`, then one for each name in `operands`.
    """

    name: ClassVar[str]
    category: ClassVar[Category]
    operands: ClassVar[tuple[str, ...]] = ()
    """Arguments that are chains or labels, and become further inputs."""
    branches: ClassVar[tuple[int, int | None] | None] = None
    """For a merge, the least and the most chains that it takes."""
    hidden: ClassVar[bool] = False
    """Made by a statement, and not named in a spec."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls) and not cls.hidden:
            OPS[cls.name] = cls

    def infer(self, *inputs: Shape) -> Shape:
        """The output's shape. Raises a Fault if the inputs do not suit."""
        return inputs[0]

    def params(self, *inputs: Shape) -> int:
        return 0

    def macs(self, *inputs: Shape) -> int:
        """Multiply-adds for one sample, in convolutions, linear layers and capsule votes."""
        return 0

    def step(self, *inputs: Shape) -> Stride:
        """The stride that this operation adds."""
        return UNIT_STRIDE

    def window(self, *inputs: Shape) -> tuple[int, int] | None:
        """The rows and columns that one output reads, or None if it reads the whole map."""
        return (1, 1)

    def carrier(self, *inputs: Shape) -> int:
        """Which input's stride the output continues."""
        return 0

    def is_identity(self, *inputs: Shape) -> bool:
        """Whether it changes nothing, and so is left out of the graph."""
        return False

    def caption(self) -> str:
        """A few words for a figure or a table."""
        return self.name.replace("_", " ")

    def module(self, *inputs: Shape) -> Code | None:
        """The expression that builds this layer as an nn.Module."""
        return None

    def function(self, *inputs: Shape) -> Code | None:
        """The expression that computes it without a module. Every operation has one or both."""
        return None

    @classmethod
    def signature(cls) -> str:
        """As the manual shows it: `conv(width, kernel, stride = 1, …)`."""
        parts = [*cls.operands]
        if cls.branches:
            parts += ["a", "b"] if cls.branches[1] else ["a", "b", "…"]
        for name, (_, default, follows) in cls.options.items():
            shown = follows or _spelled(default)
            parts.append(name if default is None and not follows else f"{name} = {shown}")
        return f"{cls.name}({', '.join(parts)})" if parts else cls.name


def _spelled(default: object) -> str:
    if isinstance(default, tuple):
        return str(default[0])
    return f"{default:g}" if isinstance(default, float) else str(default).lower()
