"""The Python interface: a checked network, and what can be made of it. Torch loads on demand."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from archdsl import files, limits
from archdsl.diagnostics import ArchError, Diagnostic, Note, Source, did_you_mean, listed
from archdsl.elaborate.lint import unused_parameters
from archdsl.elaborate.network import Elaborated, elaborate
from archdsl.elaborate.program import Program, link
from archdsl.elaborate.reporting import at_users_line
from archdsl.elaborate.settings import as_text
from archdsl.ir.graph import Block, Graph
from archdsl.ir.prune import prune
from archdsl.ir.shapes import Map, Tokens, folded

if TYPE_CHECKING:
    import networkx as nx
    from torch import nn

    from archdsl.backends.figure import Picture
    from archdsl.backends.table.report import Report
    from archdsl.runtime.layers import Layers

    GivenLayers: TypeAlias = Layers | str | os.PathLike[str] | None


def load(spec: str | os.PathLike[str], /, **arguments: object) -> Network:
    """Checks the spec at a path, or the shipped spec of that name. Raises SpecError."""
    if not isinstance(spec, str | os.PathLike):
        raise ArchError(
            f"`load` takes the path or name of a spec, but is given a {type(spec).__name__}",
            "`archdsl.from_torch(model, example)` makes a network of an nn.Module",
        )
    return Network.of(link(files.read_source(files.find_spec(spec))), arguments)


def parse(text: str, /, **arguments: object) -> Network:
    """Checks the text of a spec. Its `use` paths start from the working folder."""
    return Network.of(link(files.text_source(text, "<text>")), arguments)


class Feature(NamedTuple):
    """A labelled feature map. `stride` is a pair only if rows and columns differ."""

    name: str
    channels: int
    stride: object
    shape: tuple[int, ...]


class Network:
    """A spec that has been checked. `ir` is its graph with the hierarchy of stages and blocks."""

    def __init__(self, program: Program, settings: dict[str, str], elaborated: Elaborated) -> None:
        self.program, self.settings, self._elaborated = program, settings, elaborated
        self.ir: Graph = elaborated.graph
        self.layers: Layers | None = None
        """The classes for its `extern` layers, if it was made by `with_layers`."""

    @classmethod
    def of(cls, program: Program, arguments: Mapping[str, object]) -> Network:
        settings = {name: as_text(name, value) for name, value in arguments.items()}
        return cls(program, settings, elaborate(program, settings))

    def set(self, /, **arguments: object) -> Network:
        """The same spec with these arguments too. No file is read again."""
        return Network.of(self.program, {**self.settings, **arguments}).with_layers(self.layers)

    def with_layers(self, layers: GivenLayers) -> Network:
        """The same network, with classes for its `extern` layers wherever it is built.

        `layers` maps their names to classes, or is the path of a Python file, which is run.
        """
        if layers is None:
            return self
        if isinstance(layers, str | os.PathLike):
            from archdsl.runtime.layers import load_layers

            layers = load_layers(layers)
        network = copy.copy(self)
        network.layers = layers
        return network

    @property
    def name(self) -> str:
        return self.ir.name

    @property
    def spec(self) -> str:
        """Its `.arch` text, without the arguments that were set since."""
        return self.program.source.text

    @property
    def params(self) -> int:
        """Trainable values."""
        return self.ir.root.params

    @property
    def macs(self) -> int:
        """Multiply-adds for one sample, in convolutions, linear layers, attention and votes."""
        return self.ir.root.macs

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.ir.input_shapes[0])

    @property
    def output_shape(self) -> tuple[int, ...] | tuple[tuple[int, ...], ...]:
        """Without the batch. With several outputs, a tuple of shapes."""
        shapes = tuple([tuple(shape) for shape in self.ir.output_shapes])
        return shapes[0] if len(shapes) == 1 else shapes

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names that `--set` and `set` take, besides the activations and norms."""
        return self._elaborated.parameters

    @property
    def sources(self) -> tuple[Source, ...]:
        """The spec and the files that it uses."""
        return self.program.sources

    @property
    def tolerated(self) -> tuple[Diagnostic, ...]:
        """What would be an error, had the spec not been stored with a run of an earlier release."""
        return self._elaborated.tolerated

    @cached_property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """What is legal but almost surely a mistake."""
        from archdsl.analysis.warnings import graph_warnings

        graph, draft, _, tolerated = self._elaborated
        assert self.program.network
        start = Note("", self.program.network.name.span)
        found: dict[object, Diagnostic] = {}
        for warning in graph_warnings(graph, draft):
            warning = at_users_line(
                warning._replace(trace=(start, *warning.trace)), self.sources[0]
            )
            found.setdefault((warning.span, warning.message), warning)
            if len(found) == limits.ERRORS:
                break
        return (*tolerated, *unused_parameters(self.program), *found.values())[: limits.ERRORS]

    @cached_property
    def graph(self) -> nx.DiGraph[str]:
        """Every layer as a node, under its dotted name, with its shape and cost."""
        from archdsl.ir.flat import to_networkx

        return to_networkx(self.ir)

    @property
    def features(self) -> tuple[Feature, ...]:
        """The labelled maps and tokens that `backbone` can return, in running order."""
        root = self.ir.root
        return tuple(
            Feature(label, root.shapes[t].channels, folded(root.strides[t]), tuple(root.shapes[t]))
            for label, t in root.labels.items()
            if isinstance(root.shapes[t], Map | Tokens) and "." not in label
        )

    def backbone(self, *labels: str) -> Network:
        """The network cut down to return these labelled tensors; by default, each stage's.

        A label of streams stands for all of them, and `name[0]` for one.
        Its state dict is a subset of the whole network's, under the same keys.
        """
        graph, draft, parameters, _ = self._elaborated
        if not labels:
            maps = [feature.name for feature in self.features]
            names = {node.name for node in graph.root.nodes if _is_stage(node.target)}
            stages = [label for label in maps if label.partition("[")[0] in names]
            labels = tuple(stages or maps)
        if not labels:
            raise ArchError(f"`{self.name}` has no labelled feature map", "label its stages")
        streams = [[each for each in draft.labels if each.rpartition("[")[0] == n] for n in labels]
        labels = tuple(
            [each for n, own in zip(labels, streams, strict=True) for each in own or [n]]
        )
        for label in labels:
            if label not in draft.labels:
                known = listed([name for name in draft.labels if "." not in name] or ["none"])
                hint = did_you_mean(label, draft.labels) or f"its labels are {known}"
                raise ArchError(f"`{self.name}` has no label `{label}`", hint)
        root = prune(draft, tuple(draft.labels[label] for label in labels))
        cut = Elaborated(graph._replace(root=root, output_names=labels), draft, parameters)
        backbone = Network(self.program, self.settings, cut)
        backbone.warnings = self.warnings  # What is cut off here is cut off on purpose.
        return backbone.with_layers(self.layers)

    def summary(self, by: str = "stage") -> Report:
        """Shapes and costs, with a row for each `stage`, `block` or `layer`."""
        from archdsl.analysis.summary import summarise
        from archdsl.backends.table.summary import summary_report

        return summary_report(summarise(self.ir, by))

    def diff(self, other: Network) -> Report:
        """What changes in structure and in cost, from this network to the other."""
        from archdsl.analysis.diff import diff
        from archdsl.backends.table.diff import diff_report

        if not isinstance(other, Network):
            raise ArchError(
                "`diff` needs another network", "make one with `load`, `parse` or `set`"
            )
        return diff_report(diff(self.ir, other.ir), self._title(), other._title())

    def sweep(self, /, **axes: Iterable[object]) -> Report:
        """The figures for every combination of these arguments' values."""
        from archdsl.analysis.sweep import make_grid, sweep
        from archdsl.backends.table.sweep import sweep_report

        return sweep_report(sweep(self.program, self.settings, make_grid(axes)), self._title(axes))

    def fit(
        self,
        argument: str,
        *,
        params: float | str | None = None,
        macs: float | str | None = None,
        at_most: bool = False,
        within: tuple[float, float] | None = None,
        step: float | None = None,
    ) -> Report:
        """The `value` of an argument that best meets a budget. Raises if that is out of reach."""
        from archdsl.analysis.fit import fit
        from archdsl.backends.table.fit import fit_report

        start = (self.program, self.settings, self.ir)
        found = fit(*start, argument, {"params": params, "macs": macs}, within, step, at_most)
        return fit_report(found, self._title([argument]))

    def _title(self, varied: Iterable[str] = ()) -> str:
        from archdsl.backends.table.report import with_settings

        fixed = {name: text for name, text in self.settings.items() if name not in varied}
        return with_settings(self.program.source.name, fixed)

    def source(self, plain: bool = False, layers: GivenLayers = None) -> str:
        """The PyTorch file that `compile --to torch` writes.

        It imports `extern` layers from where `layers` has them, or else from `my_layers`.
        """
        from archdsl.backends.pytorch import generate

        if (given := self.with_layers(layers).layers) is None:
            return generate(self.ir, plain).text
        from archdsl.runtime.module import origins

        return generate(self.ir, plain, origins(self.ir, given)).text

    def to_torch(self, plain: bool = False, layers: GivenLayers = None) -> nn.Module:
        """A new module with fresh weights. `plain` gives the textbook form of the same module.

        `layers` supplies the classes of `extern` layers, as in `with_layers`.
        """
        from archdsl.runtime.module import build

        return build(self.ir, plain, self.with_layers(layers).layers)

    def to_json(self) -> str:
        from archdsl.backends.graph_json import to_json

        return to_json(self.ir)

    def draw(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        format: str | None = None,
        expand: bool = False,
        stage: str | None = None,
        direction: str = "down",
        theme: str = "light",
    ) -> Picture:
        """The figure, which a notebook shows. With `path`, it is also written there."""
        from archdsl.backends import figure

        kind = figure.format_of(path, format)
        content = figure.draw(
            self.ir, kind, expand=expand, stage=stage, direction=direction, theme=theme
        )
        if path is not None:
            files.write_whole(path, content, [s.path for s in self.sources if s.path])
        return figure.Picture(kind, content)

    def _repr_svg_(self) -> str | None:
        """Past a figure's limits, a notebook shows the text form."""
        try:
            return str(self.draw().content)
        except ArchError:
            return None

    def __repr__(self) -> str:
        return f"<Network {self.name}: {self.params:,} parameters, {self.macs:,} MACs>"


def _is_stage(target: object) -> bool:
    return isinstance(target, Block) and target.kind == "stage"
