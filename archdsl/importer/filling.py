"""The module of an imported spec, with the source's weights."""

from __future__ import annotations

from collections.abc import Callable, Container

import torch
from torch import Tensor, nn

from archdsl.api import Network
from archdsl.backends.pytorch.names import MODULE_ATTRIBUTES, Names
from archdsl.diagnostics import ArchError
from archdsl.importer.hollow import hollow_parameters
from archdsl.importer.listing import Step
from archdsl.importer.structure import Structured
from archdsl.ir.ops.opaque import Opaque


class _Vacancy(nn.Module):
    """Holds the place of an `extern` layer. It is hollow, and so building does not check it."""

    def __init__(self, *arguments: object) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0))

    def forward(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError


def _path(module: nn.Module, name: str, labels: Container[str]) -> str:
    """A layer's place in the module. Its name gives way to Python's, and to these `labels`."""
    parts, path = name.split("."), []
    for count, part in enumerate(parts, 1):
        is_taken = ".".join(parts[:count]) in labels and count == len(parts)
        reserved = MODULE_ATTRIBUTES | {part} if is_taken else MODULE_ATTRIBUTES
        is_numbered = part.isdigit() and hasattr(module, part)
        path.append(part if is_numbered else Names(reserved).take(part))
        module = getattr(module, path[-1], module)
    return ".".join(path)


class Filled:
    """`network` is the imported one, at any size. Its weights may be views of the source's.

    `extern` gives the module for an opaque step.
    """

    def __init__(
        self, written: Structured, network: Network, extern: Callable[[Step], nn.Module]
    ) -> None:
        opaque = [step for step in written.layers if isinstance(step.op, Opaque)]
        layers = {written.layers[step].op.name: _Vacancy for step in opaque}
        with hollow_parameters():
            self.module = network.to_torch(plain=True, layers=layers)
        own = [layer.name for layer in written.layers.values() if not layer.weights]
        labels = {name.rsplit(".", n)[0] for name in own for n in range(name.count(".") + 1)}
        paths = {
            step: _path(self.module, written.prefix(step), labels if layer.weights else ())
            for step, layer in written.layers.items()
        }
        self.origins = {path: step.scope.path for step, path in paths.items()}
        """For each layer, the source's module that it came from."""
        self._steps = {path: step for step, path in paths.items() if step.weights}
        self.shapes = [p.shape for p in self.module.parameters()]
        vacancies = {self.module.get_submodule(paths[step]): extern(step) for step in opaque}
        for path, module in list(self.module.named_modules(remove_duplicate=False)):
            if module in vacancies:
                self.module.set_submodule(path, vacancies[module])

    def converted(self, source: nn.Module) -> dict[str, Tensor]:
        """The source's tensors as they are now, under this module's keys."""
        theirs = dict([*source.named_parameters(), *source.named_buffers()])
        return {
            f"{path}.{name}": stored.convert(theirs[stored.key].detach())
            for path, step in self._steps.items()
            for name, stored in step.weights.items()
        }

    def fill(self, source: nn.Module) -> None:
        for key, value in self.converted(source).items():
            path, _, name = key.rpartition(".")
            layer = self.module.get_submodule(path)
            own = getattr(layer, name)
            if own is None or own.shape != value.shape:
                raise ArchError(
                    f"the first layer that differs is `{path}`: the source's {list(value.shape)} "
                    f"do not fit its `{name}`"
                )
            is_parameter = isinstance(own, nn.Parameter)
            setattr(layer, name, nn.Parameter(value) if is_parameter else value.clone())
