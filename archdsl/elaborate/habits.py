"""What people write out of habit from PyTorch and Keras, and our spelling of it."""

from __future__ import annotations

import re
from collections.abc import Collection

from archdsl.diagnostics import Fault, did_you_mean
from archdsl.elaborate.values import Arguments, Bound, Value
from archdsl.ir.shapes import Shape
from archdsl.syntax import tree

_NAMES = {
    "none": "None",
    "conv": "Conv2d Convolution Conv2D DepthwiseConv2D",
    "conv_transpose": "ConvTranspose2d Conv2DTranspose deconv",
    "bn": "BatchNorm BatchNorm1d BatchNorm2d BatchNormalization",
    "layer_norm": "LayerNormalization ln",
    "group_norm": "GroupNormalization gn",
    "lrn": "LocalResponseNorm",
    "linear": "fc FullyConnected",
    "max_pool": "MaxPool2d MaxPooling2D pool",
    "avg_pool": "AvgPool2d AveragePooling2D",
    "global_avg_pool": "GlobalAveragePooling2D gap",
    "global_max_pool": "GlobalMaxPooling2D",
    "upsample": "UpSampling2D interpolate",
    "attention": "MultiheadAttention SelfAttention mha",
    "attend": "scaled_dot_product_attention sdpa",
    "positions": "PositionalEmbedding PositionalEncoding pos_embed",
    "class_token": "cls_token",
    "rotary": "rope",
    "concat": "cat Concatenate",
    "mul": "Multiply",
    "rearrange": "permute transpose",
    "variance": "var",
    "silu": "swish",
    "drop_path": "StochasticDepth",
    "reshape": "view",
    "zero_pad": "ZeroPad2d ZeroPadding2D",
}
_PADS = {"reflectionpad": "reflect", "replicationpad": "replicate", "circularpad": "circular"}
_ARGUMENTS = {
    "width": "out_channels filters channels planes",
    "features": "out_features units width",
    "kernel": "kernel_size pool_size size k",
    "stride": "strides s",
    "bias": "use_bias",
    "dilation": "dilation_rate",
    "eps": "epsilon",
    "p": "rate",
    "ceil": "ceil_mode",
    "scale": "scale_factor size",
    "size": "output_size",
    "slope": "negative_slope alpha",
    "classes": "num_classes n_classes",
    "input": "input_shape input_size image_size",
    "heads": "num_heads n_heads n_head nhead",
    "key_heads": "num_key_value_heads n_kv_heads kv_heads",
    "causal": "is_causal",
    "words": "num_embeddings vocab_size",
    "count_padding": "count_include_pad",
}
_ADVICE = {
    "output": "write `output a, b` at the start of a line, without brackets",
    "nn": "layers need no prefix: write `conv(64, 3)`",
    "sequential": "join layers with `->`, or put each on its own line",
    "inchannels": "input channels are never written; they are worked out",
    "inplace": "the compiler works in place wherever that is safe",
    "channels": 'write `input.channels` for their number, or "channels" in quotes for the axis',
    "wrap": "padding that wraps around is `circular`",
    "activation": "an activation is a step of its own: `-> relu`",
}
_ADVICE |= dict.fromkeys(("torch", "f", "keras", "layers", "tf"), _ADVICE["nn"])
_ADVICE |= dict.fromkeys(("infeatures", "numfeatures"), _ADVICE["inchannels"])


def name_hint(name: str, known: Collection[str]) -> str | None:
    if name == "Dense":
        return "a fully connected layer is `linear`; `dense` is the DenseNet connection"
    if name in ("True", "False"):
        return f"write `{name.lower()}`"
    if ranked := re.fullmatch(r"(.+?)([123])d", _folded(name)):
        return _ranked_hint(ranked[1], int(ranked[2]), known) or _hint(name, known, _NAMES)
    return _hint(name, known, _NAMES)


def _ranked_hint(stem: str, sides: int, known: Collection[str]) -> str | None:
    """For a name such as `conv1d`."""
    if stem in _PADS:
        form: str | None = f"pad(1, mode = {_PADS[stem]})"
    else:
        theirs = (ours for ours, names in _NAMES.items() if f"{stem}2d" in _folded(names).split())
        form = next((name for name in sorted(known) if _folded(name) == stem), next(theirs, None))
    if not form or sides == 2:
        return form and f"write `{form}`"
    example = "12x5000" if sides == 1 else "1x64x96x96"
    return f"write `{form}`; it is {sides}-D wherever its input is, as after `input {example}`"


def argument_hint(name: str, known: Collection[str]) -> str | None:
    return _hint(name, known, _ARGUMENTS)


def suspect_arguments(bound: Bound, given: Arguments) -> list[Value]:
    """Those without a keyword, if there are enough for one to be the input channels."""
    name = bound.callee.name
    least = 3 if name.startswith("conv") else 2 if name == "linear" else 1
    if len(bound.sites) < least or (least == 1 and "eps" not in given):
        return []
    unnamed = [
        given[option]
        for option, (node, _) in bound.sites.items()
        if not node.span.source.text.endswith(("= ", "="), 0, node.span.start)
    ]
    return unnamed if len(unnamed) >= least else []


def refuse_written_input_channels(
    name: str, unnamed: list[Value], given: Arguments, shape: Shape
) -> None:
    """Catches `conv(3, 16, 3)`, `linear(512, 10)` and `bn(64)`, which would mean something else."""
    numbers = [value for value in unnamed if type(value) is int]
    if "eps" in given and type(given["eps"]) is int and given["eps"] in numbers:
        meant = numbers[:-1]
    elif not shape or not numbers or numbers[0] not in (shape.channels, 1, 3):
        return
    elif name == "linear" and len(numbers) > 1:
        meant = numbers[1:]
    elif name.startswith("conv") and len(numbers) > 2:
        _, kernel, stride = numbers[:3]
        if kernel < 12 and not kernel > stride >= 3:
            return
        meant = numbers[1:]
    else:
        return
    form = f"{name}({', '.join(map(str, meant))})" if meant else name
    raise Fault(
        f"`{name}` seems to be given its input channels, which are never written",
        f"write `{form}`, or name the arguments if you do mean these",
    )


def _hint(name: str, known: Collection[str], table: dict[str, str]) -> str | None:
    for ours, theirs in table.items():
        if ours in known and _folded(name) in _folded(theirs).split():
            return f"write `{ours}`"
    return _ADVICE.get(_folded(name)) or did_you_mean(name, known)


def _folded(name: str) -> str:
    return name.lower().replace("_", "")


def unknown_name(name: tree.Name, known: set[str]) -> Fault:
    hint = name_hint(name.text, known)
    text, start = name.span.source.text, name.span.start
    if re.search(rf"(?<!\w)(let +{re.escape(name.text)}\b|{re.escape(name.text)} *:)", text):
        hint = "a name is known only below its line, and only inside its own braces"
    elif text.endswith(("// ", "//"), 0, start):
        hint = "a comment starts with `#`"
    return Fault(f"`{name.text}` is not defined", hint, name.span)
