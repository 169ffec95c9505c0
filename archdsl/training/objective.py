"""What a network is trained to do, read from its graph.

The first output classifies. Any other with a score for each class is an auxiliary classifier, one
of the input's size reconstructs the input, and a feature on the way to these is only passed out.
A graph that cannot be trained so is refused before any weights are made.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import networkx as nx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from archdsl.api import Network
from archdsl.diagnostics import ArchError
from archdsl.ir.shapes import show
from archdsl.runtime.losses import margin_loss, reconstruction_loss
from archdsl.training.batches import Batch

AUXILIARY_WEIGHT = 0.3


def _cross_entropy(scores: Tensor, batch: Batch) -> Tensor:
    return F.cross_entropy(scores, batch.labels)


def _cross_entropy_of_probabilities(scores: Tensor, batch: Batch) -> Tensor:
    return F.nll_loss(scores.clamp_min(torch.finfo(scores.dtype).tiny).log(), batch.labels)


def _margin(scores: Tensor, batch: Batch) -> Tensor:
    return margin_loss(scores, batch.labels)


def _reconstruction(output: Tensor, batch: Batch) -> Tensor:
    return reconstruction_loss(output, batch.pixels)


class Term(NamedTuple):
    output: int
    name: str
    loss: Callable[[Tensor, Batch], Tensor]
    weight: float = 1


class Objective(NamedTuple):
    """`label_inputs` further inputs get the true class, in training only."""

    terms: tuple[Term, ...]
    label_inputs: int
    classes: int

    @property
    def has_margin(self) -> bool:
        return self.terms[0].loss is _margin

    def probabilities(self, scores: Tensor) -> Tensor:
        """Each class's probability. A capsule's length is one already, though they need not sum."""
        return scores.softmax(1) if self.terms[0].loss is _cross_entropy else scores

    def __str__(self) -> str:
        return " + ".join(
            term.name if term.weight == 1 else f"{term.weight} × {term.name}" for term in self.terms
        )


def objective_of(network: Network, classes: int) -> Objective:
    graph = network.graph
    outputs, terms = graph.graph["outputs"], list[Term]()
    trained: set[str] = set()
    for number, (label, layer) in enumerate(zip(network.ir.output_names, outputs, strict=True)):
        shape = graph.nodes[layer]["shape"]
        if number and layer in _feeding(graph, outputs[0]):
            continue
        if shape[0] == prod(shape) == classes:
            name, loss = _classifier(graph, layer)
            weight = AUXILIARY_WEIGHT if number else 1
            terms.append(Term(number, f"{name} of `{label}`" if number else name, loss, weight))
        elif number and shape in (network.input_shape, (prod(network.input_shape),)):
            terms.append(Term(number, "reconstruction", _reconstruction))
        elif not number:
            raise ArchError(
                f"`{network.name}` returns {show(shape)}, but the data has {classes} classes",
                "leave out `--set classes`, and it follows the data"
                if "classes" in network.settings
                else "its first output must have a score for each: give the network a `classes` "
                "argument, which follows the data, and end it in `linear(classes)`",
            )
        else:
            continue
        trained |= _feeding(graph, layer)
    for label, layer in zip(network.ir.output_names, outputs, strict=True):
        if any(graph.nodes[name]["params"] for name in _feeding(graph, layer) - trained):
            raise ArchError(
                f"there is no loss for the output `{label}`, {show(graph.nodes[layer]['shape'])}",
                f"an output must have {classes} class scores or the size of the input",
            )
    for name, shape in list(zip(network.ir.input_names, network.ir.input_shapes, strict=True))[1:]:
        if shape != (classes,) or name not in network.ir.optional:
            raise ArchError(
                f"the data has nothing for the input `{name}`",
                f"a further input can only be the true class, which testing withholds: "
                f"`input {name}: [classes] = fallback`",
            )
    if not network.params:
        raise ArchError(f"`{network.name}` has no parameters to train")
    return Objective(tuple(terms), len(network.ir.input_names) - 1, classes)


def _feeding(graph: nx.DiGraph[str], layer: str) -> set[str]:
    return {layer, *nx.ancestors(graph, layer)}


def _classifier(
    graph: nx.DiGraph[str], layer: str
) -> tuple[str, Callable[[Tensor, Batch], Tensor]]:
    while graph.nodes[layer]["op"] in ("flatten", "reshape"):
        layer = graph.nodes[layer]["inputs"][0]
    if graph.nodes[layer]["op"] == "capsule_lengths":
        return "margin loss", _margin
    if graph.nodes[layer]["op"] == "softmax":
        return "cross-entropy", _cross_entropy_of_probabilities
    return "cross-entropy", _cross_entropy


def first_output(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """The class scores among what a model returns."""
    return (result[0] if isinstance(result, tuple) else result).flatten(1).float()


class Scorer(nn.Module):
    """A model with its objective: a batch gives its mean loss and how many images were right."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return self.score(Batch(*tensors))

    def score(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Called directly, this is outside the mixed precision that Accelerate gives `forward`."""
        terms, label_inputs, classes = self.objective
        truth = [
            F.one_hot(batch.labels, classes).to(batch.inputs.dtype)
            for _ in range(label_inputs if self.training else 0)
        ]
        result = self.model(batch.inputs, *truth)
        outputs = [
            x.flatten(1).float() for x in (result if isinstance(result, tuple) else [result])
        ]
        loss = terms[0].loss(outputs[0], batch)
        for term in terms[1:]:
            loss = loss.add(term.loss(outputs[term.output], batch), alpha=term.weight)
        return loss, (outputs[0].argmax(1) == batch.labels).sum()
