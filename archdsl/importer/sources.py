"""The model that a command names: in a file, in a Python module, in timm or in torchvision."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from archdsl.api import parse
from archdsl.diagnostics import ArchError, did_you_mean, listed
from archdsl.importer.failures import failure, running
from archdsl.importer.hollow import Hollow, hollow_parameters
from archdsl.importer.subject import Subject
from archdsl.ir.shapes import Ids, Shape, written
from archdsl.runtime.layers import load_layers

_BATCH = 2
_VIDEO_FRAMES, _SIDE = 16, 224


class TooLarge(ArchError):
    """A model has more parameters than may be made."""


class ModelSource:
    """`inputs` are shapes as a spec writes them, each with `NAME=` if it is a keyword argument.

    `arguments` go to the class or function that builds the model.
    """

    def __init__(
        self, text: str, inputs: Sequence[str] = (), arguments: Mapping[str, Any] | None = None
    ) -> None:
        self.text, self._arguments = text, dict(arguments or {})
        self._home, _, self._name = text.rpartition(":")
        self._inputs = [_input(each) for each in inputs]
        self.path = os.path.realpath(self._home) if self._home.endswith(".py") else None
        """The file that it is read from, if that is named."""

    @contextmanager
    def opened(self) -> Iterator[Callable[[int | None], Subject]]:
        """Runs its file or imports its module, and gives what builds it.

        That takes the most parameters to make, or None for hollow ones. It may raise TooLarge.
        """
        folder, argv = os.path.dirname(self.path) if self.path else os.getcwd(), sys.argv
        is_own = self._home not in ("timm", "torchvision")
        sys.path[:0], sys.argv = [folder] * is_own, [self._home]
        try:
            with running(f"importing `{self._home}`"):
                maker = self._own() if is_own else self._registered()
            yield partial(self._subject, maker)
        finally:
            sys.argv = argv
            if is_own and folder in sys.path:
                sys.path.remove(folder)

    def _own(self) -> Any:
        first, *rest = self._name.split(".")
        if self.path:
            try:
                names: Mapping[str, object] = load_layers(self._home)
            except ArchError as error:
                if (cause := error.__cause__) is None:
                    raise
                hint = None
                if isinstance(cause, ImportError) and "relative import" in str(cause):
                    module = Path(self._home).stem
                    hint = f"name it by its package, as in `package.{module}:{self._name}`"
                raise failure(f"running `{self._home}`", cause, hint) from cause
            found = names.get(first)
        else:
            try:
                module_object = import_module(self._home)
            except ModuleNotFoundError as error:
                if not f"{self._home}.".startswith(f"{error.name}."):
                    raise
                near = did_you_mean(self._home, ["timm", "torchvision"])
                raise ArchError(
                    f"there is no Python module `{self._home}`",
                    near or f"a file goes by its path, as in `my_model.py:{self._name}`",
                ) from None
            names, found = vars(module_object), getattr(module_object, first, None)
        for name in rest:
            found = getattr(found, name, None)
        if not callable(found):
            models = [
                f"`{name}`"
                for name, value in names.items()
                if isinstance(value, type) and issubclass(value, nn.Module)
            ]
            raise ArchError(
                f"`{self._home}` has no class, function or model `{self._name}`",
                did_you_mean(self._name, names)
                or (f"it has {listed(models[-8:])}" if models else None),
            )
        return found

    def _registered(self) -> Callable[..., nn.Module]:
        home, name = self._home, self._name
        if find_spec(home) is None:
            raise ArchError(f"`{self.text}` needs {home}", f"install it: `pip install {home}`")
        library = import_module("timm" if home == "timm" else "torchvision.models")
        known = library.list_models()
        if name.partition(".")[0] not in known or (home != "timm" and "." in name):
            raise ArchError(f"{home} has no model `{name}`", did_you_mean(name, known))
        if home == "timm":
            return lambda **given: library.create_model(name, **given)
        builder: Callable[..., nn.Module] = library.get_model_builder(name)
        if "weights_backbone" in inspect.signature(builder).parameters:  # It would download them.
            self._arguments.setdefault("weights_backbone", None)
        return builder

    def _subject(self, maker: Any, most: int | None) -> Subject:
        if isinstance(maker, nn.Module) and self._arguments:
            raise ArchError(f"`{self.text}` is a model already, and so takes no `--arg`")
        model = maker
        if not isinstance(maker, nn.Module):
            try:
                with running(f"building `{self.text}`"), ExitStack() as stack:
                    if most is not None:
                        stack.enter_context(_at_most(most, self.text))
                    else:
                        stack.enter_context(hollow_parameters())
                        stack.enter_context(Hollow(torch.device("cpu"), guesses=0))
                    model = maker(**self._arguments)
            except ArchError as error:
                if isinstance(error.__cause__, TypeError) and "argument" in str(error.__cause__):
                    hint = "give the constructor its arguments with `--arg NAME=VALUE`"
                    error.diagnostics = (error.diagnostics[0]._replace(hint=hint),)
                raise
        if not isinstance(model, nn.Module):
            raise ArchError(f"`{self.text}` gives a {type(model).__name__}, and not an nn.Module")
        inputs = self._inputs or [("", self._own_input(model))]
        examples = [(name, _example(shape)) for name, shape in inputs]
        if not any(name for name, _ in examples):
            return Subject(model, [x for _, x in examples])
        free = iter(inspect.signature(model.forward).parameters)
        return Subject(model, {name or next(free, ""): x for name, x in examples})

    def _own_input(self, model: nn.Module) -> Shape:
        if self._home == "timm":
            channels, *sides = vars(model)["pretrained_cfg"]["input_size"]
            size = self._arguments.get("img_size", sides)
            sides = [size, size] if isinstance(size, int) else size
            return written((self._arguments.get("in_chans", channels), *sides))
        weights = import_module("torchvision.models").get_model_weights(self._name)
        chosen = self._arguments.get("weights")
        stated = (weights.verify(chosen) or next(iter(weights))).transforms
        options = getattr(stated, "keywords", {})
        size = getattr(model, "image_size", options.get("crop_size", options.get("resize_size")))
        if isinstance(size, tuple):
            return written((3, _VIDEO_FRAMES, *size))
        return written((3, size or _SIDE, size or _SIDE))


def _at_most(most: int, text: str) -> RemovableHandle:
    """Stops a constructor as soon as it is past the limit."""
    sizes: dict[int, int] = {}
    total = 0

    def count(module: nn.Module, name: str, value: nn.Parameter) -> None:
        nonlocal total
        if type(value) is nn.Parameter and not value.is_meta and id(value) not in sizes:
            total += sizes.setdefault(id(value), value.numel())
        if total > most:
            raise TooLarge(
                f"`{text}` is past the limit of {most:,} parameters for proving a spec",
                "`draw` and `summary` need no weights",
            )

    return register_module_parameter_registration_hook(count)


def _input(text: str) -> tuple[str, Shape]:
    name, _, shape = text.rpartition("=")
    network = parse("network N {\n  input [1]\n  identity\n}", input=shape)
    return name.strip(), network.ir.input_shapes[0]


def _example(shape: Shape) -> Tensor:
    """Ids are ones, which any embedding has and any mask lets through."""
    if isinstance(shape, Ids):
        return torch.ones(_BATCH, *shape, dtype=torch.long)
    return torch.rand(_BATCH, *shape, generator=torch.Generator().manual_seed(0))
