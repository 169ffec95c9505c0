"""What each value of a trace depends on, and what the values that depend on no input are."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from archdsl.capture import Call, Scope, Trace, Value, leaves, substituted
from archdsl.importer.lift.views import Refusal
from archdsl.importer.listing import Stored


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SIZE_OF_FIRST = re.compile(r"new_\w+|\w+_like")
_SIZE_OF_OTHERS = words("expand_as view_as reshape_as type_as to")
_DRAWS = re.compile("^rand|bernoulli|^normal_?$|uniform|nomial|poisson|exponential|gumbel|dropout")
KEEPS_VALUES = words("contiguous clone to type type_as float double cpu cuda")
RESHAPES = words("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
MOVES = (
    KEEPS_VALUES
    | RESHAPES
    | words(
        """permute transpose swapaxes movedim t T mT expand expand_as broadcast_to repeat tile
        __getitem__ narrow select index_select embedding chunk split split_with_sizes unbind"""
    )
)
"""Calls that only pick values, and put them in other places."""


class Source(IntEnum):
    """A value has the last of these that went into it."""

    CONSTANT = 0
    WEIGHT = 1
    CHANCE = 2
    INPUT = 3


class Selection(NamedTuple):
    """The places in a flattened parameter from which a tensor takes its values."""

    parameter: Value
    places: torch.Tensor
    is_only_use: bool = True

    @property
    def is_whole(self) -> bool:
        count = torch.Size(self.parameter.shape).numel()
        return self.places.numel() == count == self.places.unique().numel()

    def stored(self, shape: tuple[int, ...]) -> Stored:
        index = self.places.reshape(shape)
        return Stored(self.parameter.name, lambda w: w.detach().flatten()[index.to(w.device)])


def name_of(call: Call) -> str:
    """The same for a function, its in-place form and its operator."""
    if call.name in ("__getitem__", "__setitem__"):
        return call.name
    return call.name.strip("_")


def operands(call: Call) -> tuple[Value, ...]:
    """The inputs of which it reads more than the size and the type."""
    if call.name in _SIZE_OF_OTHERS:
        return call.inputs[:1]
    return call.inputs[1:] if _SIZE_OF_FIRST.fullmatch(call.name) else call.inputs


def is_draw(call: Call) -> bool:
    return bool(_DRAWS.search(call.name))


def enclosing(scope: Scope | None) -> Iterator[Scope]:
    while scope:
        yield scope
        scope = scope.parent


def replayed(call: Call, known: Mapping[Value, torch.Tensor]) -> list[torch.Tensor]:
    """Runs a call again, on the CPU."""
    read = operands(call)

    def tensor(value: Value) -> torch.Tensor:
        if value in read:
            return known[value]
        return torch.empty((), dtype=value.dtype, device="cpu").expand(value.shape)

    given = substituted((call.args, call.kwargs), Value, tensor)
    args, kwargs = substituted(given, torch.device, lambda _: torch.device("cpu"))
    with torch.no_grad():
        result = call.function(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    return [args[0]] if result is None else list(leaves(result, torch.Tensor))


def _places(calls: Iterable[Call]) -> Iterator[tuple[tuple[Any, ...], Call]]:
    """Each call with what tells it in another pass that makes as many such calls there."""
    alike: dict[tuple[str, str], list[Call]] = {}
    for call in calls:
        alike.setdefault((call.scope.path, call.name), []).append(call)
    for key, own in alike.items():
        for place, call in enumerate(own):
            yield (*key, place, len(own), *[len(value.shape) for value in call.outputs]), call


def twins(trace: Trace, other: Trace) -> dict[Call, Call]:
    """Each call as it was made in the other pass."""
    theirs = dict(_places(other.calls))
    return {call: theirs[key] for key, call in _places(trace.calls) if key in theirs}


class Flow:
    """`calls` are those that bear on the `outputs`. `larger` is a trace on a larger input."""

    def __init__(self, trace: Trace, outputs: Iterable[Value], larger: Trace | None) -> None:
        self.calls = needed(trace, outputs)
        self.time = {call: time for time, call in enumerate(self.calls)}
        self.maker = {value: call for call in self.calls for value in call.outputs}
        self.readers: dict[Value, list[Call]] = {}
        self._sources = dict.fromkeys(trace.inputs, Source.INPUT)
        self._writes: dict[Value, list[Call]] = {}
        self._constants: dict[Value, torch.Tensor] = {}
        for call in self.calls:
            self._follow(call)
        self.twin = twins(trace, larger) if larger else {}
        pairs = [(call.outputs, twin.outputs) for call, twin in self.twin.items()]
        pairs += [(trace.inputs, larger.inputs)] if larger else []
        self.larger = {a: b.shape for pair in pairs for a, b in zip(*pair, strict=True)}

    def source(self, value: Value) -> Source:
        if value in self._sources:
            return self._sources[value]
        return Source.WEIGHT if isinstance(value.tensor, torch.nn.Parameter) else Source.CONSTANT

    def _follow(self, call: Call) -> None:
        read = operands(call)
        for value in read:
            self.readers.setdefault(value, []).append(call)
        sources = [self.source(value) for value in read]
        sources += [self._sources.get(value.root, Source.CONSTANT) for value in read]
        source = max([*sources, Source.CHANCE if is_draw(call) else Source.CONSTANT])
        if call.name == "randn_like" and self.source(call.inputs[0]) == Source.INPUT:
            source = Source.INPUT  # It is a layer, `noise`.
        if call.name.startswith("dropout") and max(sources) == Source.WEIGHT:
            source = Source.WEIGHT if call.kwargs.get("p") == 0 else Source.CHANCE
        self._sources |= dict.fromkeys(call.outputs, source)
        for value in call.written:
            self._writes.setdefault(value.root, []).append(call)
        if source == Source.CONSTANT and call.outputs and all(map(self._is_known, read)):
            self._constants.update(zip(call.outputs, replayed(call, self._constants), strict=False))

    def _is_known(self, value: Value) -> bool:
        if value not in self._constants and value.tensor is not None and not value.tensor.is_meta:
            self._constants[value] = value.tensor.detach().to("cpu", copy=value.overwritten)
        return value in self._constants

    def constant(self, value: object) -> torch.Tensor | None:
        if not isinstance(value, Value) or self.source(value) != Source.CONSTANT:
            return None
        writes = self._writes.get(value.root, ())
        if any(self.source(out) != Source.CONSTANT for call in writes for out in call.outputs):
            made = self.maker.get(value)
            if made is None or made.name.startswith(("new_empty", "empty")):
                raise Refusal("fills a tensor piece by piece")
        if writes and value.root.tensor is not None:
            raise Refusal("changes a tensor that it keeps between calls")
        if not self._is_known(value):
            raise Refusal("uses a buffer that has no values")
        return self._constants[value]

    def number(self, value: object) -> float | None:
        """A Python number, or a constant of one element."""
        if isinstance(value, int | float):
            return float(value)
        if isinstance(value, Value) and all(size == 1 for size in value.shape):
            found = self.constant(value)
            return None if found is None else shortest(found)[0]
        return None

    def require_current(self, value: Value, reader: Call | None) -> None:
        """Refuses a value whose memory has since been written through another view."""
        made = self.maker.get(value)
        start = self.time[made] if made else -1
        for call in self._writes.get(value.root, ()):
            if start < self.time[call] < (self.time[reader] if reader else len(self.calls)):
                apart = made and all(v is not value and v in made.outputs for v in call.written)
                is_put_back = reader and reader.name == "__setitem__" and reader.args[0] is value
                if not apart and not (is_put_back and reader and reader.args[2] in call.outputs):
                    raise Refusal("changes a tensor through a view of it")

    def between(
        self, value: Value, passes: frozenset[str], scope: Scope | None = None
    ) -> tuple[list[Value], list[Call]]:
        """The values from which these calls and constants alone make it, and the calls in order."""
        starts, calls, pending = list[Value](), set[Call](), [value]
        while pending:
            each = pending.pop()
            call = self.maker.get(each)
            if self.source(each) == Source.CONSTANT or each in starts or call in calls:
                continue
            is_rewritten = each.root in self._writes and self.source(each) == Source.WEIGHT
            if (
                call
                and not is_rewritten
                and name_of(call) in passes
                and scope in (None, call.scope)
            ):
                calls.add(call)
                pending += operands(call)
            else:
                starts.append(each)
        return starts, sorted(calls, key=self.time.__getitem__)

    def run(
        self, calls: list[Call], given: Mapping[Value, torch.Tensor], end: Value
    ) -> torch.Tensor:
        """What `end` would be, if the starts of these calls were as `given`."""
        known = dict(given)
        for call in calls:
            for value in operands(call):
                if (found := self.constant(value)) is not None:
                    known[value] = found
            known |= {value: known[value].clone() for value in call.written}
            if name_of(call) in KEEPS_VALUES:
                known[call.outputs[0]] = known[call.inputs[0]].contiguous()
            else:
                known.update(zip(call.outputs, replayed(call, known), strict=True))
        return known[end]

    def is_parameter(self, value: Value) -> bool:
        """One of the model's own, which the pass does not change."""
        return bool(value.name) and value not in self._writes

    def selection(self, value: object) -> Selection | None:
        if not isinstance(value, Value) or self.source(value) != Source.WEIGHT:
            return None
        starts, calls = self.between(value, MOVES)
        if len(starts) != 1 or not self.is_parameter(starts[0]):
            return None
        used = [starts[0], *[each for call in calls for each in call.outputs]]
        is_only_use = all(len(self.readers.get(each, ())) == 1 for each in used)
        return Selection(
            starts[0], self.run(calls, {starts[0]: tags(starts[0])}, value), is_only_use
        )

    def stored(self, value: object) -> Stored | None:
        """A tensor that is one whole parameter, perhaps with its axes moved."""
        if not isinstance(value, Value) or self.source(value) != Source.WEIGHT:
            return None
        starts, _calls = self.between(value, KEEPS_VALUES)
        if self.is_parameter(starts[0]):
            return Stored(starts[0].name)
        found = self.selection(value)
        return found.stored(value.shape) if found and found.is_whole else None


def transposed(stored: Stored) -> Stored:
    return stored._replace(convert=lambda w: stored.convert(w).t())


def permuted_weight(stored: Stored, order: list[int]) -> Stored:
    return stored._replace(convert=lambda w: stored.convert(w).permute(order))


def reshaped_weight(stored: Stored, shape: tuple[int, ...]) -> Stored:
    return stored._replace(convert=lambda w: stored.convert(w).reshape(shape))


def rows(stored: Stored, places: list[int]) -> Stored:
    """The part of a joint layer's tensor that makes these channels."""
    return Stored(stored.key, lambda w: stored.convert(w)[places], stored.part + places[0] + 1)


def tags(value: Value) -> torch.Tensor:
    return torch.arange(torch.Size(value.shape).numel(), device="cpu").view(value.shape)


def shortest(table: torch.Tensor) -> list[float]:
    """The numbers with the fewest digits that round to the same floats."""
    numbers = table.flatten() if table.dtype is torch.float64 else table.flatten().float()
    return [float(str(number)) for number in numbers.numpy()]


def needed(trace: Trace, outputs: Iterable[Value]) -> list[Call]:
    """With every call that gives Python a number, as the module may have branched on it."""
    roots, calls = {value.root for value in outputs}, list[Call]()
    for call in reversed(trace.calls):
        is_read = not call.outputs or any(value.root in roots for value in call.outputs)
        if is_read or (calls and gives_size(call, calls[-1])):
            calls.append(call)
            roots.update([value.root for value in call.inputs])
    return calls[::-1]


def gives_size(call: Call, after: Call) -> bool:
    """Whether a call may be made only for the size of its result, to resize a map to."""
    is_resized = after.name == "interpolate" and after.kwargs.get("size") is not None
    return is_resized and call.outputs[0].shape[2:] == after.outputs[0].shape[2:]
