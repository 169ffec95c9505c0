"""Decides how a module's call runs: by a plan, as Python around its parts' plans, or plain."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from archdsl import private_torch
from archdsl.capture import Trace
from archdsl.engine.guards import key as keys
from archdsl.engine.guards.inspection import Refusal, inspect
from archdsl.engine.guards.reach import Inert
from archdsl.engine.guards.watch import Watch
from archdsl.engine.kernels.gpu import allows_tf32
from archdsl.engine.plan import Plan
from archdsl.engine.replay import Replayer, can_replay

Forward = Callable[..., Any]
"""Takes the module, and then the call's arguments."""

_MOST_ENTRIES, _MOST_UNDER_A_KEY = 32, 4
_FREE_TRACES = 8
"""Past these, a call is traced only once its like has come several times."""
_LEAST_PATIENCE, _MOST_PATIENCE = 2, 256


class Planned(NamedTuple):
    plan: Plan
    replays: bool


class Plainly(NamedTuple):
    """The module's own Python runs. If it `splits`, each of its parts goes to the engine."""

    reason: str
    splits: bool


_WATCHED = Plainly("a tracer, a transform, a checkpoint or a global hook was watching it", False)
_BUSY = Plainly("its Python was already running", False)


@dataclass(eq=False)
class _Entry:
    """What one trace found, and for how long that holds."""

    key: Hashable
    watch: Watch
    way: Planned | Plainly


class Runner(Inert):
    """The engine's state for one module. Copies and pickles of the module start without any."""

    def __init__(self, module: nn.Module, frozen: bool = False) -> None:
        self.last: Planned | Plainly | None = None
        """How the last call ran."""
        self.parts = WeakIdKeyDictionary()
        """The _Part for each child that has run by itself."""
        self.replayer = Replayer()
        # The entries hold the module's attributes, among them this runner. Breaking that cycle
        # frees the weights with the module, and not at some later collection.
        self.owner = weakref.ref(module, lambda _: self._release())
        self._frozen = frozen
        self._entries: list[_Entry] = []
        """The newest comes first."""
        self._planning, self._splitting = threading.RLock(), threading.Lock()
        self._traces, self._calls, self._patience = 0, 0, _LEAST_PATIENCE
        self._traced: deque[Hashable] = deque(maxlen=_MOST_ENTRIES)
        self._misses: Counter[Hashable] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def call(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        inputs: list[Tensor] = []
        self.last = way = self._way(module, forward, args, kwargs, inputs)
        if isinstance(way, Planned):
            plan = way.plan
            if way.replays:
                return plan.nested(self.replayer.call(plan, inputs))
            if plan.is_rewritten:
                return plan.nested(plan.run(inputs, plan.tensors))
        elif way.splits and self._splitting.acquire(blocking=False):
            try:
                return self._split(module, partial(forward, module, *args, **kwargs))
            finally:
                self._splitting.release()
        return forward(module, *args, **kwargs)

    def _way(
        self,
        module: nn.Module,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
    ) -> Planned | Plainly:
        """Also adds the call's tensors to `inputs`."""
        if (modes := keys.modes()) is None:
            return _WATCHED
        if self._splitting.locked():
            return _BUSY
        try:
            key: Hashable = modes, module.training, forward, keys.form((args, kwargs), inputs)
            if inputs and inputs[0].is_cuda:
                key = key, allows_tf32()
        except keys.Unkeyable as error:
            return Plainly(f"it was given {error}", error.splits)
        if way := self._find(module, key):
            return way
        with self._planning:
            if way := self._find(module, key):  # Another thread has just traced it.
                return way
            changed = key in self._traced
            if changed or self._traces < _FREE_TRACES:
                self._keep([entry for entry in self._entries if not entry.watch.is_obsolete()])
            if self._is_worth_tracing(key):
                return self._trace(module, key, partial(inspect, module, forward, args, kwargs))
            return Plainly(f"its {'attributes' if changed else 'shapes'} keep changing", changed)

    def _find(self, module: nn.Module, key: Hashable) -> Planned | Plainly | None:
        for entry in self._entries:
            if entry.key == key and entry.watch.holds(module):
                self._calls += 1
                if self._calls % _MOST_PATIENCE == 0:  # Tracing has paid, so it may come sooner.
                    self._patience = max(self._patience // 2, _LEAST_PATIENCE)
                return entry.way
        return None

    def _is_worth_tracing(self, key: Hashable) -> bool:
        if self._traces < _FREE_TRACES:
            return True
        if len(self._misses) > 4 * _MOST_PATIENCE:
            self._misses.clear()
        self._misses[key] += 1
        if self._misses[key] <= self._patience:
            return False
        del self._misses[key]
        self._patience = min(2 * self._patience, _MOST_PATIENCE)
        return True

    def _trace(
        self, module: nn.Module, key: Hashable, inspected: Callable[[Watch], Trace]
    ) -> Planned | Plainly:
        self._traces += 1
        self._traced.append(key)
        watch = Watch(module, self._frozen)
        way: Planned | Plainly
        try:
            found = inspected(watch)
        except Refusal as refusal:
            way = Plainly(str(refusal), True)
        except Exception as error:  # The call itself will raise it, and the next may not.
            return Plainly(f"its code raised {type(error).__name__}", False)
        else:
            # A tensor made in inference mode does not count the writes to it.
            frozen = self._frozen and not any(x.is_inference() for x in watch.tensors)
            with torch.inference_mode(False), torch.no_grad():
                plan = Plan(found, frozen)
            way = Planned(plan, can_replay(plan))
        if any(x.grad_fn for x in watch.tensors):  # An entry would keep its whole graph alive.
            return Plainly("it holds a tensor that an earlier computation made", True)
        alike = [entry for entry in self._entries if entry.key == key][_MOST_UNDER_A_KEY - 1 :]
        kept = [entry for entry in self._entries if entry not in alike]
        self._keep([_Entry(key, watch, way), *kept[: _MOST_ENTRIES - 1]])
        return way

    def _keep(self, entries: list[_Entry]) -> None:
        self._entries = entries
        plans = {entry.way.plan for entry in entries if isinstance(entry.way, Planned)}
        self.replayer.keep(plans)
        if isinstance(self.last, Planned) and self.last.plan not in plans:
            self.last = None

    def _release(self) -> None:
        self._keep([])
        self.parts.clear()

    def forget_moved(self) -> None:
        """Lets go of plans, and their memory, for tensors that have been moved or converted."""
        self._keep([entry for entry in self._entries if entry.watch.tensors_hold()])
        for part in self.parts.values():
            part.runner.forget_moved()

    def _split(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        """Runs the module's own Python as it stands, and each of its parts through the engine."""
        placed: list[tuple[dict[str, Any], _Part]] = []
        try:
            for child in _parts_of(module):
                if child not in self.parts:
                    self.parts[child] = _Part(child, self._frozen)
                attributes, part = vars(child), self.parts[child]
                part.runner.last = None
                if attributes.setdefault("forward", part) is part:
                    part.thread = threading.get_ident()
                    placed.append((attributes, part))
            return run()
        finally:
            for attributes, part in placed:
                part.thread = None
                if attributes.get("forward") is part:
                    del attributes["forward"]


def _parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """The children that hold layers, and those of the lists and dicts of modules among them."""
    if isinstance(module, nn.DataParallel):
        return
    for child in module.children():
        if isinstance(child, torch.jit.ScriptModule) or hasattr(child, private_torch.ORIGINAL):
            continue
        if type(child).forward is nn.Module.forward:
            yield from _parts_of(child)
        elif next(child.children(), None) is not None:
            yield child


class _Part:
    """Stands in for a child's `forward` while its parent's Python runs."""

    def __init__(self, child: nn.Module, frozen: bool) -> None:
        self.runner = Runner(child, frozen)
        self.thread: int | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        child = self.runner.owner()
        assert child is not None
        forward = type(child).forward
        if torch.compiler.is_compiling() or self.thread != threading.get_ident():
            return forward(child, *args, **kwargs)
        return self.runner.call(child, forward, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy that a hook makes of the child must not come back to the original."""
        child = self.runner.owner()
        assert child is not None
        return partial, (type(child).forward, child)
