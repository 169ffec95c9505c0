"""Tells the usual backward pass from those that must be written in torch's own operators."""

import torch
from torch import Tensor

from archdsl import private_torch


def is_ordinary(grad: Tensor) -> bool:
    """Whether the pass is neither differentiated, batched nor watched by a mode."""
    return not (
        torch.is_grad_enabled()
        or type(grad) is not Tensor
        or private_torch.is_batched(grad)
        or private_torch.is_transformed()
    )
