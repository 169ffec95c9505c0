"""From a linked program and its settings to a checked graph, or to every independent error."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from archdsl import limits
from archdsl.diagnostics import Diagnostic, Fault, LimitError, LimitFault, Span, SpecError
from archdsl.elaborate.binding import check_argument
from archdsl.elaborate.deriving import is_argument
from archdsl.elaborate.interface import missing_input
from archdsl.elaborate.lint import undefined_names
from archdsl.elaborate.program import Program
from archdsl.elaborate.reporting import Reporter
from archdsl.elaborate.settings import parse_settings
from archdsl.elaborate.sizes import OutOfSteps, size_hint
from archdsl.elaborate.steps import Runner, complete, network_replacements, plain_data
from archdsl.elaborate.values import Bound, Poisoned, Value, Written
from archdsl.files import description
from archdsl.ir.allocation import collector_paused
from archdsl.ir.builder import UNKNOWN, BlockBuilder
from archdsl.ir.graph import Block, Graph
from archdsl.ir.prune import prune
from archdsl.ir.shapes import Shape
from archdsl.syntax import tree

_FRAMES_NEEDED = 60 * limits.CALL_DEPTH
LineShapes = dict[Span, dict[Shape, None]]


class Elaborated(NamedTuple):
    """`draft` is the root before pruning: it still has the layers that reach no output."""

    graph: Graph
    draft: Block
    parameters: tuple[str, ...]
    tolerated: tuple[Diagnostic, ...] = ()


def elaborate(
    program: Program,
    settings: Mapping[str, str],
    line_shapes: LineShapes | None = None,
    hints: bool = True,
) -> Elaborated:
    """`line_shapes`, if given, is filled with each statement's shapes, even if there are errors.

    Without `hints`, a failure is quick, because no other input sizes are tried.
    """
    network = program.network
    if network is None:
        name, empty = program.source.name, not program.files[0][0].items
        raise SpecError(
            f"`{name}` is empty" if empty else f"`{name}` has no network",
            "a spec needs `network Name { … }`, or a variant: `network Name = Other(…)`",
        )
    attempt = _Attempt(program, network, parse_settings(settings), Reporter(program.source))
    attempt.runner.line_shapes = line_shapes
    with _deep_stack(), collector_paused():
        result = attempt.run()
        diagnostics, faults = attempt.reporter.diagnostics, attempt.reporter.faults
        if hints and (hint := size_hint(faults, attempt.root.shapes[0], attempt.faults_on)):
            diagnostics[0] = diagnostics[0]._replace(hint=hint)
    reported = {diagnostic.span for diagnostic in diagnostics}
    diagnostics += [d for d in undefined_names(program) if d.span not in reported]
    if diagnostics or result is None:
        at_limit = len(faults) < limits.ERRORS and any(isinstance(f, LimitFault) for f in faults)
        raise (LimitError if at_limit else SpecError).of(diagnostics[: limits.ERRORS + 1])
    return result


@contextmanager
def _deep_stack() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(before + _FRAMES_NEEDED)
    try:
        yield
    finally:
        sys.setrecursionlimit(sys.getrecursionlimit() - _FRAMES_NEEDED)


def _last_tensors(root: BlockBuilder, x: int) -> dict[str, int]:
    if x not in root.bundles:
        return {"output": x}
    return {f"output[{place}]": tensor for place, tensor in enumerate(root.bundles[x])}


def _is_size(value: Value) -> bool:
    """A network's flags choose its structure, so its class takes only the numbers."""
    return type(value) is not bool and is_argument(value)


class _Attempt:
    def __init__(
        self,
        program: Program,
        network: tree.Definition | tree.Variant,
        settings: dict[str, tree.Expression],
        reporter: Reporter,
    ) -> None:
        self.program, self.network, self.settings = program, network, settings
        self.reporter, self.runner = reporter, Runner(reporter)
        reporter.tolerated = {} if program.is_stored else None
        self.root = BlockBuilder(UNKNOWN)
        self.runner.evaluator.derivation = self.root.derivation
        self._trial_steps = limits.STEPS

    def faults_on(self, shape: Shape) -> list[Fault]:
        """What goes wrong on another input. All such trials share one budget of steps."""
        settings = {**self.settings, "input": tree.Literal(self.network.span, tuple(shape))}
        reporter = Reporter(self.program.source, self._trial_steps)
        _Attempt(self.program, self.network, settings, reporter).run()
        self._trial_steps = reporter.steps_left
        if reporter.steps_left < 0:
            raise OutOfSteps
        return reporter.faults

    def run(self) -> Elaborated | None:
        name = self.network.name
        try:
            with suppress(Poisoned):
                try:
                    return self._build()
                except RecursionError:
                    nesting = f"values are nested past the limit of {limits.CALL_DEPTH}"
                    raise LimitFault(nesting) from None
        except Fault as fault:
            with suppress(LimitFault):
                self.reporter.report(fault.at(name.span), 0, again=True)
        return None

    def _bound(self) -> Bound:
        evaluator, scope = self.runner.evaluator, self.program.scope
        base: Bound = evaluator.find(self.network.name, scope)
        values = {}
        for name, node in self.settings.items():
            try:
                check_argument(base.callee, name, self.network.name.span)
            except Fault as fault:
                self.reporter.diagnostics.append(Diagnostic(fault.message, hint=fault.hint))
                continue
            values[name] = evaluator.value(node, scope, evaluator.no_defaults)
        if len(values) < len(self.settings):
            raise Poisoned
        sites = {name: (node, scope) for name, node in self.settings.items()}
        return base.rebound(values, evaluator.no_defaults, sites)

    def _build(self) -> Elaborated | None:
        name = self.network.name
        bound = self._bound()
        callee, defaults = bound.callee, self.runner.evaluator.no_defaults
        assert isinstance(callee, Written)
        self.reporter.enter("", (), name.span)
        arguments = complete(bound, defaults)
        run = self.runner.call(callee, arguments, bound, self.root, 0, defaults, _is_size, True)
        if self.reporter.diagnostics:
            return None
        assert run.interface
        if not run.interface.input_names:
            raise missing_input(name.span)
        for layer, _ in network_replacements(callee, arguments):
            if layer not in self.runner.replaced:
                raise Fault(f"`{name.text}` has no `{layer.name}` to replace")
        draft = self.root.finish("network", name.text, run.result, plain_data(run.scope))
        outputs = run.interface.outputs or _last_tensors(self.root, run.result)
        graph = Graph(
            name.text,
            prune(draft, tuple(outputs.values())),
            tuple(run.interface.input_names),
            tuple(outputs),
            frozenset(run.interface.optional),
            description(self.program.source),
        )
        tolerated = tuple((self.reporter.tolerated or {}).values())
        return Elaborated(graph, draft, (*callee.parameters, *callee.inputs), tolerated)
