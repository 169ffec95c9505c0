"""Helpers for comparing an inference form of a model with the model itself."""

import torch
from torch import nn
from torch.utils._pytree import tree_flatten


def with_statistics(model):
    """The model in evaluation mode, with batch norms far from the identity and of both signs."""
    torch.manual_seed(0)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
                layer.running_mean.normal_(0, 0.3)
                layer.running_var.uniform_(0.7, 1.5)
                if layer.affine:
                    layer.weight.uniform_(0.3, 1).mul_(torch.randn_like(layer.weight).sign())
                    layer.bias.normal_(0, 0.3)
    return model.eval()


def assert_same(got, wanted, tolerance=None):
    """Equal in structure, shape and type, and in value relative to each tensor's largest."""
    (got, got_nesting), (wanted, nesting) = tree_flatten(got), tree_flatten(wanted)
    assert got_nesting == nesting
    for a, b in zip(got, wanted, strict=True):
        relative = tolerance or (1e-11 if b.dtype is torch.float64 else 1e-4)
        torch.testing.assert_close(a, b, rtol=0, atol=relative * b.abs().max().item())
