"""Capsule layers. Capsules have the shape count × size, and a 1-D map is read as such."""

from archdsl.diagnostics import Fault
from archdsl.ir.code import Code, Constant, Operand, Text, X, call, option
from archdsl.ir.op import Op, WeightShapes
from archdsl.ir.ops.windows import require_groups
from archdsl.ir.options import Count, Positive
from archdsl.ir.shapes import Capsules, Map, Shape, Vector, require_kind, show


class ToCapsules(Op):
    """Cuts a map into capsules, each of `size` neighbouring channels at one position."""

    name = "capsules"
    category = "capsule"
    takes = (Map,)
    keeps = "nothing"

    size: Count

    def infer(self, *inputs: Shape) -> Shape:
        require_groups(self.name, self.size, "size", input=inputs[0].channels)
        return Capsules((inputs[0].size // self.size, self.size))

    def caption(self) -> str:
        return f"capsules of {self.size}"

    def function(self, *inputs: Shape) -> Code:
        return call("to_capsules", X, Constant("size", self.size))


class _OnCapsules(Op):
    category = "capsule"

    def infer(self, *inputs: Shape) -> Shape:
        """A map with one side is read as count × size."""
        if len(inputs[0].sides) != 1:
            require_kind(inputs[0], self.name, Capsules)
        return inputs[0]


class Squash(_OnCapsules):
    """Keeps each capsule's direction, and takes its length r to r²/(1 + r²)."""

    name = "squash"

    def scratch(self, *inputs: Shape) -> int:
        return 3 * inputs[0].channels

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
        return Capsules((self.count, self.size))

    def weights(self, *inputs: Shape) -> WeightShapes:
        count, size = inputs[0]
        return {"weight": (self.count, count, self.size, size)}

    def macs(self, *inputs: Shape) -> int:
        return self.params(*inputs)

    def scratch(self, *inputs: Shape) -> int:
        pairs, values = inputs[0].channels * self.count, self.count * self.size
        votes = pairs * self.size if self.iterations > 1 else 0
        return votes + self.iterations * (pairs + 2 * values + 3 * self.count) - values

    def caption(self) -> str:
        return f"routing, {self.count}×{self.size}, {self.iterations} iterations"

    def module(self, *inputs: Shape) -> Code:
        return call(
            "Routing",
            Constant("in_channels", inputs[0].channels),
            Constant("in_size", inputs[0].positions[0]),
            Constant("out_channels", self.count),
            Constant("size", self.size),
            option("iterations", self.iterations, 3),
            option("std", self.init, 0.01),
        )


class CapsuleLengths(_OnCapsules):
    """Each capsule's length, as a vector. These are class scores from 0 to 1, not logits."""

    name = "capsule_lengths"
    keeps = "both"

    def infer(self, *inputs: Shape) -> Shape:
        return Vector((super().infer(*inputs).channels,))

    def function(self, *inputs: Shape) -> Code:
        return call("torch.linalg.vector_norm", X, option("dim", -1))


class CapsuleMask(_OnCapsules):
    """Zeroes all capsules but the one that the one-hot vector `keep` names.

    If `keep` is an input of the network, the caller may pass class indices instead.
    """

    name = "capsule_mask"
    operands = ("keep",)
    keeps = "factors"

    def infer(self, *inputs: Shape) -> Shape:
        count = super().infer(*inputs).channels
        if inputs[1] != Vector((count,)):
            raise Fault(
                f"`keep` is {show(inputs[1])}, but there are {count} capsules to choose from"
            )
        return inputs[0]

    def function(self, *inputs: Shape) -> Code:
        return call("mask_capsules", X, Operand(1))


class OneHotMax(Op):
    """1 at the largest value of a vector, and 0 elsewhere."""

    name = "one_hot_max"
    category = "capsule"
    takes = (Vector,)
    keeps = "constant"

    def function(self, *inputs: Shape) -> Code:
        return call("one_hot", Text("{}.argmax(1)", (X,)), X)
