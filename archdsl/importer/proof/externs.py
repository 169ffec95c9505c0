"""In a proof, an `extern` layer gives what the source's module gave on the same input."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from archdsl.capture import leaves
from archdsl.importer.fallback import Port
from archdsl.importer.listing import Step
from archdsl.importer.sealing import intercept
from archdsl.importer.subject import named_tensors
from archdsl.runtime.weights.comparison import relative


class _Use(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]


class Replays:
    """`worst` is how far an `extern`'s input was from the source's, since `record` was called."""

    def __init__(self, ports: Mapping[Step, Port]) -> None:
        self._ports = ports
        self._uses: dict[nn.Module, list[_Use]] = {}
        self.worst = 0.0

    def layer(self, step: Step) -> nn.Module:
        return _Replay(partial(self._replay, self._ports[step]))

    def record(self) -> None:
        """Until the model is no longer borrowed."""

        def noted(uses: list[_Use], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            inputs = [x.clone() for x in leaves((args, kwargs), Tensor)]
            result = call(*args, **kwargs)
            uses.append(_Use(inputs, [y.clone() for y in named_tensors(result).values()]))
            return result

        self._uses, self.worst = {port.module: [] for port in self._ports.values()}, 0.0
        for module, uses in self._uses.items():
            intercept(module, partial(noted, uses))

    def _replay(self, port: Port, *inputs: Tensor) -> Tensor:
        def distance(use: _Use) -> float:
            given = [*map(_batch_first, use.inputs, port.ends.inputs)]
            return max(
                min((relative(x, y) for y in given if x.shape == y.shape), default=math.inf)
                for x in inputs
            )

        use = min(self._uses[port.module], key=distance)
        self.worst = max(self.worst, distance(use))
        return _batch_first(use.outputs[port.place], port.ends.outputs[port.place]).clone()


def _batch_first(x: Tensor, axis: int) -> Tensor:
    return x.movedim(axis, 0).contiguous()


class _Replay(nn.Module):
    def __init__(self, replay: Callable[..., Tensor]) -> None:
        super().__init__()
        self._replay = replay

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._replay(*inputs)
