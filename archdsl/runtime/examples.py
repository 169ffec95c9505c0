"""Inputs that a network can run on."""

from __future__ import annotations

import torch

from archdsl.ir.flat import flatten
from archdsl.ir.graph import Graph
from archdsl.ir.ops.embeddings import Embedding
from archdsl.ir.shapes import Ids


def example_inputs(graph: Graph, batch: int = 2, seed: int = 0) -> tuple[torch.Tensor, ...]:
    """One tensor on the CPU for each input: normal floats, or ids that its embeddings know.

    Torch's own random numbers are left as they were.
    """
    generator = torch.Generator().manual_seed(seed)
    return tuple(
        [
            torch.randint(_words(graph, name), (batch, *shape), generator=generator, device="cpu")
            if isinstance(shape, Ids)
            else torch.randn((batch, *shape), generator=generator, device="cpu")
            for name, shape in zip(graph.input_names, graph.input_shapes, strict=True)
        ]
    )


def _words(graph: Graph, name: str) -> int:
    """Of the smallest embedding that reads this input, or else of the smallest of all."""
    tables = [
        (name not in layer.inputs, layer.op.words)
        for layer in flatten(graph)[0]
        if isinstance(layer.op, Embedding)
    ]
    return min(tables, default=(True, 1))[1]
