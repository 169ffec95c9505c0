"""Decides how a module's call runs: by a plan, as Python around its parts' plans, or plain."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from archdsl import private_torch
from archdsl.engine.guards import key as keys
from archdsl.engine.guards.inspection import Refusal, inspect
from archdsl.engine.guards.reach import Inert
from archdsl.engine.guards.watch import Watch
from archdsl.engine.plan import Plan
from archdsl.engine.replay import Replayer, can_replay

Forward = Callable[..., Any]
"""Takes the module, and then the call's arguments."""

_MOST_ENTRIES, _MOST_UNDER_A_KEY = 32, 4
_FREE_TRACES = 8
"""Past these, a call is traced only once its like has come several times."""
_LEAST_PATIENCE, _MOST_PATIENCE = 2, 256


@dataclass(eq=False)
class Entry:
    """What one trace found, and for how long that holds. It has a plan or a refusal."""

    key: Hashable
    watch: Watch
    plan: Plan | None = None
    refusal: str = ""
    replays: bool = False


class Runner(Inert):
    """The engine's state for one module. Copies and pickles of the module start without any."""

    def __init__(self, module: nn.Module, frozen: bool = False) -> None:
        self.frozen = frozen
        self.entries: list[Entry] = []
        """The newest comes first."""
        self.parts = WeakIdKeyDictionary()
        """The _Part for each child that has run by itself."""
        self.replayer = Replayer()
        self.last: Entry | str | None = None
        """How the last call ran, or why it ran as plain."""
        # The entries hold the module's attributes, among them this runner. Breaking that cycle
        # frees the weights with the module, and not at some later collection.
        self.owner = weakref.ref(module, lambda _: self._release())
        self._planning, self._splitting = threading.RLock(), threading.Lock()
        self._traces, self._served, self._patience = 0, 0, _LEAST_PATIENCE
        self._misses: Counter[Hashable] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def call(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        modes = keys.modes()
        if modes is None or self._splitting.locked():
            self.last = "a tracer, a transform, a mode or a global hook was watching it"
            return forward(module, *args, **kwargs)
        inputs: list[Tensor] = []
        try:
            key = modes, module.training, forward, keys.form((args, kwargs), inputs)
        except keys.Unkeyable as error:
            self.last = f"it was given {error}"
            return (
                self._split(module, forward, args, kwargs)
                if error.splits
                else forward(module, *args, **kwargs)
            )
        entry = self._find(module, key) or self._trace(module, key, forward, args, kwargs)
        if isinstance(entry, str):
            self.last = entry
            return forward(module, *args, **kwargs)
        if entry is None:
            changing = any(known.key == key for known in self.entries)
            self.last = f"its {'attributes' if changing else 'input shapes'} keep changing"
            return (
                self._split(module, forward, args, kwargs)
                if changing
                else forward(module, *args, **kwargs)
            )
        self.last, self._served = entry, self._served + 1
        if self._served % _MOST_PATIENCE == 0:  # Tracing has paid, so it may be tried sooner.
            self._patience = max(self._patience // 2, _LEAST_PATIENCE)
        if (plan := entry.plan) is None:
            return self._split(module, forward, args, kwargs)
        if entry.replays:
            return plan.nested(self.replayer.call(plan, inputs))
        if not plan.is_rewritten:
            return forward(module, *args, **kwargs)
        return plan.nested(plan.run(inputs, plan.tensors))

    def _find(self, module: nn.Module, key: Hashable) -> Entry | None:
        for entry in self.entries:
            if entry.key == key and entry.watch.holds(module):
                return entry
        return None

    def _is_worth_tracing(self, key: Hashable) -> bool:
        # Checkpointing runs a pass twice, and both must save the same tensors.
        if self._traces < _FREE_TRACES or private_torch.saving_hooks():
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
        self,
        module: nn.Module,
        key: Hashable,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Entry | str | None:
        """None if the call is not worth a trace, and a reason if the trace failed."""
        with self._planning:
            if entry := self._find(module, key):  # Another thread has just made it.
                return entry
            if not self._is_worth_tracing(key):
                return None
            self._traces += 1
            entry = Entry(key, Watch(module, self.frozen))
            try:
                found = inspect(module, forward, args, kwargs, entry.watch)
            except Refusal as refusal:
                entry.refusal = str(refusal)
            except Exception as error:  # The call itself will raise it, and may not next time.
                return f"its code raised {type(error).__name__}"
            else:
                with torch.inference_mode(False), torch.no_grad():
                    entry.plan = Plan(found, self.frozen)
                entry.replays = can_replay(entry.plan)
            alike = [known for known in self.entries if known.key == key][_MOST_UNDER_A_KEY - 1 :]
            kept = [known for known in self.entries if known not in alike]
            self._keep([entry, *kept[: _MOST_ENTRIES - 1]])
            return entry

    def _keep(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.replayer.keep({entry.plan for entry in entries})
        if isinstance(self.last, Entry) and self.last not in entries:
            self.last = None

    def _release(self) -> None:
        self._keep([])
        self.last = None
        self.parts.clear()

    def forget_moved(self) -> None:
        """Lets go of plans, and their memory, for tensors that have been moved or converted."""
        self._keep([entry for entry in self.entries if entry.watch.tensors_hold()])
        for part in self.parts.values():
            part.runner.forget_moved()

    def _split(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs the module's own Python as it stands, and each of its parts through the engine."""
        if not self._splitting.acquire(blocking=False):
            return forward(module, *args, **kwargs)
        placed: list[tuple[dict[str, Any], _Part]] = []
        try:
            for child in parts_of(module):
                if child not in self.parts:
                    self.parts[child] = _Part(child, self.frozen)
                attributes, part = vars(child), self.parts[child]
                part.caller = threading.get_ident(), private_torch.saving_hooks()
                if attributes.setdefault("forward", part) is part:
                    placed.append((attributes, part))
            return forward(module, *args, **kwargs)
        finally:
            for attributes, part in placed:
                part.caller = None
                if attributes.get("forward") is part:
                    del attributes["forward"]
            self._splitting.release()


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """The children that hold layers, and those of the lists and dicts of modules among them."""
    if isinstance(module, nn.DataParallel):
        return
    for child in module.children():
        if isinstance(child, torch.jit.ScriptModule) or hasattr(child, private_torch.ORIGINAL):
            continue
        if type(child).forward is nn.Module.forward:
            yield from parts_of(child)
        elif next(child.children(), None) is not None:
            yield child


class _Part:
    """Stands in for a child's `forward` while its parent's Python runs."""

    def __init__(self, child: nn.Module, frozen: bool) -> None:
        self.runner = Runner(child, frozen)
        self.caller: tuple[int, object] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        child = self.runner.owner()
        assert child is not None
        forward = type(child).forward
        # A checkpoint inside the parent runs the child again in backward, without this stand-in.
        if torch.compiler.is_compiling() or self.caller != (
            threading.get_ident(),
            private_torch.saving_hooks(),
        ):
            return forward(child, *args, **kwargs)
        return self.runner.call(child, forward, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy that a hook makes of the child must not come back to the original."""
        child = self.runner.owner()
        assert child is not None
        return partial, (type(child).forward, child)
