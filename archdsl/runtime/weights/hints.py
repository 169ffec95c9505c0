"""What to suggest when a checkpoint does not fit."""

from __future__ import annotations

from archdsl.runtime.weights.conventions import TIED_OUTPUTS
from archdsl.runtime.weights.errors import Remedy, WeightsError
from archdsl.runtime.weights.explicit import classifiers
from archdsl.runtime.weights.extras import networks
from archdsl.runtime.weights.layers import Adapter, Layer, Misfit, inside, misfit
from archdsl.runtime.weights.matching import new_modules
from archdsl.runtime.weights.names import place
from archdsl.runtime.weights.order import Ambiguous

_LIVE = "pass the module that it came from, with an `example` of its input"


def explain_ambiguity(error: Ambiguous) -> WeightsError:
    when = f"neither names nor shapes tell; {_LIVE}, or if it is the first"
    return WeightsError(
        error.message,
        Remedy(when, "keys", {error.ours.name: error.first.name}),
        otherwise="neither names nor shapes tell; give the spec's layers the checkpoint's names",
    )


def explain_misfit(
    error: Misfit, ours: list[Layer], theirs: list[Layer], adapters: dict[Layer, Adapter]
) -> WeightsError:
    heads = classifiers(ours)
    if new := new_modules(ours, theirs):
        missing = inside(ours, new[0])[0]
        error = Misfit.missing(missing)
        if len(new) > 1 or missing not in heads:
            counted = place(new[0].rpartition(".")[2])
            when = "if that is new" + ", and not one that is numbered before it" * bool(counted)
            return WeightsError(error.message, Remedy(when, "fresh", tuple(new)))

    sizes = {layer.size for layer in ours}
    if (layer := error.ours) in adapters and layer and not layer.adapter:
        # A table of positions may stand anywhere in its module.
        tables = (x for x in theirs if list(x.entries) == ["weight"] and x.size not in sizes)
        if table := next((x for x in tables if adapters[layer].takes(x.main.tensor)), None):
            error = Misfit(misfit(layer, table) or error.message, layer, table)
    head = next((x for x in theirs if x.name == TIED_OUTPUTS[0] and x.size in sizes), None)
    if head and error.ours is None and error.theirs and error.theirs.size == head.size:
        hint = "its output layer is not tied to its embedding, so the spec needs one of its own"
        return WeightsError(Misfit.left_over(head).message, otherwise=hint)

    remedies = []
    parts = [module for module in networks(theirs, ours) if len(module.layers()) < len(theirs)]
    if len(parts) == 1 and len(parts[0].layers()) >= len(ours):
        name = ".".join(parts[0].path)
        remedies.append(Remedy(f"if the model is the checkpoint's `{name}`", "prefix", name))
    if error.ours is None and error.theirs:
        remedies.append(Remedy("if the model is the first part of that network", "backbone"))
    elif error.ours in heads:
        remedies.append(Remedy("for another number of classes", "new_head"))
    layer, source = error.ours, error.theirs
    if layer and source and layer in adapters and adapters[layer].takes(source.main.tensor):
        remedies += [
            Remedy(adapters[layer].purpose, "adapt"),
            Remedy("to leave it as it is", "fresh", layer.name),
        ]
    elif source and source.is_bare:
        remedies.append(Remedy("if it is no weight", "ignore", source.name))
    if not remedies and sorted(x.size for x in ours) == sorted(x.size for x in theirs):
        when = f"the layers are the same but in another order; {_LIVE}, or to pair them by name"
        return WeightsError(
            error.message,
            Remedy(when, "keys", {"the model's": "the checkpoint's"}),
            otherwise="the spec and the checkpoint have the same layers in another order",
        )
    otherwise = "the spec and the checkpoint are different networks from this layer on"
    return WeightsError(error.message, *remedies, otherwise=otherwise)
