"""The losses of capsule networks, weighted so that their sum is the published objective.

Both are averaged over the batch, and computed in at least float32 whatever the network's precision.
"""

import torch
from torch import Tensor

from archdsl.diagnostics import ArchError


def margin_loss(
    lengths: Tensor, target: Tensor, present: float = 0.9, absent: float = 0.1, weight: float = 0.5
) -> Tensor:
    """Pushes the true class's length above `present` and, by `weight`, the others' below `absent`.

    `lengths` is batch × classes. `target` holds class indices, or is batch × classes with a 1 for
    each class that is present. The squared shortfalls are summed over the classes.
    """
    if lengths.dim() != 2 or target.shape not in (lengths.shape, lengths.shape[:1]):
        raise ArchError(
            f"lengths of shape {tuple(lengths.shape)} do not go with a target of shape "
            f"{tuple(target.shape)}",
            "give batch × classes lengths, and one class index or one row of 0s and 1s per sample",
        )
    lengths = _at_least_float32(lengths)
    if target.dim() == 1:
        target = torch.zeros_like(lengths).scatter_(1, target[:, None].long(), 1.0)
    too_short = (present - lengths).relu().square()
    too_long = (lengths - absent).relu().square()
    return torch.lerp(weight * too_long, too_short, target.to(lengths.dtype)).sum(1).mean()


def reconstruction_loss(reconstruction: Tensor, images: Tensor, weight: float = 0.0005) -> Tensor:
    """`weight` times the squared error, summed over each image. Either may be flattened."""
    if len(reconstruction) != len(images) or reconstruction.numel() != images.numel():
        raise ArchError(
            f"a reconstruction of shape {tuple(reconstruction.shape)} does not go with images of "
            f"shape {tuple(images.shape)}"
        )
    error = _at_least_float32(reconstruction).flatten(1) - images.flatten(1)
    return weight * error.square().sum(1).mean()


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
