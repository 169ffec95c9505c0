"""The state of one pass over a trace: the steps so far, and the view of each value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from archdsl.capture import Call, Scope, Value
from archdsl.importer.lift.flow import Flow, Source, enclosing
from archdsl.importer.lift.views import Atom, Groups, Refusal, View, fresh, other_of, size_of
from archdsl.importer.listing import Step, Stored, Tensor
from archdsl.ir.op import Op
from archdsl.ir.shapes import Windows

Result: TypeAlias = View | Sequence[View] | None
Rule: TypeAlias = Callable[..., Result]
"""Takes the Lifter and a call's arguments. None leaves the call to the next rule for its name."""
_Rule = TypeVar("_Rule", bound=Rule)
Sides: TypeAlias = tuple[tuple[int, int], ...]
"""Each side of a map or a grid, on the example and on the larger input."""

RULES: dict[str, list[tuple[int, Rule]]] = {}


def rule(names: str, priority: int = 0) -> Callable[[_Rule], _Rule]:
    """A rule that looks back for a pattern has a `priority`, and goes before the general one."""

    def register(function: _Rule) -> _Rule:
        for name in names.split():
            RULES.setdefault(name, []).append((priority, function))
            RULES[name].sort(key=lambda each: -each[0])
        return function

    return register


class Cut(NamedTuple):
    """How some windows came from a `grid`."""

    grid: Tensor
    interleaved: bool
    shift: tuple[int, ...]


def sides_of(groups: Iterable[Iterable[Atom]]) -> Sides:
    return tuple([(size_of(group), other_of(group)) for group in groups])


class Lifter:
    """Steps that no output needs are dropped in the end, so a rule may leave some behind."""

    call: Call
    """The call that is being lifted."""

    def __init__(
        self, flow: Flow, batch: Atom, static: Callable[[Lifter, Value], View], training: bool
    ) -> None:
        self.flow, self.batch, self._static, self.training = flow, batch, static, training
        *_, root = enclosing(flow.calls[0].scope)
        self.buffers = dict(root.module.named_buffers())
        self.inputs: list[Tensor] = []
        self.views: dict[Value, View] = {}
        self.times: dict[Step, int] = {}
        self.maker: dict[Tensor, Step] = {}
        self.cuts: dict[Tensor, Cut] = {}
        self.refilled: set[Tensor] | None = set()
        """Grids whose padding is zeros again after windows, which holds only if it is cut off.

        With None, windows do no padding of their own.
        """
        self.alike: dict[Sides, list[Tensor]] = {}
        """The maps and grids that have these sides, oldest first."""
        self.sides: dict[Tensor, Sides] = {}
        self.held: set[Step] = set()
        """The steps that hold a size which the source takes from its input."""
        self.tables: dict[str, Op] = {}
        """The embeddings, by the key of their weight."""
        self.turnings: dict[str, tuple[int, float] | None] = {}
        """What was found for each formula that might be rotary positions."""
        self._moved: dict[tuple[Any, ...], Step] = {}
        self._starts: dict[Scope, Call] = {}
        for call in reversed(flow.calls):
            self._starts[call.scope] = call

    def view(self, value: object) -> View:
        if not isinstance(value, Value):
            raise Refusal(f"gives `{self.call.name}` a number where a tensor is usual")
        if self.flow.source(value) != Source.CONSTANT:
            self.flow.require_current(value, self.call)
        if value in self.views:
            return self.views[value]
        if self.flow.source(value) == Source.INPUT:
            raise Refusal("uses a tensor that does not keep the samples of a batch apart")
        return self._static(self, value)

    def keep(self, value: Value, view: View) -> None:
        if view.shape != value.shape:
            raise Refusal(f"calls `{self.call.name}` in a way that archdsl does not follow")
        self.views[value] = view = view.sized(self.flow.larger.get(value, view.others))
        self.note_sides(view)

    def note_sides(self, view: View) -> None:
        if view.tensor not in self.sides and not issubclass(view.kind, Windows):
            self.sides[view.tensor] = sides = sides_of(view.positions)
            self.alike.setdefault(sides, []).append(view.tensor)

    def like(self, groups: Groups, before: Call | None = None) -> Tensor | None:
        """An earlier tensor with these sides, on both inputs."""
        wanted = sides_of(groups)

        def is_padded(sides: Sides) -> bool:
            """Whether the wanted sides are these, with padding on the other input only."""
            pairs = list(zip(sides, wanted, strict=False))
            return len(sides) == len(wanted) and all(
                a == b and b not in (x, y) for (a, x), (b, y) in pairs
            )

        found = wanted if wanted in self.alike else next(filter(is_padded, self.alike), None)
        for tensor in self.alike[found][:1] if found else ():
            if self.time_of(tensor) <= self.flow.time[before or self.call]:
                return tensor
        return None

    def time_of(self, tensor: Tensor) -> int:
        return self.times[self.maker[tensor]] if tensor in self.maker else -1

    @property
    def others(self) -> tuple[int, ...]:
        """The shape of this call's first output on the larger input."""
        out = self.call.outputs[0]
        return self.flow.larger.get(out, out.shape)

    @property
    def resizes(self) -> bool:
        """Whether the other trace is on other sides."""
        return any(size != other for tensor in self.inputs for size, other in self.sides[tensor])

    @property
    def caller(self) -> Scope:
        """The module call that makes this call, or that calls the single layer which does."""
        scope = self.call.scope
        return scope if next(scope.module.children(), None) is not None else scope.parent or scope

    @property
    def twin(self) -> Call:
        """This call as it was made on the larger input."""
        return self.flow.twin.get(self.call, self.call)

    def emit(self, op: Op, *inputs: Tensor, weights: Mapping[str, Stored] | None = None) -> Tensor:
        time = self.flow.time[self.call]
        return self.add(op, inputs, self.call.scope, time, weights or {}).outputs[0]

    def add(
        self,
        op: Op,
        inputs: tuple[Tensor, ...],
        scope: Scope,
        time: int,
        weights: Mapping[str, Stored],
    ) -> Step:
        shapes = [tensor.shape for tensor in inputs]
        op = op.fitted(*shapes)
        step = Step(op, inputs, tuple(map(Tensor, op.outputs(*shapes))), scope, weights)
        for tensor in inputs:
            if self.time_of(tensor) > time:
                time, step.scope = self.time_of(tensor), self.maker[tensor].scope
        self.times[step] = time
        for tensor in step.outputs:
            self.maker[tensor] = step
            if isinstance(tensor.shape, Windows):
                for each in filter(self.cuts.__contains__, inputs[::-1]):
                    self.cuts[tensor] = self.cuts[each]
        return step

    def move(self, op: Op, view: View, *more: Tensor) -> Tensor:
        """A step that only moves axes. It stands where the source moved them, and only once."""
        call = view.origin or self.call
        scope, time = call.scope, self.flow.time[call]
        is_leaf = next(scope.module.children(), None) is None
        if not view.origin and is_leaf and scope.parent and self._starts[scope] is call:
            scope = scope.parent
        key = (op, view.tensor, *more)
        if key not in self._moved or self.times[self._moved[key]] > time:
            self._moved[key] = self.add(op, (view.tensor, *more), scope, time, {})
        return self._moved[key].outputs[0]

    def stand_in(self, op: Op, inputs: Sequence[Tensor], scope: Scope) -> Step:
        return self.add(op, tuple(inputs or self.inputs[:1]), scope, self.flow.time[self.call], {})

    def hold(self, tensor: Tensor) -> None:
        self.held.add(self.maker[tensor])

    def source(self, op: Op, weights: Mapping[str, Stored] | None = None) -> Tensor:
        """A parameter or a constant. It gets the tensor that it runs on in the end."""
        return self.emit(op, self.inputs[0], weights=weights)

    def made_by(self, view: View, *kinds: type[Op]) -> Step | None:
        step = self.maker.get(view.tensor)
        return step if step and type(step.op) in kinds else None

    def natural(self, tensor: Tensor) -> View:
        """The view of a tensor that lies as the spec has it."""
        layout = tuple(map(fresh, tensor.shape))
        return View(tensor, layout, ((self.batch,), *layout))

    def moved(self, view: View) -> View:
        return replace(view, origin=self.call)
