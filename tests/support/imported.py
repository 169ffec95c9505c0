"""Checks an import without its own proof: from the spec's text and the weights that it saves."""

import copy

import torch
from torch import nn

import archdsl
from archdsl.importer.subject import named_tensors
from archdsl.ir.flat import flatten


def externs(net):
    return [layer for layer in flatten(net.ir).layers if layer.op.category == "opaque"]


def count(model):
    return sum(p.numel() for p in model.parameters())


def shaken(model):
    """With no weight or statistic at its starting value."""
    generator = torch.Generator().manual_seed(1)
    norms = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    statistics = [x for m in norms for x in (m.running_mean, m.running_var)]
    with torch.no_grad():
        for x in [*[p for p in model.parameters() if p.min() == p.max()], *statistics]:
            x += torch.rand(x.shape, generator=generator) / 4
    return model


def assert_same_outputs(net, model, *inputs, **arguments):
    ours = archdsl.parse(net.spec, **arguments).to_torch(plain=True).eval()
    ours.load_state_dict(net.state_dict())
    with torch.no_grad():
        theirs = named_tensors(copy.deepcopy(model).eval()(*inputs))
        for a, b in zip(named_tensors(ours(*inputs)).values(), theirs.values(), strict=True):
            torch.testing.assert_close(a, b, rtol=1e-3, atol=1e-4 * float(b.abs().max()))
