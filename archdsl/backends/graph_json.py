"""The graph as JSON. These models are the format; `docs/graph.schema.json` is their schema."""

from __future__ import annotations

from typing import Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field

from archdsl.ir.flat import flatten
from archdsl.ir.graph import Graph

VERSION: Final = 1


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Input(_Record):
    name: str
    shape: list[int] = Field(description="Without the batch, like every shape here.")
    optional: bool


class Output(_Record):
    name: str
    layer: str = Field(description="The layer, or input, that gives it.")
    shape: list[int]


class Layer(_Record):
    name: str = Field(description="Unique. Dots separate the stages and blocks that hold it.")
    op: str
    options: dict[str, bool | int | float | str | list[int] | list[float]] = Field(
        description="Every option of the operation. A pair is [rows, columns]."
    )
    inputs: list[str] = Field(description="Earlier layers, or inputs of the network.")
    shape: list[int]
    params: int
    macs: int


class Network(_Record):
    """A checked archdsl network, with its layers in running order."""

    format: Literal["archdsl-graph"]
    version: Literal[1]
    name: str
    params: int = Field(description="Trainable values.")
    macs: int = Field(description="Multiply-adds a sample: convolutions, linear layers, votes.")
    inputs: list[Input]
    outputs: list[Output]
    layers: list[Layer]


def to_json(graph: Graph) -> str:
    layers, results = flatten(graph)
    inputs = zip(graph.input_names, graph.input_shapes, strict=True)
    outputs = zip(graph.output_names, results, graph.output_shapes, strict=True)
    document = {
        "format": "archdsl-graph",
        "version": VERSION,
        "name": graph.name,
        "params": graph.root.params,
        "macs": graph.root.macs,
        "inputs": [{"name": n, "shape": s, "optional": n in graph.optional} for n, s in inputs],
        "outputs": [{"name": n, "layer": layer, "shape": s} for n, layer, s in outputs],
        "layers": [
            {
                "name": layer.name,
                "op": layer.op.name,
                "options": layer.op.values,
                "inputs": layer.inputs,
                "shape": layer.shape,
                "params": layer.params,
                "macs": layer.macs,
            }
            for layer in layers
        ],
    }
    return Network.model_validate(document).model_dump_json(indent=2) + "\n"


def schema() -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **Network.model_json_schema(),
    }
