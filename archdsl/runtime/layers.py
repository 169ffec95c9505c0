"""The caller's classes for a spec's `extern` layers: finding them, and holding them to the spec."""

from __future__ import annotations

import os
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

import numpy as np
import torch
from torch import nn

from archdsl.diagnostics import ArchError, did_you_mean, listed
from archdsl.ir.graph import Graph, distinct_blocks
from archdsl.ir.ops.opaque import Extern
from archdsl.ir.shapes import Ids, Shape, show

Maker: TypeAlias = Callable[..., nn.Module]
Layers: TypeAlias = Mapping[str, Maker]
Use: TypeAlias = tuple[Extern, tuple[Shape, ...]]
_BATCH = 2
_loaded: dict[str, tuple[Path, bytes]] = {}
"""By the name of its module, each file that was run here, with its text at that time."""


class LayerFile(dict[str, Maker]):
    """The classes and functions of a Python file, by their names."""

    def __init__(self, path: Path, module: ModuleType) -> None:
        names = vars(module).items()
        super().__init__({n: v for n, v in names if callable(v) and not n.startswith("_")})
        self.path = path


def load_layers(path: str | os.PathLike[str]) -> LayerFile:
    """Runs a Python file, as `--layers` does. `extern grn` finds its `grn`, `GRN` or `Grn`."""
    try:
        file, text = Path(path).resolve(), Path(path).read_bytes()
    except OSError as error:
        raise ArchError(f"cannot read `{path}`: {error.strerror}") from None
    name = file.stem
    if (known := sys.modules.get(name)) and name not in _loaded:
        if Path(getattr(known, "__file__", None) or "").resolve() == file:
            return LayerFile(Path(path), known)
        name = f"archdsl_layers_{name}"  # Another module has its name.
    if name not in sys.modules or _loaded.get(name) != (file, text):
        _run(name, file, text, path)
    return LayerFile(Path(path), sys.modules[name])


def _run(name: str, file: Path, text: bytes, shown: object) -> None:
    """As a module of that name, so that its classes pickle as if it had been imported."""
    spec = spec_from_loader(name, SourceFileLoader(name, str(file)))
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    try:
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        del sys.modules[name]
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)
        ]
        place = f", line {lines[-1]}" if lines else ""
        raise ArchError(f"`{shown}`{place} raises {_said(error)}") from error
    finally:
        sys.path.remove(str(file.parent))
    _loaded[name] = file, text


def uses_in(graph: Graph) -> list[Use]:
    """Each `extern` layer with the shapes of its inputs, without repeats."""
    found = {
        (node.target, block.shapes_of(node.inputs)): None
        for block in distinct_blocks(graph.root)
        for node in block.nodes
        if isinstance(node.target, Extern)
    }
    return [*found]


def find(uses: list[Use], layers: Layers | None) -> dict[str, str]:
    """The key in `layers` for each layer. In a file, case and underscores make no difference."""
    if layers is not None and not isinstance(layers, Mapping):
        raise ArchError(
            f"`layers` must be a dict or the path of a Python file, not {type(layers).__name__}",
            'as in `layers={"grn": GRN}`',
        )
    given, keys = layers or {}, dict[str, str]()
    names = dict.fromkeys([op.name for op, _ in uses])
    for name in names:
        alike = [
            key for key in given if isinstance(given, LayerFile) and _folded(key) == _folded(name)
        ]
        if name in given or len(alike) == 1:
            keys[name] = name if name in given else alike[0]
            if not callable(given[keys[name]]) or isinstance(given[keys[name]], nn.Module):
                raise ArchError(
                    f"`{name}` is given an object of type {type(given[keys[name]]).__name__}",
                    "pass its class, or a function that builds it from the channels and arguments",
                )
        elif alike:
            both = listed(f"`{key}`" for key in alike)
            raise ArchError(
                f"{both} could each be the layer `{name}`", f"add `{name} = …` to the file"
            )
    if missing := [name for name in names if name not in keys]:
        raise _missing(missing, given)
    return keys


def _missing(names: list[str], given: Layers) -> ArchError:
    what = f"layer{'s' * (len(names) > 1)} {listed(f'`{name}`' for name in names)}"
    near = did_you_mean(names[0], map(str, given))
    if isinstance(given, LayerFile):
        return ArchError(
            f"`{given.path}` has no class for the {what}", near or "define or import it there"
        )
    hint = f'pass `--layers my_layers.py`, or `to_torch(layers={{"{names[0]}": YourClass}})`'
    return ArchError(
        f"no class is given for the {what}, which the spec declares `extern`", near or hint
    )


def _folded(name: str) -> str:
    return name.lower().replace("_", "")


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


class Workshop:
    """Builds the caller's layers, and keeps one of each kind to `check`."""

    def __init__(self, makers: Layers) -> None:
        self._makers = makers
        self._made: dict[tuple[object, ...], nn.Module] = {}

    def make(self, name: str, *arguments: object) -> nn.Module:
        try:
            layer = self._makers[name](*arguments)
        except Exception as error:
            raise ArchError(
                f"building `{self._call(name, arguments)}` for `{name}` raises {_said(error)}",
                "it gets the input's channels, and then the spec's arguments in their order",
            ) from error
        if not isinstance(layer, nn.Module):
            raise ArchError(
                f"`{self._call(name, arguments)}` gives {type(layer).__name__}, "
                f"but the layer `{name}` must be an nn.Module"
            )
        self._made.setdefault((name, *arguments), layer)
        return layer

    def _call(self, name: str, arguments: tuple[object, ...]) -> str:
        shown = getattr(self._makers[name], "__name__", name)
        return f"{shown}({', '.join(map(repr, arguments))})"

    def check(self, op: Extern, shapes: tuple[Shape, ...]) -> None:
        """Runs the layer once. Its statistics and the random state are as before."""
        arguments = (shapes[0].channels, *op.arguments.values())
        layer = self._made.get((op.name, *arguments)) or self.make(op.name, *arguments)
        subject, given = f"`{self._call(op.name, arguments)}`", listed(map(show, shapes))
        like = next((p for p in layer.parameters() if p.is_floating_point()), torch.empty(0))
        try:
            with _untouched(layer, like.device), torch.no_grad():
                result = layer(*[_example(shape, like) for shape in shapes])
        except Exception as error:
            if like.is_meta:  # It may need values.
                return
            raise ArchError(f"{subject} cannot run on {given}: it raises {_said(error)}") from error
        if not isinstance(result, torch.Tensor):
            raise ArchError(f"{subject} gives {type(result).__name__}, and not one tensor")
        if result.shape != (_BATCH, *op.shapes[0]):
            batch = result.shape[:1] == (_BATCH,)
            raise ArchError(
                f"{subject} takes {given} to {show(result.shape[batch:]) or 'a number'}"
                f"{'' if batch else f' for a batch of {_BATCH}'}, "
                f"but `extern {op.name}` declares {show(op.shapes[0])}",
                f"change the class, or give a chain of that shape: `extern {op.name}(…) = …`",
            )
        count = sum(p.numel() for p in layer.parameters())
        if op.states_params and count != op.parameters:
            warnings.warn(
                f"{subject} has {count:,} parameters, but the spec counts {op.parameters:,}; "
                f"end `extern {op.name}` with `, params = …`",
                stacklevel=4,
            )


def _example(shape: Shape, like: torch.Tensor) -> torch.Tensor:
    if isinstance(shape, Ids):
        return like.new_zeros(_BATCH, *shape, dtype=torch.long)
    return torch.rand(_BATCH, *shape, dtype=like.dtype, device=like.device)


@contextmanager
def _untouched(layer: nn.Module, device: torch.device) -> Iterator[None]:
    modes = {module: module.training for module in layer.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
        if not isinstance(buffer, nn.UninitializedBuffer)
    ]
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            layer.eval()
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for module, mode in modes.items():
            module.training = mode
        for module, name, buffer, before in buffers:
            setattr(module, name, buffer)
            buffer.detach().copy_(before)
