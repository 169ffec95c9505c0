"""The base of all operations. An operation is written once, as one frozen class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, dataclass_transform

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code
from archdsl.ir.options import Kind
from archdsl.ir.reach import Reads
from archdsl.ir.shapes import Capsules, Map, Shape, Stride, Tokens, Vector, require_kind, show

Category = Literal[
    "conv",
    "linear",
    "norm",
    "activation",
    "pool",
    "resize",
    "shape",
    "merge",
    "arithmetic",
    "dropout",
    "capsule",
    "attention",
    "embedding",
    "opaque",
]
Saves: TypeAlias = Literal[
    "input", "tracked_input", "output", "both", "factors", "nothing", "view", "constant", "unknown"
]
"""What torch keeps of an operation for the backward pass.

Each of two `factors` is kept for the other's gradient. A `view` shares its input's memory, and
no gradient flows through a `constant`. A `tracked_input` is kept only if it needs a gradient.
"""
WeightShapes: TypeAlias = dict[str, tuple[int, ...]]
TorchArguments: TypeAlias = Mapping[str, Any]
"""By name and without those that are None, with the name of the `function` too. A tensor has a
`shape`, which starts with the batch."""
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

    __slots__ = ("__dict__", "_hash")
    _hash: ClassVar[int]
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
        values = vars(self)
        for name, (kind, default, follows) in self.options.items():
            value = (
                kind.convert(given[name]) if name in given else values.get(follows or "", default)
            )
            if value is None:
                raise OptionFault(name, kind.meaning)
            values[name] = value

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        return cls(**given)

    def with_values(self, values: Mapping[str, object]) -> Self:
        """A copy with these options, which are taken as they are."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **values)
        return copy

    @property
    def values(self) -> dict[str, Any]:
        """Every option, in the order of the signature."""
        return dict(vars(self))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        try:
            return self._hash
        except AttributeError:
            object.__setattr__(self, "_hash", hash((type(self), *vars(self).values())))
            return self._hash

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


class Op(_Frozen):
    """All that is known of one kind of layer. The docstring is the user's manual.

    Methods take the shapes of the operation's inputs: first the running tensor, unless the
    operation merges `branches`, then one for each name in `operands`. In a graph, an option
    that is given for each side has one entry for each side of the first input.
    """

    name: ClassVar[str]
    category: ClassVar[Category]
    takes: ClassVar[tuple[type[Shape], ...]] = (Map, Vector, Capsules, Tokens)
    """The kinds of tensor that its inputs may be."""
    operands: ClassVar[tuple[str, ...]] = ()
    """Arguments that are chains or labels, and become further inputs."""
    optional_operand: ClassVar[str] = ""
    """One more, after the options in its signature. It is the last input, unless it is `none`."""
    size_ports: ClassVar[tuple[int, ...]] = ()
    """The inputs of which it reads only the size."""
    point_ports: ClassVar[tuple[int, ...]] = ()
    """The inputs of which it reads one position for each of its own, whatever `reads` says."""
    branches: ClassVar[tuple[int, int | None] | None] = None
    """For a merge, the least and the most chains that it takes."""
    commutes: ClassVar[bool] = False
    """Whether the order of its inputs makes no difference."""
    sign: ClassVar[str] = ""
    """What a figure writes in a circle, in place of a box with its caption."""
    keeps: ClassVar[Saves] = "input"
    torch_calls: ClassVar[str] = ""
    """The names of the torch functions that may be this operation, with spaces between."""
    torch_parameters: ClassVar[str] = ""
    """Likewise, the names of their parameters in order."""
    checks_rates: ClassVar[bool] = False
    """Whether its module refuses the same rates as its options do."""
    open_arguments: ClassVar[bool] = False
    """Whether it takes keywords of the user's choice."""
    is_free: ClassVar[bool] = False
    """Whether it gives the same values whatever its input is."""
    hidden: ClassVar[bool] = False
    """Made by a statement, and not named in a spec."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls) and not cls.hidden:
            OPS[cls.name] = cls

    def kind_of(self, option: str) -> Kind:
        return self.options[option].kind

    def fitted(self, *inputs: Shape) -> Self:
        """The operation with its options spread over the sides. Refuses other kinds of input."""
        for shape in inputs:
            require_kind(shape, self.name, *self.takes)
        count, spread = len(inputs[0].sides), {}
        for name, option in self.options.items():
            if (
                option.kind.per_side
                and type(value := vars(self)[name]) is tuple
                and len(value) != count
            ):
                if len(value) > 1:
                    raise Fault(
                        f"`{name}` of `{self.name}` has {len(value)} numbers, but its "
                        f"{show(inputs[0])} map has {count} side{'s' * (count > 1)}",
                        "give one number, or one for each side",
                    )
                spread[name] = value * count
        return self.with_values(spread) if spread else self

    def infer(self, *inputs: Shape) -> Shape:
        """The output's shape. Raises a Fault if the inputs do not suit."""
        return inputs[0]

    def outputs(self, *inputs: Shape) -> tuple[Shape, ...]:
        """An operation with several outputs overrides this in place of `infer`."""
        return (self.infer(*inputs),)

    def is_identity(self, *inputs: Shape) -> bool:
        """Whether it changes nothing, and so is left out of the graph."""
        return False

    def is_idle(self) -> bool:
        """Whether it stays in the graph, but changes nothing with these options."""
        return False

    def weights(self, *inputs: Shape) -> WeightShapes:
        """The trainable tensors, under their names in its module."""
        return {}

    def params(self, *inputs: Shape) -> int:
        return sum(map(prod, self.weights(*inputs).values()))

    def macs(self, *inputs: Shape) -> int | None:
        """Multiply-adds for one sample in convolutions, linear layers and votes, if known."""
        return 0

    def step(self, *inputs: Shape) -> Stride:
        """The stride that this operation adds along each side, if it adds any."""
        return ()

    def carrier(self, *inputs: Shape) -> int:
        """Which input's stride the output continues."""
        return 0

    def is_gate(self, port: int, inputs: Sequence[Shape]) -> bool:
        """Whether this input only weights another, and so adds nothing to a network's depth."""
        return False

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        """The positions of a map that one position of the output depends on."""
        return "point"

    def saves(self, *inputs: Shape) -> Saves:
        return self.keeps

    def scratch(self, *inputs: Shape) -> int:
        """The float32 values that backward needs for one sample, besides what it `saves`."""
        return 0

    def meaning(self) -> dict[str, Any]:
        """Its options, with one value for all spellings that build the same layer."""
        return self.values

    def warning(self, shape: Shape) -> tuple[str, str] | None:
        """A message and a hint, if its use on this first input is almost surely a mistake.

        It is not shown where that input is a map that was pooled to one position.
        """
        return None

    def is_depthwise(self, *inputs: Shape) -> bool:
        """Whether it filters each channel by itself."""
        return False

    def caption(self) -> str:
        """A few words for a figure or a table."""
        return self.name.replace("_", " ")

    def module(self, *inputs: Shape) -> Code | None:
        """The expression that builds this layer as an nn.Module."""
        return None

    def function(self, *inputs: Shape) -> Code | None:
        """The expression that computes it without a module."""
        return None

    @classmethod
    def from_torch(cls, given: TorchArguments) -> Self | None:
        """The operation that one of its `torch_calls` is with these arguments, if it is one."""
        return cls()

    @classmethod
    def signature(cls) -> str:
        """As the manual shows it: `conv(width, kernel, stride = 1, …)`."""
        parts = [*cls.operands]
        if cls.branches:
            parts += ["a", "b"] if cls.branches[1] else ["a", "b", "…"]
        for name, (_, default, follows) in cls.options.items():
            shown = follows or _spelled(default)
            parts.append(name if default is None and not follows else f"{name} = {shown}")
        parts += [f"{cls.optional_operand} = none"] * bool(cls.optional_operand)
        return f"{cls.name}({', '.join(parts)})" if parts else cls.name


def _spelled(default: object) -> str:
    if isinstance(default, tuple):
        return str(default[0])
    return f"{default:g}" if isinstance(default, float) else str(default).lower()
