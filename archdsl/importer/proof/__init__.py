"""Shows that a spec's module computes what the source does, or says where it first does not."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from archdsl.api import Network
from archdsl.capture import Trace
from archdsl.diagnostics import ArchError, SpecError
from archdsl.importer.failures import running
from archdsl.importer.fallback import Draft
from archdsl.importer.filling import Filled
from archdsl.importer.proof.draws import FixedDraws
from archdsl.importer.proof.externs import Replays
from archdsl.importer.proof.fault import first_fault, sampled
from archdsl.importer.proof.weights import Levelling, randomise
from archdsl.importer.structure import Structured
from archdsl.importer.subject import Subject, borrowed, named_tensors, tensors_of
from archdsl.ir.shapes import Ids, show
from archdsl.runtime.examples import example_inputs
from archdsl.runtime.weights.comparison import percent, relative
from archdsl.runtime.weights.formats import first_line

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-5}
"""What float32 cannot settle, as in a deep network whose rounding grows, float64 does."""
_COSTLY = 10**10
"""From this many MACs on, fewer samples are run, and float64 only if rounding may be the cause."""
_BEYOND_ROUNDING = 1e-2
_CHEAP = 2 * 10**9
_Shapes: TypeAlias = list[tuple[int, ...]]


class Differs(ArchError):
    """The spec's module and the source give different results."""


class Proof(NamedTuple):
    """`difference` is the largest, relative to the source's output.

    `one_size` says why the spec does not follow the source to another size of input, if so.
    `refusal` names a size that the source takes and the spec does not check at.
    """

    difference: float
    one_size: str = ""
    refusal: str = ""


def prove(subject: Subject, found: Draft) -> Proof:
    """Runs both in evaluation, in training and at another size. Raises Differs."""
    passes, written = found.passes, found.written
    model, graph = subject.model, written.network.ir
    if any(port.module is model for port in found.ports.values()):
        return Proof(0.0)  # The spec says no more than that it calls the model.
    batches = (2, 3, 1) if written.network.macs < _COSTLY else (1, 2, 1)
    if not passes.any_batch:
        batches = (len(subject.example[0]),) * 3
    with borrowed(model):
        _cast(model, torch.float32, copy=True)
        keys = {stored.key for step in written.layers for stored in step.weights.values()}
        weights = [*model.parameters(), *[x for key, x in model.named_buffers() if key in keys]]
        randomise(weights)
        trial = _Trial(subject, found, written.network)
        worst = trial.check(batches[0], False, weights)
        if passes.training and _has_modes(passes.evaluation, passes.training, written):
            worst = max(worst, trial.check(batches[1], True))
        if passes.any_batch and batches[0] > 1:
            worst = max(worst, trial.check(1, False))
        own, other = (
            [x.shape[1:] for x in t.inputs]
            for t in (passes.evaluation, passes.other or passes.evaluation)
        )
        refusal = ""
        for shapes in _sizes_to_try(own, other, written.network.macs):
            if shapes is not other and not trial.source_takes(shapes, batches[2]):
                continue
            try:
                sizes = dict(zip(graph.input_names, shapes, strict=True))
                resized = _Trial(subject, found, written.network.set(**sizes))
                if resized.ours.shapes != trial.ours.shapes:
                    raise SpecError("it would have other weights")
                worst = max(worst, resized.check(batches[2], False))
            except ArchError as error:
                reason = f"at {show(shapes[0])}, {error.diagnostics[0].message}"
                if shapes is other or isinstance(error, Differs):
                    return Proof(worst, reason)
                refusal = refusal or reason * isinstance(error, SpecError)
        return Proof(worst, refusal=refusal)


def _sizes_to_try(own: _Shapes, other: _Shapes, macs: int) -> Iterator[_Shapes]:
    """The traced other size and, where that is cheap, an odd one and a much larger one.

    Python may pad only at odd sizes, or cut to a window only on a long input.
    """

    def with_sides(change: Callable[[int], int]) -> _Shapes:
        pairs = [zip(*shapes, strict=True) for shapes in zip(own, other, strict=True)]
        return [tuple([a if a == b else change(a) for a, b in axes]) for axes in pairs]

    if own != other:
        yield other
        if macs < _COSTLY:
            yield with_sides(lambda side: side + 1 + side % 2)
        if factor := next((n for n in (8, 4, 2) if macs * n**3 < _CHEAP), None):
            yield with_sides(lambda side: factor * side)


def _has_modes(evaluation: Trace, training: Trace, written: Structured) -> bool:
    """Whether training may compute anything else than evaluation, on either side."""
    calls = [
        [(c.name, repr(c.args), repr(c.kwargs)) for c in t.calls] for t in (evaluation, training)
    ]
    layers = [layer.op for layer in written.layers.values()]
    return calls[0] != calls[1] or any(
        op.category == "dropout" or "momentum" in op.values or op.values.get("dropout")
        for op in layers
    )


def _cast(model: nn.Module, dtype: torch.dtype, copy: bool = False) -> None:
    for x in tensors_of(model):
        if x.is_leaf:
            x.data = x.data.to(dtype if x.is_floating_point() else None, copy=copy)


@contextmanager
def _in_mode(model: nn.Module, training: bool, dtype: torch.dtype) -> Iterator[None]:
    """A pass in training leaves the running statistics as they were."""
    with borrowed(model):
        _cast(model, dtype)
        for x in model.buffers() if training else ():
            x.data = x.data.clone()
        model.train(training)
        yield


class _Refused(ArchError):
    """The source cannot run on this input, or gives what is not finite."""


class _Case(NamedTuple):
    inputs: list[Tensor]
    training: bool
    dtype: torch.dtype = torch.float32
    low_keeps: bool = False

    def copies(self) -> list[Tensor]:
        return [x.to(self.dtype if x.is_floating_point() else None, copy=True) for x in self.inputs]


class _Trial:
    """The source beside the module of one network."""

    def __init__(self, subject: Subject, found: Draft, network: Network) -> None:
        self._subject, self._passes, self._graph = subject, found.passes, network.ir
        self._replays, self._drew_uniform = Replays(found.ports), False
        try:
            self.ours = Filled(found.written, network, self._replays.layer)
        except ValueError as error:
            raise Differs(f"the spec's module cannot be built: {first_line(error)}") from error

    def check(self, batch: int, training: bool, to_level: Sequence[Tensor] = ()) -> float:
        """The relative difference on fresh input."""
        case = _Case(self._inputs(batch), training)
        try:
            first, where = self._compare(case, to_level)
        except _Refused:  # It may take only what an image holds, or `squeeze` one sample away.
            inputs = self._inputs(max(batch, 1 + self._passes.any_batch))
            positive = [x.sigmoid() if x.is_floating_point() else x for x in inputs]
            first, where = self._compare(case := case._replace(inputs=positive), to_level)
        if first <= TOLERANCE[case.dtype]:
            return first
        if self._drew_uniform:
            second, _ = self._compare(flipped := case._replace(low_keeps=True))
            first, case = min((first, case), (second, flipped), key=lambda pair: pair[0])
        is_costly = self._graph.root.macs >= _COSTLY
        if TOLERANCE[case.dtype] < first < (_BEYOND_ROUNDING if is_costly else math.inf):
            with suppress(ArchError):  # The source may insist on float32.
                first, where = self._compare(exact := case._replace(dtype=torch.float64))
                case = exact
        if first <= TOLERANCE[case.dtype]:
            return first
        mode = "in training" if training else "in evaluation"
        result = f"{mode}, {where} " + (
            f"is {percent(first)} off" if first < math.inf else "has another shape"
        )
        layer = self._first_fault(case)
        raise Differs(f"the first layer that differs is {layer}: {result}" if layer else result)

    def source_takes(self, shapes: _Shapes, batch: int) -> bool:
        pairs = zip(self._subject.example, shapes, strict=True)
        inputs = [x.new_zeros(batch, *shape) for x, shape in pairs]
        with suppress(ArchError), _in_mode(self._subject.model, False, torch.float32):
            with self._subject.failing("running", inputs):
                self._subject.run(self._subject.model, *_Case(inputs, False).copies())
            return True
        return False

    def _inputs(self, batch: int) -> list[Tensor]:
        """Integers that no embedding reads, as in a mask, stay within the example's."""
        fresh, result = example_inputs(self._graph, batch, seed=batch), []
        for x, like in zip(fresh, self._subject.example, strict=True):
            if not like.is_floating_point() and (x.is_floating_point() or not x.any()):
                x = torch.randint(int(like.min()), int(like.max()) + 1, x.shape, device="cpu")
            result.append(x.to(like.device, None if like.is_floating_point() else like.dtype))
        return result

    def _run_ours(self, module: nn.Module, *inputs: Tensor) -> list[Tensor]:
        return list(named_tensors(module(*inputs)).values())

    def _ready(self, case: _Case) -> list[Tensor]:
        """Puts our module in the case's mode, and gives the inputs in the spec's form."""
        self.ours.module.to(self._subject.device, case.dtype).train(case.training)
        return [
            x.reshape(len(x), *shape).to(torch.long if isinstance(shape, Ids) else case.dtype)
            for x, shape in zip(case.copies(), self._graph.input_shapes, strict=True)
        ]

    def _run_source(self, case: _Case, to_level: Sequence[Tensor]) -> dict[str, Tensor]:
        subject, draws = self._subject, FixedDraws(case.low_keeps)
        try:
            self._replays.record()
            levelling = Levelling(to_level) if to_level else nullcontext()
            with subject.failing("running", case.inputs), draws, levelling:
                result = subject.run(subject.model, *case.copies())
        except ArchError as error:
            refused = _Refused("")
            refused.diagnostics = error.diagnostics
            raise refused from error.__cause__
        self._drew_uniform = draws.drew_uniform
        names = self._passes.outputs
        result = {n: result[own if case.training else n] for n, own in names.items()}
        if not all(x.isfinite().all() for x in result.values()):
            raise _Refused(f"`{subject.name}` gives NaN or infinity, so nothing can be compared")
        return result

    def _compare(self, case: _Case, to_level: Sequence[Tensor] = ()) -> tuple[float, str]:
        """The largest difference, and where it is."""
        model, ours = self._subject.model, self.ours
        with _in_mode(model, case.training, case.dtype):
            if case.training:  # Before the pass changes the running statistics.
                ours.fill(model)
            expected = self._run_source(case, to_level)
            if not case.training:
                ours.fill(model)
            after = ours.converted(model) if case.training else {}
        try:
            with FixedDraws():
                results = self._run_ours(ours.module, *self._ready(case))
        except (RuntimeError, ValueError) as error:
            raise Differs(f"the spec's module cannot run: {first_line(error)}") from error
        found = [(self._replays.worst, "the input of an `extern`")]
        for (name, y), x in zip(expected.items(), results, strict=True):
            where = f"the output `{name}`" if len(results) > 1 else "the output"
            found.append((_difference(x, y), where))
        if max(found)[0] <= TOLERANCE[case.dtype]:
            for key, x in ours.module.named_buffers():
                if key in after and x.is_floating_point():
                    found.append((_difference(x, after[key]), f"the updated `{key}`"))
        return max(found)

    def _first_fault(self, case: _Case) -> str | None:
        model = self._subject.model
        with _in_mode(model, case.training, case.dtype):
            self.ours.fill(model)
            with running("running the source"), FixedDraws(case.low_keeps):
                theirs = sampled(model, case.copies(), self._subject.run)
        with FixedDraws():
            ours = sampled(self.ours.module, self._ready(case), self._run_ours)
        if (call := first_fault(ours, theirs)) is None:
            return None
        path, name = call.scope.path, call.name.strip("_")
        if path not in self.ours.origins:
            return f"a call of `{name}`" + f" in `{path}`" * bool(path)
        origin = self.ours.origins[path] or self._subject.name
        return f"`{path}`, the `{name}` from the model's `{origin}`"


def _difference(ours: Tensor, theirs: Tensor) -> float:
    """Axes of one are no difference, as a spec has no tensor with only the batch."""
    ours, theirs = ours.squeeze(), theirs.squeeze()
    return relative(ours, theirs) if ours.shape == theirs.shape else math.inf
