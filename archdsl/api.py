"""The Python interface: a checked network, and what can be made of it. Torch loads on demand."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from archdsl import files
from archdsl.diagnostics import ArchError, Diagnostic, Source, did_you_mean, listed
from archdsl.elaborate.lint import unused_parameters
from archdsl.elaborate.network import Elaborated, elaborate
from archdsl.elaborate.program import Program, link
from archdsl.elaborate.settings import as_text
from archdsl.ir.graph import Block, Graph
from archdsl.ir.prune import prune
from archdsl.ir.shapes import Shape, Stride

if TYPE_CHECKING:
    import networkx as nx
    from torch import nn

    from archdsl.backends.table.report import Report


def load(spec: str | os.PathLike[str], /, **arguments: object) -> Network:
    """Checks the spec at a path, or the shipped spec of that name. Raises SpecError."""
    return Network.of(link(files.read_source(files.find_spec(spec))), arguments)


def parse(text: str, /, **arguments: object) -> Network:
    """Checks the text of a spec. Its `use` paths start from the working folder."""
    return Network.of(link(files.text_source(text, "<text>")), arguments)


class Feature(NamedTuple):
    """A labelled feature map. `stride` is a pair only if rows and columns differ."""

    name: str
    channels: int
    stride: object
    shape: Shape


class Network:
    """A spec that has been checked. `ir` is its graph with the hierarchy of stages and blocks."""

    def __init__(self, program: Program, settings: dict[str, str], elaborated: Elaborated) -> None:
        self.program, self.settings, self._elaborated = program, settings, elaborated
        self.ir: Graph = elaborated.graph

    @classmethod
    def of(cls, program: Program, arguments: Mapping[str, object]) -> Network:
        settings = {name: as_text(name, value) for name, value in arguments.items()}
        return cls(program, settings, elaborate(program, settings))

    def set(self, /, **arguments: object) -> Network:
        """The same spec with these arguments too. No file is read again."""
        return Network.of(self.program, {**self.settings, **arguments})

    @property
    def name(self) -> str:
        return self.ir.name

    @property
    def params(self) -> int:
        """Trainable values."""
        return self.ir.root.params

    @property
    def macs(self) -> int:
        """Multiply-adds for one sample, in convolutions, linear layers and capsule votes."""
        return self.ir.root.macs

    @property
    def input_shape(self) -> Shape:
        return self.ir.input_shapes[0]

    @property
    def output_shape(self) -> Shape | tuple[Shape, ...]:
        """Without the batch. With several outputs, a tuple of shapes."""
        shapes = self.ir.output_shapes
        return shapes[0] if len(shapes) == 1 else shapes

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names that `--set` and `set` take, besides the activations and norms."""
        return self._elaborated.parameters

    @property
    def sources(self) -> tuple[Source, ...]:
        """The spec and the files that it uses."""
        return self.program.sources

    @cached_property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """What is legal but almost surely a mistake."""
        from archdsl.analysis.warnings import graph_warnings

        graph, draft, _ = self._elaborated
        return (*unused_parameters(self.program), *graph_warnings(graph, draft))

    @cached_property
    def graph(self) -> nx.DiGraph[str]:
        """Every layer as a node, under its dotted name, with its shape and cost."""
        from archdsl.ir.flat import to_networkx

        return to_networkx(self.ir)

    @property
    def features(self) -> tuple[Feature, ...]:
        """The labelled feature maps that `backbone` can return, in running order."""
        root = self.ir.root
        return tuple(
            Feature(label, root.shapes[t][0], _one_if_equal(root.strides[t]), root.shapes[t])
            for label, t in root.labels.items()
            if len(root.shapes[t]) == 3 and "." not in label
        )

    def backbone(self, *labels: str) -> Network:
        """The network cut down to return these labelled tensors; by default, each stage's.

        Its state dict is a subset of the whole network's, under the same keys.
        """
        graph, draft, parameters = self._elaborated
        if not labels:
            maps = [feature.name for feature in self.features]
            stages = [n.name for n in graph.root.nodes if _is_stage(n.target) and n.name in maps]
            labels = tuple(stages or maps)
        if not labels:
            raise ArchError(f"`{self.name}` has no labelled feature map", "label its stages")
        for label in labels:
            if label not in draft.labels:
                known = listed([name for name in draft.labels if "." not in name] or ["none"])
                hint = did_you_mean(label, draft.labels) or f"its labels are {known}"
                raise ArchError(f"`{self.name}` has no label `{label}`", hint)
        root = prune(draft, tuple(draft.labels[label] for label in labels))
        cut = graph._replace(root=root, output_names=labels)
        return Network(self.program, self.settings, Elaborated(cut, draft, parameters))

    def summary(self, by: str = "stage") -> Report:
        """Shapes and costs, with a row for each `stage`, `block` or `layer`."""
        from archdsl.analysis.summary import summarise
        from archdsl.backends.table.summary import summary_report

        return summary_report(summarise(self.ir, by))

    def source(self, plain: bool = False) -> str:
        """The PyTorch file that `compile --to torch` writes."""
        from archdsl.backends.pytorch import generate

        return generate(self.ir, plain).text

    def to_torch(self, plain: bool = False) -> nn.Module:
        """A new module with fresh weights. `plain` gives the textbook form of the same module."""
        from archdsl.runtime.module import build

        return build(self.ir, plain)

    def to_json(self) -> str:
        from archdsl.backends.graph_json import to_json

        return to_json(self.ir)

    def __repr__(self) -> str:
        return f"<Network {self.name}: {self.params:,} parameters, {self.macs:,} MACs>"


def _is_stage(target: object) -> bool:
    return isinstance(target, Block) and target.kind == "stage"


def _one_if_equal(stride: Stride) -> object:
    return stride[0] if stride[0] == stride[1] else stride
