"""The graph as JSON. These models are the format; `docs/graph.schema.json` is their schema."""

from __future__ import annotations

from typing import Annotated, Any, Final, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from archdsl.ir import flat
from archdsl.ir.flat import flatten
from archdsl.ir.graph import Graph, Weights
from archdsl.ir.shapes import Capsules, Map, Shape, Vector

VERSION: Final = 2
Kind: TypeAlias = Annotated[
    str | None,
    Field(description="From version 2: vector, map, capsules, tokens, ids, and so on."),
]
Macs: TypeAlias = Annotated[
    int | None,
    Field(description="Multiply-adds a sample. From version 2, null if an `extern` states none."),
]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Input(_Record):
    name: str
    shape: list[int] = Field(description="Without the batch, like every shape here.")
    kind: Kind = None
    optional: bool


class Output(_Record):
    name: str
    layer: str = Field(description="The layer, or input, that gives it.")
    shape: list[int]
    kind: Kind = None


class Layer(_Record):
    name: str = Field(description="Unique. Dots separate the stages and blocks that hold it.")
    op: str
    options: dict[str, bool | int | float | str | list[Any]] = Field(
        description="Every option of the operation. One for each side is like [rows, columns]."
    )
    inputs: list[str] = Field(description="Earlier layers, or inputs of the network.")
    shape: list[int]
    kind: Kind = None
    further_shapes: list[list[int]] = Field(
        [], description="From version 2: its further outputs, which go by NAME:1, NAME:2, …"
    )
    params: int
    macs: Macs
    weights_of: str | None = Field(
        None,
        description="From version 2, for shared weights: the first layer that uses them, "
        "whose `params` alone count them.",
    )


class Network(_Record):
    """A checked archdsl network, with its layers in running order."""

    format: Literal["archdsl-graph"]
    version: Literal[1, 2]
    name: str
    params: int = Field(description="Trainable values.")
    macs: Macs
    inputs: list[Input]
    outputs: list[Output]
    layers: list[Layer]


def to_json(graph: Graph) -> str:
    """Version 1 wherever that can say all there is, so that its readers go on working."""
    layers, results = flatten(graph)
    is_first = all(map(_has_first_kind, graph.input_shapes)) and all(map(_fits_version_1, layers))

    def tensor(shape: Shape) -> dict[str, object]:
        return {"shape": shape} | ({} if is_first else {"kind": type(shape).__name__.lower()})

    sets: dict[Weights, str] = {}

    def record(layer: flat.Layer) -> dict[str, object]:
        found = {
            "name": layer.name,
            "op": layer.op.name,
            "options": {name: v for name, v in layer.op.values.items() if v is not None},
            "inputs": layer.inputs,
            **tensor(layer.shape),
            "params": layer.params,
            "macs": layer.op.macs(*layer.input_shapes) if graph.root.uncounted else layer.macs,
        }
        if layer.weights and layer.op.params(*layer.input_shapes):
            found["weights_of"] = sets.setdefault(layer.weights, layer.name)
        if len(layer.shapes) > 1:
            found["further_shapes"] = layer.shapes[1:]
        return found

    inputs = zip(graph.input_names, graph.input_shapes, strict=True)
    outputs = zip(graph.output_names, results, graph.output_shapes, strict=True)
    document = {
        "format": "archdsl-graph",
        "version": 1 if is_first else VERSION,
        "name": graph.name,
        "params": graph.root.params,
        "macs": None if graph.root.uncounted else graph.root.macs,
        "inputs": [{"name": n, **tensor(s), "optional": n in graph.optional} for n, s in inputs],
        "outputs": [{"name": n, "layer": layer, **tensor(s)} for n, layer, s in outputs],
        "layers": [record(layer) for layer in layers],
    }
    return Network.model_validate(document).model_dump_json(indent=2, exclude_unset=True) + "\n"


def _has_first_kind(shape: Shape) -> bool:
    return isinstance(shape, Vector | Map | Capsules)


def _fits_version_1(layer: flat.Layer) -> bool:
    lists = [value for value in layer.op.values.values() if isinstance(value, tuple)]
    return (
        not (layer.weights or layer.op.category == "opaque" or len(layer.shapes) > 1)
        and _has_first_kind(layer.shape)
        and all(isinstance(item, int) for items in lists for item in items)
    )


def schema() -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **Network.model_json_schema(),
    }
