"""Activations and dropout: operations that keep the shape and act value by value."""

from typing import ClassVar, Self

from archdsl.ir.code import Code, Constant, Text, X, call, option
from archdsl.ir.op import Op, Saves, TorchArguments, WeightShapes
from archdsl.ir.options import Flag, Rate, Real
from archdsl.ir.shapes import Map, Shape, Tokens, require_kind


class _Activation(Op):
    category = "activation"
    torch_class: ClassVar[str]

    def _arguments(self, shape: Shape) -> tuple[Code, ...]:
        return ()

    def caption(self) -> str:
        return self.torch_class

    def module(self, *inputs: Shape) -> Code:
        return call(f"nn.{self.torch_class}", *self._arguments(inputs[0]))


class Relu(_Activation):
    """max(0, x)."""

    name, torch_class = "relu", "ReLU"
    torch_calls = "relu"
    torch_parameters = "input inplace"
    keeps = "output"


class Relu6(_Activation):
    """min(max(0, x), 6)."""

    name, torch_class = "relu6", "ReLU6"
    torch_calls = "relu6 hardtanh"
    torch_parameters = "input min_val max_val inplace"

    @classmethod
    def from_torch(cls, given: TorchArguments) -> Self | None:
        bounds = given.get("min_val"), given.get("max_val")
        return cls() if given["function"] == "relu6" or bounds == (0, 6) else None


class LeakyRelu(_Activation):
    """x above zero, `slope`·x below."""

    name, torch_class = "leaky_relu", "LeakyReLU"

    slope: Real = 0.01

    def _arguments(self, shape: Shape) -> tuple[Code, ...]:
        return (Constant("slope", self.slope),)


class Prelu(Op):
    """A leaky ReLU with a trainable slope for each channel, or one for all if `shared`."""

    name = "prelu"
    category = "activation"

    shared: Flag = False

    def weights(self, *inputs: Shape) -> WeightShapes:
        return {"weight": (1 if self.shared else inputs[0].channels,)}

    def caption(self) -> str:
        return "PReLU"

    def module(self, *inputs: Shape) -> Code:
        if self.shared:
            return call("nn.PReLU")
        kind = "TokenPReLU" if isinstance(inputs[0], Tokens) else "nn.PReLU"
        return call(kind, Constant("in_channels", inputs[0].channels))


class Elu(_Activation):
    """x above zero, exp(x) − 1 below."""

    name, torch_class = "elu", "ELU"


class Selu(_Activation):
    """The scaled ELU of self-normalising networks."""

    name, torch_class = "selu", "SELU"


class Gelu(_Activation):
    """x·Φ(x), with the exact normal distribution, or with tanh in its place if `approximate`."""

    name, torch_class = "gelu", "GELU"

    approximate: Flag = False

    def _arguments(self, shape: Shape) -> tuple[Code, ...]:
        return (option("approximate", "tanh" if self.approximate else None),)


class Silu(_Activation):
    """x·sigmoid(x), also called swish."""

    name, torch_class = "silu", "SiLU"


class Mish(_Activation):
    """x·tanh(softplus(x))."""

    name, torch_class = "mish", "Mish"


class Softplus(_Activation):
    """log(1 + exp(x))."""

    name, torch_class = "softplus", "Softplus"


class Hardswish(_Activation):
    """x·relu6(x + 3)/6."""

    name, torch_class = "hardswish", "Hardswish"


class Hardsigmoid(_Activation):
    """relu6(x + 3)/6."""

    name, torch_class = "hardsigmoid", "Hardsigmoid"


class Tanh(_Activation):
    """The hyperbolic tangent."""

    name, torch_class = "tanh", "Tanh"
    keeps = "output"


class Sigmoid(_Activation):
    """1/(1 + exp(−x))."""

    name, torch_class = "sigmoid", "Sigmoid"
    keeps = "output"


class Softmax(_Activation):
    """Softmax over the channels. PyTorch's cross-entropy wants the values before it."""

    name, torch_class = "softmax", "Softmax"
    keeps = "output"

    def _arguments(self, shape: Shape) -> tuple[Code, ...]:
        return (option("dim", shape.channel_dim),)


class LogSoftmax(Softmax):
    """The logarithm of the softmax over the channels."""

    name, torch_class = "log_softmax", "LogSoftmax"


class Times(Op):
    """Multiplies by a fixed number."""

    name = "times"
    category = "arithmetic"
    keeps = "nothing"

    factor: Real

    def caption(self) -> str:
        return f"× {self.factor:g}"

    def function(self, *inputs: Shape) -> Code:
        return Text("{} * {}", (X, Constant("factor", self.factor)), loose=True)


class _Drop(Op):
    category = "dropout"

    p: Rate

    def saves(self, *inputs: Shape) -> Saves:
        return "nothing" if self.p else "view"

    def is_idle(self) -> bool:
        return not self.p


class Dropout(_Drop):
    """In training, zeroes each value with probability `p` and scales the rest up.

    With `channels`, it zeroes whole channels of a map.
    """

    name = "dropout"

    channels: Flag = False

    def infer(self, *inputs: Shape) -> Shape:
        if self.channels:
            require_kind(inputs[0], "dropout(channels = true)", Map)
        return inputs[0]

    def scratch(self, *inputs: Shape) -> int:
        return inputs[0].channels if self.channels else inputs[0].size

    def caption(self) -> str:
        return f"dropout {self.p:.3g}"

    def module(self, *inputs: Shape) -> Code:
        kind = f"nn.Dropout{len(inputs[0].sides)}d" if self.channels else "nn.Dropout"
        return call(kind, Constant("dropout", self.p))


class Noise(Op):
    """Standard normal noise of its input's shape, drawn afresh in training and in evaluation.

    A variational autoencoder samples with `mean + deviation * (deviation -> noise)`.
    """

    name = "noise"
    category = "arithmetic"
    keeps = "constant"

    def function(self, *inputs: Shape) -> Code:
        return call("torch.randn_like", X)


class DropPath(_Drop):
    """Stochastic depth: in training, zeroes a whole branch with probability `p`.

    As in torchvision and timm, it draws for each sample and scales the survivors up. With
    `per_sample = false` one draw serves the batch, and with `rescale = false` evaluation scales
    down instead; together they are the original paper's rule. A dropped branch still runs, so
    its batch norms still update their statistics.
    """

    name = "drop_path"
    checks_rates = True

    per_sample: Flag = True
    rescale: Flag = True

    def caption(self) -> str:
        return f"drop path {self.p:.3g}"

    def module(self, *inputs: Shape) -> Code:
        return call(
            "DropPath",
            Constant("drop", self.p),
            option("per_sample", self.per_sample, True),
            option("rescale", self.rescale, True),
        )
