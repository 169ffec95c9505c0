"""Capsule layers. Capsules have the shape count × size."""

from math import prod

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Operand, Text, Value, X, call, option
from archdsl.ir.op import Op
from archdsl.ir.ops.windows import require_groups
from archdsl.ir.options import Count, Positive
from archdsl.ir.shapes import Shape, require_rank, show


class Capsules(Op):
    """Cuts a map into capsules, each of `size` neighbouring channels at one position."""

    name = "capsules"
    category = "capsule"

    size: Count

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 3, self.name)
        require_groups(self.name, self.size, "size", input=inputs[0][0])
        return (prod(inputs[0]) // self.size, self.size)

    def caption(self) -> str:
        return f"capsules of {self.size}"

    def function(self, *inputs: Shape) -> Code:
        return call("to_capsules", X, Value("size", self.size))


class _OnCapsules(Op):
    category = "capsule"

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 2, self.name)
        return inputs[0]


class Squash(_OnCapsules):
    """Keeps each capsule's direction, and takes its length r to r²/(1 + r²)."""

    name = "squash"

    def function(self, *inputs: Shape) -> Code:
        return call("squash", X)


class Routing(_OnCapsules):
    """`count` squashed capsules of `size` values, by dynamic routing.

    Every input capsule votes for every output through a matrix of its own, which starts as a
    normal with deviation `init`. MACs count the votes, not the routing iterations.
    """

    name = "routing"

    count: Count
    size: Count
    iterations: Count = 3
    init: Positive = 0.01

    def infer(self, *inputs: Shape) -> Shape:
        super().infer(*inputs)
        return (self.count, self.size)

    def params(self, *inputs: Shape) -> int:
        return prod(inputs[0]) * self.count * self.size

    def macs(self, *inputs: Shape) -> int:
        return self.params(*inputs)

    def window(self, *inputs: Shape) -> None:
        return None

    def caption(self) -> str:
        return f"routing, {self.count}×{self.size}, {self.iterations} iterations"

    def module(self, *inputs: Shape) -> Code:
        return call(
            "Routing",
            Value("in_channels", inputs[0][0]),
            Value("in_size", inputs[0][1]),
            Value("out_channels", self.count),
            Value("size", self.size),
            option("iterations", self.iterations, 3),
            option("std", self.init, 0.01),
        )


class CapsuleLengths(_OnCapsules):
    """Each capsule's length, as a vector. These are class scores from 0 to 1, not logits."""

    name = "capsule_lengths"

    def infer(self, *inputs: Shape) -> Shape:
        return super().infer(*inputs)[:1]

    def function(self, *inputs: Shape) -> Code:
        return call("torch.linalg.vector_norm", X, option("dim", -1))


class CapsuleMask(_OnCapsules):
    """Zeroes all capsules but the one that the one-hot vector `keep` names.

    If `keep` is an input of the network, the caller may pass class indices instead.
    """

    name = "capsule_mask"
    operands = ("keep",)

    def infer(self, *inputs: Shape) -> Shape:
        if inputs[1] != super().infer(*inputs)[:1]:
            raise Fault(
                f"`keep` is {show(inputs[1])}, but there are {inputs[0][0]} capsules to choose from"
            )
        return inputs[0]

    def function(self, *inputs: Shape) -> Code:
        return call("mask_capsules", X, Operand(1))


class OneHotMax(Op):
    """1 at the largest value of a vector, and 0 elsewhere."""

    name = "one_hot_max"
    category = "capsule"

    def infer(self, *inputs: Shape) -> Shape:
        require_rank(inputs[0], 1, self.name)
        return inputs[0]

    def function(self, *inputs: Shape) -> Code:
        return call("one_hot", Text("{}.argmax(1)", (X,)), X)
