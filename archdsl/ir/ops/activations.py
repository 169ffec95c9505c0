"""Activations and dropout: operations that keep the shape and act value by value."""

from typing import ClassVar

from archdsl.ir.code import Code, Text, Value, X, call, option
from archdsl.ir.op import Op
from archdsl.ir.options import Flag, Rate, Real
from archdsl.ir.shapes import Shape, require_rank


class _Activation(Op):
    category = "activation"
    torch_class: ClassVar[str]
    torch_function: ClassVar[str]

    def _arguments(self) -> tuple[Code, ...]:
        return ()

    def caption(self) -> str:
        return self.torch_class

    def module(self, *inputs: Shape) -> Code:
        return call(f"nn.{self.torch_class}", *self._arguments())

    def function(self, *inputs: Shape) -> Code:
        return call(self.torch_function, X, *self._arguments())


class Relu(_Activation):
    """max(0, x)."""

    name, torch_class, torch_function = "relu", "ReLU", "F.relu"


class Relu6(_Activation):
    """min(max(0, x), 6)."""

    name, torch_class, torch_function = "relu6", "ReLU6", "F.relu6"


class LeakyRelu(_Activation):
    """x above zero, `slope`·x below."""

    name, torch_class, torch_function = "leaky_relu", "LeakyReLU", "F.leaky_relu"

    slope: Real = 0.01

    def _arguments(self) -> tuple[Code, ...]:
        return (Value("slope", self.slope),)


class Prelu(Op):
    """A leaky ReLU with a trainable slope for each channel, or one for all if `shared`."""

    name = "prelu"
    category = "activation"

    shared: Flag = False

    def params(self, *inputs: Shape) -> int:
        return 1 if self.shared else inputs[0][0]

    def caption(self) -> str:
        return "PReLU"

    def module(self, *inputs: Shape) -> Code:
        return call("nn.PReLU", *([] if self.shared else [Value("in_channels", inputs[0][0])]))


class Elu(_Activation):
    """x above zero, exp(x) − 1 below."""

    name, torch_class, torch_function = "elu", "ELU", "F.elu"


class Selu(_Activation):
    """The scaled ELU of self-normalising networks."""

    name, torch_class, torch_function = "selu", "SELU", "F.selu"


class Gelu(_Activation):
    """x·Φ(x), with the exact normal distribution."""

    name, torch_class, torch_function = "gelu", "GELU", "F.gelu"


class Silu(_Activation):
    """x·sigmoid(x), also called swish."""

    name, torch_class, torch_function = "silu", "SiLU", "F.silu"


class Mish(_Activation):
    """x·tanh(softplus(x))."""

    name, torch_class, torch_function = "mish", "Mish", "F.mish"


class Softplus(_Activation):
    """log(1 + exp(x))."""

    name, torch_class, torch_function = "softplus", "Softplus", "F.softplus"


class Hardswish(_Activation):
    """x·relu6(x + 3)/6."""

    name, torch_class, torch_function = "hardswish", "Hardswish", "F.hardswish"


class Hardsigmoid(_Activation):
    """relu6(x + 3)/6."""

    name, torch_class, torch_function = "hardsigmoid", "Hardsigmoid", "F.hardsigmoid"


class Tanh(_Activation):
    """The hyperbolic tangent."""

    name, torch_class, torch_function = "tanh", "Tanh", "torch.tanh"


class Sigmoid(_Activation):
    """1/(1 + exp(−x))."""

    name, torch_class, torch_function = "sigmoid", "Sigmoid", "torch.sigmoid"


class Softmax(_Activation):
    """Softmax over the channels. PyTorch's cross-entropy wants the values before it."""

    name, torch_class, torch_function = "softmax", "Softmax", "F.softmax"

    def _arguments(self) -> tuple[Code, ...]:
        return (option("dim", 1),)


class LogSoftmax(Softmax):
    """The logarithm of the softmax over the channels."""

    name, torch_class, torch_function = "log_softmax", "LogSoftmax", "F.log_softmax"


class Times(Op):
    """Multiplies by a fixed number."""

    name = "times"
    category = "shape"

    factor: Real

    def caption(self) -> str:
        return f"× {self.factor:g}"

    def function(self, *inputs: Shape) -> Code:
        return Text("{} * {}", (X, Value("factor", self.factor)), loose=True)


class Dropout(Op):
    """In training, zeroes each value with probability `p` and scales the rest up.

    With `channels`, it zeroes whole channels of a map.
    """

    name = "dropout"
    category = "dropout"

    p: Rate
    channels: Flag = False

    def infer(self, *inputs: Shape) -> Shape:
        if self.channels:
            require_rank(inputs[0], 3, "dropout(channels = true)")
        return inputs[0]

    def caption(self) -> str:
        return f"dropout {self.p:.3g}"

    def module(self, *inputs: Shape) -> Code:
        return call("nn.Dropout2d" if self.channels else "nn.Dropout", Value("dropout", self.p))


class DropPath(Op):
    """Stochastic depth: in training, zeroes a whole branch with probability `p`.

    As in torchvision and timm, it draws for each sample and scales the survivors up. With
    `per_sample = false` one draw serves the batch, and with `rescale = false` evaluation scales
    down instead; together they are the original paper's rule. A dropped branch still runs, so
    its batch norms still update their statistics.
    """

    name = "drop_path"
    category = "dropout"

    p: Rate
    per_sample: Flag = True
    rescale: Flag = True

    def caption(self) -> str:
        return f"drop path {self.p:.3g}"

    def module(self, *inputs: Shape) -> Code:
        return call(
            "DropPath",
            Value("drop", self.p),
            option("per_sample", self.per_sample, True),
            option("rescale", self.rescale, True),
        )
