"""Replaying a network's passes as CUDA graphs, where launching kernels is what takes
the time.

A replay runs the kernels that the ordinary call would have launched. Any call that
differs from the recorded one, or that something is watching, runs as it always would.
"""

from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from archdsl.runtime.kernels.replay_record import _Recording
from archdsl.runtime.kernels.replay_watch import _THREADING, _replay_key, _ReplayWatch

# Beside the modules and not on them, so that copying and pickling never meet a graph.
_REPLAYERS: Any = WeakIdKeyDictionary()


class _Replayer:
    """Decides when one module's calls are recorded, replayed and forgotten."""

    MOST_RECORDINGS = 4

    def __init__(
        self, forward: Any, own: set[type], rewrites: tuple[Any, ...] = ()
    ) -> None:
        self.forward, self.own = forward, own
        self.candidates = [*(rewrite(forward) for rewrite in rewrites), forward]
        # The least recently used comes first.
        self.recordings: dict[Any, _Recording] = {}
        self.recent: list[Any] = []
        self.patience = 3

    def back_off(self) -> None:
        """Waits longer before the next recording, so that few are wasted."""
        self.recent.clear()
        self.patience = min(2 * self.patience, 200)

    def forget(self, key: Any) -> None:
        del self.recordings[key]
        self.back_off()

    def record(self, root: nn.Module, inputs: list[Any], names: tuple[str, ...]) -> Any:
        # A thread that waited for the whole device during a capture would get an error.
        if sum(not thread.daemon for thread in _THREADING.enumerate()) > 1:
            return None
        count = len(inputs) - len(names)
        for candidate in self.candidates:

            def run(twin: nn.Module, values: Any, forward: Any = candidate) -> Any:
                named = dict(zip(names, values[count:], strict=True))
                return forward(twin, *values[:count], **named)

            # A fault in the pass itself is raised again by the ordinary call.
            try:
                watch = _ReplayWatch(root)
                if watch.is_steady(root, self.own):
                    return _Recording(root, watch, run, inputs)
            except (RuntimeError, AttributeError, LookupError, TypeError, ValueError):
                continue
        return None

    def find(self, root: nn.Module, key: Any, inputs: list[Any], names: Any) -> Any:
        """The call's recording, made now if such calls have become usual, or None."""
        if key in self.recordings:
            if self.recordings[key].watch.holds(root):
                self.recordings[key] = self.recordings.pop(key)
                return self.recordings[key]
            self.forget(key)
        # A much larger batch may need the memory that the recordings hold.
        elements = sum(x.numel() for x in inputs if x is not None)
        for other, held in list(self.recordings.items()):
            if held.size * elements / held.elements > held.capacity / 2:
                self.forget(other)
        self.recent = [*self.recent[-4 * self.patience :], hash(key)]
        if self.recent.count(hash(key)) <= self.patience:
            return None
        if len(self.recordings) == self.MOST_RECORDINGS:
            self.forget(next(iter(self.recordings)))
        recording = self.record(root, inputs, names)
        if recording is None:
            self.back_off()
        else:
            self.recordings[key] = recording
        return recording

    def call(self, root: nn.Module, key: Any, args: Any, kwargs: Any) -> Any:
        inputs, names = [*args, *kwargs.values()], tuple(kwargs)
        recording = self.find(root, (key, names, root.training), inputs, names)
        if recording is not None and recording.is_ready():
            return recording.forward(inputs)
        return self.forward(root, *args, **kwargs)


def _replayed(network: Any, *rewrites: Any) -> Any:
    """Makes a network class replay its repeated CUDA calls.

    It trusts the classes that its file has defined so far to do nothing but tensor
    operations. Remove it if you add Python that must run on every call, such as a
    `print`. Each of `rewrites` turns `forward` into an equivalent that is recorded
    instead, if it can be.
    """
    forward, convert = network.forward, network._apply
    own = {value for value in forward.__globals__.values() if isinstance(value, type)}

    def replay(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        key = _replay_key([*args, *kwargs.values()])
        if key is None:
            return forward(self, *args, **kwargs)
        if self not in _REPLAYERS:
            _REPLAYERS[self] = _Replayer(forward, own, rewrites)
        return _REPLAYERS[self].call(self, key, args, kwargs)

    def _apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Moving or converting the parameters frees the recordings."""
        convert(self, *args, **kwargs)
        recordings = _REPLAYERS[self].recordings if self in _REPLAYERS else {}
        if not all(recording.watch.is_in_place() for recording in recordings.values()):
            del _REPLAYERS[self]
        return self

    replay.__dict__["__wrapped__"], replay.__doc__ = forward, forward.__doc__
    replay.__name__, replay.__qualname__ = forward.__name__, forward.__qualname__
    network.forward, network._apply = replay, _apply
    return network


def _replayed_function(function: Any) -> Any:
    """`function`, with its repeated CUDA calls replayed.

    The caller vouches that it depends only on its arguments and on tensors that it
    keeps alive, and that it gives a tensor or a tuple of them.
    """
    root, replayer = nn.Module(), _Replayer(lambda _, *inputs: function(*inputs), set())

    def replay(*inputs: Any) -> Any:
        key = _replay_key(list(inputs))
        if key is None:
            return function(*inputs)
        return replayer.call(root, key, inputs, {})

    return replay
