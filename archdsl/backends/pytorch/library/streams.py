"""The containers of a model that has several streams."""

import torch
from torch import nn


class Branches(nn.ModuleList):
    """Makes streams: each module runs on the same tensor."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__(modules)

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [module(x) for module in self]


class Parallel(nn.ModuleList):
    """Runs each module on the stream at its own place."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__(modules)

    def forward(self, xs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [module(xs[i]) for i, module in enumerate(self)]


class StreamBranches(nn.ModuleList):
    """Each module makes one stream from all of them."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__(modules)

    def forward(self, xs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [module(xs) for module in self]


class StreamSequence(nn.ModuleList):
    """Runs modules that take and give streams, one after another."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__(modules)

    def forward(self, xs: list[torch.Tensor]) -> list[torch.Tensor]:
        for module in self:
            xs = module(xs)
        return xs
