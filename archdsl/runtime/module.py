"""Runs generated source as a real Python module.

Its classes then deepcopy, pickle into a fresh process, and show their source in tracebacks and
to `inspect`, like those of a file on disk.
"""

from __future__ import annotations

import copyreg
import hashlib
import keyword
import linecache
import sys
from functools import partial
from importlib.abc import InspectLoader
from importlib.util import module_from_spec, spec_from_loader
from types import ModuleType
from typing import Any

from torch import nn

from archdsl import limits
from archdsl.backends.pytorch import generate
from archdsl.backends.pytorch.definitions import Origin
from archdsl.diagnostics import ArchError
from archdsl.engine import speed_up
from archdsl.ir.graph import Graph
from archdsl.runtime.layers import LayerFile, Layers, Workshop, find, uses_in

_GRAPHS: dict[str, Graph] = {}


class _Loader(InspectLoader):
    def __init__(self, source: str) -> None:
        self._source = source

    def get_source(self, fullname: str) -> str:
        return self._source


def build(graph: Graph, plain: bool = False, layers: Layers | None = None) -> nn.Module:
    if graph.root.params > limits.PARAMETERS:
        raise ArchError(
            f"`{graph.name}` has {graph.root.params:,} parameters, "
            f"past the limit of {limits.PARAMETERS:,} for building a module",
            "`archdsl summary` shows where they are",
        )
    uses = uses_in(graph)
    makers = {name: (layers or {})[key] for name, key in find(uses, layers).items()}
    source, class_name, names = generate(graph, plain, None)
    # Other classes make another module, so that the model's class can be called again.
    source += "".join(
        [f"# {names[name]} is the caller's {id(makers[name]):#x}.\n" for name in makers]
    )
    namespace, workshop = vars(_module(source)), Workshop(makers)
    namespace.update({names[name]: partial(workshop.make, name) for name in makers})
    try:
        model: nn.Module = namespace[class_name]()
    finally:
        namespace.update({names[name]: maker for name, maker in makers.items()})
    for use in uses:
        workshop.check(*use)
    _GRAPHS[type(model).__module__] = graph
    return model


def origins(graph: Graph, layers: Layers) -> dict[str, Origin]:
    """Where a generated file can import the layers from, once each has passed its check."""
    uses = uses_in(graph)
    keys = find(uses, layers)
    workshop, found = Workshop({name: layers[key] for name, key in keys.items()}), {}
    for use in uses:
        workshop.check(*use)
    for name, key in keys.items():
        if isinstance(layers, LayerFile):
            origin, is_there = Origin(layers.path.stem, key), "." not in layers.path.stem
            hint = "name the file as Python would, such as my_layers.py"
        else:
            origin = Origin(*[getattr(layers[key], a, "") for a in ("__module__", "__name__")])
            is_there = getattr(sys.modules.get(origin.module), origin.name, None) is layers[key]
            hint = "define it at the top level of a module"
        words = [*origin.module.split("."), origin.name]
        if not is_there or not all(w.isidentifier() and not keyword.iskeyword(w) for w in words):
            raise ArchError(f"a file cannot import the layer `{name}` from `{origin.module}`", hint)
        found[name] = origin
    return found


def graph_of(module: nn.Module) -> Graph | None:
    """The network for which a module's class was generated, if that was in this process."""
    return _GRAPHS.get(type(module).__module__)


def _module(source: str) -> ModuleType:
    name = f"archdsl_net_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = spec_from_loader(name, _Loader(source))
    assert spec
    module = module_from_spec(spec)
    module.__file__ = filename = f"{name}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec", dont_inherit=True), vars(module))

    if "_replayed" in vars(module):
        _move_to_the_engine(module)

    def reduce(instance: nn.Module) -> tuple[Any, ...]:
        return restore, (source, type(instance).__name__), instance.__getstate__()

    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, nn.Module) and value.__module__ == name:
            copyreg.pickle(value, reduce)
    return sys.modules.setdefault(name, module)


def _move_to_the_engine(module: ModuleType) -> None:
    """Switches off the fast paths that release 0.1.0 pasted into a stored model's source."""
    vars(module)["_is_eager"] = vars(module)["_is_small_inference"] = lambda x: False
    for value in list(vars(module).values()):
        if plain := getattr(getattr(value, "forward", None), "__wrapped__", None):
            value.forward = plain
            speed_up(value)


def restore(source: str, class_name: str) -> Any:
    """An empty instance for pickle to fill. Saved models name this function, so it stays."""
    return object.__new__(getattr(_module(source), class_name))
