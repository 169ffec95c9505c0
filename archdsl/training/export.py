"""A trained network as ONNX, with what is known of its classes and of its input."""

from __future__ import annotations

import json
from collections.abc import Callable

from archdsl.api import Network
from archdsl.diagnostics import ArchError
from archdsl.onnx_export import export_onnx, plain_model
from archdsl.runtime.weights import command_hints, import_weights
from archdsl.runtime.weights.errors import WeightsError
from archdsl.training import pretrained
from archdsl.training.records import DataRecord
from archdsl.training.run import Run

_SCALING = "Divide 8-bit values by 255, subtract each channel's mean and divide by its std."


def run_to_onnx(run: Run, dynamic_size: bool = False) -> bytes:
    model = plain_model(run.network)
    run.load_into(model)
    return export_onnx(run.network, model, _metadata(run.settings.data), dynamic_size)


def spec_to_onnx(
    network: Network, weights: str, say: Callable[[str], None], dynamic_size: bool = False
) -> bytes:
    """`weights` is what `--weights` takes."""
    model = plain_model(network)
    with command_hints():
        try:
            report = import_weights(model, weights, adapt=True)
        except WeightsError as error:
            if error.suggests("new_head") and "classes" in network.arguments:
                hint = "give the network as many classes as the weights have, with --set classes=N"
                raise ArchError(error.message, hint) from None
            raise
    say(f"weights: {report}")
    shape, metadata = network.input_shape, {}
    if stated := pretrained.normalisation(report, shape[0]):
        steps = {"shape": shape, "mean": stated[0], "std": stated[1]}
        if len(shape) == 3 and shape[0] in (1, 3) and (source := pretrained.source_run(weights)):
            metadata = _metadata(source.settings.data.model_copy(update=steps))
        else:
            metadata = {"preprocessing": json.dumps({**steps, "steps": _SCALING})}
    return export_onnx(network, model, metadata, dynamic_size)


def _metadata(data: DataRecord) -> dict[str, str]:
    channels, rows, columns = data.shape
    colours = "grey" if channels == 1 else "RGB"
    steps = (
        f"Turn the image upright, lay it over white, and make it {colours}. "
        f"Crop it about the centre to the proportions of {rows} rows by {columns} columns, at "
        f"whole pixels, and resize it to that, bilinearly and with antialiasing. {_SCALING}"
    )
    described = data.model_dump(include={"shape", "mean", "std"})
    if data.levels:
        described["levels"] = data.levels
        steps += (
            " For 16-bit and floating-point images, `levels` gives the values that become 0 and 1"
            " in place of 0 and 255, and an excess e beyond them becomes log(1 + e)."
        )
    return {
        "classes": json.dumps(data.classes),
        "preprocessing": json.dumps({**described, "steps": steps}),
    }
