"""From a listing to a spec that reads as if written by hand."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from archdsl import files
from archdsl.api import Network, parse
from archdsl.diagnostics import ArchError, SpecError
from archdsl.importer.listing import Listing, Step
from archdsl.importer.structure.network import Style, write_spec
from archdsl.importer.structure.pairing import Mismatch, pair
from archdsl.importer.structure.tidy import tidy
from archdsl.ir.allocation import collector_paused
from archdsl.ir.flat import Layer
from archdsl.syntax.format import format_source


class Structured(NamedTuple):
    """`layers` has the network's layer for each step, in the listing's order.

    Only steps that change nothing, and sums that joined a longer one, have none. The layer of an
    `Opaque` step is an `Extern`, whose `name` is the one to supply a class under.
    """

    text: str
    network: Network
    layers: dict[Step, Layer]
    style: Style

    def prefix(self, step: Step) -> str:
        """The path of the step's module in the built network, without a closing dot."""
        layer = self.layers[step]
        return layer.weights.name if layer.weights else layer.name


def structure(listing: Listing) -> Structured:
    """Raises Inexpressible for an opaque step or a sharing of weights that no spec can state."""
    for style in (Style.FULL, Style.BLOCKS):
        with suppress(SpecError, Mismatch, LookupError, RecursionError):
            return written(listing, style)
    try:
        return written(listing, Style.FLAT)
    except (SpecError, Mismatch) as error:
        raise ArchError(f"`{listing.name}` could not be written as a spec: {error}") from error


@collector_paused()
def written(listing: Listing, style: Style) -> Structured:
    """In one style. Raises SpecError or Mismatch unless the text is the listing's network."""
    net = tidy(listing)
    text = format_source(files.text_source(write_spec(listing.name, net, style), "<text>"))
    network = parse(text)
    layers = pair(net, network.ir)
    return Structured(text, network, {s: layers[s] for s in listing.steps if s in layers}, style)
