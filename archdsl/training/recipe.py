"""The default recipe, and the learning rate at any point of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from archdsl.api import Network
from archdsl.diagnostics import ArchError
from archdsl.ir.flat import flatten
from archdsl.ir.graph import distinct_blocks
from archdsl.ir.shapes import Tokens
from archdsl.training.records import Recipe

EPOCHS, BATCH_SIZE = 30, 128
FEW_IMAGES = 1000
"""Below this, fine-tuning halves its batches, since a new classifier needs enough steps."""
VERY_DEEP = 50


def complete(
    options: Mapping[str, Any],
    network: Network,
    has_margin: bool,
    may_flip: bool,
    images: int,
    processes: int,
) -> Recipe:
    """The user's options, and for the rest the choices of the papers on such a network.

    Those are residual networks, capsules and transformers. A run that starts from weights has the
    defaults for fine-tuning instead.
    """
    side, tuning = min(network.input_shape[1:]), "weights" in options
    transformer = has_tokens(network)
    optimizer = options.get("optimizer", "adam" if has_margin or tuning or transformer else "sgd")
    epochs = options.get("epochs", EPOCHS)
    batch_size = BATCH_SIZE
    if tuning:  # Batch norm sees only its own process's share.
        few = min(images, options.get("subset", images)) < FEW_IMAGES
        batch_size = max(16 if few else 32, 8 * processes)
    defaults = {
        "epochs": epochs,
        "batch_size": batch_size + -batch_size % processes,
        "optimizer": optimizer,
        "lr": 0.001 if optimizer == "adam" else 0.01 if tuning else 0.1,
        "momentum": 0.9,
        "weight_decay": 0.0001 if optimizer == "sgd" else 0,
        "schedule": "cosine",
        "warmup": min(1, epochs / 4) if tuning or _depth(network) >= VERY_DEEP else 0,
        "shift": round(side / (16 if has_margin or tuning else 8)),
        "flip": may_flip,
        "seed": 0,
    }
    if transformer:
        defaults |= {"decay_on": "matrices", "clip": 1, "warmup": epochs / 10}
        if optimizer == "adam":
            defaults |= {"lr": 0.0001 if tuning else 0.001, "weight_decay": 0.05}
    recipe = Recipe.model_validate({**defaults, **options})
    if recipe.shift >= side:
        raise ArchError(f"a shift of {recipe.shift} pixels leaves nothing of a side of {side}")
    return recipe


def has_tokens(network: Network) -> bool:
    blocks = distinct_blocks(network.ir.root)
    return any(isinstance(shape, Tokens) for block in blocks for shape in block.shapes)


def learning_rate(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    """`step` counts from 0 over the whole run."""
    progress = step / (recipe.epochs * steps_per_epoch)
    if recipe.schedule == "cosine":
        decay = (1 + math.cos(math.pi * progress)) / 2
    else:
        decay = 0.1 ** ((progress >= 0.5) + (progress >= 0.75))
    return recipe.lr * decay * min(1, (step + 1) / max(1, recipe.warmup * steps_per_epoch))


def _depth(network: Network) -> int:
    """The layers with weights on the longest path, which is how the papers count."""
    depths = dict.fromkeys(network.ir.input_names, 0)
    for layer in flatten(network.ir).layers:
        depths[layer.name] = max(depths[name] for name in layer.inputs) + bool(layer.macs)
    return max(depths.values())
