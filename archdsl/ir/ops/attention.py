"""Scaled dot-product attention, and the ways to tell it where tokens lie."""

from collections.abc import Sequence
from math import isqrt, prod

from archdsl.diagnostics import Fault, listed
from archdsl.ir.code import Code, Constant, X, call, option
from archdsl.ir.op import Op, Saves, WeightShapes, same_as
from archdsl.ir.ops.embeddings import table
from archdsl.ir.ops.token_windows import spread
from archdsl.ir.ops.tokens import require_sequence
from archdsl.ir.options import Count, Deviation, Flag, Margin, Positive, Rate
from archdsl.ir.reach import Reads, in_windows
from archdsl.ir.shapes import Map, Shape, Tokens, Vector, Windows, require_kind, show
from archdsl.ir.sizes import now, surely

_LONGEST_SEARCH = 4096


def _nearest_divisors(number: int, wanted: int) -> list[int]:
    """The closest below and above."""
    small = [d for d in range(1, min(isqrt(number), _LONGEST_SEARCH) + 1) if number % d == 0]
    divisors = sorted({*small, *[number // d for d in small]})
    return [d for d in divisors if d < wanted][-1:] + [d for d in divisors if d > wanted][:1]


def _require_heads(channels: int, heads: int) -> None:
    if channels % heads:
        counts, below = _nearest_divisors(channels, heads), channels // heads
        widths = [size * heads for size in (below, below + 1) if size]
        raise Fault(
            f"attention cannot split its {channels} channels into {heads} heads",
            f"use {listed(counts, 'or')} heads, or {listed(widths, 'or')} channels",
        )


def _seen(shape: Shape) -> tuple[int, ...]:
    """The positions that attend to each other."""
    return shape.window if isinstance(shape, Windows) else shape.positions


def _counts(shape: Shape) -> tuple[int, ...]:
    return shape.counts if isinstance(shape, Windows) else ()


class Attend(Op):
    """softmax(q·kᵀ/√size + `score_bias`)·v in each head, with the running tokens as the queries.

    The channels are cut into `heads`, and those of `key` and `value` into `key_heads`. With
    `causal`, query i sees keys 0 to i. `score_bias` is a map of heads × queries × keys, where
    heads or queries may be 1, or a vector over the keys. In windows, `shift` keeps apart the
    tokens that such a shift brought together. MACs count both products in full.
    """

    name = "attend"
    category = "attention"
    takes = (Tokens, Map, Vector)
    operands = ("key", "value")
    optional_operand = "score_bias"
    point_ports = (0, 3)
    checks_rates = True

    heads: Count
    key_heads: Count = same_as("heads")
    causal: Flag = False
    dropout: Rate = 0.0
    shift: Margin = (0,)

    def fitted(self, *inputs: Shape) -> "Attend":
        for shape in inputs[:3]:
            require_kind(shape, self.name, Tokens)
        if isinstance(inputs[0], Windows):
            return spread(self, inputs[0].window)
        if any(self.shift):
            raise Fault(
                f"`shift` is for attention in windows, but this is on {show(inputs[0])} tokens",
                "`window_attention(heads, size, shift)` makes the windows",
            )
        return self

    def infer(self, *inputs: Shape) -> Shape:
        query, key, value, *bias = inputs
        self._check_heads(query.channels, key.channels, value.channels)
        if type(key) is not type(value) or key.positions != value.positions:
            raise Fault(
                f"`attend` gets keys of {show(key)} and values of {show(value)}",
                "each key needs one value, so make both from the same tokens",
            )
        if _counts(query) != _counts(key):
            raise Fault(
                f"`attend` gets queries in {query.noun} of {show(query)}, "
                f"and keys in {key.noun} of {show(key)}",
                "queries and keys must lie in the same windows, or in none",
            )
        if any(map(now, self.shift)) and _seen(query) != _seen(key):
            raise Fault("with a `shift`, the windows of queries and keys must be of one size")
        for shape in bias:
            self._check_bias(shape, prod(map(now, _seen(query))), prod(map(now, _seen(key))))
        if surely(value.channels == key.channels):
            return query
        return query.with_channels(value.channels // self.key_heads * self.heads)

    def _check_heads(self, queries: int, keys: int, values: int) -> None:
        _require_heads(queries, self.heads)
        if not surely(self.heads == self.key_heads) and self.heads % self.key_heads:
            counts = _nearest_divisors(self.heads, self.key_heads)
            raise Fault(
                f"{self.heads} heads cannot share {self.key_heads} key heads equally",
                f"use `key_heads` of {listed(counts, 'or')}",
            )
        size, key_heads = now(queries) // now(self.heads), now(self.key_heads)
        if now(keys) != size * key_heads:
            fits = keys % size == 0 and self.heads % (keys // size) == 0
            raise Fault(
                f"the keys have {keys} channels, but {key_heads} heads of {size} need "
                f"{size * key_heads}",
                f"make them with `linear({size * key_heads})`"
                + f", or write `key_heads = {keys // size}`" * fits,
            )
        if now(values) % key_heads:
            raise Fault(
                f"attention cannot split its {values} value channels into {key_heads} heads",
                f"make them with `linear({-(-values // key_heads) * key_heads})`",
            )

    def _check_bias(self, bias: Shape, queries: int, keys: int) -> None:
        heads, sizes = now(self.heads), tuple(map(now, bias))
        allowed = [(keys,), *[(h, q, keys) for h in (1, heads) for q in (1, queries)]]
        if isinstance(bias, Tokens) or sizes not in allowed:
            raise Fault(
                f"`score_bias` is {bias.noun} of {show(bias)}, "
                f"but the scores are {show((heads, queries, keys))}",
                f"give a map of that shape, with 1 for heads or queries that share it, "
                f"or a vector of {keys}",
            )

    def _scores(self, query: Shape, key: Shape) -> int:
        """In one head."""
        return prod(query.positions) * prod(_seen(key))

    def macs(self, *inputs: Shape) -> int:
        return self._scores(*inputs[:2]) * (inputs[0].channels + self.infer(*inputs).channels)

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        if not isinstance(inputs[0], Windows):
            return "whole"
        sides = zip(inputs[0].window, self.shift, inputs[0].counts, strict=True)
        return tuple([in_windows(size, shift * (count > 1)) for size, shift, count in sides])

    def is_gate(self, port: int, inputs: Sequence[Shape]) -> bool:
        return port == 3

    def _is_fused(self, inputs: Sequence[Shape]) -> bool:
        """Whether torch's CPU kernel spares the scores. A bias is taken to be a trained one."""
        return not self.dropout and len(inputs) == 3 and inputs[1].channels == inputs[2].channels

    def saves(self, *inputs: Shape) -> Saves:
        return "both" if self._is_fused(inputs) else "nothing"

    def scratch(self, *inputs: Shape) -> int:
        query, key, value = inputs[:3]
        scores = self.heads * self._scores(query, key)
        if self._is_fused(inputs):
            masked = scores // self.heads + query.size  # The mask, and the output before its copy.
            sums = self.heads * prod(query.positions)
            return key.size + value.size + sums + masked * any(self.shift)
        copies = (key.size + value.size) * self.heads // self.key_heads
        return query.size + copies + scores * (3 if self.dropout else 1)

    def caption(self) -> str:
        shared = "" if surely(self.heads == self.key_heads) else f" over {self.key_heads}"
        heads = "1 head" if surely(self.heads == 1) else f"{self.heads} heads"
        return f"{'causal ' if self.causal else ''}attention, {heads}{shared}"

    def module(self, *inputs: Shape) -> Code:
        arguments: list[Code] = [
            Constant("heads", self.heads),
            option("key_heads", None if surely(self.heads == self.key_heads) else self.key_heads),
            option("causal", self.causal, False),
            option("dropout", self.dropout, 0.0),
        ]
        if isinstance(inputs[0], Windows):
            return call("AttendInWindows", *arguments, option("shift", self.shift))
        return call("AttendWithBias" if len(inputs) > 3 else "Attend", *arguments)


class RelativeBias(Op):
    """A `score_bias` for the tokens of a window, grid or sequence, by their relative position.

    It learns a number for each head and offset, from a normal with deviation `init`.
    """

    name = "relative_bias"
    category = "embedding"
    takes = (Tokens,)
    size_ports = (0,)
    keeps = "nothing"

    heads: Count
    init: Deviation = 0.02

    def infer(self, *inputs: Shape) -> Shape:
        return Map.of(self.heads, [prod(_seen(inputs[0]))] * 2)

    def weights(self, *inputs: Shape) -> WeightShapes:
        return {"weight": (prod([2 * side - 1 for side in _seen(inputs[0])]), self.heads)}

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        return "all"

    def module(self, *inputs: Shape) -> Code:
        sizes = Constant("heads", self.heads), Constant("sides", _seen(inputs[0]))
        return table("RelativeBias", self.init, *sizes)


class Rotary(Op):
    """Rotary positions, for a sequence of queries or keys with this many `heads`.

    In a head of size d, channels i and i + d/2 turn together, by position · base^(−2i/d).
    """

    name = "rotary"
    category = "embedding"
    takes = (Tokens,)
    keeps = "nothing"

    heads: Count
    base: Positive = 10000.0

    def infer(self, *inputs: Shape) -> Shape:
        require_sequence(inputs[0], self.name)
        channels, heads = now(inputs[0].channels), now(self.heads)
        _require_heads(channels, heads)
        if (size := channels // heads) % 2:
            counts = [] if channels % 2 else _nearest_divisors(channels // 2, heads)
            raise Fault(
                f"`rotary` turns pairs of channels, but each of its {heads} heads has {size}",
                f"use {listed(counts, 'or')} heads"
                if counts
                else f"use {channels + heads} channels",
            )
        return inputs[0]

    def function(self, *inputs: Shape) -> Code:
        return call("rotate", X, Constant("heads", self.heads), Constant("base", self.base))
