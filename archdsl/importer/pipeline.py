"""From a module to a network: trace, lift, structure and prove."""

from __future__ import annotations

import os
import warnings
from io import BytesIO
from pathlib import Path

import torch
from torch import Tensor, nn

from archdsl import files, limits
from archdsl.api import Network
from archdsl.diagnostics import ArchError
from archdsl.elaborate.network import elaborate
from archdsl.elaborate.program import link
from archdsl.importer.fallback import Draft, draft
from archdsl.importer.filling import Filled
from archdsl.importer.proof import Proof, prove
from archdsl.importer.sources import ModelSource, TooLarge
from archdsl.importer.subject import Subject
from archdsl.importer.tracing import Passes, Tracing
from archdsl.ir.shapes import show
from archdsl.syntax import tree

_FEW_PARAMETERS = 500_000_000
"""A model that does not run without weights is given them for a figure, if it has no more."""


class ImportedNetwork(Network):
    """A network that was made from a module.

    `remarks` say what was left out or became an `extern`. `difference` is how far its outputs were
    from the module's, relative to their size, or None if it is not proved.
    """

    def __init__(
        self, subject: Subject, found: Draft, proof: Proof | None, name: str, path: str | None
    ) -> None:
        self._subject, self._found = subject, found
        self.difference = proof.difference if proof else None
        self.remarks = tuple(found.remarks)
        text, shape = found.written.text, found.written.network.input_shape
        if proof.one_size if proof else found.holds_size:
            text = _pinned(found.written.network)
        if proof and proof.one_size:
            only = f"the spec takes only {show(shape)}, although the model takes other sizes"
            self.remarks += (f"{only}: {proof.one_size}",)
        elif proof and proof.refusal:
            self.remarks += (f"the spec refuses some sizes that the model takes: {proof.refusal}",)
        program = link(files.text_source(text, name, path))
        super().__init__(program, {}, elaborate(program, {}))

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the module's weights as they are now, for `to_torch().load_state_dict`."""
        model, written = self._subject.model, self._found.written
        if not self._subject.has_values:
            raise ArchError("a module on the meta device has no values to give")
        filled = Filled(written, written.network, lambda step: step.scope.module)
        filled.fill(model)
        return {
            key: x.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, x in filled.module.state_dict().items()
        }

    def save_weights(self, path: str | os.PathLike[str]) -> None:
        """As safetensors, or with `torch.save` if the name ends in .pt or .pth."""
        from safetensors.torch import save

        if Path(path).suffix.lower() in (".pt", ".pth"):
            torch.save(self.state_dict(), stream := BytesIO())
            content = stream.getvalue()
        else:
            content = save(self.state_dict())
        files.write_whole(path, content, [source.path for source in self.sources if source.path])


def _pinned(network: Network) -> str:
    """Its text, with a line after the input's that refuses any other."""
    text, definition = network.spec, network.program.network
    assert isinstance(definition, tree.Definition)
    first = next(each for each in definition.body.statements if isinstance(each, tree.Input))
    shape, end = [*network.input_shape], first.span.end
    line = f'  require input.shape == {shape}, "this spec holds for one size of input"'
    return f"{text[:end]}\n{line}{text[end:]}"


def from_torch(model: nn.Module, example: object) -> ImportedNetwork:
    """The network that a module computes, proved on fresh input. The module is left as it was.

    `example` is a tensor with a batch in front, or a tuple of the arguments of `forward`, or a dict
    of them. What the spec leaves out or makes an `extern` comes as a warning. A module on the meta
    device has no values to prove anything with. Raises ArchError.
    """
    subject = Subject(model, example)
    found = draft(*_tracing(subject))
    proof = prove(subject, found) if subject.has_values else None
    network = ImportedNetwork(subject, found, proof, subject.name, None)
    if not proof:
        network.remarks += ("the spec is not proved, as the model is on the meta device",)
    for remark in network.remarks:
        warnings.warn(remark, stacklevel=2)
    return network


def from_source(source: ModelSource, proved: bool) -> ImportedNetwork:
    """Unless it is to be `proved`, the model is built without weights wherever it allows that."""
    with source.opened() as build:
        try:
            subject = build(limits.PARAMETERS if proved else None)
            tracing = _tracing(subject)
        except ArchError as error:
            if proved:
                raise
            try:
                tracing = _tracing(subject := build(_FEW_PARAMETERS))
            except TooLarge:
                raise error from error.__cause__
        if proved and not subject.has_values:
            raise ArchError(
                f"`{source.text}` is on the meta device, so its spec cannot be proved",
                "`draw` and `summary` need no weights",
            )
        found = draft(*tracing)
        proof = prove(subject, found) if proved else None
    return ImportedNetwork(subject, found, proof, source.text, source.path)


def _tracing(subject: Subject) -> tuple[Tracing, Passes]:
    """A real pass is the last word on whether the model runs, and has the plainer errors."""
    try:
        return (tracing := Tracing(subject, hollow=True)), tracing.passes()
    except ArchError:
        if not subject.has_values:
            raise
    return (tracing := Tracing(subject, hollow=False)), tracing.passes()
