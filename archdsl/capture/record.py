"""What a trace holds: calls of torch functions, and the tensors between them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_Leaf = TypeVar("_Leaf")


@dataclass(eq=False)
class Value:
    """A tensor's contents between two writes. An in-place call gives its tensor a new Value."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    tensor: Tensor | None = None
    """The tensor itself if the pass found it there, as it does a parameter or a buffer."""
    name: str = ""
    """The state dict key of a parameter or a buffer."""
    base: Value | None = None
    """The first Value in the same memory, for a view or the result of an in-place call."""
    overwritten: bool = False
    """Whether a later call writes to its memory."""

    @classmethod
    def of(cls, x: Tensor) -> Value:
        strides = x.stride() if x.layout is torch.strided else ()
        return cls(tuple(x.shape), strides, x.dtype, x.device, x.requires_grad)

    @property
    def root(self) -> Value:
        """The Value that owns its memory."""
        return self.base or self

    def __repr__(self) -> str:
        return f"<{self.name or str(self.dtype).removeprefix('torch.')} {list(self.shape)}>"


@dataclass(eq=False)
class Scope:
    """One call of a module. `path` is its dotted name in the traced module, whose own is empty.

    A module that is not registered in the traced one has the path of its caller.
    """

    path: str
    module: nn.Module
    parent: Scope | None


@dataclass(eq=False)
class Call:
    """`function(*args, **kwargs)`, with a Value in the place of each tensor.

    `name` is the function's own, such as `conv2d`, `add_` or `__getitem__`, or that of the tensor
    attribute that was read. It is empty for a function that is not torch's.
    """

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scope: Scope
    written: tuple[Value, ...] = ()
    """The inputs that it overwrites."""
    outputs: tuple[Value, ...] = ()
    """The tensors in its result. There are none if it gives a number, as `item` does."""

    @property
    def inputs(self) -> tuple[Value, ...]:
        """Every tensor among the arguments, in order."""
        return tuple(leaves((self.args, self.kwargs), Value))


@dataclass(eq=False)
class Trace:
    """`result` is what the module returned, with a Value in the place of each tensor.

    Calls that only read a tensor's shape or type, or that give their input back as it is, as
    dropout does in evaluation, are left out.
    """

    inputs: tuple[Value, ...]
    calls: list[Call]
    result: Any

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(leaves(self.result, Value))


def leaves(tree: object, kind: type[_Leaf]) -> Iterator[_Leaf]:
    """The items of a kind in nested tuples, lists, dicts and slices, in order."""
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    if isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item, kind)
    elif isinstance(tree, kind):
        yield tree


def substituted(tree: Any, kind: type[_Leaf], change: Callable[[_Leaf], object]) -> Any:
    """A copy of nested containers, with `change(item)` for each item that `leaves` gives.

    Named tuples and ordered dicts keep their class. Other subclasses become the builtin.
    """
    if isinstance(tree, slice):
        return slice(*substituted((tree.start, tree.stop, tree.step), kind, change))
    if isinstance(tree, dict):
        items = {key: substituted(item, kind, change) for key, item in tree.items()}
        return OrderedDict(items) if type(tree) is OrderedDict else items
    if isinstance(tree, tuple | list):
        parts = [substituted(item, kind, change) for item in tree]
        if isinstance(tree, list):
            return parts
        if type(tree).__module__ in ("torch", "torch.return_types"):
            return type(tree)(parts)
        return tuple.__new__(type(tree) if hasattr(tree, "_fields") else tuple, parts)
    return change(tree) if isinstance(tree, kind) else tree
