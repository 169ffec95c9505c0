"""What a `forward` may use and still be planned. Anything else makes it run as plain PyTorch."""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import itertools
import math
import operator
import typing
from collections.abc import Iterable
from functools import cache
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    NoneType,
    NotImplementedType,
    SimpleNamespace,
)

import torch

from archdsl import private_torch
from archdsl.capture import Call, Value


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _words(
    """abs add celu clamp clamp_max clamp_min clip cos div elu eq erf exp floor ge gelu gt
    hardsigmoid hardswish hardtanh le leaky_relu log log1p logsigmoid lt masked_fill maximum
    minimum mish mul ne neg pow reciprocal relu relu6 round rsqrt rsub selu sigmoid sign silu sin
    softplus softsign sqrt square sub tanh threshold true_divide where
    __eq__ __pow__ __rpow__ __rsub__ __rdiv__ __rtruediv__ __and__ __or__ __invert__
    __floordiv__ remainder"""
)
"""Functions that broadcast their operands and work value by value. In-place forms count too."""
_INDEXING = _words(
    """__getitem__ __setitem__ cat concat copy cross_entropy embedding gather index_select
    multi_head_attention_forward scaled_dot_product_attention scatter stack type_as to
    expand_as view_as reshape_as meshgrid"""
)
"""Functions that take integer tensors, with results whose shapes do not depend on the values."""
_OTHERS = _words(
    """T mT adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d addcmul addmm alpha_dropout amax amin arange argmax
    argmin avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bernoulli bfloat16 bmm bool
    broadcast_to channel_shuffle chunk clone contiguous conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d cumsum data detach double dropout dropout1d dropout2d
    dropout3d einsum empty empty_like expand eye fill flatten flip float fold full full_like glu
    grid_sample group_norm half instance_norm int interpolate layer_norm linalg_norm
    linalg_vector_norm linear linspace local_response_norm log_softmax logsumexp long matmul max
    max_pool1d max_pool2d max_pool3d mean min mm movedim narrow new_empty new_full
    new_ones new_zeros norm normal normalize ones ones_like outer pad permute pixel_shuffle
    pixel_unshuffle prelu rand rand_like randint randn randn_like repeat reshape rms_norm roll
    select softmax split squeeze std std_mean sum t tensor tile topk transpose tril triu type
    unbind unflatten unfold uniform unsqueeze var var_mean view zero zeros zeros_like"""
)
_HOST_READS = _words("__bool__ __int__ __float__ __index__ item tolist numpy __array__ __repr__")


def plain_name(name: str) -> str:
    """A function's name, without the `_` of an in-place form."""
    return name if name.endswith("__") else name.removesuffix("_")


def objection(call: Call) -> str | None:
    """Why a plan cannot hold the call, or None if it can."""
    name, inputs = plain_name(call.name), call.inputs
    if name in _HOST_READS:
        return "reads the values in a tensor"
    if not (name in ELEMENTWISE or name in _INDEXING or name in _OTHERS):
        called = call.name or getattr(call.function, "__name__", "a function")
        return f"calls `{called}`, which the engine does not know"
    if any(call.kwargs.get(name) is not None for name in ("out", "max_norm")):
        return f"has `{name}` write to one of its arguments"
    if any(value.overwritten for value in inputs):
        return "reads a tensor that was changed through another view of it"
    if (name == "where" and len(call.args) + len(call.kwargs) == 1) or any(
        _may_decide_a_shape(name, value, place) for place, value in enumerate(inputs)
    ):
        return f"lets the values in a tensor decide the shape that `{name}` gives"
    return None


def _may_decide_a_shape(name: str, value: Value, place: int) -> bool:
    if name in ("arange", "linspace", "tensor", "zeros", "ones", "empty", "full", "eye"):
        return True
    if name.startswith("rand") and not name.endswith("_like"):
        return True
    if place == 0 or name in ELEMENTWISE:
        return False
    if value.dtype.is_floating_point:
        return not value.shape or name == "interpolate"
    if name.endswith("item__"):  # A mask, or the bound of a slice.
        return value.dtype in (torch.bool, torch.uint8) or math.prod(value.shape) == 1
    return name not in _INDEXING or not value.shape


SCALARS = frozenset(
    {NoneType, bool, int, float, complex, str, bytes, range, EllipsisType, NotImplementedType}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
"""Types whose instances never change, and hold nothing that does."""
CONTAINERS = frozenset({list, set, dict, collections.OrderedDict})
BUILTIN_BASES = frozenset(
    {object, tuple, *CONTAINERS, SimpleNamespace, typing.Generic, private_torch.TENSOR_BASE}
)
"""The classes written in C from which a class of the model's may derive."""
_TRUSTED_FILES = frozenset(
    {"<frozen abc>", enum.__file__, typing.__file__, torch.nn.parameter.__file__}
)
_ABC_FILE = Iterable.__iter__.__code__.co_filename


def is_trusted(code: CodeType) -> bool:
    """Whether the code only answers `isinstance`, or looks up a member of an enumeration."""
    return code.co_filename in _TRUSTED_FILES or (
        code.co_filename == _ABC_FILE and code.co_name in ("__subclasshook__", "_check_methods")
    )


def _members(home: object, names: str | None = None) -> Iterable[object]:
    return [getattr(home, name) for name in (dir(home) if names is None else names.split())]


@cache
def native() -> dict[int, object]:
    """By id, the functions and classes written in C whose results follow from their arguments, or
    from the key of the call."""
    homes = math, *private_torch.OPERATOR_HOMES
    members = [
        *(m for home in homes for m in _members(home) if isinstance(m, BuiltinFunctionType)),
        *(*private_torch.QUERIES, *SCALARS, *BUILTIN_BASES, tuple.__new__),
        *_members(
            builtins,
            """abs all any callable divmod enumerate filter frozenset getattr hasattr isinstance
            issubclass iter len map max min next pow reversed round slice sorted sum super type
            zip""",
        ),
        *_members(operator, "add floordiv getitem index itemgetter mul sub truediv"),
        *_members(itertools, "accumulate chain islice pairwise product repeat"),
        *_members(functools, "partial reduce"),
        *_members(torch, "finfo iinfo get_default_dtype is_grad_enabled"),
        *_members(torch, "get_autocast_dtype is_autocast_enabled"),
    ]
    return {id(member): member for member in members}
