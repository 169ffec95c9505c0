"""Building and running a module without the values of its weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from archdsl.capture import leaves, substituted
from archdsl.capture.tracer import FACTS, name_of

_FILLED = frozenset(
    "new_zeros new_ones new_full new_tensor zeros_like ones_like full_like".split()  # noqa: SIM905
)
_STARTS = frozenset(
    "uniform_ normal_ kaiming_uniform_ erfinv_ clamp_ fill_ zero_ constant_".split()  # noqa: SIM905
)
"""They only write values, which torch is slow to find out on the meta device."""
_BLANK = frozenset(["empty", "zeros", "ones", "rand", "randn"])
_LARGEST_BUFFER = 2**26
"""In a constructor, a blank tensor with more values is taken for a parameter, and never made."""
_SAME_TENSOR = frozenset(["to", "type_as", "cpu", "cuda"])


@contextmanager
def hollow_parameters() -> Iterator[None]:
    """Modules that are built here get parameters on the meta device, and real buffers.

    `torch.device("meta")` would empty the tables that a constructor computes, too.
    """

    def empty(module: nn.Module, name: str, value: nn.Parameter) -> None:
        if type(value) is nn.Parameter and not value.is_meta:  # In place, as it may be tied.
            hollow = nn.Parameter(torch.empty_like(value, device="meta"), value.requires_grad)
            torch.utils.swap_tensors(value, hollow)

    with register_module_parameter_registration_hook(empty):
        yield


class Hollow(TorchFunctionMode):
    """Whatever depends on a parameter is computed on the meta device, and all else for real.

    So a pass costs next to nothing, and masks and tables still have their values. Hollow tensors
    claim to be on `device`. Where the code asks for the value of one, it gets a made-up value,
    but no more than `guesses` times in a pass: such values may never end a loop. A constructor
    gets none.
    """

    def __init__(self, device: torch.device, guesses: int = 10_000) -> None:
        super().__init__()
        self._device, self._guesses, self._most = device, guesses, guesses
        self._generator = torch.Generator().manual_seed(0)
        self._results: dict[object, object] = {}
        self._stale: dict[int, torch.UntypedStorage] = {}
        """Real memory into which something hollow was written."""

    def __enter__(self) -> Hollow:
        self._guesses, self._stale = self._most, {}
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def _is_hollow(self, x: Tensor) -> bool:
        if x.is_meta or isinstance(x, nn.Parameter):
            return True
        return bool(self._stale) and id(x.untyped_storage()) in self._stale

    def _guess(self, x: Tensor) -> Tensor:
        if not self._is_hollow(x):
            return x
        drawn = torch.rand(x.shape, generator=self._generator, device="cpu")
        return (drawn < 0.5 if x.dtype is torch.bool else drawn).to(self._device, x.dtype)

    def _on_meta(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Torch works out many shapes in Python, so a call that makes new tensors runs once."""
        key = (
            func,
            repr(substituted((args, kwargs), Tensor, lambda x: (x.shape, x.stride(), x.dtype))),
        )
        if key in self._results:
            return substituted(self._results[key], Tensor, _another)
        if "grouped_mm" in name_of(func):  # On meta, it takes only the types that a GPU does.
            return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0])
        result = func(*args, **kwargs)
        made = result if type(result) is tuple else (result,)
        if all(type(y) is Tensor and y.is_meta and y.layout is torch.strided for y in made):
            given = {id(x.untyped_storage()) for x in leaves((args, kwargs), Tensor)}
            if len({id(y.untyped_storage()) for y in made} - given) == len(made):
                self._results[key] = substituted(result, Tensor, _another)
        return result

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in FACTS and args and isinstance(args[0], Tensor):
            return self._device if name == "device" and args[0].is_meta else func(*args, **kwargs)
        tensors = list(leaves((args, kwargs), Tensor))
        if name in _BLANK and not self._most:
            blank = func(*args, **kwargs | {"device": "meta"})
            return blank if blank.numel() > _LARGEST_BUFFER else func(*args, **kwargs)
        if not any(map(self._is_hollow, tensors)):
            return func(*args, **kwargs)
        if name in _STARTS and tensors[0].is_meta:
            return tensors[0]
        if name in _FILLED:
            return func(*args, **kwargs | {"device": kwargs.get("device") or self._device})
        if name in _SAME_TENSOR:
            types_given = [*[x.dtype for x in tensors[1:]], *leaves((args, kwargs), torch.dtype)]
            return args[0].to(*types_given[:1], copy=kwargs.get("copy", False))
        twins = {id(x): x if x.is_meta else x.detach().to("meta") for x in tensors}
        positional, named = substituted((args, kwargs), Tensor, lambda x: twins[id(x)])
        try:
            result = self._on_meta(func, positional, named)
        except (RuntimeError, TypeError) as error:
            self._guesses -= 1
            if not _needs_values(error) or self._guesses < 0:
                raise
            positional, named = substituted((args, kwargs), Tensor, self._guess)
            return func(*positional, **named)
        first = tensors[0]
        if (
            not first.is_meta
            and not isinstance(first, nn.Parameter)
            and (name == "__setitem__" or result is twins[id(first)])
        ):
            self._stale[id(first.untyped_storage())] = first.untyped_storage()
        return next((x for x in tensors if result is twins[id(x)]), result)


def _another(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _needs_values(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or "meta" in str(error).lower()
