"""A network as one self-contained ONNX file that takes any batch size.

The file holds the weights and nothing of the machine that wrote it. Exporting prints nothing.
"""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from archdsl.api import Network
from archdsl.capture import leaves
from archdsl.diagnostics import ArchError
from archdsl.ir.graph import Graph
from archdsl.ir.shapes import Ids, Shape, show
from archdsl.runtime.examples import example_inputs

_OPSET = 18
_OLDEST_ONNXSCRIPT = (0, 7)
# Protobuf cannot pass 2 GiB. This many float32 values leave room for the graph and the buffers.
_MOST_PARAMETERS = 530_000_000
_CHANGES = (1, -3, 2, -2, 4, -4, 8, -8, 16, -16, 32, -32, 64, -64, 128)
_NEAR_SIZES = 2


def plain_model(net: Network) -> nn.Module:
    """The module to fill with weights and export. What cannot be exported is refused first."""
    if missing := [
        name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None
    ]:
        raise ArchError(
            f"writing ONNX needs {' and '.join(missing)}, which this Python does not have",
            "pip install 'archdsl[onnx]'",
        )
    found = version("onnxscript")
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _OLDEST_ONNXSCRIPT:
        raise ArchError(
            f"writing ONNX needs onnxscript 0.7 or later, and this Python has {found}",
            "pip install --upgrade onnxscript",
        )
    if net.params > _MOST_PARAMETERS:
        raise ArchError(
            f"`{net.name}` has {net.params:,} parameters, and one ONNX file holds under 2 GiB",
            "use torch.onnx.export with external_data=True on net.to_torch(plain=True)",
        )
    return net.to_torch(plain=True)


def export_onnx(
    net: Network,
    model: nn.Module | None = None,
    metadata: Mapping[str, str] | None = None,
    dynamic_size: bool = False,
) -> bytes:
    """The network in evaluation mode, with the weights of its `plain_model` or with fresh ones.

    Inputs and outputs carry the spec's names. Optional inputs are left out. With `dynamic_size`,
    the sides of maps and the count of tokens are free too.
    """
    model = (plain_model(net) if model is None else model).eval()
    graph = net.ir
    # A sample of one would fix the batch at one.
    given = zip(graph.input_names, example_inputs(graph, 2), strict=True)
    samples = {name: x for name, x in given if name not in graph.optional}
    others = _other_sizes(net, model, samples) if dynamic_size else []
    batch = torch.export.Dim("batch")
    free = [
        {0: batch} | dict.fromkeys(_free_axes(shape) if others else (), torch.export.Dim.AUTO)
        for shape in graph.input_shapes[: len(samples)]
    ]
    with _quiet():
        try:
            program = torch.onnx.export(
                model,
                tuple(samples.values()),
                dynamo=True,
                opset_version=_OPSET,
                dynamic_shapes=tuple(free),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            if operator := re.search(r"torch\.ops\.aten\.(\w+)", cause):
                sizes = "free" if dynamic_size else "these"
                cause = f"torch's exporter has no form for {operator[1]} with {sizes} sizes"
            raise ArchError(f"`{net.name}` cannot be written as ONNX: {cause}") from error
        assert program is not None
        _label(program.model, graph, [*samples])
        program.model.metadata_props.update(metadata or {})
        content = bytes(program.model_proto.SerializeToString())
    if others:
        _require_agreement(net, content, others)
    return content


def _free_axes(shape: Shape) -> list[int]:
    """With the batch in front, the axes that are neither it nor the channels."""
    channels = 0 if isinstance(shape, Ids) else shape.channel_dim
    return [axis for axis in range(1, len(shape) + 1) if axis != channels]


class _Case(NamedTuple):
    inputs: dict[str, Tensor]
    outputs: tuple[Tensor, ...]


def _other_sizes(net: Network, model: nn.Module, samples: Mapping[str, Tensor]) -> list[_Case]:
    """A few other sizes that the module takes, with its results."""
    shapes = dict(zip(net.ir.input_names, net.ir.input_shapes, strict=True))

    @torch.no_grad()
    def taken(changes: Iterable[tuple[float, int]]) -> Iterator[_Case]:
        for change in changes:
            inputs = {name: _resized(x[:1], shapes[name], *change) for name, x in samples.items()}
            if any(x.shape[1:] != tuple(shapes[name]) for name, x in inputs.items()):
                with suppress(RuntimeError, ValueError, IndexError, AssertionError):
                    result = model(*inputs.values())
                    yield _Case(inputs, tuple(leaves(result, Tensor)))

    # A few pixels more may only be lost to a stride.
    cases = [*taken([(0.5, 0), (2, 0)])]
    if not cases:
        raise ArchError(
            f"`{net.name}` takes no other size than {show(net.input_shape)}, as happens when a "
            "`linear` follows `flatten`, or there is a weight for each position",
            "leave out --dynamic-size, and choose the size with --set input=…",
        )
    return [*cases, *islice(taken((1, change) for change in _CHANGES), _NEAR_SIZES)]


def _resized(x: Tensor, shape: Shape, factor: float, change: int) -> Tensor:
    """Its values over again, with each free axis scaled, and grown by a multiple of `change`."""
    for times, axis in enumerate(_free_axes(shape), 1):
        if (length := int(factor * x.shape[axis]) + times * change) > 1:
            x = x.index_select(axis, torch.arange(length) % x.shape[axis])
    return x


def _require_agreement(net: Network, content: bytes, cases: Sequence[_Case]) -> None:
    """The exporter follows the branches that the sample's size takes, and does not say so."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    for inputs, outputs in cases:
        try:
            found = session.run(None, {name: x.numpy() for name, x in inputs.items()})
        except Exception:  # Its errors have no base of their own.
            found = []
        if not found or not all(map(_is_close, map(torch.from_numpy, found), outputs)):
            size = show(next(iter(inputs.values())).shape[1:])
            raise ArchError(
                f"`{net.name}` cannot be written with a free size: torch's exporter fixes a "
                f"size inside it, so at {size} the file would not give what the module gives",
                "leave out --dynamic-size, and write a file for each size with --set input=…",
            )


def _is_close(got: Tensor, wanted: Tensor) -> bool:
    return got.shape == wanted.shape and bool((got - wanted).norm() <= 1e-3 * wanted.norm() + 1e-12)


def _label(model: Any, graph: Graph, inputs: list[str]) -> None:
    """Names the inputs and outputs, and drops the exporter's notes, which hold local paths."""
    from onnx_ir.passes import common

    common.OutputFixPass()(model)  # An output that is an input, or given twice, gets its own value.
    ends = [*model.graph.inputs, *model.graph.outputs]
    for value, name in zip(ends, [*inputs, *graph.output_names], strict=True):
        value.name = name
    for value, shape in zip(model.graph.inputs, graph.input_shapes, strict=False):
        prefix = "" if value.name == "input" else f"{value.name}_"
        for axis in _free_axes(shape):
            if not isinstance(value.shape[axis], int):
                value.shape[axis] = prefix + shape.axis_names()[axis - 1].lstrip(".")
    common.NameFixPass()(model)  # Inner values give way to those names.
    common.ClearMetadataAndDocStringPass()(model)


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
