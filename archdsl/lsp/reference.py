"""Help for what no spec declares: layers, functions, attributes and keywords."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

from archdsl.ir.op import Op
from archdsl.ir.ops import OPS
from archdsl.lsp.symbols import Kind, Symbol


def _symbols(kind: Kind, docs: dict[str, str]) -> dict[str, Symbol]:
    """From signatures, each of which starts with its name."""
    symbols = {}
    for signature, doc in docs.items():
        name = signature.partition("(")[0].partition(" ")[0]
        parameters = [Symbol(p.partition(" ")[0], "parameter", p) for p in _listed(signature)]
        symbols[name] = Symbol(name, kind, signature, doc, parameters=tuple(parameters))
    return symbols


def _listed(signature: str) -> Iterator[str]:
    """The parameters that can be named. One that takes any number of arguments has none."""
    name, _, inside = signature.removesuffix(")").partition("(")
    if inside and " " not in name and "…" not in inside:
        yield from inside.split(", ")


def _layer(op: type[Op]) -> Symbol:
    symbol = _symbols("layer", {op.signature(): inspect.getdoc(op) or ""})[op.name]
    meanings = {name: option.kind.meaning for name, option in op.options.items()}
    parameters = [
        p._replace(doc=f"For `{op.name}`: {meanings.get(p.name, 'a label or a chain')}.")
        for p in symbol.parameters
    ]
    return symbol._replace(parameters=() if op.branches else tuple(parameters))


_INTRINSICS = {
    "ids(count)": "As an `input`: a sequence of token ids, for `embedding`.",
    "residual(body, shortcut = identity)": "The body in braces plus the shortcut. A shortcut block "
    "is handed the `channels` and the `stride` of the body.",
    "identity": "Passes its input on.",
    "none": "As the shortcut of a `residual`: no shortcut, which gives the plain network.",
}
_REDUCES = (
    " of some numbers or of a list, and of tensors value by value. "
    'As a step, `{}("channels")` reduces over the axes that it names, as `mean` does.'
)
_FUNCTIONS = {
    "floor(value, multiple = 1)": "Rounds down to a multiple.",
    "ceil(value, multiple = 1)": "Rounds up to a multiple.",
    "round(value, multiple = 1)": "Rounds to the nearest multiple. Halves go up.",
    "min(a, b, …)": "The smallest" + _REDUCES.format("min"),
    "max(a, b, …)": "The largest" + _REDUCES.format("max"),
    "sum(a, b, …)": "The total" + _REDUCES.format("sum"),
    "abs(value)": "A number without its sign, or each value of a tensor.",
    "log(value)": "The natural logarithm of a number, or of each value of a tensor. "
    "It is approximate: round it to get a whole number.",
    "sqrt(value)": "The square root of a number, or of each value of a tensor.",
    "exp(value)": "e to the power of a number, or of each value of a tensor.",
    "sin(value)": "The sine of a number, or of each value of a tensor.",
    "cos(value)": "The cosine of a number, or of each value of a tensor.",
    "normal(std)": "As `init`: a normal distribution around zero.",
    "truncated_normal(std)": "As `init`: a normal distribution, cut off at two deviations.",
    "len(list)": "The number of items.",
    "reversed(list)": "The items, last first.",
    "range(start, stop)": "The whole numbers from `start` up to, but not including, `stop`. "
    "`range(n)` starts at 0.",
}
_WORDS = {
    "same": "As `padding`: enough to keep every side at stride 1, and as much at any stride.",
    "same_tf": "As `padding`: no more than ceil(side / stride) positions need, as in TensorFlow.",
    "zeros": "As `padding_mode` or `mode`: pads with zeros.",
    "reflect": "As `padding_mode` or `mode`: mirrors the map about its edge.",
    "replicate": "As `padding_mode` or `mode`: repeats the edge of the map.",
    "circular": "As `padding_mode` or `mode`: wraps around to the other end of the map.",
    "valid": "As `padding`: none.",
    "nearest": "As `mode`: each new pixel copies the nearest one.",
    "bilinear": "As `mode`: each new pixel mixes its four neighbours.",
    "bicubic": "As `mode`: each new pixel mixes its sixteen neighbours.",
    "he": "As `init`: He's normal weights, scaled by the fan-out.",
    "he_fan_in": "As `init`: He's normal weights, scaled by the fan-in.",
    "pytorch": "As `init`: the weights that PyTorch gives this layer.",
}

BUILT_IN = (
    {name: _layer(op) for name, op in OPS.items()}
    | _symbols("layer", _INTRINSICS)
    | _symbols("function", _FUNCTIONS)
    | _symbols("constant", _WORDS)
)
INPUT = Symbol("input", "label", "input", "The tensor that entered this block or network.")
INPUT_ARGUMENT = Symbol("input", "parameter", "input", "The input's shape, without the batch.")
ATTRIBUTES = _symbols(
    "attribute",
    {
        "channels": "The tensor's channels, or a vector's length.",
        "rows": "The height of a feature map.",
        "columns": "The width of a feature map.",
        "length": "The count of tokens or ids in a sequence, or the side of a 1-D map.",
        "kind": 'One of "vector", "map", "tokens", "ids" and "capsules".',
        "shape": "The tensor's shape as a list, without the batch.",
        "stride": "The product of the strides from the input of this block to the tensor.",
    },
)
FILE_KEYWORDS = _symbols(
    "keyword",
    {
        'use "other.arch"': "Brings the definitions of a file, relative to this one. "
        "`use resnet50` brings those of a shipped spec.",
        "block name(a, b = 1) { … }": "A reusable piece. Each use has its own weights.",
        "network Name(a = 1) { … }": "What the file compiles to. `--set` overrides its arguments, "
        "and `network Name = Other(a = 2)` is a variant.",
        "extern name(a, b) = chain": "A layer whose class the caller supplies. It has the chain's "
        "shape and counts, or else keeps its input's shape.",
        "let name = value": "A constant, or with parameters a function: `let f(a, b) = a * b`.",
    },
)
BODY_KEYWORDS = {"let": FILE_KEYWORDS["let"]} | _symbols(
    "keyword",
    {
        "input 3x32x32": "The network's input, without the batch. `input name: shape` declares "
        "another, which is optional if `= chain` follows.",
        "output a, b": "The module returns these labelled tensors. Without it, the last tensor.",
        "stage name: 4 x block(…)": "Repeats a block, each time with its own weights. "
        "A `stride` goes to the first block only. The name is a label.",
        "widen additive(48) { … }": "Gives each block of the enclosed stages its `width` by a "
        "rule, starting from the channels that enter.",
        "schedule drop = ramp(0.1) { … }": "Gives block k of the n in the enclosed stages the "
        "argument `rule(k, n)`, with k counted from 1.",
        "default conv(bias = false)": "Changes the defaults of a layer or block for the rest of "
        "this body and all that it calls.",
        "replace relu = gelu": "Swaps an activation or a norm for the rest of this body and all "
        "that it runs.",
        "shared name = chain": "One set of weights, used wherever its name is a step.",
        'require condition, "message"': "Refuses the spec with this message unless the condition "
        "holds.",
        "if condition { … } else { … }": "Decided at compile time; it opens no scope. "
        "`a if condition else b` chooses a value.",
        "for w in [64, 128] { … }": "Runs the body once for each item, at compile time. "
        "`[f(i) for i in range(3)]` makes a list.",
    },
)
VALUE_KEYWORDS = _symbols(
    "keyword",
    {"true": "A flag that is set.", "false": "A flag that is not set.", "not": "The opposite."},
)
KEYWORDS = (
    FILE_KEYWORDS
    | BODY_KEYWORDS
    | VALUE_KEYWORDS
    | _symbols("keyword", {"and": "Whether both hold.", "or": "Whether either holds."})
    | {"else": BODY_KEYWORDS["if"], "in": BODY_KEYWORDS["for"], "x": BODY_KEYWORDS["stage"]}
)
