"""Comparing a compiled module with another implementation of the same network."""

import torch
from torch import nn

import archdsl


def images(*shape, batch=2, dtype=torch.float32):
    return torch.randn(batch, *shape, generator=torch.Generator().manual_seed(1), dtype=dtype)


@torch.no_grad()
def randomise(model, x):
    """Makes every tensor matter to the output: no zero scales, and no signal that dies out."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.squeeze().dim() > 1:
            bound = (6 / parameter[0].numel()) ** 0.5
            parameter.uniform_(-bound, bound)
        elif name.endswith("bias"):
            parameter.normal_(0, 0.1)
        else:
            parameter.uniform_(0.5, 1.0)
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    if norms:
        model.eval()
        for norm in norms:
            norm.train().momentum = 1.0
        model(x)
    for norm, momentum in norms.items():
        norm.momentum = momentum
        norm.running_var.add_(0.1 * norm.running_var.mean()).mul_(
            torch.empty_like(norm.running_var).uniform_(0.8, 1.2)
        )
        norm.running_mean.add_(0.1 * norm.running_var.sqrt() * torch.randn_like(norm.running_mean))
    return model.eval()


def error(actual, expected):
    """The distance between two tensors, relative to the second."""
    assert actual.shape == expected.shape
    return float((actual.detach() - expected.detach()).norm() / expected.detach().norm())


def norm_constants(model):
    kinds = (nn.BatchNorm2d, nn.LayerNorm)
    return {(m.eps, getattr(m, "momentum", None)) for m in model.modules() if isinstance(m, kinds)}


@torch.no_grad()
def assert_same_network(net, reference, size, also_sorted=True):
    """The same outputs from the same weights, whether they come in order or sorted by name."""
    x = images(net.input_shape[0], size, size)
    expected = randomise(reference, x)(x)
    spread = error(expected[0], expected[1])
    assert spread > 2e-3, "the output should depend on the image"
    model, state = net.to_torch().eval(), reference.state_dict()
    in_order = archdsl.import_weights(model, state)
    assert not in_order.fresh and not in_order.unused
    # A deep network that magnifies the difference between images magnifies rounding too.
    assert error(model(x), expected) < max(1e-4, spread / 500)
    if also_sorted:
        assert archdsl.import_weights(model, dict(sorted(state.items()))) == in_order
    assert norm_constants(model) == norm_constants(reference)
