"""`rearrange` and `einsum`, for what has no name of its own."""

from collections.abc import Sequence
from math import prod
from typing import Any

from archdsl.diagnostics import Fault, did_you_mean, listed
from archdsl.ir.code import Call, Code, Constant, Operand, Text, X, call
from archdsl.ir.op import Op, Saves
from archdsl.ir.options import AxisSizes, Names, Pattern, ResultKind
from archdsl.ir.patterns import Term, letters, names_in, parse, resolved, spelled
from archdsl.ir.reach import Reads
from archdsl.ir.shapes import Map, MisalignedFault, Shape, Tokens, Vector, Windows, show
from archdsl.ir.sizes import may_differ, now


class _Patterned(Op):
    pattern: Pattern
    kind: ResultKind = "auto"

    def _shape(self, source: Shape, term: Term, result: Term, sizes: dict[str, int]) -> Shape:
        """The kind follows the channels of the first input: they are first in a map."""
        axes = [prod([sizes[name] for name in group]) for group in result]
        if isinstance(source, Windows) and len(axes) == len(source) and self.kind == "auto":
            return Windows(axes)
        if not 1 <= len(axes) <= 4:
            raise Fault(
                f"`{self.name}` would give {len(axes)} axes besides the batch, "
                "but a tensor has one to four",
                "join axes in brackets" if axes else "keep an axis of size 1, written `1`",
            )
        if len(axes) == 1:
            return Vector(axes)
        is_last = isinstance(source, Tokens)
        channels = set(term[-1 if is_last else 0])
        first, last = (not channels.isdisjoint(result[end]) for end in (0, -1))
        if self.kind != "auto":
            is_last = self.kind == "tokens"
        elif first != last:
            is_last = last
        return Tokens(axes) if is_last else Map(axes)

    def reads(self, inputs: Sequence[Shape]) -> Reads:
        """Its positions stay where they are only if every side keeps its one name."""
        terms, result = resolved(self.pattern, inputs)
        stay = all(term[1:] == result[1:] for term in terms if len(term) > 1)
        return "point" if stay else "all"


def _refuse_repeats(term: Term) -> None:
    names = names_in(term)
    for name in names:
        if names.count(name) > 1:
            raise Fault(f"`{name}` stands twice in `{spelled(term)}`")


class Rearrange(_Patterned):
    """Splits, moves and joins axes, as in einops: `rearrange("b c (h p) w -> b (c p) h w", p = 2)`.

    The batch stays first, and may be left out. The result is a map if the channels come first,
    and tokens if they come last; `kind = "map"` or `"tokens"` says otherwise.
    """

    name = "rearrange"
    category = "shape"
    open_arguments = True

    names: Names = ""
    sizes: AxisSizes = ()

    @classmethod
    def signature(cls) -> str:
        return 'rearrange(pattern, kind = "auto", …)'

    def _given(self) -> dict[str, int]:
        return dict(zip(self.names.split(), self.sizes, strict=False))

    def meaning(self) -> dict[str, Any]:
        """Axes go by their places, and one with a stated size of 1 is none."""
        terms, result = parse(self.pattern)
        sizes = self._given()
        names = [name for name in names_in(terms[0]) if sizes.get(name) != 1]
        places = [
            tuple([tuple([names.index(n) for n in group if n in names]) for group in term])
            for term in (*terms, result)
        ]
        stated = tuple([sizes.get(name, 0) for name in names])
        return self.values | {"pattern": str(places), "names": "", "sizes": stated}

    def infer(self, *inputs: Shape) -> Shape:
        (term,), result = resolved(self.pattern, inputs)
        _refuse_repeats(term)
        _refuse_repeats(result)
        before, after, sizes = names_in(term), names_in(result), self._given()
        if lone := sorted(set(before) ^ set(after)):
            what = "..." if lone[0][0] == "." else lone[0]
            raise Fault(
                f"`{what}` stands on only one side of the arrow",
                "`rearrange` keeps every value; `mean` and `sum` remove an axis",
            )
        for name in sizes:
            if name not in before:
                raise Fault(f"the pattern has no axis `{name}`", did_you_mean(name, before))
        for group, size in zip(term, inputs[0], strict=True):
            known = prod([sizes[name] for name in group if name in sizes])
            unknown = [name for name in group if name not in sizes]
            if len(unknown) > 1:
                raise Fault(
                    f"the sizes of {listed([f'`{name}`' for name in unknown])} are unknown",
                    f"give all but one after the pattern, as in `{unknown[-1]} = 2`",
                )
            if len(group) == len(unknown) == 1:
                sizes[group[0]] = size
            elif (size % known != 0) if unknown else (size != known):
                raise MisalignedFault(
                    f"`{spelled((group,))}` cannot be an axis of {now(size)} in "
                    f"{show(map(now, inputs[0]))}",
                    f"it needs {'a multiple of ' * len(unknown)}{now(known)}",
                )
            elif unknown:
                sizes[unknown[0]] = size // known
        return self._shape(inputs[0], term, result, sizes)

    def saves(self, *inputs: Shape) -> Saves:
        """Joining axes makes a copy, unless they were neighbours."""
        (term,), result = resolved(self.pattern, inputs)
        order = f" {' '.join(names_in(term))} "
        return "view" if all(f" {' '.join(g)} " in order for g in result if g) else "nothing"

    def function(self, *inputs: Shape) -> Code:
        (term,), result = resolved(self.pattern, inputs)
        given, text, parts = self._given(), "{}", list[Code]([X])
        for dim, group in reversed(list(enumerate(term, 1))):
            stated = given.get(group[0]) if group else 1
            if len(group) < 2 and stated is not None and may_differ(inputs[0][dim - 1], stated):
                text += f".unflatten({dim}, ({{}},))"  # It raises at another size.
                parts.append(Constant("size", stated))
            if len(group) > 1:
                text += f".unflatten({dim}, ({', '.join(['{}'] * len(group))}))"
                parts += [Constant("size", given.get(name, -1)) for name in group]
            elif not group:
                text += f".squeeze({dim})"
        order = [names_in(term).index(name) + 1 for name in names_in(result)]
        if order != sorted(order):
            text += f".permute(0, {', '.join(map(str, order))})"
        for dim, group in enumerate(result, 1):
            if len(group) > 1:
                text += f".flatten({dim}, {dim + len(group) - 1})"
            elif not group:
                text += f".unsqueeze({dim})"
        return Text(text, tuple(parts))

    def is_identity(self, *inputs: Shape) -> bool:
        (term,), result = resolved(self.pattern, inputs)
        return term == result and type(self.infer(*inputs)) is type(inputs[0])


class Einsum(_Patterned):
    """Multiplies chains and sums over the axes that the result lacks, in einops' notation.

    `einsum(identity, identity, "b c h w, b d h w -> b c d")` is a Gram matrix. Terms and `kind`
    are as for `rearrange`, without brackets. MACs count the products from left to right.
    """

    name = "einsum"
    category = "merge"
    branches = (1, 8)

    @classmethod
    def signature(cls) -> str:
        return 'einsum(a, b, …, pattern, kind = "auto")'

    def _sizes(self, inputs: Sequence[Shape]) -> dict[str, int]:
        terms, result = resolved(self.pattern, inputs)
        if any(len(group) != 1 for term in (*terms, result) for group in term):
            raise Fault(
                "`einsum` takes one name for each axis", "`rearrange` splits and joins them"
            )
        _refuse_repeats(result)
        sizes: dict[str, int] = {}
        for term, shape in zip(terms, inputs, strict=True):
            for name, size in zip(names_in(term), shape, strict=True):
                if name in sizes and sizes[name] != size:
                    what = "..." if name[0] == "." else name
                    raise MisalignedFault(
                        f"`{what}` is {now(sizes[name])} in one place and {now(size)} in another",
                        f"the tensors are {listed([show(map(now, each)) for each in inputs])}",
                    )
                sizes.setdefault(name, size)
        for name in names_in(result):
            if name not in sizes:
                raise Fault(f"`{name}` stands only after the arrow", did_you_mean(name, sizes))
        return sizes

    def infer(self, *inputs: Shape) -> Shape:
        terms, result = resolved(self.pattern, inputs)
        letters(list(sizes := self._sizes(inputs)))
        return self._shape(inputs[0], terms[0], result, sizes)

    def macs(self, *inputs: Shape) -> int:
        """An axis of one factor alone is summed beforehand, and an outer product sums nothing."""
        terms, result = resolved(self.pattern, inputs)
        sizes, total, held = self._sizes(inputs), 0, set(names_in(terms[0]))
        for place, term in enumerate(terms[1:], 2):
            later = {name for each in (*terms[place:], result) for name in names_in(each)}
            shared, both = held & set(names_in(term)), held | set(names_in(term))
            if any(sizes[name] > 1 for name in shared - later):
                total += prod([sizes[name] for name in shared | (both & later)])
            held = both & later
        return total

    def saves(self, *inputs: Shape) -> Saves:
        return "nothing" if len(inputs) == 1 else "factors" if len(inputs) == 2 else "unknown"

    def function(self, *inputs: Shape) -> Code:
        terms, result = resolved(self.pattern, inputs)
        letter = letters([name for term in terms for name in names_in(term)])
        *left, right = [
            "b" + "".join(map(letter.__getitem__, names_in(t))) for t in (*terms, result)
        ]
        equation = Constant("equation", f"{','.join(left)}->{right}")
        factors, sizes = tuple(map(Operand, range(len(inputs)))), self._sizes(inputs)
        for term, shape in zip(terms, inputs, strict=True):
            if any(map(may_differ, map(sizes.__getitem__, names_in(term)), shape)):
                return call("einsum_alike", equation, Call("[", factors))
        return call("torch.einsum", equation, *factors)
