"""Random runs of reshapes, slices, products and layers: a lift is right, or it is refused."""

import random

import pytest
import torch
from support.listings import difference, lifted, shake
from torch import nn

from archdsl.importer.listing import Inexpressible


def _factors(size, rng):
    first = rng.choice([n for n in range(1, size + 1) if not size % n])
    return first, size // first


def _step(x, rng, layers):
    """A function for tensors of this shape. It may fold an axis into the batch for a while."""
    rank = x.dim()
    dim, other = rng.randrange(1, rank), rng.randrange(1, rank)
    size, order = x.shape[dim], [0, *rng.sample(range(1, rank), rank - 1)]
    start = rng.randrange(size)
    stop, stride, parts = rng.randint(start + 1, size), rng.choice([1, 1, 2]), _factors(size, rng)
    shape = [rng.choice([1, n]) for n in x.shape[1:]]

    def owned(layer):
        layers.append(layer)
        return layer

    def weighted(combine):
        table = owned(nn.ParameterList([torch.randn(shape)]))
        return lambda x: combine(x, table[0])

    def in_batch():
        layer = owned(nn.Linear(x.shape[-1], 4))
        return lambda x: layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])

    def attention(x):
        mixed = (x @ x.tanh().mT).softmax(-1) @ x
        return mixed + nn.functional.scaled_dot_product_attention(x, x.sin(), x)

    steps = [
        lambda: lambda x: x.permute(order),
        lambda: lambda x: x.permute(order).reshape(x.shape),
        lambda: lambda x: x.flatten(min(dim, other), max(dim, other)),
        lambda: lambda x: x[(slice(None),) * dim + (slice(start, stop, stride),)],
        lambda: lambda x: torch.cat([x, x.narrow(dim, 0, stop).tanh()], dim),
        lambda: lambda x: x.roll(start, dim).flip(other),
        lambda: lambda x: x.softmax(dim),
        lambda: lambda x: x - x.mean(dim, keepdim=True) * x.amax(other, keepdim=True).tanh(),
        lambda: lambda x: nn.functional.pad(x, (1, 0)),
        lambda: weighted(torch.add),
        lambda: weighted(torch.mul),
        lambda: owned(nn.Linear(x.shape[-1], rng.choice([1, 4, 6]))),
        lambda: owned(nn.RMSNorm(x.shape[-1], 1e-2)),
    ]
    if rank < 6:
        steps += [lambda: lambda x: x.unflatten(dim, parts)] * 3
        steps += [lambda: lambda x: torch.stack([x, x.cos()], dim)]
        steps += [lambda: lambda x: x.unsqueeze(dim).repeat_interleave(2, dim)]
    if rank > 2:
        steps += [lambda: lambda x: x.select(dim, start), lambda: lambda x: x.sum(dim), in_batch]
        steps += [lambda: lambda x: x @ x.mT.tanh(), lambda: attention]
    if rank == 4:
        steps += [lambda: owned(nn.Conv2d(x.shape[1], 4, 3, padding=1))]
        steps += [lambda: owned(nn.BatchNorm2d(x.shape[1]))]
    return rng.choice(steps)()


class Random(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng, self.layers, self.steps = random.Random(seed), nn.ModuleList(), []
        torch.manual_seed(seed)
        x = torch.randn(2, 4, 6, 4)
        for _ in range(rng.randint(2, 8)):
            self.steps.append(_step(x, rng, self.layers))
            x = self.steps[-1](x)

    def __deepcopy__(self, memo):
        return self

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x.flatten(4) if x.dim() > 5 else x


def is_lifted(seed):
    model = shake(Random(seed))
    try:
        listing = lifted(model, (4, 6, 4))
    except Inexpressible:
        return False
    assert not difference(listing, model, [(4, 6, 4)]) > 1e-3, seed
    return True


@pytest.mark.parametrize(
    "first", [0, *[pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3)]]
)
def test_nearly_all_lift_and_none_wrongly(first):
    assert sum(map(is_lifted, range(200 * first, 200 * first + 200))) >= 196
