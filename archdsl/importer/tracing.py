"""The passes of a model that an import reads: both modes, and another batch and size."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from archdsl.capture import Observer, Trace, trace
from archdsl.diagnostics import ArchError, listed
from archdsl.importer.composites import SpelledOut
from archdsl.importer.hollow import Hollow
from archdsl.importer.sealing import intercept, place_sealed, seal
from archdsl.importer.subject import Subject, borrowed, tensors_of
from archdsl.importer.unseen import Watcher, attributes_of, changed, stateful

_ODD_BATCHES, _SMALL_BATCHES = (11, 13), (2, 3)
"""No other axis is likely to have the first sizes. The second are for passes that cost much."""
_MANY_VALUES, _MANY_IDS = 450_000, 512
"""In one sample. A hollow pass still computes its masks, which grow with the square of that."""
_STRIDE = 32
"""That of most networks, which sizes must often be a multiple of."""


class Passes(NamedTuple):
    """The result of each trace is a dict with the same keys. None is a pass that the model refuses.

    `other` is on another batch or size, in training if the model can. `outputs` has each output's
    name in training.
    """

    evaluation: Trace
    training: Trace | None
    other: Trace | None
    any_batch: bool
    outputs: dict[str, str]
    remarks: list[str]


class Tracing:
    """With `hollow`, nothing that depends on a weight or on real numbers given is computed."""

    def __init__(self, subject: Subject, hollow: bool) -> None:
        self.subject, self.hollow = subject, hollow
        self._mode = Hollow(subject.device) if hollow else nullcontext()
        self._example = [
            x.to("meta") if hollow and x.is_floating_point() else x for x in subject.example
        ]
        is_cheap = hollow and all(
            x[0].numel() <= (_MANY_VALUES if x.is_meta else _MANY_IDS) for x in self._example
        )
        self._batch, self._other_batch = _ODD_BATCHES if is_cheap else _SMALL_BATCHES
        self._draws = self._assigns = False
        self._writers: list[str] = []
        self._others: list[list[Tensor]] | None = None
        """The other inputs that are worth a try: after the first time, the one that ran."""

    def passes(self, opaque: Sequence[str] = ()) -> Passes:
        """The modules at the `opaque` paths are sealed."""
        own, watcher = len(self._example[0]), Watcher(self.subject.model)
        try:
            first = self._traced(_resized(self._example, self._batch), False, opaque, watcher)
        except ArchError:
            self._batch = self._other_batch = own
            first = self._traced(self._example, False, opaque, watcher)
        inputs, remarks = _resized(self._example, self._batch), watcher.remarks()
        self._writers = [*watcher.writers]
        kept = [name for name, y in first.result.items() if y.shape[:1] == (self._batch,)]
        if rest := [name for name in first.result if kept and name not in kept]:
            remarks.append(_left_out(rest, "not one for each sample"))
            first.result = {name: first.result[name] for name in kept}
        try:
            training: Trace | None = self._traced(inputs, True, opaque)
            assert training
            outputs = _counterparts(first, training)
            if more := [n for n in training.result if n not in (*outputs.values(), *rest)]:
                remarks.append(_left_out(more, "only there in training"))
            training.result = {name: training.result[own] for name, own in outputs.items()}
        except ArchError as error:
            reason = error.diagnostics[0].message
            remarks.append(f"only evaluation is imported, because in training, {reason}")
            training, outputs = None, {name: name for name in first.result}
        other = self._other(inputs, training is not None, opaque, [outputs[n] for n in kept])
        any_batch = other is not None and other.inputs[0].shape[0] != self._batch
        return Passes(first, training, other, any_batch, outputs, remarks)

    def _other(
        self, inputs: list[Tensor], training: bool, opaque: Sequence[str], batched: list[str]
    ) -> Trace | None:
        """It counts only if the outputs keep the batch, which `view(-1, 400)` may not."""
        tries = (
            _resized(inputs, batch, sizes)
            for batch in dict.fromkeys([self._other_batch, self._batch])
            for sizes in _other_sizes(inputs)
            if sizes or batch != self._batch
        )
        for other in tries if self._others is None else self._others:
            with suppress(ArchError, KeyError):
                found = self._traced(other, training, opaque)
                if all(found.result[name].shape[:1] == other[0].shape[:1] for name in batched):
                    self._others = [other]
                    return found
        self._others = []
        return None

    def _run(self, model: nn.Module, *inputs: Tensor) -> dict[str, Tensor]:
        before, attributes = _python_draws(), attributes_of(model)
        with SpelledOut():
            result = self.subject.run(model, *inputs)
        self._draws |= _python_draws() != before
        self._assigns |= bool(changed(attributes, attributes_of(model)))
        return result

    def remembering(self) -> list[str]:
        """The modules whose result may depend on their earlier calls."""
        model, found = self.subject.model, [*self._writers]
        inputs = _resized(self._example, self._batch)
        for training in (False, True) if self._assigns else ():
            with suppress(ArchError), self._lent(inputs), self._mode:
                model.train(training)
                self._run(model, *[x.clone() for x in inputs])
                between = attributes_of(model)
                second = trace(model, [x.clone() for x in inputs], forward=self._run)
                found += stateful(between, attributes_of(model), second)
        return found

    @contextmanager
    def _lent(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """A hollow pass cannot write to a parameter, but it can to a counter."""
        with borrowed(self.subject.model), self.subject.failing("running", inputs):
            for x in tensors_of(self.subject.model):
                if x.is_leaf and not (x.is_meta or (self.hollow and isinstance(x, nn.Parameter))):
                    x.data = x.data.clone()
            yield

    def drawing(self) -> list[str]:
        """The modules that drew from Python's or NumPy's generator, which no trace shows."""
        model, found, running = self.subject.model, dict[str, None](), list[str]()
        state: object = None

        def note() -> None:
            nonlocal state
            before, state = state, _python_draws()
            found.update(dict.fromkeys(running[-1:] if state != before else ()))

        def around(path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            note()
            running.append(path)
            result = call(*args, **kwargs)
            note()
            running.pop()
            return result

        for training in (False, True) if self._draws else ():
            running.clear()
            with suppress(ArchError), borrowed(model):
                for path, module in model.named_modules():
                    intercept(module, partial(around, path))
                self._traced(_resized(self._example, self._batch), training, ())
        return [*found]

    def _traced(
        self,
        inputs: Sequence[Tensor],
        training: bool,
        opaque: Sequence[str],
        observer: Observer | None = None,
    ) -> Trace:
        subject, model = self.subject, self.subject.model
        with self._lent(inputs):
            copies = [x.clone() for x in inputs]
            with self._mode:
                model.train(training)
                seal(model, opaque, len(inputs[0]))
                found = trace(model, copies, forward=self._run, observer=observer)
        if not found.result:
            raise ArchError(f"`{subject.name}` returns no tensor")
        place_sealed(found)
        return found


def _python_draws() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def _left_out(names: list[str], why: str) -> str:
    shown = listed([f"`{name}`" for name in names])
    if len(names) > 1:
        return f"the outputs {shown} are left out, as they are {why}"
    return f"the output {shown} is left out, as it is {why}"


def _resized(
    inputs: Sequence[Tensor], batch: int, sizes: dict[tuple[int, int], int] | None = None
) -> list[Tensor]:
    """Their values repeat. `sizes` has a new size for each axis and old size."""
    result = []
    for x in inputs:
        for axis, old in enumerate(x.shape):
            if (new := (sizes or {}).get((axis, old), old) if axis else batch) != old:
                x = x.index_select(axis, torch.arange(new, device=x.device) % old)
        result.append(x)
    return result


def _other_sizes(inputs: Sequence[Tensor]) -> Iterator[dict[tuple[int, int], int]]:
    """Sizes that the model may take, those that tell most first, and at last its own."""
    x = max(inputs, key=Tensor.dim)
    rank = x.dim()
    choices = [range(2, rank), range(1, rank - 1)] if rank > 2 else []
    if not x.is_floating_point() and rank == 2:
        choices = [range(1, 2)]
    for axes in choices:
        sides = [(axis, x.shape[axis]) for axis in axes]
        steps = [_STRIDE if side >= 2 * _STRIDE else max(1, side // 4) for _, side in sides]
        for counts in dict.fromkeys([(1, 2, 3)[: len(axes)], (1,) * len(axes), (-1,) * len(axes)]):
            changes = zip(sides, steps, counts, strict=False)
            yield {side: max(1, side[1] + count * step) for side, step, count in changes}
        yield {side: 2 * side[1] for side in sides}
    yield {}


def _counterparts(evaluation: Trace, training: Trace) -> dict[str, str]:
    """For each output, that of the same shape in training which has its maker, or else its name."""

    def makers(found: Trace) -> dict[str, str]:
        paths = {value: call.scope.path for call in found.calls for value in call.outputs}
        return {name: paths.get(value, "") for name, value in found.result.items()}

    ours, theirs, result = makers(evaluation), makers(training), dict[str, str]()
    for name, value in evaluation.result.items():
        alike = [
            other
            for other, y in training.result.items()
            if y.shape == value.shape and other not in result.values()
        ]
        if not alike:
            raise ArchError(f"it has no output like `{name}`")
        result[name] = max(alike, key=lambda other: (theirs[other] == ours[name], other == name))
    return result
