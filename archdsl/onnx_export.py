"""A network as one self-contained ONNX file that takes any batch size.

The file holds the weights and nothing of the machine that wrote it. Exporting prints nothing.
"""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from archdsl.api import Network
from archdsl.diagnostics import ArchError
from archdsl.ir.graph import Graph
from archdsl.onnx_sizes import other_sizes, require_agreement
from archdsl.runtime.examples import example_inputs

_OPSET = 18
_OLDEST_ONNXSCRIPT = (0, 7)
# Protobuf cannot pass 2 GiB. This many float32 values leave room for the graph and the buffers.
_MOST_PARAMETERS = 530_000_000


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
    axes, others = other_sizes(net, model, samples) if dynamic_size else ({}, [])
    batch = torch.export.Dim("batch")
    free = [{0: batch} | dict.fromkeys(axes.get(n, ()), torch.export.Dim.AUTO) for n in samples]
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
        require_agreement(net, content, others)
    return content


def _label(model: Any, graph: Graph, inputs: list[str]) -> None:
    """Names the inputs and outputs, and drops the exporter's notes, which hold local paths."""
    from onnx_ir.passes import common

    common.OutputFixPass()(model)  # An output that is an input, or given twice, gets its own value.
    ends = [*model.graph.inputs, *model.graph.outputs]
    for value, name in zip(ends, [*inputs, *graph.output_names], strict=True):
        value.name = name
    for value, shape in zip(model.graph.inputs, graph.input_shapes, strict=False):
        prefix = "" if value.name == "input" else f"{value.name}_"
        for axis, name in enumerate(shape.axis_names(), 1):
            if not isinstance(value.shape[axis], int):
                value.shape[axis] = prefix + name.lstrip(".")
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
